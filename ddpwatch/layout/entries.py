"""A layout as plain data. It holds no tensor, module or process group."""

import functools
from dataclasses import dataclass

from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.records import Packing, SyncMechanism
from ddpwatch.core.report import Kind


@dataclass(frozen=True)
class Replication:
    """A tensor's place in one replica group. Under two kinds of parallelism it has two."""

    replicas: ReplicaGroup
    sync: SyncMechanism
    inferred: bool = False


@dataclass(frozen=True)
class TensorInfo:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    links: tuple[Replication, ...]
    persistent: bool
    slot: int | None
    """The position of its parameter among the watched ones that the optimizer holds."""
    reducer: int | None
    """Which of the model's DDP wrappers averages its gradient."""
    packing: Packing | None = None


@dataclass(frozen=True)
class SkippedTensor:
    name: str
    nbytes: int
    reason: str


@dataclass(frozen=True, eq=False)
class Layout:
    entries: tuple[TensorInfo, ...]
    skipped_tensors: tuple[SkippedTensor, ...]
    by_collectives: frozenset[ReplicaGroup]
    """The sets that lie within the group whose collectives serve as this rank's clock."""
    warnings: tuple[str, ...]

    @functools.cached_property
    def replica_groups(self) -> dict[ReplicaGroup, list[tuple[int, Replication]]]:
        """The positions of each set's entries, by name, since ranks may differ in their order."""
        replica_groups: dict[ReplicaGroup, list[tuple[int, Replication]]] = {}
        for position, entry in sorted(enumerate(self.entries), key=lambda pair: pair[1].name):
            for link in entry.links:
                replica_groups.setdefault(link.replicas, []).append((position, link))
        return replica_groups

    @functools.cached_property
    def slots_by_size(self) -> list[int]:
        """Smallest first, and in the same order on every replica."""
        ordered = sorted(self.entries, key=lambda entry: (entry.nbytes, entry.name))
        return list(dict.fromkeys(e.slot for e in ordered if e.slot is not None and e.nbytes))
