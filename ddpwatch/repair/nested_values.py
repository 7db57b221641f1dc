"""Broadcasts nested values as JSON, with their tensors sent alongside. Nothing is pickled."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.core.text import dtype_name
from ddpwatch.transport.collectives import GroupBroadcast

_SEQUENCES = {"list": list, "tuple": tuple}


class Values(NamedTuple):
    """One rank's side of one broadcast."""

    own: Mapping[str, Any]
    """On a receiver, the tensors in here that fit are overwritten in place."""
    like: Mapping[str, Tensor]
    """By name, the parameter after which a receiver makes a tensor that it lacks."""
    store: Callable[[dict[str, Any]], None] = lambda _: None
    """A receiver calls this with the source's values."""


def is_copyable(value: object) -> bool:
    if isinstance(value, Tensor):
        local = internals.local_tensor(value)
        plain = type(local) in (Tensor, torch.nn.Parameter) and local.layout == torch.strided
        return plain and not (local.is_meta or local.is_quantized or local.is_nested)
    if type(value) in (list, tuple):
        return all(map(is_copyable, value))  # type: ignore[call-overload]
    if isinstance(value, dict):
        return all(type(key) in (int, str) and is_copyable(item) for key, item in value.items())
    return value is None or isinstance(value, bool | int | float | str)


def broadcast_values(broadcast: GroupBroadcast, collect: Callable[[], Values]) -> Exception | None:
    """Copies the source's values to the other ranks. Returns this rank's error, if it met one.

    A rank that fails still makes every collective. A source that fails sends no values.
    """
    return _send(broadcast, collect) if broadcast.sending else _receive(broadcast, collect)


def _send(broadcast: GroupBroadcast, collect: Callable[[], Values]) -> Exception | None:
    try:
        own = dict(collect().own)
        tensors = list(_local_tensors(own))
        described = {name: _describe(value) for name, value in own.items()}
        header = json.dumps([described, [tensor.nbytes for tensor in tensors]])
    except Exception as error:
        broadcast.data(b"[{}, []]")
        return error
    broadcast.data(header.encode())
    for tensor in tensors:
        broadcast.tensor(tensor)
    return None


def _receive(broadcast: GroupBroadcast, collect: Callable[[], Values]) -> Exception | None:
    described, sizes = json.loads(broadcast.data(b""))
    try:
        own, like, store = collect()
        theirs = {n: _build(node, own.get(n), like.get(n)) for n, node in described.items()}
        tensors = list(_local_tensors(theirs))
    except Exception as error:
        for nbytes in sizes:
            broadcast.discard(nbytes)
        return error
    for tensor in tensors:
        broadcast.tensor(tensor)
    try:
        store(theirs)
    except Exception as error:
        return error
    return None


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        local = internals.local_tensor(value)
        dtype = dtype_name(local.dtype)
        return ["tensor", [dtype, list(local.shape), local.is_cpu, local is not value]]
    if isinstance(value, dict):
        return ["dict", [[key, _describe(item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return [type(value).__name__, [_describe(item) for item in value]]
    return ["scalar", value]


def _build(node: Any, own: Any, like: Tensor | None) -> Any:
    """Rebuilds what `_describe` described. Its tensors have yet to receive their values."""
    kind, content = node
    if kind == "tensor":
        return _tensor(content, own, like)
    if kind == "dict":
        own = own if isinstance(own, dict) else {}
        return {key: _build(item, own.get(key), like) for key, item in content}
    if kind in _SEQUENCES:
        own = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        return _SEQUENCES[kind](_build(item, own.get(i), like) for i, item in enumerate(content))
    return content


def _tensor(description: Any, own: Any, like: Tensor | None) -> Tensor:
    name, shape, on_cpu, distributed = description
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"ddpwatch: the source holds a dtype that this torch lacks: {name!r:.40}")
    if isinstance(own, Tensor) and is_copyable(own):
        local = internals.local_tensor(own)
        if local.dtype == dtype and list(local.shape) == shape:
            return own
    device = torch.device("cpu") if on_cpu or like is None else like.device
    if like is not None and like.device == device:
        local = internals.local_tensor(like)
        if list(local.shape) == shape and distributed == (local is not like):
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
    return torch.empty(shape, dtype=dtype, device=device)


def _local_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield internals.local_tensor(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _local_tensors(item)
