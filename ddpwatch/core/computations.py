"""What the compute checks tell about a device, as plain data. See docs/compute.md."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

HASH_BYTES = 2
"""A rank has few bytes to send, and a fault that one check misses by chance shows at the next."""
NO_RESULT = bytes(HASH_BYTES)


@dataclass(frozen=True)
class Computation:
    """One call of an operator. The job's own operators have names such as "aten::mm"."""

    operator: str
    dtype: str
    shape: tuple[int, ...]
    """The rows, inner size and columns of a test's product, or else the shape of the result."""

    @property
    def name(self) -> str:
        """Leaves out the shape. An operator is dropped by this name."""
        return f"{self.operator} in {self.dtype}"

    def __str__(self) -> str:
        return f"{self.name} of shape {' x '.join(map(str, self.shape))}"


@dataclass(frozen=True)
class Mismatch:
    """How often an operator did not repeat its result in one check, with one of the shapes."""

    computation: Computation
    device: str
    count: int = 1


@dataclass(frozen=True)
class DeviceTest:
    """The test computation of one rank, and the device that runs it."""

    device: str
    uuid: str | None
    cases: tuple[Computation, ...]
    likeness: int
    """A hash of the cases, the device's model, the libraries and the flags."""


class Computed(NamedTuple):
    """What a rank sends about the computations of one check."""

    step: int
    rounds: int
    """How often the test computation ran, each time with another seed."""
    checked: int
    """How many computations of any kind were run twice."""
    hashes: bytes
    """One for each of the test's cases, or `NO_RESULT` if it was left out or did not repeat."""


@dataclass(frozen=True)
class Orders:
    """What rank 0 tells every rank to do at its next checks."""

    look_harder: bool = False
    dropped: tuple[str, ...] = ()
    """The names of the operators that are not deterministic here."""


AS_USUAL = Orders()


@dataclass(frozen=True)
class WrongComputation:
    """A device that was confirmed to compute wrongly, and the computation that failed most."""

    rank: int
    host: str
    device: str
    uuid: str | None
    operator: str
    dtype: str
    shape: tuple[int, ...]
    failures: int
    computations: int
    """The rank's checked computations, of which `failures` failed."""
    first_step: int
    """The check at which one first failed, by the trainer's count if that is known."""
    majority: int = 0
    """How many like ranks agreed on another result. 0 if the device did not repeat its own."""

    @property
    def computation(self) -> Computation:
        return Computation(self.operator, self.dtype, self.shape)


class Disagreement(NamedTuple):
    """Like devices that each repeated their result of one case, but not the same one."""

    case: int
    majority: int
    """How many of them agree, or 0 if no result has a majority."""
    alone: Sequence[int]
    """The devices that disagree with that majority, and with every other device."""
    undecided: Sequence[int]
    """The others that may be wrong. Two devices do not fail alike, so software differs there."""


def disagreements(hashes: Mapping[int, bytes]) -> Iterator[Disagreement]:
    """Takes `Computed.hashes` of like devices that ran the same seeds, by any number."""
    distinct = set(hashes.values())
    for at in range(0, min(map(len, distinct)), HASH_BYTES) if len(distinct) > 1 else ():
        results = {key: each[at : at + HASH_BYTES] for key, each in hashes.items()}
        results = {key: result for key, result in results.items() if result != NO_RESULT}
        if len(votes := Counter(results.values())) < 2:
            continue
        ((best, size),) = votes.most_common(1)
        majority = size if 2 * size > len(results) else 0
        others = [key for key, result in results.items() if result != best or not majority]
        alone = [key for key in others if majority and votes[results[key]] == 1]
        yield Disagreement(at // HASH_BYTES, majority, alone, sorted(set(others) - set(alone)))
