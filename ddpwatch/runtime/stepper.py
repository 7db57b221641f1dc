"""What the training thread does in a step. Only the user's own policy raises from here."""

import logging
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from ddpwatch import fingerprints
from ddpwatch.compat.world import devices_of, has_process_group
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.report import DivergenceError, Report
from ddpwatch.core.text import printable
from ddpwatch.core.warnings import AT_THE_END, JobWarning, WarningCode
from ddpwatch.layout import Layout
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.runtime import hooks, succession
from ddpwatch.runtime.averagers import ScriptAveragers
from ddpwatch.runtime.optimizers import Turn, WatchedOptimizers
from ddpwatch.runtime.outstanding import OutstandingChecks
from ddpwatch.runtime.succession import Succession, Takeover, Unfollowed
from ddpwatch.sampling.sampler import LayoutError, Sampler

_LAST_READINGS_SECONDS = 3.0
_MIN_UNAVERAGED = 100
"""Steps without a call of an averager, beyond which checks are said to have stopped."""
_UNAVERAGED = (
    "checks wait for a model averager that has not been called for long, so these steps are NOT "
    "CHECKED. If it is no longer used, delete it"
)
_REPLAYED = (
    "steps that are replayed from a CUDA graph run no hooks, so they are NOT CHECKED. To check "
    f"them, {hooks.OWN_STEP}"
)
_UNFOLLOWED = (
    "a new {} trains {}, and its steps are NOT CHECKED. Call attach() again, with it and that "
    "model's present wrapper"
)
_BY_HAND = (
    "with monitor.step(), a wrong learning rate or a fault in master weights may go unseen. Pass "
    "attach() DeepSpeed's or Megatron's optimizer to compare those too"
)
_PENDING = (
    "with overlap_param_gather, the weights are not final at monitor.step(), so NOTHING IS "
    "CHECKED. Pass the optimizer to attach()"
)


class Stepper:
    """The hooks call `before` and `after`, which take snapshots and apply the policy."""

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
        self.optimizers, self.checks, self.policy = optimizers, checks, checks.policy
        self.calling_back = False
        self.end: Callable[[], None] = lambda: None
        self._counter = sampler.counter
        self._reporter, self._diagnostics, self._callback = reporter, diagnostics, callback
        self._pid, self._itself = os.getpid(), weakref.ref(self)
        self._succession = Succession(optimizers)
        self._averagers = ScriptAveragers(self._end_averaged_step)
        self._replayed = False
        """The hooks last ran while a CUDA graph was captured."""
        self._comparable = True
        """The last step was meant to leave the replicas equal."""
        self._monitor: Callable[[], object] = lambda: None
        self._begun = self._ends_step = self._hooked = self._within_engine = False
        self._hooked_layout: Layout | None = None
        self._undo: list[Callable[[], object]] = [self._averagers.close]
        if sampler.history:
            self._undo.append(sampler.history.close)
        if sampler.gathers is not None:
            self._undo.append(sampler.gathers.close)
            # Weakly: the probe holds the model, which may hold the optimizer and so this object.
            close = weakref.WeakMethod(sampler.gathers.close)
            weakref.finalize(self, lambda: (call := close()) and call()).atexit = False

    def __del__(self) -> None:
        """As when the script's `main` returns. The model is about to be freed too.

        The garbage collector may run in any thread, at any point. It clears weak references first.
        """
        if self._itself() and os.getpid() == self._pid and not sys.is_finalizing():
            self._take_last_readings(whole=True)

    def check_at_attach(self) -> Layout | None:
        started = time.perf_counter()
        try:
            assert self.sampler
            layout, snapshot = self.sampler.at_attach()
            self._counter.stepping = snapshot is None
            if snapshot:
                self.checks.submit(snapshot)
            self._watch_backward(self.sampler, layout)
            return layout
        except Exception as error:
            self._fault(error)
            return None
        finally:
            self._diagnostics.training_seconds += time.perf_counter() - started

    def hook(self) -> None:
        """Installs the hooks, through which the optimizers keep this object alive."""
        for number, optimizer in self.optimizers.numbered().items():
            self._undo.append(hooks.install(optimizer, number, self))
        for engine in (
            self.sampler.tracker.engines if self.sampler and self.optimizers.named() else ()
        ):
            if engine.whole_step:
                with self._diagnostics.guard(Stage.LAYOUT, "cannot follow the engine's steps"):
                    self._undo.append(
                        hooks.around(engine.wrapper, engine.whole_step, self._on_engine_step)
                    )

    def follow_successors(self, monitor: object, end: Callable[[], None]) -> None:
        self._monitor, self.end = weakref.ref(monitor), end
        succession.subscribe(self)
        succession.warn_if_freed(self if self._reporter.logs_the_job else None)
        for optimizer in self.optimizers.named().values():
            self._hand_over_when_freed(optimizer)

    def on_other_step(self, optimizer: Any, *, watched: bool) -> None:
        """`watched` says that another monitor watches this optimizer."""
        if (sampler := self.sampler) is None:
            return
        with self._diagnostics.guard(Stage.LAYOUT, "cannot follow a new optimizer"):
            related = self._succession.is_related(optimizer, sampler)
            if watched:
                if related:
                    self._counter.backward.reset()
            elif not related:
                self._note_unfollowed(self._succession.unfollowed(optimizer))
            elif takeover := self._succession.takeover(optimizer, sampler):
                self._follow(takeover, sampler)

    def note_unseen_steps(self, why: str, *, certain: bool = True) -> None:
        """Until the next step that is seen. Unless it is `certain`, it is said only at the end."""
        counter, known = self._counter, self._counter.announced()
        counter.unseen = JobWarning(WarningCode.NOT_FULLY_CHECKED if certain else AT_THE_END, why)
        if certain and not known:
            counter.backward.on_change()

    def before(self, number: int | None, *, closure: bool, inputs: bool = True) -> None:
        """`number` is the optimizer's, or None for a step that the user counts."""
        self._begun = False
        if (sampler := self.sampler) is None:
            return
        self._hooked = number is not None
        self._tell_late_gatherers(sampler, ended=False)
        if sampler.deferred and self._hooked:
            self.send_deferred(waiting=self.policy.waits)
        started = time.perf_counter()
        try:
            if fingerprints.capturing():
                self._replayed = True
                return self.note_unseen_steps(_REPLAYED)
            self._replayed &= number is None
            if number is not None and self._is_left_to_averager(number, sampler):
                return
            self._succession.on_watched_step(number)
            self._counter.unseen = None
            turn = Turn(ends_step=True) if number is None else self.optimizers.turn(number)
            self._ends_step, missed, late = turn
            self._begun = True
            if missed:
                sampler.count_missed_step()
            if self._ends_step:
                self._counter.stepping = True
                self.checks.resume()
                due = sampler.begin(force_check=self.policy.force_check)
            else:
                due = sampler.expects_check() or self.policy.force_check
            name = self.optimizers.name(number) if inputs and number is not None else None
            sampler.record(name, closure=closure, ends_step=self._ends_step, late=late)
            if due and os.getpid() != self._pid:  # A forked child has no thread to take its checks.
                self.sampler = None
            elif due and name is not None:
                sampler.read_inputs(name, closure=closure)
        except Exception as error:
            self._fault(error)
        self._diagnostics.training_seconds += time.perf_counter() - started

    def after(self, *, comparable: bool = True) -> None:
        if (sampler := self.sampler) is None or not self._begun:
            return
        started, checks, counter = time.perf_counter(), self.checks, self._counter
        gathers = sampler.gathers
        try:
            self._tell_late_gatherers(sampler, ended=True)
            if gathers:
                gathers.note_update()
            if sampler.history:
                sampler.history.after(comparable and not sampler.tracker.late_gatherers)
            if not self._ends_step:
                return sampler.continue_step()
            counter.backward.reset()
            self._comparable = comparable
            snapshot = sampler.end(comparable=comparable)
            if check := snapshot or (gathers.alarm(counter.steps) if gathers else None):
                checks.apply_events()
                checks.submit(check, waiting=(waits := self.policy.waits))
                counter.stepping = False
                if snapshot:
                    self._watch_backward(sampler, snapshot.layout)
                if waits:
                    checks.wait(check.step)
        except Exception as error:
            self._fault(error)
        finally:
            self._begun, counter.stepping = False, sampler.deferred is not None
            self._diagnostics.training_seconds += time.perf_counter() - started
        if not self._within_engine:
            self._apply_policy()

    def step(self) -> None:
        """Under a training library whose optimizer is hooked, the hooks have counted the step."""
        pending = False
        if (sampler := self.sampler) and sampler.tracker.engines:
            if self.optimizers.named() and not self._replayed:
                return
            pending = sampler.tracker.gather_pending()
            if not (pending or self._replayed) and self._reporter.exporter:
                self._diagnostics.once("by hand", _BY_HAND, logging.INFO)
        self.before(None, closure=False)
        self.after()
        if pending:
            self.note_unseen_steps(_PENDING)

    def send_deferred(self, *, waiting: bool = False) -> None:
        """Call where the weights are final."""
        if (sampler := self.sampler) and sampler.deferred and os.getpid() == self._pid:
            started = time.perf_counter()
            try:
                snapshot = sampler.take_deferred()
                self.checks.apply_events()
                # Nothing raises from attach.
                self.checks.submit(snapshot, waiting=(waits := waiting and snapshot.step > 0))
                self._counter.stepping = False
                if waits:
                    self.checks.wait(snapshot.step)
            except Exception as error:
                self._fault(error)
            finally:
                self._counter.stepping = False
                self._diagnostics.training_seconds += time.perf_counter() - started

    def send_alarm(self) -> None:
        """For a fault in a forward pass that no step has followed."""
        if (sampler := self.sampler) and sampler.gathers and os.getpid() == self._pid:
            with self._diagnostics.guard(Stage.FINGERPRINT):
                sampler.gathers.wait(_LAST_READINGS_SECONDS)
                if alarm := sampler.gathers.alarm(self._counter.steps):
                    self.checks.submit(alarm)

    def flush(self) -> None:
        if self.sampler and os.getpid() == self._pid:
            with self._diagnostics.guard(Stage.EXCHANGE):
                self.checks.flush()
            self._diagnostics.verdict_thread.catch_up(1.0)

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
        self._take_last_readings(whole=not in_training)
        succession.warn_if_freed(None)
        self._counter.stepping = False
        undo, self._undo, self.sampler = self._undo, [], None
        for call in undo:
            call()
        self._counter.backward.unwatch()

    def _take_last_readings(self, *, whole: bool) -> None:
        if (sampler := self.sampler) is None:
            return
        if not sampler.tracker.gather_pending():
            self.send_deferred()
        self.send_alarm()
        if whole and self._comparable and not self._begun:
            self._read_final_weights(sampler)
        if ring := self._counter.ring:
            ring.memory.wait(_LAST_READINGS_SECONDS)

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
                self._diagnostics.fault(Stage.FINGERPRINT, error, "cannot read the final weights")

    def _is_left_to_averager(self, number: int, sampler: Sampler) -> bool:
        averagers = self._averagers
        if averagers.may_have_changed():
            averagers.search(self.optimizers.named().values(), checked=sampler.expects_check())
        left, missed = averagers.turn(self.optimizers.name(number))
        if missed:
            sampler.count_missed_step()
            self._counter.backward.reset()
            if averagers.steps_without_call > max(self._counter.schedule.every, _MIN_UNAVERAGED):
                self.note_unseen_steps(_UNAVERAGED)
        self._comparable &= not left
        return left

    def _end_averaged_step(self, comparable: bool) -> None:
        self.before(None, closure=False)
        self.after(comparable=comparable)

    def _note_unfollowed(self, found: Unfollowed | None) -> None:
        if found and found.trains_the_model:
            text = _UNFOLLOWED.format(printable(found.name), "the model or a copy of it")
            self.note_unseen_steps(text, certain=found.lasting)
        elif found and self._reporter.logs_the_job:
            text = _UNFOLLOWED.format(printable(found.name), "another model")
            self._diagnostics.once("another model", text)

    def _tell_late_gatherers(self, sampler: Sampler, *, ended: bool) -> None:
        for wrapper in sampler.tracker.late_gatherers if self._hooked else ():
            wrapper.note_step(ended=ended)

    def _on_engine_step(self, *, ended: bool) -> None:
        """An error from within an engine's step would leave it half done."""
        self._within_engine = not ended
        if ended and self.sampler:
            self._apply_policy()

    def _apply_policy(self) -> None:
        if verdict := self.policy.to_raise(self._counter.steps):
            if self.sampler and self.sampler.gathers:
                self.sampler.gathers.allow_alarm()
            if not verdict.committed:  # A committed one was sent only after its alert.
                self._reporter.wait_for_alert()
            raise DivergenceError(verdict.report)
        if self._callback:
            self.call_back()

    def _follow(self, takeover: Takeover, sampler: Sampler) -> None:
        for _ in range(takeover.missed_steps):
            sampler.count_missed_step()
        number = self.optimizers.take_over(takeover.optimizer, beside=takeover.beside)
        self._undo.append(hooks.install(takeover.optimizer, number, self))
        self._hand_over_when_freed(takeover.optimizer)
        sampler.note_new_optimizer(self.optimizers.name(number))
        if self._reporter.exporter:
            text = f"following a new optimizer, {type(takeover.optimizer).__name__}"
            self._diagnostics.once(text, text, logging.INFO)

    def _watch_backward(self, sampler: Sampler, layout: Layout) -> None:
        if layout is not self._hooked_layout:
            self._hooked_layout = layout
            with self._diagnostics.guard(Stage.LAYOUT, "cannot count backward passes"):
                tracker = sampler.tracker
                self._counter.backward.watch(tracker.hookable(), accumulating=bool(tracker.engines))

    def _hand_over_when_freed(self, optimizer: Any) -> None:
        hand_over = weakref.WeakMethod(self._hand_over)
        weakref.finalize(optimizer, lambda: (call := hand_over()) and call()).atexit = False

    def _hand_over(self) -> None:
        """Without the user's reference to the monitor, only an optimizer keeps it alive."""
        if self.sampler and not (self._monitor() or self.optimizers.named()):
            with self._diagnostics.guard(Stage.LAYOUT, "cannot follow a new optimizer"):
                self._succession.hand_over(self, self.sampler)

    def _fault(self, error: Exception) -> None:
        if isinstance(error, LayoutError):
            self._diagnostics.fault(Stage.LAYOUT, error.__cause__ or error)
        else:
            self._diagnostics.fault(Stage.FINGERPRINT, error)
