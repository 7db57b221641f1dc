"""Follows each fault from check to check, and finds the step to restart from."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddpwatch.core.ranks import Group
from ddpwatch.core.report import (
    RESOLUTION,
    Cause,
    Drift,
    FaultKind,
    Kind,
    Report,
    Status,
    Suspect,
    Trend,
    passed_in_graph,
    saw_no_gather,
    saw_non_finite,
    shows_finite_weights,
)
from ddpwatch.verdict.report_builder import likeliest
from ddpwatch.verdict.results import GroupResult, Verdict

_HISTORY = 32
_SIGNIFICANT = 1.5
"""The drift estimate is good to about this factor."""
_EFFECTS = (Cause.GRADIENTS_NOT_REDUCED, Cause.OPTIMIZER_UPDATE, Cause.UNKNOWN)
"""The causes that a group shows if its ranks only took in another group's wrong gradients."""

_REMEMBERED = 64


@dataclass(eq=False)
class _Incident:
    """One divergence: its first step, its diagnosis, and its drift since."""

    step: int
    suspects: tuple[Suspect, ...]
    first_bad: int | None
    drifts: list[Drift] = field(default_factory=list)
    causes: set[Cause] = field(default_factory=set)


class Incidents:
    """Holds the open divergence of each group, and the job's other faults."""

    def __init__(self) -> None:
        self.failed_resume = False
        self._non_finite = False
        self._open: dict[Group, _Incident] = {}
        self._in_parameters: set[Group] = set()
        self._damaged = False
        """Shards were updated wrongly. Every later step builds on that, though its check passes."""

    def conclude(
        self, report: Report, results: Sequence[GroupResult], *, non_finite: bool
    ) -> Verdict:
        """`non_finite` says that this check saw weights that have become NaN or Inf."""
        verdict = self._follow_divergences(report, results)
        begins = non_finite and not self._non_finite
        self._non_finite = non_finite or (self._non_finite and not shows_finite_weights(report))
        fault = FaultKind.NON_FINITE if non_finite else None
        if report.status is Status.DIVERGED and (verdict.new_incident or not begins):
            fault = FaultKind.DIVERGENCE
        report = replace(verdict.report, fault=fault, failed_resume=self.failed_resume)
        return replace(verdict, report=report, new_incident=verdict.new_incident or begins)

    def _follow_divergences(self, report: Report, results: Sequence[GroupResult]) -> Verdict:
        for result in results:
            if result.cleared:
                self._open.pop(result.check.group, None)
                self._in_parameters.discard(result.check.group)
        if report.status is not Status.DIVERGED:
            began = min((incident.step for incident in self._open.values()), default=None)
            report = replace(report, incident_step=began, damaged_shards=self._damaged)
            return Verdict(report, incident_open=bool(self._open))

        diverged = [result for result in results if result.status is Status.DIVERGED]
        for result in diverged:
            if result.check.group.sharded and (same := self._with_causes_of(result)):
                self._open[result.check.group] = same
        spread = {result.check.group: self._spread_to(result) for result in diverged}
        for group, source in spread.items():
            if source:
                self._open[group] = source
                self._in_parameters.add(group)
        new = [result for result in diverged if self._is_new(result)]
        if new_incident := bool(new):
            first_bad = min(filter(None, (result.first_bad for result in new)), default=None)
            incident = _Incident(report.step, likeliest(new), first_bad)
            incident.causes.update(each.cause for result in new for each in result.suspects)
            if Cause.OPTIMIZER_STATE in incident.causes:  # The state's step count now differs too.
                incident.causes.add(Cause.SKIPPED_STEP)
        else:
            incident = max((self._open[o.check.group] for o in diverged), key=lambda i: i.step)
        for result in new:
            self._open[result.check.group] = incident
        for result in results:
            # Too many groups differed to examine each. They open no new incident later.
            unexamined = result.unexamined and result.status is Status.INCONCLUSIVE
            if unexamined:
                self._open.setdefault(result.check.group, incident)
            if unexamined or (result.status is Status.DIVERGED and _has_parameters(result)):
                self._in_parameters.add(result.check.group)

        self._damaged |= new_incident and _is_beyond_repair(diverged)
        incident.drifts.append(Drift(report.step, report.max_drift))
        del incident.drifts[1 : 1 - _HISTORY]
        report = replace(
            report,
            # Later checks see only the effects, so the first one's diagnosis stands.
            cause=incident.suspects[0].cause,
            suspects=incident.suspects,
            incident_step=incident.step,
            first_bad_step=incident.first_bad,
            drift_history=tuple(incident.drifts),
            trend=_trend(incident.drifts) if _has_drift(report) else None,
            damaged_shards=self._damaged,
        )
        return Verdict(report, new_incident, incident_open=True)

    def covers(self, group: Group) -> bool:
        """Whether an open incident accounts for any difference in this group's parameters."""
        return group in self._in_parameters

    def _with_causes_of(self, result: GroupResult) -> _Incident | None:
        """One bug shows in each shard group, and not always at the same step."""
        causes = {suspect.cause for suspect in result.suspects}
        own = self._open.get(result.check.group)
        incidents = filter(None, (own, *self._open.values()))
        return next((incident for incident in incidents if causes <= incident.causes), None)

    def _spread_to(self, result: GroupResult) -> _Incident | None:
        """Ranks with wrong weights give wrong gradients to each other group that they are in."""
        if result.check.group in self._open or result.suspects[0].cause not in _EFFECTS:
            return None
        own = set(result.check.group.ranks)
        sources = (group for group in self._open if group in self._in_parameters)
        return next((self._open[g] for g in sources if not own.isdisjoint(g.ranks)), None)

    def _is_new(self, result: GroupResult) -> bool:
        """A drifting buffer that the user puts up with must not hide a fault in the parameters."""
        group = result.check.group
        if group not in self._open:
            return True
        if result.check.group.sharded:
            return self._with_causes_of(result) is None
        return group not in self._in_parameters and _has_parameters(result)


def _is_beyond_repair(diverged: Sequence[GroupResult]) -> bool:
    """`resync` undoes a fault that shows in replicas, but only in the shards that have one."""
    damaged = list(filter(_has_damaged_shards, diverged))
    return len(damaged) == len(diverged) or any(result.lone_shards for result in damaged)


def _has_damaged_shards(result: GroupResult) -> bool:
    """A check between two steps may find a setting that no step has used yet."""
    unused = result.check.between_steps and result.suspects[0].cause is Cause.HYPERPARAMETERS
    return result.check.group.sharded and not (unused and result.first_bad is None)


def _has_parameters(result: GroupResult) -> bool:
    return any(finding.kind is Kind.PARAMETER for finding in result.findings)


def _has_drift(report: Report) -> bool:
    """Quantized weights have none, and their trend would read as steady at 0."""
    return any(finding.drift is not None for finding in report.findings)


def _trend(drifts: Sequence[Drift]) -> Trend | None:
    if drifts[0].step == drifts[-1].step:
        return None
    first, last = (max(entry.drift, RESOLUTION) for entry in (drifts[0], drifts[-1]))
    if last > first * _SIGNIFICANT:
        return Trend.GROWING
    return Trend.SHRINKING if first > last * _SIGNIFICANT else Trend.STEADY


class SafeSteps:
    """The recent steps at which every rank's weights were compared, equal and finite."""

    def __init__(self) -> None:
        self._steps: deque[int] = deque(maxlen=_REMEMBERED)
        self._partial: dict[int, set[int]] = {}
        """By step, the ranks found healthy so far. Replica groups need not keep pace."""
        self._faulty = False
        self._ended_faults = 0

    def advise(self, report: Report, ranks: int) -> Report:
        """Call with each report, in order, and with the number of ranks that have a monitor."""
        if report.failed_resume:
            self._discard_from(0)
        elif report.status is Status.DIVERGED or saw_non_finite(report):
            self._discard_from(_earliest_in_doubt(report))
            self._faulty = True
        elif (report.healthy or passed_in_graph(report)) and not (
            report.missing_ranks or saw_no_gather(report)
        ):
            self._add(report, ranks)
        safe = self._steps[-1] if self._steps else None
        return replace(report, safe_step=safe, earlier_faults=self._ended_faults)

    def add_saved(self, step: int) -> None:
        """Counts a healthy check before a save, though under FSDP that sees only the shards."""
        if not self._steps or self._steps[-1] < step:
            self._steps.append(step)

    def _add(self, report: Report, ranks: int) -> None:
        found = self._partial.setdefault(report.step, set())
        found.update(report.ranks)
        if len(found) >= ranks:
            self._steps.append(report.step)
            self._partial = {s: each for s, each in self._partial.items() if s > report.step}
            self._ended_faults += self._faulty
            self._faulty = False
        elif len(self._partial) > _REMEMBERED:
            del self._partial[max(self._partial)]

    def _discard_from(self, step: int) -> None:
        self._partial.clear()
        while self._steps and self._steps[-1] >= step:
            self._steps.pop()


def _earliest_in_doubt(report: Report) -> int:
    """A check between two steps can find a fault at a step that was good when it ended."""
    if report.status is not Status.DIVERGED:
        return report.step
    if report.last_good_step is None:
        return 0
    return min(report.step, report.first_bad_step or report.step)
