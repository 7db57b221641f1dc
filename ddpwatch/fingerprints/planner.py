"""Turns a list of tensors into spans, and hands each device's spans to its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ddpwatch import _native
from ddpwatch.compat import internals, subclasses
from ddpwatch.core.text import first_line
from ddpwatch.fingerprints import composite, strided
from ddpwatch.fingerprints.batch import Pending
from ddpwatch.fingerprints.formats import FORMAT_OF_DTYPE, OPAQUE
from ddpwatch.fingerprints.plain import PLAIN_TYPES, UnreadableError, plain_tensors
from ddpwatch.fingerprints.spans import Kernel, Poll, Spans

_PLAIN_FORMATS = {
    dtype: code for dtype, code in FORMAT_OF_DTYPE.items() if not str(dtype).startswith("torch.q")
}
_SCALAR_BYTES = 8
"""A fingerprint gives the size of a scalar, such as Adam's `step`, so those always get one."""


def read(
    tensors: Sequence[torch.Tensor],
    kernel_for: Callable[[torch.device], Kernel],
    *,
    checksums: bool = False,
) -> Pending:
    """Starts reading the tensors, with one call of each device's kernel if all are contiguous."""
    planner = _Planner(kernel_for, checksums)
    unreadable: dict[int, str] = {}
    with torch.no_grad():
        for position in planner.add_ordinary(tensors):
            try:
                planner.add(position, tensors[position])
            except UnreadableError as error:
                unreadable[position] = str(error)
            except (RuntimeError, TypeError) as error:  # out of memory, or an operation torch lacks
                reason = first_line(error)
                unreadable[position] = f"torch could not read it: {reason}"
    planner.launch()
    return Pending(len(tensors), planner.parts, unreadable)


class _Planner:
    """Sorts tensors into the reads that each device's kernel makes."""

    def __init__(self, kernel_for: Callable[[torch.device], Kernel], checksums: bool) -> None:
        self.parts: list[tuple[list[int], Poll]] = []
        self._kernel_for = kernel_for
        self._checksum = _native.CHECKSUM_REQUEST * checksums
        self._waiting: dict[torch.device, Spans] = {}
        self._copied_bytes = 0

    def add_ordinary(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Adds the plain, contiguous tensors, and returns the positions of the others.

        This loop is most of a check's host time, so it calls nothing of ours for each tensor.
        """
        others = []
        spans = None
        checksum = self._checksum
        for position, tensor in enumerate(tensors):
            try:
                if (
                    type(tensor) in PLAIN_TYPES
                    and tensor.is_contiguous()
                    and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
                ):
                    dtype, nbytes, address = tensor.dtype, tensor.nbytes, tensor.data_ptr()
                    start = tensor.storage_offset() * dtype.itemsize
                    # Without memory (meta, or freed) the address is null plus the offset.
                    if address > start and start + nbytes <= tensor.untyped_storage().nbytes():
                        device = tensor.device
                        if spans is None or device != spans.device:
                            spans = self._spans_on(device)
                        request = _PLAIN_FORMATS[dtype] + checksum * (nbytes > _SCALAR_BYTES)
                        spans.table += (address, nbytes, 0, request)
                        spans.tensors.append(tensor)
                        spans.positions.append(position)
                        continue
            except (RuntimeError, KeyError):
                pass  # sparse, quantized or without storage: `add` knows what to do
            others.append(position)
        return others

    def add(self, position: int, tensor: torch.Tensor) -> None:
        """The parts of a tensor follow each other, each from a multiple of SPAN_ALIGNMENT."""
        held = plain_tensors(tensor)
        parts = []
        for plain in held:
            parts += self._parts_of(position, plain)
        if len(held) > 1 and subclasses.holds_values(held[0], internals.local_tensor(tensor)):
            # A large scale beside the values would hide their drift.
            parts[1:] = [(part, OPAQUE) for part, _ in parts[1:]]
        checksum = self._checksum
        if checksum and sum(part.nbytes for part, _ in parts) <= _SCALAR_BYTES:
            checksum = 0
        offset = 0
        for part, number_format in parts:
            self._add_strided(position, part, offset, number_format + checksum)
            offset += part.nbytes + -part.nbytes % _native.SPAN_ALIGNMENT
        if len(parts) > len(held):  # torch made copies of a sparse or a quantized tensor.
            self._note_copy(offset)

    def _parts_of(self, position: int, tensor: torch.Tensor) -> list[tuple[torch.Tensor, int]]:
        """Strided tensors, each with its format."""
        if tensor.is_quantized:
            integers, scaling = composite.quantized_parts(tensor)
            return [(integers, FORMAT_OF_DTYPE[integers.dtype]), *((s, OPAQUE) for s in scaling)]
        if tensor.layout is torch.strided:
            return [(tensor, FORMAT_OF_DTYPE[tensor.dtype])]
        tensor = composite.coalesced(tensor)
        if self._checksum:
            return [(tensor.values(), FORMAT_OF_DTYPE[tensor.dtype]), (tensor.indices(), OPAQUE)]
        self.parts += [([position], sums.pack) for sums in composite.sparse_sketch(tensor)]
        return [(tensor.values(), OPAQUE), (tensor.indices(), OPAQUE)]

    def launch(self) -> None:
        for device, spans in list(self._waiting.items()):
            if spans.positions:
                self.parts.append((spans.positions, self._kernel_for(device).read(spans)))
            del self._waiting[device]
        self._copied_bytes = 0

    def _add_strided(self, position: int, tensor: torch.Tensor, offset: int, request: int) -> None:
        if strided.is_flat(tensor):
            self._spans_on(tensor.device).add(position, tensor, offset, request)
            return
        for piece in strided.pieces(tensor):
            self._spans_on(piece.device).add(position, piece, offset, request)
            offset += piece.nbytes
            self._note_copy(piece.nbytes)

    def _note_copy(self, nbytes: int) -> None:
        """Launching lets go of the copies, which bounds the scratch memory."""
        self._copied_bytes += nbytes
        if self._copied_bytes >= strided.PIECE_BYTES:
            self.launch()

    def _spans_on(self, device: torch.device) -> Spans:
        if device not in self._waiting:
            self._waiting[device] = Spans(device)
        return self._waiting[device]
