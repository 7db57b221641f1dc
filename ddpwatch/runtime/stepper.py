"""What the training thread does in a step. Only the user's own policy raises from here."""

import os
import time
import traceback
from collections.abc import Callable
from typing import Any

from torch import nn

from ddpwatch import fingerprints
from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.report import DivergenceError, Report
from ddpwatch.exchange.thread import Exchange
from ddpwatch.layout import Layout
from ddpwatch.outputs.reporter import Desk
from ddpwatch.runtime import hooks
from ddpwatch.runtime.replacement import when_replaced
from ddpwatch.sampling.sampler import Sampler

_REPLAYED = "steps that are replayed from a CUDA graph run no hooks; call monitor.step() after each"


class Stepper:
    def __init__(
        self,
        sampler: Sampler,
        exchange: Exchange,
        desk: Desk,
        journal: Journal,
        callback: Callable[[Report], object] | None,
    ) -> None:
        self.sampler: Sampler | None = sampler
        """None once detached, which lets go of the model and its process groups."""
        self._progress = sampler.progress
        self._exchange, self._desk, self._journal = exchange, desk, journal
        self._callback = callback
        self._pid = os.getpid()
        self._begun = False
        self._undo: list[Callable[[], object]] = []
        self.calling_back = False

    def check_at_attach(self) -> Layout | None:
        started = time.perf_counter()
        try:
            assert self.sampler
            sample = self.sampler.at_attach()
            self._exchange.submit(sample)
            return sample.layout
        except Exception as error:
            self._fault(error)
            return None
        finally:
            self._journal.training_seconds += time.perf_counter() - started

    def follow(self, optimizer: Any, model: nn.Module) -> None:
        """The optimizer then keeps this object alive."""
        self._undo = [hooks.install(optimizer, self)]
        if self._desk.exporter:
            self._undo.append(when_replaced(optimizer, model, self._desk.announcer.replaced))

    def begin(self, *, closure: bool, inputs: bool = True) -> None:
        self._begun = False
        if (sampler := self.sampler) is None:
            return
        started = time.perf_counter()
        try:
            if fingerprints.capturing():
                self._journal.once("unseen", _REPLAYED)
                return
            self._begun = self._progress.stepping = True
            self._exchange.resume()
            if sampler.begin(insist=self._desk.policy.insists):
                if os.getpid() != self._pid:  # A forked child has no thread to take its checks.
                    self.sampler = None
                elif inputs:
                    sampler.read_inputs(closure=closure)
        except Exception as error:
            self._fault(error)
        self._journal.training_seconds += time.perf_counter() - started

    def end(self, *, comparable: bool = True) -> None:
        if (sampler := self.sampler) is None or not self._begun:
            return
        started, policy, progress = time.perf_counter(), self._desk.policy, self._progress
        try:
            if sample := sampler.end(comparable=comparable):
                self._exchange.submit(sample, waiting=(waits := policy.waits))
                progress.stepping = False
                if waits:
                    self._exchange.await_verdict(sample.step)
        except Exception as error:
            self._fault(error)
        finally:
            progress.stepping = False
            self._journal.training_seconds += time.perf_counter() - started
        if report := policy.to_raise(progress.steps):
            raise DivergenceError(report)
        if self._callback:
            self.call_back()

    def step(self) -> None:
        self.begin(closure=False, inputs=False)
        self.end()

    def flush(self) -> None:
        if self.sampler and os.getpid() == self._pid:
            with self._journal.guard(Stage.EXCHANGE):
                self._exchange.flush()

    def call_back(self) -> None:
        if self._callback and os.getpid() == self._pid:
            for report in self._desk.policy.to_call_back():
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
        modules = (
            frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        in_layout = any(name.startswith("ddpwatch.layout") for name in modules)
        self._journal.fault(Stage.LAYOUT if in_layout else Stage.FINGERPRINT, error)
