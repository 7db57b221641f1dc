"""What ranks say to each other through the store."""

from dataclasses import dataclass, field

from ddpwatch.core.diagnostics import Stage
from ddpwatch.core.ending import RankEnding
from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.records import CheckSummary, RankInfo
from ddpwatch.core.report import Report
from ddpwatch.core.text import StrEnum
from ddpwatch.core.warnings import JobWarning
from ddpwatch.verdict.results import Verdict

MALFORMED = "passing over a malformed record in the store"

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
    """That of the RankInfo which says what the digests stand for."""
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
    """The same, for so long that nothing seems to step there."""
    EXITED = "exited"


@dataclass(frozen=True)
class PositionMessage:
    """A rank has sent every check that it made up to these counts, so nobody need wait for one."""

    rank: int
    activity: Activity
    count: int | None = None
    collectives: int | None = None
    since: int = -1
    """With `collectives`, a StepLabel."""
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
class EndingMessage:
    """A rank's ending. Its records lie in the store, in so many parts."""

    ending: RankEnding
    parts: int = 0

    @property
    def rank(self) -> int:
        return self.ending.rank


WorkerMessage = (
    RankInfoMessage | DigestMessage | PositionMessage | DetailMessage | ErrorCount | EndingMessage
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
