"""Reads a model's tensors for a check, and plans again only when the model has changed."""

import array
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.compat.world import members_of
from ddpwatch.core.context import World
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name
from ddpwatch.fingerprints.spans import TENSORS
from ddpwatch.layout.adapter import Adapter
from ddpwatch.layout.entries import Layout, TensorInfo
from ddpwatch.layout.overrides import LayoutOverrides
from ddpwatch.layout.planner import LayoutPlanner, Plan
from ddpwatch.layout.shard_planner import PlannedUnit
from ddpwatch.layout.tensors import (
    Enclosure,
    TensorEnumerator,
    TensorRef,
    needs_search,
    search_enclosure,
    shape_of,
)
from ddpwatch.layout.ties import declared_ties

Watchable = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class LiveTensors:
    """A layout with the model's present tensors. It must not outlive the call that needs it."""

    layout: Layout
    tensors: list[Tensor]
    """The local data of each entry."""
    parameters: list[Tensor]
    """The optimizer's own objects, by optimizer index."""
    shard_parameters: list[Tensor]
    """The object that an optimizer would hold for each of the layout's shards."""
    lone_shards: list[Tensor]
    """The local data of the shards that have no replica."""
    objects: list[Tensor]
    """The objects that an optimizer would hold, where the plan's `sources` point."""


class _Listing(NamedTuple):
    """The `tensor` and the `data` of each of the model's refs, and a hash of the form of each."""

    objects: list[Tensor]
    data: list[Tensor]
    forms: Sequence[int]
    refs: Sequence[TensorRef]
    """Empty if they did not have to be made."""


class _KnownModel(NamedTuple):
    """What the refs were when the extension last gave this hash."""

    hash: int
    positions: Sequence[int]
    """Where each ref's tensor is in the extension's list."""
    forms: Sequence[int]


class LayoutTracker:
    """Keeps one model's layout up to date."""

    def __init__(self, model: Watchable, world: World, overrides: LayoutOverrides) -> None:
        self.model = model
        self.plan: Plan | None = None
        self._world, self._overrides = world, overrides
        self._enumerator, self._planner = TensorEnumerator(), LayoutPlanner(world, overrides)
        self._enclosure = Enclosure(model) if isinstance(model, nn.Module) else None
        self._signature: list[Any] = []
        self._known: _KnownModel | None = None
        self.late_gatherers: Sequence[Adapter] = ()
        """The wrappers under which a step leaves the weights unequal until the next forward."""

    @property
    def units(self) -> Sequence[PlannedUnit]:
        return self.plan.units if self.plan else ()

    @property
    def engines(self) -> list[Adapter]:
        return [wrapper for wrapper in self._enumerator.adapters.values() if wrapper.is_engine]

    def gather_pending(self) -> bool:
        """Whether the last update may have yet to reach this rank's weights."""
        return any(wrapper.gather_pending() for wrapper in self.late_gatherers)

    def note_update(self, *, ended: bool) -> None:
        """Tells the wrappers that gather late that an optimizer's update begins or has ended."""
        for wrapper in self.late_gatherers:
            wrapper.note_step(ended=ended)

    def finish_gather(self, group: dist.ProcessGroup | None = None) -> None:
        """Completes a pending gather, which is a collective of the group or the world."""
        for wrapper in self.late_gatherers:
            wrapper.finish_gather(members_of(group))

    def find_enclosure(self) -> None:
        if not isinstance(model := self.model, nn.Module) or self._world.size == 1:
            return
        own = [ref for ref in self._refs() if not self._overrides.is_companion(ref.path)]
        if needs_search(model, own):
            self._enclosure = search_enclosure(model)

    def live(self, optimizers: OptimizerView) -> LiveTensors:
        listing, held = self._listing(), optimizers.tensors()
        wrappers = [(a, a.active, a.obstacle) for a in self._enumerator.adapters.values()]
        ids = array.array("Q", map(id, held))
        ids.extend(master.tensor.numel() for master in optimizers.masters.values())
        signature = [listing.forms, ids, wrappers, optimizers.obstacles, self._enclosure]
        if (plan := self.plan) is None or signature != self._signature:
            pipelined = bool(self._enclosure and self._enclosure.pipelined)
            refs = listing.refs or self._refs()
            ties = declared_ties(self.model) if isinstance(self.model, nn.Module) else []
            plan = self.plan = self._planner.plan(refs, optimizers, pipelined, ties)
            self._signature = signature
        data = listing.data + held
        tensors = [data[position] for position in plan.sources]
        if plan.distributed:
            tensors = list(map(internals.local_tensor, tensors))
        objects = listing.objects + held
        shards = zip(plan.layout.shards, plan.shard_sources, strict=True)
        return LiveTensors(
            plan.layout,
            tensors,
            [held[position] for position in plan.parameter_sources],
            [objects[at] for at in plan.shard_sources],
            [internals.local_tensor(data[at]) for s, at in shards if not s.tensor.replications],
            objects,
        )

    def holds_any(self, ids: Container[int]) -> bool:
        """Whether one of these is a tensor of the model that was not left to another monitor."""
        held = (ref for ref in self._refs() if id(ref.tensor) in ids)
        return any(self._overrides.exclusion(bare_name(ref.path)) is None for ref in held)

    def checked(self) -> list[tuple[TensorInfo, int, TensorRef | None]]:
        """Returns the entries and then the lone shards, each with its source and its ref.

        A tensor that only an optimizer holds has no ref.
        """
        if self.plan is None:
            return []
        refs, plan = self._refs(), self.plan
        shards = zip(plan.layout.shards, plan.shard_sources, strict=True)
        lone = ((s.tensor, at) for s, at in shards if not s.tensor.replications)
        pairs = [*zip(plan.layout.entries, plan.sources, strict=True), *lone]
        return [(info, at, refs[at] if at < len(refs) else None) for info, at in pairs]

    def parameters(self) -> list[tuple[TensorInfo, TensorRef]]:
        """Returns the model's parameters that are compared, as replicas or as they are gathered."""
        shards = self.plan.layout.shards if self.plan else ()
        gathered = {id(shard.tensor) for shard in shards if shard.gatherers}
        return [
            (info, ref)
            for info, _, ref in self.checked()
            if ref and info.kind is Kind.PARAMETER and (info.replications or id(info) in gathered)
        ]

    def hookable(self) -> list[Tensor]:
        """Returns the compared parameters that can take a hook: the optimizers', if any."""
        trainable = ((e, ref) for e, ref in self.parameters() if e.trainable and e.nbytes)
        found = [(entry, ref.tensor) for entry, ref in trainable if keeps_hooks(ref)]
        return [p for entry, p in found if entry.optimizer_index is not None] or [
            p for _, p in found
        ]

    def _listing(self) -> _Listing:
        """Most checks find the model unchanged, which the extension tells without making refs."""
        registered = None
        if (around := self._enclosure) and self._enumerator.sees_only_registered():
            with internals.without_overrides():
                modules = [around.root, *self._overrides.companions.values()]
                registered = TENSORS.registered_in(modules)
        if registered and (known := self._known) and known.hash == registered[1]:
            tensors = list(map(registered[0].__getitem__, known.positions))
            return _Listing(tensors, tensors, known.forms, ())
        refs, self._known = self._refs(), None
        forms = array.array(
            "q",
            (
                hash((r.path, id(r.tensor), shape_of(r.data), r.data.dtype, r.tensor.requires_grad))
                for r in refs
            ),
        )
        if registered and self._enumerator.sees_only_registered():
            places = {id(tensor): at for at, tensor in enumerate(registered[0])}
            positions = array.array("q", (places[id(ref.tensor)] for ref in refs))
            self._known = _KnownModel(registered[1], positions, forms)
        return _Listing([r.tensor for r in refs], [r.data for r in refs], forms, refs)

    def _refs(self) -> list[TensorRef]:
        if around := self._enclosure:
            refs = self._enumerator.refs(around.root, around.prefix, self._overrides.companions)
            self.late_gatherers = [a for a in self._enumerator.adapters.values() if a.gathers_late]
            return refs
        assert isinstance(self.model, Mapping)
        return [TensorRef(name, Kind.PARAMETER, t, t) for name, t in self.model.items()]


def keeps_hooks(ref: TensorRef) -> bool:
    """Whether a gradient hook on it is safe.

    Once `Module.to` has swapped a hooked parameter, the user's later hooks on it never run.
    """
    if subclasses.dispatches(ref.tensor):  # fully_shard calls its DTensors' hooks by itself.
        return bool(ref.wrappers) and isinstance(ref.tensor, internals.dtensor_class())
    return not torch.__future__.get_swap_module_params_on_conversion()
