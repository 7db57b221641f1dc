"""What the workers and the coordinator say to each other, and how that is written as bytes."""

import contextlib
import functools
import operator
import struct
import typing
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ddpwatch.core import codec
from ddpwatch.core.computations import Computed
from ddpwatch.core.context import Stage
from ddpwatch.core.last_check import LastCheck
from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.records import (
    BATCH_STEPS,
    BatchSign,
    Channel,
    CheckSummary,
    Digest,
    RankInfo,
    StepLabel,
)
from ddpwatch.core.report import Report
from ddpwatch.core.text import StrEnum
from ddpwatch.core.warnings import JobWarning
from ddpwatch.verdict.results import Verdict

MALFORMED = "passing over a malformed message in the store"

# From each worker to the coordinator


@dataclass(frozen=True)
class RankInfoMessage:
    """Sent before a rank's first digests, and again whenever the info changes."""

    rank: int
    version: int
    info: RankInfo


@dataclass(frozen=True)
class DigestMessage:
    """All that a rank sends for a healthy check."""

    rank: int
    version: int
    """The version of the RankInfo that says what the digests stand for."""
    summary: CheckSummary
    after_gap: bool = False
    """The rank had to drop a check since it last sent digests."""
    waiting: bool = False
    """The rank's training thread waits for the verdict."""


class Activity(StrEnum):
    """Whether more checks are to be expected of a rank."""

    ACTIVE = "active"
    FLUSHED = "flushed"
    """It has called `flush`, and not stepped since."""
    SKIPPING = "skipping"
    """Its backward passes go on, and it has made no step for as long as a check takes to come."""
    STALLED = "stalled"
    """It has made so many backward passes without a step that nothing seems to step there."""
    EXITED = "exited"


@dataclass(frozen=True)
class PositionMessage:
    """A rank has sent every check that it made up to these counts, so nobody need wait for one."""

    rank: int
    activity: Activity
    count: int | None = None
    collectives: int | None = None
    since: int = -1
    """It makes a StepLabel together with `collectives`."""
    unseen: JobWarning | None = None
    """Why it is stalled, if that is known."""


@dataclass(frozen=True)
class DetailMessage:
    """The detail that was requested lies in the store, in so many parts. Rank 0's own does not."""

    rank: int
    step: int
    key: int
    parts: int


@dataclass(frozen=True)
class ErrorCount:
    """New faults of ddpwatch on this rank, for rank 0's metrics."""

    rank: int
    stage: Stage
    errors: int


@dataclass(frozen=True)
class LastCheckMessage:
    """A rank's last check. Its details lie in the store, in so many parts."""

    check: LastCheck
    parts: int = 0

    @property
    def rank(self) -> int:
        return self.check.rank


WorkerMessage = (
    RankInfoMessage
    | DigestMessage
    | PositionMessage
    | DetailMessage
    | ErrorCount
    | LastCheckMessage
)

# From the coordinator to all workers


@dataclass(frozen=True)
class FinishedCheck:
    """Nothing more will be said about the check that these ranks made at this step of theirs."""

    ranks: Ranks
    step: int


@dataclass(frozen=True)
class DetailRequest:
    """Asks a rank for its per-tensor records of one check and one replica group."""

    rank: int
    step: int
    key: int
    history: int = field(default=0, compare=False)
    """How many steps of its history it is to add."""


@dataclass(frozen=True)
class ScheduleUpdate:
    """Changes when these ranks check: see `Schedule.realign` and `Schedule.rebase`."""

    ranks: Ranks
    stride: int | None = None
    offset: int | None = None


@dataclass(frozen=True)
class CoordinatorMessage:
    """Every worker reads every one, and acts on the parts that name its rank."""

    number: int = 0
    verdict: Verdict | None = None
    finished: tuple[FinishedCheck, ...] = ()
    detail_requests: tuple[DetailRequest, ...] = ()
    schedule_updates: tuple[ScheduleUpdate, ...] = ()
    position_requests: Ranks = NOBODY
    info_requests: Ranks = NOBODY
    auto_ignored: tuple[str, ...] = ()
    """The tensors that were found to be rank-local, and are no longer compared."""
    first_divergence: Report | None = None
    """Only in the recap, which is read by a rank that has missed messages."""
    paused: bool = False
    """Rank 0's training thread is behind. The open checks wait for it, but no step does."""
    closing: bool = False


# From the coordinator to its driver, which is in the same process


@dataclass(frozen=True)
class Publish:
    """Report the verdict on rank 0, then send it to all ranks."""

    verdict: Verdict
    finished: tuple[FinishedCheck, ...]
    commit_steps: range | None = None
    """The ranks wait at these steps. If none has timed out yet, commit them all to raising."""


@dataclass(frozen=True)
class Fault:
    """Log and count an exception."""

    stage: Stage
    error: Exception
    what: str | None = None


Command = CoordinatorMessage | Publish | Fault | ErrorCount
"""A CoordinatorMessage is to be sent to all ranks, and an ErrorCount added to the metrics."""


@contextlib.contextmanager
def faults_into(commands: list[Command], stage: Stage) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        commands.append(Fault(stage, error))


# Messages as bytes. Nothing is unpickled, and whatever does not fit raises ValueError.

_MAGIC = b"\xdd\x07"
"""The second byte is the protocol's version."""
_FRAME = struct.Struct("<2sBII")
_HEAD = struct.Struct(f"<IHB6si6sII{BATCH_STEPS}h")
"""The counts of steps and of collectives have six bytes each."""
_COMPUTED = struct.Struct("<BHB")
"""The rounds, the count of computations, and the size of the hashes that follow."""
_MASK_BYTES = (len(Channel) + 7) // 8
"""A digest is a mask with a bit for each channel, and then the hashes that are not 0."""
_KINDS: tuple[type[WorkerMessage], ...] = typing.get_args(WorkerMessage)
_HAS_LABEL, _REGULAR, _AFTER_GAP, _WAITING, _ALARM, _HAS_COMPUTED = 1, 2, 4, 8, 16, 32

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


@functools.lru_cache(maxsize=64)
def _digest_format(mask: int) -> tuple[struct.Struct, Callable[[tuple[int, ...]], Digest]]:
    """Returns the format of the hashes, and what turns them, with a 0 appended, into a digest."""
    present = [channel for channel in Channel if mask >> channel & 1]
    hashes = struct.Struct("<" + "".join("Q" if channel.width == 8 else "I" for channel in present))
    places = (present.index(channel) if channel in present else -1 for channel in Channel)
    return hashes, operator.itemgetter(*places)


def _pack_digest(digest: Digest) -> bytes:
    mask = sum(1 << channel for channel, value in enumerate(digest) if value)
    return mask.to_bytes(_MASK_BYTES, "little") + _digest_format(mask)[0].pack(
        *filter(None, digest)
    )


@functools.lru_cache(maxsize=256)  # Healthy replicas send the same bytes.
def _unpack_digests(data: bytes) -> tuple[Digest, ...]:
    digests = []
    while data:
        hashes, arrange = _digest_format(int.from_bytes(data[:_MASK_BYTES], "little"))
        digests.append(arrange((*hashes.unpack_from(data, _MASK_BYTES), 0)))
        data = data[_MASK_BYTES + hashes.size :]
    return tuple(digests)


def _pack(message: DigestMessage) -> bytes:
    summary, batch = message.summary, message.summary.batch
    flags = _HAS_LABEL * (summary.label is not None) | _REGULAR * summary.regular
    flags |= _AFTER_GAP * message.after_gap | _WAITING * message.waiting | _ALARM * summary.alarm
    collectives, since = summary.label or (0, 0)
    counts = _to_bytes(summary.step), summary.offset, _to_bytes(collectives), since
    flags |= _HAS_COMPUTED * (summary.computed is not None)
    head = _HEAD.pack(message.rank, message.version, flags, *counts, batch[0], *batch[1])
    if computed := summary.computed:
        head += _COMPUTED.pack(computed.rounds, computed.checked, len(computed.hashes))
        head += computed.hashes
    return head + b"".join(map(_pack_digest, summary.digests))


def _unpack(body: bytes) -> DigestMessage:
    rank, version, flags, step, offset, collectives, since, *signs = _HEAD.unpack_from(body)
    batch = BatchSign(signs[0], tuple(signs[1:]))
    step, start, computed = _from_bytes(step), _HEAD.size, None
    if flags & _HAS_COMPUTED:
        rounds, checked, size = _COMPUTED.unpack_from(body, start)
        start += _COMPUTED.size + size
        computed = Computed(step, rounds, checked, body[start - size : start])
    digests = _unpack_digests(body[start:])
    label = StepLabel(_from_bytes(collectives), since) if flags & _HAS_LABEL else None
    regular, alarm = bool(flags & _REGULAR), bool(flags & _ALARM)
    summary = CheckSummary(step, label, digests, offset, regular, alarm, batch, computed)
    return DigestMessage(rank, version, summary, bool(flags & _AFTER_GAP), bool(flags & _WAITING))
