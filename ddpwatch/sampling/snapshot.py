"""Fingerprints what goes into a step and what comes out. Nothing here waits for a device."""

import array
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.core.records import StepLabel
from ddpwatch.core.shard_faults import BEFORE_STEP
from ddpwatch.fingerprints import Pending
from ddpwatch.fingerprints.tables import PendingChecksums, PendingFingerprints, start_checksums
from ddpwatch.layout import Layout, LiveTensors
from ddpwatch.sampling.frozen import FrozenHistory
from ddpwatch.sampling.gather_readings import CopyReading, CopyRow
from ddpwatch.sampling.gathers import GatherReadings
from ddpwatch.sampling.history.ring import StepRing

_FEW_GRADIENTS = 4
_MAX_DEPTH = 4
NOT_HYPERPARAMETERS = ("params", "param_names")
_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Values:
    """Named tensors and scalars, each of which belongs to a slot or a parameter group."""

    owners: list[int]
    names: list[str]
    tensors: PendingChecksums
    scalars: list[tuple[int, str, str]]
    """Owner, name and the value as text."""
    paged: frozenset[int]
    """The owners with a tensor that was not read."""


@dataclass(frozen=True)
class Gradients:
    """The checksums of a step's gradients."""

    slots: Sequence[int]
    """Those that were looked at."""
    present: list[int]
    tensors: PendingChecksums
    measured: list[int]
    """Those that are present too, and got a fingerprint in place of a checksum."""
    fingerprints: Pending
    reduced: tuple[bool | None, ...]
    """Whether each of the layout's reducers ran since the last step."""


@dataclass(frozen=True)
class Entering:
    """The checksums of weights before the optimizer changed them."""

    positions: Sequence[int]
    tensors: PendingChecksums


@dataclass(frozen=True)
class ShardInputs:
    """How one optimizer updates the shards that it holds, by their positions in the layout."""

    groups: Mapping[int, int]
    """Each one's position in `Inputs.groups`."""
    steps: Values
    group_steps: Values
    """Of the groups that are partitioned, by their positions in `Inputs.groups`."""


@dataclass(frozen=True)
class Inputs:
    """What went into one optimizer's step. It explains a divergence."""

    slots: Sequence[int]
    """Those that the optimizer holds."""
    groups: list[str]
    """The names of its parameter groups."""
    updating_groups: list[str]
    hyperparameters: Values
    state: Values | None = None
    hides_state: bool = False
    entering: Entering | None = None
    gradients: Gradients | None = None
    closure: bool = False
    collectives: int = 0
    """Those that the optimizer started."""
    may_skip: bool = False
    """Its `step` does nothing after an overflow, as a fused optimizer's under GradScaler."""
    shards: ShardInputs | None = None
    slot_groups: Sequence[int] = ()
    """For each of `slots`, the position in `groups` of the one that updates it, or -1."""
    copies: Sequence[CopyReading] = ()
    """The weights that the step's all-gather will make equal. Only these can raise the alarm."""

    def reads(self) -> Iterator[Pending | PendingChecksums]:
        for part in (self.hyperparameters, self.state, self.entering, self.gradients):
            if part is not None:
                yield part.tensors
        yield from (each.read for each in self.copies)
        if self.gradients:
            yield self.gradients.fingerprints
        if self.shards:
            yield self.shards.steps.tensors
            yield self.shards.group_steps.tensors


@dataclass(frozen=True)
class ShardReadings:
    """What a check reads of the tensors of which this rank holds a shard."""

    weights: Pending
    """Of the layout's lone shards."""
    frozen: FrozenHistory
    gathers: GatherReadings | None
    """None without a monitor."""

    def done(self) -> bool:
        earlier = {each.read for each in self.frozen.baselines.values()}
        reads = all(read.done() for read in (self.weights, *earlier))
        return reads and (self.gathers is None or self.gathers.done())


@dataclass(frozen=True)
class Snapshot:
    """The fingerprints of one check, which a GPU may still be computing."""

    step: int
    label: StepLabel | None
    layout: Layout
    weights: PendingFingerprints
    inputs: tuple[Inputs, ...]
    """One for each optimizer that was seen to step."""
    joined: bool = False
    offset: int = 0
    regular: bool = True
    shards: ShardReadings | None = None
    between_steps: bool = False
    ring: StepRing | None = None
    first_layer_gradients: tuple[Pending, ...] = ()
    """This rank's own, in the last few steps that measured one."""

    def done(self) -> bool:
        """Whether the device has delivered all of its fingerprints."""
        reads = (read.done() for part in self.inputs for read in part.reads())
        inputs = itertools.chain(reads, (read.done() for read in self.first_layer_gradients))
        return self.weights.done() and all(inputs) and (self.shards is None or self.shards.done())

    def size(self) -> int:
        """The number of fingerprints that it holds, roughly."""
        states = (part.state for part in self.inputs if part.state)
        weights = 3 * len(self.layout.entries) + 7 * len(self.layout.shards)
        return weights + sum(len(state.names) for state in states)


def read_settings(live: LiveTensors, optimizers: OptimizerView, *, with_state: bool) -> Inputs:
    """The hyperparameters and the state."""
    held = {id(parameter) for *_, parameter in optimizers.parameters()}
    group_of = optimizers.updating_group_of()
    slots: Sequence[int] = range(len(live.parameters))
    if not held.issuperset(map(id, live.parameters)):
        slots = [slot for slot in slots if id(live.parameters[slot]) in held]
    state, states = None, optimizers.states() if with_state else {}
    if with_state:
        keys = ((slot, id(live.parameters[slot])) for slot in slots)
        state = _read(((s, states.get(key)) for s, key in keys if key not in optimizers.owners), ())
    hyperparameters = _read(enumerate(optimizers.settings()), NOT_HYPERPARAMETERS)
    sharded = live.layout.shard_groups
    return Inputs(
        slots,
        list(optimizers.groups),
        optimizers.updating_groups,
        hyperparameters,
        state,
        optimizers.hides_state,
        shards=_read_shard_inputs(live, optimizers, group_of, states) if sharded else None,
        slot_groups=array.array("i", (group_of.get(id(live.parameters[s]), -1) for s in slots)),
    )


def _read_shard_inputs(
    live: LiveTensors,
    optimizers: OptimizerView,
    group_of: Mapping[int, int],
    states: Mapping[int, Any],
) -> ShardInputs:
    groups, steps = {}, []
    for at, key in enumerate(map(id, live.shard_parameters)):
        if key in group_of and key not in optimizers.masters:
            groups[at], state = group_of[key], states.get(key)
            if live.layout.shards[at].stepped_everywhere and isinstance(state, Mapping):
                steps += [(at, {"step": state["step"]})] if "step" in state else []
    return ShardInputs(groups, _read(steps, ()), _read(_group_steps(optimizers, states), ()))


def _group_steps(
    optimizers: OptimizerView, states: Mapping[int, Any]
) -> Iterator[tuple[int, object]]:
    """A rank that has no part of a group gives another's count, since all are stepped together."""
    for number, name in enumerate(optimizers.groups):
        if name in optimizers.partitioned_groups:
            own = (states.get(id(tensor)) for tensor in optimizers.held_in(name))
            found = itertools.chain(own, states.values())
            counted = (each for each in found if isinstance(each, Mapping) and "step" in each)
            yield from ((number, {"step": each["step"]}) for each in itertools.islice(counted, 1))


def read_entering(live: LiveTensors, stepped: Collection[int | None]) -> Entering:
    """Leaves out the weights of the slots that another optimizer has `stepped` already."""
    if not stepped:
        return Entering(range(len(live.tensors)), start_checksums(live.tensors))
    positions = [p for p, entry in enumerate(live.layout.entries) if entry.slot not in stepped]
    return Entering(positions, start_checksums([live.tensors[p] for p in positions]))


def read_before_gather(live: LiveTensors) -> list[CopyReading]:
    readings = []
    for owners, positions in live.layout.regathered.items():
        entries = [live.layout.entries[position] for position in positions]
        rows = [CopyRow(BEFORE_STEP + e.name, e.name, e.shape, e.dtype) for e in entries]
        read = fingerprints.start([live.tensors[position] for position in positions])
        readings.append(CopyReading(owners, rows, read))
    return readings


def read_gradients(
    live: LiveTensors,
    optimizers: OptimizerView,
    slots: Sequence[int],
    reduced: tuple[bool | None, ...],
    *,
    few: bool,
) -> Gradients:
    """`few` reads just the smallest: enough to tell whether ranks are in one step."""
    if few:
        own = filter(set(slots).__contains__, live.layout.slots_by_size)
        slots = list(itertools.islice(own, _FEW_GRADIENTS))
    gradients = zip(slots, optimizers.gradients(live.parameters[s] for s in slots), strict=True)
    found = {slot: gradient for slot, gradient in gradients if gradient is not None}
    measured = {slot: found.pop(slot) for slot in live.layout.measured_slots if slot in found}
    checksums = start_checksums(_local(found.values()))
    prints = fingerprints.start(_local(measured.values()))
    return Gradients(slots, list(found), checksums, list(measured), prints, reduced)


def _read(owners: Iterable[tuple[int, object]], skipped: tuple[str, ...]) -> Values:
    numbers: list[int] = []
    names: list[str] = []
    tensors: list[Tensor] = []
    scalars, paged = [], set()
    for number, values in owners:
        for key, value in values.items() if isinstance(values, Mapping) else ():
            if _is_paged(value):
                paged.add(number)
            elif type(value) is Tensor:
                numbers.append(number)
                names.append(key)
                tensors.append(value)
            elif key not in skipped:
                for name, leaf in _leaves(str(key), value, 0):
                    if isinstance(leaf, Tensor):
                        numbers.append(number)
                        names.append(name)
                        tensors.append(leaf)
                    else:
                        scalars.append((number, name, leaf))
    return Values(numbers, names, start_checksums(_local(tensors)), scalars, frozenset(paged))


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor | str]]:
    """Other objects are passed over: their text may hold an address, which differs by rank."""
    if isinstance(value, Tensor):
        if not _is_paged(value):
            yield name, value
    elif isinstance(value, float):  # Also NumPy's, which a scheduler may leave on some ranks.
        yield name, repr(float(value))
    elif isinstance(value, _SCALARS):
        yield name, repr(value)
    elif isinstance(value, list | tuple) and all(type(item) in _SCALARS for item in value):
        yield name, repr(tuple(value))
    elif isinstance(value, list | tuple | dict) and depth < _MAX_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, int | str):
                yield from _leaves(f"{name}.{key}", item, depth + 1)


def _is_paged(value: object) -> bool:
    """bitsandbytes' paged state is managed memory: reading it would move it off the GPU."""
    return getattr(value, "is_paged", False) is True


def _local(tensors: Iterable[Tensor]) -> list[Tensor]:
    distributed = internals.dtensor_class()
    return [internals.local_tensor(t) if type(t) in distributed else t for t in tensors]
