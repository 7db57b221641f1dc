"""Rank 0's log of the job: each incident and each warning once."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from ddpwatch.core.diagnostics import Diagnostics
from ddpwatch.core.log import log
from ddpwatch.core.message import message, restart_advice, shown_step, spell_non_finite, with_hosts
from ddpwatch.core.ranks import Ranks, spell
from ddpwatch.core.report import Report, Status, saw_no_gather
from ddpwatch.core.text import counted, printable
from ddpwatch.core.warnings import SET_UP, SHARDS_ONLY, JobWarning
from ddpwatch.layout import Layout
from ddpwatch.verdict.results import Verdict

NO_REPLICAS = "each parameter lacks a replica or is left out, so there is nothing to compare"
_TORCHFT = (
    "torchft's replica groups CANNOT BE COMPARED with each other, since each has its own store and "
    "world. Only the ranks within one group can"
)
_UNTHROTTLED = 10
_QUIET_SECONDS = 60.0
_LINES_PER_TOPIC = 3
_UNCONFIRMED_CHECKS = 3


def log_unless_in_sync(report: Report) -> None:
    """For calls without a monitor, whose caller may not look at the result."""
    if report.status is not Status.IN_SYNC or report.warnings:
        level = logging.ERROR if report.status is Status.DIVERGED else logging.WARNING
        log.log(level, "%s", message(report))


class JobLog:
    """Decides which verdicts and warnings are worth a line in the log."""

    def __init__(self, diagnostics: Diagnostics, timeout: float) -> None:
        self._diagnostics, self._timeout = diagnostics, timeout
        self._lines: Counter[str] = Counter()
        """By topic."""
        self._warned: set[str] = set()
        self._inconclusive = 0
        self._logged = self._unlogged = 0
        self._quiet_until = 0.0
        self._open = self._sharded = False

    def attached(self, layout: Layout, line: str, *, under_torchft: bool = False) -> None:
        """Call before the verdict thread starts."""
        self._sharded = bool(layout.lone_shards)
        topic = "attached" if layout.compares_parameters else "alone"
        if under_torchft:  # If nothing else is compared, this is all that there is to say.
            self._diagnostics.once("torchft" if layout.compares_parameters else topic, _TORCHFT)
        self._diagnostics.once(topic, line, logging.INFO)
        self.warn(layout.warnings)

    def announce(self, verdict: Verdict) -> None:
        report, step = verdict.report, shown_step(verdict.report)
        self.warn(verdict.warnings)
        if verdict.new_incident:
            self._incident(report)
        elif self._open and not verdict.incident_open:
            self._open = False
            kept = ", but the updates made meanwhile are not undone" * self._sharded
            log.info("ddpwatch: the replicas are in sync again at step %d%s", step, kept)
        # At attach, lazy modules are still empty.
        alone = report.status is Status.NOTHING_TO_COMPARE and not saw_no_gather(report)
        if alone and report.step and not report.warning_codes:
            self._diagnostics.once("alone", NO_REPLICAS)
        if report.non_finite:
            text = f"{spell_non_finite(report)} at step {step}; {restart_advice(report)}"
            self._diagnostics.once("non-finite", text)
        elif report.healthy:
            self._diagnostics.forget("non-finite")
        if report.unexamined_ranks and report.status is Status.INCONCLUSIVE:
            self._diagnostics.once(
                "unexamined",
                f"the weights' digests differ at step {step}, but the ranks left or fell "
                "silent before they said in which tensors, or too many groups differ to ask all. "
                "If the job has ended, call monitor.flush() before exit",
            )
        self._unconfirmed(verdict)
        self._participants(report, verdict.late_ranks)

    def warn(self, warnings: Sequence[JobWarning]) -> None:
        """One line for a topic, however many layers, groups and stages have something to say."""
        new: dict[str, list[JobWarning]] = {}
        for warning in warnings:
            once = warning.coded or warning.topic == SHARDS_ONLY
            if self._lines[warning.subject] < (1 if once else _LINES_PER_TOPIC):
                new.setdefault(warning.subject, []).append(warning)
        for topic, same in new.items():
            if same := [warning for warning in same if warning.text not in self._warned]:
                self._lines[topic] += 1
                self._warned.update(warning.text for warning in same)
                more = f" ({len(same) - 1} more like this in the report)" * (len(same) > 1)
                level = logging.INFO if topic == SHARDS_ONLY else logging.WARNING
                log.log(level, "ddpwatch: %s%s", printable(str(same[0]), 2000), more)

    def _unconfirmed(self, verdict: Verdict) -> None:
        """Ranks that are not known to be in the same step prove nothing by differing."""
        report = verdict.report
        explained = report.unexamined_ranks or any(w.topic not in SET_UP for w in verdict.warnings)
        if report.status is not Status.INCONCLUSIVE:
            self._inconclusive = 0
        elif len(report.ranks) > 1 and not (explained or report.unresponsive_ranks):
            self._inconclusive += 1
        if self._inconclusive == _UNCONFIRMED_CHECKS:
            self._diagnostics.once(
                "unconfirmed",
                f"{_UNCONFIRMED_CHECKS} checks in a row proved nothing, the last at step "
                f"{shown_step(report)}: the ranks could not be matched to the same step, and may "
                "have diverged. Call monitor.assert_synced() on every rank to find out",
            )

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

    def _participants(self, report: Report, late: Ranks) -> None:
        silent, at = report.unresponsive_ranks, f"the check at step {shown_step(report)}"
        if not report.missing_ranks:
            return self._diagnostics.forget("unresponsive")
        if not silent:
            return None
        if not any(set(host.ranks).intersection(silent) for host in report.hosts):
            text = f"no word from {spell(silent)}; every rank must call attach()"
        else:
            why = "alive, but late or hung" if late == silent else "late, stopped or dead"
            text = (
                f"no answer from {with_hosts(silent, report)} to {at} "
                f"(timeout={self._timeout:g}): {why}, and not compared meanwhile"
            )
        return self._diagnostics.once("unresponsive", text)
