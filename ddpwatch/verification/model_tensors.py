"""The tensors that a model's state dict would list, without the collective that builds one."""

import fnmatch
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name
from ddpwatch.layout.enclosure import Enclosure, parameters_are_hidden, search
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.layout.tensors import TensorEnumerator, TensorRef, distinct


@dataclass(frozen=True)
class ModelTensor:
    """This rank's data of one tensor, as it is looked up in the checkpoint."""

    names: tuple[str, ...]
    """Several, if it is tied."""
    kind: Kind
    data: Tensor
    shard: ShardSpec | UnknownShardError
    """Or why it is not known."""
    persistent: bool = True

    @property
    def nbytes(self) -> int:
        return 0 if nn.parameter.is_lazy(self.data) else self.data.numel() * self.data.itemsize

    def matches(self, pattern: str) -> bool:
        """The pattern may spell out the wrappers, as it may for `attach`."""
        patterns = (pattern, bare_name(pattern))
        return any(n == p or fnmatch.fnmatchcase(n, p) for n in self.names for p in patterns)


def model_tensors(model: nn.Module) -> list[ModelTensor]:
    around = search(model) if parameters_are_hidden(model) else Enclosure(model)
    # Weights that share memory are stored once, under the name of either.
    by_memory: dict[Hashable, ModelTensor] = {}
    for named in distinct(TensorEnumerator().refs(around.root, around.prefix)):
        ref, names, persistent = named.ref, named.names, named.persistent
        if first := by_memory.get(key := ref if ref.owned else _memory(ref.tensor)):
            names, persistent = first.names + names, first.persistent or persistent
            by_memory[key] = replace(first, names=names, persistent=persistent)
        else:
            data = internals.local_tensor(ref.data)
            by_memory[key] = ModelTensor(names, ref.kind, data, _shard(ref), persistent)
    return list(by_memory.values())


def unwrapped(tensor: ModelTensor, *, saved_whole: bool) -> list[ModelTensor]:
    """A wrapper subclass as the checkpoint has it: under its name, or as the tensors inside it."""
    if not (inner := subclasses.inner_tensors(tensor.data)):
        return [tensor]
    if (values := subclasses.without_wrapper(tensor.data)) is not tensor.data:
        aliases = tuple(f"{name}.{path}" for name in tensor.names for path in inner)
        return [replace(tensor, names=tensor.names + aliases, data=values)]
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


def _shard(ref: TensorRef) -> ShardSpec | UnknownShardError:
    try:
        return ref.locate()
    except UnknownShardError as error:
        return error.with_traceback(None)


def _memory(tensor: Tensor) -> Hashable:
    """Equal for two parameters after `a.data = b.data`."""
    plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    if plain and tensor.layout is torch.strided and tensor.untyped_storage().data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)
