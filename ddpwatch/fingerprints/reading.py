"""The ways to fingerprint tensors: queued, blocking, and a long list into a compact table."""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import torch

from ddpwatch.core.fingerprint import (
    CHECKSUM_ONLY,
    NON_ZERO,
    RECORD_BYTES,
    Fingerprint,
    Sums,
    flags_of,
)
from ddpwatch.fingerprints import backends, cuda, faults, planner
from ddpwatch.fingerprints.spans import Batch, Pending

_TENSORS_PER_READ = 4096
# By the flags of a record:
_IS_NON_ZERO = bytes(bool(flags & NON_ZERO) for flags in range(256))
_IS_SCALAR = bytes(not flags & CHECKSUM_ONLY for flags in range(256))


def start(tensors: Sequence[torch.Tensor], *, checksums: bool = False) -> Pending:
    """Reads CPU tensors now, and queues the read of CUDA tensors on their current stream.

    The tensors may be changed or freed as soon as this returns. As after any torch operation,
    another stream that writes to one, or that allocated it, must first wait for this stream.

    With `checksums`, all but scalars get a checksum, which is faster and tells only equality.
    """
    cuda.refuse_capture()
    return planner.read(
        tensors, backends.kernel_for, checksums=checksums, reads_strides=backends.reads_strides
    )


def fingerprint(tensors: Iterable[torch.Tensor]) -> list[Fingerprint]:
    """Returns a fingerprint for each tensor; for a DTensor, that of its local tensor.

    Raises ValueError if one cannot be read, such as a tensor on the meta device.
    """
    if isinstance(tensors, torch.Tensor):
        raise TypeError("fingerprint() takes a list of tensors: call fingerprint([tensor])")
    if isinstance(tensors, Mapping | str) or not isinstance(tensors, Iterable):
        raise TypeError(
            f"fingerprint() takes a list of tensors, not a {type(tensors).__name__}: "
            "pass model.parameters() or state_dict.values(), for example"
        )
    tensors = list(tensors)
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"item {position} is a {type(tensor).__name__}, not a tensor")
    with faults.raise_if_gpu_failed({tensor.device for tensor in tensors}):
        batch = start(tensors).result()
    for position, reason in batch.unreadable.items():
        raise ValueError(f"tensor {position} cannot be fingerprinted: {reason}")
    return [found for found in batch if found is not None]


class FingerprintTable:
    """The fingerprints of a list of tensors, as the kernels pack them."""

    checksums: ClassVar[bool] = False

    def __init__(self) -> None:
        self.hashes = array.array("Q")
        """Each tensor's hash, or 0 if it is unreadable."""
        self.unreadable: dict[int, str] = {}
        self.non_finite: list[int] = []
        self._records: list[bytes] = []

    def extend(self, batch: Batch) -> None:
        first = len(self.hashes)
        self.hashes.extend(batch.hashes)
        self.unreadable.update((first + at, reason) for at, reason in batch.unreadable.items())
        self.non_finite += (first + at for at in batch.non_finite)
        size = _TENSORS_PER_READ * RECORD_BYTES
        self._records += (
            batch.records[at : at + size] for at in range(0, len(batch.records), size)
        )

    def record(self, position: int) -> bytes:
        """Returns one tensor's packed `Sums`."""
        piece, index = divmod(position, _TENSORS_PER_READ)
        return self._records[piece][index * RECORD_BYTES : (index + 1) * RECORD_BYTES]

    def fingerprint(self, position: int) -> Fingerprint | None:
        if position in self.unreadable:
            return None
        return Fingerprint.from_sums(self.hashes[position], Sums.unpack(self.record(position), 0))


class ChecksumTable:
    """The checksums of a list of tensors. Each takes 9 bytes, where a fingerprint takes 304."""

    checksums: ClassVar[bool] = True

    def __init__(self) -> None:
        self.values = array.array("Q")
        """Each tensor's checksum, or 0 if it is unreadable."""
        self.non_zero = bytearray()
        """Whether each tensor holds a value other than 0 and -0."""
        self.sizes: dict[int, float] = {}
        """The absolute value of each scalar, such as a learning rate in a tensor, by checksum."""

    def extend(self, batch: Batch) -> None:
        first, flags = len(self.values), flags_of(batch.records)
        self.values.extend(batch.hashes)
        self.non_zero += flags.translate(_IS_NON_ZERO)
        for position in itertools.compress(itertools.count(), flags.translate(_IS_SCALAR)):
            if (checksum := batch.hashes[position]) not in self.sizes:
                scalar = batch[position]
                self.sizes[checksum] = scalar.norm() if scalar else 0.0
            self.non_zero[first + position] = self.sizes[checksum] > 0
        for position in batch.unreadable:
            self.non_zero[first + position] = False


Table = TypeVar("Table", FingerprintTable, ChecksumTable)


class PendingTable(Generic[Table]):
    """A table whose reads have been started. One thread at a time may ask for the result."""

    def __init__(self, tensors: Sequence[torch.Tensor], table: Table) -> None:
        self._table: Table = table
        self._reads: list[Pending] = []
        for first in range(0, len(tensors), _TENSORS_PER_READ):
            if self.done():  # As on a CPU, where the kernel's records then need not pile up.
                self.result()
            piece = tensors[first : first + _TENSORS_PER_READ]
            self._reads.append(start(piece, checksums=table.checksums))

    def done(self) -> bool:
        return all(read.done() for read in self._reads)

    def result(self) -> Table:
        """Waits for the GPU, and raises DeviceError if that has failed."""
        while self._reads:
            self._table.extend(self._reads[0].result())
            del self._reads[0]
        return self._table


PendingFingerprints = PendingTable[FingerprintTable]
PendingChecksums = PendingTable[ChecksumTable]


def start_fingerprints(tensors: Sequence[torch.Tensor]) -> PendingFingerprints:
    return PendingTable(tensors, FingerprintTable())


def start_checksums(tensors: Sequence[torch.Tensor]) -> PendingChecksums:
    return PendingTable(tensors, ChecksumTable())
