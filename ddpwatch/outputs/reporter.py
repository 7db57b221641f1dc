"""Takes each verdict to the history, the log, the report files and the metrics."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from ddpwatch.core import environment
from ddpwatch.core.context import MonitorContext
from ddpwatch.core.diagnostics import Stage
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Report, Status
from ddpwatch.core.text import printable
from ddpwatch.outputs.closing_line import closing_line
from ddpwatch.outputs.files import ReportFiles
from ddpwatch.outputs.history import History
from ddpwatch.outputs.job_log import JobLog
from ddpwatch.outputs.metrics import Exporter
from ddpwatch.outputs.metrics.targets import run_name
from ddpwatch.outputs.numbering import StepNumbering
from ddpwatch.outputs.state import MonitorState
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.results import Verdict

_CLOSE_SECONDS = 3.0
_REMEMBERED_TIMEOUTS = 1024


def timestamped(verdict: Verdict) -> Verdict:
    return replace(verdict, report=replace(verdict.report, time=time.time()))


class Reporter:
    """A monitor's outputs. Any thread may call it, and the verdict thread does the work.

    Every rank keeps a history. Only rank 0 logs verdicts, writes files and exports metrics.
    """

    def __init__(self, context: MonitorContext, counter: StepCounter, kernel: str) -> None:
        world, options, diagnostics = context.world, context.options, context.diagnostics
        self.history = History()
        self.numbering = StepNumbering(options.start_step)
        self._run = run_name()
        self.job_log = JobLog(diagnostics, options.timeout)
        self._world, self._options, self._counter = world, options, counter
        self._kernel, self._diagnostics = kernel, diagnostics
        self._thread = diagnostics.verdict_thread
        self._files = ReportFiles(options.report_dir) if options.report_dir else None
        self._incident_path: str | None = None
        self._alert: Future[None] | None = None
        self._timed_out: deque[int] = deque(maxlen=_REMEMBERED_TIMEOUTS)
        self._attach_time = time.time()
        self._running = True
        # Without a process group, every process of a launch takes itself for rank 0.
        first = world.rank == 0 and (world.initialized or environment.is_first_rank())
        self.exporter = Exporter(options, self._run, self.state, diagnostics) if first else None
        self.logs_the_job = first and world.size > 1

    def state(self) -> MonitorState:
        history, diagnostics = self.history, self._diagnostics
        return MonitorState(
            self._running,
            self._kernel,
            self._world.size,
            self._options.every,
            self._counter.steps,
            self._attach_time,
            history.latest,
            history.incident,
            history.checks,
            history.incidents,
            dict(diagnostics.errors),
            diagnostics.dropped_checks,
            diagnostics.training_seconds,
            diagnostics.exchange_seconds + self._thread.cpu_seconds,
            history.last_full,
            history.non_finite,
        )

    def publish(self, verdict: Verdict, *, between_steps: bool = False) -> Verdict:
        """On rank 0, before any rank is told. Returns the verdict with its time and file."""
        report = self.numbering.numbered(verdict.report, between_steps=between_steps)
        verdict = replace(verdict, report=replace(report, run=self._run))
        return self._thread.call(lambda: self._publish(timestamped(verdict)))

    def deliver_alert(self, then: Callable[[], None] = lambda: None) -> threading.Event:
        """Returns at once. Sets the event and calls `then` when the incident has been exported."""
        alerted = threading.Event()

        def done(_: object) -> None:
            alerted.set()
            then()

        def start() -> None:
            if self.exporter is None:
                return done(None)
            seconds = self._options.scrape_wait * self._running
            self._alert = self._alert or self.exporter.start_delivery(seconds)
            self._alert.add_done_callback(done)

        self._thread.submit(start)
        return alerted

    def wait_for_alert(self) -> None:
        if self.exporter:
            self.deliver_alert().wait(self._options.scrape_wait + 1)

    def on_verdict(self, verdict: Verdict) -> None:
        """On every rank, when the verdict arrives. Returns once it is in the history."""
        if self._world.rank:
            self._thread.call(lambda: self._record(verdict))
        self._diagnostics.forget("no verdict")

    def on_missed_divergence(self, report: Report) -> None:
        self._thread.call(lambda: setattr(self, "history", self.history.with_divergence(report)))

    def on_store_lost(self, reason: str) -> None:
        self._warn_of_no_verdict(f"rank {self._world.rank} cannot reach the job's store ({reason})")

    def on_timeout(self, step: int, reason: str) -> None:
        """Records an inconclusive check. It does not wait, since a step may be the caller."""
        self._thread.submit(lambda: self._record_timeout(step, reason))

    def close(self) -> None:
        self._thread.submit(self._close)
        self._thread.stop(_CLOSE_SECONDS)

    def _publish(self, verdict: Verdict) -> Verdict:
        if verdict.new_incident:
            self._alert, self._incident_path = None, self._write(verdict.report)
        if verdict.report.status is Status.DIVERGED:
            verdict = replace(verdict, report=replace(verdict.report, path=self._incident_path))
        with self._diagnostics.guard(Stage.OUTPUT):
            self.job_log.announce(verdict)
        self._record(verdict)
        return replace(verdict, warnings=())

    def _record(self, verdict: Verdict) -> None:
        self.history = self.history.with_verdict(verdict)
        if self.exporter:
            self.exporter.changed()

    def _record_timeout(self, step: int, reason: str) -> None:
        if step in self._timed_out:  # The training and the exchange thread both keep the time.
            return
        self._timed_out.append(step)
        world, history = self._world, self.history
        shown = self.numbering.shown(step)
        warning = f"rank {world.rank} has no verdict on step {shown}: {reason}"
        silent = ranks_of([0] if world.rank else range(1, world.size))
        report = Report(
            Status.INCONCLUSIVE,
            step,
            last_good_step=history.latest.last_good_step if history.latest else None,
            ranks=ranks_of([world.rank]),
            missing_ranks=silent,
            unresponsive_ranks=silent,
            warnings=(warning,),
            coverage=0.0,
            warning_codes=history.latest.warning_codes if history.latest else (),
            run=history.latest.run if history.latest else self._run,
            every=self._options.every,
            safe_step=history.latest.safe_step if history.latest else None,
        )
        report = self.numbering.numbered(report)
        self._warn_of_no_verdict(warning)
        self._record(timestamped(Verdict(report, incident_open=history.incident is not None)))

    def _warn_of_no_verdict(self, why: str) -> None:
        self._diagnostics.once("no verdict", f"{why}. Checks are inconclusive; training goes on")

    def _close(self) -> None:
        if self._running:
            self._running = False
            if self.exporter:
                if self.logs_the_job:
                    line = closing_line(self.state(), self.history)
                    self._diagnostics.once("end", line, logging.INFO)
                self.exporter.close()

    def _write(self, report: Report) -> str | None:
        if self._files:
            what = f"cannot write the report into {printable(str(self._files.folder))}"
            with self._diagnostics.guard(Stage.OUTPUT, f"{what}; choose another with report_dir="):
                return self._files.write(report).path
        return None
