"""The rules that give each tensor its replica sets. docs/layouts.md has them as a table."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.world import World
from ddpwatch.core.ranks import Replicas, replicas_of
from ddpwatch.core.records import Keeper
from ddpwatch.core.report import Kind
from ddpwatch.layout.entries import Link
from ddpwatch.layout.meshes import Grid
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.tensors import Found, Scope

Links = tuple[Link, ...] | str
"""A tensor's links, or the reason why it has none."""

ONE_OWNER = "sharded, or on one rank only"
REBROADCAST = "re-broadcast by DDP"


class Linker:
    """Knows the wrappers and meshes of one model at one moment."""

    def __init__(
        self,
        found: Sequence[Found],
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
        self._grids: dict[Any, Grid] = {}
        for _, _, tensor, *_ in found:
            if (placed := internals.spread_of(tensor)) and placed.mesh not in self._grids:
                self._grids[placed.mesh] = Grid(placed.mesh, world.rank)
        for ddp in self.ddps:
            if ddp not in known:
                parameters = internals.ddp_parameters(ddp)
                known[ddp] = None if parameters is None else set(map(id, parameters))

    @property
    def wrapped(self) -> bool:
        return bool(self.ddps or self._fsdp1 is not None or self._fsdp2)

    def clock_group(self) -> dist.ProcessGroup | None:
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

    def links(self, found: Found, trained: bool) -> Links:
        _, kind, tensor, _, module, scope = found
        if module is None and scope.fsdp1 is not None:
            _, replicated = internals.fsdp1_groups(scope.fsdp1)
            links = [Link(self._of_group(replicated), Keeper.FSDP)] if replicated else []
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
        keeper = Keeper.UNMANAGED if reducer is None else Keeper.DDP
        link = Link(self._of_group(ddp.process_group), keeper)
        return _real([link, *self._declared_by_mesh(tensor), *self._implied(tensor, link.replicas)])

    def _without_ddp(self, tensor: Tensor, sharded: bool, trained: bool) -> Links:
        placed = internals.spread_of(tensor)
        links = self._declared_by_mesh(tensor, sharded)
        keeper = Keeper.UNMANAGED if self.wrapped else Keeper.NOBODY
        outer = None
        if self._group is not None:
            outer = Link(self._of_group(self._group), keeper)
            own = self._grids[placed.mesh].ranks if placed else frozenset()
            if len(own.intersection(outer.replicas.ranks)) > 1:
                outer = None
        elif self.ddps and placed is None:
            # Beside a DDP, what this optimizer does not train may be anyone's private tensor.
            outer = Link(self._of_group(self.ddps[0].process_group), keeper, not trained)
        elif self._fsdp1 is not None and placed is None:
            outer = Link(self._ranks_of_fsdp1(self._fsdp1), keeper, inferred=True)
        elif not self._grids:
            if self._pipelined:
                return "part of a pipeline stage; pass its replicas as group="
            outer = Link(self._everyone, keeper)
        implied = self._implied(tensor, outer.replicas if outer else None, sharded)
        return _real([*links, *([outer] if outer else []), *implied])

    @functools.cached_property
    def _everyone(self) -> Replicas:
        return replicas_of(range(self._world.size))

    def _declared_by_mesh(self, tensor: Tensor, sharded: bool = False) -> list[Link]:
        if (placed := internals.spread_of(tensor)) is None:
            return []
        axes = [
            axis for axis, placement in enumerate(placed.placements) if placement.is_replicate()
        ]
        keeper = Keeper.FSDP if sharded and 0 in axes else Keeper.MESH
        return [Link(self._grids[placed.mesh].along(axes), keeper)]

    def _implied(
        self, tensor: Tensor, linked: Replicas | None, sharded: bool = False
    ) -> list[Link]:
        """The model's other ranks, along the axes about which nothing else has a say."""
        if not self._grids:
            return []
        placed = internals.spread_of(tensor)
        covered = self._grids[placed.mesh].ranks if placed else frozenset()
        covered = covered.union(linked.ranks) if linked else covered
        widest = max((g.across(covered) for g in self._grids.values()), key=lambda r: len(r.ranks))
        left_out = self._fsdp2 and not sharded and linked is None
        return [Link(widest, Keeper.UNMANAGED if left_out else Keeper.MESH, inferred=True)]

    def _ranks_of_fsdp1(self, fsdp: Any) -> Replicas:
        return _product(
            tuple(self._of_group(g) for g in internals.fsdp1_groups(fsdp) if g), self._world
        )


@functools.lru_cache(maxsize=8)
def _product(sets: tuple[Replicas, ...], world: World) -> Replicas:
    """The grid that one or two sets span, on the assumption that it is regular."""
    if len(sets) == 1:
        return sets[0]
    ranks = {a + b - world.rank for a in sets[0].ranks for b in sets[1].ranks}
    regular = len(ranks) == len(sets[0].ranks) * len(sets[1].ranks)
    return replicas_of(ranks) if regular and 0 <= min(ranks) <= max(ranks) < world.size else sets[0]


def _real(links: Iterable[Link]) -> Links:
    real: dict[Replicas, Link] = {}
    for link in links:
        if len(link.replicas.ranks) > 1:
            real.setdefault(link.replicas, link)
    return tuple(real.values()) or ONE_OWNER
