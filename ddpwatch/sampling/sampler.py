"""Follows the training thread through its steps, and takes a snapshot where a check is due."""

import dataclasses
from collections.abc import Callable, Iterable

import torch.distributed as dist

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import Named, OptimizerView
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.core.diagnostics import Diagnostics
from ddpwatch.core.options import Options
from ddpwatch.core.records import StepLabel
from ddpwatch.core.step_history import RESET, STEPPED
from ddpwatch.fingerprints.tables import start_fingerprints
from ddpwatch.layout import Layout, LayoutTracker, LiveTensors
from ddpwatch.layout.adapter import Adapter
from ddpwatch.sampling.frozen import FrozenBaselines
from ddpwatch.sampling.gathers import GatherProbe
from ddpwatch.sampling.history.recorder import HistoryRecorder
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.sampling.snapshot import (
    Inputs,
    ShardReadings,
    Snapshot,
    read_before_gather,
    read_entering,
    read_gradients,
    read_settings,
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


@dataclasses.dataclass(frozen=True)
class _Stepping:
    """An optimizer whose inputs were read, until its `step` returns."""

    name: str
    live: LiveTensors
    inputs: Inputs
    collectives: int | None


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """A check whose weights are not final until the next forward pass has gathered them."""

    inputs: tuple[Inputs, ...]
    layout: Layout | None


class Sampler:
    """Counts the steps, and starts the fingerprints of those that are checked."""

    def __init__(
        self,
        tracker: LayoutTracker,
        optimizers: Callable[[], Named],
        options: Options,
        gathers: GatherProbe | None = None,
        diagnostics: Diagnostics | None = None,
    ) -> None:
        """`optimizers` holds them weakly: their hooks are what keeps a monitor alive.

        Only a monitor's sampler has `diagnostics`, and so only that one keeps a step history.
        """
        self.counter = StepCounter(options.every)
        self.tracker, self.gathers = tracker, gathers
        self.history = None
        if diagnostics and options.history:
            self.history = HistoryRecorder(self.counter, diagnostics)
        self._frozen = FrozenBaselines()
        self._optimizers = optimizers
        self._parameters_only = options.parameters_only
        self._due = False
        self._regular = True
        self.label: StepLabel | None = None
        self._last_checked = -1
        self._reducer_states: list[object] | None = None
        self._stepping: _Stepping | None = None
        self._inputs: dict[str, Inputs] = {}
        """By optimizer, of those that have stepped for the coming check."""
        self._inputs_layout: Layout | None = None
        self.deferred: _Deferred | None = None

    def optimizers(self) -> OptimizerView:
        return OptimizerView(self._optimizers())

    def live(self) -> LiveTensors:
        live = self.tracker.live(self.optimizers())
        self.counter.collectives_counter.follow(self._gradient_group())
        if self.gathers is not None:
            self.gathers.follow(self.tracker.units)
        return live

    def at_attach(self) -> tuple[Layout, Snapshot | None]:
        """There is no snapshot if the check is deferred."""
        self._find_enclosure()
        live = self._guarded_live()
        if self._optimizers() and self.tracker.gather_pending():
            self.deferred = _Deferred((), None)
        snapshot = None if self.deferred else self._snapshot(live, ())
        self._plan_history(live)
        self._last_checked, self._reducer_states = 0, self._read_reducers()
        self._begin_next_step()
        return live.layout, snapshot

    def take_deferred(self) -> Snapshot:
        """Call once the weights are final, and before the next step begins."""
        deferred, self.deferred = self.deferred, None
        assert deferred
        live = self._guarded_live()
        return self._snapshot(live, deferred.inputs if live.layout is deferred.layout else ())

    def backdate(self, mid_step: MidStep) -> None:
        """Call after `at_attach`, to count as if the monitor had been there before this step."""
        if self.gathers and mid_step.after_backward:  # This step's gathers are over.
            self.gathers.begin_step(1, checked=False)
            self.counter.schedule.first_steps = 2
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
        optimizers = self.optimizers()
        inputs = [read_settings(live, optimizers, with_state=True)] if optimizers else []
        return self._snapshot(live, inputs, between_steps=True)

    def at_the_end(self) -> Snapshot:
        """The weights as they are now. The history is kept as the last step has left it."""
        history, self.history = self.history, None
        if history:
            history.sample_weights()
        return self._snapshot(self.live(), (), between_steps=True)

    def reducer_states(self) -> tuple[list[object] | None, list[object]]:
        """After the last step, if they were read then, and now."""
        return self._reducer_states, self._read_reducers()

    def expects_check(self) -> bool:
        """Whether the next step will be checked, as far as can be told before it begins."""
        return self._due or self.counter.schedule.regular(self.counter.steps + 1)

    def begin(self, *, force_check: bool = False) -> bool:
        """Call as a step begins. Returns whether a check is due."""
        self._stepping = None
        self.label = self.counter.collectives_counter.tick()
        schedule, step = self.counter.schedule, self.counter.steps + 1
        # A check stays due until a step ends with the replicas meant to agree.
        if schedule.due(step, self.label) or force_check:
            self._regular = force_check or schedule.regular(step) or (self._due and self._regular)
            self._due = True
        if self.counter.steps == 0:
            self._find_enclosure()  # The model may have been wrapped since attach.
        return self._due

    def record(self, name: str | None, *, closure: bool, ends_step: bool, late: bool) -> None:
        """Call before the optimizer of this name runs. None for a step without hooks."""
        if history := self.history:
            if name is not None and history.needs_plan(name):
                self._plan_history(self._guarded_live())
            history.before(name, closure, self.label if ends_step else None)
            if late:
                history.note_late()

    def read_inputs(self, name: str = "", *, closure: bool) -> None:
        """Call before the optimizer of this name runs, which may overwrite the gradients."""
        live, optimizer = self._guarded_live(), self._optimizers()[name]
        if live.layout is not self._inputs_layout:
            self._inputs, self._inputs_layout = {}, live.layout
        view = OptimizerView({name: optimizer})
        inputs = read_settings(live, view, with_state=not self._parameters_only)
        entering = None
        # The entering weights tell something only if they were compared after the last step.
        if self._last_checked == self.counter.steps and not self._parameters_only:
            stepped = {slot for each in self._inputs.values() for slot in each.slots}
            entering = read_entering(live, stepped)
        may_skip = hasattr(optimizer, "found_inf") or adapter_of(optimizer) is not None
        inputs = dataclasses.replace(inputs, entering=entering, closure=closure, may_skip=may_skip)
        if not (self._parameters_only or self.tracker.late_gatherers or self._inputs):
            inputs = dataclasses.replace(inputs, copies=read_before_gather(live))
        if closure:  # Backward has yet to run, with collectives that are not the optimizer's.
            self._stepping = _Stepping(name, live, inputs, None)
        else:
            inputs = self._with_gradients(live, view, inputs)
            self._stepping = _Stepping(name, live, inputs, internals.collectives_on_all_groups())

    def finish_inputs(self) -> LiveTensors | None:
        """Call as that optimizer's `step` returns."""
        stepping, self._stepping = self._stepping, None
        if stepping is None:
            return None
        live, inputs = stepping.live, stepping.inputs
        if inputs.closure:
            live = self._guarded_live()  # A forward pass has run, and may have replaced tensors.
            view = OptimizerView({stepping.name: self._optimizers()[stepping.name]})
            if live.layout.entries != stepping.live.layout.entries:
                inputs = read_settings(live, view, with_state=False)
                inputs, self._inputs = dataclasses.replace(inputs, closure=True), {}
            inputs, self._inputs_layout = self._with_gradients(live, view, inputs), live.layout
        elif stepping.collectives is not None:
            started = (internals.collectives_on_all_groups() or 0) - stepping.collectives
            inputs = dataclasses.replace(inputs, collectives=max(started, 0))
        self._inputs[stepping.name] = inputs
        return live

    def continue_step(self) -> None:
        """Call as an optimizer returns that may not be the step's last.

        If no other follows, the next pass belongs to the next step, and that may be checked.
        """
        self.finish_inputs()
        if self.gathers and self.counter.schedule.regular(self.counter.steps + 2):
            self.gathers.read_next_pass()

    def end(self, *, comparable: bool = True) -> Snapshot | None:
        """Call as a step ends. It is not `comparable` if the replicas differ now by design."""
        self._count_step()
        snapshot = None
        try:
            due = self._due and comparable
            if due and self.tracker.late_gatherers and self._optimizers():
                self._due, self._last_checked = False, self.counter.steps
                self.finish_inputs()
                self.deferred = _Deferred(tuple(self._inputs.values()), self._inputs_layout)
            elif due and not self.tracker.gather_pending():
                self._due, self._last_checked = False, self.counter.steps
                live = self.finish_inputs() or self._guarded_live()
                read = self._inputs.values() if live.layout is self._inputs_layout else ()
                snapshot = self._snapshot(live, read)
        finally:
            self._stepping, self._inputs = None, {}
            self._begin_next_step()
        checks_next = self.counter.schedule.regular(self.counter.steps + 1)
        self._reducer_states = self._read_reducers() if checks_next else None
        return snapshot

    def note_new_optimizer(self, name: str) -> None:
        """Call before its first update."""
        if self.history:
            self._plan_history(self.live())
            self.history.mark(RESET, name)

    def note_stand_in(self, name: str) -> None:
        """An optimizer that is not followed yet is updating the parameters of this one."""
        if self.history:
            self.history.mark(STEPPED, name)

    def count_missed_step(self) -> None:
        """For one that ended unnoticed. A check that was due then is made at the next step."""
        self._count_step()
        if self.counter.schedule.regular(self.counter.steps):
            self._due = self._regular = True
        self._inputs, self._reducer_states = {}, None
        if self.gathers:  # The gathers of the step in progress are over.
            self.gathers.renumber(self.counter.steps + 1)

    def _count_step(self) -> None:
        if self.history:
            self.history.end_row()
        self.counter.steps += 1

    def _begin_next_step(self) -> None:
        if self.gathers:
            self.gathers.begin_step(self.counter.steps + 1, checked=self.expects_check())

    def _plan_history(self, live: LiveTensors) -> None:
        if self.history:
            self.history.follow(self.tracker, live, self._optimizers())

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

    def _snapshot(
        self, live: LiveTensors, inputs: Iterable[Inputs], *, between_steps: bool = False
    ) -> Snapshot:
        joined = any(wrapper.under_join() for wrapper in self._reducers())
        weights, sharded = start_fingerprints(live.tensors), live.layout.shard_groups
        ring = self.counter.ring  # A rank whose model has changed may be the one at fault.
        self._plan_history(live)
        return Snapshot(
            self.counter.steps,
            self.label,
            live.layout,
            weights,
            tuple(inputs),
            joined,
            self.counter.schedule.offset,
            self._regular,
            self._read_shards(live, after_step=not between_steps) if sharded else None,
            between_steps,
            ring,
            self.history.first_layer_gradients() if self.history else (),
        )

    def _read_shards(self, live: LiveTensors, *, after_step: bool) -> ShardReadings:
        weights, trained = fingerprints.start(live.lone_shards), self.counter.steps > 0
        frozen = self._frozen.advance(live, weights, trained=trained)
        gathers = None if self.gathers is None else self.gathers.take(after_step=after_step)
        return ShardReadings(weights, frozen, gathers)

    def _with_gradients(self, live: LiveTensors, view: OptimizerView, inputs: Inputs) -> Inputs:
        before, now = self._reducer_states, self._read_reducers()
        if before is None or len(before) != len(now):
            before = [None] * len(now)
        pairs = zip(before, now, strict=True)
        reduced = tuple(None if None in (a, b) else a != b for a, b in pairs)
        gradients = read_gradients(live, view, inputs.slots, reduced, few=self._parameters_only)
        return dataclasses.replace(inputs, gradients=gradients)

    def _read_reducers(self) -> list[object]:
        return [wrapper.reducer_state() for wrapper in self._reducers()]

    def _reducers(self) -> list[Adapter]:
        return self.tracker.plan.reducers if self.tracker.plan else []

    def _gradient_group(self) -> dist.ProcessGroup | None:
        return self.tracker.plan.gradient_group() if self.tracker.plan else None
