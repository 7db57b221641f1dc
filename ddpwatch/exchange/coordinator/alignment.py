"""Keeps the ranks of one replica group checking at the same points, and knows when they do.

Checks are matched by the count of collectives, which a skipped step or `Join` does not disturb.
Where that count proves useless, as when gloo counts one rank's sends, they are matched by step.
If `Join` has made the step counts differ too, the digests themselves show by how much.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ddpwatch.core.ranks import Ranks, group_ranks
from ddpwatch.core.records import MAX_EXTRA_CHECKS, Channel, Digest
from ddpwatch.exchange.coordinator.membership import ReceivedCheck
from ddpwatch.exchange.messages import ScheduleUpdate

_MAX_UNCONFIRMED = 3
_TRIES = MAX_EXTRA_CHECKS // 2
"""After this many of a rank's checks have met only some others, labels are given up."""
_EXTRAS_PER_INTERVAL = 8
_REMEMBERED_CONTENTS = 4 * MAX_EXTRA_CHECKS
_IN_FLIGHT = 3.0
"""A check that arrives within these seconds of a schedule update may be older than the update."""


@dataclass(frozen=True, slots=True)
class ReceivedDigest:
    """One rank's digest of one replica group."""

    check: ReceivedCheck
    digest: Digest
    moved: bool
    """Its weights have changed since its last check."""

    @property
    def step_mark(self) -> int:
        """A value that only ranks in the same step share, or 0 if there is none."""
        return self.digest[Channel.GRADIENTS] or self.digest[Channel.GATHERS]


DigestsByRank = Mapping[int, ReceivedDigest]


class Alignment:
    """Whether one group's ranks check at the same points, and the updates that make them."""

    def __init__(self, ranks: Ranks, *, lockstep: bool = False) -> None:
        self.by_collectives = True
        self.schedule_updates: list[ScheduleUpdate] = []
        self._ranks = ranks
        self._labels_tell = lockstep
        """Checks are matched by step, although their labels should be equal too."""
        self._unconfirmed = 0
        self._unmatched: Counter[int] = Counter()
        self._realigning = False
        self._requested = 0.0
        self._offsets: dict[int, int] = {}
        self._by_content: dict[int, dict[int, ReceivedDigest]] = {}
        self._searches = self._next_search = 0

    def confirms(self, by_rank: DigestsByRank) -> bool:
        """Whether something besides the label says that the ranks were in the same step."""
        if _marks_agree(by_rank):
            return True
        joined = not self.by_collectives and any(e.check.info.joined for e in by_rank.values())
        return _counts_agree(by_rank) and not joined

    def out_of_step(self, by_rank: DigestsByRank) -> bool:
        return self._labels_tell and len({e.check.summary.label for e in by_rank.values()}) > 1

    def is_incidental(self, by_rank: DigestsByRank) -> bool:
        """Whether these checks were made only to bring the ranks together, and show nothing."""
        if self._lacks_later_ranks(by_rank):
            return True
        if any(map(self._on_schedule, by_rank.values())):
            return False
        if len({received.digest[Channel.WEIGHTS] for received in by_rank.values()}) > 1:
            return not self.confirms(by_rank)
        return len(by_rank) < len(self._ranks) or _counts_agree(by_rank)

    def disproved_by(self, received: ReceivedDigest, others: Iterable[ReceivedDigest]) -> bool:
        """Whether one of `others`, which have other labels, is plainly from the same step."""
        count = received.check.summary.count
        any_count = received.check.info.joined and received.step_mark
        return received.moved and any(
            other.digest == received.digest and (any_count or other.check.summary.count == count)
            for other in others
        )

    def look_for_offsets(self, check: ReceivedCheck) -> None:
        """Has all ranks check at each of their next steps, ever more rarely while that fails."""
        if (count := check.summary.count) >= self._next_search:
            self._searches += 1
            self._next_search = count + (MAX_EXTRA_CHECKS << self._searches)
            self.schedule_updates.append(ScheduleUpdate(self._ranks, stride=1))

    def match_by_content(self, received: ReceivedDigest) -> None:
        """Ranks with the same gradients, or else the same new weights, were in the same step."""
        if not (content := received.step_mark or received.digest[Channel.WEIGHTS] * received.moved):
            return
        by_rank = self._by_content.setdefault(content, {})
        by_rank[received.check.rank] = received
        if len(by_rank) == len(self._ranks):
            self._searches = 0
            self._all_matched(self._by_content.pop(content))
        elif len(self._by_content) > _REMEMBERED_CONTENTS:
            del self._by_content[next(iter(self._by_content))]

    def learn(self, by_rank: DigestsByRank) -> None:
        """Call for each matched check, except the one at attach."""
        if not self.by_collectives:
            return
        if len(by_rank) < len(self._ranks):
            self._partly_matched(by_rank)
        elif self.confirms(by_rank) or _same_new_weights(by_rank):
            self._all_matched(by_rank)
        elif len({received.digest[Channel.WEIGHTS] for received in by_rank.values()}) > 1:
            self._unconfirmed += 1
            if self._unconfirmed >= _MAX_UNCONFIRMED:
                self._match_by_step()

    def _lacks_later_ranks(self, by_rank: DigestsByRank) -> bool:
        """Ranks begin their extra checks at different steps, so the first few may lack some.

        A verdict would call those ranks missing, and without them might find no majority.
        """
        if not self._realigning or len(by_rank) == len(self._ranks):
            return False
        early = max(self._unmatched.values(), default=0) < _TRIES
        return early and not all(map(self._on_schedule, by_rank.values()))

    def _on_schedule(self, received: ReceivedDigest) -> bool:
        summary = received.check.summary
        return summary.regular and summary.offset >= self._offsets.get(received.check.rank, 0)

    def _all_matched(self, by_rank: DigestsByRank) -> None:
        if self._realigning or not _counts_agree(by_rank):
            count = max(received.check.summary.count for received in by_rank.values())
            self._offsets = {rank: count - e.check.summary.step for rank, e in by_rank.items()}
            for offset, ranks in group_ranks(self._offsets.items()).items():
                self.schedule_updates.append(ScheduleUpdate(ranks, offset=offset))
        self._unconfirmed, self._realigning = 0, False
        self._unmatched.clear()

    def _partly_matched(self, by_rank: DigestsByRank) -> None:
        checks = [received.check for received in by_rank.values()]
        if any(check.after_gap for check in checks):  # The ranks dropped different checks.
            self._unmatched.clear()
            self._realigning = False
        first = checks[0]
        summary, every = first.summary, first.info.every
        if self._realigning and summary.regular and first.arrived < self._requested + _IN_FLIGHT:
            return
        self._unmatched.update(by_rank.keys())
        if len(self._unmatched) < len(self._ranks):
            return
        tries = _TRIES if every > 1 else _MAX_UNCONFIRMED
        if not self._realigning and every > 1 and summary.label:
            per_step = max(1, round(summary.label.collectives / summary.count))
            stride = per_step * max(1, every // _EXTRAS_PER_INTERVAL)
            self.schedule_updates.append(ScheduleUpdate(self._ranks, stride=stride))
            self._realigning, self._requested = True, first.arrived
        elif min(self._unmatched.values()) >= tries:
            self._match_by_step()

    def _match_by_step(self) -> None:
        self.by_collectives, self._labels_tell = False, True


def _counts_agree(by_rank: DigestsByRank) -> bool:
    return len({received.check.summary.count for received in by_rank.values()}) == 1


def _marks_agree(by_rank: DigestsByRank) -> bool:
    marks = {received.step_mark for received in by_rank.values()}
    return len(marks) == 1 and 0 not in marks


def _same_new_weights(by_rank: DigestsByRank) -> bool:
    moved = all(received.moved for received in by_rank.values())
    return moved and len({received.digest[Channel.WEIGHTS] for received in by_rank.values()}) == 1
