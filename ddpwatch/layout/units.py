"""What ddpwatch needs to know about parameters that a wrapper gathers for each pass."""

import enum
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat.stacks import UnknownStackError
from ddpwatch.core.shard_faults import UnitInfo


class Pass(enum.Enum):
    """What a unit is being gathered for."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    MANUAL = enum.auto()
    """The script has asked for it, outside a pass."""
    UNREAD = enum.auto()
    """The copy is not to be read: the script may write to it, as to one for a checkpoint."""


class Origin(enum.Enum):
    """Where the copy comes from."""

    SHARDS = enum.auto()
    KEPT = enum.auto()
    """The unit was still gathered."""
    REGATHERED = enum.auto()
    """It is gathered from an earlier copy, as under an integer `reshard_after_forward`."""
    EARLY = enum.auto()
    """It is gathered from the shards, by a gather that began before the last optimizer step."""


class GatheredTensor(NamedTuple):
    """One parameter of a gathered unit."""

    parts: Sequence[Tensor]
    """The copy without its padding. An all-gather extension may gather several tensors."""
    slot: Tensor | None = None
    """This rank's slice of the copy. None if that is empty, or not a cast of the shard."""
    shard: Tensor | None = None
    start: tuple[int, ...] = ()
    """Where that slice starts in the copy or, if the slice is flat, in the flattened copy."""
    written: bool = False
    """The model itself writes to the copy, as `Embedding(max_norm=...)` does."""
    outdated: bool | None = None
    """Whether the shard is known to have been written to since the copy was gathered.

    It is None if this call gathered the copy. If False, the script may have written to the copy.
    """


class UnknownUnitError(UnknownStackError):
    """A wrapper's gathers cannot be watched. The message says why."""


class Unit:
    """Parameters that are gathered and freed together. An adapter makes one for each."""

    methods: ClassVar[tuple[str, ...]]
    """The methods of `owner` after which the copy is ready for the current stream."""
    reshard: ClassVar[str]
    keeps_after_backward: ClassVar[str]
    """This and `reshard` are the words that messages take from `UnitInfo`."""

    reduces: ClassVar[str | None] = None
    """The method of `owner` that averages the gradients, if `local_gradient` works before it."""
    title: ClassVar[str] = "FSDP unit"
    counts_gathers: ClassVar[bool] = True
    """Each origin other than `KEPT` is a collective, so the ranks' counts of those agree."""

    def __init__(self, owner: Any, device: torch.device, subject: Any = None) -> None:
        self.owner = owner
        self.device = device
        """The device of the gathered copy. Offloaded shards are elsewhere."""
        self.subject = subject
        """The first argument of the calls for this unit, if the owner serves many units."""
        self.key = id(owner), id(subject)

    def info(self, path: str, module_class: str) -> UnitInfo:
        """Describes the unit, given the path and the class of the wrapper's module."""
        return UnitInfo(path, module_class, self.reshard, self.keeps_after_backward)

    def shard_group(self) -> dist.ProcessGroup:
        raise NotImplementedError

    def keys(self) -> Sequence[Hashable]:
        """Returns the `TensorRef.key` of each parameter's shard."""
        raise NotImplementedError

    def copies(self) -> Iterable[tuple[int, Tensor]]:
        """Yields the parameters that the model has while gathered, with their places in `keys`."""
        return ()

    def classify(self) -> tuple[Pass, Origin | None]:
        """Says what the coming call of one of `methods` is for, and where its copy comes from.

        The origin is None if it gathers nothing. This runs before each call, so it must be quick.
        """
        raise NotImplementedError

    def note_update(self) -> None:
        """Is called after each optimizer step, so it must be quick too."""

    def stays_gathered(self) -> bool:
        """Whether the forward pass that is beginning will leave a copy behind."""
        raise NotImplementedError

    def is_root(self) -> bool:
        raise NotImplementedError

    def is_training(self) -> bool:
        """Whether the module is in training mode."""
        raise NotImplementedError

    def shard_version(self) -> int:
        """Returns a number that changes with most writes to all the shards."""
        raise NotImplementedError

    def gathered(self) -> Sequence[GatheredTensor]:
        """Returns the gathered parameters in the order of `keys`, just after one of `methods`."""
        raise NotImplementedError

    def local_gradient(self, place: int) -> Tensor | None:
        """Returns this rank's own gradient of the whole parameter at this place in `keys`."""
        raise NotImplementedError

    def release(self) -> None:
        """Frees the copy, if there is one. Every rank of the group must call it."""
        raise NotImplementedError
