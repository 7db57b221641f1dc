"""What a probe is: it follows the training thread's steps, and gives readings at each check."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ddpwatch.compat.optimizers import Named
from ddpwatch.core import hyperparameters
from ddpwatch.core.computations import Computed, DeviceTest, Mismatch
from ddpwatch.core.context import Diagnostics
from ddpwatch.core.detail import ChannelValues, TensorRows
from ddpwatch.core.hyperparameters import NamedValue
from ddpwatch.core.options import Options
from ddpwatch.core.problems import Problem
from ddpwatch.core.ranks import Group
from ddpwatch.core.records import (
    NO_BATCH,
    BatchSign,
    Channel,
    NonFiniteSource,
    ShardFault,
    StepLabel,
)
from ddpwatch.core.step_history import StepHistory
from ddpwatch.core.text import token
from ddpwatch.core.warnings import JobWarning
from ddpwatch.fingerprints.reading import FingerprintTable
from ddpwatch.layout.entries import TensorInfo
from ddpwatch.layout.tracker import LayoutTracker, LiveTensors
from ddpwatch.sampling.inputs import Inputs
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.sampling.selection import ComparedTensors


@dataclass(frozen=True)
class Reading:
    """One channel of one group at one check: a hash for the digest, and what stands behind it.

    The hashes of readings with the same channel and group are added. The last two fields are
    called only if the coordinator asks for details.
    """

    group: Group
    channel: Channel
    hash: int
    values: Sequence[ChannelValues] = ()
    tensors: Callable[[], TensorRows] | None = None
    history: Callable[[int], StepHistory] | None = None
    """It takes the number of steps that are wanted."""

    @classmethod
    def of(cls, group: Group, channel: Channel, values: Mapping[str, object]) -> "Reading":
        """Returns a reading of a few named numbers or texts."""
        named = [NamedValue(name, token(repr(each)), repr(each)) for name, each in values.items()]
        return cls(group, channel, values_hash(named), [ChannelValues(channel, tuple(named))])


def values_hash(values: Iterable[NamedValue]) -> int:
    """Returns a hash that is equal for equal values, in whichever order they come."""
    return sum(token(each.name + hyperparameters.comparable(each)) for each in values)


@dataclass
class CheckReadings:
    """What all probes have read for one check. The exchange thread fills it, without torch."""

    step: int
    compared: ComparedTensors
    readings: list[Reading] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)
    faults: list[ShardFault] = field(default_factory=list)
    """The faults that this rank has found without comparing itself with another."""
    problems: list[Problem] = field(default_factory=list)
    replicas: FingerprintTable = field(default_factory=FingerprintTable)
    """The fingerprints of the layout's entries."""
    shards: FingerprintTable = field(default_factory=FingerprintTable)
    """The fingerprints of the layout's lone shards."""
    gathered: Mapping[str, int] | None = field(default_factory=dict)
    """The hashes of the gathered copies, by name. None if the check follows no watched pass."""
    non_finite: list[tuple[TensorInfo, int]] = field(default_factory=list)
    """The tensors that hold NaN or Inf, each with its hash."""
    non_finite_early: bool = False
    finite: bool = True
    """False if some of `non_finite` are a fault. It is set once all probes have added theirs."""
    non_zero_gradient: Callable[[int], bool | None] = lambda optimizer_index: None
    """Tells whether a replica had a gradient other than zeros. None if that was not read."""
    find_non_finite_source: Callable[[], NonFiniteSource | None] = lambda: None
    batch: BatchSign = NO_BATCH
    device_test: DeviceTest | None = None
    computed: Computed | None = None
    mismatches: tuple[Mismatch, ...] = ()


class ProbeResult:
    """What a probe has read for a check. It must hold no tensor: a check may wait for long.

    A probe that starts fingerprints returns a subclass, since a GPU delivers those later.
    """

    def __init__(self, readings: Sequence[Reading] = ()) -> None:
        self._readings = readings

    def done(self) -> bool:
        """Whether the device has delivered everything. `add_to` is called only after that."""
        return True

    def add_to(self, check: CheckReadings) -> None:
        check.readings += self._readings

    def conclude(self, check: CheckReadings) -> None:
        """Is called after `add_to` of every probe, to draw on what the others have read."""


@dataclass(frozen=True)
class ProbeContext:
    """What all probes of one sampler share."""

    tracker: LayoutTracker
    counter: StepCounter
    options: Options
    optimizers: Callable[[], Named]
    diagnostics: Diagnostics | None
    """None without a monitor, when there is one check and no step."""


@dataclass(frozen=True, slots=True)
class Update:
    """One call of an optimizer's `step`. A training step has one for each of its optimizers."""

    optimizer: str | None
    """Its name. None for a step that no hook saw, such as one of `monitor.step()`."""
    closure: bool
    """The passes run within it: in a closure, or in the same CUDA graph."""
    ends_step: bool
    late: bool
    """It belongs to a training step that has been counted already."""
    settings_only: bool
    """A replay has made it already, so of its inputs only the hyperparameters can be read."""


class OrdinaryStep(NamedTuple):
    """All that a probe does in a step of one optimizer, without a closure and far from a check."""

    begin: Callable[[int | None, bool], bool] = lambda collectives, replayed: True
    """It returns False, and does nothing, if the step needs the probe's methods after all."""
    end: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class CheckRequest:
    """What a probe is given to make its readings from."""

    live: LiveTensors
    inputs: tuple[Inputs, ...]
    """What went into the update of each optimizer that was seen to step."""
    between_steps: bool
    last: bool
    """The monitor is stopping."""


@dataclass(frozen=True)
class MidStep:
    """What has already happened when a monitor is attached from inside an optimizer's step."""

    collectives: int | None
    """How many had run on the default group when the optimizer was made."""
    after_backward: bool
    first: bool
    """This is the first step of the job."""


class Probe:
    """Reads one kind of thing on the training thread. Only `take` must be overridden.

    No method may call the store or start a collective. Apart from a device's first use, only the
    two that are given `seconds` may wait for one.
    """

    follows_steps = True
    """False spares every step the calls of this probe. It is read again after `on_layout`."""
    follows_ordinary_steps = True
    """False if it has work only in and just before checked steps."""

    def __init__(self, context: ProbeContext) -> None:
        self.context = context

    @classmethod
    def applies(cls, context: ProbeContext) -> bool:
        return True

    def take(self, request: CheckRequest) -> ProbeResult | None:
        """Starts this probe's readings for a check."""
        raise NotImplementedError

    # In every step, if it follows steps, so these must be quick

    def before_update(
        self, update: Update, label: StepLabel | None, live: Callable[[], LiveTensors]
    ) -> None:
        """An optimizer begins. `label` is None unless it ends the step. Calling `live` is slow."""

    def after_update(self, update: Update, *, final: bool) -> None:
        """An optimizer has returned. The weights are `final` if the replicas should now agree."""

    def end_step(self) -> None:
        """The step is about to be counted."""

    def begin_step(self, *, checked: bool) -> None:
        """The last step has been counted, and this one's forward pass is yet to come."""

    def take_alarm(self, seconds: float = 0.0) -> tuple[int, ProbeResult] | None:
        """Returns the step and the faults that must not wait for the next check."""
        return None

    def ordinary_step(self, optimizer: str) -> OrdinaryStep | None:
        """Returns two calls that can stand for all of those above, or None if there are none."""
        return None

    # Now and then

    def on_layout(self) -> None:
        """The tracker has listed the model's tensors again, and its plan may be new."""

    def on_attach(self, live: LiveTensors) -> None:
        """The monitor has been attached, and its first check is taken or deferred."""

    def on_mid_step_attach(self, mid_step: MidStep) -> None:
        """It follows `on_attach` if a step was already under way."""

    def on_missed_step(self) -> None:
        """The last step ended unnoticed, and was counted only after this step's passes."""

    def on_new_optimizer(self, name: str, live: LiveTensors) -> None:
        """A new optimizer has taken this name, and is about to make its first watched update."""

    def on_stand_in(self, name: str) -> None:
        """An optimizer that is not followed yet is updating the parameters of this one."""

    def on_raise(self) -> None:
        """DivergenceError is being raised. The script may catch it and go on."""

    def on_repair(self) -> None:
        """`resync` has made the replicas equal."""

    def finish(self, seconds: float) -> None:
        """The monitor is stopping. Waits for what the device has yet to write."""

    def close(self) -> None:
        """Removes all hooks."""
