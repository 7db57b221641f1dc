"""A layout as plain data. It holds no tensor, module or process group."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ddpwatch.core.ranks import Group
from ddpwatch.core.records import Packing, Reducer, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.core.warnings import JobWarning
from ddpwatch.layout.shards import ShardSpec


@dataclass(frozen=True)
class Replication:
    """A tensor's place in one replica group. Under two kinds of parallelism it has two."""

    replicas: Group
    sync: SyncMechanism
    inferred: bool = False
    reducer: int | None = None
    """The position in `Layout.reducers` of the wrapper that averages the gradient, if any."""
    alias: str | None = None
    """The name by which the replicas match it, if their own names may differ."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor that is compared, or this rank's shard of one."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    replications: tuple[Replication, ...]
    persistent: bool
    optimizer_index: int | None
    """The position of its parameter among the watched ones that the optimizer holds."""
    packing: Packing | None
    whole_bytes: int
    """The size of the whole tensor, of which this may be a shard."""
    trainable: bool
    holds_numbers: bool = True
    """False for codes that are only stored as floats, among which NaN is no fault."""
    master: bool = False
    """It is the optimizer's copy, and so no part of the model's bytes."""
    covered: bool = True
    """Whether it counts as compared.

    If its replicas agree whatever each rank did, it is read only for other faults, such as NaN.
    """

    def skipped(self, reason: str) -> "SkippedTensor":
        parameter = self.kind is Kind.PARAMETER
        return SkippedTensor(
            self.name, self.nbytes, reason, self.whole_bytes, parameter, self.trainable
        )


@dataclass(frozen=True, slots=True)
class SkippedTensor:
    """A tensor that is not compared, and why."""

    name: str
    nbytes: int
    reason: str
    whole_bytes: int = 0
    wanted: bool = False
    """It is a parameter, and the user has not asked to leave it out."""
    trainable: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class ShardInfo:
    """This rank's shard of a parameter. If it has replicas, it is among the entries too."""

    tensor: TensorInfo
    holders: Group
    """The ranks that hold its shards, and so must update them alike."""
    gatherers: Group | None
    """The ranks that gather one copy, if that can be watched: fewer under tensor parallelism."""
    unit: str
    stepped_everywhere: bool
    """The optimizer counts its steps on every rank, even where the shard is empty."""
    spec: ShardSpec | None = None
    """The shard's place in the whole tensor. It is set only for a frozen shard without replicas."""
    unit_title: str = ""
    """What its wrapper calls a unit."""


@dataclass(frozen=True, eq=False)
class Layout:
    """This rank's tensors, and the ranks that must hold the same values of each."""

    entries: tuple[TensorInfo, ...]
    skipped_tensors: tuple[SkippedTensor, ...]
    by_collectives: frozenset[Group]
    """The groups whose checks can be matched by the gradient group's count of collectives."""
    reducers: tuple[Reducer, ...]
    warnings: tuple[JobWarning, ...]
    shards: tuple[ShardInfo, ...] = ()
    partitioned_groups: Mapping[str, Group] = field(default_factory=dict)
    """The ranks that each update a part of a parameter group, by the group's name."""
    regathered: Mapping[Group, Sequence[int]] = field(default_factory=dict)
    """Maps such ranks to the positions of the entries that each step makes equal across them."""
    lockstep: frozenset[int] = frozenset()
    """Tensor-parallel ranks whose counts of collectives are equal in each pass."""
    outside: tuple[str, ...] = ()
    """The names of the tensors that only an optimizer holds."""

    @property
    def compares_parameters(self) -> bool:
        replicated = any(entry.kind is Kind.PARAMETER for entry in self.entries)
        return replicated or any(shard.gatherers for shard in self.shards)

    @functools.cached_property
    def lone_shards(self) -> list[ShardInfo]:
        """The shards that have no replica."""
        return [shard for shard in self.shards if not shard.tensor.replications]

    @functools.cached_property
    def shard_groups(self) -> list[Group]:
        groups = (group for shard in self.shards for group in (shard.gatherers, shard.holders))
        return list(dict.fromkeys([*filter(None, groups), *self.partitioned_groups.values()]))

    @functools.cached_property
    def replica_groups(self) -> list[Group]:
        return list(dict.fromkeys(each.replicas for e in self.entries for each in e.replications))

    @functools.cached_property
    def synchronised_by_hand(self) -> bool:
        """Whether some replicas are kept equal by the script, so that only it knows when."""
        by_hand = (SyncMechanism.NOBODY, SyncMechanism.USER)
        return any(each.sync in by_hand for entry in self.entries for each in entry.replications)

    @functools.cached_property
    def measured_indices(self) -> frozenset[int]:
        """The optimizer indices whose gradient each replica computes, so that drift matters."""
        return frozenset(
            entry.optimizer_index
            for entry in self.entries
            for each in entry.replications
            if entry.optimizer_index is not None
            and (each.inferred or each.sync is SyncMechanism.MESH)
        )

    @functools.cached_property
    def indices_by_size(self) -> list[int]:
        """The optimizer indices, smallest tensor first, in the same order on every replica."""
        ordered = sorted(self.entries, key=lambda entry: (entry.nbytes, entry.name))
        return list(
            dict.fromkeys(
                e.optimizer_index for e in ordered if e.optimizer_index is not None and e.nbytes
            )
        )
