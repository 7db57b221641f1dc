"""Reads from the call stack who is stepping an optimizer."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import HookedMethod
from ddpwatch.compat.optimizers import held_by
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.runtime.averagers import averages

_ENGINES = {"deepspeed": "DeepSpeed's optimizer", "megatron": "Megatron's optimizer"}


def is_dry_run() -> bool:
    """Whether this step only makes room for state, into which a checkpoint is yet to be loaded."""
    return any(map(internals.is_state_initialiser, _frames()))


def is_nested(optimizer: Optimizer) -> bool:
    """Whether it works for another, as within ZeRO, and so leaves the replicas unequal."""
    return any(
        owner is not optimizer and internals.is_step_frame(frame, owner)
        for frame, owner in _methods("wrapper")
        if isinstance(owner, Optimizer)
    )


def unhookable_driver(optimizer: Optimizer) -> str | None:
    """The name of a caller whose update is not over when this optimizer's is."""
    for _, owner in _methods("step"):
        if owner is optimizer:
            continue
        has_groups = isinstance(getattr(owner, "param_groups", None), list)
        if has_groups and (engine := _ENGINES.get(type(owner).__module__.partition(".")[0])):
            return engine
        if has_groups and held_by(owner) != held_by(optimizer):
            return type(owner).__name__
    return None


def unwatched_stack_optimizer() -> Any:
    """The outermost caller that is a training library's own optimizer, if none is hooked."""
    owners = [owner for _, owner in _methods("step") if adapter_of(owner)]
    hooked = any(HookedMethod.is_hooked(owner, "step") for owner in owners)
    return owners[-1] if owners and not hooked else None


def outermost(optimizer: Optimizer) -> Any:
    """Under `PostLocalSGDOptimizer`, replicas agree only after it has averaged them."""
    return next((owner for _, owner in _methods("step") if averages(owner)), optimizer)


def _methods(name: str) -> Iterator[tuple[FrameType, object]]:
    for frame in _frames():
        if frame.f_code.co_name == name and "self" in frame.f_locals:
            yield frame, frame.f_locals["self"]


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
