"""The data that the verdict takes, remembers and gives."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ddpwatch.core.ranks import NOBODY, Ranks, ReplicaGroup
from ddpwatch.core.records import BatchSign, Digest
from ddpwatch.core.report import Finding, Kind, Report, Status, Suspect
from ddpwatch.core.warnings import JobWarning

_CLOSE_NORMS = 4


@dataclass(frozen=True)
class GroupCheck:
    """The ranks of one replica group at one point of the job."""

    replicas: ReplicaGroup
    digests: Mapping[int, Digest]
    """By rank, of those that answered."""
    steps: Mapping[int, int]
    tensors: int = 0
    aligned: bool = True
    """False if nothing confirms that the ranks were in the same step."""
    out_of_step: bool = False
    """The ranks made equally many steps, but at different points of the job."""
    joined: bool = False
    """The model has been under `Join`, where ranks make different numbers of steps by design."""
    explicit: bool = False
    """All ranks called for it between two steps."""
    trained: bool = False
    """The model has made steps that were not counted."""
    sharded: bool = False
    """It is a shard group."""
    same_batch: bool = False
    """The ranks' own gradients were equal in the last few steps."""

    @property
    def step(self) -> int:
        return max(self.steps.values())

    @property
    def initial(self) -> bool:
        return self.step == 0 and not self.trained

    @property
    def complete(self) -> bool:
        return len(self.digests) == len(self.replicas.ranks)


def is_same_batch(signs: Collection[BatchSign]) -> bool:
    """Whether the last layers' gradients are equal, and the first layer's norms within 1%."""
    hashes = {sign.last_layers for sign in signs}
    if len(signs) < 2 or len(hashes) > 1 or 0 in hashes:
        return False
    by_step = zip(*(sign.first_layer for sign in signs), strict=True)
    return all(max(norms) - min(norms) <= _CLOSE_NORMS for norms in by_step)


@dataclass(frozen=True)
class Noise:
    """Rounding noise between the replicas of one group."""

    names: tuple[str, ...]
    drift: float
    """At the last check."""


@dataclass(frozen=True)
class GroupState:
    """What earlier checks showed about one replica group."""

    last_good: int | None = None
    exact: bool = False
    """At `last_good` the bytes were equal, and not just within the tolerance."""
    good_since: int = 0
    """The first of the checks up to `last_good` that were all in sync."""
    last_bad: int = 0
    """Of a shard group, the last check that it failed."""
    weights: int | None = None
    lags: Mapping[int, int] = field(default_factory=dict)
    """By rank, how many steps it was behind at `last_good`. Zeros are left out."""
    compared: bool = False
    same_model: bool = False
    """The tensors that the ranks have in common were once equal, so they are replicas."""
    reshaped: frozenset[str] = frozenset()
    """Parameters whose shape or dtype differed even then."""
    other_models: tuple[frozenset[int], str] | None = None
    """The layouts of ranks that hold different models, and the warning that says so."""
    by_design: frozenset[tuple[Kind, str]] = frozenset()
    """Evidence that differed while the weights stayed in sync."""
    alarmed: frozenset[str] = frozenset()
    """Non-persistent buffers that differed at attach."""
    undecided: frozenset[str] = frozenset()
    """Inferred replicas that differed from the start. Their gradients will tell what they are."""
    undecided_checks: int = 0
    seeded_apart: frozenset[str] = frozenset()
    """Those whose gradients have shown them to be replicas."""
    noise: Noise | None = None
    diverged: bool = False
    """Until the ranks are in sync again, no difference is taken for noise."""
    after_forward: bool = False
    """A forward pass ran before the first check, as under `ddpwatch run`."""
    unequal_settings: str = ""
    """In words, hyperparameters that differ without proof of harm."""


@dataclass(frozen=True)
class Result:
    """What one comparison found, between replicas or against a checkpoint."""

    status: Status
    last_good: int | None = None
    findings: tuple[Finding, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    outliers: Mapping[int, int] = field(default_factory=dict)
    """By rank that may be at fault, the number of tensors in which it may be."""
    unexamined: Ranks = NOBODY
    warnings: tuple[JobWarning, ...] = ()
    omitted_findings: int = 0
    """Evidence beyond what a report has room for, which was only counted."""
    first_bad: int | None = None
    """The step at which it began, if that was seen."""


@dataclass(frozen=True, slots=True)
class SetAside:
    """A tensor that the ranks count as compared, but that was taken to be rank-local."""

    name: str
    kind: Kind
    nbytes: int
    covered_bytes: int


@dataclass(frozen=True, kw_only=True)
class GroupResult(Result):
    """The result of one replica group's check."""

    check: GroupCheck
    auto_ignored: frozenset[str] = frozenset()
    """Tensors that this check found to be rank-local."""
    set_aside: tuple[SetAside, ...] = ()
    cleared: bool = False
    """All of the group's ranks were compared in all that can be, and nothing was wrong."""
    lone_shards: bool = False
    """It is a shard group whose details list shards without a replica."""


@dataclass(frozen=True)
class Verdict:
    """A report, with what the ranks must know to act on it."""

    report: Report
    new_incident: bool = False
    """An incident begins with this report."""
    incident_open: bool = False
    """Some replica group is still diverged, though perhaps not one in this report."""
    committed: bool = False
    """The ranks that made this check wait for it, and raise DivergenceError when it arrives."""
    warnings: tuple[JobWarning, ...] = ()
    """The report's, with their topics. They are for rank 0's log, and are not sent on."""
    late_ranks: Ranks = NOBODY
    """Those of the report's unresponsive ranks that are known to be alive."""


@dataclass(frozen=True)
class RankLocal:
    """The names that checks have shown to differ between ranks on purpose."""

    weights: tuple[str, ...]
    settings: tuple[str, ...]
    """Optimizer state and hyperparameters."""
