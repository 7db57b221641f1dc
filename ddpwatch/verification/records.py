"""What one rank tells the others about its comparison."""

from dataclasses import dataclass

from ddpwatch.checkpoints.differences import Difference, DifferenceKind
from ddpwatch.core.records import RankInfo
from ddpwatch.core.report import Kind, Report
from ddpwatch.core.text import is_state

# The checkpoint is side A of a difference, and the model side B.
NOT_IN_MODEL, NOT_IN_CHECKPOINT = DifferenceKind.ONLY_IN_A, DifferenceKind.ONLY_IN_B


def not_in_model(name: str) -> Difference:
    """Describes a tensor that the checkpoint has, and the model or the optimizer does not."""
    if is_state(name):
        return Difference(name, NOT_IN_MODEL, "not restored", kind=Kind.OPTIMIZER_STATE)
    return Difference(name, NOT_IN_MODEL, "missing from the model")


@dataclass(frozen=True)
class RankResult:
    """How one rank's model compares with the checkpoint."""

    label: str
    info: RankInfo
    conclusive: bool
    """The model has tensors in common with the checkpoint, and could read all of them."""
    differing: int
    differences: tuple[Difference, ...]
    """The worst of the `differing` tensors."""
    spare: tuple[str, ...]
    """The checkpoint's tensors for which this rank's model has no place."""
    strict: bool = False
    with_optimizer: bool = False
    from_manifest: bool = False
    other_heads: tuple[str, ...] = ()
    """The `spare` tensors that are left out by design, and so never fail a strict comparison."""
    saved_during: str | None = None
    """The fault that was in force when the checkpoint was saved."""


@dataclass(frozen=True)
class RankAnswer:
    """Either a rank's result, or why there is none."""

    rank: int
    result: RankResult | None = None
    unreadable: str = ""
    """Why the checkpoint could not be read."""
    failure: str = ""
    """The description of any other error."""
    has_manifest: bool = False
    """There is no result yet, since that takes the other ranks' pieces."""


@dataclass(frozen=True)
class JobAnswer:
    """The report, or the message of the CheckpointError that every rank raises.

    With neither, every rank has a manifest, and they go on to exchange their pieces.
    """

    report: Report | None = None
    unreadable: str = ""
