"""Messages as bytes. Nothing is unpickled, and whatever does not fit raises ValueError."""

import struct
import zlib
from collections.abc import Iterator

from ddpwatch.core import codec
from ddpwatch.core.records import Digest, Moment, Summary
from ddpwatch.exchange.messages import Introduction, Knock, Notice, Position, Post, Sent, Trouble

_MAGIC = b"\xdd\x01"
"""The second byte is the protocol's version."""
_FRAME = struct.Struct("<2sBII")
_POST = struct.Struct("<IHBQiqI")
_DIGEST = struct.Struct("<IQQI")
_KINDS: tuple[type[Notice], ...] = (Post, Knock, Introduction, Position, Sent, Trouble)
_CLOCKED, _REGULAR, _AFTER_GAP, _WAITING = 1, 2, 4, 8

VERSIONS = 1 << 16


def frame(notice: Notice) -> bytes:
    """Many ranks append their frames to one key."""
    body = _pack(notice) if isinstance(notice, Post) else codec.encode(notice)
    return _FRAME.pack(_MAGIC, _KINDS.index(type(notice)), len(body), zlib.crc32(body)) + body


def unframe(data: bytes) -> Iterator[Notice | ValueError]:
    """Damage costs the frames that it touches and no others."""
    start = 0
    while start < len(data):
        try:
            notice, start = _read_frame(data, start)
            yield notice
        except ValueError as error:
            yield error
            if (start := data.find(_MAGIC, start + 1)) < 0:
                return


def _read_frame(data: bytes, start: int) -> tuple[Notice, int]:
    try:
        magic, kind, size, checksum = _FRAME.unpack_from(data, start)
        start += _FRAME.size
        if magic != _MAGIC or kind >= len(_KINDS) or start + size > len(data):
            raise ValueError("not a record of this version of ddpwatch")
        body = data[start : start + size]
        if zlib.crc32(body) != checksum:
            raise ValueError("a record's checksum is wrong")
        return _unpack(body) if _KINDS[kind] is Post else codec.decode(
            _KINDS[kind], body
        ), start + size
    except struct.error as error:
        raise ValueError("a record is cut short") from error


def _pack(post: Post) -> bytes:
    summary = post.summary
    flags = _CLOCKED * (summary.moment is not None)
    flags |= _REGULAR * summary.regular | _AFTER_GAP * post.after_gap | _WAITING * post.waiting
    moment = summary.moment or (0, 0)
    head = _POST.pack(post.rank, post.version, flags, summary.step, summary.offset, *moment)
    return head + b"".join(_DIGEST.pack(*digest) for digest in summary.digests)


def _unpack(body: bytes) -> Post:
    rank, version, flags, step, offset, collectives, since = _POST.unpack_from(body)
    digests = tuple(map(Digest._make, _DIGEST.iter_unpack(body[_POST.size :])))
    moment = Moment(collectives, since) if flags & _CLOCKED else None
    summary = Summary(step, moment, digests, offset, bool(flags & _REGULAR))
    return Post(rank, version, summary, bool(flags & _AFTER_GAP), bool(flags & _WAITING))
