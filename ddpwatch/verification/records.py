"""What one rank tells the others about its comparison."""

from dataclasses import dataclass

from ddpwatch.core.records import RankInfo
from ddpwatch.core.report import Kind, Report
from ddpwatch.core.state_names import is_state
from ddpwatch.core.text import StrEnum


class MismatchKind(StrEnum):
    """In what way a tensor departs from the checkpoint."""

    SHAPE = "shape"
    NO_VALUES = "no_values"
    ROUNDED = "rounded"
    """One side is the other, rounded to a narrower dtype."""
    VALUES = "values"
    SWAPPED = "swapped"
    """It holds what a manifest has under another name."""
    REORDERED = "reordered"
    PIECES = "pieces"
    """The ranks' pieces of it do not make up one tensor."""
    STALE = "stale"
    """The shard is right, but the copy that FSDP has kept gathered is not."""
    NOT_SAVED = "not_saved"
    NOT_HELD = "not_held"
    """The checkpoint has it, and the model or the optimizer does not."""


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

    @classmethod
    def not_held(cls, name: str) -> "Mismatch":
        if is_state(name):
            return cls(name, Kind.OPTIMIZER_STATE, MismatchKind.NOT_HELD, "not restored")
        return cls(name, Kind.PARAMETER, MismatchKind.NOT_HELD, "missing from the model")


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
    strict: bool = False
    with_optimizer: bool = False
    from_manifest: bool = False
    other_heads: tuple[str, ...] = ()
    """The `spare` tensors that are left out by design, and so never fail a strict comparison."""


@dataclass(frozen=True)
class RankAnswer:
    """Either a rank's result, or why there is none."""

    rank: int
    result: RankResult | None = None
    unreadable: str = ""
    """The checkpoint's fault."""
    failure: str = ""
    """Any other."""
    has_manifest: bool = False
    """There is no result yet, since that takes the other ranks' pieces."""


@dataclass(frozen=True)
class JobAnswer:
    """The report, or the message of the CheckpointError that every rank raises.

    With neither, every rank has a manifest, and they go on to exchange their pieces.
    """

    report: Report | None = None
    unreadable: str = ""
