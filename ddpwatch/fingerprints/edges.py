"""The words that a cut goes through. A word is hashed whole, so its parts have to meet."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ddpwatch.core.sums import UNIT_BYTES, Sums
from ddpwatch.fingerprints import reference

WORD_BYTES = 8

Edges = Tensor
"""int64, on the CPU. Each row has a word's index in its tensor, the bytes of it that are known with
zeros for the others, and the number of those known."""


def of_rows(data: Tensor, offset: int, row_bytes: int, pitch: int) -> Iterator[Edges]:
    """What a kernel leaves out of a span with rows, whose bytes are `data`."""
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


def of_padding(nbytes: int) -> Iterator[Edges]:
    """The zeros that follow a tensor's last byte."""
    if padding := -nbytes % UNIT_BYTES:
        counts = filter(None, (padding % WORD_BYTES, padding // WORD_BYTES * WORD_BYTES))
        words = [[nbytes // WORD_BYTES + n, 0, count] for n, count in enumerate(counts)]
        yield torch.tensor(words, device="cpu")


def settle(edges: Sequence[Edges]) -> tuple[Sums, bytes]:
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


def unpack(packed: bytes) -> Edges:
    return torch.frombuffer(bytearray(packed), dtype=torch.int64).view(-1, 3)
