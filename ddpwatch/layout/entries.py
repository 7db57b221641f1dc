"""A layout as plain data. It holds no tensor, module or process group."""

import functools
from dataclasses import dataclass

from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.records import Packing, Reducer, SyncMechanism
from ddpwatch.core.report import Kind


@dataclass(frozen=True)
class Replication:
    """A tensor's place in one replica group. Under two kinds of parallelism it has two."""

    replicas: ReplicaGroup
    sync: SyncMechanism
    inferred: bool = False
    reducer: int | None = None
    """If a wrapper averages the gradient: its position in `Layout.reducers`."""


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that is compared, or this rank's shard of one."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    replications: tuple[Replication, ...]
    persistent: bool
    slot: int | None
    """The position of its parameter among the watched ones that the optimizer holds."""
    packing: Packing | None = None


@dataclass(frozen=True)
class SkippedTensor:
    """A tensor that is not compared, and why."""

    name: str
    nbytes: int
    reason: str


@dataclass(frozen=True, eq=False)
class Layout:
    """This rank's tensors, and the ranks that must hold the same values of each."""

    entries: tuple[TensorInfo, ...]
    skipped_tensors: tuple[SkippedTensor, ...]
    by_collectives: frozenset[ReplicaGroup]
    """The groups whose checks can be matched by the gradient group's count of collectives."""
    reducers: tuple[Reducer, ...]
    warnings: tuple[str, ...]

    @functools.cached_property
    def replica_groups(self) -> dict[ReplicaGroup, list[tuple[int, Replication]]]:
        """The positions of each group's entries, by name, since ranks may differ in their order."""
        replica_groups: dict[ReplicaGroup, list[tuple[int, Replication]]] = {}
        for position, entry in sorted(enumerate(self.entries), key=lambda pair: pair[1].name):
            for replication in entry.replications:
                replica_groups.setdefault(replication.replicas, []).append((position, replication))
        return replica_groups

    @functools.cached_property
    def slots_by_size(self) -> list[int]:
        """Smallest first, and in the same order on every replica."""
        ordered = sorted(self.entries, key=lambda entry: (entry.nbytes, entry.name))
        return list(dict.fromkeys(e.slot for e in ordered if e.slot is not None and e.nbytes))
