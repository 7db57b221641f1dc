"""Samples three of this rank's own gradients, before they are averaged with those of other ranks.

A NaN from anywhere in a pass reaches the first layer's. The last layers' are made before any
non-deterministic backward kernel has run, so they are equal on ranks that read the same batch.
So are those of a head on all-gathered features. But there, the first layer's are not even close,
so its norms must agree too. They need do so only within 1%, since a GPU may not repeat their bits.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core import step_history as row
from ddpwatch.core.records import BATCH_STEPS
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
_LAST_PASS = len(row.FIRST_LAYER) - 1
_is_capturing = torch.cuda.is_current_stream_capturing


@dataclass(frozen=True, eq=False)
class GradientSource:
    """A parameter whose local gradient can be seen."""

    parameter: Tensor
    ranks: int
    """The key of the group whose ranks should each have read another batch."""
    group: Callable[[], dist.ProcessGroup | None] = lambda: None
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
            counted = None if internals.sequence_number(group) is None else group
            sources.append(GradientSource(ref.tensor, key, internals.weak_group(counted)))
    return sources


def _hooked_group(ref: TensorRef) -> dist.ProcessGroup | None:
    if not (ref.wrappers and ref.tensor.is_leaf and keeps_hooks(ref)):
        return None
    return ref.wrappers[0].averages_after_hooks()


class BackwardPasses:
    """What the hooks write to. The model holds them, so this must keep no monitor alive.

    Autograd's thread calls it, while the training thread waits in `backward`. A compiled training
    step makes that call while the compiler looks for frames, so these methods call no other
    that it could compile.
    """

    def __init__(self, memory: RowMemory, on_fault: Callable[[Exception], None]) -> None:
        self.memory, self.on_fault = memory, on_fault
        self._first = [memory.reader([Request(column, _RUNS)]) for column in row.FIRST_LAYER]
        self._last = [memory.reader([Request(column, _RUNS)]) for column in row.LAST_LAYERS]
        self.step = self.start = self.done = 0
        """The step, where its row begins, and its passes so far. The probe sets them."""
        self.reads_last_layers = False
        self.first_layers: deque[Pending] = deque(maxlen=BATCH_STEPS)
        """The first layer's gradient, in the first pass of each step just before a check."""
        self._measure = torch.compiler.disable(functools.partial(_measure, self.first_layers))
        self._last_read = [0] * 3
        """By source, the step in which it was last read."""
        self._counter: Callable[[], int] | None = None
        self._count = 0
        """What that counter of collectives gave as this pass reached the first layer."""

    def on_gradient(self, gradient: Tensor | None, number: int, group: object) -> None:
        try:
            if gradient is None or (self.memory.gpu and _is_capturing()):
                return
            if number:
                at = 2 * (number - 1) + (self._last_read[number] == self.step)
                self._last_read[number] = self.step
                return self._last[at].read([gradient], self.start)
            self._first[min(self.done, _LAST_PASS)].read([gradient], self.start)
            if self.reads_last_layers and not self.done and (self.memory.gpu or gradient.is_cpu):
                self._measure(gradient)
            self.done += 1
            # DDP's own record of a reduction takes time in proportion to the number of tensors.
            if group is not None:
                self._counter = counter = getattr(group, internals.SEQUENCE_NUMBER)
                self._count = counter()
                internals.after_backward(self.after_pass)
        except Exception as error:
            self.on_fault(error)

    def after_pass(self) -> None:
        counter, self._counter = self._counter, None  # It holds the process group.
        try:
            if counter:
                self.memory.words[self.start + row.IN_BACKWARD] = 1 + counter() - self._count
        except Exception as error:
            self.on_fault(error)


def _measure(into: deque[Pending], gradient: Tensor) -> None:
    with internals.unobserved():
        into.append(fingerprints.start([internals.local_tensor(gradient)]))


def follow_sources(
    hooks: GradientHooks, sources: Sequence[GradientSource], target: list[BackwardPasses]
) -> None:
    """Hooks these sources. The hooks write to whatever `target` holds when they run."""
    if hooks.renew([(id(each.parameter), id(each.group())) for each in sources]):
        for number, source in enumerate(sources):
            _install(hooks, source, number, target)


def _install(
    hooks: GradientHooks, source: GradientSource, number: int, target: list[BackwardPasses]
) -> None:
    unit, place, group = source.unit, source.place, source.group
    is_compiling = torch.compiler.is_dynamo_compiling

    def on_parameter(parameter: Tensor) -> None:
        if not is_compiling():  # Compiled autograd then finds nothing to guard on.
            for passes in target:
                if passes.reads_last_layers or not number:
                    passes.on_gradient(parameter.grad, number, group())

    def on_unit() -> None:
        if is_compiling() or unit is None:
            return
        for passes in target:
            try:
                if passes.reads_last_layers or not number:
                    passes.on_gradient(unit.local_gradient(place), number, None)
            except Exception as error:
                passes.on_fault(error)

    for function in (on_parameter, on_unit, BackwardPasses.on_gradient, BackwardPasses.after_pass):
        internals.never_compile(function)
    if unit and unit.reduces:
        internals.never_compile(unit.local_gradient)
        hooks.hook_method(unit.owner, unit.reduces, on_unit)
    else:
        hooks.hook_parameter(source.parameter, on_parameter)
