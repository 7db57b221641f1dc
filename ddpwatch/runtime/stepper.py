"""What the training thread does in a step. Only the user's own policy raises from here."""

import os
import time
from collections.abc import Callable
from typing import Any

from torch import nn

from ddpwatch import fingerprints
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.report import DivergenceError, Report
from ddpwatch.layout import Layout
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.runtime import hooks
from ddpwatch.runtime.outstanding import OutstandingChecks
from ddpwatch.runtime.replacement import when_replaced
from ddpwatch.sampling.sampler import LayoutError, Sampler

_REPLAYED = "steps that are replayed from a CUDA graph run no hooks; call monitor.step() after each"


class Stepper:
    """The optimizer's hooks call `begin` and `end`, which take snapshots and apply the policy."""

    def __init__(
        self,
        sampler: Sampler,
        checks: OutstandingChecks,
        reporter: Reporter,
        diagnostics: Diagnostics,
        callback: Callable[[Report], object] | None,
    ) -> None:
        self.sampler: Sampler | None = sampler
        """None once detached, which lets go of the model and its process groups."""
        self.checks, self.policy = checks, checks.policy
        self.calling_back = False
        self._counter = sampler.counter
        self._reporter, self._diagnostics, self._callback = reporter, diagnostics, callback
        self._pid = os.getpid()
        self._begun = False
        self._undo: list[Callable[[], object]] = []

    def check_at_attach(self) -> Layout | None:
        started = time.perf_counter()
        try:
            assert self.sampler
            snapshot = self.sampler.at_attach()
            self.checks.submit(snapshot)
            return snapshot.layout
        except Exception as error:
            self._fault(error)
            return None
        finally:
            self._diagnostics.training_seconds += time.perf_counter() - started

    def follow(self, optimizer: Any, model: nn.Module) -> None:
        """Installs the hooks, through which the optimizer keeps this object alive."""
        self._undo = [hooks.install(optimizer, self)]
        if self._reporter.exporter:
            self._undo.append(when_replaced(optimizer, model, self._reporter.job_log.replaced))

    def begin(self, *, closure: bool, inputs: bool = True) -> None:
        self._begun = False
        if (sampler := self.sampler) is None:
            return
        started = time.perf_counter()
        try:
            if fingerprints.capturing():
                self._diagnostics.once("unseen", _REPLAYED)
                return
            self._begun = self._counter.stepping = True
            self.checks.resume()
            if sampler.begin(force_check=self.policy.force_check):
                if os.getpid() != self._pid:  # A forked child has no thread to take its checks.
                    self.sampler = None
                elif inputs:
                    sampler.read_inputs(closure=closure)
        except Exception as error:
            self._fault(error)
        self._diagnostics.training_seconds += time.perf_counter() - started

    def end(self, *, comparable: bool = True) -> None:
        if (sampler := self.sampler) is None or not self._begun:
            return
        started, checks, counter = time.perf_counter(), self.checks, self._counter
        try:
            if snapshot := sampler.end(comparable=comparable):
                checks.apply_events()
                checks.submit(snapshot, waiting=(waits := self.policy.waits))
                counter.stepping = False
                if waits:
                    checks.wait(snapshot.step)
        except Exception as error:
            self._fault(error)
        finally:
            counter.stepping = False
            self._diagnostics.training_seconds += time.perf_counter() - started
        if verdict := self.policy.to_raise(counter.steps):
            if not verdict.committed:  # A committed one was sent only after its alert.
                self._reporter.wait_for_alert()
            raise DivergenceError(verdict.report)
        if self._callback:
            self.call_back()

    def step(self) -> None:
        self.begin(closure=False, inputs=False)
        self.end()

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

    def close(self) -> None:
        undo, self._undo, self.sampler = self._undo, [], None
        for call in undo:
            call()

    def _fault(self, error: Exception) -> None:
        if isinstance(error, LayoutError):
            self._diagnostics.fault(Stage.LAYOUT, error.__cause__ or error)
        else:
            self._diagnostics.fault(Stage.FINGERPRINT, error)
