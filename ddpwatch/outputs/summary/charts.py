"""Places checks, checkpoints and drift on one axis of steps. All positions are percentages."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ddpwatch.core.report import RESOLUTION, format_drift
from ddpwatch.core.text import counted
from ddpwatch.outputs.record.entries import EventKind, merged
from ddpwatch.outputs.state import Health
from ddpwatch.outputs.summary.answers import origin_of
from ddpwatch.outputs.summary.runs import Job, Run

_LANES = 40
_TICKED_CHECKS = 60
_MARK_WIDTH = 2
"""Of the marks that are closer than this, only the last of each sort is drawn."""
_LOWEST = 85
"""The drift's chart draws the smallest drift at this height, and zero at its bottom."""


class Mark(NamedTuple):
    """A point or a stretch on the axis."""

    sort: str
    left: float
    title: str
    width: float = 0.0


class Lane(NamedTuple):
    """One run on the timeline."""

    name: str
    about: str
    stretches: list[Mark]
    ticks: list[float]
    marks: list[Mark]


class Curve(NamedTuple):
    """One run's drift. Heights count from the top."""

    points: list[tuple[float, float]]
    label: str
    peak: tuple[float, float]


class Charts:
    """The timeline and the drift's chart of the latest runs."""

    def __init__(self, job: Job) -> None:
        runs = job.runs[-_LANES:]
        self.omitted_runs = len(job.runs) - len(runs)
        self._first = min(run.steps[0] for run in runs)
        self._span = max(max(run.steps[1] for run in runs) - self._first, 1)
        self.axis = [(self._x(step), f"{step:,}") for step in self._round_steps()]
        self.lanes = list(map(self._lane, runs))
        self.sorts = {m.sort for lane in self.lanes for m in (*lane.stretches, *lane.marks)}
        drifts = [max(e.drift, RESOLUTION) for run in runs for e in run.checks if e.drift]
        self._top = math.ceil(math.log10(max(drifts, default=1)))
        self._decades = max(self._top - math.floor(math.log10(min(drifts, default=1))), 1)
        powers = range(self._top, self._top - self._decades - 1, -math.ceil(self._decades / 4))
        self.levels = [(self._y_of_power(power), f"1e{power:+03d}") for power in powers]
        self.curves = [curve for run in runs for curve in self._curve(run)] if drifts else []

    def _x(self, step: int) -> float:
        return round(100 * (step - self._first) / self._span, 2)

    def _y(self, drift: float) -> float:
        return self._y_of_power(math.log10(max(drift, RESOLUTION))) if drift > 0 else 100

    def _y_of_power(self, power: float) -> float:
        return round(_LOWEST * (self._top - power) / self._decades, 1)

    def _round_steps(self) -> range:
        unit = 10 ** max(len(str(self._span)) - 2, 0)
        stride = next(unit * n for n in (1, 2, 5, 10, 20, 50) if 4 * unit * n >= self._span)
        return range(-(-self._first // stride) * stride, self._first + self._span + 1, stride)

    def _lane(self, run: Run) -> Lane:
        about = "only its reports are known"
        if run.recorded:
            about = f"{counted(run.check_count, 'check')}, {origin_of(run)}"
        few = run.check_count <= _TICKED_CHECKS
        ticks = [self._x(each.step) for each in run.checks] if few else []
        marks = {(m.sort, m.left // _MARK_WIDTH): m for m in self._marks(run)}
        stretches = list(self._stretches(run))
        return Lane(f"Run {run.number}", about, stretches, ticks, list(marks.values()))

    def _stretches(self, run: Run) -> Iterator[Mark]:
        """Steps have the health of the next check. The worst are drawn last, and so on top."""
        spans: list[tuple[Health, int, int]] = []
        before = run.steps[0]
        for each in merged(run.checks):
            first = before if run.recorded else each.safe_step or each.step
            if run.recorded and spans and spans[-1][0] is each.health:
                first = spans.pop()[1]
            before = max(before, each.step)
            spans.append((each.health, min(first, before), before))
        for health, first, last in sorted(spans, key=lambda span: span[0].severity()):
            # Under FSDP, the check at attach can prove nothing yet.
            if first < last or health is not Health.UNKNOWN or len(spans) == 1:
                left, title = self._x(first), f"{health}: steps {first:,} to {last:,}"
                yield Mark(str(health), left, title, round(self._x(last) - left, 2))

    def _marks(self, run: Run) -> Iterator[Mark]:
        if run.start.step and run.recorded:
            yield Mark("restart", self._x(run.start.step), origin_of(run))
        for each in run.checkpoints:
            yield Mark(f"saved-{each.verdict}", self._x(each.step), f"{each.path}: {each.verdict}")
        for each in run.events_of(EventKind.REPAIR):
            yield Mark("repair", self._x(each.step), each.text)
        for fault in run.faults:
            step = min(max(fault.first_bad_step or fault.step, run.steps[0]), fault.step)
            yield Mark("incident", self._x(step), fault.headline)

    def _curve(self, run: Run) -> Iterator[Curve]:
        if drifts := [(e.step, e.drift) for e in merged(run.checks) if e.drift is not None]:
            step, peak = max(drifts, key=lambda pair: pair[1])
            label = f"run {run.number}: {format_drift(peak)}" * (peak > 0)
            points = [(self._x(step), self._y(drift)) for step, drift in drifts]
            yield Curve(points, label, (self._x(step), self._y(peak)))
