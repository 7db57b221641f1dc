"""Finds the step to restart from: the last at which a whole check found nothing wrong."""

from collections import deque
from dataclasses import replace

from ddpwatch.core.report import Report, Status, saw_no_gather, saw_non_finite

_REMEMBERED = 64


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
        if report.status is Status.DIVERGED or saw_non_finite(report):
            self._discard_from(_earliest_in_doubt(report))
            self._faulty = True
        elif report.healthy and not (report.missing_ranks or saw_no_gather(report)):
            self._add(report, ranks)
        safe = self._steps[-1] if self._steps else None
        return replace(report, safe_step=safe, earlier_faults=self._ended_faults)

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
