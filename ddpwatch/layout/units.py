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
    """Such as a full-precision copy for a checkpoint, which the script may also write to."""


class Origin(enum.Enum):
    """Where the copy comes from."""

    SHARDS = enum.auto()
    KEPT = enum.auto()
    """The unit was still gathered."""
    REGATHERED = enum.auto()
    """From pieces of an earlier copy, as under an integer `reshard_after_forward`."""
    EARLY = enum.auto()
    """From the shards, by a gather that began before the last optimizer step."""


class GatheredTensor(NamedTuple):
    """One parameter of a gathered unit."""

    parts: Sequence[Tensor]
    """The copy without its padding. An all-gather extension may gather several tensors."""
    slot: Tensor | None = None
    """What this rank contributed to it. None if that is nothing, or not a cast of the shard."""
    shard: Tensor | None = None
    start: tuple[int, ...] = ()
    """Of the slot within the copy. If the slot is flat, within the flattened copy."""
    written: bool = False
    """The model itself writes to the copy, as `Embedding(max_norm=...)` does."""
    outdated: bool | None = None
    """If the copy is older than this call, whatever the origin: whether the shard is known to
    have been written to since. If not, the script may as well have written to the copy."""


class UnknownUnitError(UnknownStackError):
    """A wrapper's gathers cannot be watched. The message says why."""


class Unit:
    """Parameters that are gathered and freed together. An adapter makes one for each."""

    methods: ClassVar[tuple[str, ...]]
    """Those of `owner` after which the copy is ready for the current stream."""
    reshard: ClassVar[str]
    keeps_after_backward: ClassVar[str]
    """These two are as in `UnitInfo`."""

    reduces: ClassVar[str | None] = None
    """The method of `owner` that averages the gradients, if `local_gradient` works before it."""
    title: ClassVar[str] = "FSDP unit"
    counts_gathers: ClassVar[bool] = True
    """Each origin other than `KEPT` is a collective, so the ranks' counts of those agree."""

    def __init__(self, owner: Any, device: torch.device, subject: Any = None) -> None:
        self.owner = owner
        self.device = device
        """Of the copy. Offloaded shards are elsewhere."""
        self.subject = subject
        """If the owner serves many units, the first argument of the calls for this one."""
        self.key = id(owner), id(subject)

    def info(self, path: str, module_class: str) -> UnitInfo:
        """The arguments are those of the wrapper's module."""
        return UnitInfo(path, module_class, self.reshard, self.keeps_after_backward)

    def shard_group(self) -> dist.ProcessGroup:
        raise NotImplementedError

    def keys(self) -> Sequence[Hashable]:
        """For each parameter, the `TensorRef.key` of its shard."""
        raise NotImplementedError

    def copies(self) -> Iterable[tuple[int, Tensor]]:
        """What `model.parameters()` gives while the unit is gathered, with places in `keys`."""
        return ()

    def classify(self) -> tuple[Pass, Origin | None]:
        """Just before each of `methods`, so it must be quick. None if it gathers nothing."""
        raise NotImplementedError

    def note_update(self) -> None:
        """After each optimizer step, so it must be quick too."""

    def stays_gathered(self) -> bool:
        """Whether the forward pass that is beginning will leave a copy behind."""
        raise NotImplementedError

    def is_root(self) -> bool:
        raise NotImplementedError

    def is_training(self) -> bool:
        """False after `model.eval()`."""
        raise NotImplementedError

    def shard_version(self) -> int:
        """A number that changes with most writes to all the shards."""
        raise NotImplementedError

    def gathered(self) -> Sequence[GatheredTensor]:
        """Just after one of `methods`, in the order of `keys`."""
        raise NotImplementedError

    def local_gradient(self, place: int) -> Tensor | None:
        """This rank's own, of the whole parameter at this place in `keys`."""
        raise NotImplementedError

    def release(self) -> None:
        """Frees the copy, if there is one. Every rank of the group must call it."""
        raise NotImplementedError
