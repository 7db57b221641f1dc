"""A monitor's collective calls: a blocking check, a repair, and the report on a resume."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from ddpwatch import fingerprints, repair
from ddpwatch.compat.world import devices_of
from ddpwatch.core import codec
from ddpwatch.core.context import MonitorContext
from ddpwatch.core.report import DivergenceError, Report
from ddpwatch.core.text import describe_error
from ddpwatch.exchange.worker import Worker
from ddpwatch.layout import Layout
from ddpwatch.runtime.blocking import BlockingCheck
from ddpwatch.runtime.stepper import Stepper
from ddpwatch.sampling.records import CheckRecords, RecordBuilder
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.transport.collectives import CollectiveTransport, open_transport, own_group
from ddpwatch.transport.roll_call import roll_call
from ddpwatch.transport.together import failing, together
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.results import RankLocal, Verdict

T = TypeVar("T")


class MonitorCalls:
    """Every rank must make each call. The stepper holds this, so this holds it only weakly."""

    def __init__(
        self, context: MonitorContext, stepper: Stepper, analyzer: Analyzer, worker: Worker
    ) -> None:
        self.context, self.analyzer, self.reporter = context, analyzer, stepper.reporter
        self._stepper, self._worker, self._pid = weakref.ref(stepper), worker, os.getpid()
        self._builder = RecordBuilder(context.world, context.options.every, worker.masks)
        self._on_own_group = False
        stepper.repair = self.enforce

    @property
    def stepper(self) -> Stepper:
        stepper = self._stepper()
        assert stepper  # Each caller holds it.
        return stepper

    def sampler(self) -> Sampler:
        """Raises RuntimeError unless a collective may start now."""
        if (sampler := self.stepper.sampler) is None or os.getpid() != self._pid:
            raise RuntimeError(
                "ddpwatch: this monitor was detached, or its process group was destroyed"
            )
        if self.stepper.calling_back:
            raise RuntimeError(
                "ddpwatch: ranks call on_divergence at different steps, so it cannot start a "
                'collective. Use on_divergence="raise", and call this where you catch the error'
            )
        return sampler

    def roll_call(self, call: str) -> contextlib.AbstractContextManager[None]:
        self.sampler()
        return roll_call(call, self.context.world, None, self.context.options.timeout)

    def leave_default_group(self) -> None:
        """From now on, the calls stay clear of a save that goes on in the background."""
        self._on_own_group = self.context.world.size > 1

    def group(self) -> "dist.ProcessGroup | None":
        return own_group() if self._on_own_group else None

    def transport(self) -> CollectiveTransport:
        devices = devices_of(self.sampler().tracker.model)
        return open_transport(self.context.world, self.group(), devices)

    def stops_for(self, report: Report) -> bool:
        return self.context.options.raises and report.fault is not None

    def after_earlier_checks(self, work: Callable[[], T]) -> Callable[[], T]:
        """Finishes them, and returns `work`, or else work that tells the other ranks the error.

        Call it before any wait for those ranks, whose steps may wait for this one.
        """
        try:  # A failed GPU delivers no earlier check, so that is found out first.
            fingerprints.wait_for_devices(devices_of(self.sampler().tracker.model))
            self._finish_step()
        except Exception as error:
            return failing(error)
        return work

    def check(self, raises_for: Callable[[Report], bool] = lambda _: False) -> Verdict:
        """If the caller `raises_for` the report, rank 0 first waits until it has been exported."""
        sampler = self.sampler()
        devices = devices_of(sampler.tracker.model)
        if not self.stepper.optimizers.named():  # Such calls may be all that it is used for.
            sampler.counter.backward.reset()

        def read() -> CheckRecords:
            with fingerprints.raise_if_gpu_failed(devices):
                return self._builder.read(sampler.on_demand(), self._worker.auto_ignored)

        work = self.after_earlier_checks(read)
        check = BlockingCheck(
            self.transport(),
            self.analyzer,
            self.context.diagnostics,
            lambda verdict: self._publish(verdict, raises_for),
        )
        return self._take(check.run(work))

    def announce(self, report: Report) -> Verdict:
        """Publishes the report on a resume, which is the same on each rank."""
        self._finish_step()
        options, steps = self.context.options, self.stepper.counter.steps
        why = "no replica has sound weights" if options.on_divergence == "repair" else None
        report = dataclasses.replace(
            report, step=steps, every=options.every, not_repaired=report.fault and why
        )

        def publish(_: object) -> bytes:
            is_open = self.reporter.history.incident is not None
            return codec.encode(
                self._publish(Verdict(report, bool(report.fault), is_open), self.stops_for)
            )

        answer = together(self.transport(), bytes, publish, senders=())
        return self._take(codec.decode(Verdict, answer))

    def enforce(self, verdict: Verdict) -> Report:
        """Repairs or raises, if the policy says so. Returns the report that then holds."""
        if not self.stops_for(report := verdict.report):
            return report
        if (source := verdict.repair_from) is None:
            raise DivergenceError(report)
        try:
            with self.roll_call("a repair"):
                after, _ = self.resync(source)
        except Exception as error:
            why = f"the repair failed ({describe_error(error)})"
            raise DivergenceError(dataclasses.replace(report, not_repaired=why)) from error
        if after.fault:
            raise DivergenceError(
                dataclasses.replace(after, not_repaired="the repair left a fault")
            )
        ranks = [each["rank"] for each in report.suspect_devices]
        self.context.diagnostics.verdict_thread.call(lambda: self.analyzer.repaired.update(ranks))
        self.reporter.on_repair(report, source)
        return after

    def resync(self, source: int) -> tuple[Report, Layout]:
        """Returns the report of the check that follows, and this rank's layout."""
        sampler, call = self.sampler(), self.context.diagnostics.verdict_thread.call
        tracker = sampler.tracker

        def prepare() -> repair.TrainingState:
            self._finish_step()
            optimizers = repair.optimizers_of(tracker.model, self.stepper.optimizers.named())
            live = tracker.live(optimizers)
            return repair.TrainingState(live, optimizers, [each.unit for each in tracker.units])

        def rank_local() -> RankLocal:
            call(self.analyzer.forget_unraised)
            call(lambda: self.analyzer.note_non_finite(()))
            return call(self.analyzer.rank_local)

        with sampler.counter.collectives_counter.paused():
            world, model = self.context.world, tracker.model
            layout = repair.copy_from(source, world, self.transport(), model, prepare, rank_local)
        for probe in sampler.probes:
            probe.on_repair()
        report = self.check().report
        self.stepper.policy.reset()
        return report, layout

    def _finish_step(self) -> None:
        """Verdicts build on each other, so those of earlier checks come before a blocking one."""
        self.sampler().tracker.finish_gather()
        self.stepper.send_deferred()
        self.stepper.flush()

    def _publish(self, verdict: Verdict, raises_for: Callable[[Report], bool]) -> Verdict:
        verdict = self.reporter.publish(verdict, between_steps=True)
        if raises_for(verdict.report):
            self.reporter.wait_for_alert()
        return verdict

    def _take(self, verdict: Verdict) -> Verdict:
        self.reporter.on_verdict(verdict)
        self.stepper.checks.apply_events()
        self.stepper.policy.on_blocking_verdict(verdict)
        return verdict
