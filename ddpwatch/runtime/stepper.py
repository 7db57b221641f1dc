"""What the training thread does in a step. Only the user's own policy raises from here."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from ddpwatch import fingerprints
from ddpwatch.compat.world import devices_of, has_process_group
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.report import DivergenceError, Report
from ddpwatch.core.warnings import AT_THE_END, JobWarning, WarningCode
from ddpwatch.layout.entries import Layout
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.runtime import hooks
from ddpwatch.runtime.optimizers import ENDS_STEP, WatchedOptimizers
from ddpwatch.runtime.outstanding import OutstandingChecks
from ddpwatch.sampling.probe import Update
from ddpwatch.sampling.records import Snapshot
from ddpwatch.sampling.sampler import LayoutError, Sampler
from ddpwatch.verdict.results import Verdict

_LAST_READINGS_SECONDS = 3.0
_UNFOLLOWED_GRAPH = (
    "a step was captured into a CUDA graph whose replays ddpwatch cannot see, so they are NOT "
    f"CHECKED. Capture it with torch.cuda.graph after attach(), or {hooks.OWN_STEP}"
)
_ORDINARY = Update(None, closure=False, ends_step=True, late=False, settings_only=False)
"""Stands for the update of a step that takes the short path."""


class StepSource:
    """Something besides the optimizers' hooks that knows where steps begin and end.

    The stepper holds it, so it must hold the stepper only weakly.
    """

    def claims(self, stepper: "Stepper", number: int | None) -> bool:
        """Whether this source, and not the update that is beginning, will end the step."""
        return False

    def close(self) -> None:
        """Removes its hooks."""


class Stepper:
    """The hooks call `before` and `after`, which hand checks over and apply the policy."""

    def __init__(
        self,
        sampler: Sampler,
        optimizers: WatchedOptimizers,
        checks: OutstandingChecks,
        reporter: Reporter,
        diagnostics: Diagnostics,
        callback: Callable[[Report], object] | None,
    ) -> None:
        self.sampler: Sampler | None = sampler
        """None once detached, which lets go of the model and its process groups."""
        self.sources: list[StepSource] = []
        self.optimizers, self.checks, self.policy = optimizers, checks, checks.policy
        self.counter, self.reporter, self.diagnostics = sampler.counter, reporter, diagnostics
        self.calling_back = False
        self.holds_policy = False
        """While this is True, no step raises or calls back. `apply_policy` does that later."""
        self.on_captured_step: Callable[[int | None], bool] = lambda number: False
        """Returns whether the replays of the step that is being captured will be counted."""
        self.counted_replay = False
        """The last step was an optimizer's in a replay, and no `monitor.step()` has followed."""
        self.misses_replays = False
        """The hooks last ran in the capture of a graph whose replays are not counted."""
        self.repair: Callable[[Verdict], object] | None = None
        """Repairs the replicas together with the other ranks, or raises DivergenceError."""
        self.before_raise: Callable[[], object] = bool
        """Called as a DivergenceError leaves a step. It must not raise."""
        self._callback = callback
        self._pid, self._itself = os.getpid(), weakref.ref(self)
        self._comparable = True
        """The last step was meant to leave the replicas equal."""
        self._update: Update | None = None
        self._hooked = False
        self._has_no_events, self._seconds_before = checks.has_no_events, 0.0
        self.has_new_source: Callable[[], bool] = bool
        """Whether a source may now claim steps. The short path does not ask `sources`."""
        self._undo: list[Callable[[], object]] = []

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Takes the last readings when the script's `main` returns, before the model is freed.

        It does nothing under the garbage collector, which may run in any thread and has cleared
        `_itself`, nor at the interpreter's exit, when this module's names may be gone.
        """
        if not is_finalizing() and self._itself() and (sampler := self._own_sampler()):
            self._take_last_readings(sampler, whole=True)
            sampler.close()

    def check_at_attach(self) -> Layout | None:
        assert self.sampler
        with self._contained():
            layout, snapshot = self.sampler.at_attach()
            self.counter.stepping = snapshot is None
            if snapshot:
                self.checks.submit(snapshot)
            return layout
        return None

    def hook(self, number: int, optimizer: Any) -> None:
        """Installs the hooks, through which the optimizer keeps this object alive."""
        self._undo.append(hooks.install(optimizer, number, self))

    def note_unseen_steps(self, why: str, *, certain: bool = True) -> None:
        """The note stays until a step is seen. Unless `certain`, it is said only at the end."""
        counter, known = self.counter, self.counter.announced()
        counter.ordinary_until = 0
        counter.unseen = JobWarning(WarningCode.NOT_FULLY_CHECKED if certain else AT_THE_END, why)
        if certain and not known:
            counter.backward.on_change()

    def before(
        self, number: int | None, *, closure: bool, inputs: bool = True, settings_only: bool = False
    ) -> None:
        """`number` is the optimizer's, or None for a step that no hook saw."""
        if (sampler := self.sampler) is None:
            self._update = None
            return
        counter = self.counter
        if counter.steps < counter.ordinary_until and not closure and number is not None:
            started = perf_counter()
            try:
                usual = self._has_no_events() and not (
                    fingerprints.capturing() or self.has_new_source()
                )
                if usual and sampler.begin_ordinary_step():
                    self._update, self._seconds_before = _ORDINARY, perf_counter() - started
                    return
            except Exception:  # The long path meets it again, and logs it.
                pass
        self._update, self._hooked = None, (hooked := number is not None)
        counter.ordinary_until = 0
        if sampler.tracker.late_gatherers and hooked:
            sampler.tracker.note_update(ended=False)
        if sampler.deferred and hooked and not fingerprints.capturing():
            self.send_deferred(waiting=self.policy.waits)
        started, optimizers = perf_counter(), self.optimizers
        try:
            if fingerprints.capturing():
                self.misses_replays = not self.on_captured_step(number)
                return self.note_unseen_steps(_UNFOLLOWED_GRAPH) if self.misses_replays else None
            if hooked:
                self.misses_replays = self.counted_replay = False
            for source in self.sources:
                if source.claims(self, number):
                    self._comparable = False
                    return
            counter.unseen, name = None, None
            ends_step, missed, late = ENDS_STEP if number is None else optimizers.turn(number)
            if inputs and number is not None:
                name = optimizers.name(number)
            update = self._update = Update(name, closure, ends_step, late, settings_only)
            if missed:
                sampler.count_missed_step()
            if ends_step:
                counter.stepping = True
                self.checks.resume()
                due = sampler.begin(force_check=self.policy.force_check)
            else:
                due = sampler.expects_check() or self.policy.force_check
            if due and os.getpid() != self._pid:  # A forked child has no thread to take its checks.
                self.sampler = None
            else:
                sampler.before_update(update, checked=due)
        except Exception as error:
            self._fault(error)
        self.diagnostics.training_seconds += perf_counter() - started

    def after(self, *, comparable: bool = True) -> None:
        if (sampler := self.sampler) is None or (update := self._update) is None:
            return
        started = perf_counter()
        if update is _ORDINARY:
            self._update = None
            sampler.end_ordinary_step()
            self.diagnostics.training_seconds += perf_counter() - started + self._seconds_before
            return
        try:
            if self._hooked and sampler.tracker.late_gatherers:
                sampler.tracker.note_update(ended=True)
            if update.ends_step:
                self._comparable = comparable
            if snapshot := sampler.after_update(update, comparable=comparable):
                self.checks.apply_events()
                self._submit(snapshot, waiting=self.policy.waits)
            plain = comparable and update.optimizer is not None and not update.closure
            if plain and self.optimizers.is_single() and self.policy.is_idle():
                sampler.allow_ordinary_steps(update.optimizer or "")
        except Exception as error:
            self._fault(error)
        finally:
            self._update, self.counter.stepping = None, sampler.deferred is not None
            self.diagnostics.training_seconds += perf_counter() - started
        if update.ends_step and not self.holds_policy:
            self.apply_policy()

    def step(self, *, comparable: bool = True) -> None:
        """Counts a step that no hook saw."""
        self.before(None, closure=False)
        self.after(comparable=comparable)

    def apply_policy(self) -> None:
        if verdict := self.policy.to_raise(self.counter.steps):
            try:
                self._repair_or_raise(verdict)
            except DivergenceError:
                self.before_raise()
                raise
        elif self._callback:
            self.call_back()

    def send_deferred(self, *, waiting: bool = False) -> None:
        """Call where the weights are final."""
        if (sampler := self._own_sampler()) and sampler.deferred:
            with self._contained():
                snapshot = sampler.take_deferred()
                self.checks.apply_events()
                self._submit(
                    snapshot, waiting=waiting and snapshot.step > 0
                )  # Attach never raises.
            self.counter.stepping = False

    def send_alarm(self) -> None:
        """Sends a fault from a forward pass that no step has followed."""
        if sampler := self._own_sampler():
            with self.diagnostics.guard(Stage.FINGERPRINT):
                if alarm := sampler.take_alarm(_LAST_READINGS_SECONDS):
                    self.checks.submit(alarm)

    def flush(self) -> None:
        if self._own_sampler():
            with self.diagnostics.guard(Stage.EXCHANGE):
                self.checks.flush()
            self.diagnostics.verdict_thread.catch_up(1.0)

    def call_back(self) -> None:
        if self._callback and os.getpid() == self._pid:
            self.checks.apply_events()
            for report in self.policy.to_call_back():
                self.calling_back = True
                try:
                    self._callback(report)
                finally:
                    self.calling_back = False

    def close(self, *, in_training: bool) -> None:
        """`in_training` says that another thread may be in a step."""
        if (sampler := self.sampler) is None:
            return
        self._take_last_readings(sampler, whole=not in_training)
        self.counter.stepping, self.sampler = False, None
        undo, self._undo = self._undo, []  # A log handler may be detaching at the same time.
        for call in (sampler.close, *(source.close for source in self.sources), *undo):
            call()

    def _repair_or_raise(self, verdict: Verdict) -> None:
        if verdict.committed and verdict.repair_from is not None and self.repair:
            self.repair(verdict)
            return
        for probe in self.sampler.probes if self.sampler else ():
            probe.on_raise()
        if not verdict.committed:  # A committed one was sent only after its alert.
            self.reporter.wait_for_alert()
        raise DivergenceError(verdict.report)

    def _own_sampler(self) -> Sampler | None:
        """Returns None once detached, and in a forked child."""
        return self.sampler if os.getpid() == self._pid else None

    def _submit(self, snapshot: Snapshot, *, waiting: bool) -> None:
        self.checks.submit(snapshot, waiting=waiting)
        self.counter.stepping = False
        if waiting:
            self.checks.wait(snapshot.step)

    def _take_last_readings(self, sampler: Sampler, *, whole: bool) -> None:
        if sampler.deferred and not sampler.tracker.gather_pending():
            with self.diagnostics.guard(Stage.FINGERPRINT):
                # Behind a collective that hangs, the queue may be full, and a launch then blocks.
                if fingerprints.are_idle(devices_of(sampler.tracker.model), _LAST_READINGS_SECONDS):
                    self.send_deferred()
        self.send_alarm()
        if whole and self._comparable and self._update is None:
            self._read_final_weights(sampler)
        for probe in sampler.probes:
            probe.finish(_LAST_READINGS_SECONDS)

    def _read_final_weights(self, sampler: Sampler) -> None:
        """If it gives up, as when the GPU is busy, the closing line counts the unchecked steps."""
        try:
            tracker, devices = sampler.tracker, devices_of(sampler.tracker.model)
            ready = tracker.plan and not (tracker.gather_pending() or fingerprints.capturing())
            if ready and fingerprints.are_idle(devices, _LAST_READINGS_SECONDS):
                snapshot = sampler.at_the_end()
                if fingerprints.are_idle(devices, _LAST_READINGS_SECONDS):
                    self.checks.submit_final(snapshot)
        except Exception as error:
            if has_process_group():  # Without one, a model that has changed cannot be planned.
                self.diagnostics.fault(Stage.FINGERPRINT, error, "cannot read the final weights")

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        """Times the block and contains its faults. `before` and `after` do so inline, for speed."""
        started = perf_counter()
        try:
            yield
        except Exception as error:
            self._fault(error)
        finally:
            self.diagnostics.training_seconds += perf_counter() - started

    def _fault(self, error: Exception) -> None:
        if isinstance(error, LayoutError):
            self.diagnostics.fault(Stage.LAYOUT, error.__cause__ or error)
        else:
            self.diagnostics.fault(Stage.FINGERPRINT, error)
