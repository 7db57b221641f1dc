"""Messages as bytes. Nothing is unpickled, and whatever does not fit raises ValueError."""

import struct
import typing
import zlib
from collections.abc import Iterator

from ddpwatch.core import codec
from ddpwatch.core.records import BATCH_STEPS, BatchSign, CheckSummary, Digest, StepLabel
from ddpwatch.exchange.messages import DigestMessage, WorkerMessage

_MAGIC = b"\xdd\x05"
"""The second byte is the protocol's version."""
_FRAME = struct.Struct("<2sBII")
_HEAD = struct.Struct(f"<IHB6si6sII{BATCH_STEPS}h")
"""The counts of steps and of collectives have six bytes each."""
_DIGEST = struct.Struct("<IQQII")
_KINDS: tuple[type[WorkerMessage], ...] = typing.get_args(WorkerMessage)
_HAS_LABEL, _REGULAR, _AFTER_GAP, _WAITING, _ALARM = 1, 2, 4, 8, 16

VERSIONS = 1 << 16


def frame(message: WorkerMessage) -> bytes:
    """Many ranks append their frames to one key."""
    body = _pack(message) if isinstance(message, DigestMessage) else codec.encode(message)
    return _FRAME.pack(_MAGIC, _KINDS.index(type(message)), len(body), zlib.crc32(body)) + body


def unframe(data: bytes) -> Iterator[WorkerMessage | ValueError]:
    """Damage costs the frames that it touches and no others."""
    start = 0
    while start < len(data):
        try:
            message, start = _read_frame(data, start)
            yield message
        except ValueError as error:
            yield error
            if (start := data.find(_MAGIC, start + 1)) < 0:
                return


def _read_frame(data: bytes, start: int) -> tuple[WorkerMessage, int]:
    try:
        magic, kind, size, checksum = _FRAME.unpack_from(data, start)
        start += _FRAME.size
        if magic != _MAGIC or kind >= len(_KINDS) or start + size > len(data):
            raise ValueError("not a record of this version of ddpwatch")
        body = data[start : start + size]
        if zlib.crc32(body) != checksum:
            raise ValueError("a record's checksum is wrong")
        packed = _KINDS[kind] is DigestMessage
        return _unpack(body) if packed else codec.decode(_KINDS[kind], body), start + size
    except struct.error as error:
        raise ValueError("a record is cut short") from error


def _to_bytes(count: int) -> bytes:
    return count.to_bytes(6, "little", signed=True)


def _from_bytes(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _pack(message: DigestMessage) -> bytes:
    summary, batch = message.summary, message.summary.batch
    flags = _HAS_LABEL * (summary.label is not None) | _REGULAR * summary.regular
    flags |= _AFTER_GAP * message.after_gap | _WAITING * message.waiting | _ALARM * summary.alarm
    collectives, since = summary.label or (0, 0)
    counts = _to_bytes(summary.step), summary.offset, _to_bytes(collectives), since
    head = _HEAD.pack(message.rank, message.version, flags, *counts, batch[0], *batch[1])
    return head + b"".join(_DIGEST.pack(*digest) for digest in summary.digests)


def _unpack(body: bytes) -> DigestMessage:
    rank, version, flags, step, offset, collectives, since, *signs = _HEAD.unpack_from(body)
    batch = BatchSign(signs[0], tuple(signs[1:]))
    digests = tuple(map(Digest._make, _DIGEST.iter_unpack(body[_HEAD.size :])))
    label = StepLabel(_from_bytes(collectives), since) if flags & _HAS_LABEL else None
    regular, alarm = bool(flags & _REGULAR), bool(flags & _ALARM)
    summary = CheckSummary(_from_bytes(step), label, digests, offset, regular, alarm, batch)
    return DigestMessage(rank, version, summary, bool(flags & _AFTER_GAP), bool(flags & _WAITING))
