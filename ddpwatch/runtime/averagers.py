"""Follows torch's model averagers. Under local SGD, replicas agree only just after averaging."""

import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from ddpwatch.compat import heap, internals
from ddpwatch.compat.method_hooks import HookedMethod

_MODULE = "torch.distributed.algorithms.model_averaging.averagers"
_EAGER_SEARCHES = 8
"""Later searches wait for a checked step, in case a script builds an averager in every step."""


class ScriptAveragers:
    """Those that the script calls after `optimizer.step()`. While one lives, its calls end steps.

    It may be built at any step, and need not be called in each.
    """

    def __init__(self, end_step: Callable[[bool], None]) -> None:
        """`end_step` is a bound method, and is told whether the replicas should now be equal."""
        self.steps_without_call = 0
        self._end_step = weakref.WeakMethod(end_step)
        self._undo: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()
        self._stepped: set[str] = set()
        """The optimizers that have stepped since the last step ended."""
        self._kinds: tuple[type, ...] = ()
        self._counts, self._searches = (0, 0), 0

    def may_have_changed(self) -> bool:
        """It is quick enough for every step."""
        return self._count() != self._counts

    def search(self, optimizers: Collection[Any], *, checked: bool) -> None:
        """Searches the heap. `checked` says that a check is due in this step."""
        if self._searches >= _EAGER_SEARCHES and not checked:
            return
        self._searches += 1
        self._kinds = tuple(heap.with_subclasses(_base_class()).values())
        found = heap.instances(*self._kinds, *_averaging_optimizers())
        # An optimizer's own averager is followed with it, unless the inner optimizer is watched.
        owned = [e.averager for e in found if averages(e) and e.optim not in optimizers]
        try:
            for each in found:
                if not (averages(each) or each in owned or each in self._undo):
                    self._undo[each] = follow_averager(each, lambda: None, self._on_call)
        finally:  # One that cannot be followed must not fail every step.
            self._counts = self._count()

    def turn(self, optimizer: str) -> tuple[bool, bool]:
        """Call as it begins a step.

        Returns whether an averager is to end this step, and whether none has ended the last.
        """
        if missed := optimizer in self._stepped:
            self.steps_without_call += 1
            self._stepped.clear()
        if self._counts[1]:
            self._stepped.add(optimizer)
        return bool(self._stepped), missed

    def close(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def _count(self) -> tuple[int, int]:
        """Each instance and each subclass holds a reference to its class."""
        return sum(map(sys.getrefcount, self._kinds or _base_class())), len(self._undo)

    def _on_call(self, *, comparable: bool) -> None:
        self.steps_without_call = 0
        self._stepped.clear()
        if end_step := self._end_step():
            end_step(comparable)


def averages(optimizer: object) -> bool:
    """Whether it calls an averager of its own at the end of each step."""
    return isinstance(optimizer, _averaging_optimizers())


def follow_averager(
    averager: Any, before: Callable[[], None], after: Callable[..., None]
) -> Callable[[], None]:
    """Makes each of its calls a step. Returns the function that undoes that."""
    held, comparable = weakref.ref(averager), False

    def look() -> None:
        nonlocal comparable
        comparable = _averages_everyone(held())

    def tell() -> None:
        before()
        after(comparable=comparable)

    hooks = map(torch.compiler.disable, (look, tell))
    return HookedMethod.of(averager, "average_parameters").add(*hooks)


def _base_class() -> tuple[type, ...]:
    return internals.loaded_class(_MODULE, "ModelAverager")


def _averaging_optimizers() -> tuple[type, ...]:
    return internals.loaded_class("torch.distributed.optim", "PostLocalSGDOptimizer")


def _averages_everyone(averager: Any) -> bool:
    """Whether the call that is about to be made does. An unknown averager's are never compared."""
    step, warmup = getattr(averager, "step", 0), getattr(averager, "warmup_steps", 0)
    if periods := getattr(averager, "period_process_group_dict", None):
        return bool(step >= warmup and step % max(periods) == 0)
    period = getattr(averager, "period", 0)
    return bool(period and step >= warmup and (step - warmup) % period == 0)
