"""Collects the outcomes of all replica sets at one step, so that they make one report."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ddpwatch.core.ranks import ranks_of
from ddpwatch.exchange.coordinator.matcher import Hearing
from ddpwatch.exchange.coordinator.membership import Roster, Ticket
from ddpwatch.exchange.timing import Timing
from ddpwatch.verdict.report_builder import Attendance
from ddpwatch.verdict.results import Outcome


@dataclass(eq=False)
class Docket:
    step: int
    opened: float
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    tickets: list[Ticket] = field(default_factory=list)
    """Each once for every set in which it was judged."""
    covered: set[int] = field(default_factory=set)
    unresponsive: set[int] = field(default_factory=set)
    regular: bool = False
    accounted: int = 0
    """No rank below this one is awaited."""


class Dockets:
    def __init__(self, roster: Roster, timing: Timing) -> None:
        self._roster, self._timing = roster, timing
        self._open: list[Docket] = []
        self._undecided: dict[int, Counter[int]] = {}
        self._highest = -1

    @property
    def idle(self) -> bool:
        return not self._open

    def expect(self, ticket: Ticket) -> None:
        step = ticket.summary.step
        if step > self._highest:
            self._roster.seats[ticket.rank].lagging = False
        if not ticket.profile.sets:
            self._enter(self._docket(step, None, ticket.arrived), [ticket])
        for membership in ticket.profile.sets:
            self._undecided.setdefault(step, Counter())[membership.key] += 1

    def strike(self, hearing: Hearing) -> None:
        """No outcome, or no further one, is to be expected of these posts."""
        for step, posts in Counter(ticket.summary.step for ticket in hearing.tickets).items():
            sets = self._undecided[step]
            sets[hearing.key] -= posts
            if sets[hearing.key] <= 0:
                del sets[hearing.key]
            if not sets:
                del self._undecided[step]

    def add(self, hearing: Hearing, outcome: Outcome) -> None:
        self.strike(hearing)
        opened = min(ticket.arrived for ticket in hearing.tickets)
        docket = self._docket(outcome.round.step, hearing.key, opened)
        docket.outcomes[hearing.key] = outcome
        docket.covered.update(outcome.round.replicas.ranks)
        docket.unresponsive.update(hearing.unresponsive)
        self._enter(docket, hearing.tickets)

    def complete(self, now: float, *, hurry: bool) -> Iterator[tuple[Docket, Attendance]]:
        self._open.sort(key=lambda docket: docket.step)
        while self._open and (hurry or self._is_complete(self._open[0], now)):
            docket = self._open.pop(0)
            self._highest = max(self._highest, docket.step)
            for rank in self._elsewhere(docket, now, 0) if docket.regular else ():
                seat = self._roster.seats[rank]
                seat.lagging = True
                if self._roster.is_overdue(seat, now) or (hurry and not seat.present):
                    docket.unresponsive.add(rank)
            profiles = {ticket.rank: ticket.profile for ticket in docket.tickets}
            silent = ranks_of(docket.unresponsive)
            if hurry:  # Whoever is at work was not given the time to answer.
                silent = ranks_of(rank for rank in silent if not self._roster.seats[rank].present)
            yield docket, Attendance(docket.step, profiles, self._roster.hosts, silent)

    def _docket(self, step: int, key: int | None, opened: float) -> Docket:
        for docket in self._open:
            if docket.step == step and key not in docket.outcomes:
                docket.opened = min(docket.opened, opened)
                return docket
        self._open.append(Docket(step, opened))
        return self._open[-1]

    def _enter(self, docket: Docket, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            docket.tickets.append(ticket)
            docket.regular |= ticket.summary.regular

    def _is_complete(self, docket: Docket, now: float) -> bool:
        waited, timing = now - docket.opened, self._timing
        if any(key not in docket.outcomes for key in self._undecided.get(docket.step, ())):
            return waited >= timing.timeout - timing.margin / 2
        if docket.regular and waited < timing.for_other_sets:
            for rank in self._elsewhere(docket, now, docket.accounted):
                if not self._roster.seats[rank].lagging:
                    docket.accounted = rank
                    return False
        return True

    def _elsewhere(self, docket: Docket, now: float, start: int) -> Iterator[int]:
        """The ranks of other replica sets that have yet to reach this step."""
        seats = self._roster.seats
        if len(docket.covered) == len(seats):
            return
        for rank in range(start, len(seats)):
            behind = rank not in docket.covered and seats[rank].count < docket.step
            if behind and not self._roster.is_away(seats[rank], docket.opened, now):
                yield rank
