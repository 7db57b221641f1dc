"""What is known about one step in which ranks differed. The rules go by nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ddpwatch.core.detail import WeightForm
from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.records import Channel, ShardFault, SyncMechanism
from ddpwatch.core.report import Finding, Kind
from ddpwatch.verdict.inputs import InputDiffs, Values
from ddpwatch.verdict.results import Noise, VerdictContext


@dataclass(frozen=True, slots=True)
class TensorEvidence:
    """A parameter or buffer that differs, or one that the step history samples."""

    name: str
    form: WeightForm
    inputs: InputDiffs
    drift: float | None = None
    index: tuple[int, ...] | None = None
    """The element, where exactly one differs."""
    differs: bool = True
    """False for a sampled parameter that the step left equal."""


@dataclass(frozen=True)
class Samples:
    """What only the step history knows about the first bad step. Steps are the trainer's."""

    step: int
    parted: Ranks
    """The ranks that began to differ from the largest cohort in this step."""
    rest: Ranks
    settings_until: int
    """The last step for which the first differing hyperparameter went on differing."""
    skipped_on: Ranks = NOBODY
    optimizer_skipped_on: Ranks = NOBODY
    """The ranks that left out one of several optimizers."""
    written_on: Ranks = NOBODY
    """The ranks whose weights entered this step other than the last step left them."""
    reset_on: Ranks = NOBODY
    """The ranks that alone cleared or loaded the optimizer's state just before it."""
    gradients_certain: bool = True
    """The gradients are known to be from one iteration, and read before the update began."""
    follows_unequal_gradients: bool = False
    """The gradients of the step before differed, which may explain unequal state."""
    other_inputs_equal: bool = False
    """The update has no inputs that the samples lack, and a check has found the state equal."""


@dataclass(frozen=True)
class Evidence:
    """What a check, the step history, or a rank's look at its own shards has found."""

    context: VerdictContext
    tensors: tuple[TensorEvidence, ...] = ()
    values: Values = field(default_factory=dict)
    samples: Samples | None = None
    """None if whole tensors were read. Equal samples prove less than equal tensors."""
    sharded: bool = False
    joined: bool = False
    between_steps: bool = False
    """The check ran between two steps, so it has no gradients, and its state is a step's result."""
    initial: bool = False
    """The replicas differed before any step that was seen."""
    after_forward: bool = False
    """A forward pass ran before the first check."""
    just_equal: bool = False
    """The last update is ruled out: its result was seen to be equal, or a later write was seen."""
    counts: tuple[tuple[int, Ranks], ...] = ()
    """The ranks by their step counts, if those have moved apart since they were last in sync."""
    one_sided: tuple[str, ...] = ()
    """The optimizers that only some ranks stepped."""
    out_of_step: bool = False
    identical_hyperparameters: bool = False
    closure: bool = False
    optimized: bool = True
    """Whether an optimizer is watched at all."""
    collectives: int = 0
    """How many collectives the optimizer started within the step."""
    seeded_apart: frozenset[str] = frozenset()
    """Inferred replicas that differed from the start."""
    noise: Noise | None = None
    """What earlier checks took for rounding noise."""
    suspect_ranks: Ranks = NOBODY
    """The ranks outside the majority, or all if there is none."""
    copies: tuple[Finding, ...] = ()
    """The gathered copies that differ between ranks."""
    copies_before_step: bool = False
    """All of those were read before the step's own all-gather made them equal again."""
    fault: ShardFault | None = None
    """The first of the faults with one cause that `suspect_ranks` found in their own shards."""

    @property
    def hyperparameters(self) -> list[Finding]:
        return self.differing(Channel.OPTIMIZER)

    @property
    def step_name(self) -> str:
        return f"step {self.samples.step}" if self.samples else "this step"

    @property
    def gradients_certain(self) -> bool:
        return self.samples is None or self.samples.gradients_certain

    def names(self, test: Callable[[TensorEvidence], object]) -> list[str]:
        return [tensor.name for tensor in self.tensors if test(tensor)]

    def trained(self, sync: SyncMechanism) -> list[str]:
        return self.names(lambda tensor: tensor.form.sync is sync and tensor.form.trained)

    def with_bad_gradient(self, *mechanisms: SyncMechanism) -> list[TensorEvidence]:
        return [t for t in self.tensors if t.inputs.gradient and t.form.sync in mechanisms]

    def differing(self, channel: Channel, kind: Kind = Kind.HYPERPARAMETER) -> list[Finding]:
        """Returns the channel's named values that differ. Step counts are OPTIMIZER_STATE."""
        return [finding for finding in self.values.get(channel, ()) if finding.kind is kind]
