"""Finds the plain, contiguous memory behind a tensor, or says why it cannot be read."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ddpwatch.compat import internals, subclasses

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

LAZY = "it belongs to a lazy module that has not run yet"

# torch gives these an element size of one byte.
_VALUES_PER_BYTE = {"torch.quint4x2": 2, "torch.quint2x4": 4}

COPY_BYTES = 8 << 20
"""The most that is copied at a time, which bounds the scratch memory."""
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By size in bytes. Integers copy bit for bit, and every device can copy them."""


class UnreadableError(Exception):
    """A tensor cannot be read. The message is the reason, worded to follow "not compared:"."""


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the local data as detached tensors: one, unless a wrapper subclass holds several."""
    if not isinstance(tensor, torch.Tensor):
        raise UnreadableError(f"it is a {type(tensor).__name__}, not a tensor")
    if type(tensor) in PLAIN_TYPES:
        return [_plain_tensor(tensor)]
    tensor = internals.completed(internals.local_tensor(tensor))
    return list(map(_plain_tensor, subclasses.inner_tensors(tensor).values() or [tensor]))


def _plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns it detached. Raises UnreadableError if its memory must not be read."""
    if torch.nn.parameter.is_lazy(tensor):
        raise UnreadableError(LAZY)
    if tensor.is_nested:
        raise UnreadableError("it is a nested tensor")
    if subclasses.dispatches(tensor):
        raise UnreadableError(
            f"the subclass {type(tensor).__name__} does not list its data in __tensor_flatten__"
        )
    if tensor.is_meta:
        raise UnreadableError("it is on the meta device and has no data")
    if tensor.is_mkldnn:
        raise UnreadableError("it has the opaque mkldnn layout")
    if tensor.layout is not torch.strided:
        return tensor.detach()
    # Checked first: torch itself may crash on, or refuse, a view of freed storage.
    _check_storage(tensor)
    if type(tensor) not in PLAIN_TYPES:
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
    return tensor.detach()


def _check_storage(tensor: torch.Tensor) -> None:
    if not (reach := tensor.numel()):
        return
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        reach = 1 + sum((size - 1) * step for size, step in steps)
    needed = (tensor.storage_offset() + reach) * tensor.element_size()
    held = tensor.untyped_storage().nbytes()
    if held < needed and held < needed // _VALUES_PER_BYTE.get(str(tensor.dtype), 1):
        raise UnreadableError("its storage was freed or shrunk")
    if not tensor.data_ptr():
        raise UnreadableError("it has no memory behind it")


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values as they are, in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def contiguous_copies(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the elements' bits in row-major order, COPY_BYTES at a time."""
    dtype = tensor.dtype
    if not (tensor.is_conj() or tensor.is_neg()):
        tensor = tensor.view(INTEGERS.get(dtype.itemsize, dtype))
        if tensor.nbytes <= COPY_BYTES:  # such as a channels-last weight
            yield tensor.contiguous()
            return
    step = COPY_BYTES // dtype.itemsize
    for begin in range(0, tensor.numel(), step):
        piece = tensor.new_empty(min(step, tensor.numel() - begin))
        _copy_range(tensor, begin, piece)
        yield piece


def _copy_range(source: torch.Tensor, begin: int, out: torch.Tensor) -> None:
    """Fills `out` from flat index `begin` on: the end of a row, whole rows, the start of a row."""
    if len(out) == source.numel():
        out.view(source.shape).copy_(source)
        return
    row_size = source.numel() // len(source)
    while len(out):
        row, within = divmod(begin, row_size)
        if within or len(out) < row_size:
            count = min(len(out), row_size - within)
            _copy_range(source[row], within, out[:count])
        else:
            count = len(out) // row_size * row_size
            _copy_range(source[row : row + count // row_size], 0, out[:count])
        begin, out = begin + count, out[count:]
