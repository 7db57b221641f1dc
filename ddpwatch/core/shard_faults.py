"""What a rank can find in its own shards, with no other rank to compare with."""

from dataclasses import dataclass

from ddpwatch.core.report import Cause
from ddpwatch.core.text import StrEnum

BEFORE_STEP = "before the step:"
"""It begins the keys of weights that the script may have written to since their last gather."""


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
    """Of its module, within the bare model."""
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
    """The first few."""
    count: int
    unit: UnitInfo | None = None
    step: int | None = None
    """For stale weights, the step that computed with them."""
    reuse: Reuse | None = None
    other_units: int = 0
    """Those with the same fault."""
