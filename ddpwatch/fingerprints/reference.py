"""The fingerprint in plain torch: what the kernels are tested against.

torch has little arithmetic for uint64, so words are int64, whose sums and products wrap alike.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ddpwatch import _native
from ddpwatch.core.fingerprint import BUCKETS, CHECKSUM_ONLY, NON_FINITE, NON_ZERO, UNIT_BYTES, Sums
from ddpwatch.fingerprints.spans import DTYPE_OF_FORMAT, OPAQUE, Kernel, Poll, Spans, bytes_of

MULTIPLIER = 0xD256D193
KEY_STEP = 0x9E3779B97F4A7C15
ROW_SEED = 0xA54FF53A5F1D36F1
RUN_SEED = 0x3C6EF372FE94F82B
RUN_VALUES = BUCKETS * BUCKETS
WORD_SEED = 0x510E527FADE682D1
BLOCK_SEED = 0x9B05688C2B3E6C1F
BLOCK_WORDS = 512

CHUNK_VALUES = 1 << 17
"""The values that are read at a time. Each costs about 100 bytes of temporaries."""

_LOW_HALF = 2**32 - 1


def _int64(unsigned: int) -> int:
    return (unsigned + 2**63) % 2**64 - 2**63


def mix(words: torch.Tensor) -> torch.Tensor:
    high, low = words >> 32 & _LOW_HALF, words & _LOW_HALF
    for _ in range(4):
        product = low * MULTIPLIER
        high, low = product & _LOW_HALF, (product >> 32 & _LOW_HALF) ^ high
    return low << 32 | high


def key(indices: torch.Tensor) -> torch.Tensor:
    return (indices + 1) * _int64(KEY_STEP)


def _words(data: torch.Tensor, offset: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the data's words, padded to whole units, and their indices in the tensor."""
    padding = data.new_zeros(-len(data) % UNIT_BYTES)
    words = torch.cat([data, padding]).view(torch.int64)
    return words, torch.arange(len(words), device=data.device) + offset // 8


def checksum_bytes(data: torch.Tensor, offset: int, non_zero: bool) -> Sums:
    words, indices = _words(data, offset)
    keys = mix(key(indices % BLOCK_WORDS) + _int64(WORD_SEED))
    weights = mix(key(indices // BLOCK_WORDS) + _int64(BLOCK_SEED)) | 1
    low, high = (words + keys) & _LOW_HALF, ((words >> 32) + (keys >> 32)) & _LOW_HALF
    total = int((low * high * weights).sum()) % 2**64
    return Sums(total, nbytes=len(data), flags=CHECKSUM_ONLY | NON_ZERO * non_zero)


def hash_bytes(data: torch.Tensor, offset: int) -> Sums:
    """Returns the hash's and the locator's sums over uint8 `data`, at `offset` in its tensor."""
    words, indices = _words(data, offset)
    return hash_words(words, indices)._replace(parity=_parity(words), nbytes=len(data))


def hash_words(words: torch.Tensor, indices: torch.Tensor) -> Sums:
    """Returns what these words of a tensor add to its hash and its moment."""
    mixed = mix(words + key(indices))
    return Sums(int(mixed.sum()) % 2**64, int((mixed * (indices // 2)).sum()) % 2**64)


def _parity(words: torch.Tensor) -> int:
    units = words.view(-1, 2)
    while len(units) > 1:  # torch has no XOR reduction
        half = len(units) // 2
        units = torch.cat([units[:half] ^ units[half : 2 * half], units[2 * half :]])
    low, high = (word % 2**64 for word in units[0].tolist())
    return int(high << 64 | low)


def sketch_values(values: torch.Tensor, indices: torch.Tensor) -> Sums:
    """Returns the sketch of real `values`, found at these flat `indices` of their tensor."""
    run, row, column = indices // RUN_VALUES, indices // BUCKETS % BUCKETS, indices % BUCKETS
    slot = column ^ (row % 8 * 4) ^ (row // 8)
    row_bits = mix(key(torch.arange(BUCKETS, device=row.device)) + _int64(ROW_SEED))[row]
    run_bits = mix(key(run) + _int64(RUN_SEED))
    sign = 1 - 2 * ((row_bits >> column ^ run_bits >> slot) & 1)
    bucket = slot ^ (run_bits >> 32) % BUCKETS

    values = values.double()
    finite = values.isfinite()
    sketch = values.new_zeros(BUCKETS).index_add_(0, bucket, values.where(finite, 0.0) * sign)
    return Sums(flags=0 if finite.all() else NON_FINITE, sketch=tuple(sketch.tolist()))


def _read_span(tensor: torch.Tensor, offset: int, request: int) -> Iterator[Sums]:
    if not tensor.numel():
        return
    number_format = request & ~_native.CHECKSUM_REQUEST
    dtype = DTYPE_OF_FORMAT.get(number_format, torch.uint8)
    for chunk in bytes_of(tensor).split(CHUNK_VALUES * dtype.itemsize):
        # The copy aligns the values. Apple's GPUs have no float64.
        chunk = chunk.cpu() if chunk.is_mps else chunk.clone()
        values = chunk.view(dtype)
        if request & _native.CHECKSUM_REQUEST:
            non_zero = number_format != OPAQUE and bool(values.double().any())
            yield checksum_bytes(chunk, offset, non_zero)
        else:
            yield hash_bytes(chunk, offset)
            if number_format != OPAQUE:
                indices = torch.arange(len(values), device=chunk.device) + offset // dtype.itemsize
                yield sketch_values(values, indices)
        offset += len(chunk)


def _read_rows(
    tensor: torch.Tensor, offset: int, number_format: int, row_bytes: int, pitch: int
) -> Iterator[Sums]:
    dtype = DTYPE_OF_FORMAT[number_format]
    for number, chunk in enumerate(bytes_of(tensor).split(row_bytes)):
        row, start = chunk.to("cpu", copy=True), offset + number * pitch
        words, indices = _words(torch.cat([row.new_zeros(start % UNIT_BYTES), row]), start & -16)
        whole = (8 * indices >= start) & (8 * indices + 8 <= start + row_bytes)
        sums = hash_words(words[whole], indices[whole])
        yield sums._replace(parity=_parity(words), nbytes=row_bytes)
        values = row.view(dtype)
        positions = torch.arange(len(values), device=row.device) + start // dtype.itemsize
        yield sketch_values(values, positions)


def _read(spans: Spans) -> Poll:
    found = (
        _read_rows(*span, *spans.rows[2 * i : 2 * i + 2]) if spans.rows else _read_span(*span)
        for i, span in enumerate(spans)
    )
    parts = [([i], sums.pack()) for i, each in enumerate(found) for sums in each]
    records, _, _ = _native.combine(len(spans.positions), parts)
    return lambda: records


KERNEL = Kernel("reference", _read)
