"""The check that each rank sends unasked, when its monitor stops or rank 0's has."""

from dataclasses import dataclass

from ddpwatch.core.records import Digest, NonFiniteSource, RankInfo
from ddpwatch.core.step_history import StepHistory
from ddpwatch.core.warnings import JobWarning


@dataclass(frozen=True)
class LastDetails:
    """The large parts of a last check, which only a few ranks send."""

    history: StepHistory | None = None
    details: tuple[bytes, ...] = ()
    """One packed Detail for each group. It is empty for a group that is left out."""


@dataclass(frozen=True)
class LastCheck:
    """One rank's digests at its end, and what tells a fault from a job that ended unevenly."""

    rank: int
    step: int
    digests: tuple[Digest, ...]
    info: RankInfo | None = None
    """None if the weights could not be read. The digests then hold only the history's channels,
    for the groups of the info that the rank sent last."""
    batch: int = 0
    """A hash of the first layer's local gradients, equal on ranks that read the same batch."""
    collectives: int | None = None
    finished: bool = True
    """False if the rank still trains, and answers only because rank 0 is leaving."""
    untouched: bool = False
    """The samples of the weights are still as the last step left them."""
    non_finite_source: NonFiniteSource | None = None
    unseen: JobWarning | None = None
    """Says that training has gone on in steps that were not seen."""
    details: LastDetails | None = None
