"""What the ranks tell each other about their pieces, and what comes of it."""

from dataclasses import dataclass

from ddpwatch.core.ranks import NOBODY, Ranks


@dataclass(frozen=True)
class PieceSums:
    """One box of a tensor, and its `PartialSums`."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    record: bytes
    edges: bytes


@dataclass(frozen=True)
class Hyperparameter:
    """One number of a parameter's group."""

    name: str
    value: float


@dataclass(frozen=True)
class Contribution:
    """What one rank holds of one tensor."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    pieces: tuple[PieceSums, ...] = ()
    tie: str = ""
    """The first name of the tensor, if it has several."""
    trained: bool = False
    hyperparameters: tuple[Hyperparameter, ...] = ()
    ignored: bool = False
    unreadable: str = ""


@dataclass(frozen=True)
class Version:
    """The tensor as some of its replicas have it."""

    fingerprint: bytes
    ranks: Ranks


@dataclass(frozen=True)
class WholeTensor:
    """One tensor, put together from all ranks."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    tie: str = ""
    versions: tuple[Version, ...] = ()
    """Several if replicas disagree, and none if there is no whole."""
    problem: str = ""
    """Why there is not exactly one version, or why that is not every rank's."""
    ignored: bool = False
    unreadable: bool = False
    holders: Ranks = NOBODY
    trainers: Ranks = NOBODY
    """The ranks whose optimizers are responsible for some of it."""
    lacking: Ranks = NOBODY
    """For optimizer state, the ranks that train its parameter without it."""
    hyperparameters: tuple[Hyperparameter, ...] = ()
    """Those on which the trainers agree."""
