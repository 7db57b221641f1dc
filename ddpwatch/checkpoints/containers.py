"""Finds every tensor in nested containers, which are in memory or were parsed from a pickle."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.inert_pickle import InertObject
from ddpwatch.checkpoints.stored import (
    NESTED,
    NO_VALUES,
    ONE_SHARD,
    Computed,
    KeyedTensor,
    Spec,
    StoredTensor,
    Unreadable,
)
from ddpwatch.compat import subclasses

_MAX_TENSORS = 1_000_000
_MAX_NAME = 10_000
# Containers that share their children can describe billions of paths in a few hundred bytes.
_FREE_REPEATS, _REPEATS_PER_ITEM = 50_000, 16
_SCALARS = (str, bytes, int, float, type(None))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

Keys = tuple[str, ...]


def find_tensors(
    root: object, recognise: Callable[[object], StoredTensor | None]
) -> list[KeyedTensor]:
    """Lists each value that `recognise` takes for a tensor, with the keys that lead to it."""
    walk = _Walk(recognise)
    try:
        walk.visit(root, (), in_module=False)
    except RecursionError:
        raise Unusable("its containers are nested too deeply to read") from None
    return walk.entries


class _Walk:
    """One pass over a checkpoint's nested containers."""

    def __init__(self, recognise: Callable[[object], StoredTensor | None]) -> None:
        self.entries: list[KeyedTensor] = []
        self._recognise = recognise
        # Containers that are being visited or hold no tensor. Keeping them keeps their ids unique.
        self._closed: dict[int, object] = {}
        self._entered: dict[int, object] = {}
        self._repeats_left = _FREE_REPEATS

    def visit(self, value: object, path: Keys, in_module: bool) -> None:
        if isinstance(value, _SCALARS) or id(value) in self._closed:
            return
        if (tensor := self._recognise(value)) or _is_numpy_array(value):
            self._add(KeyedTensor(path, tensor))
            return
        self._closed[id(value)] = value
        found = len(self.entries)
        attributes = _attributes(value)
        if all(table in attributes for table in _MODULE_TABLES):
            self._count(value, len(attributes))
            self._visit_module(attributes, path, in_module)
        else:
            scripted = isinstance(value, InertObject) and value.name.startswith("__torch__.")
            children = list(_children(value))
            self._count(value, len(children))
            for key, child in children:
                if not isinstance(child, _SCALARS):
                    step = path if key is None else _extend(path, key, in_module)
                    self.visit(child, step, in_module or (scripted and key is not None))
        if len(self.entries) > found:
            del self._closed[id(value)]

    def _visit_module(self, attributes: Mapping[Any, Any], path: Keys, in_module: bool) -> None:
        """Names tensors as `state_dict()` would, without that call, a collective under FSDP."""
        transient = attributes.get("_non_persistent_buffers_set", ())
        if isinstance(transient, InertObject):
            transient = transient.args[0] if transient.args else ()
        members = [pair for table in _MODULE_TABLES for pair in _children(attributes[table])]
        # Quantised layers keep their weights in an attribute, not in a parameter.
        members.append(("_packed_params", attributes.get("_packed_params")))
        loose = [(key, child) for key, child in members if key in transient]
        for key, child in members:
            if key is not None and key not in transient:
                self.visit(child, _extend(path, key, in_module), in_module=True)
        for key, child in (*loose, *attributes.items()):
            if tensor := self._recognise(child):
                self._add(KeyedTensor(_extend(path, str(key), in_module), tensor, persistent=False))

    def _count(self, container: object, items: int) -> None:
        self._repeats_left += (
            -items if id(container) in self._entered else _REPEATS_PER_ITEM * items
        )
        self._entered[id(container)] = container
        if self._repeats_left < 0:
            raise Unusable(
                f"its containers refer to the same items over and over; the limit is "
                f"{_FREE_REPEATS:,} repeats, plus {_REPEATS_PER_ITEM} for each item"
            )

    def _add(self, entry: KeyedTensor) -> None:
        if sum(map(len, entry.path)) > _MAX_NAME:
            raise Unusable(f"a tensor's name has more than {_MAX_NAME:,} characters")
        if len(self.entries) >= _MAX_TENSORS:
            raise Unusable(f"it lists more than {_MAX_TENSORS:,} tensors")
        self.entries.append(entry)


def _extend(path: Keys, key: str, in_module: bool) -> Keys:
    """Adds a key. Within a module it is joined with a dot, so `model` is no nested model."""
    return (*path[:-1], f"{path[-1]}.{key}") if in_module else (*path, key)


def _attributes(value: object) -> Mapping[Any, Any]:
    if isinstance(value, torch.nn.Module):
        return vars(value)
    return value.attributes if isinstance(value, InertObject) else {}


def _children(value: object) -> Iterator[tuple[str | None, object]]:
    """Yields each child with its key, or with None where it adds nothing to the path."""
    if isinstance(value, Mapping):
        yield from _keyed(value.items())
    elif isinstance(value, list | tuple):
        yield from _keyed(enumerate(value))
    elif isinstance(value, InertObject):
        yield from _record_children(value)
    elif isinstance(value, torch.Tensor):
        yield from subclasses.inner_tensors(value).items()


def _record_children(record: InertObject) -> Iterator[tuple[str | None, object]]:
    if record.name == "collections.OrderedDict" and record.args:
        yield from _keyed(record.args[0])  # As Python 2 wrote it.
    elif record.name.startswith("torch._tensor._rebuild_from_type") and record.args:
        yield None, InertObject(record.name, state=record.args[3])
    elif len(record.args) == 1:
        yield None, record.args[0]
    else:
        yield from _keyed(enumerate(record.args))
    yield from _keyed(record.pairs)
    yield from _keyed(enumerate(record.elements))
    if attributes := record.attributes:
        # Dicts with attribute access save each item a second time, as an attribute.
        items = {id(value) for _, value in record.pairs}
        yield from _keyed(pair for pair in attributes.items() if id(pair[1]) not in items)
    else:
        yield None, record.state


def _keyed(pairs: Any) -> Iterator[tuple[str, object]]:
    for position, (key, value) in enumerate(pairs):
        # An optimizer keys its state by parameter, and such a key has no stable text.
        yield str(key) if isinstance(key, _SCALARS) else f"<{position}>", value


def _is_numpy_array(value: object) -> bool:
    if isinstance(value, InertObject):
        return value.name.startswith("numpy.") and value.name.endswith(
            ("._reconstruct", "._frombuffer")
        )
    return (type(value).__module__, type(value).__name__) == ("numpy", "ndarray")


def live_tensor(value: object) -> StoredTensor | None:
    """Describes a tensor in memory. Returns None for any other value."""
    if not isinstance(value, torch.Tensor):
        return None
    # The classes are recognised by name, since importing them is slow, and fails in some builds.
    lineage = {base.__name__ for base in type(value).__mro__}
    for kind in lineage & {"DTensor", "ShardedTensor"}:
        local = _only_local_part(value, kind)
        if local is None or local.shape != value.size():
            # Gathering it would be a collective, which the other ranks may never join.
            return Unreadable(ONE_SHARD.format(kind=kind))
        return live_tensor(local)
    value = subclasses.without_wrapper(value)
    if subclasses.inner_tensors(value):
        return None  # As in a file, it is read as the tensors inside it.
    if value.is_meta:
        return Unreadable(NO_VALUES)
    if value.is_nested:
        return Unreadable(NESTED)
    if torch.nn.parameter.is_lazy(value):
        return Unreadable("belongs to a lazy module that has not run yet, so it has no values")
    if value.layout == torch.strided and value.numel() and not value.untyped_storage().nbytes():
        return Unreadable("has no values: its storage was freed, as FSDP does between uses")
    return in_memory(value)


def in_memory(tensor: torch.Tensor) -> StoredTensor:
    """Wraps a plain tensor that has values."""
    spec = Spec.of(tensor.dtype, tensor.shape, sparse=tensor.layout != torch.strided)
    address = 0 if spec.sparse else tensor.data_ptr()
    source = (tensor.device, address, tensor.stride(), spec) if address else None
    return Computed(spec, lambda: on_cpu(tensor), source)


def _only_local_part(tensor: Any, kind: str) -> Any:
    if kind == "DTensor":
        return None if any(p.is_partial() for p in tensor.placements) else tensor.to_local()
    shards = tensor.local_shards()
    return shards[0].tensor if len(shards) == 1 else None


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's values in plain host memory."""
    if tensor.is_quantized:
        return tensor.detach().cpu().dequantize()
    # Resolve first, since torch's strided copy from a GPU would conjugate or negate twice.
    return tensor.detach().resolve_conj().resolve_neg().cpu()
