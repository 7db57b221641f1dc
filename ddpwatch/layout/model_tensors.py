"""The tensors that a model's state dict would list, without the collective that builds one."""

import contextlib
import fnmatch
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.core.report import Kind
from ddpwatch.core.state_names import owner_of
from ddpwatch.core.text import bare_name
from ddpwatch.layout.adapter import Adapter, ModelParallelism
from ddpwatch.layout.adapters import adapter_for, adapter_types
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.layout.tensors import (
    Enclosure,
    TensorEnumerator,
    TensorRef,
    distinct,
    parameters_are_hidden,
    search_enclosure,
)
from ddpwatch.layout.units import Origin, UnknownUnitError

PLACEHOLDER = "it is an empty placeholder, as under ZeRO-3; pass the engine"


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """This rank's data of one tensor, or one piece of it, as `verify` and `manifest` read it."""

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


def matches(names: Iterable[str], pattern: str) -> bool:
    """Whether a pattern of `ignore=` or `replicas=` matches one of a tensor's names.

    Either may have or lack the components that wrappers add, such as `module.`. A pattern for a
    parameter also matches its optimizer state.
    """
    patterns = {pattern, bare_name(pattern)}
    forms = {form for name in names for form in (name, bare_name(name), owner_of(name))}
    return any(form == p or fnmatch.fnmatchcase(form, p) for form in forms for p in patterns)


def model_tensors(model: nn.Module, present: Container[int]) -> list[ModelTensor]:
    """Lists the model's tensors. All `present` ranks call it, since it may complete a gather."""
    emptied = any(internals.placeholder_elements(t) for _, t in internals.named_tensors(model))
    hidden = parameters_are_hidden(model) or (emptied and not adapter_for(type(model)))
    around, enumerator = search_enclosure(model) if hidden else Enclosure(model), TensorEnumerator()
    refs = enumerator.refs(around.root, around.prefix)
    for adapter in enumerator.adapters.values():
        adapter.finish_gather(present)
    stale = {key for adapter in enumerator.adapters.values() for key in _stale_copies(adapter)}
    # Weights that share memory are stored once, under the name of either.
    by_memory: dict[Hashable, ModelTensor] = {}
    for ref in distinct(refs):
        tensor = _model_tensor(ref, stale)
        if first := by_memory.get(key := ref if ref.owned else memory_of(ref.tensor)):
            tensor = replace(
                first,
                names=first.names + tensor.names,
                paths=first.paths + tensor.paths,
                persistent=first.persistent or tensor.persistent,
                held_as=first.held_as + tensor.held_as,
            )
        by_memory[key] = tensor
    parallelism, kinds = ModelParallelism(), list(adapter_types())
    for path, module in internals.named_modules(model):
        for kind in kinds:
            kind.find_parallelism(bare_name(f"{path}.")[:-1], module, parallelism)
    found = [_in_whole_model(tensor, parallelism) for tensor in by_memory.values()]
    return [*found, *_packed_tensors(model)]


def unwrapped(tensor: ModelTensor, *, saved_whole: bool) -> list[ModelTensor]:
    """Returns a wrapper subclass as a checkpoint has it: whole, or as its inner tensors."""
    if not (inner := subclasses.inner_tensors(tensor.data)):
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


def memory_of(tensor: Tensor) -> Hashable:
    """Returns a key for the tensor's memory, which two parameters share after `a.data = b.data`."""
    plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested and tensor.numel()
    if plain and tensor.layout is torch.strided and tensor.untyped_storage().data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def shard_of(ref: TensorRef) -> ShardSpec | UnknownShardError:
    if ref.is_placeholder:
        return UnknownShardError(PLACEHOLDER)
    try:
        return ref.locate()
    except UnknownShardError as error:
        return error.with_traceback(None)


def _packed_tensors(model: nn.Module) -> Iterator[ModelTensor]:
    """Yields the weights of torch's quantized layers, which only their state dicts show."""
    for path, module in internals.named_modules(model):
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
                if copy.slot is not None and copy.shard is not None and not copy.written:
                    cast = copy.shard.to(copy.slot)
                    if not torch.allclose(cast, copy.slot, rtol=0, atol=0, equal_nan=True):
                        yield key


def _model_tensor(ref: TensorRef, stale: Container[Hashable]) -> ModelTensor:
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
        overwritten=any(wrapper.overwrites(ref.tensor, ref.kind) for wrapper in ref.wrappers),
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
