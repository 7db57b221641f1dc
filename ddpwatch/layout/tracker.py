"""Reads a model's tensors for a check, and plans again only when the model has changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.world import World
from ddpwatch.core.report import Kind
from ddpwatch.layout.enclosure import Enclosure, enclosure
from ddpwatch.layout.entries import Layout
from ddpwatch.layout.planner import LayoutOverrides, LayoutPlanner, Plan, shape_of
from ddpwatch.layout.tensors import Scope, TensorRef, walk

Watchable = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class LiveTensors:
    """Holds the model's tensors, so it must not outlive the call that needs them."""

    layout: Layout
    tensors: list[Tensor]
    """One for each entry: the local data."""
    parameters: list[Tensor]
    """One for each slot: the optimizer's own object."""


class LayoutTracker:
    def __init__(self, model: Watchable, world: World, overrides: LayoutOverrides) -> None:
        self.model = model
        self._world = world
        self._planner = LayoutPlanner(world, overrides)
        self._enclosure = Enclosure()
        self._signature: list[Any] = []
        self._plan: Plan | None = None

    @property
    def ddps(self) -> Sequence[Any]:
        return self._plan.ddps if self._plan else ()

    @property
    def gradient_group(self) -> dist.ProcessGroup | None:
        return self._plan.gradient_group() if self._plan else None

    def find_enclosure(self) -> None:
        """Searches for a wrapper or pipeline stage that holds the model, unless it has its own."""
        model = self.model
        if not isinstance(model, nn.Module) or self._world.size == 1:
            return
        if not any(s.ddp is not None or s.fsdp1 is not None for *_, s in self._walk()):
            self._enclosure = enclosure(model)

    def live(self, groups: Sequence[Mapping[str, Any]] | None = None) -> LiveTensors:
        """`groups` are the optimizer's parameter groups."""
        found = self._walk()
        held: list[Tensor] = [parameter for group in groups or () for parameter in group["params"]]
        signature: list[Any] = [
            (path, id(t), shape_of(data), data.dtype, t.requires_grad, scope.ddp)
            for path, _, t, data, _, scope in found
        ]
        signature.append((list(map(id, held)), self._enclosure))
        plan = self._plan
        if plan is None or signature != self._signature:
            plan = self._plan = self._planner.plan(found, groups, self._enclosure.pipelined)
            self._signature = signature
        data = [item[3] for item in found] + held
        tensors = [data[position] for position in plan.sources]
        if plan.distributed:
            tensors = list(map(internals.local_tensor, tensors))
        return LiveTensors(plan.layout, tensors, [held[position] for position in plan.slots])

    def _walk(self) -> list[TensorRef]:
        if isinstance(self.model, nn.Module):
            return walk(self.model, self._enclosure.wrapper, self._enclosure.prefix)
        scope = Scope()
        return [(name, Kind.PARAMETER, t, t, None, scope) for name, t in self.model.items()]
