"""Follows torch's model averagers. Under local SGD, replicas agree only just after averaging."""

import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

from ddpwatch.compat import heap, internals
from ddpwatch.runtime.hooks import averages, averaging_optimizers, follow_averager
from ddpwatch.runtime.stepper import Stepper, StepSource

_MODULE = "torch.distributed.algorithms.model_averaging.averagers"
_EAGER_SEARCHES = 8
"""Later searches wait for a checked step, in case a script builds an averager in every step."""
_MIN_UNAVERAGED = 100
"""After more steps than these without an averager's call, checks are said to have stopped."""
_UNAVERAGED = (
    "checks wait for a model averager that has not been called for long, so these steps are NOT "
    "CHECKED. If it is no longer used, delete it"
)


class ScriptAveragers(StepSource):
    """The averagers that a script calls after `optimizer.step()`. Their calls end the steps.

    One may be built at any step, and need not be called in each.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._steps_without_call = weakref.ref(stepper), 0
        self._undo: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()
        self._stepped: set[str] = set()
        """The optimizers that have stepped since the last step ended."""
        self._kinds: tuple[type, ...] = ()
        self._counts, self._searches = (0, 0), 0
        stepper.has_new_source = self._has_changed

    def _has_changed(self) -> bool:
        return _MODULE in sys.modules and self._count() != self._counts

    def claims(self, stepper: Stepper, number: int | None) -> bool:
        if number is None or (sampler := stepper.sampler) is None:
            return False
        if self._has_changed():
            self._search(stepper.optimizers.named().values(), checked=sampler.expects_check())
        if not (self._stepped or self._counts[1]):  # Most jobs have no averager.
            return False
        if (
            name := stepper.optimizers.name(number)
        ) in self._stepped:  # No call ended the last step.
            self._steps_without_call += 1
            self._stepped.clear()
            sampler.count_missed_step()
            sampler.counter.backward.reset()
            if self._steps_without_call > max(sampler.counter.schedule.every, _MIN_UNAVERAGED):
                stepper.note_unseen_steps(_UNAVERAGED)
        if self._counts[1]:
            self._stepped.add(name)
        return bool(self._stepped)

    def _search(self, optimizers: Collection[Any], *, checked: bool) -> None:
        """Searches the heap. `checked` says that a check is due in this step."""
        if self._searches >= _EAGER_SEARCHES and not checked:
            return
        self._searches += 1
        self._kinds = tuple(heap.with_subclasses(_base_class()).values())
        found = heap.instances(*self._kinds, *averaging_optimizers())
        # An optimizer's own averager is followed with it, unless the inner optimizer is watched.
        owned = [e.averager for e in found if averages(e) and e.optim not in optimizers]
        try:
            for each in found:
                if not (averages(each) or each in owned or each in self._undo):
                    self._undo[each] = follow_averager(each, lambda: None, self._on_call)
        finally:  # One that cannot be followed must not fail every step.
            self._counts = self._count()

    def close(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def _count(self) -> tuple[int, int]:
        """Returns counts that change with the averagers, each of which refers to its class."""
        return sum(map(sys.getrefcount, self._kinds or _base_class())), len(self._undo)

    def _on_call(self, *, comparable: bool) -> None:
        self._steps_without_call = 0
        self._stepped.clear()
        if stepper := self._stepper():
            stepper.step(comparable=comparable)


def _base_class() -> tuple[type, ...]:
    return internals.loaded_class(_MODULE, "ModelAverager")
