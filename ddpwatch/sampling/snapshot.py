"""Fingerprints what goes into a step and what comes out. Nothing here waits for a device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core.records import StepLabel
from ddpwatch.fingerprints import Pending
from ddpwatch.layout import Layout, LiveTensors

_FEW_GRADIENTS = 4
_MAX_DEPTH = 4
NOT_HYPERPARAMETERS = ("params", "param_names")
_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Values:
    """Named tensors and scalars, each of which belongs to a slot or a parameter group."""

    owners: list[int]
    names: list[str]
    tensors: Pending
    scalars: list[tuple[int, str, str]]
    """Owner, name and the value as text."""


@dataclass(frozen=True)
class Gradients:
    """The checksums of a step's gradients."""

    slots: Sequence[int]
    """Those that were looked at."""
    present: list[int]
    tensors: Pending
    reduced: tuple[bool | None, ...] = ()
    """Whether each of the layout's reducers ran since the last step."""


@dataclass(frozen=True)
class Inputs:
    """What went into a step. It explains a divergence, and never raises the alarm."""

    entering: Pending | None = None
    gradients: Gradients | None = None
    state: Values | None = None
    hyperparameters: Values | None = None
    closure: bool = False


@dataclass(frozen=True)
class Snapshot:
    """The fingerprints of one check, which a GPU may still be computing."""

    step: int
    label: StepLabel | None
    layout: Layout
    weights: Pending
    inputs: Inputs
    joined: bool = False
    offset: int = 0
    regular: bool = True

    def parts(self) -> Iterator[Pending]:
        inputs = self.inputs
        yield self.weights
        if inputs.entering is not None:
            yield inputs.entering
        for part in (inputs.gradients, inputs.state, inputs.hyperparameters):
            if part is not None:
                yield part.tensors

    def done(self) -> bool:
        """Whether the device has delivered all of its fingerprints."""
        return all(part.done() for part in self.parts())

    def size(self) -> int:
        """The number of fingerprints that it holds, roughly."""
        state = self.inputs.state
        return 3 * len(self.layout.entries) + (len(state.names) if state else 0)


def read_gradients(
    live: LiveTensors, reduced: tuple[bool | None, ...], *, parameters_only: bool
) -> Gradients:
    """`parameters_only` reads just the smallest: enough to tell whether ranks are in one step."""
    parameters = live.parameters
    slots: Sequence[int] = range(len(parameters))
    if parameters_only:
        slots = live.layout.slots_by_size[:_FEW_GRADIENTS]
    gradients = [(slot, grad) for slot in slots if (grad := parameters[slot].grad) is not None]
    tensors = _start([gradient for _, gradient in gradients])
    return Gradients(slots, [slot for slot, _ in gradients], tensors, reduced)


def read_state(live: LiveTensors, state: Mapping[Any, Any]) -> Values:
    # By id: hashing a tensor is a call into Python, and `state` would add the keys it lacks.
    by_id = {id(parameter): values for parameter, values in state.items()}
    return _read((by_id.get(id(parameter), {}) for parameter in live.parameters), ())


def read_hyperparameters(groups: Iterable[Mapping[str, Any]]) -> Values:
    return _read(groups, NOT_HYPERPARAMETERS)


def _read(owners: Iterable[object], skipped: tuple[str, ...]) -> Values:
    numbers: list[int] = []
    names: list[str] = []
    tensors: list[Tensor] = []
    scalars = []
    for number, values in enumerate(owners):
        for key, value in values.items() if isinstance(values, Mapping) else ():
            if _is_paged(value):
                continue
            if type(value) is Tensor:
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
    return Values(numbers, names, _start(tensors), scalars)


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


def _start(tensors: list[Tensor]) -> Pending:
    """The inputs of a step only have to be told equal or not, which checksums do."""
    if distributed := internals.dtensor_class():
        tensors = [internals.local_tensor(t) if type(t) in distributed else t for t in tensors]
    return fingerprints.start(tensors, checksums=True)
