"""Sets of global ranks: compact on the wire, readable in messages, cheap to hash."""

import bisect
import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NewType, TypeVar

Ranks = NewType("Ranks", tuple[int, ...])
"""Global ranks, sorted and distinct."""

Runs = tuple[tuple[int, int, int], ...]
"""The same as (start, stop, stride) triples, since parallel layouts are regular."""

MAX_RANKS = 1 << 20
K = TypeVar("K")


def ranks_of(ranks: Iterable[int]) -> Ranks:
    return Ranks(tuple(sorted(set(ranks))))


NOBODY = ranks_of(())


def group_ranks(pairs: Iterable[tuple[int, K]]) -> dict[K, Ranks]:
    """From (rank, value) pairs: the ranks that have each value, in the order of its first pair."""
    groups: dict[K, list[int]] = {}
    for rank, value in pairs:
        groups.setdefault(value, []).append(rank)
    return {value: ranks_of(ranks) for value, ranks in groups.items()}


@functools.lru_cache(maxsize=64)
def to_runs(ranks: Ranks) -> Runs:
    runs = []
    first = 0
    while first < len(ranks):
        last = min(first + 1, len(ranks) - 1)
        stride = ranks[last] - ranks[first] or 1
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == stride:
            last += 1
        if stride > 1 and last == first + 1:  # Leave the second to start a longer run.
            last, stride = first, 1
        runs.append((ranks[first], ranks[last] + 1, stride))
        first = last + 1
    return tuple(runs)


@functools.lru_cache(maxsize=64)
def from_runs(runs: Runs) -> Ranks:
    ranks: list[int] = []
    for start, stop, stride in runs:
        if not (ranks[-1] if ranks else -1) < start < stop <= MAX_RANKS or stride < 1:
            raise ValueError(f"not a run of ranks: {start}, {stop}, {stride}")
        ranks.extend(range(start, stop, stride))
    return Ranks(tuple(ranks))


def format_ranks(ranks: Iterable[int], limit: int = 8) -> str:
    """Writes "rank 3" or "ranks 0-5, 8", cut short after `limit` runs."""
    ordered = ranks_of(ranks)
    parts = []
    for run in to_runs(ordered):
        members = range(*run)
        if len(members) > 2 and members.step == 1:
            parts.append(f"{members[0]}-{members[-1]}")
        elif len(members) > 4:
            parts.append(f"{members[0]}, {members[1]}, ..., {members[-1]}")
        else:
            parts.extend(map(str, members))
    more = f", ... ({len(ordered)} in all)" if len(parts) > limit else ""
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts[:limit])}{more}"


@dataclass(frozen=True)
class Group:
    """Ranks that hold replicas of some tensors, or that each hold another shard of them."""

    key: int
    """A hash of `ranks` and `sharded`, which is the same in every process."""
    ranks: Ranks = field(compare=False)
    sharded: bool = field(default=False, compare=False)


def replicas_of(ranks: Iterable[int]) -> Group:
    return _group(ranks_of(ranks), sharded=False)


def shard_group_of(group: Group) -> Group:
    """Returns the same ranks as holders of shards."""
    return _group(group.ranks, sharded=True)


def _group(ranks: Ranks, *, sharded: bool) -> Group:
    digest = hashlib.blake2b(repr((to_runs(ranks), sharded)).encode(), digest_size=8).digest()
    return Group(int.from_bytes(digest, "little"), ranks, sharded)


def includes(ranks: Ranks, rank: int) -> bool:
    place = bisect.bisect_left(ranks, rank)
    return place < len(ranks) and ranks[place] == rank
