"""What is known about one divergence, for the rules in `causes`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ddpwatch.core.detail import WeightRecord
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Ranks
from ddpwatch.core.records import SyncMechanism
from ddpwatch.core.report import Finding
from ddpwatch.verdict.evidence import InputDiffs
from ddpwatch.verdict.results import Noise


@dataclass(frozen=True, slots=True)
class DivergedTensor:
    """A parameter or buffer that has diverged."""

    weight: WeightRecord
    finding: Finding
    inputs: InputDiffs


@dataclass(frozen=True)
class Divergence:
    """All that the rules may go by."""

    tensors: tuple[DivergedTensor, ...]
    settings: Options
    initial: bool = False
    """They differed before any step that was seen."""
    after_forward: bool = False
    """A forward pass ran before the first check."""
    just_equal: bool = False
    """They were checked equal after the last step that ended before this check began."""
    explicit: bool = False
    """The check ran between two steps, so it has no gradients, and its state is a step's result."""
    counts: tuple[tuple[int, Ranks], ...] = ()
    """The steps that the ranks have made, if these differ since they were last in sync."""
    one_sided: tuple[str, ...] = ()
    """Of several optimizers, those that only some ranks stepped."""
    out_of_step: bool = False
    joined: bool = False
    hyperparameters: tuple[Finding, ...] = ()
    equal_hyperparameters: bool = False
    closure: bool = False
    optimized: bool = False
    collectives: int = 0
    """Those that the optimizer started within the step."""
    seeded_apart: frozenset[str] = frozenset()
    """Inferred replicas that differed from the start."""
    noise: Noise | None = None
    """What earlier checks took for rounding noise."""
    suspect_hosts: Mapping[int, str] | None = None
    """The hosts of the ranks outside the largest cohort, or of all if there is no majority."""

    def names(self, test: Callable[[DivergedTensor], object]) -> list[str]:
        return [tensor.weight.name for tensor in self.tensors if test(tensor)]

    def trained(self, sync: SyncMechanism) -> list[str]:
        return self.names(
            lambda tensor: tensor.weight.form.sync is sync and tensor.weight.form.trained
        )

    def with_bad_gradient(self, *mechanisms: SyncMechanism) -> list[DivergedTensor]:
        return [t for t in self.tensors if t.inputs.gradient and t.weight.form.sync in mechanisms]
