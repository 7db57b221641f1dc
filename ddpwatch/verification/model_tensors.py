"""The tensors that a model's state dict would list, without the collective that builds one."""

import fnmatch
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name
from ddpwatch.layout.enclosure import enclosure
from ddpwatch.layout.planner import shape_of
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.layout.tensors import walk


@dataclass(frozen=True)
class ModelTensor:
    """This rank's data of one tensor."""

    names: tuple[str, ...]
    """Several, if it is tied."""
    kind: Kind
    data: Tensor
    shard: ShardSpec | str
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
    root, prefix = _with_fsdp1(model)
    distinct: dict[Hashable, ModelTensor] = {}
    for key, tensor in _all(root):
        if first := distinct.get(key):
            persistent = first.persistent or tensor.persistent
            tensor = replace(first, names=first.names + tensor.names, persistent=persistent)
        distinct[key] = tensor
    # A module of the user's that is called `module` can make two bare names alike.
    claims = Counter(name for h in distinct.values() for name in set(map(bare_name, h.names)))
    found = []
    for tensor in distinct.values():
        names = (n if claims[bare_name(n)] > 1 else bare_name(n) for n in tensor.names)
        if inside := [name.removeprefix(prefix) for name in names if name.startswith(prefix)]:
            found.append(replace(tensor, names=tuple(dict.fromkeys(inside))))
    return found


def unwrapped(tensor: ModelTensor, *, saved_whole: bool) -> list[ModelTensor]:
    """A wrapper subclass as the checkpoint has it: under its name, or as the tensors inside it."""
    if not (inner := subclasses.inner_tensors(tensor.data)):
        return [tensor]
    if (values := subclasses.without_wrapper(tensor.data)) is not tensor.data:
        aliases = tuple(f"{name}.{path}" for name in tensor.names for path in inner)
        return [replace(tensor, names=tensor.names + aliases, data=values)]
    kind = type(tensor.data).__name__
    if saved_whole:
        return [replace(tensor, shard=f"the model has a {kind}, the checkpoint a plain tensor")]
    sharded = tensor.shard != ShardSpec.all_of(tensor.data.shape)
    return [
        replace(
            tensor,
            names=tuple(f"{name}.{path}" for name in tensor.names),
            data=data,
            shard=f"it is inside a sharded {kind}" if sharded else ShardSpec.all_of(data.shape),
        )
        for path, data in inner.items()
    ]


def _with_fsdp1(model: nn.Module) -> tuple[nn.Module, str]:
    """FSDP1 takes a module's parameters away, so a bare module is read through its wrapper."""
    fsdp1 = internals.loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    # The search is slow, so it is left out where FSDP2 or no FSDP at all is at work.
    if internals.is_under_fsdp(model) and internals.wrapper_of(type(model)) is None:
        around = enclosure(model)
        if around.wrapper is not None and isinstance(around.wrapper, fsdp1):
            return around.wrapper, bare_name(around.prefix)
    return model, ""


def _all(root: nn.Module) -> Iterator[tuple[Hashable, ModelTensor]]:
    """Each with a key that is equal for tied tensors."""
    units: dict[int, Iterator[internals.FlatPiece]] = {}
    origins: dict[int, dict[str, internals.FlatOrigin]] = {}
    # The walk enters a shared module once, but a state dict lists it under each of its paths.
    prefixes: dict[int, list[str]] = {}
    for path, each in root.named_modules(remove_duplicate=False):
        prefixes.setdefault(id(each), []).append(f"{path}." if path else "")
    for path, kind, tensor, _, module, scope in walk(root):
        if module is not None:
            data = internals.local_tensor(tensor)
            shard = _shard(internals.mesh_placement(tensor), shape_of(data))
            attribute = path.rpartition(".")[2]
            names = tuple(prefix + attribute for prefix in prefixes[id(module)])
            persistent = internals.is_persistent(module, attribute)
            yield _identity(tensor), ModelTensor(names, kind, data, shard, persistent)
            continue
        # The walk lists a unit's pieces in their order, under a scope of their own.
        if (visit := id(scope)) not in units:
            unit = internals.flat_unit(scope.fsdp1)
            units[visit] = iter(unit.pieces if unit else ())
            origins[visit] = internals.flat_origins(scope.fsdp1) or {}
        piece = next(units[visit])
        origin = origins[visit].get(piece.name, internals.FlatOrigin())
        names = tuple(path.removesuffix(piece.name) + n for n in (piece.name, *origin.aliases))
        shard = _shard(origin.spread, piece.shape)
        if isinstance(shard, ShardSpec):
            shard = replace(shard, window=range(piece.start, piece.start + len(piece.data)))
        yield (id(scope.fsdp1), piece.name), ModelTensor(names, kind, piece.data, shard)


def _shard(spread: internals.MeshPlacement | None, local_shape: Sequence[int]) -> ShardSpec | str:
    try:
        return (
            ShardSpec.all_of(local_shape)
            if spread is None
            else ShardSpec.placed(spread, local_shape)
        )
    except UnknownShardError as error:
        return str(error)


def _identity(tensor: Tensor) -> Hashable:
    """Weights are also tied by `a.data = b.data`, which leaves two objects."""
    plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    if plain and tensor.layout is torch.strided and tensor.untyped_storage().data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)
