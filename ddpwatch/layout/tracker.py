"""Reads a model's tensors for a check, and plans again only when the model has changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.core.report import Kind
from ddpwatch.layout import enclosure
from ddpwatch.layout.entries import Layout
from ddpwatch.layout.overrides import LayoutOverrides
from ddpwatch.layout.planner import LayoutPlanner, Plan
from ddpwatch.layout.tensors import TensorEnumerator, TensorRef, shape_of

Watchable = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class LiveTensors:
    """A layout with the model's present tensors. It must not outlive the call that needs it."""

    layout: Layout
    tensors: list[Tensor]
    """One for each entry: the local data."""
    parameters: list[Tensor]
    """One for each slot: the optimizer's own object."""


class LayoutTracker:
    """Keeps one model's layout up to date."""

    def __init__(self, model: Watchable, world: World, overrides: LayoutOverrides) -> None:
        self.model = model
        self.plan: Plan | None = None
        self._world = world
        self._enumerator, self._planner = TensorEnumerator(), LayoutPlanner(world, overrides)
        self._enclosure = enclosure.Enclosure(model) if isinstance(model, nn.Module) else None
        self._signature: list[Any] = []

    def find_enclosure(self) -> None:
        if not isinstance(model := self.model, nn.Module) or self._world.size == 1:
            return
        if enclosure.needs_search(model, self._refs()):
            self._enclosure = enclosure.search(model)

    def live(self, param_groups: Sequence[Mapping[str, Any]] | None = None) -> LiveTensors:
        """`param_groups` are the optimizer's parameter groups."""
        refs = self._refs()
        held: list[Tensor] = [
            parameter for group in param_groups or () for parameter in group["params"]
        ]
        signature: list[Any] = [
            (r.path, id(r.tensor), shape_of(r.data), r.data.dtype, r.tensor.requires_grad)
            for r in refs
        ]
        wrappers = [(adapter, adapter.active) for adapter in self._enumerator.adapters.values()]
        signature.append((list(map(id, held)), wrappers, self._enclosure))
        if (plan := self.plan) is None or signature != self._signature:
            pipelined = bool(self._enclosure and self._enclosure.pipelined)
            plan = self.plan = self._planner.plan(refs, param_groups, pipelined)
            self._signature = signature
        data = [ref.data for ref in refs] + held
        tensors = [data[position] for position in plan.sources]
        if plan.distributed:
            tensors = list(map(internals.local_tensor, tensors))
        return LiveTensors(plan.layout, tensors, [held[position] for position in plan.slots])

    def _refs(self) -> list[TensorRef]:
        if around := self._enclosure:
            return self._enumerator.refs(around.root, around.prefix)
        assert isinstance(self.model, Mapping)
        return [TensorRef(name, Kind.PARAMETER, t, t) for name, t in self.model.items()]
