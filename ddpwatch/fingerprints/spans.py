"""A kernel's input and output: spans of tensors, and a batch of fingerprints."""

from __future__ import annotations

import array
import ctypes
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import overload

import torch

from ddpwatch import _native
from ddpwatch.compat import internals
from ddpwatch.core.fingerprint import CHECKSUM_ONLY, Fingerprint, Sums
from ddpwatch.core.text import dtype_name
from ddpwatch.fingerprints.plain import PLAIN_TYPES

# In the order of `Format` in csrc/formats.h. Older versions of torch lack some of them.
_FORMAT_NAMES = (
    "opaque",
    "float32",
    "bfloat16",
    "float16",
    "float64",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
)

OPAQUE = 0
"""The format of bytes that are hashed but not sketched."""

DTYPE_OF_FORMAT: dict[int, torch.dtype] = {
    code: getattr(torch, name) for code, name in enumerate(_FORMAT_NAMES) if hasattr(torch, name)
}


def _format(dtype: torch.dtype) -> int:
    # A complex number is two values. Booleans, and packed types such as float4, count as bytes.
    name = dtype_name(dtype.to_real() if dtype.is_complex else dtype)
    return _FORMAT_NAMES.index(name if name in _FORMAT_NAMES else "uint8")


FORMAT_OF_DTYPE: dict[torch.dtype, int] = {
    dtype: _format(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
UNQUANTIZED_FORMATS = {
    dtype: code for dtype, code in FORMAT_OF_DTYPE.items() if not str(dtype).startswith("torch.q")
}
TENSORS = _native.Tensors(
    PLAIN_TYPES,
    torch.empty(0, device="cpu"),
    ctypes.CDLL(torch._C.__file__)._handle,
    UNQUANTIZED_FORMATS,
    internals.without_overrides,
)


Poll = Callable[[], "bytes | None"]
"""Returns a record for each span, or None while they are on their way. Any thread may call it."""


@dataclass(frozen=True)
class Queued:
    """The `Poll` of a read that a device has yet to make."""

    poll: Poll
    wait: Callable[[], None]
    """Blocks until the read is done. Unlike polling, it raises if the device has failed."""

    def __call__(self) -> bytes | None:
        return self.poll()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a uint8 view of a span's tensor, which must not be empty."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


@dataclass
class Spans:
    """Spans on one device, as parallel lists because an object for each would double the cost."""

    device: torch.device
    table: array.array[int] = field(default_factory=lambda: array.array("Q"))
    """Address, length, offset and request of each span. A request is a format, which
    `_native.CHECKSUM_REQUEST` may be added to."""
    tensors: list[torch.Tensor] = field(default_factory=list)
    """Keeps each span's memory alive."""
    positions: list[int] = field(default_factory=list)
    """Which of the caller's tensors each span belongs to."""
    rows: list[int] = field(default_factory=list)
    """Each span's row length and the distance between its rows, in bytes. Empty without rows."""
    strides: list[bytes] = field(default_factory=list)
    """Each span's `Strides` of csrc/strides.h. Empty if the spans are contiguous."""

    def add(self, position: int, tensor: torch.Tensor, offset: int, request: int) -> None:
        self.table.extend((tensor.data_ptr(), tensor.nbytes, offset, request))
        self.tensors.append(tensor)
        self.positions.append(position)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int, int]]:
        """Yields each span's tensor, offset and request."""
        return zip(self.tensors, self.table[2::4], self.table[3::4], strict=True)


@dataclass(frozen=True)
class Kernel:
    """One implementation of the fingerprint."""

    name: str
    read: Callable[[Spans], Poll]
    takes_strides: bool = False


_FIRST_PAUSE = 20e-6
_LONGEST_PAUSE = 5e-3
_AFTER_WAITING = 5.0
"""The seconds to poll once the stream is done. Results that are missing then will not come."""


@dataclass(frozen=True)
class Batch(Sequence[Fingerprint | None]):
    """The results of one read, as plain data that builds a `Fingerprint` only when asked.

    None stands for a tensor that is unreadable, or of which only a checksum was taken.
    """

    hashes: Sequence[int]
    """Each tensor's hash or checksum, or 0 if it is unreadable."""
    unreadable: Mapping[int, str]
    """Why each unreadable tensor could not be read, by position."""
    non_finite: Sequence[int]
    """The positions of the tensors that hold a NaN or an Inf."""
    records: bytes = field(repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.hashes)

    @overload
    def __getitem__(self, index: int) -> Fingerprint | None: ...
    @overload
    def __getitem__(self, index: slice) -> list[Fingerprint | None]: ...
    def __getitem__(self, index: int | slice) -> Fingerprint | list[Fingerprint | None] | None:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        sums = Sums.unpack(self.records, position)
        if position in self.unreadable or sums.flags & CHECKSUM_ONLY:
            return None
        return Fingerprint.from_sums(self.hashes[position], sums)


class Pending:
    """Reads that may still be queued on a GPU. Any thread may use it."""

    def __init__(
        self, count: int, parts: list[tuple[list[int], Poll]], unreadable: dict[int, str]
    ) -> None:
        self._count = count
        self._parts = parts
        self._unreadable = unreadable
        self._batch: Batch | None = None

    def done(self) -> bool:
        """Whether the results have arrived. It makes no CUDA call, and nor does `result` then."""
        return all(poll() is not None for _, poll in self._parts)

    def result(self, timeout: float | None = None) -> Batch:
        """Waits for the GPU, and raises DeviceError if that has failed.

        With a `timeout` it makes no CUDA call, raises TimeoutError instead, and may be retried.
        """
        if self._batch is None:
            for _, poll in self._parts if timeout is None else ():
                if isinstance(poll, Queued) and poll() is None:
                    poll.wait()
            self._poll(_AFTER_WAITING if timeout is None else timeout)
            self._batch = self._combine()
        return self._batch

    def _poll(self, timeout: float) -> None:
        began, pause = time.monotonic(), _FIRST_PAUSE
        while not self.done():
            if time.monotonic() - began >= timeout:
                raise TimeoutError(f"the GPU did not deliver the fingerprints within {timeout:g} s")
            time.sleep(pause)
            pause = min(pause * 1.25, _LONGEST_PAUSE)

    def _combine(self) -> Batch:
        parts = [(positions, poll() or b"") for positions, poll in self._parts]
        records, words, non_finite = _native.combine(self._count, parts)
        hashes = array.array("Q", words)
        for position in self._unreadable:
            hashes[position] = 0
        non_finite = [position for position in non_finite if position not in self._unreadable]
        return Batch(hashes, self._unreadable, tuple(non_finite), records)
