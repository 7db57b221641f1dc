"""The record that every kernel returns for a span: `Sums` in csrc/arithmetic.h."""

from __future__ import annotations

import struct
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


class Sums(NamedTuple):
    """What a kernel adds up over a tensor's bytes."""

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


def flags_of(records: bytes) -> list[int]:
    """Of each record, without unpacking the rest."""
    return list(records[struct.calcsize(f"<2Q{UNIT_BYTES}sQ") :: RECORD_BYTES])
