"""Makes a monitor that was attached in mid-step judge as if it had been there before."""

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.monitor import Monitor


def collectives_so_far() -> int | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return internals.sequence_number(internals.default_group())


def restart_clock(monitor: Monitor, collectives: int) -> None:
    """Counts from a point that all ranks passed: one that skips its first step attaches later."""
    sampler = monitor._sampler()
    if sampler.tracker.gradient_group is internals.default_group():
        sampler.counter.collectives_counter.backdate(collectives)


def rewind_reducers(monitor: Monitor, *, first: bool) -> None:
    monitor._sampler().attached_after_backward(first=first)
