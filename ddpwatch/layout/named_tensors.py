"""Whatever `manifest` and `verify` are given as a model, as a list of this rank's tensors."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.core.boxes import Box
from ddpwatch.core.report import Kind
from ddpwatch.core.state_names import is_state
from ddpwatch.core.text import bare_name, printable
from ddpwatch.layout.model_tensors import (
    PLACEHOLDER,
    ModelTensor,
    memory_of,
    model_tensors,
    shard_of,
)
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.layout.tensors import TensorRef, shape_of


@dataclass(frozen=True, eq=False)
class LocalShard:
    """A piece of a tensor: `tensor` lies at `offset` in a whole tensor of this `shape`."""

    tensor: Tensor
    """The piece's data. It may be a view, and may lack leading axes of size 1."""
    offset: Sequence[int] | int
    """An index for each axis. One number is an index on the first."""
    shape: Sequence[int]


Subject = nn.Module | Mapping[str, Any] | Iterable[Any]


def held_tensors(subject: object, present: Container[int]) -> list[ModelTensor]:
    """Lists this rank's tensors. Raises TypeError for what is neither a model nor named tensors."""
    if isinstance(subject, nn.Module):
        return model_tensors(subject, present)
    if isinstance(subject, Mapping):
        return _from_named(subject.items(), present)
    if isinstance(subject, Iterable) and not isinstance(subject, str | bytes | Tensor):
        items = list(subject)
        if all(isinstance(item, nn.Module) for item in items):  # The chunks of one pipeline.
            return [tensor for item in items for tensor in model_tensors(item, present)]
        if all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
            return _from_named(items, present)
    raise TypeError(
        f"ddpwatch: model must be a torch.nn.Module, not {type(subject).__name__}; or pass "
        "tensors with their names, as state_dict() and named_parameters() give them"
    )


def _from_named(items: Iterable[Any], present: Container[int]) -> list[ModelTensor]:
    found = [tensor for key, value in items for tensor in _tensors_in(str(key), value, present)]
    spellings = defaultdict(set)
    for name in (name for tensor in found for name in tensor.names):
        spellings[bare_name(name)].add(name)
    merged: dict[Hashable, ModelTensor] = {}
    for tensor in found:
        names = tuple(n if len(spellings[bare_name(n)]) > 1 else bare_name(n) for n in tensor.names)
        key = (memory_of(tensor.data), tensor.shard) if tensor.held_as else tensor
        paths = tensor.paths or tensor.names
        if first := merged.get(key):
            tensor, names, paths = first, first.names + names, first.paths + paths
        merged[key] = replace(tensor, names=tuple(dict.fromkeys(names)), paths=paths)
    return list(merged.values())


def _tensors_in(name: str, value: Any, present: Container[int]) -> Iterator[ModelTensor]:
    """Yields the tensors in a value. It skips numbers, text and other objects."""
    kind = Kind.OPTIMIZER_STATE if is_state(name) else Kind.PARAMETER
    if isinstance(value, LocalShard):
        yield _from_local_shard(name, kind, value)
    elif isinstance(value, internals.sharded_tensor_class()):
        yield from _local_shards(name, kind, value)
    elif isinstance(value, Tensor):
        data, shard = internals.local_tensor(value), shard_of(TensorRef(name, kind, value, value))
        if name.endswith("weight") and shape_of(value) == (0,):
            shard = UnknownShardError(PLACEHOLDER)
        yield ModelTensor((name,), kind, data, shard, held_as=(value,))
    elif isinstance(value, nn.Module):
        for tensor in model_tensors(value, present):
            names = tuple(f"{name}.{each}" for each in tensor.names)
            paths = tuple(f"{name}.{each}" for each in tensor.paths)
            yield replace(tensor, names=names, paths=paths, local=None)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            piece = isinstance(item, LocalShard) and not isinstance(value, Mapping)
            yield from _tensors_in(name if piece else f"{name}.{key}", item, present)
    elif hasattr(value, "param_groups"):
        raise TypeError(f"ddpwatch: {printable(name)} is an optimizer; pass it as optimizer=")
    elif getattr(value, "ndim", 0):
        raise TypeError(f"ddpwatch: {printable(name)} is a {type(value).__name__}, not a tensor")


def _local_shards(name: str, kind: Kind, sharded: Any) -> Iterator[ModelTensor]:
    shape = tuple(sharded.size())
    pieces = [LocalShard(s.tensor, s.metadata.shard_offsets, shape) for s in sharded.local_shards()]
    for piece in pieces or [LocalShard(torch.empty(0, dtype=sharded.dtype), 0, shape)]:
        yield _from_local_shard(name, kind, piece)


def _from_local_shard(name: str, kind: Kind, piece: LocalShard) -> ModelTensor:
    what = f"ddpwatch: the LocalShard of {printable(name)}"
    if not isinstance(piece.tensor, Tensor):
        raise TypeError(f"{what} holds a {type(piece.tensor).__name__}, not a tensor")
    data, whole = internals.local_tensor(piece.tensor), _integers(piece.shape, f"{what}: shape")
    offset = _integers(piece.offset, f"{what}: offset")
    if not isinstance(piece.offset, Iterable):
        offset = (*offset, *[0] * len(whole))[: len(whole)]
    box = Box(offset, (1,) * (len(whole) - data.dim()) + tuple(data.shape))
    if not data.numel():
        return ModelTensor((name,), kind, data, ShardSpec.all_of(whole).part(0, 0))
    beyond = any(at + size > end for at, size, end in zip(offset, box.size, whole, strict=False))
    if beyond or not len(box.size) == len(offset) == len(whole):
        raise ValueError(
            f"{what} does not fit: a piece of shape {list(data.shape)} at offset {list(offset)}, "
            f"in a whole of shape {list(whole)}"
        )
    data = data if data.dim() == len(whole) else data.view(box.size)
    return ModelTensor((name,), kind, data, ShardSpec.of_box(box, whole))


def _integers(value: Any, what: str) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        items = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
        if min(items, default=0) >= 0:
            return items
    raise ValueError(f"{what} must be integers that are not negative; got {value!r:.80}")
