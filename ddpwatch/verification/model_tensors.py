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
from ddpwatch.layout.enclosure import surroundings
from ddpwatch.layout.planner import shape_of
from ddpwatch.layout.shards import Part, UnknownPartError
from ddpwatch.layout.tensors import walk


@dataclass(frozen=True)
class Holding:
    """This rank's data of one tensor."""

    names: tuple[str, ...]
    """Several, if it is tied."""
    kind: Kind
    data: Tensor
    part: Part | str
    """Or why it is not known."""
    persistent: bool = True

    @property
    def nbytes(self) -> int:
        return 0 if nn.parameter.is_lazy(self.data) else self.data.numel() * self.data.itemsize

    def matches(self, pattern: str) -> bool:
        """The pattern may spell out the wrappers, as it may for `attach`."""
        patterns = (pattern, bare_name(pattern))
        return any(n == p or fnmatch.fnmatchcase(n, p) for n in self.names for p in patterns)


def holdings(model: nn.Module) -> list[Holding]:
    root, prefix = _with_fsdp1(model)
    distinct: dict[Hashable, Holding] = {}
    for key, holding in _all(root):
        if first := distinct.get(key):
            persistent = first.persistent or holding.persistent
            holding = replace(first, names=first.names + holding.names, persistent=persistent)
        distinct[key] = holding
    # A module of the user's that is called `module` can make two bare names alike.
    claims = Counter(name for h in distinct.values() for name in set(map(bare_name, h.names)))
    found = []
    for holding in distinct.values():
        names = (n if claims[bare_name(n)] > 1 else bare_name(n) for n in holding.names)
        if inside := [name.removeprefix(prefix) for name in names if name.startswith(prefix)]:
            found.append(replace(holding, names=tuple(dict.fromkeys(inside))))
    return found


def unwrapped(holding: Holding, *, saved_whole: bool) -> list[Holding]:
    """A wrapper subclass as the checkpoint has it: under its name, or as the tensors inside it."""
    if not (inner := subclasses.inner_tensors(holding.data)):
        return [holding]
    if (values := subclasses.without_wrapper(holding.data)) is not holding.data:
        aliases = tuple(f"{name}.{path}" for name in holding.names for path in inner)
        return [replace(holding, names=holding.names + aliases, data=values)]
    kind = type(holding.data).__name__
    if saved_whole:
        return [replace(holding, part=f"the model has a {kind}, the checkpoint a plain tensor")]
    sharded = holding.part != Part.all_of(holding.data.shape)
    return [
        replace(
            holding,
            names=tuple(f"{name}.{path}" for name in holding.names),
            data=data,
            part=f"it is inside a sharded {kind}" if sharded else Part.all_of(data.shape),
        )
        for path, data in inner.items()
    ]


def _with_fsdp1(model: nn.Module) -> tuple[nn.Module, str]:
    """FSDP1 takes a module's parameters away, so a bare module is read through its wrapper."""
    fsdp1 = internals.loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    # The search is slow, so it is left out where FSDP2 or no FSDP at all is at work.
    if internals.is_under_fsdp(model) and internals.wrapper_of(type(model)) is None:
        around = surroundings(model)
        if around.wrapper is not None and isinstance(around.wrapper, fsdp1):
            return around.wrapper, bare_name(around.prefix)
    return model, ""


def _all(root: nn.Module) -> Iterator[tuple[Hashable, Holding]]:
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
            part = _part(internals.spread_of(tensor), shape_of(data))
            attribute = path.rpartition(".")[2]
            names = tuple(prefix + attribute for prefix in prefixes[id(module)])
            persistent = internals.is_persistent(module, attribute)
            yield _identity(tensor), Holding(names, kind, data, part, persistent)
            continue
        # The walk lists a unit's pieces in their order, under a scope of their own.
        if (visit := id(scope)) not in units:
            unit = internals.flat_unit(scope.fsdp1)
            units[visit] = iter(unit.pieces if unit else ())
            origins[visit] = internals.flat_origins(scope.fsdp1) or {}
        piece = next(units[visit])
        origin = origins[visit].get(piece.name, internals.FlatOrigin())
        names = tuple(path.removesuffix(piece.name) + n for n in (piece.name, *origin.aliases))
        part = _part(origin.spread, piece.shape)
        if isinstance(part, Part):
            part = replace(part, window=range(piece.start, piece.start + len(piece.data)))
        yield (id(scope.fsdp1), piece.name), Holding(names, kind, piece.data, part)


def _part(spread: internals.Spread | None, local_shape: Sequence[int]) -> Part | str:
    try:
        return Part.all_of(local_shape) if spread is None else Part.placed(spread, local_shape)
    except UnknownPartError as error:
        return str(error)


def _identity(tensor: Tensor) -> Hashable:
    """Weights are also tied by `a.data = b.data`, which leaves two objects."""
    plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    if plain and tensor.layout is torch.strided and tensor.untyped_storage().data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)
