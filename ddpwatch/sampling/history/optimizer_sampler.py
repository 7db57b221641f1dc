"""Writes what goes into one optimizer's step, and what comes out, into the step's row."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ddpwatch._native import OptimizerState, SampleReader, StepRecorder
from ddpwatch.compat.internals import without_overrides
from ddpwatch.core import step_history as row
from ddpwatch.fingerprints.samples import Request, RowMemory
from ddpwatch.sampling.history.plan import OptimizerPlan
from ddpwatch.sampling.probe import OrdinaryStep, Update

_Sample = tuple[object, Request]
"""A request, and the object at which its path begins."""


class OptimizerSampler:
    """Samples one optimizer's update. Its cost grows only with the number of parameter groups."""

    def __init__(
        self,
        plan: OptimizerPlan,
        tensors: Sequence[Tensor],
        memory: RowMemory,
        recorder: StepRecorder,
        *,
        even: bool,
    ) -> None:
        """`even` says that every rank keeps optimizer state for the same parameters."""
        self._plan, self._tensors, self._memory, self._recorder = plan, tensors, memory, recorder
        self.bit, holders = 1 << plan.bit, [each.optimizer for each in plan.holders.values()]
        self.state = OptimizerState(self.bit, even, holders, [*holders, *plan.partitions])
        self._weights = [tensors[at] for at in plan.sentinels]
        self._entries: dict[int, list[str]] = {}
        """By sentinel, the entries of its state that are sampled, once it has a state."""
        self._make_readers()

    def before(self, update: Update, collectives: int | None, replayed: bool) -> bool:
        """Returns False, and writes nothing, if a parameter group has been added or removed."""
        if (size := self.state.size()) != self.state.planned_size:
            self.state.planned_size = size
            self._find_entries()
        samples, recorder = self._before_closure if update.closure else self._before, self._recorder
        reader = None if update.settings_only else samples.reader
        if not recorder.before_update(
            self.state, reader, self._values(samples), collectives, replayed
        ):
            return False
        if update.late:  # It belongs to the last step, although it goes into this row.
            self._memory.words[recorder.start + row.LATE] |= self.bit
        return True

    def after(self, update: Update) -> None:
        reader = None if update.closure else self._before.reader
        self._recorder.after_update(self.state, reader, self._weights)
        if update.closure:  # It has run the passes only within the step.
            samples = self._settings_only if update.settings_only else self._after_closure
            samples.reader.read(self._values(samples), self._recorder.start)

    def ordinary_step(self) -> OrdinaryStep | None:
        if self._plan.adapter:
            return None
        common, recorder = (self.state, self._before.reader), self._recorder
        return OrdinaryStep(
            functools.partial(recorder.before_update, *common, self._before.values),
            functools.partial(recorder.end_ordinary_step, *common, self._weights),
        )

    def _values(self, samples: "_Samples") -> list[Any]:
        if not ((adapter := self._plan.adapter) and (count := samples.gradients)):
            return samples.values
        with without_overrides():
            found = map(adapter(self._plan.optimizer()).gradient, samples.values[-count:])
            return [*samples.values[:-count], *found]

    def _find_entries(self) -> None:
        known = len(self._entries)
        for holder in self._plan.holders.values():
            optimizer: Any = holder.optimizer()
            for at in set(holder.with_state) - self._entries.keys():
                if (entries := optimizer.state.get(self._tensors[at])) and isinstance(
                    entries, dict
                ):
                    self._entries[at] = _sampled_entries(entries)
        if len(self._entries) > known:
            self._make_readers()

    def _make_readers(self) -> None:
        plan, tensors, memory = self._plan, self._tensors, self._memory
        entering: list[_Sample] = [
            (tensors[at], Request(row.ENTERING + at)) for at in plan.sentinels
        ]
        leaving: list[_Sample] = [(tensors[at], Request(row.LEAVING + at)) for at in plan.sentinels]
        settings: list[_Sample] = []
        for holder in plan.holders.values():
            for at in holder.with_state:
                names = self._entries.get(at) or _sampled_entries({})
                for word, name in zip(row.state_columns(at), names, strict=True):
                    request = Request(word, path=("state", tensors[at], name))
                    entering.append((holder.optimizer if name else None, request))
            for each in sorted(holder.settings, key=lambda each: each.group):
                path = "param_groups", each.group, each.key, *[each.item] * (each.item is not None)
                settings.append(
                    (holder.optimizer, Request.value(row.SETTINGS + each.position, *path))
                )
        to_gradient = () if plan.adapter else ("grad",)
        gradients = [
            (tensors[at], Request(row.GRADIENT + at, path=to_gradient)) for at in plan.with_gradient
        ]
        self._before = _Samples(memory, entering + settings, gradients)
        self._before_closure = _Samples(memory, entering)
        self._after_closure = _Samples(memory, leaving + settings, gradients)
        self._settings_only = _Samples(memory, leaving + settings)


class _Samples:
    """What is read at one point of a step. The values end with those that have `gradients`."""

    def __init__(
        self, memory: RowMemory, samples: Sequence[_Sample], gradients: Sequence[_Sample] = ()
    ) -> None:
        self._requests = [each for _, each in (*samples, *gradients)]
        self.reader: SampleReader = memory.reader(self._requests)
        self.values: list[Any] = [value for value, _ in (*samples, *gradients)]
        self.gradients = len(gradients)


def _sampled_entries(entries: Mapping[Any, Any]) -> list[str]:
    """Reading bitsandbytes' paged state would move it off the GPU."""
    held = (name for name, value in entries.items() if type(value) is Tensor and name != "step")
    names = sorted((name for name in held if not hasattr(entries[name], "is_paged")), key=str)
    return (names + [""] * row.STATE_ENTRIES)[: row.STATE_ENTRIES]
