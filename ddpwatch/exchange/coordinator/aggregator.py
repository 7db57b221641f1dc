"""Collects the results of all replica groups at one step, so that they make one report."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ddpwatch.core.ranks import ranks_of
from ddpwatch.exchange.coordinator.matcher import MatchedCheck
from ddpwatch.exchange.coordinator.membership import Membership, ReceivedCheck
from ddpwatch.exchange.timing import Timing
from ddpwatch.verdict.results import GroupResult, Participants


@dataclass(eq=False)
class StepResults:
    """The results of the replica groups that have finished their check at one step."""

    step: int
    opened: float
    by_group: dict[int, GroupResult] = field(default_factory=dict)
    checks: list[ReceivedCheck] = field(default_factory=list)
    """A rank's check is listed once for each of its groups."""
    covered: set[int] = field(default_factory=set)
    unresponsive: set[int] = field(default_factory=set)
    regular: bool = False
    alarmed: set[int] = field(default_factory=set)
    """The ranks that have sent an alarm."""
    first_awaited: int = 0
    """No rank below this one is awaited."""


class StepAggregator:
    """Holds each step's results until all groups are done, or are no longer waited for."""

    def __init__(self, membership: Membership, timing: Timing) -> None:
        self._membership, self._timing = membership, timing
        self._open: list[StepResults] = []
        self._undecided: dict[int, Counter[int]] = {}
        self._highest = -1

    @property
    def idle(self) -> bool:
        return not self._open

    def postpone(self, now: float) -> None:
        for check in (check for pending in self._open for check in pending.checks):
            check.postpone(now)

    def expect(self, check: ReceivedCheck) -> None:
        step = check.summary.step
        if check.summary.alarm:
            pending = self._results_at(step, None, check.arrived)
            pending.alarmed.add(check.rank)
            return self._enter(pending, [check])
        if step > self._highest:
            self._membership.states[check.rank].lagging = False
        if not check.info.groups:
            self._enter(self._results_at(step, None, check.arrived), [check])
        for group_info in check.info.groups:
            self._undecided.setdefault(step, Counter())[group_info.group.key] += 1

    def awaited(self, now: float, longer_than: float) -> Iterator[int]:
        """The ranks that may yet join an alarm which has been open for so long."""
        for pending in self._open:
            if pending.alarmed and now - pending.opened > longer_than:
                yield from self._may_alarm(pending, now)

    def stop_expecting(self, matched: MatchedCheck) -> None:
        """Stops expecting a result for these checks."""
        for step, count in Counter(check.summary.step for check in matched.checks).items():
            groups = self._undecided[step]
            groups[matched.key] -= count
            if groups[matched.key] <= 0:
                del groups[matched.key]
            if not groups:
                del self._undecided[step]

    def add(self, matched: MatchedCheck, result: GroupResult) -> None:
        self.stop_expecting(matched)
        opened = min(check.arrived for check in matched.checks)
        pending = self._results_at(result.check.step, matched.key, opened)
        pending.by_group[matched.key] = result
        pending.covered.update(result.check.group.ranks)
        pending.unresponsive.update(matched.unresponsive)
        self._enter(pending, matched.checks)

    def complete(self, now: float, *, closing: bool) -> Iterator[tuple[StepResults, Participants]]:
        self._open.sort(key=lambda pending: pending.step)
        while self._open and (closing or self._is_complete(self._open[0], now)):
            pending = self._open.pop(0)
            self._highest = max(self._highest, pending.step)
            for rank in self._ranks_behind(pending, now, 0) if pending.regular else ():
                state = self._membership.states[rank]
                state.lagging = True
                if self._membership.is_overdue(state, now) or (closing and not state.present):
                    pending.unresponsive.add(rank)
            infos = {check.rank: check.info for check in pending.checks}
            silent = ranks_of(pending.unresponsive)
            if closing:  # Ranks that are known to be alive were not given the time to answer.
                silent = ranks_of(r for r in silent if not self._membership.states[r].present)
            present = self._membership.participants(pending.step, infos, silent, pending.opened)
            computed = {c.rank: c.summary.computed for c in pending.checks if c.summary.computed}
            yield pending, replace(present, computed=computed)

    def _results_at(self, step: int, key: int | None, opened: float) -> StepResults:
        for pending in self._open:
            if pending.step == step and key not in pending.by_group:
                pending.opened = min(pending.opened, opened)
                return pending
        self._open.append(StepResults(step, opened))
        return self._open[-1]

    def _enter(self, pending: StepResults, checks: Iterable[ReceivedCheck]) -> None:
        for check in checks:
            pending.checks.append(check)
            pending.regular |= check.summary.regular

    def _is_complete(self, pending: StepResults, now: float) -> bool:
        waited, timing = now - pending.opened, self._timing
        if any(key not in pending.by_group for key in self._undecided.get(pending.step, ())):
            sent = min(check.sent for check in pending.checks)
            return now - sent >= timing.timeout - timing.margin / 2
        if pending.alarmed and not pending.regular and waited < timing.for_flushed:
            return next(self._may_alarm(pending, now), None) is None
        if pending.regular and waited < timing.for_other_groups:
            for rank in self._ranks_behind(pending, now, pending.first_awaited):
                if not self._membership.states[rank].lagging:
                    pending.first_awaited = rank
                    return False
        return True

    def _may_alarm(self, pending: StepResults, now: float) -> Iterator[int]:
        """Most faults show on every rank, and one report should name them all."""
        for rank, state in enumerate(self._membership.states):
            behind = rank not in pending.alarmed and state.count < pending.step
            if behind and not self._membership.is_away(state, pending.opened, now):
                yield rank

    def _ranks_behind(self, pending: StepResults, now: float, start: int) -> Iterator[int]:
        """The ranks of other replica groups that have yet to reach this step."""
        states = self._membership.states
        if len(pending.covered) == len(states):
            return
        for rank in range(start, len(states)):
            behind = rank not in pending.covered and states[rank].count < pending.step
            if behind and not self._membership.is_away(states[rank], pending.opened, now):
                yield rank
