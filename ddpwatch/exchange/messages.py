"""What ranks say to each other through the store."""

from dataclasses import dataclass

from ddpwatch.core.diagnostics import Stage
from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.records import Profile, Summary
from ddpwatch.core.report import Report, Word
from ddpwatch.verdict.results import Ruling

# From each rank to the judge


@dataclass(frozen=True)
class Knock:
    """Asks for the run's id. Keys outlive a restart, so only a reply to a fresh nonce counts."""

    rank: int
    nonce: int


@dataclass(frozen=True)
class Introduction:
    rank: int
    version: int
    profile: Profile


@dataclass(frozen=True)
class Post:
    """All that a rank sends for a healthy check."""

    rank: int
    version: int
    """That of the profile which says what the digests stand for."""
    summary: Summary
    after_gap: bool = False
    """The rank had to drop a check since its last post."""
    waiting: bool = False
    """The rank's training thread waits for the verdict."""


class Presence(Word):
    ACTIVE = "active"
    RESTING = "resting"
    """It has flushed, and not stepped since."""
    GONE = "gone"


@dataclass(frozen=True)
class Position:
    """A rank has posted every check that it made up to here, so nobody need wait for one."""

    rank: int
    presence: Presence
    count: int | None = None
    collectives: int | None = None


@dataclass(frozen=True)
class Sent:
    """The detail that was asked for lies in the store; in no parts if the rank has none."""

    rank: int
    step: int
    key: int
    parts: int


@dataclass(frozen=True)
class Trouble:
    rank: int
    stage: Stage
    errors: int


Notice = Knock | Introduction | Post | Position | Sent | Trouble

# From the judge to all


@dataclass(frozen=True)
class Settled:
    """Nothing more will be said about the check that these ranks made at this step of theirs."""

    ranks: Ranks
    step: int


@dataclass(frozen=True)
class Request:
    rank: int
    step: int
    key: int


@dataclass(frozen=True)
class Order:
    """Changes when these ranks check: see `Schedule.realign` and `Schedule.rebase`."""

    ranks: Ranks
    stride: int | None = None
    offset: int | None = None


@dataclass(frozen=True)
class Bulletin:
    number: int = 0
    ruling: Ruling | None = None
    committed: bool = False
    """The ranks wait for this ruling, so all of them can raise at its step."""
    settled: tuple[Settled, ...] = ()
    requests: tuple[Request, ...] = ()
    orders: tuple[Order, ...] = ()
    called: Ranks = NOBODY
    """These are asked for their position."""
    unknown: Ranks = NOBODY
    """These must send their profile again."""
    excused: tuple[str, ...] = ()
    first_divergence: Report | None = None
    """Only in the standing bulletin, which is read by a rank that has missed others."""
    closing: bool = False
