"""Takes each ruling to the history, the log, the files, the metrics and the policy."""

import dataclasses
import os
import threading
import time

from ddpwatch.compat.world import World
from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import Report, Status
from ddpwatch.core.text import printable
from ddpwatch.outputs.files import ReportFiles
from ddpwatch.outputs.history import History
from ddpwatch.outputs.job_log import Announcer
from ddpwatch.outputs.metrics import Exporter
from ddpwatch.outputs.state import State
from ddpwatch.runtime.policy import Policy
from ddpwatch.sampling.schedule import Progress
from ddpwatch.verdict.results import Ruling


class Desk:
    """Only rank 0 logs verdicts, writes files and exports metrics."""

    def __init__(
        self, world: World, options: Options, progress: Progress, kernel: str, journal: Journal
    ) -> None:
        self.history = History()
        self.policy = Policy(raises=options.raises)
        self.announcer = Announcer(journal, options.timeout)
        self._world, self._options, self._progress = world, options, progress
        self._kernel, self._journal = kernel, journal
        self._files = ReportFiles(options.report_dir) if options.report_dir else None
        self._path: str | None = None
        self._delivered = False
        self._attach_time = time.time()
        self._running = True
        self._proclaiming = threading.RLock()
        # Without a process group, every process of a launch takes itself for rank 0.
        first = world.rank == 0 and (world.initialized or os.environ.get("RANK", "0") == "0")
        self.exporter = Exporter(options, self.state, journal) if first else None

    def state(self) -> State:
        history, journal = self.history, self._journal
        with history.lock:
            return State(
                self._running,
                self._kernel,
                self._world.size,
                self._options.every,
                self._progress.steps,
                self._attach_time,
                history.latest,
                history.incident,
                dict(history.checks),
                history.incidents,
                dict(journal.errors),
                journal.dropped_checks,
                journal.training_seconds,
                journal.background_seconds,
            )

    def proclaim(self, ruling: Ruling, *, raising: bool) -> Ruling:
        """On rank 0. If the ruling may end the job, it first gives the alert time to get out."""
        with self._proclaiming:
            diverged = ruling.report.status is Status.DIVERGED
            if ruling.fresh:
                self._delivered, self._path = False, self._write(ruling.report)
            if diverged:
                report = dataclasses.replace(ruling.report, path=self._path)
                ruling = dataclasses.replace(ruling, report=report)
            with self._journal.guard(Stage.OUTPUT):
                self.announcer.announce(ruling)
            self._record(ruling)
            if self.exporter and diverged and raising and not self._delivered:
                self._delivered = True
                self.exporter.deliver(self._options.scrape_wait * self._running)
            return ruling

    def hear(self, ruling: Ruling, *, committed: bool) -> None:
        """On every rank, the ruling on a periodic check."""
        if self._world.rank:
            self._record(ruling)
        self._journal.forget("unanswered")
        self.policy.hear(ruling, self._progress.steps, committed=committed)

    def hear_directly(self, ruling: Ruling) -> None:
        """On every rank, the ruling on a blocking check."""
        if self._world.rank:
            self._record(ruling)
        self.policy.note(ruling)

    def recall(self, first_divergence: Report) -> None:
        self.history.recall(first_divergence)

    def cut_off(self, reason: str) -> None:
        text = f"rank {self._world.rank} cannot reach the job's store ({reason})"
        self._journal.once("unanswered", f"{text}. Checks are inconclusive; training goes on")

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
        self._journal.once("unanswered", f"{warning}. Checks are inconclusive; training goes on")
        self.policy.unanswered()
        self._record(Ruling(report, open=self.history.incident is not None))

    def close(self) -> None:
        running, self._running = self._running, False
        if running and self.exporter:
            self.announcer.conclude(self.state())
            self.exporter.close()

    def _record(self, ruling: Ruling) -> None:
        self.history.record(ruling)
        if self.exporter:
            self.exporter.changed()

    def _write(self, report: Report) -> str | None:
        if self._files:
            what = f"cannot write the report into {printable(str(self._files.folder))}"
            with self._journal.guard(Stage.OUTPUT, f"{what}; choose another with report_dir="):
                return self._files.write(report).path
        return None
