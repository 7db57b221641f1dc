"""The rules that give each tensor its replica groups. docs/layouts.md has them as a table."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.compat.internals import MeshPlacement
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Group, replicas_of
from ddpwatch.core.records import SyncMechanism
from ddpwatch.layout.adapter import Adapter, Claim, Excluded
from ddpwatch.layout.entries import Replication
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.tensors import TensorRef

Resolution = tuple[Replication, ...] | Excluded

_UNREADABLE = Excluded("in a wrapper that ddpwatch cannot read")
NO_REPLICA = Excluded("sharded, or on one rank only")


class MeshView:
    """A device mesh, seen from one of its ranks. It gives sets of ranks, since meshes overlap."""

    def __init__(self, mesh: Any, rank: int) -> None:
        self._table = mesh.mesh
        self.ranks = frozenset(self._table.flatten().tolist())
        self._rank = rank
        self._place = (self._table == rank).nonzero()[0].tolist() if rank in self.ranks else None
        self._spans: dict[tuple[int, ...], Group] = {}
        self._across: dict[frozenset[int], Group] = {}

    def along(self, axes: Iterable[int]) -> Group:
        """Returns the ranks that differ from this one only on these axes."""
        axes = tuple(axes)
        if axes not in self._spans:
            ranks = [self._rank]
            if self._place is not None:
                index = tuple(slice(None) if a in axes else i for a, i in enumerate(self._place))
                ranks = self._table[index].flatten().tolist()
            self._spans[axes] = replicas_of(ranks)
        return self._spans[axes]

    def across(self, covered: frozenset[int]) -> Group:
        """Returns the ranks along every axis on which no other rank of `covered` lies."""
        if covered not in self._across:
            axes = range(self._table.ndim)
            self._across[covered] = self.along(
                a for a in axes if len(covered.intersection(self.along([a]).ranks)) <= 1
            )
        return self._across[covered]


class GroupResolver:
    """Combines what one model's wrappers, its device meshes and `group=` say about replicas."""

    def __init__(
        self,
        refs: Sequence[TensorRef],
        world: World,
        group: dist.ProcessGroup | None,
        pipelined: bool,
    ) -> None:
        wrappers = dict.fromkeys(wrapper for ref in refs for wrapper in ref.wrappers)
        self.wrappers = sorted((w for w in wrappers if w.active), key=lambda w: w.precedence)
        self.holders = dict[int, Adapter]()
        """The wrapper that claims a tensor wherever it is registered, by the tensor's id."""
        for wrapper in reversed(self.wrappers):
            with wrapper.reading():
                self.holders.update(dict.fromkeys(wrapper.prepare(), wrapper))
        self._readable = [wrapper for wrapper in self.wrappers if not wrapper.obstacle]
        self.reducers: dict[Adapter, int] = {}
        """The wrappers that average the gradients of replicas, numbered as they come up."""
        self._world, self._group, self._pipelined = world, group, pipelined
        self._outside_claims = {
            trained: [wrapper.claim_outside(trained=trained) for wrapper in self._readable]
            for trained in (False, True)
        }
        self._of_group = functools.cache(replicas_of_group)
        self._meshes: dict[Any, MeshView] = {}
        for ref in refs:
            if (placed := internals.mesh_placement(ref.tensor)) and placed.mesh not in self._meshes:
                self._meshes[placed.mesh] = MeshView(placed.mesh, world.rank)

    def gradient_group(self) -> dist.ProcessGroup | None:
        """Returns the group that reduces gradients, whose count of collectives labels checks."""
        if self.wrappers:
            return next(filter(None, (each.gradient_group() for each in self._readable)), None)
        if self._meshes or self._pipelined or not self._world.initialized:
            return self._group
        return self._group or dist.group.WORLD

    def tensor_parallel_group(self) -> dist.ProcessGroup | None:
        """Returns the group of the only mesh, if it has one axis and there is no wrapper."""
        meshes = [] if self.wrappers else list(self._meshes)
        return meshes[0].get_group() if len(meshes) == 1 == meshes[0].ndim else None

    def resolve(self, ref: TensorRef, *, trained: bool, whole: bool = False) -> Resolution:
        """Returns the tensor's replica groups, or why it is not compared.

        `whole` says that each rank has loaded all of it, unless it has a wrapper or a mesh.
        """
        placed, holder = internals.mesh_placement(ref.tensor), self.holders.get(id(ref.tensor))
        for wrapper in (holder, *ref.wrappers) if holder else ref.wrappers:
            if wrapper.obstacle:
                return _UNREADABLE
            claim = wrapper.claim(ref.tensor, ref.kind, owned=ref.owned is not None)
            if isinstance(claim, Excluded):
                return claim
            if claim and claim.mesh_axis is not None:
                return self._by_context(placed, trained, wrapper, claim.mesh_axis)
            if claim:
                return self._by_claim(placed, wrapper, claim)
        if whole and placed is None:
            replicas = self._of_group(self._group) if self._group else self._everyone
            return _resolution([Replication(replicas, SyncMechanism.UNMANAGED)])
        if len(self._readable) < len(self.wrappers):  # It may be such a wrapper's shard.
            return _UNREADABLE
        return self._by_context(placed, trained)

    def holders_of_shards(self, ref: TensorRef) -> Group | None:
        """Returns the ranks that together hold one copy of the tensor."""
        if placed := internals.mesh_placement(ref.tensor):
            axes = [a for a, each in enumerate(placed.placements) if internals.sharding_of(each)]
            return self._meshes[placed.mesh].along(axes)
        owned = ref.owned is not None
        claim = ref.wrappers[0].claim(ref.tensor, ref.kind, owned=owned) if ref.wrappers else None
        group = claim.shard_group if isinstance(claim, Claim) else None
        return None if group is None else self._of_group(group)

    def _by_claim(self, placed: MeshPlacement | None, wrapper: Adapter, claim: Claim) -> Resolution:
        found = []
        if claim.replica_group:
            replicas = self._of_group(claim.replica_group)
            unmanaged = Replication(replicas, SyncMechanism.UNMANAGED)
            found.append(self._reduced_by(wrapper, replicas) if claim.reduced else unmanaged)
        for each in claim.others:
            replicas = self._of_group(each.group)
            found.append(Replication(replicas, each.sync, each.inferred, alias=each.alias))
        return _resolution(
            [*found, *self._on_mesh(placed), *self._inferred(placed, self._span(claim))]
        )

    def _by_context(
        self,
        placed: MeshPlacement | None,
        trained: bool,
        sharder: Adapter | None = None,
        axis: int = 0,
    ) -> Resolution:
        """Resolves a tensor without a wrapper's group. `sharder` averages it along `axis`."""
        sync = SyncMechanism.UNMANAGED if self.wrappers else SyncMechanism.NOBODY
        claims = self._outside_claims[trained]
        outer = None
        if self._group is not None:
            replicas = self._of_group(self._group)
            own = self._meshes[placed.mesh].ranks if placed else frozenset()
            if len(own.intersection(replicas.ranks)) <= 1:
                outer = Replication(replicas, sync)
        elif placed is None and (claim := next(filter(None, claims), None)):
            outer = Replication(self._span(claim), sync, claim.inferred)
        elif not self._meshes:
            if self._pipelined:
                return Excluded("part of a pipeline stage; pass its replicas as group=")
            outer = Replication(self._everyone, sync)
        found = self._on_mesh(placed)
        if sharder and placed and placed.placements[axis].is_replicate():
            found = [self._reduced_by(sharder, found[0].replicas)]
        if outer:
            return _resolution([*found, outer, *self._inferred(placed, outer.replicas)])
        # A wrapper that claims nothing outside itself works on the mesh, and has left this out.
        left_out = sharder is None and None in claims
        return _resolution([*found, *self._inferred(placed, None, left_out=left_out)])

    @functools.cached_property
    def _everyone(self) -> Group:
        return replicas_of(range(self._world.size))

    def _reduced_by(self, wrapper: Adapter, replicas: Group) -> Replication:
        number = self.reducers.setdefault(wrapper, len(self.reducers))
        return Replication(replicas, SyncMechanism.WRAPPER, reducer=number)

    def _on_mesh(self, placed: MeshPlacement | None) -> list[Replication]:
        """Returns the ranks along a DTensor's `Replicate` axes."""
        if placed is None:
            return []
        axes = [axis for axis, each in enumerate(placed.placements) if each.is_replicate()]
        return [Replication(self._meshes[placed.mesh].along(axes), SyncMechanism.MESH)]

    def _inferred(
        self, placed: MeshPlacement | None, known: Group | None, *, left_out: bool = False
    ) -> list[Replication]:
        """Returns the ranks along the mesh axes that neither `placed` nor `known` covers."""
        if not self._meshes:
            return []
        covered = self._meshes[placed.mesh].ranks if placed else frozenset()
        covered = covered.union(known.ranks) if known else covered
        widest = max((m.across(covered) for m in self._meshes.values()), key=lambda r: len(r.ranks))
        sync = SyncMechanism.UNMANAGED if left_out else SyncMechanism.MESH
        return [Replication(widest, sync, inferred=True)]

    def _span(self, claim: Claim) -> Group:
        groups = filter(None, (claim.shard_group, claim.replica_group))
        return _product(tuple(map(self._of_group, groups)), self._world)


@functools.lru_cache(maxsize=8)
def _product(groups: tuple[Group, ...], world: World) -> Group:
    """Returns the grid of ranks that up to two groups span, assuming that it is regular."""
    if len(groups) < 2:
        return groups[0] if groups else replicas_of([world.rank])
    first, second = groups
    ranks = {a + b - world.rank for a in first.ranks for b in second.ranks}
    regular = len(ranks) == len(first.ranks) * len(second.ranks)
    return replicas_of(ranks) if regular and 0 <= min(ranks) <= max(ranks) < world.size else first


def _resolution(replications: Iterable[Replication]) -> Resolution:
    """Drops repeats, and groups of one rank."""
    real: dict[Group, Replication] = {}
    for each in replications:
        if len(each.replicas.ranks) > 1:
            real.setdefault(each.replicas, each)
    return tuple(real.values()) or NO_REPLICA
