"""Lists a model's tensors, and finds the wrappers around it.

The listing runs at every check, since storage moves, objects are replaced and layers are added.
"""

import math
from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name
from ddpwatch.layout.adapter import Adapter, OwnedTensor
from ddpwatch.layout.adapters import adapter_for, adapter_types
from ddpwatch.layout.shards import ShardSpec

_PARAMETER = Kind.PARAMETER  # An enum's member is slow to look up.
_Substitutes = Mapping[tuple[int, str], Tensor | None]


@dataclass(slots=True, eq=False)
class TensorRef:
    """A live tensor under one of its paths. It is not frozen, since a check makes thousands."""

    path: str
    kind: Kind
    tensor: Tensor
    """The object that an optimizer would hold."""
    data: Tensor
    module: nn.Module | None = None
    """The module in which it is registered."""
    wrappers: tuple[Adapter, ...] = ()
    """The wrappers around it, innermost first."""
    owned: OwnedTensor | None = None

    # Only `distinct` sets these three, since a check needs them only if the model has changed.
    names: tuple[str, ...] = field(init=False, repr=False)
    """Every name under which it is tied, as the bare model has them."""
    paths: tuple[str, ...] = field(init=False, repr=False)
    """The paths that patterns are tried on: one for each place in which it is registered."""
    persistent: bool = field(init=False, repr=False)

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def key(self) -> Hashable:
        """A key that is the same under each of the tensor's paths."""
        return (id(self.tensor), self.owned.paths) if self.owned else id(self.tensor)

    @property
    def memory(self) -> Hashable:
        """A key that is also the same for two parameters after `a.data = b.data`."""
        return self.key if self.owned else memory_of(self.tensor)

    @property
    def is_placeholder(self) -> bool:
        """Whether ZeRO-3 has emptied it, and no engine gives its partition."""
        return not self.owned and bool(internals.placeholder_elements(self.tensor))

    def locate(self) -> ShardSpec:
        """Returns the shard that this rank holds. Raises UnknownShardError if that is not known."""
        if self.owned:
            return self.owned.locate()
        local_shape = shape_of(internals.local_tensor(self.data))
        return ShardSpec.of(internals.mesh_placement(self.tensor), local_shape)

    def whole_shape(self) -> Sequence[int]:
        """Returns the shape of the whole tensor, of which this rank may hold only a shard."""
        whole = self.owned or internals.mesh_placement(self.tensor)
        return whole.shape if whole else shape_of(self.data)

    def whole_elements(self) -> int:
        emptied = 0 if self.owned else internals.placeholder_elements(self.tensor)
        return emptied or math.prod(self.whole_shape())


class TensorEnumerator:
    """Lists a model's tensors afresh at each call. A wrapper keeps its adapter between calls."""

    def __init__(self) -> None:
        self.adapters: dict[tuple[int, type], Adapter] = {}
        """The adapters of the wrappers that the last call met."""

    def refs(
        self, root: nn.Module, prefix: str = "", beside: Mapping[str, nn.Module] | None = None
    ) -> list[TensorRef]:
        """Lists the tensors. With `prefix`, it lists only that module's, named as within it."""
        walk = _ModuleWalk(self.adapters, bare_name(prefix))
        walk.visit(root, "", (), {})
        if prefix:
            walk.refs = _within(walk.refs, prefix)
        for name, module in (beside or {}).items():
            walk.visit(module, f"{name}.", (), {})
        self.adapters = walk.adapters
        return walk.refs

    def sees_only_registered(self) -> bool:
        """Whether none of the last call's wrappers holds tensors or puts others in their place."""
        return not any(any(_held_by(adapter)) for adapter in self.adapters.values())


class _ModuleWalk:
    """One pass over a model. Like `state_dict`, it enters a shared module by each of its paths."""

    def __init__(self, known: Mapping[tuple[int, type], Adapter], prefix: str) -> None:
        self.refs: list[TensorRef] = []
        self.adapters: dict[tuple[int, type], Adapter] = {}
        self._known, self._prefix = known, prefix
        self._types: dict[type, type[Adapter] | None] = {}
        self._ancestors: set[int] = set()  # Modules may hold each other.

    def visit(
        self, module: nn.Module, path: str, wrappers: tuple[Adapter, ...], substitutes: _Substitutes
    ) -> None:
        refs, kind = self.refs, type(module)
        if kind not in self._types:
            self._types[kind] = adapter_for(kind)
        if adapter_type := self._types[kind]:
            key = id(module), kind
            if (adapter := self.adapters.get(key)) is None:
                adapter = self.adapters[key] = self._known.get(key) or adapter_type(module)
                adapter.path = bare_name(path).removeprefix(self._prefix).removesuffix(".")
            owned, replaced = _held_by(adapter)
            wrappers, substitutes = (adapter, *wrappers), {**substitutes, **replaced}
            refs += (
                TensorRef(path + own, _PARAMETER, t.parameter, t.data, None, wrappers, t)
                for t in owned
                for own in t.paths
            )
        parameters, buffers, children = internals.registries(module)
        for name, tensor in parameters.items():
            if substitutes:
                tensor = substitutes.get((id(module), name), tensor)
            if tensor is not None:
                refs.append(TensorRef(path + name, _PARAMETER, tensor, tensor, module, wrappers))
        for name, tensor in buffers.items():
            if tensor is not None:
                refs.append(TensorRef(path + name, Kind.BUFFER, tensor, tensor, module, wrappers))
        if children:
            self._ancestors.add(id(module))
            for name, child in children.items():
                if child is not None and id(child) not in self._ancestors:
                    self.visit(child, f"{path}{name}.", wrappers, substitutes)
            self._ancestors.remove(id(module))


def _held_by(adapter: Adapter) -> tuple[list[OwnedTensor], _Substitutes]:
    """Returns the adapter's own tensors and its substitutes, or neither.

    With only the substitutes, the parameters would vanish from the model.
    """
    with adapter.reading():
        if not adapter.obstacle:
            return list(adapter.owned_tensors()), adapter.substitutes()
    return [], {}


def _within(refs: list[TensorRef], prefix: str) -> list[TensorRef]:
    inside = []
    for ref in refs:
        # A wrapper's own names for its tensors may leave out other wrappers' path components.
        path, start = (bare_name(ref.path), bare_name(prefix)) if ref.owned else (ref.path, prefix)
        if path.startswith(start):
            ref.path = path.removeprefix(start)
            inside.append(ref)
    return inside


def tensor_refs(model: nn.Module) -> list[TensorRef]:
    return TensorEnumerator().refs(model)


def first_visits(refs: Sequence[TensorRef]) -> list[TensorRef]:
    """Leaves out the further paths to a shared module, unless they lead through other wrappers."""
    firsts: dict[Hashable, TensorRef] = {}
    for ref in refs:
        place = ref.owned.paths if ref.owned else ref.attribute
        firsts.setdefault((id(ref.tensor), id(ref.module), place, ref.wrappers), ref)
    return list(firsts.values())


def distinct(refs: Sequence[TensorRef]) -> list[TensorRef]:
    """Returns one ref for each tensor, with its `names`, `paths` and `persistent` set.

    Tensors are tied if they are the same object, or if a wrapper lists them as one.
    """
    # Reached outside its wrapper, a module shows views of what the wrapper has listed already.
    owned = {id(ref.tensor) for ref in refs if ref.owned}
    tied: dict[Hashable, list[TensorRef]] = {}
    for ref in refs:
        if ref.owned or id(ref.tensor) not in owned:
            place = ref.owned.paths if ref.owned else ref.path if ref.module is None else None
            key = id(ref.tensor) if place is None else (id(ref.tensor), place)
            tied.setdefault(key, []).append(ref)
    found = list(map(_first_of_tied, tied.values()))
    # A module of the user's that is called `module` can make two bare names alike.
    uses = Counter(name for ref in found for name in ref.names)
    if uses.total() == len(uses):
        return found
    for ref, same in zip(found, tied.values(), strict=True):
        if any(uses[name] > 1 for name in ref.names):
            names = (r.path if uses[name := bare_name(r.path)] > 1 else name for r in same)
            ref.names = tuple(dict.fromkeys(names))
    return found


def _first_of_tied(same: Sequence[TensorRef]) -> TensorRef:
    """Prefers a ref from inside a wrapper, since the wrapper knows the tensor's replicas."""
    if len(same) == 1:  # The usual case.
        (ref,) = same
        ref.names, ref.paths, ref.persistent = (bare_name(ref.path),), (ref.path,), _persists(ref)
        return ref
    first = next((ref for ref in same if ref.wrappers), same[0])
    first.names = tuple(dict.fromkeys(bare_name(ref.path) for ref in same))
    first.paths = tuple(ref.path for ref in first_visits(same))
    first.persistent = any(map(_persists, same))
    return first


def _persists(ref: TensorRef) -> bool:
    return ref.module is None or internals.is_persistent(ref.module, ref.attribute)


def names_of(refs: Sequence[TensorRef], ids: Container[int]) -> frozenset[str]:
    return frozenset(ref.names[0] for ref in distinct(refs) if id(ref.tensor) in ids)


def memory_of(tensor: Tensor) -> Hashable:
    """Returns a key for the tensor's memory, which two parameters share after `a.data = b.data`."""
    plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested and tensor.numel()
    if plain and tensor.layout is torch.strided and tensor.untyped_storage().data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    try:
        return tensor.shape
    except RuntimeError:  # It is lazy, or nested.
        return ()


# Trainers give their callbacks the bare model, and a module has no pointer to its parent. Finding
# its wrapper takes a slow search of the heap, which is made only if the model itself does not tell.


@dataclass(frozen=True)
class Enclosure:
    """The wrappers and the pipeline stage around a model."""

    root: nn.Module
    """The outermost wrapper, or the model itself."""
    prefix: str = ""
    """The model's path within `root`."""
    pipelined: bool = False


def parameters_are_hidden(model: nn.Module) -> bool:
    """Whether the model can be read only through a wrapper around it."""
    return not adapter_for(type(model)) and any(a.hides_parameters(model) for a in adapter_types())


def needs_search(model: nn.Module, refs: Sequence[TensorRef]) -> bool:
    if not any(isinstance(ref.tensor, internals.dtensor_class()) for ref in refs):
        return not any(wrapper.active for ref in refs for wrapper in ref.wrappers)
    if any(wrapper.encloses for ref in refs for wrapper in ref.wrappers):
        return False
    # The meshes give the layout, unless the other parameters show signs of a wrapper. The
    # graph of a forward pass gives the same sign as a reducer, which only costs a search.
    plain = (r.tensor for r in refs if type(r.tensor) is nn.Parameter and r.tensor.requires_grad)
    return parameters_are_hidden(model) or any(map(internals.may_be_reduced, plain))


def search_enclosure(model: nn.Module) -> Enclosure:
    stage = internals.pipeline_stage_class()
    wrappers = (internals.loaded_class(*a.wrapper_class) for a in adapter_types() if a.encloses)
    found = instances(*stage, *(each for loaded in wrappers for each in loaded))
    submodules = [getattr(each, "submod", None) for each in found if isinstance(each, stage)]
    members = (
        internals.registries(model)[2] if type(model) in (nn.ModuleDict, nn.ModuleList) else {}
    )
    parts = [model, *(member for member in members.values() if member is not None)]
    pipelined = any(_path(each, part) is not None for each in submodules for part in parts)
    root, prefix = _outermost(found, model)
    if root is model and members:  # Each model of a list may have a wrapper of its own.
        wrapped = {name: _own_wrapper(found, m) for name, m in members.items() if m is not None}
        if any(wrapper is not members[name] for name, wrapper in wrapped.items()):
            root = internals.module_dict(wrapped)
    return Enclosure(root, prefix, pipelined)


def _outermost(wrappers: Sequence[Any], model: nn.Module) -> tuple[nn.Module, str]:
    around = [(each, f"{path}.") for each in wrappers if (path := _path(each, model))]
    return max(reversed(around), key=lambda pair: pair[1].count("."), default=(model, ""))


def _own_wrapper(wrappers: Sequence[Any], model: nn.Module) -> nn.Module:
    """Returns the wrapper that holds the model and nothing else, or the model itself."""
    wrapper, prefix = _outermost(wrappers, model)
    return model if bare_name(prefix) else wrapper


def _path(outer: object, model: nn.Module) -> str | None:
    if not isinstance(outer, nn.Module) or not hasattr(outer, "_modules"):
        return None
    return next((path for path, each in internals.named_modules(outer) if each is model), None)
