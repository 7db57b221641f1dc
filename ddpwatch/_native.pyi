"""The compiled kernels (csrc/module.cpp and csrc/sample_reader.cpp).

A *table* holds four numbers for each span of contiguous memory: its address, its length in bytes,
its offset in the tensor's logical bytes, and its format. A *record* is a packed `Sums`.

Spans of a shard also have *rows*: two numbers each, the `row_bytes` and `pitch` of csrc/span.h.
"""

from collections.abc import Callable, Sequence
from typing import Any

SPAN_ALIGNMENT: int
"""The offset of a span without rows is a multiple of this."""

LONGEST_ROW: int
"""In bytes."""

CHECKSUM_REQUEST: int
"""Added to a span's format, asks for its checksum in place of its fingerprint."""

CUDA_BUILD: str | None
"""The toolkit and architectures of the CUDA kernel. If None, the `cuda_` functions are absent."""

def cpu_kernels() -> dict[str, bool]:
    """Maps each kernel built, fastest first, to whether this processor can run it."""

def cpu_read(kernel: str, table: list[int], threads: int, /, rows: list[int] = ...) -> bytes:
    """Returns a record for each span. Releases the GIL."""

def combine(
    count: int, parts: list[tuple[list[int], bytes]], /
) -> tuple[bytes, list[int], list[int]]:
    """Adds each part's records to the tensors at its positions.

    Returns `count` records, their hashes, and the positions that hold a NaN or an Inf.
    """

class SampleReader:
    """Writes a token of each of some tensors (csrc/sample.h) into its column of a row.

    `rows` is the address of 64-bit words. On `device` the work is only queued, and word 1 then
    gets the index of the last word that it will write.
    `ddpwatch.fingerprints.samples.Request` describes a request.
    """

    def __init__(
        self,
        requests: Sequence[tuple[int, int, int]],
        rows: int,
        device: int,
        plain_types: tuple[type, ...],
        formats: dict[Any, int],
        stream_of: Callable[[int], int] | None,
        /,
    ) -> None: ...
    def read(self, values: list[Any], start: int, /) -> None:
        """Into the row at word `start`. None has a token, and what is unreadable has none."""

    def read_again(self, values: list[Any], start: int, /) -> None:
        """The same for the first few requests, and more quickly, just after `read` has had them."""

def flag_is_set(address: int, /) -> bool:
    """Whether the byte there is not 0. Makes no CUDA call."""

def cuda_buffer_bytes(spans: int, /) -> int:
    """The size that `cuda_launch` needs of both its buffers."""

def cuda_results_offset(spans: int, /) -> int:
    """Where the records start in the pinned buffer. They reach to `cuda_buffer_bytes`."""

def cuda_launch(
    table: list[int], device: int, stream: int, pinned: int, scratch: int, /, rows: list[int] = ...
) -> None:
    """Queues the read. The pinned buffer's first byte is 0 until the records have arrived in it."""
