"""Groups ranks by what they hold, from the details of a few that stand for the rest."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ddpwatch.core.detail import Detail, WeightRecord, most_representatives
from ddpwatch.core.ranks import Ranks, group_ranks, ranks_of
from ddpwatch.core.records import WEIGHT_CHANNELS, Channel
from ddpwatch.core.report import Finding
from ddpwatch.verdict.results import GroupCheck

T = TypeVar("T")


def grouped(hashes: Mapping[int, Hashable]) -> list[Ranks]:
    """Returns the sets of ranks with equal hashes, by falling size and then by lowest rank."""
    return sorted(group_ranks(hashes.items()).values(), key=lambda ranks: (-len(ranks), ranks[0]))


def representatives(check: GroupCheck, limit: int) -> list[int]:
    """Returns a rank for each version of the weights, then of the inputs, up to `limit`."""
    limit = min(limit, most_representatives(check.tensors))
    first, *others = (ranks[0] for ranks in grouped(check.hashes(*WEIGHT_CHANNELS)))
    if len(others) >= limit:  # Each check starts at another rank.
        turn = random.Random(check.step).randrange(len(others))
        others = others[turn:] + others[:turn]
    by_inputs = (grouped(check.hashes(Channel.SETTINGS)), grouped(check.digests))
    finer = (ranks[0] for cohorts in by_inputs for ranks in cohorts)
    # A skipped step leaves no mark in the digest of shards that have no optimizer state.
    by_steps = [
        ranks[0] for ranks in group_ranks(check.steps.items()).values() if check.group.sharded
    ]
    if check.joined:  # Steps are numbered by the rank that has made the most.
        by_steps.append(max(check.steps, key=check.steps.__getitem__))
    return list(dict.fromkeys(itertools.chain([first], others, finer, by_steps)))[:limit]


def majority(cohorts: Sequence[Ranks]) -> Ranks | None:
    """The cohort with more than half of the ranks. Without one, any rank may be at fault."""
    largest = max(cohorts, key=len)
    return largest if 2 * len(largest) > sum(map(len, cohorts)) else None


def outliers_of(findings: Iterable[Finding]) -> dict[int, int]:
    """Returns, by rank, the number of findings in which it is outside the majority."""
    counts: Counter[int] = Counter()
    for cohorts, tensors in Counter(finding.cohorts for finding in findings).items():
        trusted = majority(cohorts)
        counts.update({r: tensors for cohort in cohorts if cohort is not trusted for r in cohort})
    return counts


@dataclass(slots=True)
class Split(Generic[T]):
    """Ranks that disagree on one thing."""

    cohorts: tuple[Ranks, ...]
    """In the order of their lowest ranks."""
    held: tuple[T, ...]
    largest: int


class Cohorts:
    """The sets of ranks that agree on some channels, each with the detail of one of its ranks."""

    def __init__(self, hashes: Mapping[int, Hashable], details: Mapping[int, Detail]) -> None:
        by_hash = {hashes[r]: details[r] for r in sorted(details, reverse=True) if r in hashes}
        self.groups: list[Ranks] = []
        self.details: list[Detail] = []
        unexamined: list[int] = []
        for ranks in grouped(hashes):
            if detail := by_hash.get(hashes[ranks[0]]):
                self.groups.append(ranks)
                self.details.append(detail)
            else:
                unexamined += ranks
        self.unexamined = ranks_of(unexamined)
        # Most tensors split the ranks in the same way, and a cohort may have thousands.
        self._partitions: dict[tuple[int, ...], Split[int]] = {}

    def tensors(self) -> Iterator[Sequence[WeightRecord | None]]:
        """Yields, for each tensor, what each cohort holds."""
        if len({detail.table.keys for detail in self.details}) == 1:
            return zip(*self.details, strict=True)
        return iter(column([{w.key: w for w in detail} for detail in self.details]).values())

    def split(self, held: Sequence[T | None], key: Callable[[T], Hashable]) -> Split[T] | None:
        """`held` has a value for each group, or None where it is not known."""
        firsts: dict[Hashable, int] = {}
        sides = [-1 if v is None else firsts.setdefault(key(v), at) for at, v in enumerate(held)]
        if len(firsts) < 2:
            return None
        if (found := self._partitions.get(pattern := tuple(sides))) is None:
            found = self._partitions[pattern] = self._partition(pattern)
        values: Any = tuple([held[position] for position in found.held])
        return Split(found.cohorts, values, found.largest)

    def _partition(self, sides: Sequence[int]) -> Split[int]:
        """`sides` has, for each group, the first group that holds the same."""
        members = group_ranks((at, side) for at, side in enumerate(sides) if side >= 0)
        ranks = {
            s: ranks_of(r for at in own for r in self.groups[at]) for s, own in members.items()
        }
        order = sorted(ranks, key=lambda side: ranks[side][0])
        largest = max(order, key=lambda side: len(ranks[side]))
        return Split(tuple(map(ranks.__getitem__, order)), tuple(order), order.index(largest))


def column(tables: Sequence[Mapping[str, T]]) -> dict[str, list[T | None]]:
    """Returns, by name, what each table has under that name."""
    names = dict.fromkeys(itertools.chain(*tables))
    return {name: [table.get(name) for table in tables] for name in names}
