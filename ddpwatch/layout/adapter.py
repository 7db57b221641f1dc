"""What an adapter in `adapters/` tells about a wrapper, and about the units that it gathers."""

import contextlib
import enum
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
)
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import CallCounter
from ddpwatch.compat.stacks import TORCH, UNEXPECTED, Stack, UnknownStackError
from ddpwatch.core.records import Reducer, SyncMechanism, UnitInfo
from ddpwatch.core.report import Kind
from ddpwatch.layout.shards import AxisCut, ShardSpec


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
    own_slice: Tensor | None = None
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


@dataclass(frozen=True)
class OwnedTensor:
    """A parameter that a wrapper keeps in storage of its own, such as a flat buffer."""

    paths: tuple[str, ...]
    """Its paths relative to the wrapper: several, if it is tied."""
    parameter: Tensor
    """The object that an optimizer holds, which may stand for many of these."""
    data: Tensor
    """This rank's elements."""
    shape: tuple[int, ...]
    """The shape of the whole parameter."""
    locate: Callable[[], ShardSpec]
    shared_by_all: bool = False
    """Every rank has a part of `parameter`, even where `data` is empty."""
    module: nn.Module | None = None
    """The module that it was taken from."""
    offset: int = 0
    """Where `data` starts within this rank's part of `parameter`."""


@dataclass
class ModelParallelism:
    """Where a rank's part of a model lies in the whole model. Paths are bare names."""

    renamed: dict[str, str] = field(default_factory=dict)
    """Maps the path of a module or a tensor to its last component in the whole model."""
    cuts: dict[int, AxisCut] = field(default_factory=dict)
    """How each tensor is divided among the ranks, by its id."""
    copies: dict[str, str] = field(default_factory=dict)
    """Maps the path of a tensor that is kept equal to another rank's to the path of that one."""


@dataclass(frozen=True)
class OtherReplicas:
    """Ranks that hold a tensor too, beside those that average its gradient."""

    group: dist.ProcessGroup
    sync: SyncMechanism
    inferred: bool = False
    alias: str | None = None
    """The name by which the replicas match it, if their own names may differ."""


@dataclass(frozen=True)
class Claim:
    """Where a wrapper says that a tensor's replicas are."""

    replica_group: dist.ProcessGroup | None = None
    shard_group: dist.ProcessGroup | None = None
    reduced: bool = True
    """False for a tensor whose gradient the wrapper does not average."""
    inferred: bool = False
    mesh_axis: int | None = None
    """The axis of the DTensor's mesh on which the wrapper averages. It replaces the groups."""
    others: tuple[OtherReplicas, ...] = ()


@dataclass(frozen=True)
class Excluded:
    """The decision not to compare a tensor."""

    reason: str
    """The reason, worded to follow "not compared:"."""
    final: bool = False
    """It holds even if `replicas=` names the tensor."""
    chosen: bool = False
    """The user has asked for this, so it is no gap in the coverage to warn of."""


class OwnGradient(NamedTuple):
    """How to see this rank's gradient of a parameter in one pass, before it is accumulated."""

    leaf: Tensor
    """The tensor for which autograd computes it."""
    group: dist.ProcessGroup
    """The ranks that should each have read another batch."""
    device: torch.device
    find: Callable[[Tensor | None], Tensor | None]
    """Takes what the leaf's hook is given. It must not keep the leaf alive."""


class Adapter:
    """The reader of one wrapper. A subclass sets the class variables and overrides what applies."""

    wrapper_class: ClassVar[tuple[str, str]]
    """The class's module and name. ddpwatch never imports it: a job that uses it has done that."""
    stack: ClassVar[Stack] = TORCH
    """The library that a warning names if the wrapper cannot be read."""
    reducer: ClassVar[Reducer]
    encloses: ClassVar[bool] = False
    """It holds the model as `.module`. Otherwise it changes the model's own class."""
    precedence: ClassVar[int] = 0
    """Among one model's wrappers, the lowest gives `gradient_group` and `claim_outside`."""
    is_engine: ClassVar[bool] = False
    """It takes each micro-batch's gradients out of `.grad`, and belongs to a training library."""
    allows_unused: ClassVar[bool] = False
    """It raises for an unused parameter unless told not to, so a missing gradient may be meant."""
    hides_gathers: ClassVar[str | None] = None
    """Why its gathers can never be read, if so. It follows "the weights are not compared:"."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.path = ""
        """The wrapper's path within the bare model. `TensorEnumerator` sets it."""
        self.obstacle: str | None = None
        """Why the wrapper cannot be read. Once it is set, none of its tensors is compared."""

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Sets `obstacle` if the wrapper's private state is not as the block expects."""
        try:
            yield
        except (*UNEXPECTED, RuntimeError) as error:
            self.obstacle = self.obstacle or self.stack.explain(error)

    @classmethod
    def reads(cls, kind: type) -> bool:
        """Whether it is the adapter for modules of this class."""
        return issubclass(kind, internals.loaded_class(*cls.wrapper_class))

    @classmethod
    def hides_parameters(cls, module: nn.Module) -> bool:
        """Whether such a wrapper around `module` may have taken its parameters away."""
        return False

    @classmethod
    def find_parallelism(cls, path: str, module: nn.Module, found: ModelParallelism) -> None:
        """Records where a module of its library lies in the whole model. It needs no wrapper."""

    def overwrites(self, tensor: Tensor, kind: Kind) -> bool:
        """Whether the next forward pass replaces this rank's values with another rank's."""
        return False

    @property
    def active(self) -> bool:
        """Whether the wrapper has set itself up."""
        return True

    # Called at every check. The first two, and `prepare`, run within `reading`.

    def owned_tensors(self) -> Iterable[OwnedTensor]:
        """Returns the parameters that a walk over the modules would not find."""
        return ()

    def substitutes(self) -> Mapping[tuple[int, str], Tensor | None]:
        """Maps (id of module, attribute) to the tensor to read instead, or to None to skip."""
        return {}

    def reducer_state(self) -> list[int] | int | None:
        """Returns a value that changes whenever the reducer runs. A list must start as zeros."""
        group = self.gradient_group()
        return None if group is None else internals.sequence_number(group)

    def under_join(self) -> bool:
        """Whether torch's `Join` has been used, under which ranks make unequal steps."""
        return False

    @property
    def whole_step(self) -> str | None:
        """The wrapper's method, if any, that steps the optimizer and has more to do after that."""
        return None

    # A wrapper may gather an update only in the next forward pass

    @property
    def gathers_late(self) -> bool:
        """Whether it does, which is the same on every rank. The next three methods serve that."""
        return False

    def note_step(self, *, ended: bool) -> None:
        """Is called as each optimizer step begins, and as it ends."""

    def gather_pending(self) -> bool:
        """Whether the last update may have yet to reach this rank's weights."""
        return False

    def finish_gather(self, present: Container[int]) -> None:
        """Completes the gather, and changes no later result. The `present` ranks all call it."""

    # Called when the model has changed

    def prepare(self) -> Set[int]:
        """Runs before the claims. Returns the ids of tensors to claim even outside the wrapper."""
        return frozenset()

    def units(self) -> Iterable[Unit]:
        """Returns what it gathers for each pass. If this raises, only the shards are checked."""
        return ()

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | Excluded | None:
        """Says where a tensor inside it has replicas. None leaves that to the next wrapper."""
        raise NotImplementedError

    def claim_outside(self, *, trained: bool) -> Claim | None:
        """Says where the replicas are of a plain tensor that no wrapper has claimed."""
        return None

    def averages_after_hooks(self) -> dist.ProcessGroup | None:
        """Returns its group, if a post-accumulate hook still sees this rank's own gradient."""
        return None

    def own_gradient(self, parameter: Tensor, owned: OwnedTensor | None) -> OwnGradient | None:
        """Serves a wrapper that has taken the gradient away by the time of such a hook."""
        return None

    def gradient_group(self) -> dist.ProcessGroup | None:
        """Returns the group that averages gradients last, whose collectives label checks."""
        raise NotImplementedError


_NOT_KNOWN = Excluded("not known to the wrapper")


class EngineAdapter(Adapter):
    """The base for a training library's wrapper, which marks each tensor with its replicas."""

    wrapper_class = ("", "")
    encloses = is_engine = True
    reducing_method: ClassVar[str]
    """The wrapper's method that averages whole gradients."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self._claims: dict[int, Claim | Excluded] = {}
        self._reductions: CallCounter | None = None

    def claims(self) -> Iterator[tuple[Tensor, Claim | Excluded]]:
        """Yields each tensor with its claim. It may raise whatever a missing attribute does."""
        raise NotImplementedError

    def data_parallel_group(self) -> dist.ProcessGroup:
        raise NotImplementedError

    @internals.or_none
    def reducer_state(self) -> int | None:
        """Counts the reductions, since the group's collectives include losses and norms."""
        if self._reductions is None:
            self._reductions = CallCounter(self.wrapper, self.reducing_method)
        return self._reductions.calls if self._reductions else None

    def prepare(self) -> Set[int]:
        self._claims = {id(tensor): claim for tensor, claim in self.claims()}
        return frozenset()

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | Excluded:
        return self._claims.get(id(tensor), _NOT_KNOWN)

    def claim_outside(self, *, trained: bool) -> Claim | None:
        group = self.gradient_group()
        return None if group is None else Claim(group, inferred=not trained)

    def own_gradient(self, parameter: Tensor, owned: OwnedTensor | None) -> OwnGradient | None:
        """An expert's gradient comes from other ranks' batches too."""
        if (group := self.gradient_group()) is None or not getattr(parameter, "allreduce", True):
            return None
        device = vars(self.wrapper).get("device", parameter.device)  # ZeRO-3 may offload it.
        return OwnGradient(parameter, group, device, lambda gradient: gradient)

    @internals.or_none
    def gradient_group(self) -> dist.ProcessGroup | None:
        return self.data_parallel_group()
