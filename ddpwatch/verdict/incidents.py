"""Follows each divergence from check to check, until its ranks are in sync again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ddpwatch.core.ranks import Replicas
from ddpwatch.core.report import RESOLUTION, Drift, Kind, Report, Status, Suspect, Trend
from ddpwatch.verdict.report_builder import likeliest
from ddpwatch.verdict.results import Outcome, Ruling

_HISTORY = 32
_SIGNIFICANT = 1.5
"""The drift estimate is good to about this factor."""


@dataclass(eq=False)
class _Incident:
    step: int
    suspects: tuple[Suspect, ...]
    drifts: list[Drift] = field(default_factory=list)


class Incidents:
    def __init__(self) -> None:
        self._open: dict[Replicas, _Incident] = {}
        self._in_parameters: set[Replicas] = set()

    def rule(self, report: Report, outcomes: Sequence[Outcome]) -> Ruling:
        for outcome in outcomes:
            if outcome.status is Status.IN_SYNC and outcome.round.complete:
                self._open.pop(outcome.round.replicas, None)
                self._in_parameters.discard(outcome.round.replicas)
        if report.status is not Status.DIVERGED:
            return Ruling(report, open=bool(self._open))

        diverged = [outcome for outcome in outcomes if outcome.status is Status.DIVERGED]
        news = [outcome for outcome in diverged if self._is_news(outcome)]
        if fresh := bool(news):
            incident = _Incident(report.step, likeliest(news))
        else:
            incident = max((self._open[o.round.replicas] for o in diverged), key=lambda i: i.step)
        for outcome in news:
            self._open[outcome.round.replicas] = incident
        for outcome in outcomes:
            # Too many sets differed to look into each. They are not news when their turn comes.
            unexamined = outcome.unexamined and outcome.status is Status.INCONCLUSIVE
            if unexamined:
                self._open.setdefault(outcome.round.replicas, incident)
            if unexamined or (outcome.status is Status.DIVERGED and _has_parameters(outcome)):
                self._in_parameters.add(outcome.round.replicas)

        incident.drifts.append(Drift(report.step, report.max_drift))
        del incident.drifts[1 : 1 - _HISTORY]
        report = replace(
            report,
            # Later checks see only the effects, so the first one's diagnosis stands.
            cause=incident.suspects[0].cause,
            suspects=incident.suspects,
            incident_step=incident.step,
            drift_history=tuple(incident.drifts),
            trend=_trend(incident.drifts) if _has_drift(report) else None,
        )
        return Ruling(report, fresh, open=True)

    def _is_news(self, outcome: Outcome) -> bool:
        """A drifting buffer that the user puts up with must not hide a fault in the parameters."""
        replicas = outcome.round.replicas
        if replicas not in self._open:
            return True
        return replicas not in self._in_parameters and _has_parameters(outcome)


def _has_parameters(outcome: Outcome) -> bool:
    return any(finding.kind is Kind.PARAMETER for finding in outcome.findings)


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
