"""Lists a rank's tensors for `manifest` and `verify`, without the collective of `state_dict()`."""

import contextlib
import operator
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.core.boxes import Box
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name, is_state, printable
from ddpwatch.layout.adapter import Adapter, ModelParallelism, Origin, UnknownUnitError
from ddpwatch.layout.adapters import adapter_for, adapter_types
from ddpwatch.layout.overrides import matches
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.layout.tensors import (
    Enclosure,
    TensorEnumerator,
    TensorRef,
    distinct,
    memory_of,
    parameters_are_hidden,
    search_enclosure,
    shape_of,
)

PLACEHOLDER = "it is an empty placeholder, as under ZeRO-3; pass the engine"
_PLAIN = (Tensor, nn.Parameter)


@dataclass(slots=True, eq=False)
class ModelTensor:
    """This rank's data of one tensor, or one piece of it, as `verify` and `manifest` read it.

    It is not frozen, since that would make each of thousands several times slower to build.
    """

    names: tuple[str, ...]
    """Its names in the state dict: several, if it is tied."""
    kind: Kind
    data: Tensor
    shard: ShardSpec | UnknownShardError
    """Its place in the whole tensor, or why that is not known."""
    persistent: bool = True
    aliases: tuple[str, ...] = ()
    """Further names under which a checkpoint may have it."""
    paths: tuple[str, ...] = ()
    """Its paths within the wrapped model, or its parameter's. Patterns may name these too."""
    held_as: tuple[Tensor, ...] = ()
    """The objects that an optimizer would hold for it."""
    offset: int | None = None
    """Where `data` starts within `held_as`, if a wrapper has flattened the parameters."""
    trained: bool = False
    """This rank's optimizer is responsible for some of it."""
    hyperparameters: Mapping[str, float] = field(default_factory=dict)
    """The hyperparameters of its parameter group, such as `lr`."""
    packed: bool = False
    """A quantized layer keeps it outside its parameters and buffers."""
    stale: bool = False
    """The next forward pass uses a gathered copy that FSDP has kept, with other values."""
    overwritten: bool = False
    """The next forward pass replaces its values with another rank's."""
    is_copy: bool = False
    """Another rank has the original, with the optimizer state that counts."""
    local: "ModelTensor | None" = None
    """The tensor as the rank's own state dict has it, if the names or the shard differ there."""

    @property
    def nbytes(self) -> int:
        return 0 if nn.parameter.is_lazy(self.data) else self.data.numel() * self.data.itemsize

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.names + self.aliases

    def matches(self, pattern: str) -> bool:
        return matches(self.all_names + self.paths, pattern)


def model_tensors(model: nn.Module, present: Container[int]) -> list[ModelTensor]:
    """Lists the model's tensors. All `present` ranks call it, since it may complete a gather."""
    modules = dict(internals.named_modules(model))
    hidden = parameters_are_hidden(model) or (
        not adapter_for(type(model)) and any(map(_has_placeholder, modules.values()))
    )
    around, enumerator = search_enclosure(model) if hidden else Enclosure(model), TensorEnumerator()
    refs = enumerator.refs(around.root, around.prefix)
    for adapter in enumerator.adapters.values():
        adapter.finish_gather(present)
    stale = {key for adapter in enumerator.adapters.values() for key in _stale_copies(adapter)}
    # Weights that share memory are stored once, under the name of either.
    by_memory: dict[Hashable, ModelTensor] = {}
    for ref in distinct(refs):
        tensor = _model_tensor(ref, stale)
        if first := by_memory.get(key := ref.memory):
            tensor = replace(
                first,
                names=first.names + tensor.names,
                paths=first.paths + tensor.paths,
                persistent=first.persistent or tensor.persistent,
                held_as=first.held_as + tensor.held_as,
            )
        by_memory[key] = tensor
    parallelism, kinds = ModelParallelism(), list(adapter_types())
    for path, module in modules.items():
        bare_path = bare_name(f"{path}.")[:-1]
        for kind in kinds:
            kind.find_parallelism(bare_path, module, parallelism)
    found = list(by_memory.values())
    if parallelism != ModelParallelism():
        found = [_in_whole_model(tensor, parallelism) for tensor in found]
    return [*found, *_packed_tensors(modules)]


def unwrapped(tensor: ModelTensor, *, saved_whole: bool) -> list[ModelTensor]:
    """Returns a wrapper subclass as a checkpoint has it: whole, or as its inner tensors."""
    if type(tensor.data) in _PLAIN or not (inner := subclasses.inner_tensors(tensor.data)):
        return [tensor]
    if (values := subclasses.without_wrapper(tensor.data)) is not tensor.data:
        aliases = tuple(f"{name}.{path}" for name in tensor.names for path in inner)
        return [replace(tensor, aliases=tensor.aliases + aliases, data=values)]
    kind = type(tensor.data).__name__
    if saved_whole:
        unknown = UnknownShardError(f"the model has a {kind}, the checkpoint a plain tensor")
        return [replace(tensor, shard=unknown)]
    unknown = UnknownShardError(f"it is inside a sharded {kind}")
    sharded = tensor.shard != ShardSpec.all_of(tensor.data.shape)
    return [
        replace(
            tensor,
            names=tuple(f"{name}.{path}" for name in tensor.names),
            data=data,
            shard=unknown if sharded else ShardSpec.all_of(data.shape),
        )
        for path, data in inner.items()
    ]


def shard_of(ref: TensorRef) -> ShardSpec | UnknownShardError:
    if ref.is_placeholder:
        return UnknownShardError(PLACEHOLDER)
    try:
        return ref.locate()
    except UnknownShardError as error:
        return error.with_traceback(None)


def _has_placeholder(module: nn.Module) -> bool:
    return any(map(internals.placeholder_elements, internals.registries(module)[0].values()))


def _packed_tensors(modules: Mapping[str, nn.Module]) -> Iterator[ModelTensor]:
    """Yields the weights of torch's quantized layers, which only their state dicts show."""
    for path, module in modules.items():
        if type(module).__module__.startswith("torch.ao.nn."):
            saved: dict[str, object] = {}
            module._save_to_state_dict(saved, "", True)
            parameters, buffers, _ = internals.registries(module)
            for key in (key for key in saved if key not in parameters and key not in buffers):
                name, value = bare_name(f"{path}.{key}" if path else key), saved[key]
                for number, data in enumerate(value if isinstance(value, tuple) else [value]):
                    if isinstance(data, Tensor):
                        names = (name if data is value else f"{name}.{number}",)
                        shard = ShardSpec.all_of(data.shape)
                        yield ModelTensor(names, Kind.PARAMETER, data, shard, packed=True)


def _stale_copies(adapter: Adapter) -> Iterator[Hashable]:
    """Yields the keys of the shards that differ from their part of a copy that was kept."""
    with contextlib.suppress(UnknownUnitError, AttributeError):
        for unit in () if adapter.is_engine else adapter.units():
            copies = unit.gathered() if unit.classify()[1] is Origin.KEPT else ()
            for key, copy in zip(unit.keys(), copies, strict=False):
                if copy.own_slice is not None and copy.shard is not None and not copy.written:
                    cast = copy.shard.to(copy.own_slice)
                    if not torch.allclose(cast, copy.own_slice, rtol=0, atol=0, equal_nan=True):
                        yield key


def _model_tensor(ref: TensorRef, stale: Container[Hashable]) -> ModelTensor:
    overwritten = False
    for wrapper in ref.wrappers:
        overwritten |= wrapper.overwrites(ref.tensor, ref.kind)
    return ModelTensor(
        ref.names,
        ref.kind,
        internals.local_tensor(ref.data),
        shard_of(ref),
        ref.persistent,
        paths=ref.paths,
        held_as=(ref.tensor,),
        offset=ref.owned.offset if ref.owned else None,
        stale=ref.key in stale,
        overwritten=overwritten,
    )


def _in_whole_model(tensor: ModelTensor, found: ModelParallelism) -> ModelTensor:
    names, shard = tuple(_renamed(name, found) for name in tensor.names), tensor.shard
    cut, is_copy = found.cuts.get(id(tensor.held_as[0])), tensor.names[0] in found.copies
    if cut and isinstance(shard, ShardSpec) and shard.box == shard.whole:
        whole = list(shard.whole)
        whole[cut.axis] *= cut.ranks
        shard = replace(ShardSpec.after([cut], whole, shard.whole), window=shard.window)
    if (names, shard, is_copy) == (tensor.names, tensor.shard, False):
        return tensor
    # In the whole model, the path of a renumbered layer is another layer's.
    paths = tensor.paths if names == tensor.names else ()
    return replace(tensor, names=names, paths=paths, shard=shard, is_copy=is_copy, local=tensor)


def _renamed(name: str, found: ModelParallelism) -> str:
    if not found.renamed or name in found.copies:
        return found.copies.get(name, name)
    parts = name.split(".")
    return ".".join(found.renamed.get(".".join(parts[: n + 1]), p) for n, p in enumerate(parts))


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


def models_in(subject: object, path: str = "") -> Iterator[tuple[nn.Module, str]]:
    """Yields the models that `held_tensors` lists, each with the start of its tensors' names."""
    if isinstance(subject, nn.Module):
        yield subject, path
    elif isinstance(subject, Mapping):
        for key, value in subject.items():
            yield from models_in(value, f"{path}{key}.")
    elif isinstance(subject, list | tuple) and not path:
        for chunk in subject:
            yield from models_in(chunk)


def _from_named(items: Iterable[Any], present: Container[int]) -> list[ModelTensor]:
    found = [tensor for key, value in items for tensor in _tensors_in(str(key), value, present)]
    bare = {name: bare_name(name) for tensor in found for name in tensor.names}
    spellings = Counter(bare.values())
    renamed = {name: to for name, to in bare.items() if to != name and spellings[to] == 1}
    merged: dict[Hashable, ModelTensor] = {}
    for tensor in found:
        names, tensor.paths = tensor.names, tensor.paths or tensor.names
        if renamed:
            tensor.names = tuple(dict.fromkeys(renamed.get(name, name) for name in names))
        key = (memory_of(tensor.data), tensor.shard) if tensor.held_as else tensor
        if (first := merged.setdefault(key, tensor)) is not tensor:
            first.names = tuple(dict.fromkeys(first.names + tensor.names))
            first.paths += tensor.paths
    return list(merged.values())


def _tensors_in(name: str, value: Any, present: Container[int]) -> Iterator[ModelTensor]:
    """Yields the tensors in a value. It skips numbers, text and other objects."""
    kind = Kind.OPTIMIZER_STATE if is_state(name) else Kind.PARAMETER
    if isinstance(value, LocalShard):
        yield _from_local_shard(name, kind, value)
    elif type(value) not in _PLAIN and isinstance(value, internals.sharded_tensor_class()):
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
