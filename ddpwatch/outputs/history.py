"""The reports that a monitor remembers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ddpwatch.core.report import Report, Status, saw_no_gather, saw_non_finite
from ddpwatch.core.warnings import WarningCode
from ddpwatch.verdict.results import Verdict

_KEPT = 64


@dataclass(frozen=True)
class History:
    """The verdicts so far. It is immutable, so any thread can read it without a lock."""

    reports: tuple[Report, ...] = ()
    incident: Report | None = None
    first_divergence: Report | None = None
    checks: Mapping[Status, int] = field(default_factory=lambda: dict.fromkeys(Status, 0))
    incidents: int = 0
    last_compared: Report | None = None
    """The latest that compared parameters, and found them in sync or diverged."""
    last_full: Report | None = None
    """The latest, less FSDP checks that saw no gather: each one would seem to end the coverage."""
    non_finite: Report | None = None
    """The latest that found NaN or Inf, until a check of all ranks finds none."""
    damage: Report | None = None
    """The first fault in shards that have no replica. No later check shows what it has left."""
    had_unequal_settings: bool = False
    """The warning has been in force. What a rank's own part was trained with is not undone."""

    @property
    def latest(self) -> Report | None:
        return self.reports[-1] if self.reports else None

    def with_verdict(self, verdict: Verdict) -> "History":
        report = verdict.report
        diverged = report.status is Status.DIVERGED
        full = None if saw_no_gather(report) else report
        whole = (diverged and not report.from_history) or report.status is Status.IN_SYNC
        compared = report if whole else None
        finite = report.status is not Status.INCONCLUSIVE and not report.missing_ranks
        history = History(
            (*self.reports[1 - _KEPT :], report),
            report if diverged else self.incident if verdict.incident_open else None,
            self.first_divergence,
            {**self.checks, report.status: self.checks[report.status] + 1},
            self.incidents + verdict.new_incident,
            (full and compared) or self.last_compared or compared,
            full or self.last_full,
            report if saw_non_finite(report) else None if finite else self.non_finite,
            self.damage or (report if report.damaged_shards else None),
            self.had_unequal_settings or WarningCode.HYPERPARAMETERS_DIFFER in report.warning_codes,
        )
        return history.with_divergence(report) if diverged else history

    def with_divergence(self, report: Report) -> "History":
        first = self.first_divergence
        return replace(
            self, first_divergence=first if first and first.step <= report.step else report
        )
