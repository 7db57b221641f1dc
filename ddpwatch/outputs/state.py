"""What a monitor knows at one moment. The metrics and the closing line are made from it alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ddpwatch.core.computations import WrongComputation
from ddpwatch.core.context import Stage
from ddpwatch.core.report import (
    FaultKind,
    Report,
    Status,
    announces_device,
    saw_no_gather,
    saw_non_finite,
    shows_finite_weights,
)
from ddpwatch.core.text import StrEnum
from ddpwatch.core.warnings import SET_UP, WarningCode
from ddpwatch.verdict.results import Verdict

_REPORTS_KEPT = 64

H = TypeVar("H", bound="ReportHistory")


class Health(StrEnum):
    """The state of a job in one word, from best to worst."""

    HEALTHY = "healthy"
    UNKNOWN = "unknown"
    """No fault is in force, but the last check did not prove the replicas equal."""
    WARNING = "warning"
    FAULT = "fault"

    def severity(self) -> int:
        return list(Health).index(self)


@dataclass(frozen=True, kw_only=True)
class ReportHistory:
    """The verdicts so far, and the faults in force. Being immutable, it needs no lock."""

    reports: tuple[Report, ...] = ()
    latest: Report | None = None
    """The last report, whatever its status."""
    last_full: Report | None = None
    """The last report, except for FSDP checks that saw no gather and so would show no coverage."""
    last_compared: Report | None = None
    """The last report that compared parameters, and found them in sync or diverged."""
    first_divergence: Report | None = None
    checks: Mapping[Status, int] = field(default_factory=lambda: dict.fromkeys(Status, 0))
    incidents: int = 0
    """The divergences that have begun."""
    faults: int = 0
    """The incidents in the weights that have begun, of any kind."""
    began: Mapping[FaultKind, Report] = field(default_factory=dict)
    """The first report of the latest incident of each kind, even if that has ended."""
    repairs: int = 0
    incident: Report | None = None
    """The last diverged report, until its ranks have been found in sync again."""
    non_finite: Report | None = None
    """The last report of NaN or Inf, until a check of all ranks finds none."""
    damage: Report | None = None
    """The first fault in shards that have no replica. No later check can show its effects."""
    failed_resume: Report | None = None
    wrong_computations: tuple[WrongComputation, ...] = ()
    computations_checked: int = 0
    computations_failed: int = 0
    had_unequal_settings: bool = False
    """Hyperparameters differed at some time. The updates made meanwhile are never undone."""

    @property
    def in_force(self) -> list[Report]:
        """The last report of each fault in the weights. The first says where to restart."""
        return list(filter(None, (self.failed_resume, self.incident, self.non_finite, self.damage)))

    @property
    def healthy(self) -> bool:
        """As `Report.healthy`. Under FSDP, a check that saw no gather does not change it."""
        last = self.last_full or self.latest
        return bool(last and last.healthy and not (self.in_force or self.wrong_computations))

    @property
    def health(self) -> Health:
        if self.in_force or self.wrong_computations:
            return Health.FAULT
        if self.latest and any(code not in SET_UP for code in self.latest.warning_codes):
            return Health.WARNING
        return Health.HEALTHY if self.healthy else Health.UNKNOWN

    def with_verdict(self: H, verdict: Verdict) -> H:
        report = verdict.report
        begins = {report.fault: report} if verdict.new_incident and report.fault else {}
        history = replace(
            self,
            began={**self.began, **begins},
            reports=(*self.reports[1 - _REPORTS_KEPT :], report),
            wrong_computations=report.wrong_computations or self.wrong_computations,
            computations_checked=max(report.computations_checked, self.computations_checked),
            computations_failed=max(report.computations_failed, self.computations_failed),
        )
        if announces_device(report):
            return history
        history = replace(history, faults=self.faults + verdict.new_incident)
        if report.checkpoint is None:
            return history._with_check(verdict)
        return replace(history, failed_resume=report if report.fault else None)

    def _with_check(self: H, verdict: Verdict) -> H:
        report = verdict.report
        diverged = report.status is Status.DIVERGED
        full = None if saw_no_gather(report) else report
        whole = (diverged and not report.from_history) or report.status is Status.IN_SYNC
        compared = report if whole else None
        earlier_non_finite = None if shows_finite_weights(report) else self.non_finite
        unequal_settings = WarningCode.HYPERPARAMETERS_DIFFER in report.warning_codes
        history = replace(
            self,
            latest=report,
            last_full=full or self.last_full,
            last_compared=(full and compared) or self.last_compared or compared,
            checks={**self.checks, report.status: self.checks[report.status] + 1},
            incidents=self.incidents
            + (verdict.new_incident and report.fault is FaultKind.DIVERGENCE),
            incident=report if diverged else self.incident if verdict.incident_open else None,
            non_finite=report if saw_non_finite(report) else earlier_non_finite,
            damage=self.damage or (report if report.damaged_shards else None),
            had_unequal_settings=self.had_unequal_settings or unequal_settings,
        )
        return history.with_divergence(report) if diverged else history

    def with_divergence(self: H, report: Report) -> H:
        first = self.first_divergence
        return replace(
            self, first_divergence=first if first and first.step <= report.step else report
        )


@dataclass(frozen=True, kw_only=True)
class MonitorState(ReportHistory):
    """A monitor's reports, with its settings and its own costs."""

    running: bool = False
    """False once the monitor is detached or the process is exiting."""
    kernel: str = ""
    record_path: str | None = None
    world_size: int = 0
    every: int = 0
    steps: int = 0
    """Optimizer steps that this rank has made since attach."""
    attach_time: float = 0.0
    errors: Mapping[Stage, int] = field(default_factory=dict)
    """The counts of ddpwatch's own faults. Rank 0 counts those of the whole job."""
    dropped_checks: int = 0
    training_seconds: float = 0.0
    """Wall time that this rank's training thread has spent in ddpwatch."""
    background_seconds: float = 0.0
    """CPU time of this rank's exchange, verdict and record threads."""


IDLE = MonitorState()
"""The state of a monitor that never ran."""

ReadState = Callable[[], MonitorState]
