"""Reads pieces of tensors at their places in the whole, so that their sums add up to its own.

An 8-byte word is hashed whole. If a cut goes through one, its parts travel as *edges* until they
can be joined.

Small pieces with the same shape, place and dtype are copied into one *stack*, a matrix with a row
for each. Casts, copies and the search for edges then happen once for the stack.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ddpwatch import _native
from ddpwatch.core.boxes import Box, cut_axes
from ddpwatch.core.fingerprint import EXACT_BYTES, RECORD_BYTES, UNIT_BYTES, Fingerprint, Sums
from ddpwatch.fingerprints import backends, cuda, plain, reading, reference
from ddpwatch.fingerprints.plain import UnreadableError
from ddpwatch.fingerprints.spans import FORMAT_OF_DTYPE, Pending, Poll, Spans, bytes_of

WORD_BYTES = 8

PartialSums = bytes
"""What a piece adds to its tensor's fingerprint: a record of `Sums`, and then its edges."""

Edges = Tensor
"""An int64 table on the CPU, with a column for each part of a word.

The rows are the position of its piece, the word's index in its tensor, the bytes of it that are
known (with zeros for the others), and the number of those bytes. `PartialSums` omit the first.
"""
_EDGE_BYTES = 3 * WORD_BYTES
_EDGES_AT_ONCE = 1 << 15
"""Tensors' edges are joined together until they are this many. More would outgrow the caches."""

_LONG_ROW = 64 << 10
"""A single row of this many bytes or more gets a span of its own for its aligned part."""
_SMALL_PIECE = 256 << 10
"""A CPU copies this many bytes in about the time that Python spends on a piece of its own."""


class Piece(NamedTuple):
    """One box of a tensor."""

    data: Tensor
    """A plain tensor of any shape, with the box's elements in row-major order."""
    box: Box
    whole: tuple[int, ...]
    dtype: torch.dtype
    """The data is read as if cast to this."""


def exact_part(sums: PartialSums) -> bytes:
    """Returns the bytes that are equal for pieces with the same data at the same place."""
    return sums[:EXACT_BYTES] + sums[RECORD_BYTES:]


def read_pieces(pieces: Sequence[Piece]) -> list[PartialSums]:
    """Returns each piece's sums. It waits for the devices."""
    cuda.refuse_capture()
    whole: dict[int, Tensor] = {}
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for position, (data, box, shape, dtype) in enumerate(pieces):
        if box.size == shape and dtype == data.dtype:
            whole[position] = data
        elif data.layout is not torch.strided or data.is_quantized:
            raise UnreadableError(
                "it is sparse or quantized, and so cannot be cast or read in pieces"
            )
        elif data.is_conj() or data.is_neg():
            alike[position].append(position)
        else:
            form = box.offset, box.size, shape, dtype, data.dtype, data.shape, data.device
            alike[form].append(position)
    reader, started = _PieceReader(len(pieces)), reading.start(list(whole.values()))
    for same in alike.values():
        height = _stack_height(first := pieces[same[0]])
        for begin in range(0, len(same), height):
            positions = same[begin : begin + height]
            reader.add(positions, first, _stacked([pieces[n].data for n in positions], first.dtype))
    batch = started.result()
    for reason in batch.unreadable.values():
        raise UnreadableError(reason)
    reader.parts.append((list(whole), lambda: batch.records))
    return reader.finish()


def read_stream(blocks: Iterable[Tensor], numel: int, dtype: torch.dtype) -> Fingerprint:
    """Returns the fingerprint of flat CPU tensors laid end to end, and cast to `dtype`."""
    reader = _PieceReader(1)
    piece = Piece(torch.empty(0, device="cpu"), Box.all_of([numel]), (numel,), dtype)
    reader.add([0], piece, ((block.to(dtype), True) for block in blocks))
    return join(reader.finish())


def join(parts: Sequence[PartialSums]) -> Fingerprint:
    """Returns a tensor's fingerprint, from the sums of pieces that hold each element once."""
    return join_each([parts])[0]


def join_each(tensors: Sequence[Sequence[PartialSums]]) -> list[Fingerprint]:
    """Does what `join` does for many tensors at once."""
    owners = [position for position, parts in enumerate(tensors) for _ in parts]
    parts = list(itertools.chain.from_iterable(tensors))
    shared, rest = _join_edges(_unpack_edges(tensors))
    if rest:
        raise ValueError("the pieces do not make up the tensor")
    records = b"".join([*shared.values(), *(part[:RECORD_BYTES] for part in parts)])
    totals, hashes, _ = _native.combine(len(tensors), [([*shared, *owners], records)])
    words = enumerate(memoryview(hashes).cast("Q"))
    return [Fingerprint.from_sums(each, Sums.unpack(totals, n)) for n, each in words]


def _stack_height(piece: Piece) -> int:
    """Returns how many pieces like this one to read together."""
    data = piece.data
    nbytes = data.numel() * max(data.itemsize, piece.dtype.itemsize)
    copied_anyway = piece.dtype != data.dtype or not data.is_contiguous()
    if not nbytes or (nbytes > _SMALL_PIECE and not copied_anyway):
        return 1
    return max(plain.COPY_BYTES // 2 // nbytes, 1)  # A stack and its cast exist at the same time.


def _stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[tuple[Tensor, bool]]:
    """Yields flat tensors, each with whether it is a copy: one stack, or the parts of one piece."""
    data = tensors[0]
    if len(tensors) > 1:
        bits = plain.INTEGERS.get(data.itemsize, data.dtype)
        together = torch.cat if data.dim() else torch.stack
        stack = together([each.view(bits) for each in tensors]).reshape(-1)
        yield stack.view(data.dtype).to(dtype), True
    elif not plain.is_flat(data):
        for copy in plain.contiguous_copies(data):
            yield copy.view(-1).view(data.dtype).to(dtype), True
    elif dtype != data.dtype:
        step = plain.COPY_BYTES // max(data.itemsize, dtype.itemsize)
        yield from ((chunk.to(dtype), True) for chunk in data.view(-1).split(step))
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


class _PartsOfWords(NamedTuple):
    """The same bytes of evenly spaced words, in each piece of a stack."""

    positions: Sequence[int]
    known: Tensor
    """The bytes by piece and word, on the piece's device."""
    offset: int
    """The place of the first byte in its tensor."""
    pitch: int


class _PieceReader:
    """Turns stacks into spans, and launches them before their copies pile up."""

    def __init__(self, count: int) -> None:
        self.parts: list[tuple[list[int], Poll]] = []
        self._count = count
        self._waiting: dict[tuple[torch.device, bool], Spans] = {}
        self._edges: list[_PartsOfWords] = []
        self._copied_bytes = 0

    def add(
        self, positions: Sequence[int], piece: Piece, chunks: Iterable[tuple[Tensor, bool]]
    ) -> None:
        """Adds the pieces at these positions, all of which are like `piece`."""
        done, size = 0, piece.dtype.itemsize
        nbytes, request = math.prod(piece.whole) * size, FORMAT_OF_DTYPE[piece.dtype]
        for chunk, copied in (each for each in chunks if len(each[0])):
            stack, at = bytes_of(chunk).view(len(positions), -1), 0
            for box in piece.box.window(done, done + len(chunk) // len(positions)):
                for start, rows, length, pitch in _row_sets(box, piece.whole):
                    data = stack.narrow(1, at, rows * length * size)
                    self._add_rows(positions, data, start * size, request, rows, pitch * size)
                    at += rows * length * size
                    if (start + (rows - 1) * pitch + length) * size == nbytes:
                        self._add_padding(positions, nbytes)
                done += box.numel
            self._copied_bytes += chunk.nbytes * copied
            if self._copied_bytes >= plain.COPY_BYTES:
                self._launch()

    def finish(self) -> list[PartialSums]:
        self._launch()
        shared, rest = _join_edges(_fetch_edges(self._edges))
        settled = b"".join(shared.values())
        records = Pending(self._count, [*self.parts, (list(shared), lambda: settled)], {}).result()
        starts = range(0, self._count * RECORD_BYTES, RECORD_BYTES)
        found = [records.records[start : start + RECORD_BYTES] for start in starts]
        for position, edges in rest.items():
            found[position] += edges
        return found

    def _add_rows(
        self, positions: Sequence[int], data: Tensor, at: int, request: int, rows: int, pitch: int
    ) -> None:
        """`at` is the place of the first byte in its tensor."""
        row_bytes = data.shape[1] // rows
        if row_bytes < (_LONG_ROW if rows == 1 else _native.LONGEST_ROW):
            self._add_short_rows(positions, data, at, request, row_bytes, pitch)
            return
        for row in data.split(row_bytes, 1) if rows > 1 else [data]:
            head = -at % _native.SPAN_ALIGNMENT
            tail = row_bytes - (row_bytes - head) % UNIT_BYTES
            self._add_spans(positions, row[:, head:tail], at + head, request, ())
            for begin, end in ((0, head), (tail, row_bytes)):
                if begin < end:
                    self._add_rows(positions, row[:, begin:end], at + begin, request, 1, 0)
            at += pitch

    def _add_short_rows(
        self, positions: Sequence[int], data: Tensor, at: int, request: int, width: int, pitch: int
    ) -> None:
        if backends.rows_kernel_for(data.device) is None:
            # The stride keeps each copy within the bound on scratch memory.
            stride = plain.COPY_BYTES // width
            for number, part in enumerate(data.split(stride * width, 1)):
                start = at + number * stride * pitch
                self._add_short_rows(positions, part.cpu(), start, request, width, pitch)
                self._launch()
            return
        self._add_spans(positions, data, at, request, (width, pitch))
        self._edges += _edges_of_rows(positions, data, at, width, pitch)

    def _add_spans(
        self, positions: Sequence[int], data: Tensor, at: int, request: int, rows: tuple[int, ...]
    ) -> None:
        spans = self._waiting.setdefault((data.device, bool(rows)), Spans(data.device))
        for position, own in zip(positions, data.unbind(), strict=True):
            spans.add(position, own, at, request)
        spans.rows += rows * len(positions)

    def _add_padding(self, positions: Sequence[int], end: int) -> None:
        """Adds the zeros that follow a tensor's last byte."""
        while end % UNIT_BYTES:
            count = WORD_BYTES - end % WORD_BYTES
            zeros = torch.zeros(len(positions), 1, count, dtype=torch.uint8, device="cpu")
            self._edges.append(_PartsOfWords(positions, zeros, end, 0))
            end += count

    def _launch(self) -> None:
        for (device, with_rows), spans in self._waiting.items():
            kernel = with_rows and backends.rows_kernel_for(device)
            self.parts.append(
                (spans.positions, (kernel or backends.kernel_for(device)).read(spans))
            )
        self._waiting, self._copied_bytes = {}, 0


def _edges_of_rows(
    positions: Sequence[int], data: Tensor, offset: int, row_bytes: int, pitch: int
) -> Iterator[_PartsOfWords]:
    """Yields the partial words that a kernel leaves out of a span with rows."""
    # Rows that are this far apart begin at the same place in a word.
    period = next(n for n in (1, 2, 4, 8) if n * pitch % WORD_BYTES == 0)
    for first in range(min(period, data.shape[1] // row_bytes)):
        start = offset + first * pitch
        head = min(-start % WORD_BYTES, row_bytes)
        tail = (row_bytes - head) % WORD_BYTES
        for at, count in ((0, head), (row_bytes - tail, tail)):
            if count:
                known = data.view(len(positions), -1, row_bytes)[:, first::period, at : at + count]
                # A view would keep the whole stack alive.
                known = known.clone(memory_format=torch.contiguous_format)
                yield _PartsOfWords(positions, known, start + at, period * pitch)


def _fetch_edges(found: Sequence[_PartsOfWords]) -> Iterator[Edges]:
    """Yields the edges of each stack. One copy for each device brings them to the host."""
    by_stack: dict[int, list[_PartsOfWords]] = defaultdict(list)
    for device in {each.known.device for each in found}:
        own = [each for each in found if each.known.device == device]
        fetched = torch.cat([each.known.view(-1) for each in own]).cpu()
        for each, known in zip(own, fetched.split([e.known.numel() for e in own]), strict=True):
            by_stack[each.positions[0]].append(each._replace(known=known.view(each.known.shape)))
    for parts in by_stack.values():
        yield torch.cat(list(map(_as_edges, parts)), dim=1)


def _as_edges(parts: _PartsOfWords) -> Edges:
    (pieces, words, count), (index, place) = parts.known.shape, divmod(parts.offset, WORD_BYTES)
    table = torch.zeros(4, pieces, words, dtype=torch.int64, device="cpu")
    table[0] = torch.tensor(parts.positions, device="cpu")[:, None]
    table[1] = index + torch.arange(words, device="cpu") * (parts.pitch // WORD_BYTES)
    table[2, ..., None].view(torch.uint8)[..., place : place + count] = parts.known
    table[3] = count
    return table.view(4, -1)


def _unpack_edges(tensors: Sequence[Sequence[PartialSums]]) -> Iterator[Edges]:
    """Yields the edges of a few whole tensors at a time."""
    packed, counts = bytearray(), []
    for position, parts in enumerate(tensors):
        if edges := b"".join([part[RECORD_BYTES:] for part in parts]):
            packed += edges
            counts.append((position, len(edges) // _EDGE_BYTES))
        if len(packed) >= _EDGES_AT_ONCE * _EDGE_BYTES or (packed and position == len(tensors) - 1):
            positions, repeats = torch.tensor(counts, device="cpu").T
            rest = torch.frombuffer(packed, dtype=torch.int64).view(-1, 3).T
            yield torch.cat([positions.repeat_interleave(repeats)[None], rest])
            packed, counts = bytearray(), []


def _join_edges(tables: Iterable[Edges]) -> tuple[dict[int, bytes], dict[int, bytes]]:
    """Returns by position a record of the complete words, and the other edges, packed in order.

    Each table must have all the edges of its positions.
    """
    records: dict[int, bytes] = {}
    rest: dict[int, bytes] = {}
    for positions, indices, known, counts in tables:
        words = int(indices.max()) + 1
        keys, which = (positions * words + indices).unique(return_inverse=True)
        # The parts of a word have no byte in common, so adding them joins them.
        added = (torch.zeros_like(keys).index_add_(0, which, each) for each in (known, counts))
        joined = torch.stack([keys // words, keys % words, *added])
        complete = joined[3] == WORD_BYTES
        if whole_words := int(complete.sum()):
            records |= _hash_words(joined[:, complete])
        if whole_words < len(keys):
            rest |= _pack_edges(joined[:, ~complete] if whole_words else joined)
    return records, rest


def _hash_words(words: Edges) -> dict[int, bytes]:
    """Does what `reference.hash_words` does, for each position."""
    positions, which = words[0].unique_consecutive(return_inverse=True)
    mixed = reference.mix(words[2] + reference.key(words[1]))
    totals, moments = (
        torch.zeros_like(positions).index_add_(0, which, terms).tolist()
        for terms in (mixed, mixed * (words[1] // 2))
    )
    sums = zip(positions.tolist(), totals, moments, strict=True)
    return {n: Sums(total % 2**64, moment % 2**64).pack() for n, total, moment in sums}


def _pack_edges(edges: Edges) -> dict[int, bytes]:
    positions, counts = edges[0].unique_consecutive(return_counts=True)
    rest = edges[1:].T.contiguous()
    packed = ctypes.string_at(rest.data_ptr(), rest.nbytes)
    bounds = itertools.pairwise([0, *(counts.cumsum(0) * _EDGE_BYTES).tolist()])
    return {n: packed[a:b] for n, (a, b) in zip(positions.tolist(), bounds, strict=True)}
