"""Follows the training thread through its steps, and takes a snapshot where a check is due."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core.options import Options
from ddpwatch.core.records import StepLabel
from ddpwatch.layout import LayoutTracker, LiveTensors
from ddpwatch.layout.adapter import Adapter
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.sampling.snapshot import (
    Inputs,
    Snapshot,
    read_gradients,
    read_hyperparameters,
    read_state,
)


class LayoutError(Exception):
    """Finding the model's tensors failed in a step or at attach. Its cause says why."""


@dataclasses.dataclass(frozen=True)
class MidStep:
    """What has already happened when a monitor is attached from inside an optimizer's step."""

    collectives: int | None
    """How many had run on the default group when the optimizer was made."""
    after_backward: bool
    first: bool
    """This is the first step of the job."""


class Sampler:
    """Counts the steps, and starts the fingerprints of those that are checked."""

    def __init__(
        self, tracker: LayoutTracker, optimizer: Callable[[], Any], options: Options
    ) -> None:
        """`optimizer` is a weak reference: the optimizer's hooks are what keeps a monitor alive."""
        self.counter = StepCounter(options.every)
        self.tracker = tracker
        self._optimizer = optimizer
        self._parameters_only = options.parameters_only
        self._due = False
        self._regular = True
        self._label: StepLabel | None = None
        self._last_checked = -1
        self._reducer_states: list[object] | None = None
        self._begun: tuple[LiveTensors, Inputs] | None = None

    def live(self) -> LiveTensors:
        optimizer = self._optimizer()
        live = self.tracker.live(None if optimizer is None else optimizer.param_groups)
        self.counter.collectives_counter.follow(self._gradient_group())
        return live

    def at_attach(self) -> Snapshot:
        self._find_enclosure()
        snapshot = self._snapshot(self._guarded_live(), Inputs())
        self._last_checked, self._reducer_states = 0, self._read_reducers()
        return snapshot

    def backdate(self, mid_step: MidStep) -> None:
        """Call after `at_attach`, to count as if the monitor had been there before this step."""
        # From a point that all ranks passed: a rank that skips its first step attaches later.
        if mid_step.collectives is not None and self._gradient_group() is internals.default_group():
            self.counter.collectives_counter.backdate(mid_step.collectives)
        if mid_step.after_backward:
            # The reducers' state before backward was not seen. It is known only if it was zeros.
            self._reducer_states = [
                [0] * len(t) if isinstance(t, list) and (mid_step.first or not any(t)) else None
                for t in self._reducer_states or ()
            ]

    def on_demand(self) -> Snapshot:
        """The weights, optimizer state and hyperparameters as they are now."""
        live, self._last_checked = self.live(), self.counter.steps
        return self._snapshot(live, self._optimizer_inputs(live, with_state=True))

    def begin(self, *, force_check: bool = False) -> bool:
        """Call as a step begins. Returns whether a check is due."""
        self._begun = None
        self._label = self.counter.collectives_counter.tick()
        schedule, step = self.counter.schedule, self.counter.steps + 1
        # A check stays due until a step ends with the replicas meant to agree.
        if schedule.due(step, self._label) or force_check:
            self._regular = force_check or schedule.regular(step) or (self._due and self._regular)
            self._due = True
        if self.counter.steps == 0:
            self._find_enclosure()  # The model may have been wrapped since attach.
        return self._due

    def read_inputs(self, *, closure: bool) -> None:
        """Call before the optimizer runs, which may overwrite the gradients."""
        live = self._guarded_live()
        inputs = self._optimizer_inputs(live, with_state=not self._parameters_only)
        # The entering weights tell something only if they were compared after the last step.
        if self._last_checked == self.counter.steps and not self._parameters_only:
            inputs = dataclasses.replace(inputs, entering=fingerprints.start(live.tensors))
        if closure:  # Backward has yet to run.
            self._begun = live, dataclasses.replace(inputs, closure=True)
        else:
            self._begun = live, self._with_gradients(live, inputs)

    def end(self, *, comparable: bool = True) -> Snapshot | None:
        """Call as a step ends. It is not `comparable` if the replicas differ now by design."""
        self.counter.steps += 1
        snapshot = None
        if self._due and comparable:
            self._due, self._last_checked = False, self.counter.steps
            snapshot = self._snapshot(*self._result())
        checks_next = self.counter.schedule.regular(self.counter.steps + 1)
        self._reducer_states = self._read_reducers() if checks_next else None
        return snapshot

    def _find_enclosure(self) -> None:
        try:
            self.tracker.find_enclosure()
        except Exception as error:
            raise LayoutError from error

    def _guarded_live(self) -> LiveTensors:
        try:
            return self.live()
        except Exception as error:
            raise LayoutError from error

    def _result(self) -> tuple[LiveTensors, Inputs]:
        begun, self._begun = self._begun, None
        if begun is None:
            return self._guarded_live(), Inputs()
        before, inputs = begun
        if not inputs.closure:
            return before, inputs
        live = self._guarded_live()  # A forward pass has run since, and may have replaced tensors.
        same = live.layout.entries == before.layout.entries
        return live, self._with_gradients(live, inputs if same else Inputs(closure=True))

    def _snapshot(self, live: LiveTensors, inputs: Inputs) -> Snapshot:
        joined = any(wrapper.under_join() for wrapper in self._reducers())
        weights = fingerprints.start(live.tensors)
        step, label, offset = self.counter.steps, self._label, self.counter.schedule.offset
        return Snapshot(step, label, live.layout, weights, inputs, joined, offset, self._regular)

    def _optimizer_inputs(self, live: LiveTensors, *, with_state: bool) -> Inputs:
        if (optimizer := self._optimizer()) is None or not live.parameters:
            return Inputs()
        return Inputs(
            state=read_state(live, optimizer.state) if with_state else None,
            hyperparameters=read_hyperparameters(optimizer.param_groups),
        )

    def _with_gradients(self, live: LiveTensors, inputs: Inputs) -> Inputs:
        before, now = self._reducer_states, self._read_reducers()
        if before is None or len(before) != len(now):
            before = [None] * len(now)
        pairs = zip(before, now, strict=True)
        reduced = tuple(None if None in (a, b) else a != b for a, b in pairs)
        return dataclasses.replace(
            inputs, gradients=read_gradients(live, reduced, parameters_only=self._parameters_only)
        )

    def _read_reducers(self) -> list[object]:
        return [wrapper.reducer_state() for wrapper in self._reducers()]

    def _reducers(self) -> list[Adapter]:
        return self.tracker.plan.reducers if self.tracker.plan else []

    def _gradient_group(self) -> dist.ProcessGroup | None:
        return self.tracker.plan.gradient_group() if self.tracker.plan else None
