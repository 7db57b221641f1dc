"""The rules that give each tensor its replica groups. docs/layouts.md has them as a table."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.world import World
from ddpwatch.core.ranks import ReplicaGroup, replicas_of
from ddpwatch.core.records import SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.layout.entries import Replication
from ddpwatch.layout.meshes import MeshView
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.tensors import Scope, TensorRef

Replications = tuple[Replication, ...] | str
"""A tensor's links, or the reason why it has none."""

ONE_OWNER = "sharded, or on one rank only"
REBROADCAST = "re-broadcast by DDP"


class GroupResolver:
    """Knows the wrappers and meshes of one model at one moment."""

    def __init__(
        self,
        found: Sequence[TensorRef],
        world: World,
        group: dist.ProcessGroup | None,
        pipelined: bool,
        known: dict[Any, set[int] | None],
    ) -> None:
        """`known` holds, by DDP, the ids of the parameters that it averages; None if unknown."""
        scopes = list({id(scope): scope for *_, scope in found}.values())
        self.ddps = list(dict.fromkeys(s.ddp for s in scopes if s.ddp is not None))
        self._fsdp1 = next((s.fsdp1 for s in scopes if s.fsdp1 is not None), None)
        self._fsdp2 = [s.fsdp2 for s in scopes if s.fsdp2 is not None]
        self._world, self._group, self._pipelined, self._known = world, group, pipelined, known
        self._of_group = functools.cache(replicas_of_group)
        self._ignored = functools.cache(internals.ddp_ignored)
        self._grids: dict[Any, MeshView] = {}
        for _, _, tensor, *_ in found:
            if (placed := internals.mesh_placement(tensor)) and placed.mesh not in self._grids:
                self._grids[placed.mesh] = MeshView(placed.mesh, world.rank)
        for ddp in self.ddps:
            if ddp not in known:
                parameters = internals.ddp_parameters(ddp)
                known[ddp] = None if parameters is None else set(map(id, parameters))

    @property
    def wrapped(self) -> bool:
        return bool(self.ddps or self._fsdp1 is not None or self._fsdp2)

    def gradient_group(self) -> dist.ProcessGroup | None:
        """The group that reduces gradients, whose count of collectives lines the ranks up."""
        group: dist.ProcessGroup | None
        if self.ddps:
            group = self.ddps[0].process_group
        elif self._fsdp1 is not None:
            sharded, replicated = internals.fsdp1_groups(self._fsdp1)
            group = replicated or sharded
        elif self._fsdp2:
            group = next(filter(None, map(internals.fsdp2_group, self._fsdp2)), None)
        elif self._grids or self._pipelined or not self._world.initialized:
            group = self._group
        else:
            group = self._group or dist.group.WORLD
        return group

    def reducer(self, tensor: Tensor, scope: Scope) -> int | None:
        """The position in `ddps` of the one that averages this parameter's gradient."""
        for position, ddp in enumerate(self.ddps):
            known = self._known[ddp]
            if ddp is scope.ddp if known is None else id(tensor) in known:
                return position
        return None

    def links(self, found: TensorRef, trained: bool) -> Replications:
        _, kind, tensor, _, module, scope = found
        if module is None and scope.fsdp1 is not None:
            _, replicated = internals.fsdp1_groups(scope.fsdp1)
            links = (
                [Replication(self._of_group(replicated), SyncMechanism.FSDP)] if replicated else []
            )
            return _real([*links, *self._implied(tensor, self._ranks_of_fsdp1(scope.fsdp1))])
        if scope.unbuilt:
            return "replicate() has not run yet"
        reducer = self.reducer(tensor, scope)
        ddp = scope.ddp if reducer is None else self.ddps[reducer]
        sharded = scope.fsdp2 is not None and isinstance(tensor, internals.dtensor_class())
        if sharded or ddp is None:
            return self._without_ddp(tensor, sharded, trained)
        if id(tensor) in self._ignored(ddp):
            return "ignored by DDP"
        if kind is Kind.BUFFER and internals.rebroadcasts_buffers(ddp):
            return REBROADCAST
        sync = SyncMechanism.UNMANAGED if reducer is None else SyncMechanism.DDP
        link = Replication(self._of_group(ddp.process_group), sync)
        return _real([link, *self._declared_by_mesh(tensor), *self._implied(tensor, link.replicas)])

    def _without_ddp(self, tensor: Tensor, sharded: bool, trained: bool) -> Replications:
        placed = internals.mesh_placement(tensor)
        links = self._declared_by_mesh(tensor, sharded)
        sync = SyncMechanism.UNMANAGED if self.wrapped else SyncMechanism.NOBODY
        outer = None
        if self._group is not None:
            outer = Replication(self._of_group(self._group), sync)
            own = self._grids[placed.mesh].ranks if placed else frozenset()
            if len(own.intersection(outer.replicas.ranks)) > 1:
                outer = None
        elif self.ddps and placed is None:
            # Beside a DDP, what this optimizer does not train may be anyone's private tensor.
            outer = Replication(self._of_group(self.ddps[0].process_group), sync, not trained)
        elif self._fsdp1 is not None and placed is None:
            outer = Replication(self._ranks_of_fsdp1(self._fsdp1), sync, inferred=True)
        elif not self._grids:
            if self._pipelined:
                return "part of a pipeline stage; pass its replicas as group="
            outer = Replication(self._everyone, sync)
        implied = self._implied(tensor, outer.replicas if outer else None, sharded)
        return _real([*links, *([outer] if outer else []), *implied])

    @functools.cached_property
    def _everyone(self) -> ReplicaGroup:
        return replicas_of(range(self._world.size))

    def _declared_by_mesh(self, tensor: Tensor, sharded: bool = False) -> list[Replication]:
        if (placed := internals.mesh_placement(tensor)) is None:
            return []
        axes = [
            axis for axis, placement in enumerate(placed.placements) if placement.is_replicate()
        ]
        sync = SyncMechanism.FSDP if sharded and 0 in axes else SyncMechanism.MESH
        return [Replication(self._grids[placed.mesh].along(axes), sync)]

    def _implied(
        self, tensor: Tensor, linked: ReplicaGroup | None, sharded: bool = False
    ) -> list[Replication]:
        """The model's other ranks, along the axes about which nothing else has a say."""
        if not self._grids:
            return []
        placed = internals.mesh_placement(tensor)
        covered = self._grids[placed.mesh].ranks if placed else frozenset()
        covered = covered.union(linked.ranks) if linked else covered
        widest = max((g.across(covered) for g in self._grids.values()), key=lambda r: len(r.ranks))
        left_out = self._fsdp2 and not sharded and linked is None
        return [
            Replication(
                widest, SyncMechanism.UNMANAGED if left_out else SyncMechanism.MESH, inferred=True
            )
        ]

    def _ranks_of_fsdp1(self, fsdp: Any) -> ReplicaGroup:
        return _product(
            tuple(self._of_group(g) for g in internals.fsdp1_groups(fsdp) if g), self._world
        )


@functools.lru_cache(maxsize=8)
def _product(replica_groups: tuple[ReplicaGroup, ...], world: World) -> ReplicaGroup:
    """The grid that one or two sets span, on the assumption that it is regular."""
    if len(replica_groups) == 1:
        return replica_groups[0]
    ranks = {a + b - world.rank for a in replica_groups[0].ranks for b in replica_groups[1].ranks}
    regular = len(ranks) == len(replica_groups[0].ranks) * len(replica_groups[1].ranks)
    return (
        replicas_of(ranks)
        if regular and 0 <= min(ranks) <= max(ranks) < world.size
        else replica_groups[0]
    )


def _real(links: Iterable[Replication]) -> Replications:
    real: dict[ReplicaGroup, Replication] = {}
    for link in links:
        if len(link.replicas.ranks) > 1:
            real.setdefault(link.replicas, link)
    return tuple(real.values()) or ONE_OWNER
