"""Rank 0's log of the job: each incident and each warning once."""

import logging
import time

from ddpwatch.core.diagnostics import Diagnostics, log
from ddpwatch.core.message import message, spell_trend, with_hosts
from ddpwatch.core.ranks import spell
from ddpwatch.core.report import Report, Status
from ddpwatch.core.text import counted, listed, printable
from ddpwatch.layout import Layout
from ddpwatch.outputs.state import MonitorState
from ddpwatch.verdict.report_builder import ON_RANKS
from ddpwatch.verdict.results import Verdict

NO_REPLICAS = (
    "no tensor has a replica, so there is nothing to compare. To see whether the ranks start "
    "from the same weights, call ddpwatch.check(model) before sharding"
)
_NO_STEP = (
    "no step was seen, so only the initial weights were compared. Give attach() the optimizer, or "
    "call monitor.step() after each update"
)
_REPLACED = (
    "the watched optimizer was replaced. The new one's steps are NOT CHECKED until you call "
    "attach() with it"
)
_UNTHROTTLED = 10
_QUIET_SECONDS = 60.0


def log_unless_in_sync(report: Report) -> None:
    """For calls without a monitor, whose caller may not look at the result."""
    if report.status is not Status.IN_SYNC or report.warnings:
        level = logging.ERROR if report.status is Status.DIVERGED else logging.WARNING
        log.log(level, "%s", message(report))


class JobLog:
    """Decides which verdicts and warnings are worth a line in the log."""

    def __init__(self, diagnostics: Diagnostics, timeout: float, *, launched: bool = False) -> None:
        self._diagnostics, self._timeout = diagnostics, timeout
        self._launched = launched
        """By `ddpwatch run`, which follows new optimizers and always logs the last verdict."""
        self._logged = self._unlogged = 0
        self._quiet_until = 0.0
        self._open = False

    def attached(self, layout: Layout, line: str) -> None:
        self._diagnostics.once("attached" if layout.entries else "alone", line, logging.INFO)
        for warning in layout.warnings:
            self.warn(warning)

    def announce(self, verdict: Verdict) -> None:
        report = verdict.report
        for warning in report.warnings:
            self.warn(warning)
        if verdict.new_incident:
            self._incident(report)
        elif self._open and not verdict.incident_open:
            self._open = False
            log.info("ddpwatch: the replicas are in sync again at step %d", report.step)
        if report.status is Status.NOTHING_TO_COMPARE and report.step:  # Lazy modules fill later.
            self._diagnostics.once("alone", NO_REPLICAS)
        if report.non_finite:
            text = f"NaN or Inf in {listed(report.non_finite)} at step {report.step}"
            self._diagnostics.once("non-finite", text)
        if report.unexamined_ranks and report.status is Status.INCONCLUSIVE:
            self._diagnostics.once(
                "unexamined",
                f"the weights' digests differ at step {report.step}, but the ranks left or fell "
                "silent before they said in which tensors; call monitor.flush() before exit",
            )
        self._participants(report)

    def warn(self, warning: str) -> None:
        self._diagnostics.once(warning.partition(ON_RANKS)[0], printable(warning, 2000))

    def replaced(self) -> None:
        if not self._launched:
            self._diagnostics.once("unseen", _REPLACED)

    def log_final_status(self, state: MonitorState) -> None:
        """Speaks at the end where silence could be taken for health."""
        incident, latest, text = state.incident, state.latest, ""
        if incident and incident.trend:
            text = f"the replicas still differ at the end, and the drift is {spell_trend(incident)}"
        elif state.steps == 0 and sum(state.checks.values()) <= 1 and state.world_size > 1:
            self._diagnostics.once("unseen", _NO_STEP)
        elif latest and latest.status is Status.IN_SYNC and not incident:
            unchecked = state.steps - latest.step
            if self._launched or (latest.step <= 1 and unchecked > 0):
                text = f"in sync at step {latest.step}, the last check"
                if unchecked > 0:
                    text += (
                        f"; {counted(unchecked, 'later step')} went unchecked (every={state.every})"
                    )
        if text:
            self._diagnostics.once("end", text, logging.INFO)

    def _incident(self, report: Report) -> None:
        """Replicas that part and meet at every check must not flood the log."""
        now = time.monotonic()
        if self._logged >= _UNTHROTTLED and now < self._quiet_until:
            self._unlogged += 1
            return
        skipped = f"\n  note    {counted(self._unlogged, 'earlier incident')} went unlogged."
        log.error("%s%s", message(report), skipped * bool(self._unlogged))
        self._logged, self._unlogged = self._logged + 1, 0
        self._open, self._quiet_until = True, now + _QUIET_SECONDS

    def _participants(self, report: Report) -> None:
        silent = report.unresponsive_ranks
        if not report.missing_ranks:
            self._diagnostics.forget("unresponsive")
        elif silent and not any(set(host.ranks).intersection(silent) for host in report.hosts):
            text = f"no word from {spell(silent)}; every rank must call attach()"
            self._diagnostics.once("unresponsive", text)
        elif silent:
            self._diagnostics.once(
                "unresponsive",
                f"no answer from {with_hosts(silent, report)} to the check at step {report.step} "
                f"(timeout={self._timeout:g}): late, stopped or dead, and not compared meanwhile",
            )
