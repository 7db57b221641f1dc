"""Turns a list of tensors into spans, and hands each device's spans to its kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from ddpwatch import _native
from ddpwatch.compat import internals, subclasses
from ddpwatch.core.fingerprint import SPARSE, Sums
from ddpwatch.core.text import first_line
from ddpwatch.fingerprints import plain, reference
from ddpwatch.fingerprints.plain import UnreadableError, plain_tensors
from ddpwatch.fingerprints.spans import (
    DTYPE_OF_FORMAT,
    FORMAT_OF_DTYPE,
    OPAQUE,
    TENSORS,
    Kernel,
    Pending,
    Poll,
    Spans,
)

ReadsStrides = Callable[[Kernel, torch.device], bool]


def read(
    tensors: Sequence[torch.Tensor],
    kernel_for: Callable[[torch.device], Kernel],
    *,
    checksums: bool = False,
    reads_strides: ReadsStrides = lambda kernel, _: kernel.takes_strides,
) -> Pending:
    """Starts reading the tensors, with one call of each device's kernel if all are contiguous."""
    planner = _Planner(kernel_for, reads_strides, checksums)
    unreadable: dict[int, str] = {}
    with internals.without_overrides():
        others = TENSORS.add_spans(tensors, checksums, planner.spans_for)
    with torch.no_grad():
        for position in others:
            try:
                planner.add(position, tensors[position])
            except UnreadableError as error:
                unreadable[position] = str(error)
            except (RuntimeError, TypeError) as error:  # out of memory, or an operation torch lacks
                unreadable[position] = f"torch could not read it: {first_line(error)}"
    planner.launch()
    return Pending(len(tensors), planner.parts, unreadable)


class _Planner:
    """Sorts tensors into the reads that each device's kernel makes."""

    def __init__(
        self,
        kernel_for: Callable[[torch.device], Kernel],
        reads_strides: ReadsStrides,
        checksums: bool,
    ) -> None:
        self.parts: list[tuple[list[int], Poll]] = []
        self._kernel_for, self._reads_strides = kernel_for, reads_strides
        self._checksum = _native.CHECKSUM_REQUEST * checksums
        self._waiting: dict[tuple[torch.device, bool], Spans] = {}
        self._copied_bytes = 0

    def spans_for(self, device: torch.device, strided: bool) -> Spans | None:
        """Returns None if the device's kernel needs copies of tensors that are not contiguous."""
        if strided and not self._reads_strides(self._kernel_for(device), device):
            return None
        return self._spans_on(device, strided)

    def add(self, position: int, tensor: torch.Tensor) -> None:
        """Adds any tensor. Its parts follow each other, each from a multiple of SPAN_ALIGNMENT."""
        held = plain_tensors(tensor)
        parts = []
        for each in held:
            parts += self._parts_of(position, each)
        if len(held) > 1 and subclasses.holds_values(held[0], internals.local_tensor(tensor)):
            # A large scale beside the values would hide their drift.
            parts[1:] = [(part, OPAQUE) for part, _ in parts[1:]]
        checksum = self._checksum
        if checksum and sum(part.nbytes for part, _ in parts) <= _native.SCALAR_BYTES:
            checksum = 0
        offset = 0
        for part, number_format in parts:
            self._add_strided(position, part, offset, number_format + checksum)
            offset += part.nbytes + -part.nbytes % _native.SPAN_ALIGNMENT
        if len(parts) > len(held):  # torch made copies of a sparse or a quantized tensor.
            self._note_copy(offset)

    def _parts_of(self, position: int, tensor: torch.Tensor) -> list[tuple[torch.Tensor, int]]:
        """Returns the strided tensors that it consists of, each with its format."""
        if tensor.is_quantized:
            integers, scaling = _quantized_parts(tensor)
            return [(integers, FORMAT_OF_DTYPE[integers.dtype]), *((s, OPAQUE) for s in scaling)]
        if tensor.layout is torch.strided:
            return [(tensor, FORMAT_OF_DTYPE[tensor.dtype])]
        tensor = _coalesced(tensor)
        if self._checksum:
            return [(tensor.values(), FORMAT_OF_DTYPE[tensor.dtype]), (tensor.indices(), OPAQUE)]
        self.parts += [([position], sums.pack) for sums in _sparse_sketch(tensor)]
        return [(tensor.values(), OPAQUE), (tensor.indices(), OPAQUE)]

    def launch(self) -> None:
        for key, spans in list(self._waiting.items()):
            if spans.positions:
                self.parts.append((spans.positions, self._kernel_for(spans.device).read(spans)))
            del self._waiting[key]
        self._copied_bytes = 0

    def _add_strided(self, position: int, tensor: torch.Tensor, offset: int, request: int) -> None:
        if plain.is_flat(tensor):
            self._spans_on(tensor.device).add(position, tensor, offset, request)
            return
        for piece in plain.contiguous_copies(tensor):
            self._spans_on(piece.device).add(position, piece, offset, request)
            offset += piece.nbytes
            self._note_copy(piece.nbytes)

    def _note_copy(self, nbytes: int) -> None:
        """Launches once enough has been copied. That frees the copies, and bounds the memory."""
        self._copied_bytes += nbytes
        if self._copied_bytes >= plain.COPY_BYTES:
            self.launch()

    def _spans_on(self, device: torch.device, strided: bool = False) -> Spans:
        if (key := (device, strided)) not in self._waiting:
            self._waiting[key] = Spans(device)
        return self._waiting[key]


def _quantized_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Returns the stored integers, and the scales and zero points that turn them into values."""
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scaling = [tensor.q_scale(), tensor.q_zero_point()]
        return tensor.int_repr(), [torch.tensor(scaling, dtype=torch.float64, device="cpu")]
    return tensor.int_repr(), [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]


def _coalesced(tensor: torch.Tensor) -> torch.Tensor:
    """Returns one form for every sparse layout, and for every order of entries."""
    return (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()


def _sparse_sketch(tensor: torch.Tensor) -> Iterator[Sums]:
    """Yields the sketch of a coalesced tensor's dense form, so that other patterns compare."""
    yield Sums(flags=SPARSE)
    values, indices = tensor.values(), tensor.indices()
    if not values.numel():
        return
    dtype = DTYPE_OF_FORMAT[FORMAT_OF_DTYPE[values.dtype]]
    flat = values.resolve_conj().resolve_neg().contiguous().view(-1).view(dtype)
    entry_size = len(flat) // len(values)
    for begin in range(0, len(flat), reference.CHUNK_VALUES):
        chunk = flat[begin : begin + reference.CHUNK_VALUES]
        stored = torch.arange(begin, begin + len(chunk), device=flat.device)
        entry, dense_index = stored // entry_size, torch.zeros_like(stored)
        for size, coordinates in zip(tensor.shape, indices, strict=False):
            dense_index = dense_index * size + coordinates[entry]
        yield reference.sketch_values(chunk, dense_index * entry_size + stored % entry_size)
