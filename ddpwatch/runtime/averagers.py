"""Follows torch's model averagers. Under local SGD, replicas agree only just after averaging."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances

_MODULE = "torch.distributed.algorithms.model_averaging.averagers"


class ScriptAveragers:
    """Those that the script calls after `optimizer.step()`. Such a call then ends the step."""

    def __init__(self) -> None:
        self.searched = False
        self.awaited: set[str] = set()
        """The names of the optimizers whose next step an averager is expected to end."""

    def follow(
        self, optimizers: Iterable[str], before: Callable[[], None], after: Callable[..., None]
    ) -> list[Callable[[], None]]:
        """Searches the heap. Returns the functions that undo the hooks."""
        names, kinds = set(optimizers), internals.loaded_class(_MODULE, "ModelAverager")

        def begin() -> None:
            self.awaited = set(names)
            before()

        found = instances(*kinds) if kinds else []
        self.awaited = set(names) if found else set()
        return [follow_averager(averager, begin, after) for averager in found]


def follow_averager(
    averager: Any, before: Callable[[], None], after: Callable[..., None]
) -> Callable[[], None]:
    """Makes each of its calls a step. Returns the function that undoes that."""
    average = averager.average_parameters

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def average_and_tell(*args: Any, **kwargs: Any) -> Any:
        comparable = _averages_everyone(averager)
        result = average(*args, **kwargs)
        before()
        after(comparable=comparable)
        return result

    averager.average_parameters = average_and_tell
    ours = weakref.ref(average_and_tell)
    holder = weakref.ref(averager)

    def remove() -> None:
        if (alive := holder()) is not None and vars(alive).get("average_parameters") is ours():
            del alive.average_parameters

    return remove


def _averages_everyone(averager: Any) -> bool:
    """Whether the call that is about to be made does. An unknown averager's are never compared."""
    step, warmup = getattr(averager, "step", 0), getattr(averager, "warmup_steps", 0)
    if periods := getattr(averager, "period_process_group_dict", None):
        return bool(step >= warmup and step % max(periods) == 0)
    period = getattr(averager, "period", 0)
    return bool(period and step >= warmup and (step - warmup) % period == 0)
