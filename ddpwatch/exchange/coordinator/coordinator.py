"""Rank 0's part: turns the posts of all ranks into rulings. No call here waits for a rank."""

import contextlib
import itertools
from collections.abc import Callable, Iterable

from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.ranks import Ranks, ranks_of
from ddpwatch.core.report import Status
from ddpwatch.exchange.coordinator.aggregator import Docket, Dockets
from ddpwatch.exchange.coordinator.details import Trials
from ddpwatch.exchange.coordinator.matcher import Lineup
from ddpwatch.exchange.coordinator.membership import Roster, Ticket
from ddpwatch.exchange.coordinator_endpoint import Board
from ddpwatch.exchange.messages import (
    Bulletin,
    Introduction,
    Notice,
    Order,
    Position,
    Post,
    Presence,
    Request,
    Sent,
    Settled,
    Trouble,
)
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker_endpoint import MALFORMED
from ddpwatch.transport.store import Mailbox, Unreachable
from ddpwatch.verdict.analyzer import Bench
from ddpwatch.verdict.report_builder import Attendance
from ddpwatch.verdict.results import Ruling

_FIRST_ROLL_CALL = 0.1
_MAX_POSTPONEMENTS = 3

Proclaim = Callable[[Ruling, bool], Ruling]
"""Sees each ruling before any rank does, and whether all ranks wait to raise at it."""


class Judge:
    def __init__(
        self,
        mailbox: Mailbox,
        ordinal: int,
        timing: Timing,
        bench: Bench,
        journal: Journal,
        proclaim: Proclaim,
        now: float,
    ) -> None:
        self._timing, self._bench, self._journal, self._proclaim = timing, bench, journal, proclaim
        self._roster = Roster(timing, now)
        self._board = Board(mailbox, ordinal, self._roster, journal)
        self._trials = Trials(bench, self._roster, journal)
        self._dockets = Dockets(self._roster, timing)
        self._lineups: dict[int, Lineup] = {}
        self._busy: dict[int, Lineup] = {}
        self._dismissed: list[tuple[int, int]] = []
        self._unknown: set[int] = set()
        self._standing = Bulletin()
        self._postponed = 0
        self._called = now
        self._call_after = _FIRST_ROLL_CALL

    @property
    def idle(self) -> bool:
        return not self._busy and self._trials.idle and self._dockets.idle

    @property
    def deserted(self) -> bool:
        """Every other rank that came has said goodbye."""
        return all(s.presence is Presence.GONE for s in self._roster.seats[1:] if s.present)

    def work(self, now: float, *, hurry: bool = False) -> bool:
        """Returns whether anything happened. In a `hurry` it waits for no more posts."""
        active = self._board.admit()
        for notice in self._board.notices():
            active = True
            try:
                self._take(notice, now)
            except ValueError as error:
                self._journal.fault(Stage.EXCHANGE, error, MALFORMED)
        untold = self._dismissed or len(self._bench.excused) > len(self._standing.excused)
        if self.idle and not (active or untold):
            return self._board.send()  # Most polls of a long job end here.
        orders = self._close_rounds(now, 0 if hurry else self._timing.for_ranks)
        requests: list[Request] = []
        while True:
            requests += self._trials.requests(now)
            outcomes = list(self._trials.outcomes(now, self._timing.for_details))
            for hearing, outcome in outcomes:
                self._dockets.add(hearing, outcome)
            if not outcomes:
                break
        self._instruct(orders, requests, self._roll_call(now))
        for docket, attendance in self._dockets.complete(now, hurry=hurry and self._trials.idle):
            self._rule(docket, attendance)
        return self._board.send() or active

    def close(self) -> None:
        self._board.announce(Bulletin(closing=True))
        self._board.send()

    def note_goodbyes(self, now: float) -> None:
        for notice in self._board.notices():
            if isinstance(notice, Position):
                self._roster.locate(notice, now)

    def clear(self) -> None:
        self._board.clear()

    def _take(self, notice: Notice, now: float) -> None:
        match notice:
            case Post():
                self._take_post(notice, now)
            case Introduction():
                self._roster.introduce(notice, now)
            case Position():
                self._roster.locate(notice, now)
            case Sent(rank, step, key):
                self._trials.receive(Request(rank, step, key), self._board.detail(notice))
            case Trouble(_, stage, errors):
                self._journal.count(stage, max(errors, 0))

    def _take_post(self, post: Post, now: float) -> None:
        ticket = self._roster.admit(post, now)
        if ticket is None:
            self._unknown.add(post.rank)
        if ticket is None or not (ticket.profile.sets or post.summary.regular):
            self._dismissed.append((post.rank, post.summary.step))
            return
        self._dockets.expect(ticket)
        for membership, digest in zip(ticket.profile.sets, post.summary.digests, strict=True):
            if membership.key not in self._lineups:
                self._lineups[membership.key] = Lineup(membership, self._roster)
            lineup = self._busy[membership.key] = self._lineups[membership.key]
            lineup.enter(ticket, membership, digest)

    def _close_rounds(self, now: float, patience: float) -> list[Order]:
        orders: list[Order] = []
        for key, lineup in list(self._busy.items()):
            for hearing in lineup.close(now, patience):
                self._call_after = _FIRST_ROLL_CALL
                if hearing.round:
                    self._trials.add(hearing, hearing.round)
                else:
                    self._dockets.strike(hearing)
                    self._dismissed += _decided(hearing.tickets)
            orders += lineup.alignment.orders
            lineup.alignment.orders.clear()
            if lineup.idle:
                del self._busy[key]
        return orders

    def _roll_call(self, now: float) -> Ranks:
        """A rank that skipped a step or has joined will not post, but it can say so."""
        wait = max(self._call_after, 2 * self._timing.shortest_pause)
        if now - self._called < wait:
            return ranks_of(())
        awaited = itertools.chain(*(lineup.awaited(now, wait) for lineup in self._busy.values()))
        profiles = ((rank, self._roster.seats[rank].profile) for rank in awaited)
        if called := ranks_of(rank for rank, p in profiles if p and self._timing.listens(p)):
            self._called, self._call_after = now, min(2 * wait, self._timing.timeout / 8)
        return called

    def _instruct(self, orders: list[Order], requests: list[Request], called: Ranks) -> None:
        excused: tuple[str, ...] = ()
        if len(self._bench.excused) > len(self._standing.excused):
            excused = tuple(self._bench.excused)
            self._stand(Bulletin(excused=excused, first_divergence=self._standing.first_divergence))
        bulletin = Bulletin(
            settled=_by_step(self._dismissed),
            requests=tuple(requests),
            orders=tuple(orders),
            called=called,
            unknown=ranks_of(self._unknown),
            excused=excused,
        )
        self._dismissed, self._unknown = [], set()
        if bulletin != Bulletin():
            self._board.announce(bulletin)

    def _rule(self, docket: Docket, attendance: Attendance) -> None:
        ruling, committed = None, False
        with self._journal.guard(Stage.VERDICT):
            ruling = self._bench.rule(list(docket.outcomes.values()), attendance)
        if ruling and ruling.report.status is Status.DIVERGED:
            with contextlib.suppress(Unreachable):  # The ruling must not be lost with the store.
                self._board.send()  # Proclaiming may take a while.
                committed = self._commit(docket, attendance)
            ruling = self._proclaim(ruling, committed)
            first = self._standing.first_divergence
            if first is None or ruling.report.step < first.step:
                excused = self._standing.excused
                self._stand(Bulletin(excused=excused, first_divergence=ruling.report))
        elif ruling:
            ruling = self._proclaim(ruling, False)
        settled = _by_step(_decided(docket.tickets))
        self._board.announce(Bulletin(ruling=ruling, committed=committed, settled=settled))

    def _commit(self, docket: Docket, attendance: Attendance) -> bool:
        """Whether the ranks can raise at this check together."""
        if not all(ticket.waiting for ticket in docket.tickets):
            return False
        # A late rank will get here and raise. One that skipped this step is in the next one's
        # collectives and needs the others there, but one that has joined may never step again.
        here = {*attendance.profiles, *attendance.unresponsive}
        seats = enumerate(self._roster.seats)
        if any(seat.presence is Presence.ACTIVE and rank not in here for rank, seat in seats):
            self._postponed += 1
            if self._postponed <= _MAX_POSTPONEMENTS:
                return False
        self._postponed = 0
        steps = [ticket.summary.step for ticket in docket.tickets]
        return self._board.commit(min(steps), max(steps))

    def _stand(self, bulletin: Bulletin) -> None:
        self._standing = bulletin
        self._board.stand(bulletin)


def _decided(tickets: Iterable[Ticket]) -> list[tuple[int, int]]:
    """Counts one verdict for each, and gives the rank and step of those that expect no more."""
    done = []
    for ticket in tickets:
        ticket.undecided -= 1
        if ticket.undecided <= 0:
            done.append((ticket.rank, ticket.summary.step))
    return done


def _by_step(checks: Iterable[tuple[int, int]]) -> tuple[Settled, ...]:
    ranks: dict[int, list[int]] = {}
    for rank, step in checks:
        ranks.setdefault(step, []).append(rank)
    return tuple(Settled(ranks_of(members), step) for step, members in ranks.items())
