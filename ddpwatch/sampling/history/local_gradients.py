"""Samples three of this rank's own gradients, before they are averaged with those of other ranks.

A NaN from anywhere in a pass reaches the first layer's. The last layers' are made before any
non-deterministic backward kernel has run, so they are equal on ranks that read the same batch.
So are those of a head on all-gathered features. But there, the first layer's are not even close,
so its norms must agree too. They need do so only within 1%, since a GPU may not repeat their bits.
"""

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
from ddpwatch.fingerprints import Pending
from ddpwatch.fingerprints.samples import Request, RowMemory
from ddpwatch.layout.adapter import Unit
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.shard_planner import PlannedUnit
from ddpwatch.layout.tensors import TensorRef, shape_of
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

    def device(self) -> torch.device:
        return self.unit.device if self.unit else self.parameter.device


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
    found = [
        (info, ref)
        for info, ref in parameters
        if info.trainable
        if id(info) in sharded or (info.replications and _hooked_group(ref) is not None)
    ]
    dense = [each for each in found if not is_embedding(each[1])] or found
    matrices = [at for at, (_, ref) in enumerate(dense) if len(shape_of(ref.tensor)) > 1]
    first, last = (matrices[0], matrices[-1]) if matrices else (0, len(dense) - 1)
    sources = []
    for info, ref in (dense[at] for at in (first, last, max(last - 1, 0)) if dense):
        if id(info) in sharded:
            planned, place = sharded[id(info)]
            sources.append(
                GradientSource(ref.tensor, planned.group.key, unit=planned.unit, place=place)
            )
        elif (group := _hooked_group(ref)) is not None:
            key = replicas_of_group(group).key
            counted = (
                None if internals.sequence_number(group) is None else internals.weak_group(group)
            )
            sources.append(GradientSource(ref.tensor, key, counted))
    return sources


def _hooked_group(ref: TensorRef) -> dist.ProcessGroup | None:
    if not (ref.wrappers and ref.tensor.is_leaf and keeps_hooks(ref)):
        return None
    return ref.wrappers[0].averages_after_hooks()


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

    internals.never_compile(on_parameter)
    internals.never_compile(on_unit)
    if unit and unit.reduces:
        internals.never_compile(unit.local_gradient)
        hooks.hook_method(unit.owner, unit.reduces, on_unit)
    else:
        hooks.hook_parameter(source.parameter, on_parameter)
