"""What ranks say to each other through the store."""

from dataclasses import dataclass

from ddpwatch.core.diagnostics import Stage
from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.records import CheckSummary, RankInfo
from ddpwatch.core.report import Report, StrEnum
from ddpwatch.verdict.results import Verdict

# From each rank to the coordinator


@dataclass(frozen=True)
class JoinRequest:
    """Asks for the run's id. Keys outlive a restart, so only a reply to a fresh nonce counts."""

    rank: int
    nonce: int


@dataclass(frozen=True)
class RankInfoMessage:
    rank: int
    version: int
    info: RankInfo


@dataclass(frozen=True)
class DigestMessage:
    """All that a rank sends for a healthy check."""

    rank: int
    version: int
    """That of the profile which says what the digests stand for."""
    summary: CheckSummary
    after_gap: bool = False
    """The rank had to drop a check since its last post."""
    waiting: bool = False
    """The rank's training thread waits for the verdict."""


class Activity(StrEnum):
    ACTIVE = "active"
    FLUSHED = "resting"
    """It has flushed, and not stepped since."""
    EXITED = "gone"


@dataclass(frozen=True)
class PositionMessage:
    """A rank has posted every check that it made up to here, so nobody need wait for one."""

    rank: int
    activity: Activity
    count: int | None = None
    collectives: int | None = None


@dataclass(frozen=True)
class DetailMessage:
    """The detail that was asked for lies in the store; in no parts if the rank has none."""

    rank: int
    step: int
    key: int
    parts: int


@dataclass(frozen=True)
class ErrorCount:
    rank: int
    stage: Stage
    errors: int


WorkerMessage = (
    JoinRequest | RankInfoMessage | DigestMessage | PositionMessage | DetailMessage | ErrorCount
)

# From the coordinator to all


@dataclass(frozen=True)
class FinishedCheck:
    """Nothing more will be said about the check that these ranks made at this step of theirs."""

    ranks: Ranks
    step: int


@dataclass(frozen=True)
class DetailRequest:
    rank: int
    step: int
    key: int


@dataclass(frozen=True)
class ScheduleUpdate:
    """Changes when these ranks check: see `Schedule.realign` and `Schedule.rebase`."""

    ranks: Ranks
    stride: int | None = None
    offset: int | None = None


@dataclass(frozen=True)
class CoordinatorMessage:
    number: int = 0
    verdict: Verdict | None = None
    committed: bool = False
    """The ranks wait for this verdict, so all of them can raise at its step."""
    settled: tuple[FinishedCheck, ...] = ()
    requests: tuple[DetailRequest, ...] = ()
    schedule_updates: tuple[ScheduleUpdate, ...] = ()
    position_requests: Ranks = NOBODY
    """These are asked for their position."""
    unknown: Ranks = NOBODY
    """These must send their profile again."""
    auto_ignored: tuple[str, ...] = ()
    first_divergence: Report | None = None
    """Only in the standing message, which is read by a rank that has missed others."""
    closing: bool = False
