"""What one rank tells the others about its comparison."""

from dataclasses import dataclass

from ddpwatch.core.records import RankInfo
from ddpwatch.core.report import Kind, Report, StrEnum


class MismatchKind(StrEnum):
    """In what way a tensor departs from the checkpoint."""

    SHAPE = "shape"
    NO_VALUES = "no_values"
    ROUNDED = "rounded"
    """One side is the other, rounded to a narrower dtype."""
    VALUES = "values"


@dataclass(frozen=True)
class Mismatch:
    """How a rank's part of a tensor departs from the checkpoint."""

    name: str
    kind: Kind
    how: MismatchKind
    words: str = ""
    held: int = 0
    """Equal on ranks that hold the same values."""
    drift: float | None = None
    index: tuple[int, ...] | None = None
    """In the whole tensor, where exactly one element of the part differs."""
    elements: int = 0
    """Of the whole tensor."""


@dataclass(frozen=True)
class RankResult:
    """How one rank's model compares with the checkpoint."""

    label: str
    info: RankInfo
    conclusive: bool
    """The model has tensors in common with the checkpoint, and could read all of them."""
    differing: int
    mismatches: tuple[Mismatch, ...]
    """The worst of the `differing` tensors."""
    spare: tuple[str, ...]
    """The checkpoint's tensors for which this rank's model has no place."""


@dataclass(frozen=True)
class RankAnswer:
    """Either a rank's result, or why there is none."""

    rank: int
    result: RankResult | None = None
    unreadable: str = ""
    """The checkpoint's fault."""
    failure: str = ""
    """Any other."""


@dataclass(frozen=True)
class JobAnswer:
    """Either the report, or the message of the CheckpointError that every rank raises."""

    report: Report | None = None
    unreadable: str = ""
