"""What a rank tells about one check: its info, its own faults, and a digest of each group."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core.computations import Computed, DeviceTest, Mismatch
from ddpwatch.core.context import World
from ddpwatch.core.problems import Problem
from ddpwatch.core.ranks import Group
from ddpwatch.core.report import Cause, Kind, Uncompared
from ddpwatch.core.text import StrEnum
from ddpwatch.core.warnings import JobWarning

BEFORE_STEP = "before the step:"
"""It begins the keys of weights that the script may have written to since their last gather."""

MAX_EXTRA_CHECKS = 16
BATCH_STEPS = 4
"""So many steps tell whether ranks share their batches. A job may begin on a dummy batch."""


class LeftBy(StrEnum):
    """What left a unit gathered, so that a later forward pass used the same copy again."""

    EVALUATION = "evaluation"
    FORWARD = "forward"
    BACKWARD = "backward"
    UNSHARD = "unshard"
    PREFETCH = "prefetch"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class UnitInfo:
    """Parameters that a wrapper gathers and frees together, in the words that a message needs."""

    path: str
    """The path of its module in the unwrapped model."""
    module_class: str
    reshard: str
    """The call that frees its gathered copy, without the module: `reshard()`."""
    keeps_after_backward: str
    """The setting under which a backward pass does not free it."""
    on_engine: bool = False
    """`reshard` is the whole call, and frees the copies of all units."""


@dataclass(frozen=True)
class Reuse:
    """How a gathered copy came to be used again."""

    left_by: LeftBy
    place: str = ""
    """The file and line of the call that gathered it, if that is known."""
    stepped: bool = False
    """An optimizer has stepped since then."""


@dataclass(frozen=True)
class FaultyTensor:
    """A tensor that is not what it should be on this rank."""

    name: str
    drift: float | None = None
    index: tuple[int, ...] | None = None
    whole_index: tuple[int, ...] | None = None
    """The same element, if `index` is one into a shard."""


@dataclass(frozen=True)
class ShardFault:
    """A gathered copy that differs from this rank's shards, or a frozen shard that has changed."""

    cause: Cause
    group: int
    """The key of the shard group."""
    tensors: tuple[FaultyTensor, ...]
    """The first few of the `count` faulty tensors."""
    count: int
    unit: UnitInfo | None = None
    step: int | None = None
    """The step that computed with the weights, if they were stale."""
    reuse: Reuse | None = None
    other_units: int = 0
    """How many other units have the same fault."""


class SyncMechanism(StrEnum):
    """What is meant to keep a tensor's replicas equal."""

    NOBODY = "nobody"
    """The model has no wrapper."""
    UNMANAGED = "unmanaged"
    """The model has a wrapper, which does not know this tensor."""
    WRAPPER = "wrapper"
    """A wrapper such as DDP or FSDP averages its gradient."""
    MESH = "mesh"
    """Tensor parallelism, in which each rank computes the same gradient for itself."""
    USER = "user"
    """The replicas were declared."""
    TIED = "tied"
    """Several pipeline stages hold the tensor, and sum its gradient."""


@dataclass(frozen=True)
class Reducer:
    """The part of a wrapper that averages gradients, in the words that a message needs."""

    name: str
    fix: str
    """The advice to give if it did not run in a checked step."""
    fix_between_checks: str = ""
    """If set, a step without it is also suspected when the cause is unknown."""
    ran: bool | None = None
    """Whether it ran in the checked step, or None if that is not known."""


@dataclass(frozen=True)
class Packing:
    """How the first inner tensor of a wrapper subclass stands for the wrapper's values."""

    itemsize: int
    """The inner tensor's element size if it has one element for each value, or else 0."""
    encoded: bool
    """It holds codes, whose distance says nothing about that of the values."""


class StepLabel(NamedTuple):
    """Where a rank is in the job, by a count that skipped steps do not disturb."""

    collectives: int
    """The collectives since attach on the group that reduces its gradients."""
    since: int
    """Steps since that count last moved."""


class Channel(enum.IntEnum):
    """One kind of value that the ranks of a group compare. Its number is its place in a digest."""

    WEIGHTS = 0
    """The weights that the ranks compute with: replicas, or the gathered copies of shards."""
    TENSORS = enum.auto()
    """Which tensors WEIGHTS stands for: their names and shapes, or the gathers that were read."""
    GRADIENTS = enum.auto()
    """Left out if all are None or zero, since their agreement would prove nothing."""
    GATHERS = enum.auto()
    """How many gathers a shard group has made since attach."""
    OPTIMIZER = enum.auto()
    """Hyperparameters and state. For shards, those that change the update, and the step counts."""
    SETTINGS = enum.auto()
    """The hyperparameters that can change the update, in this step and in the steps before it."""
    SAMPLES = enum.auto()
    """The step history's last samples of the weights. Only the last check of a job has them."""
    SAMPLE_POINT = enum.auto()
    """Which samples those are, and when they were read. Left out if they may rightly differ."""

    @property
    def width(self) -> int:
        """The bytes of its hash. WEIGHTS has more, since most verdicts rest on it."""
        return 8 if self is Channel.WEIGHTS else 4


WEIGHT_CHANNELS = (Channel.TENSORS, Channel.WEIGHTS)

Digest = tuple[int, ...]
"""One hash for each channel of one group, or 0 where a rank has read nothing."""


def digest_of(hashes: Mapping[Channel, int]) -> Digest:
    return tuple(hashes.get(channel, 0) % (1 << 8 * channel.width) for channel in Channel)


@dataclass(frozen=True)
class GroupInfo:
    """One of a rank's groups, and how its checks are matched with those of the other ranks."""

    group: Group
    by_collectives: bool
    """Its checks can be matched by their StepLabel."""
    tensors: int
    lockstep: bool = False
    """Its checks are matched by step, but unequal labels show that they follow different passes."""


@dataclass(frozen=True)
class Coverage:
    """How much of the model was compared, in bytes of unsharded tensors."""

    model: int = 0
    compared: int = 0
    parameters: int = 0
    """The bytes of parameters, without those that the user has asked to leave out."""
    compared_parameters: int = 0
    awaiting_gather: int = 0
    """Parameters that this check did not compare, but that a periodic one will."""

    @property
    def share(self) -> float:
        return self.compared / max(self.model, 1)


@dataclass(frozen=True)
class NonFiniteSource:
    """Since when one rank's samples have held NaN or Inf."""

    step: int
    collectives: int
    """The count of collectives at that step, which orders the ranks under `Join`."""
    backward: int
    """How many backward passes of that step came before, or one of the two values below."""


IN_ENTERING_WEIGHTS, IN_UPDATED_WEIGHTS = -1, 1 << 16


class BatchSign(NamedTuple):
    """What a rank's own gradients in the last few steps say about the batches that it read."""

    last_layers: int = 0
    """A hash, or 0 if they say nothing."""
    first_layer: tuple[int, ...] = (0,) * BATCH_STEPS
    """By step, 256 times the binary logarithm of a norm. On a GPU, the last bits do not repeat."""


NO_BATCH = BatchSign()


@dataclass(frozen=True)
class RankInfo:
    """What seldom changes from one check to the next."""

    host: str
    every: int
    joined: bool = False
    """The model has been under `Join`, so equal step counts do not mean equal progress."""
    groups: tuple[GroupInfo, ...] = ()
    compared_tensors: int = 0
    compared_bytes: int = 0
    uncompared: tuple[Uncompared, ...] = ()
    non_finite_tensors: int = 0
    non_finite: tuple[str, ...] = ()
    warnings: tuple[JobWarning, ...] = ()
    coverage: Coverage = Coverage()
    faults: tuple[ShardFault, ...] = ()
    non_finite_early: bool = False
    """Its own shards held NaN or Inf before this step's gathers spread them."""
    non_finite_source: NonFiniteSource | None = None
    non_finite_at_attach: bool = False
    """The tensors in `non_finite` were so at attach, and it has not spread. It may be meant."""
    device: str = "cpu"
    uuid: str | None = None
    problems: tuple[Problem, ...] = ()
    device_test: DeviceTest | None = None
    mismatches: tuple[Mismatch, ...] = ()
    """The computations of this check that did not repeat."""

    @classmethod
    def of(cls, world: World, every: int = 1) -> "RankInfo":
        return cls(world.host, every, device=world.device, uuid=world.uuid)


@dataclass(frozen=True)
class CheckSummary:
    """Where in the job a rank made a check, and its digests."""

    step: int
    label: StepLabel | None
    digests: tuple[Digest, ...]
    """One for each of the info's groups."""
    offset: int = 0
    """How many steps this rank is known to have skipped."""
    regular: bool = True
    """False for a check that was made only to bring the ranks together."""
    alarm: bool = False
    """It has no digests: the rank has found a fault between two checks, which its info gives."""
    batch: BatchSign = NO_BATCH
    computed: Computed | None = None

    @property
    def count(self) -> int:
        """The step that this rank would be at, had it skipped none."""
        return self.step + self.offset


def is_auto_ignored(name: str, kind: Kind, inferred: bool, auto_ignored: frozenset[str]) -> bool:
    """Whether rank 0 found it to be rank-local. Parameters that a wrapper manages never are."""
    return name in auto_ignored and (inferred or kind is Kind.BUFFER)
