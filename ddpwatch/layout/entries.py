"""A layout as plain data. It holds no tensor, module or process group."""

import functools
from dataclasses import dataclass

from ddpwatch.core.ranks import Replicas
from ddpwatch.core.records import Keeper, Packing
from ddpwatch.core.report import Kind


@dataclass(frozen=True)
class Link:
    """A tensor's place in one replica set. Under two kinds of parallelism it has two."""

    replicas: Replicas
    keeper: Keeper
    inferred: bool = False


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    links: tuple[Link, ...]
    persistent: bool
    slot: int | None
    """The position of its parameter among the watched ones that the optimizer holds."""
    reducer: int | None
    """Which of the model's DDP wrappers averages its gradient."""
    packing: Packing | None = None


@dataclass(frozen=True)
class Omission:
    name: str
    nbytes: int
    reason: str


@dataclass(frozen=True, eq=False)
class Layout:
    entries: tuple[Entry, ...]
    omissions: tuple[Omission, ...]
    clocked: frozenset[Replicas]
    """The sets that lie within the group whose collectives serve as this rank's clock."""
    warnings: tuple[str, ...]

    @functools.cached_property
    def sets(self) -> dict[Replicas, list[tuple[int, Link]]]:
        """The positions of each set's entries, by name, since ranks may differ in their order."""
        sets: dict[Replicas, list[tuple[int, Link]]] = {}
        for position, entry in sorted(enumerate(self.entries), key=lambda pair: pair[1].name):
            for link in entry.links:
                sets.setdefault(link.replicas, []).append((position, link))
        return sets

    @functools.cached_property
    def slots_by_size(self) -> list[int]:
        """Smallest first, and in the same order on every replica."""
        ordered = sorted(self.entries, key=lambda entry: (entry.nbytes, entry.name))
        return list(dict.fromkeys(e.slot for e in ordered if e.slot is not None and e.nbytes))
