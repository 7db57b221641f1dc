"""Starts checksums of what goes into an optimizer's update. Nothing here waits for a device."""

import array
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import SCALARS, Named, OptimizerView, state_leaves
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.core import hyperparameters
from ddpwatch.core.options import Options
from ddpwatch.core.records import BEFORE_STEP
from ddpwatch.core.text import token
from ddpwatch.fingerprints import Pending
from ddpwatch.fingerprints.reading import PendingChecksums, start_checksums
from ddpwatch.layout import Layout, LiveTensors
from ddpwatch.layout.tracker import LayoutTracker
from ddpwatch.sampling.gather_readings import CopyReading, CopyRow
from ddpwatch.sampling.schedule import StepCounter

_FEW_GRADIENTS = 4
NOT_HYPERPARAMETERS = ("params", "param_names")
_SCALAR_NAMES = ("lr", "step")
_MAX_TEXT = 80
_PAGED = "is_paged"
_PLACES: "weakref.WeakKeyDictionary[Layout, dict[object, _Places]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Values:
    """Named tensors and scalars, each of which belongs to a parameter or a parameter group."""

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

    indices: Sequence[int]
    """The parameters that were looked at."""
    present: list[int]
    tensors: PendingChecksums
    measured: list[int]
    """The parameters whose gradient got a fingerprint in place of a checksum."""
    fingerprints: Pending
    reduced: tuple[bool | None, ...]
    """Whether each of the layout's reducers ran since the last step."""
    absent: Sequence[int]
    """The ids of all the optimizer's tensors whose `.grad` was None, also of shards."""


@dataclass(frozen=True)
class Entering:
    """The checksums of weights before the optimizer changed them."""

    positions: Sequence[int]
    tensors: PendingChecksums


@dataclass(frozen=True)
class ShardInputs:
    """How one optimizer updates the shards that it holds, by their positions in the layout."""

    groups: Mapping[int, int]
    """Each shard's position in `Inputs.groups`."""
    steps: Values
    group_steps: Values
    """The step counts of the partitioned groups, by their positions in `Inputs.groups`."""


@dataclass(frozen=True)
class Inputs:
    """What went into one optimizer's step. It explains a divergence."""

    indices: Sequence[int]
    """The parameters that the optimizer holds."""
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
    """How many collectives the optimizer started."""
    may_skip: bool = False
    """Its `step` does nothing after an overflow, as a fused optimizer's under GradScaler."""
    shards: ShardInputs | None = None
    group_numbers: Sequence[int] = ()
    """For each of `indices`, the position in `groups` of the one that updates it, or -1."""
    copies: Sequence[CopyReading] = ()
    """The weights before the step's all-gather, which would hide a difference between ranks."""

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


def named_values(values: Values) -> Iterator[tuple[int, str, int, str]]:
    """Yields the owner, name, token and text of each value. Call it once they are delivered."""
    found = values.tensors.result()
    for owner, name, value in zip(values.owners, values.names, found.values, strict=True):
        size = found.sizes.get(value) if name in _SCALAR_NAMES else None
        yield owner, str(name), value, "" if size is None else hyperparameters.format_value(size)
    for owner, name, text in values.scalars:
        yield owner, name, token(text), text[:_MAX_TEXT]


@dataclass(frozen=True)
class _Stepping:
    """An optimizer whose inputs were read, until its `step` returns."""

    name: str
    live: LiveTensors
    inputs: Inputs
    collectives: int | None


class InputReader:
    """Collects the inputs of each optimizer that steps in a checked step."""

    def __init__(
        self,
        tracker: LayoutTracker,
        counter: StepCounter,
        optimizers: Callable[[], Named],
        options: Options,
    ) -> None:
        self.reducers_after_step: list[object] | None = None
        """The reducers' states as the last step ended, if they were read then."""
        self._tracker, self._optimizers, self._few = tracker, optimizers, options.parameters_only
        self._counter = counter
        self.stepping: _Stepping | None = None
        self._inputs: dict[str, Inputs] = {}
        self._layout: Layout | None = None

    def reducer_states(self) -> list[object]:
        """None stands for an unknown state. A replay changes none, although it reduces."""
        reducers = plan.reducers if (plan := self._tracker.plan) else ()
        return [None if self._counter.passes_replayed else e.reducer_state() for e in reducers]

    def begin(
        self,
        name: str,
        live: LiveTensors,
        *,
        closure: bool,
        just_checked: bool,
        settings_only: bool,
    ) -> None:
        """Call before the optimizer of this name runs, which may overwrite the gradients."""
        optimizer = self._optimizers()[name]
        if live.layout is not self._layout:
            self._inputs, self._layout = {}, live.layout
        view, entering = OptimizerView({name: optimizer}), None
        if settings_only:
            self._inputs[name] = replace(read_settings(live, view, with_state=False), closure=True)
            return
        inputs = read_settings(live, view, with_state=not self._few)
        # The entering weights tell something only if they were compared after the last step.
        if just_checked and not self._few:
            entering = _read_entering(
                live, {s for each in self._inputs.values() for s in each.indices}
            )
        may_skip = hasattr(optimizer, "found_inf") or adapter_of(optimizer) is not None
        inputs = replace(inputs, entering=entering, closure=closure, may_skip=may_skip)
        if not (self._few or self._tracker.late_gatherers or self._inputs):
            inputs = replace(inputs, copies=_read_before_gather(live))
        if closure:  # Backward has yet to run, with collectives that are not the optimizer's.
            self.stepping = _Stepping(name, live, inputs, None)
        else:
            inputs = self._with_gradients(live, view, inputs)
            self.stepping = _Stepping(name, live, inputs, internals.collectives_on_all_groups())

    def finish(self, list_tensors: Callable[[], LiveTensors]) -> LiveTensors | None:
        """Call as that optimizer's `step` returns. Returns the tensors, if it has listed them."""
        stepping, self.stepping = self.stepping, None
        if stepping is None:
            return None
        live, inputs = stepping.live, stepping.inputs
        if inputs.closure:
            live = list_tensors()  # A forward pass has run, and may have replaced tensors.
            view = OptimizerView({stepping.name: self._optimizers()[stepping.name]})
            if live.layout.entries != stepping.live.layout.entries:
                inputs = read_settings(live, view, with_state=False)
                inputs, self._inputs = replace(inputs, closure=True), {}
            inputs, self._layout = self._with_gradients(live, view, inputs), live.layout
        elif stepping.collectives is not None:
            started = (internals.collectives_on_all_groups() or 0) - stepping.collectives
            inputs = replace(inputs, collectives=max(started, 0))
        self._inputs[stepping.name] = inputs
        return live

    def collected(self) -> "StepInputs":
        return StepInputs(tuple(self._inputs.values()), self._layout)

    def clear(self) -> None:
        self.stepping, self._inputs = None, {}

    def _with_gradients(self, live: LiveTensors, view: OptimizerView, inputs: Inputs) -> Inputs:
        before, now = self.reducers_after_step, self.reducer_states()
        if before is None or len(before) != len(now):
            before = [None] * len(now)
        reduced = tuple(
            None if None in (a, b) else a != b for a, b in zip(before, now, strict=True)
        )
        gradients = _read_gradients(live, view, inputs.indices, reduced, few=self._few)
        return replace(inputs, gradients=gradients)


class StepInputs(NamedTuple):
    """The inputs of one step's optimizers, and the layout by which they are numbered."""

    inputs: tuple[Inputs, ...] = ()
    layout: Layout | None = None

    def for_layout(self, layout: Layout) -> tuple[Inputs, ...]:
        """Returns () if the model has changed since they were read."""
        return self.inputs if layout is self.layout else ()


def read_settings(live: LiveTensors, optimizers: OptimizerView, *, with_state: bool) -> Inputs:
    """Reads the hyperparameters, and the state if asked to."""
    indices, keys, group_of, group_numbers = _places(live, optimizers)
    state, states = None, optimizers.states() if with_state else {}
    if with_state:
        whole = (
            {k: v for k, v in states.items() if k not in optimizers.owners}
            if optimizers.owners
            else states
        )
        state = _read(indices, list(map(whole.get, keys, itertools.repeat({}))))
    settings = list(optimizers.settings())
    hyperparameters = _read(range(len(settings)), settings, NOT_HYPERPARAMETERS)
    sharded = live.layout.shard_groups
    return Inputs(
        indices,
        list(optimizers.groups),
        optimizers.updating_groups,
        hyperparameters,
        state,
        optimizers.hides_state,
        shards=_read_shard_inputs(live, optimizers, group_of, states) if sharded else None,
        group_numbers=group_numbers,
    )


class _Places(NamedTuple):
    """Where some optimizers' parameters are in a layout."""

    indices: Sequence[int]
    keys: Sequence[int]
    """The id of each."""
    group_of: Mapping[int, int]
    group_numbers: Sequence[int]


def _places(live: LiveTensors, optimizers: OptimizerView) -> _Places:
    """A layout lasts only while the optimizers hold the same parameters, so few calls compute."""
    sizes = tuple((name, len(optimizers.held_in(name))) for name in optimizers.groups)
    known = _PLACES.setdefault(live.layout, {})
    if sizes not in known:
        held, keys = set(map(id, optimizers.tensors())), list(map(id, live.parameters))
        indices = array.array("i", (index for index, key in enumerate(keys) if key in held))
        keys, group_of = [keys[index] for index in indices], optimizers.updating_group_of()
        numbers = array.array("i", (group_of.get(key, -1) for key in keys))
        known[sizes] = _Places(indices, keys, group_of if live.layout.shard_groups else {}, numbers)
    return known[sizes]


def _read_shard_inputs(
    live: LiveTensors,
    optimizers: OptimizerView,
    group_of: Mapping[int, int],
    states: Mapping[int, Any],
) -> ShardInputs:
    groups, steps = {}, {}
    for at, key in enumerate(map(id, live.shard_parameters)):
        if key in group_of and key not in optimizers.masters:
            groups[at], state = group_of[key], states.get(key)
            if live.layout.shards[at].stepped_everywhere and isinstance(state, Mapping):
                steps[at] = {"step": state["step"]} if "step" in state else {}
    by_group = dict(_group_steps(optimizers, states))
    return ShardInputs(groups, _read(steps, steps.values()), _read(by_group, by_group.values()))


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


def _read_entering(live: LiveTensors, stepped: Collection[int | None]) -> Entering:
    """Leaves out the weights of the indices that another optimizer has `stepped` already."""
    if not stepped:
        return Entering(range(len(live.tensors)), start_checksums(live.tensors))
    positions = [
        p for p, entry in enumerate(live.layout.entries) if entry.optimizer_index not in stepped
    ]
    return Entering(positions, start_checksums([live.tensors[p] for p in positions]))


def _read_before_gather(live: LiveTensors) -> list[CopyReading]:
    readings = []
    for owners, positions in live.layout.regathered.items():
        entries = [live.layout.entries[position] for position in positions]
        rows = [CopyRow(BEFORE_STEP + e.name, e.name, e.shape, e.dtype) for e in entries]
        read = fingerprints.start([live.tensors[position] for position in positions])
        readings.append(CopyReading(owners, rows, read))
    return readings


def _read_gradients(
    live: LiveTensors,
    optimizers: OptimizerView,
    indices: Sequence[int],
    reduced: tuple[bool | None, ...],
    *,
    few: bool,
) -> Gradients:
    """`few` reads just the smallest: enough to tell whether ranks are in one step."""
    if few:
        own = filter(set(indices).__contains__, live.layout.indices_by_size)
        indices = list(itertools.islice(own, _FEW_GRADIENTS))
    gradients = optimizers.gradients(map(live.parameters.__getitem__, indices))
    found = {i: each for i, each in zip(indices, gradients, strict=True) if each is not None}
    measured = {index: found.pop(index) for index in live.layout.measured_indices if index in found}
    checksums = start_checksums(_local(found.values()))
    prints = fingerprints.start(_local(measured.values()))
    plain = () if optimizers.masters else optimizers.tensors()
    absent = array.array("Q", [id(each) for each in plain if each.grad is None])
    return Gradients(indices, list(found), checksums, list(measured), prints, reduced, absent)


def _read(owners: Iterable[int], held: Collection[Any], skipped: tuple[str, ...] = ()) -> Values:
    """`held` has each owner's mapping of named values."""
    chain = itertools.chain.from_iterable
    if set(map(type, held)) == {dict}:
        flat = list(chain(map(dict.values, held)))
        # Most state is nothing but tensors, and needs no loop in Python.
        if set(map(type, flat)) == {Tensor} and not any(
            map(hasattr, flat, itertools.repeat(_PAGED))
        ):
            repeated = list(chain(map(itertools.repeat, owners, map(len, held))))
            return Values(repeated, list(chain(held)), start_checksums(flat), [], frozenset())
    numbers: list[int] = []
    names: list[str] = []
    tensors: list[Tensor] = []
    scalars, paged = [], set()
    for number, values in zip(owners, held, strict=True):
        for key, value in values.items() if isinstance(values, Mapping) else ():
            if _is_paged(value):
                paged.add(number)
            elif type(value) is Tensor:
                numbers.append(number)
                names.append(key)
                tensors.append(value)
            elif key not in skipped:
                for name, leaf in _leaves(str(key), value):
                    if isinstance(leaf, Tensor):
                        numbers.append(number)
                        names.append(name)
                        tensors.append(leaf)
                    else:
                        scalars.append((number, name, leaf))
    return Values(numbers, names, start_checksums(_local(tensors)), scalars, frozenset(paged))


def _leaves(name: str, value: object) -> Iterator[tuple[str, Tensor | str]]:
    """Other objects are passed over: a configuration or an address may differ from rank to rank."""
    for keys, leaf in state_leaves(value, dict):
        if not all(isinstance(key, int | str) for key in keys) or _is_paged(leaf):
            continue
        path = ".".join(map(str, (name, *keys))) if keys else name
        if isinstance(leaf, Tensor):
            yield path, leaf
        elif isinstance(leaf, float):  # Also NumPy's, which a scheduler may leave on some ranks.
            yield path, repr(float(leaf))
        elif isinstance(leaf, SCALARS):
            yield path, repr(leaf)
        elif isinstance(leaf, list | tuple):
            yield path, repr(tuple(leaf))


def _is_paged(value: object) -> bool:
    """bitsandbytes' paged state is managed memory: reading it would move it off the GPU."""
    return getattr(value, _PAGED, False) is True


def _local(tensors: Iterable[Tensor]) -> list[Tensor]:
    distributed = internals.dtensor_class()
    return [internals.local_tensor(t) if type(t) in distributed else t for t in tensors]
