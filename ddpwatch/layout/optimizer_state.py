"""This rank's optimizer state, as pieces of tensors that are named after their parameters."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import SGD

from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import (
    OptimizerView,
    inner_optimizers,
    parameters_of,
    state_leaves,
    unwrapped,
)
from ddpwatch.compat.stacks import UNEXPECTED, Master, UnknownStackError, adapter_of
from ddpwatch.core.hyperparameters import changes_update
from ddpwatch.core.report import Kind
from ddpwatch.core.text import MASTER_ENTRY, state_name
from ddpwatch.layout.model_tensors import ModelTensor, shard_of
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.layout.tensors import TensorRef, memory_of

_OUTSIDE = UnknownShardError(
    "its parameter is not in the model; pass a dict that names both, as in "
    '{"model": model, "loss": loss}'
)
_SWAPPED_OUT = UnknownShardError(
    "it is not in memory, as when DeepSpeed has swapped it to NVMe; leave out the optimizer"
)


@dataclass(frozen=True)
class WithState:
    """A rank's weights and the state of its optimizers."""

    tensors: list[ModelTensor]
    positions: list[list[str | None]]
    """The parameter that each number in a state dict stands for, for each optimizer."""
    stateful: list[set[str]]
    """The names of the parameters of each optimizer that keeps state."""


class _Segment(NamedTuple):
    """The elements of one weight within a tensor that an optimizer updates."""

    weight: ModelTensor
    start: int | None
    """Where it starts in the flat tensor. None if that has the shape of the weight's data."""
    first: int
    """Where it starts in the weight's data."""
    numel: int


def require_optimizers(optimizers: Any) -> list[Any]:
    """Unwraps None, one optimizer or several into a list. Raises TypeError for anything else."""
    several = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    given = [unwrapped(each) for each in several if each is not None]
    for each in given:
        if not adapter_of(each) and not _torch_optimizers(each):
            kind = type(each).__name__
            raise TypeError(f"ddpwatch: optimizer must be an optimizer or a list, not {kind}")
    return given


def with_state(weights: Sequence[ModelTensor], optimizers: object) -> WithState:
    if not (given := require_optimizers(optimizers)):
        return WithState(list(weights), [], [])
    reader = _StateReader(weights)
    positions = list(map(reader.add, given))
    marked = [
        replace(w, trained=True, hyperparameters=reader.trained[w]) if w in reader.trained else w
        for w in weights
    ]
    return WithState(marked + reader.state, positions, reader.stateful)


def master_pairs(
    weights: Sequence[ModelTensor], optimizers: Iterable[Any]
) -> Iterator[tuple[ModelTensor, Tensor, Tensor]]:
    """Yields each weight, this rank's master elements for it, and the elements that they replace.

    It passes over master weights that are not in memory, or that ddpwatch cannot read.
    """
    reader = _StateReader(weights)
    for optimizer in filter(adapter_of, optimizers):
        with contextlib.suppress(*UNEXPECTED):
            for master in _contents(optimizer)[1].values():
                if not master.tensor.untyped_storage().nbytes():
                    continue
                flat = master.tensor.detach().reshape(-1)
                for weight, start, first, numel in reader.of_master(master):
                    if numel and len(part := flat[start:][:numel]) == numel:
                        yield weight, part, weight.data.detach().reshape(-1)[first:][:numel]


class _StateReader:
    """Finds the weights behind each tensor that an optimizer updates."""

    def __init__(self, weights: Sequence[ModelTensor]) -> None:
        self.state: list[ModelTensor] = []
        self.trained: dict[ModelTensor, Mapping[str, float]] = {}
        """The hyperparameters of each weight that an optimizer updates."""
        self.stateful: list[set[str]] = []
        self._weights: dict[Hashable, list[ModelTensor]] = defaultdict(list)
        for weight in weights:
            for key in {*map(id, weight.held_as), memory_of(weight.data)}:
                self._weights[key].append(weight)

    def add(self, optimizer: Any) -> list[str | None]:
        """Reads an optimizer's state, and returns its list for `WithState.positions`."""
        inner, masters = _contents(optimizer)
        states = {id(p): state for each in inner for p, state in each.state.items()}
        held = {id(p): p for each in inner for p in parameters_of(each)}
        held |= {key: master.tensor for key, master in masters.items()}
        names: dict[int, str] = {}
        hyperparameters, owners = _hyperparameters(optimizer), set[str]()
        for position, (key, tensor) in enumerate(held.items()):
            state, master = _state_tensors(states.get(key)), masters.get(key)
            segments = list(self.of_master(master) if master else self._of_parameter(tensor))
            if master and tensor.dtype != master.parameters[0].dtype:
                state[MASTER_ENTRY] = tensor
            if not segments and internals.local_tensor(tensor).numel():
                self.state += (
                    ModelTensor((state_name(str(position), s),), Kind.OPTIMIZER_STATE, t, _OUTSIDE)
                    for s, t in state.items()
                )
            for segment in (each for each in segments if each.numel and not each.weight.is_copy):
                self.trained[segment.weight] = hyperparameters.get(key, {})
                self.state += (_piece(segment, *item) for item in state.items())
            owners.update(name for each in segments for name in each.weight.all_names)
            if len(segments) == 1 and segments[0].start is None:
                names[key] = segments[0].weight.names[0]
        if owners and (any(states.values()) or not all(map(_is_stateless, inner))):
            self.stateful.append(owners)
        numbered = inner if masters or not hasattr(optimizer, "param_groups") else [optimizer]
        return [names.get(id(parameter)) for each in numbered for parameter in parameters_of(each)]

    def _weights_of(self, parameter: Tensor) -> list[ModelTensor]:
        """Finds them by id, or by memory, since a state dict's tensors are other objects."""
        memory = memory_of(internals.local_tensor(parameter))
        return self._weights.get(id(parameter)) or self._weights.get(memory, [])

    def _of_parameter(self, parameter: Tensor) -> Iterator[_Segment]:
        for weight in self._weights_of(parameter):
            yield _Segment(weight, weight.offset, 0, weight.data.numel())

    def of_master(self, master: Master) -> Iterator[_Segment]:
        start = 0
        if master.weights is None:
            for parameter in master.parameters:
                for weight in self._weights_of(parameter):
                    yield _Segment(weight, start, 0, weight.data.numel())
                start += internals.partition_elements(parameter)
            return
        for target in master.weights():
            if whole := self._weights.get(id(target)):
                alone = master.tensor.shape == target.shape and len(master.parameters) == 1
                yield _Segment(whole[0], None if alone else start, 0, target.numel())
            else:  # A view of the flat buffer in which the parameters lie.
                for weight in (w for p in master.parameters for w in self._weights_of(p)):
                    shift = (target.data_ptr() - weight.data.data_ptr()) // target.itemsize
                    first, end = max(shift, 0), min(shift + target.numel(), weight.data.numel())
                    yield _Segment(weight, start + first - shift, first, max(end - first, 0))
            start += target.numel()


def _contents(optimizer: Any) -> tuple[list[Any], dict[int, Master]]:
    """Returns the torch optimizers that do the updating, and the master weights by their ids."""
    if (adapter := adapter_of(optimizer)) is None:
        return _torch_optimizers(optimizer), {}
    try:
        if setting := adapter.hidden_masters():
            raise UnknownStackError(f"it is out of reach under {setting}")
        return list(adapter.torch_optimizers()), {id(m.tensor): m for m in adapter.masters()}
    except UNEXPECTED as error:
        reason = adapter.stack.explain(error)
        raise ValueError(f"ddpwatch: cannot read the optimizer's state: {reason}") from error


def _torch_optimizers(optimizer: Any) -> list[Any]:
    """Returns the optimizer itself or, if it is a container, the innermost ones."""
    found = [optimizer, *(each for _, each in inner_optimizers(optimizer))]
    found = [each for each in found if hasattr(each, "param_groups") and hasattr(each, "state")]
    return [each for each in found if not any(inner_optimizers(each))] or found


def _is_stateless(optimizer: Any) -> bool:
    return isinstance(optimizer, SGD) and not any(g["momentum"] for g in optimizer.param_groups)


def _hyperparameters(optimizer: Any) -> dict[int, dict[str, float]]:
    """Returns them by the id of each updated tensor, from the groups that a scheduler writes to."""
    whole = adapter_of(optimizer) or hasattr(optimizer, "param_groups")
    parts = [optimizer] if whole else _torch_optimizers(optimizer)
    view = OptimizerView({f"{number}.": each for number, each in enumerate(parts)})
    groups = [
        dict(pair for key, value in group.items() for pair in _numbers(str(key), value))
        for group in view.settings()
    ]
    return {key: groups[number] for key, number in view.updating_group_of().items()}


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yields a setting's numbers. An integer or a flag counts only if it enters the update."""
    if isinstance(value, list | tuple) and name != "params":
        for position, item in enumerate(value):
            yield from _numbers(f"{name}.{position}", item)
    elif isinstance(value, Tensor) and value.numel() == 1:
        yield from _numbers(name, value.item())
    elif isinstance(value, int | float if changes_update(name) else float) and math.isfinite(value):
        yield name, float(value)


def _state_tensors(state: object) -> dict[str, Tensor]:
    """Returns one parameter's state tensors by their dotted keys, such as "exp_avg"."""
    leaves = state_leaves(state)
    return {".".join(map(str, keys)): leaf for keys, leaf in leaves if isinstance(leaf, Tensor)}


def _piece(segment: _Segment, key: str, value: Tensor) -> ModelTensor:
    weight, start, first, numel = segment
    data, shard = internals.local_tensor(value).detach(), weight.shard
    if start is None:
        elementwise = data.shape == weight.data.shape
    else:
        elementwise = data.dim() > 0 and data.numel() >= start + numel
    if start is not None and not data.numel():
        shard = _SWAPPED_OUT
    elif key == "step" or not elementwise or internals.mesh_placement(value):
        shard = shard_of(TensorRef(key, Kind.OPTIMIZER_STATE, value, value))
    elif start is not None and isinstance(shard, ShardSpec):
        data, shard = data.reshape(-1)[start : start + numel], shard.part(first, numel)
    name, *aliases = (state_name(each, key) for each in weight.names)
    return ModelTensor(
        (name,), Kind.OPTIMIZER_STATE, data, shard, aliases=tuple(aliases), paths=weight.paths
    )
