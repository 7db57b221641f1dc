"""Reads pieces of tensors at their places in the whole, so that their sums add up to its own.

An 8-byte word is hashed whole. If a cut goes through one, its parts travel as *edges* until they
can be joined.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddpwatch import _native
from ddpwatch.core.boxes import Box, cut_axes
from ddpwatch.core.fingerprint import EXACT_BYTES, RECORD_BYTES, UNIT_BYTES, Fingerprint, Sums
from ddpwatch.fingerprints import backends, cuda, plain, reading, reference
from ddpwatch.fingerprints.plain import UnreadableError
from ddpwatch.fingerprints.spans import FORMAT_OF_DTYPE, Pending, Poll, Spans, bytes_of

WORD_BYTES = 8

Edges = Tensor
"""An int64 table on the CPU, with a row for each part of a word.

The columns are the word's index in its tensor, the bytes of it that are known (with zeros for the
others), and the number of those bytes.
"""

_LONG_ROW = 64 << 10
"""A single row of this many bytes or more gets a span of its own for its aligned part."""


@dataclass(frozen=True)
class Piece:
    """One box of a tensor."""

    data: Tensor
    """A plain tensor of any shape, with the box's elements in row-major order."""
    box: Box
    whole: tuple[int, ...]
    dtype: torch.dtype
    """The data is read as if cast to this."""


@dataclass(frozen=True)
class PartialSums:
    """What a piece adds to the fingerprint of its tensor."""

    record: bytes
    edges: bytes = b""
    """The parts of words that it shares with other pieces."""

    @property
    def exact(self) -> bytes:
        """The bytes that are equal for pieces with the same data at the same place."""
        return self.record[:EXACT_BYTES] + self.edges


def read_pieces(pieces: Sequence[Piece]) -> list[PartialSums]:
    """Returns each piece's sums. It waits for the devices."""
    cuda.refuse_capture()
    reader = _PieceReader(len(pieces))
    # Only as a whole can a sparse or a quantized tensor be read.
    whole = {n: p.data for n, p in enumerate(pieces) if p.box.size == p.whole and not _is_cast(p)}
    batch = reading.start(list(whole.values())).result()
    for reason in batch.unreadable.values():
        raise UnreadableError(reason)
    reader.parts.append((list(whole), lambda: batch.records))
    for position, piece in enumerate(pieces):
        if position not in whole:
            reader.add(position, piece, _contiguous(piece))
    return reader.finish()


def read_stream(blocks: Iterable[Tensor], numel: int, dtype: torch.dtype) -> Fingerprint:
    """Returns the fingerprint of flat CPU tensors laid end to end, and cast to `dtype`."""
    reader = _PieceReader(1)
    piece = Piece(torch.empty(0, device="cpu"), Box.all_of([numel]), (numel,), dtype)
    reader.add(0, piece, ((block.to(dtype), True) for block in blocks))
    return join(reader.finish())


def join(parts: Sequence[PartialSums]) -> Fingerprint:
    """Returns a tensor's fingerprint, from the sums of pieces that hold each element once."""
    shared, rest = _join_edges([_unpack_edges(part.edges) for part in parts if part.edges])
    if rest:
        raise ValueError("the pieces do not make up the tensor")
    records = b"".join([shared.pack(), *(part.record for part in parts)])
    total, (tensor_hash,), _ = _native.combine(1, [([0] * (len(parts) + 1), records)])
    return Fingerprint.from_sums(tensor_hash, Sums.unpack(total, 0))


def _is_cast(piece: Piece) -> bool:
    return piece.dtype != piece.data.dtype


def _contiguous(piece: Piece) -> Iterator[tuple[Tensor, bool]]:
    """Yields the piece as consecutive flat tensors, each with whether it is a copy."""
    data = piece.data
    if data.layout is not torch.strided or data.is_quantized:
        raise UnreadableError("it is sparse or quantized, and so cannot be cast or read in pieces")
    if not plain.is_flat(data):
        for copy in plain.contiguous_copies(data):
            yield copy.view(-1).view(data.dtype).to(piece.dtype), True
    elif _is_cast(piece):
        step = plain.COPY_BYTES // max(data.itemsize, piece.dtype.itemsize)
        yield from ((chunk.to(piece.dtype), True) for chunk in data.view(-1).split(step))
    else:
        yield data.view(-1), False


def _row_sets(box: Box, whole: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """Yields the box as sets of evenly spaced rows: start, count, length and pitch, in elements."""
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    start = sum(offset * stride for offset, stride in zip(box.offset, strides, strict=True))
    cut = cut_axes(whole, [box])
    last = cut[-1] if cut else 0
    outer = cut[-2] if len(cut) > 1 else 0
    rows, length = math.prod(box.size[outer:last]), math.prod(box.size[last:])
    for index in itertools.product(*map(range, box.size[:outer])):
        shift = sum(n * stride for n, stride in zip(index, strides, strict=False))
        yield start + shift, rows, length, math.prod(whole[last:])


class _PieceReader:
    """Turns pieces into spans, and launches them before their copies pile up."""

    def __init__(self, count: int) -> None:
        self.parts: list[tuple[list[int], Poll]] = []
        self._count = count
        self._waiting: dict[tuple[torch.device, bool], Spans] = {}
        self._edges: dict[int, list[Edges]] = defaultdict(list)
        self._copied_bytes = 0

    def add(self, position: int, piece: Piece, chunks: Iterable[tuple[Tensor, bool]]) -> None:
        done, size = 0, piece.dtype.itemsize
        nbytes, request = math.prod(piece.whole) * size, FORMAT_OF_DTYPE[piece.dtype]
        for chunk, copied in chunks:
            for box in piece.box.window(done, done + len(chunk)):
                for start, rows, length, pitch in _row_sets(box, piece.whole):
                    data, chunk = bytes_of(chunk[: rows * length]), chunk[rows * length :]
                    self._add_rows(position, data, start * size, request, rows, pitch * size)
                    if (start + (rows - 1) * pitch + length) * size == nbytes:
                        self._edges[position] += _edges_of_padding(nbytes)
                done += box.numel
                self._copied_bytes += box.numel * size * copied
            if self._copied_bytes >= plain.COPY_BYTES:
                self._launch()

    def finish(self) -> list[PartialSums]:
        self._launch()
        shared = {position: _join_edges(found) for position, found in self._edges.items()}
        settled = b"".join(sums.pack() for sums, _ in shared.values())
        records = Pending(self._count, [*self.parts, (list(shared), lambda: settled)], {}).result()
        return [
            PartialSums(
                records.records[position * RECORD_BYTES : (position + 1) * RECORD_BYTES],
                shared[position][1] if position in shared else b"",
            )
            for position in range(self._count)
        ]

    def _add_rows(
        self, position: int, data: Tensor, offset: int, request: int, rows: int, pitch: int
    ) -> None:
        row_bytes = len(data) // rows
        if row_bytes < (_LONG_ROW if rows == 1 else _native.LONGEST_ROW):
            self._add_short_rows(position, data, offset, request, row_bytes, pitch)
            return
        for row in data.split(row_bytes) if rows > 1 else [data]:
            head = -offset % _native.SPAN_ALIGNMENT
            tail = row_bytes - (row_bytes - head) % UNIT_BYTES
            self._spans(row.device, False).add(position, row[head:tail], offset + head, request)
            for begin, end in ((0, head), (tail, row_bytes)):
                if begin < end:
                    self._add_rows(position, row[begin:end], offset + begin, request, 1, 0)
            offset += pitch

    def _add_short_rows(
        self, position: int, data: Tensor, offset: int, request: int, row_bytes: int, pitch: int
    ) -> None:
        if backends.rows_kernel_for(data.device) is None:
            # The stride keeps each copy within the bound on scratch memory.
            stride = plain.COPY_BYTES // row_bytes
            for number, part in enumerate(data.split(stride * row_bytes)):
                start = offset + number * stride * pitch
                self._add_short_rows(position, part.cpu(), start, request, row_bytes, pitch)
                self._launch()
            return
        spans = self._spans(data.device, True)
        spans.add(position, data, offset, request)
        spans.rows += row_bytes, pitch
        self._edges[position] += _edges_of_rows(data, offset, row_bytes, pitch)

    def _spans(self, device: torch.device, with_rows: bool) -> Spans:
        return self._waiting.setdefault((device, with_rows), Spans(device))

    def _launch(self) -> None:
        for (device, with_rows), spans in self._waiting.items():
            kernel = with_rows and backends.rows_kernel_for(device)
            self.parts.append(
                (spans.positions, (kernel or backends.kernel_for(device)).read(spans))
            )
        self._waiting, self._copied_bytes = {}, 0


def _edges_of_rows(data: Tensor, offset: int, row_bytes: int, pitch: int) -> Iterator[Edges]:
    """Yields the partial words that a kernel leaves out of a span with rows."""
    rows = data.view(-1, row_bytes)
    # Rows that are this far apart begin at the same place in a word.
    period = next(n for n in (1, 2, 4, 8) if n * pitch % WORD_BYTES == 0)
    for first in range(min(period, len(rows))):
        start = offset + first * pitch
        head = min(-start % WORD_BYTES, row_bytes)
        tail = (row_bytes - head) % WORD_BYTES
        for at, count in ((0, head), (row_bytes - tail, tail)):
            if count:
                known = rows[first::period, at : at + count].cpu()
                index, place = divmod(start + at, WORD_BYTES)
                words = known.new_zeros(len(known), WORD_BYTES)
                words[:, place : place + count] = known
                indices = torch.arange(len(known), device="cpu") * (period * pitch // WORD_BYTES)
                counts = torch.full_like(indices, count)
                yield torch.stack([index + indices, words.view(torch.int64)[:, 0], counts], dim=1)


def _edges_of_padding(nbytes: int) -> Iterator[Edges]:
    """Yields the zeros that follow a tensor's last byte."""
    if padding := -nbytes % UNIT_BYTES:
        counts = filter(None, (padding % WORD_BYTES, padding // WORD_BYTES * WORD_BYTES))
        words = [[nbytes // WORD_BYTES + n, 0, count] for n, count in enumerate(counts)]
        yield torch.tensor(words, device="cpu")


def _join_edges(edges: Sequence[Edges]) -> tuple[Sums, bytes]:
    """Returns the sums of the words that are complete, and the rest, packed in order."""
    if not edges:
        return Sums(), b""
    found = torch.cat(list(edges))
    indices, which = found[:, 0].unique(return_inverse=True)
    # The parts of a word have no byte in common, so adding them joins them.
    joined = found.new_zeros(len(indices), 3).index_add_(0, which, found)
    joined[:, 0] = indices
    complete = joined[:, 2] == WORD_BYTES
    rest = joined[~complete]
    packed = ctypes.string_at(rest.data_ptr(), rest.nbytes)
    return reference.hash_words(joined[complete, 1], indices[complete]), packed


def _unpack_edges(packed: bytes) -> Edges:
    return torch.frombuffer(bytearray(packed), dtype=torch.int64).view(-1, 3)
