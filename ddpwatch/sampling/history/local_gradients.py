"""Samples three of this rank's own gradients, before they are averaged with those of other ranks.

A NaN from anywhere in a pass reaches the first layer's. The last layers' are made before any
non-deterministic backward kernel has run, so they are equal on ranks that read the same batch.
So are those of a head on all-gathered features. But there, the first layer's are not even close,
so its norms must agree too. They need do so only within 1%, since a GPU may not repeat their bits.
"""

import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch._native import StepRecorder
from ddpwatch.compat import internals
from ddpwatch.core import step_history as row
from ddpwatch.core.ranks import Group
from ddpwatch.fingerprints import Pending
from ddpwatch.fingerprints.samples import Request, RowMemory
from ddpwatch.layout.adapter import OwnGradient, Unit
from ddpwatch.layout.entries import TensorInfo
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.shard_planner import PlannedUnit
from ddpwatch.layout.tensors import TensorRef
from ddpwatch.layout.tracker import keeps_hooks
from ddpwatch.sampling.backward import GradientHooks
from ddpwatch.sampling.history.plan import Parameters, is_embedding

_RUNS = 32
_gradient_of = operator.attrgetter("grad")


@dataclass(frozen=True, eq=False)
class GradientSource:
    """A parameter whose local gradient can be seen."""

    parameter: Tensor
    ranks: int
    """The key of the group whose ranks should each have read another batch."""
    group: Callable[[], dist.ProcessGroup | None] | None = None
    """Under DDP, the process group on which the reducer's collectives are counted."""
    unit: Unit | None = None
    place: int = 0
    own: OwnGradient | None = None

    @property
    def accumulates(self) -> bool:
        """Whether what is read holds the step's earlier passes too."""
        return not (self.unit or self.own)

    def device(self) -> torch.device:
        return (self.unit or self.own or self.parameter).device


def gradient_sources(parameters: Parameters, units: Sequence[PlannedUnit]) -> list[GradientSource]:
    """Returns the first and the last weight matrix, and the parameter before the last.

    A bias's gradient may not depend on the batch. Nor may the last matrix's, if only a regulariser
    reaches it or it is applied to gathered features.
    """
    sharded = {
        id(shard.tensor): (planned, place)
        for planned in units
        for place, shard in planned.shards.items()
        if planned.unit.reduces
    }
    replicas = functools.cache(replicas_of_group)
    found = [
        (ref, source)
        for info, ref in parameters
        if info.trainable and (source := _source(info, ref, sharded.get(id(info)), replicas))
    ]
    dense = [each for each in found if not is_embedding(each[0])] or found
    matrices = [at for at, (ref, _) in enumerate(dense) if len(ref.whole_shape()) > 1]
    first, last = (matrices[0], matrices[-1]) if matrices else (0, len(dense) - 1)
    return [dense[at][1] for at in (first, last, max(last - 1, 0)) if dense]


def _source(
    info: TensorInfo,
    ref: TensorRef,
    in_unit: tuple[PlannedUnit, int] | None,
    replicas: Callable[[dist.ProcessGroup], Group],
) -> GradientSource | None:
    if in_unit:
        planned, place = in_unit
        return GradientSource(ref.tensor, planned.group.key, unit=planned.unit, place=place)
    if not (ref.wrappers and ref.tensor.is_leaf and keeps_hooks(ref)):
        return None
    wrapper = ref.wrappers[0]
    if info.replications and (group := wrapper.averages_after_hooks()) is not None:
        counted = None if internals.sequence_number(group) is None else internals.weak_group(group)
        return GradientSource(ref.tensor, replicas(group).key, counted)
    if (own := wrapper.own_gradient(ref.tensor, ref.owned)) and own.leaf.requires_grad:
        return GradientSource(ref.tensor, replicas(own.group).key, own=own)
    return None


class _Callbacks(NamedTuple):
    """What the recorder calls during a backward pass."""

    measure: Callable[[Tensor], None]
    on_fault: Callable[[Exception], None]
    is_capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing
    after_backward: Callable[[Callable[[], None]], None] = internals.after_backward


def make_recorder(
    memory: RowMemory, first_layers: deque[Pending], on_fault: Callable[[Exception], None]
) -> StepRecorder:
    """The model's hooks hold it, so `on_fault` must keep no monitor alive.

    `first_layers` gets the first layer's gradient, of the first pass of each step before a check.
    """

    def measure(gradient: Tensor) -> None:
        if (memory.gpu or gradient.is_cpu) and not fingerprints.capturing():
            with internals.unobserved():
                first_layers.append(fingerprints.start([internals.local_tensor(gradient)]))

    first = [memory.reader([Request(column, _RUNS)]) for column in row.FIRST_LAYER]
    last = [memory.reader([Request(column, _RUNS)]) for column in row.LAST_LAYERS]
    callbacks = _Callbacks(torch.compiler.disable(measure), torch.compiler.disable(on_fault))
    return StepRecorder(row, memory, callbacks, first, last)


class HookTargets(NamedTuple):
    """Each list holds the recorder that the hooks write to, or nothing. No hook has to change."""

    first_layer: list[StepRecorder]
    last_layers: list[StepRecorder]
    """These are read only just before a check."""


def follow_sources(
    hooks: GradientHooks, sources: Sequence[GradientSource], targets: HookTargets
) -> None:
    if hooks.renew([(id(each.parameter), id(each.group and each.group())) for each in sources]):
        for number, source in enumerate(sources):
            _install(hooks, source, number, targets.last_layers if number else targets.first_layer)


def _install(
    hooks: GradientHooks, source: GradientSource, number: int, target: list[StepRecorder]
) -> None:
    """Autograd's thread runs the hook, perhaps while the compiler looks for frames to compile."""
    unit, place, group = source.unit, source.place, source.group
    is_compiling = torch.compiler.is_dynamo_compiling

    def on_parameter(parameter: Tensor) -> None:
        if not is_compiling() and target:  # Compiled autograd then finds nothing to guard on.
            target[0].on_gradient(_gradient_of, parameter, number, group)

    def on_unit() -> None:
        if not is_compiling() and target and unit:
            target[0].on_gradient(unit.local_gradient, place, number, None)

    def on_gradient(gradient: Tensor) -> None:
        if not is_compiling() and target:
            target[0].on_gradient(find, gradient, number, None)

    for hook in (on_parameter, on_unit, on_gradient):
        internals.never_compile(hook)
    if unit and unit.reduces:
        internals.never_compile(unit.local_gradient)
        hooks.hook_method(unit.owner, unit.reduces, on_unit)
    elif source.own:
        internals.never_compile(find := source.own.find)
        hooks.hook_gradient(source.own.leaf, on_gradient)
    else:
        hooks.hook_parameter(source.parameter, on_parameter)
