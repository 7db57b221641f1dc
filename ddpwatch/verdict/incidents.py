"""Follows each divergence from check to check, until its ranks are in sync again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.report import RESOLUTION, Cause, Drift, Kind, Report, Status, Suspect, Trend
from ddpwatch.verdict.report_builder import likeliest
from ddpwatch.verdict.results import GroupResult, Verdict

_HISTORY = 32
_SIGNIFICANT = 1.5
"""The drift estimate is good to about this factor."""
_EFFECTS = (Cause.GRADIENTS_NOT_REDUCED, Cause.OPTIMIZER_UPDATE, Cause.UNKNOWN)
"""What a group shows whose ranks only took in the gradients or updates of another."""


@dataclass(eq=False)
class _Incident:
    """One divergence: its first step, its diagnosis, and its drift since."""

    step: int
    suspects: tuple[Suspect, ...]
    first_bad: int | None
    drifts: list[Drift] = field(default_factory=list)
    causes: set[Cause] = field(default_factory=set)


class Incidents:
    """The open incident of each replica group."""

    def __init__(self) -> None:
        self._open: dict[ReplicaGroup, _Incident] = {}
        self._in_parameters: set[ReplicaGroup] = set()
        self._damaged = False
        """Shards were updated wrongly. Every later step builds on that, though its check passes."""

    def conclude(self, report: Report, results: Sequence[GroupResult]) -> Verdict:
        for result in results:
            if result.cleared:
                self._open.pop(result.check.replicas, None)
                self._in_parameters.discard(result.check.replicas)
        if report.status is not Status.DIVERGED:
            began = min((incident.step for incident in self._open.values()), default=None)
            report = replace(report, incident_step=began, damaged_shards=self._damaged)
            return Verdict(report, incident_open=bool(self._open))

        diverged = [result for result in results if result.status is Status.DIVERGED]
        for result in diverged:
            if result.check.sharded and (same := self._with_causes_of(result)):
                self._open[result.check.replicas] = same
        spread = {result.check.replicas: self._spread_to(result) for result in diverged}
        for replicas, source in spread.items():
            if source:
                self._open[replicas] = source
                self._in_parameters.add(replicas)
        new = [result for result in diverged if self._is_new(result)]
        if new_incident := bool(new):
            first_bad = min(filter(None, (result.first_bad for result in new)), default=None)
            incident = _Incident(report.step, likeliest(new), first_bad)
            incident.causes.update(each.cause for result in new for each in result.suspects)
            if Cause.OPTIMIZER_STATE in incident.causes:  # The state's step count now differs too.
                incident.causes.add(Cause.SKIPPED_STEP)
        else:
            incident = max((self._open[o.check.replicas] for o in diverged), key=lambda i: i.step)
        for result in new:
            self._open[result.check.replicas] = incident
        for result in results:
            # Too many groups differed to examine each. They open no new incident later.
            unexamined = result.unexamined and result.status is Status.INCONCLUSIVE
            if unexamined:
                self._open.setdefault(result.check.replicas, incident)
            if unexamined or (result.status is Status.DIVERGED and _has_parameters(result)):
                self._in_parameters.add(result.check.replicas)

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

    def covers(self, replicas: ReplicaGroup) -> bool:
        """Whether an open incident accounts for any difference in these replicas' parameters."""
        return replicas in self._in_parameters

    def _with_causes_of(self, result: GroupResult) -> _Incident | None:
        """One bug shows in each shard group, and not always at the same step."""
        causes = {suspect.cause for suspect in result.suspects}
        own = self._open.get(result.check.replicas)
        incidents = filter(None, (own, *self._open.values()))
        return next((incident for incident in incidents if causes <= incident.causes), None)

    def _spread_to(self, result: GroupResult) -> _Incident | None:
        """Ranks with wrong weights give wrong gradients to each other group that they are in."""
        if result.check.replicas in self._open or result.suspects[0].cause not in _EFFECTS:
            return None
        own = set(result.check.replicas.ranks)
        sources = (group for group in self._open if group in self._in_parameters)
        return next((self._open[g] for g in sources if not own.isdisjoint(g.ranks)), None)

    def _is_new(self, result: GroupResult) -> bool:
        """A drifting buffer that the user puts up with must not hide a fault in the parameters."""
        replicas = result.check.replicas
        if replicas not in self._open:
            return True
        if result.check.sharded:
            return self._with_causes_of(result) is None
        return replicas not in self._in_parameters and _has_parameters(result)


def _is_beyond_repair(diverged: Sequence[GroupResult]) -> bool:
    """`resync` undoes a fault that shows in replicas, but only in the shards that have one."""
    damaged = list(filter(_has_damaged_shards, diverged))
    return len(damaged) == len(diverged) or any(result.lone_shards for result in damaged)


def _has_damaged_shards(result: GroupResult) -> bool:
    """A check between two steps may find a setting that no step has used yet."""
    unused = result.check.explicit and result.suspects[0].cause is Cause.HYPERPARAMETERS
    return result.check.sharded and not (unused and result.first_bad is None)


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
