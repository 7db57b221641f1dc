"""A tensor's fingerprint, the sums from which it is made, and what two say about each other."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

BUCKETS = 32
UNIT_BYTES = 16

NON_FINITE = 1
SPARSE = 2
CHECKSUM_ONLY = 4
NON_ZERO = 8

_RECORD = struct.Struct(f"<2Q{UNIT_BYTES}s2Q{BUCKETS}d")
RECORD_BYTES = _RECORD.size
EXACT_BYTES = RECORD_BYTES - 8 * BUCKETS
"""All but the sketch, whose last bits depend on the order of summation."""

FORMAT = 1
"""Changes whenever the same tensor would get other numbers, or they would be packed otherwise."""
_PACKED = struct.Struct(f"<BB3Q{UNIT_BYTES}s{BUCKETS}d")


class Sums(NamedTuple):
    """What a kernel adds up over a tensor's bytes: `Sums` in csrc/arithmetic.h."""

    mixed: int = 0
    moment: int = 0
    parity: int = 0
    nbytes: int = 0
    flags: int = 0
    sketch: tuple[float, ...] = (0.0,) * BUCKETS

    def pack(self) -> bytes:
        parity = self.parity.to_bytes(UNIT_BYTES, "little")
        return _RECORD.pack(self.mixed, self.moment, parity, self.nbytes, self.flags, *self.sketch)

    @classmethod
    def unpack(cls, records: bytes | memoryview, index: int) -> Sums:
        fields = _RECORD.unpack_from(records, index * _RECORD.size)
        mixed, moment, parity, nbytes, flags = fields[:5]
        return cls(mixed, moment, int.from_bytes(parity, "little"), nbytes, flags, fields[5:])


def flags_of(records: bytes) -> bytes:
    """Returns each record's flags, without unpacking the rest."""
    return records[struct.calcsize(f"<2Q{UNIT_BYTES}sQ") :: RECORD_BYTES]


@dataclass(frozen=True)
class Fingerprint:
    """What one read of a tensor yields. Tensors with equal bytes have equal fingerprints."""

    hash: int
    """64 bits of the logical bytes and their length, but not of the dtype or the shape."""
    nbytes: int
    finite: bool
    """False exactly if the tensor holds a NaN or an Inf."""
    sparse: bool = field(repr=False)
    moment: int = field(repr=False)
    parity: int = field(repr=False)
    # Its last bits depend on the order of summation, so it has no say in equality.
    sketch: tuple[float, ...] = field(repr=False, compare=False)

    @classmethod
    def from_sums(cls, tensor_hash: int, sums: Sums) -> Fingerprint:
        finite, sparse = not sums.flags & NON_FINITE, bool(sums.flags & SPARSE)
        return cls(tensor_hash, sums.nbytes, finite, sparse, sums.moment, sums.parity, sums.sketch)

    def distance(self, other: Fingerprint) -> float:
        """Estimates ‖x - y‖₂: 0.0 for equal bytes, else inf if either holds a NaN or an Inf."""
        if self == other:
            return 0.0
        if not (self.finite and other.finite):
            return math.inf
        return _inf_if_nan(math.dist(self.sketch, other.sketch))

    def norm(self) -> float:
        """Estimates ‖x‖₂: 0.0 for all zeros, inf if the tensor holds a NaN or an Inf."""
        return _inf_if_nan(math.hypot(*self.sketch)) if self.finite else math.inf

    def locate(self, other: Fingerprint, itemsize: int) -> int | None:
        """The flat row-major index of the element that differs, if exactly one does."""
        if itemsize not in (1, 2, 4, 8, 16):
            raise ValueError(f"itemsize must be 1, 2, 4, 8 or 16 bytes, not {itemsize!r}")
        unit = self._differing_unit(other)
        flipped = self.parity ^ other.parity
        if unit is None or not flipped:
            return None
        element = (flipped.bit_length() - 1) // (8 * itemsize)
        if flipped % (1 << 8 * itemsize * element):
            return None  # an earlier element of the unit differs too
        index = unit * (UNIT_BYTES // itemsize) + element
        return index if index < self.nbytes // itemsize else None

    def _differing_unit(self, other: Fingerprint) -> int | None:
        """Solves unit * Δhash = Δmoment (mod 2⁶⁴), which holds if only that unit differs."""
        if self.sparse or other.sparse or self.nbytes != other.nbytes or self.hash == other.hash:
            return None
        change, weighted = self.hash - other.hash, self.moment - other.moment
        power_of_two = change & -change
        modulus = 2**64 // power_of_two
        units = -(-self.nbytes // UNIT_BYTES)
        if weighted % power_of_two or modulus < units:
            return None  # no solution, or more than one
        unit = weighted // power_of_two * pow(change // power_of_two, -1, modulus) % modulus
        return unit if unit < units else None

    def to_bytes(self) -> bytes:
        """Packs the fingerprint into 298 bytes, of which the first is the format's version."""
        flags = NON_FINITE * (not self.finite) | SPARSE * self.sparse
        parity = self.parity.to_bytes(UNIT_BYTES, "little")
        return _PACKED.pack(
            FORMAT, flags, self.hash, self.nbytes, self.moment, parity, *self.sketch
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Fingerprint:
        """The inverse of `to_bytes`. Raises ValueError for anything that it cannot have made."""
        if len(data) != _PACKED.size:
            raise ValueError(f"a fingerprint has {_PACKED.size} bytes, not {len(data)}")
        version, flags, tensor_hash, nbytes, moment, parity, *sketch = _PACKED.unpack(data)
        if version != FORMAT:
            raise ValueError(f"this ddpwatch reads fingerprints of format {FORMAT}, not {version}")
        if flags & ~(NON_FINITE | SPARSE):
            raise ValueError(f"the fingerprint has unknown flags {flags:#x}")
        finite, sparse = not flags & NON_FINITE, bool(flags & SPARSE)
        parity = int.from_bytes(parity, "little")
        return cls(tensor_hash, nbytes, finite, sparse, moment, parity, tuple(sketch))


def relative_distance(reference: Fingerprint, others: Sequence[Fingerprint]) -> float:
    """The largest ‖Δ‖/‖w‖. It is not finite if a tensor is not."""
    scale = reference.norm() or max(found.norm() for found in others) or 1.0
    return max(map(reference.distance, others)) / scale


def unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Turns what `locate` returns into an index."""
    index = []
    for length in reversed(shape):
        flat, place = divmod(flat, length)
        index.append(place)
    return tuple(reversed(index))


def _inf_if_nan(estimate: float) -> float:
    # Sums of float64 values near their maximum overflow, and inf - inf is NaN.
    return math.inf if math.isnan(estimate) else estimate


def folded_parity(parity: int, itemsize: int) -> int:
    """Returns the XOR of all elements, given that of all 16-byte units."""
    bits = 8 * UNIT_BYTES
    while bits > 8 * itemsize:
        bits //= 2
        parity = parity >> bits ^ parity % (1 << bits)
    return parity
