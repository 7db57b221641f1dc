"""Takes each verdict to the history, the log, the files, the metrics and the policy."""

import dataclasses
import os
import threading
import time

from ddpwatch.compat.world import World
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Report, Status
from ddpwatch.core.text import printable
from ddpwatch.outputs.files import ReportFiles
from ddpwatch.outputs.history import History
from ddpwatch.outputs.job_log import JobLog
from ddpwatch.outputs.metrics import Exporter
from ddpwatch.outputs.state import MonitorState
from ddpwatch.runtime.policy import Policy
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.results import Verdict


class Reporter:
    """Only rank 0 logs verdicts, writes files and exports metrics."""

    def __init__(
        self,
        world: World,
        options: Options,
        counter: StepCounter,
        kernel: str,
        diagnostics: Diagnostics,
    ) -> None:
        self.history = History()
        self.policy = Policy(raises=options.raises)
        self.job_log = JobLog(diagnostics, options.timeout)
        self._world, self._options, self._counter = world, options, counter
        self._kernel, self._diagnostics = kernel, diagnostics
        self._files = ReportFiles(options.report_dir) if options.report_dir else None
        self._path: str | None = None
        self._delivered = False
        self._attach_time = time.time()
        self._running = True
        self._proclaiming = threading.RLock()
        # Without a process group, every process of a launch takes itself for rank 0.
        first = world.rank == 0 and (world.initialized or os.environ.get("RANK", "0") == "0")
        self.exporter = Exporter(options, self.state, diagnostics) if first else None

    def state(self) -> MonitorState:
        history, diagnostics = self.history, self._diagnostics
        with history.lock:
            return MonitorState(
                self._running,
                self._kernel,
                self._world.size,
                self._options.every,
                self._counter.steps,
                self._attach_time,
                history.latest,
                history.incident,
                dict(history.checks),
                history.incidents,
                dict(diagnostics.errors),
                diagnostics.dropped_checks,
                diagnostics.training_seconds,
                diagnostics.background_seconds,
            )

    def publish(self, verdict: Verdict, *, raising: bool) -> Verdict:
        """On rank 0. If the verdict may end the job, it first gives the alert time to get out."""
        with self._proclaiming:
            diverged = verdict.report.status is Status.DIVERGED
            if verdict.new_incident:
                self._delivered, self._path = False, self._write(verdict.report)
            if diverged:
                report = dataclasses.replace(verdict.report, path=self._path)
                verdict = dataclasses.replace(verdict, report=report)
            with self._diagnostics.guard(Stage.OUTPUT):
                self.job_log.announce(verdict)
            self._record(verdict)
            if self.exporter and diverged and raising and not self._delivered:
                self._delivered = True
                self.exporter.deliver(self._options.scrape_wait * self._running)
            return verdict

    def on_verdict(self, verdict: Verdict, *, committed: bool) -> None:
        """On every rank, the verdict on a periodic check."""
        if self._world.rank:
            self._record(verdict)
        self._diagnostics.forget("unanswered")
        self.policy.on_verdict(verdict, self._counter.steps, committed=committed)

    def on_blocking_verdict(self, verdict: Verdict) -> None:
        """On every rank, the verdict on a blocking check."""
        if self._world.rank:
            self._record(verdict)
        self.policy.note(verdict)

    def recall(self, first_divergence: Report) -> None:
        self.history.recall(first_divergence)

    def cut_off(self, reason: str) -> None:
        text = f"rank {self._world.rank} cannot reach the job's store ({reason})"
        self._diagnostics.once("unanswered", f"{text}. Checks are inconclusive; training goes on")

    def unanswered(self, step: int, reason: str) -> None:
        world = self._world
        warning = f"rank {world.rank} has no verdict on step {step}: {reason}"
        silent = ranks_of([0] if world.rank else range(1, world.size))
        report = Report(
            Status.INCONCLUSIVE,
            step,
            last_good_step=self.history.latest.last_good_step if self.history.latest else None,
            ranks=ranks_of([world.rank]),
            missing_ranks=silent,
            unresponsive_ranks=silent,
            warnings=(warning,),
            time=time.time(),
        )
        self._diagnostics.once(
            "unanswered", f"{warning}. Checks are inconclusive; training goes on"
        )
        self.policy.unanswered()
        self._record(Verdict(report, open=self.history.incident is not None))

    def close(self) -> None:
        running, self._running = self._running, False
        if running and self.exporter:
            self.job_log.conclude(self.state())
            self.exporter.close()

    def _record(self, verdict: Verdict) -> None:
        self.history.record(verdict)
        if self.exporter:
            self.exporter.changed()

    def _write(self, report: Report) -> str | None:
        if self._files:
            what = f"cannot write the report into {printable(str(self._files.folder))}"
            with self._diagnostics.guard(Stage.OUTPUT, f"{what}; choose another with report_dir="):
                return self._files.write(report).path
        return None
