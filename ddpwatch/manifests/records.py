"""The records in which ranks send their pieces' sums, and receive the whole tensors."""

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
    """One numeric setting of an optimizer's parameter group."""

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
    """There are several if replicas disagree, and none if the pieces do not make a whole."""
    problem: str = ""
    """The reason, if there is not exactly one version or if some rank lacks it."""
    ignored: bool = False
    unreadable: bool = False
    holders: Ranks = NOBODY
    trainers: Ranks = NOBODY
    """The ranks whose optimizers are responsible for some of it."""
    lacking: Ranks = NOBODY
    """The ranks that lack this optimizer state although they train its parameter."""
    hyperparameters: tuple[Hyperparameter, ...] = ()
    """The hyperparameters on which all of `trainers` agree."""
