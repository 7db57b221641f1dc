"""Follows the training thread through its steps, and has the probes read where a check is due."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import Named, OptimizerView
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.options import Options
from ddpwatch.core.records import StepLabel
from ddpwatch.layout.entries import Layout
from ddpwatch.layout.tracker import LayoutTracker, LiveTensors
from ddpwatch.sampling.inputs import InputReader, Inputs, StepInputs, read_settings
from ddpwatch.sampling.probe import CheckRequest, MidStep, OrdinaryStep, Probe, ProbeContext, Update
from ddpwatch.sampling.probes import make_probes
from ddpwatch.sampling.records import Snapshot
from ddpwatch.sampling.schedule import StepCounter

_REVOKED = OrdinaryStep(begin=lambda collectives, replayed: False)


class LayoutError(Exception):
    """Finding the model's tensors failed in a step or at attach. Its cause says why."""


class _StepCalls:
    """For each event of a step, the methods of the probes that do something in it."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        def overriding(name: str) -> list[Callable[..., Any]]:
            own = (p for p in probes if getattr(type(p), name) is not getattr(Probe, name))
            return [getattr(probe, name) for probe in own]

        self.before_update, self.after_update = (
            overriding("before_update"),
            overriding("after_update"),
        )
        self.end_step, self.begin_step = overriding("end_step"), overriding("begin_step")
        self.take_alarm = overriding("take_alarm")
        self.in_ordinary_steps = [probe for probe in probes if probe.follows_ordinary_steps]


class Sampler:
    """Counts the steps, passes each event to the probes, and makes snapshots of their results."""

    def __init__(
        self,
        tracker: LayoutTracker,
        optimizers: Callable[[], Named],
        options: Options,
        diagnostics: Diagnostics | None = None,
    ) -> None:
        """`optimizers` holds them weakly: their hooks are what keeps a monitor alive.

        Only a monitor's sampler has `diagnostics`, and only that one hooks the model.
        """
        self.tracker, self.counter = tracker, StepCounter(options.every)
        context = ProbeContext(tracker, self.counter, options, optimizers, diagnostics)
        self.probes = make_probes(context)
        self._in_steps = _StepCalls(())
        self.inputs = InputReader(tracker, self.counter, optimizers, options)
        self.deferred: StepInputs | None = None
        """A check whose weights are not final until the next forward pass has gathered them."""
        self._optimizers, self._diagnostics = optimizers, diagnostics
        self._collectives, self._ordinary = self.counter.collectives_counter, _REVOKED
        self._due, self._regular = False, True
        self._label: StepLabel | None = None
        self._last_checked = -1
        self._hooked_layout: Layout | None = None
        self.trained: Sequence[Tensor] = ()
        """One trained parameter, if there is any. A weak reference would stop `swap_tensors`."""

    def live(self) -> LiveTensors:
        """Lists the model's tensors, which takes time in proportion to their number."""
        self.counter.ordinary_until, self._ordinary = 0, _REVOKED
        live = self.tracker.live(OptimizerView(self._optimizers()))
        self.counter.collectives_counter.follow(self._gradient_group())
        for probe in self.probes:
            probe.on_layout()
        self._in_steps = _StepCalls([probe for probe in self.probes if probe.follows_steps])
        return live

    # Checks outside a step

    def at_attach(self) -> tuple[Layout, Snapshot | None]:
        """Returns the layout and the first check's snapshot, or None if that check is deferred."""
        with _layout_errors():
            self.tracker.find_enclosure()
        live = self._guarded_live()
        if self._optimizers() and self.tracker.gather_pending():
            self.deferred = StepInputs()
        snapshot = None if self.deferred else self._snapshot(live)
        for probe in self.probes:
            probe.on_attach(live)
        self._watch_backward(live.layout)
        self._last_checked, self.inputs.reducers_after_step = 0, self.inputs.reducer_states()
        self._begin_next_step()
        return live.layout, snapshot

    def backdate(self, mid_step: MidStep) -> None:
        """Call after `at_attach`, to count as if the monitor had been there before this step."""
        for probe in self.probes:
            probe.on_mid_step_attach(mid_step)
        # From a point that all ranks passed: a rank that skips its first step attaches later.
        if mid_step.collectives is not None and self._gradient_group() is internals.default_group():
            self.counter.collectives_counter.backdate(mid_step.collectives)
        if mid_step.after_backward:
            # The reducers' state before backward was not seen. It is known only if it was zeros.
            self.inputs.reducers_after_step = [
                [0] * len(t) if isinstance(t, list) and (mid_step.first or not any(t)) else None
                for t in self.inputs.reducers_after_step or ()
            ]

    def take_deferred(self) -> Snapshot:
        """Call once the weights are final, and before the next step begins."""
        deferred, self.deferred = self.deferred, None
        assert deferred
        live = self._guarded_live()
        return self._snapshot(live, deferred.for_layout(live.layout))

    def on_demand(self) -> Snapshot:
        """Reads the weights, the optimizer's state and the hyperparameters as they are now."""
        live, self._last_checked = self.live(), self.counter.steps
        optimizers = OptimizerView(self._optimizers())
        inputs = (read_settings(live, optimizers, with_state=True),) if optimizers else ()
        return self._snapshot(live, inputs, between_steps=True)

    def at_the_end(self) -> Snapshot:
        return self._snapshot(self.live(), between_steps=True, last=True)

    def take_alarm(self, seconds: float = 0.0) -> Snapshot | None:
        """Returns a fault that a probe has found. It waits up to `seconds` for the device."""
        for take in self._in_steps.take_alarm:
            if (found := take(seconds)) and self.tracker.plan:
                return Snapshot(found[0], (found[1],), self.tracker.plan.layout, alarm=True)
        return None

    # A step, in the order of the calls

    def expects_check(self) -> bool:
        """Whether the next step will be checked, as far as can be told before it begins."""
        return self._due or self.counter.schedule.regular(self.counter.steps + 1)

    def begin(self, *, force_check: bool = False) -> bool:
        """Call as a step's last update begins. Returns whether a check is due."""
        self.inputs.stepping = None  # An update that raised has never returned.
        self._label = self._collectives.tick(self._collectives.collectives())
        schedule, step = self.counter.schedule, self.counter.steps + 1
        # A check stays due until a step ends with the replicas meant to agree.
        if schedule.due(step, self._label) or force_check:
            self._regular = force_check or schedule.regular(step) or (self._due and self._regular)
            self._due = True
        if self.counter.steps == 0:
            with _layout_errors():
                self.tracker.find_enclosure()  # The model may have been wrapped since attach.
        return self._due

    def before_update(self, update: Update, *, checked: bool) -> None:
        self.counter.stepped.add(update.optimizer)
        for call in self._in_steps.before_update:
            call(update, self._label if update.ends_step else None, self._guarded_live)
        if checked and update.optimizer is not None:
            live, just_checked = self._guarded_live(), self._last_checked == self.counter.steps
            self.inputs.begin(
                update.optimizer,
                live,
                closure=update.closure,
                just_checked=just_checked,
                settings_only=update.settings_only,
            )

    def after_update(self, update: Update, *, comparable: bool = True) -> Snapshot | None:
        """The step is not `comparable` if the replicas now differ by design.

        If the update ends a step, this returns that step's check or alarm, if it has one.
        """
        final = comparable and not self.tracker.late_gatherers
        for call in self._in_steps.after_update:
            call(update, final=final)
        if not update.ends_step:
            self.inputs.finish(self._guarded_live)
            return None
        self.counter.backward.reset()
        self._count_step()
        try:
            snapshot = self._check_step() if self._due and comparable else None
        finally:
            self.inputs.clear()
            checks_next = self._begin_next_step()
        self.inputs.reducers_after_step = self.inputs.reducer_states() if checks_next else None
        return snapshot or (self.take_alarm() if self._in_steps.take_alarm else None)

    def count_missed_step(self) -> None:
        """Counts a step that ended unnoticed. A check that was due is made at the next step."""
        self.counter.ordinary_until = 0
        self._count_step()
        if self.counter.schedule.regular(self.counter.steps):
            self._due = self._regular = True
        self.inputs.clear()
        self.inputs.reducers_after_step = None
        for probe in self.probes:
            probe.on_missed_step()

    def close(self) -> None:
        self.counter.ordinary_until, self._ordinary = 0, _REVOKED
        for probe in self.probes:
            probe.close()
        self.counter.backward.unwatch()

    # The short path, which does the same for a step in which only the history has work

    def allow_ordinary_steps(self, optimizer: str) -> None:
        """Call after a step of the only optimizer, if nothing else waits for the next."""
        counter, probes = self.counter, self._in_steps.in_ordinary_steps
        count = counter.schedule.steps_far_from_check(counter.steps + 1)
        if count <= 0 or len(probes) > 1 or self._due or self.tracker.late_gatherers:
            return
        if calls := probes[0].ordinary_step(optimizer) if probes else OrdinaryStep():
            self._ordinary, counter.ordinary_until = calls, counter.steps + count

    def begin_ordinary_step(self) -> bool:
        """Returns False if the step needs `begin` after all."""
        counter, schedule = self.counter, self.counter.schedule
        counter.stepping, count = True, self._collectives.collectives()
        if count == schedule.expected or not self._ordinary.begin(count, counter.passes_replayed):
            return False
        self._label, schedule.previous = self._collectives.tick(count), count
        return True

    def end_ordinary_step(self) -> None:
        counter = self.counter
        counter.backward.reset()
        if self._ordinary is _REVOKED:  # A hook has made a check within the step.
            self._count_step()
        else:
            self._ordinary.end()
            counter.steps += 1
        counter.stepping = counter.passes_replayed = False

    def _check_step(self) -> Snapshot | None:
        defers = self.tracker.late_gatherers and self._optimizers()
        if not defers and self.tracker.gather_pending():
            return None
        self._due, self._last_checked = False, self.counter.steps
        live = self.inputs.finish(self._guarded_live)
        if defers:
            self.deferred = self.inputs.collected()
            return None
        live = live or self._guarded_live()
        self._watch_backward(live.layout)
        return self._snapshot(live, self.inputs.collected().for_layout(live.layout))

    def _count_step(self) -> None:
        for call in self._in_steps.end_step:
            call()
        self.counter.steps += 1

    def _begin_next_step(self) -> bool:
        """Returns whether that step is one of the schedule's."""
        self.counter.passes_replayed = False
        regular = self.counter.schedule.regular(self.counter.steps + 1)
        for call in self._in_steps.begin_step:
            call(checked=regular or self._due)
        return regular

    def _snapshot(
        self,
        live: LiveTensors,
        inputs: tuple[Inputs, ...] = (),
        *,
        between_steps: bool = False,
        last: bool = False,
    ) -> Snapshot:
        request, plan = CheckRequest(live, inputs, between_steps, last), self.tracker.plan
        return Snapshot(
            self.counter.steps,
            tuple(filter(None, (probe.take(request) for probe in self.probes))),
            live.layout,
            inputs,
            self._label,
            any(wrapper.under_join() for wrapper in plan.reducers) if plan else False,
            self.counter.schedule.offset,
            self._regular,
            between_steps,
        )

    def _watch_backward(self, layout: Layout) -> None:
        if self._diagnostics and layout is not self._hooked_layout:
            self._hooked_layout, tracker = layout, self.tracker
            with self._diagnostics.guard(Stage.LAYOUT, "cannot count backward passes"):
                self.trained = (hookable := tracker.hookable())[-1:]
                self.counter.backward.watch(hookable, accumulating=bool(tracker.engines))

    def _guarded_live(self) -> LiveTensors:
        with _layout_errors():
            return self.live()

    def _gradient_group(self) -> dist.ProcessGroup | None:
        return self.tracker.plan.gradient_group() if self.tracker.plan else None


@contextlib.contextmanager
def _layout_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise LayoutError from error
