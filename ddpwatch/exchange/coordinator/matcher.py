"""Pairs the posts of one replica set into rounds, and decides when to stop waiting for each."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ddpwatch.core.ranks import NOBODY, Ranks, Replicas, ranks_of
from ddpwatch.core.records import Digest, Membership, Summary
from ddpwatch.exchange.coordinator.alignment import Alignment, Entrant
from ddpwatch.exchange.coordinator.membership import Roster, Seat, Ticket
from ddpwatch.verdict.results import Round

Label = tuple[int, int]
_AT_ATTACH: Label = (-1, 0)
_NONE_CLOSED: Label = (-2, 0)


@dataclass(frozen=True)
class Hearing:
    """The posts of a round that has closed. Without a round they are settled in silence."""

    key: int
    tickets: list[Ticket]
    round: Round | None = None
    unresponsive: Ranks = NOBODY


@dataclass
class _Gathering:
    opened: float
    awaited: set[int]
    entrants: dict[int, Entrant] = field(default_factory=dict)


class Lineup:
    def __init__(self, membership: Membership, roster: Roster) -> None:
        self.alignment = Alignment(membership.ranks)
        self._replicas = Replicas(membership.key, membership.ranks)
        self._roster = roster
        self._tensors = 0
        self._open: dict[Label, _Gathering] = {}
        self._closed = _NONE_CLOSED
        self._late: list[Ticket] = []
        self._weights: dict[int, int] = {}
        self._everies: set[int] = set()

    @property
    def idle(self) -> bool:
        return not (self._open or self._late)

    def enter(self, ticket: Ticket, membership: Membership, digest: Digest) -> None:
        moved = self._weights.get(ticket.rank, digest.weights) != digest.weights
        self._weights[ticket.rank] = digest.weights
        self._tensors = max(self._tensors, membership.tensors)
        self._everies.add(ticket.profile.every)
        entrant, summary = Entrant(ticket, digest, moved), ticket.summary
        if self.alignment.clocked and summary.step > 0:
            label = self._label(summary)
            others = (next(iter(g.entrants.values())) for k, g in self._open.items() if k != label)
            unclocked = not membership.clocked or summary.moment is None
            if unclocked or self.alignment.disproved_by(entrant, others):
                self.alignment.clocked = False
                self._relabel()
        self._place(entrant)

    def close(self, now: float, patience: float) -> Iterator[Hearing]:
        """The rounds that wait no longer, in order."""
        while self._open:
            label = min(self._open)
            gathering = self._open[label]
            silent = self._silent(label, now)
            if now - gathering.opened < patience and next(silent, None) is not None:
                break
            unresponsive = ranks_of(self._silent(label, now))
            del self._open[label]
            self._closed = label
            yield self._hearing(label, gathering.entrants, unresponsive)
        if self._late:
            late, self._late = self._late, []
            yield Hearing(self._replicas.key, late)

    def awaited(self, now: float, longer_than: float) -> Iterator[int]:
        """The ranks that have kept the oldest round waiting for so long."""
        if self._open and now - self._open[label := min(self._open)].opened > longer_than:
            yield from self._silent(label, now)

    def _label(self, summary: Summary) -> Label:
        if summary.step == 0:
            return _AT_ATTACH
        return summary.moment if self.alignment.clocked and summary.moment else (summary.count, 0)

    def _place(self, entrant: Entrant) -> None:
        ticket = entrant.ticket
        label = self._label(ticket.summary)
        if label > self._closed and label not in self._open:
            self._open[label] = _Gathering(ticket.arrived, set(self._replicas.ranks))
        gathering = self._open.get(label)
        if gathering is None or ticket.rank in gathering.entrants:
            self._late.append(ticket)
        else:
            gathering.entrants[ticket.rank] = entrant
            gathering.awaited.discard(ticket.rank)

    def _relabel(self) -> None:
        gatherings, self._open = self._open.values(), {}
        self._closed = min(self._closed, _AT_ATTACH)
        for gathering in gatherings:
            for entrant in gathering.entrants.values():
                self._place(entrant)

    def _silent(self, label: Label, now: float) -> Iterator[int]:
        gathering, roster = self._open[label], self._roster
        for rank in gathering.awaited:
            seat = roster.seats[rank]
            if not (self._has_passed(seat, label) or roster.is_away(seat, gathering.opened, now)):
                yield rank

    def _has_passed(self, seat: Seat, label: Label) -> bool:
        if label == _AT_ATTACH:
            return seat.count >= 0
        if self.alignment.clocked:
            return seat.moment is not None and seat.moment >= label
        return seat.count >= label[0]

    def _hearing(self, label: Label, entrants: dict[int, Entrant], silent: Ranks) -> Hearing:
        alignment, tickets = self.alignment, [entrant.ticket for entrant in entrants.values()]
        round = Round(
            self._replicas,
            {rank: entrant.digest for rank, entrant in entrants.items()},
            {ticket.rank: ticket.summary.step for ticket in tickets},
            self._tensors,
            aligned=label == _AT_ATTACH or alignment.confirms(entrants),
            parted=alignment.parted(entrants),
            joined=any(ticket.profile.joined for ticket in tickets),
        )
        incidental = alignment.is_incidental(entrants)
        # Ranks that were given different intervals meet only at common multiples.
        if alignment.clocked and label != _AT_ATTACH and len(self._everies) == 1 and not silent:
            alignment.learn(entrants)
            if not alignment.clocked:
                self._relabel()
        return Hearing(self._replicas.key, tickets, None if incidental else round, silent)
