"""Keeps the ranks of one replica set checking at the same points, and knows when they do.

Posts are paired by the count of collectives, which a skipped step or `Join` does not disturb.
Where that count proves useless, as when gloo counts one rank's sends, they are paired by step.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ddpwatch.core.ranks import Ranks, ranks_of
from ddpwatch.core.records import MAX_EXTRA_CHECKS, Digest
from ddpwatch.exchange.coordinator.membership import Ticket
from ddpwatch.exchange.messages import Order

_MAX_DOUBTS = 3
_EXTRAS_PER_INTERVAL = 8
_IN_FLIGHT = 3.0
"""Posts that arrive within these seconds of an order may have been made before it came."""


@dataclass(frozen=True, slots=True)
class Entrant:
    ticket: Ticket
    digest: Digest
    moved: bool
    """Its weights have changed since its last post."""


Entrants = Mapping[int, Entrant]


class Alignment:
    def __init__(self, ranks: Ranks) -> None:
        self.clocked = True
        self.orders: list[Order] = []
        self._ranks = ranks
        self._suspicious = False
        self._doubts = 0
        self._unmet: Counter[int] = Counter()
        self._realigning = False
        self._ordered = 0.0
        self._offsets: dict[int, int] = {}

    def confirms(self, entrants: Entrants) -> bool:
        """Whether something besides the label says that the ranks were in the same step."""
        if _gradients_agree(entrants):
            return True
        joined = not self.clocked and any(e.ticket.profile.joined for e in entrants.values())
        return _counts_agree(entrants) and not joined

    def parted(self, entrants: Entrants) -> bool:
        return self._suspicious and len({e.ticket.summary.moment for e in entrants.values()}) > 1

    def is_incidental(self, entrants: Entrants) -> bool:
        """Whether these checks were made only to bring the ranks together, and show nothing."""
        if any(map(self._on_schedule, entrants.values())):
            return False
        if len({entrant.digest.weights for entrant in entrants.values()}) > 1:
            return not self.confirms(entrants)
        return len(entrants) < len(self._ranks) or _counts_agree(entrants)

    def disproved_by(self, entrant: Entrant, others: Iterable[Entrant]) -> bool:
        """`others` have other labels. One that is plainly the same step disproves the clock."""
        count = entrant.ticket.summary.count
        return entrant.moved and any(
            other.digest == entrant.digest and other.ticket.summary.count == count
            for other in others
        )

    def learn(self, entrants: Entrants) -> None:
        """Call for each round after the first step, as it closes."""
        if not self.clocked:
            return
        if len(entrants) < len(self._ranks):
            self._missed(entrants)
        elif self.confirms(entrants) or _same_new_weights(entrants):
            self._met(entrants)
        elif len({entrant.digest.weights for entrant in entrants.values()}) > 1:
            self._doubts += 1
            if self._doubts >= _MAX_DOUBTS:
                self._distrust()

    def _on_schedule(self, entrant: Entrant) -> bool:
        summary = entrant.ticket.summary
        return summary.regular and summary.offset >= self._offsets.get(entrant.ticket.rank, 0)

    def _met(self, entrants: Entrants) -> None:
        if self._realigning or not _counts_agree(entrants):
            count = max(entrant.ticket.summary.count for entrant in entrants.values())
            self._offsets = {rank: count - e.ticket.summary.step for rank, e in entrants.items()}
            ranks: dict[int, list[int]] = {}
            for rank, offset in self._offsets.items():
                ranks.setdefault(offset, []).append(rank)
            self.orders += [Order(ranks_of(ranks[offset]), offset=offset) for offset in ranks]
        self._doubts, self._realigning = 0, False
        self._unmet.clear()

    def _missed(self, entrants: Entrants) -> None:
        tickets = [entrant.ticket for entrant in entrants.values()]
        if any(ticket.after_gap for ticket in tickets):  # The ranks dropped different checks.
            self._unmet.clear()
            self._realigning = False
        first = tickets[0]
        summary, every = first.summary, first.profile.every
        if self._realigning and summary.regular and first.arrived < self._ordered + _IN_FLIGHT:
            return
        self._unmet.update(entrants.keys())
        if len(self._unmet) < len(self._ranks):
            return
        if not self._realigning and every > 1 and summary.moment:
            per_step = max(1, round(summary.moment.collectives / summary.count))
            stride = per_step * max(1, every // _EXTRAS_PER_INTERVAL)
            self.orders.append(Order(self._ranks, stride=stride))
            self._realigning, self._ordered = True, first.arrived
        elif min(self._unmet.values()) >= (MAX_EXTRA_CHECKS // 2 if every > 1 else _MAX_DOUBTS):
            self._distrust()

    def _distrust(self) -> None:
        self.clocked, self._suspicious = False, True


def _counts_agree(entrants: Entrants) -> bool:
    return len({entrant.ticket.summary.count for entrant in entrants.values()}) == 1


def _gradients_agree(entrants: Entrants) -> bool:
    gradients = {entrant.digest.gradients for entrant in entrants.values()}
    return len(gradients) == 1 and 0 not in gradients


def _same_new_weights(entrants: Entrants) -> bool:
    moved = all(entrant.moved for entrant in entrants.values())
    return moved and len({entrant.digest.weights for entrant in entrants.values()}) == 1
