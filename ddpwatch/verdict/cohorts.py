"""Groups ranks by what they hold, from the details of a few that stand for the rest."""

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ddpwatch.core.ranks import Ranks, group_ranks, ranks_of
from ddpwatch.core.records import Detail, Digest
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


def representatives(check: GroupCheck, limit: int = MAX_REPRESENTATIVES) -> list[int]:
    """One rank for each distinct set of weights, then for each distinct evidence, up to a cap."""
    limit = min(
        limit,
        MAX_REPRESENTATIVES,
        max(_MIN_REPRESENTATIVES, _TENSOR_BUDGET // max(check.tensors, 1)),
    )
    first, *others = (ranks[0] for ranks in grouped(check.digests, weights_of))
    if len(others) >= limit:  # Each check starts at another rank.
        turn = random.Random(check.step).randrange(len(others))
        others = others[turn:] + others[:turn]
    finer = (ranks[0] for ranks in grouped(check.digests, tuple))
    return list(dict.fromkeys(itertools.chain([first], others, finer)))[:limit]


@dataclass(frozen=True)
class Split(Generic[T]):
    """Ranks that disagree on one thing."""

    cohorts: tuple[Ranks, ...]
    """By their lowest rank."""
    held: tuple[T, ...]
    largest: int
    outlying: tuple[int, ...]
    """The positions in `Cohorts.groups` of those outside the largest cohort."""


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
        self._unions: dict[tuple[int, ...], Ranks] = {}

    def split(self, held: Sequence[T | None], key: Callable[[T], Hashable]) -> Split[T] | None:
        """`held` has a value for each group, or None where it is not known."""
        sides: dict[Hashable, tuple[T, list[int]]] = {}
        for position, value in enumerate(held):
            if value is not None:
                sides.setdefault(key(value), (value, []))[1].append(position)
        if len(sides) < 2:
            return None
        found = [(self._union(members), value, members) for value, members in sides.values()]
        found.sort(key=lambda side: side[0][0])
        largest = max(range(len(found)), key=lambda side: len(found[side][0]))
        return Split(
            tuple(ranks for ranks, _, _ in found),
            tuple(value for _, value, _ in found),
            largest,
            tuple(
                m for side, (*_, members) in enumerate(found) if side != largest for m in members
            ),
        )

    def _union(self, members: Iterable[int]) -> Ranks:
        key = tuple(members)
        if key not in self._unions:
            self._unions[key] = ranks_of(itertools.chain(*(self.groups[m] for m in key)))
        return self._unions[key]


def column(tables: Sequence[Mapping[str, T]]) -> dict[str, list[T | None]]:
    """By name, what each table has under it."""
    names = dict.fromkeys(itertools.chain(*tables))
    return {name: [table.get(name) for table in tables] for name in names}
