"""Groups ranks by what they hold, from the details of a few that stand for the rest."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ddpwatch.core.detail import Detail, WeightRecord
from ddpwatch.core.ranks import Ranks, group_ranks, ranks_of
from ddpwatch.core.records import Digest
from ddpwatch.core.report import Finding
from ddpwatch.verdict.results import GroupCheck

MAX_REPRESENTATIVES = 32
_MIN_REPRESENTATIVES = 3
_TENSOR_BUDGET = 32_000

T = TypeVar("T")


def weights_of(digest: Digest) -> Hashable:
    return digest.layout, digest.weights


def grouped(digests: Mapping[int, Digest], key: Callable[[Digest], Hashable]) -> list[Ranks]:
    """The largest first; of equals, the one with the lowest rank."""
    groups = group_ranks((rank, key(digest)) for rank, digest in digests.items())
    return sorted(groups.values(), key=lambda ranks: (-len(ranks), ranks[0]))


def most_representatives(tensors: int) -> int:
    affordable = max(_MIN_REPRESENTATIVES, _TENSOR_BUDGET // max(tensors, 1))
    return min(MAX_REPRESENTATIVES, affordable)


def representatives(check: GroupCheck, limit: int = MAX_REPRESENTATIVES) -> list[int]:
    """One rank for each distinct set of weights, then for each distinct evidence, up to a cap."""
    limit = min(limit, most_representatives(check.tensors))
    first, *others = (ranks[0] for ranks in grouped(check.digests, weights_of))
    if len(others) >= limit:  # Each check starts at another rank.
        turn = random.Random(check.step).randrange(len(others))
        others = others[turn:] + others[:turn]
    keys: tuple[Callable[[Digest], Hashable], ...] = (lambda digest: digest.settings, tuple)
    finer = (ranks[0] for key in keys for ranks in grouped(check.digests, key))
    # A skipped step leaves no mark in the digest of shards that have no optimizer state.
    by_steps = [ranks[0] for ranks in group_ranks(check.steps.items()).values() if check.sharded]
    if check.joined:  # Steps are numbered by the rank that has made the most.
        by_steps.append(max(check.steps, key=check.steps.__getitem__))
    return list(dict.fromkeys(itertools.chain([first], others, finer, by_steps)))[:limit]


def majority(cohorts: Sequence[Ranks]) -> Ranks | None:
    """The cohort with more than half of the ranks. Without one, any rank may be at fault."""
    largest = max(cohorts, key=len)
    return largest if 2 * len(largest) > sum(map(len, cohorts)) else None


def outliers_of(findings: Iterable[Finding]) -> dict[int, int]:
    """By rank, the number of findings in which it is outside the majority."""
    counts: Counter[int] = Counter()
    for cohorts, tensors in Counter(finding.cohorts for finding in findings).items():
        trusted = majority(cohorts)
        counts.update({r: tensors for cohort in cohorts if cohort is not trusted for r in cohort})
    return counts


@dataclass(slots=True)
class Split(Generic[T]):
    """Ranks that disagree on one thing."""

    cohorts: tuple[Ranks, ...]
    """By their lowest rank."""
    held: tuple[T, ...]
    largest: int


class Cohorts:
    """The groups of ranks with equal digests for which a detail is at hand."""

    def __init__(
        self, check: GroupCheck, details: Mapping[int, Detail], key: Callable[[Digest], Hashable]
    ) -> None:
        by_key = {key(check.digests[rank]): details[rank] for rank in sorted(details, reverse=True)}
        self.groups: list[Ranks] = []
        self.details: list[Detail] = []
        unexamined: list[int] = []
        for ranks in grouped(check.digests, key):
            if detail := by_key.get(key(check.digests[ranks[0]])):
                self.groups.append(ranks)
                self.details.append(detail)
            else:
                unexamined += ranks
        self.unexamined = ranks_of(unexamined)
        # Most tensors split the ranks in the same way, and a cohort may have thousands.
        self._partitions: dict[tuple[int, ...], Split[int]] = {}

    def tensors(self) -> Iterator[Sequence[WeightRecord | None]]:
        """For each tensor, what each group holds."""
        if len({detail.header.keys for detail in self.details}) == 1:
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
    """By name, what each table has under it."""
    names = dict.fromkeys(itertools.chain(*tables))
    return {name: [table.get(name) for table in tables] for name in names}
