"""What each rank says, unasked, when its monitor stops or rank 0's has."""

from dataclasses import dataclass

from ddpwatch.core.records import NonFiniteSource, RankInfo
from ddpwatch.core.step_history import LastStep, StepHistory
from ddpwatch.core.warnings import JobWarning


@dataclass(frozen=True)
class FinalWeights:
    """One rank's digests of all its weights, as its monitor stopped."""

    info: RankInfo
    layouts: tuple[int, ...]
    weights: tuple[int, ...]
    """These two are as in `Digest`, for each of the info's groups."""


@dataclass(frozen=True)
class EndingRecords:
    """The large parts of an ending, which only a few ranks send."""

    history: StepHistory | None = None
    details: tuple[bytes, ...] = ()
    """Of the final weights, for each of their groups. Empty for a group that is left out."""


@dataclass(frozen=True)
class RankEnding:
    """Where one rank has ended, and what it has seen since the last good check."""

    rank: int
    step: int
    collectives: int | None = None
    finished: bool = True
    """False if it still trains, and answers only because rank 0 is leaving."""
    last: LastStep | None = None
    non_finite_source: NonFiniteSource | None = None
    unseen: JobWarning | None = None
    """Says that training has gone on in steps that were not seen."""
    final: FinalWeights | None = None
    records: EndingRecords | None = None
