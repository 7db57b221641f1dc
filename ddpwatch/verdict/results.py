"""The data that the verdict takes, remembers and gives."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Set
from dataclasses import dataclass, field

from ddpwatch.core.computations import AS_USUAL, Computed, Orders
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import NOBODY, Group, Ranks, group_ranks
from ddpwatch.core.records import (
    IN_UPDATED_WEIGHTS,
    BatchSign,
    Channel,
    CheckSummary,
    Digest,
    GroupInfo,
    NonFiniteSource,
    RankInfo,
)
from ddpwatch.core.report import Finding, Kind, Report, Status, Suspect
from ddpwatch.core.warnings import JobWarning

_CLOSE_NORMS = 4

Shown = Callable[[int], int]
"""Turns a step into the trainer's number for it."""
Guard = Callable[[], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class VerdictContext:
    """What a comparison needs besides the ranks' records."""

    options: Options
    auto_ignored: frozenset[str] = frozenset()
    hosts: Mapping[int, str] = field(default_factory=dict)
    shown: Shown = int
    guard: Guard = contextlib.nullcontext
    """It surrounds each use of the step histories, whose failure must not cost the verdict."""


@dataclass(frozen=True)
class GroupCheck:
    """The digests of one group's ranks at one point of the job."""

    group: Group
    digests: Mapping[int, Digest]
    """By rank, for the ranks that answered."""
    steps: Mapping[int, int]
    tensors: int = 0
    aligned: bool = True
    """False if nothing confirms that the ranks were in the same step."""
    out_of_step: bool = False
    """The ranks made equally many steps, but at different points of the job."""
    joined: bool = False
    """The model has been under `Join`, where ranks make different numbers of steps by design."""
    between_steps: bool = False
    """It is a blocking check or the job's last, and so has not seen the inputs of a step."""
    trained: bool = False
    """The model has made steps that were not counted."""
    same_batch: bool = False
    """The ranks' own gradients were equal in the last few steps."""

    @functools.cached_property
    def step(self) -> int:
        return max(self.steps.values())

    @property
    def initial(self) -> bool:
        return self.step == 0 and not self.trained

    @property
    def complete(self) -> bool:
        return len(self.digests) == len(self.group.ranks)

    def hashes(self, *channels: Channel) -> dict[int, Hashable]:
        """Returns each rank's hashes of these channels, or of all if none is given."""
        pick = operator.itemgetter(*channels or Channel)
        return dict(zip(self.digests, map(pick, self.digests.values()), strict=True))

    def differs(self, *channels: Channel) -> bool:
        pick = operator.itemgetter(*channels or Channel)
        return len(set(map(pick, self.digests.values()))) > 1


def group_checks(
    infos: Mapping[int, RankInfo], summaries: Mapping[int, CheckSummary]
) -> list[GroupCheck]:
    """Returns one check for each group, from one summary for each rank."""
    found: dict[int, tuple[GroupInfo, dict[int, Digest]]] = {}
    for rank, summary in summaries.items():
        for info, digest in zip(infos[rank].groups, summary.digests, strict=True):
            found.setdefault(info.group.key, (info, {}))[1][rank] = digest
    return [
        GroupCheck(
            info.group,
            digests,
            {rank: summaries[rank].step for rank in digests},
            info.tensors,
            between_steps=True,
            same_batch=is_same_batch([summaries[rank].batch for rank in digests]),
        )
        for info, digests in found.values()
    ]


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
    """The largest drift at the last check."""


@dataclass(frozen=True)
class GroupState:
    """What earlier checks showed about one group."""

    last_good: int | None = None
    exact: bool = False
    """At `last_good` the bytes were equal, and not just within the tolerance."""
    good_since: int = 0
    """The first of the checks up to `last_good` that were all in sync."""
    last_bad: int = 0
    """The last check that a shard group failed."""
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
    """The inputs that differed while the weights stayed in sync."""
    alarmed: frozenset[str] = frozenset()
    """Non-persistent buffers that differed at attach."""
    undecided: frozenset[str] = frozenset()
    """Inferred replicas that differed from the start. Their gradients will tell what they are."""
    undecided_checks: int = 0
    seeded_apart: frozenset[str] = frozenset()
    """Inferred replicas that differed from the start, and whose gradients are equal."""
    noise: Noise | None = None
    diverged: bool = False
    """Until the ranks are in sync again, no difference is taken for noise."""
    after_forward: bool = False
    """A forward pass ran before the first check, as under `ddpwatch run`."""
    unequal_settings: str = ""
    """A description of hyperparameters that differ without proof of harm."""

    def uneven_counts(
        self, check: GroupCheck, *, alone: bool = False
    ) -> tuple[tuple[int, Ranks], ...]:
        """Returns the ranks by their step counts, if those have moved apart since `last_good`.

        If the counts `alone` raise the alarm, as they do for shards, they must prove a fault.
        """
        if len({steps + self.lags.get(rank, 0) for rank, steps in check.steps.items()}) == 1:
            return ()
        counts = tuple(sorted(group_ranks(check.steps.items()).items(), reverse=True))
        if alone or check.group.sharded:
            return () if check.joined or len(counts) == 1 else counts
        return () if check.joined and len(counts) == 1 else counts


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
    """How many findings were only counted, since a report has no room for them."""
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
    """The result of one group's check."""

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
    """An incident begins with this report, whose `fault` says of which kind."""
    incident_open: bool = False
    """Some replica group is still diverged, though perhaps not one in this report."""
    committed: bool = False
    """The ranks that made this check wait for it, and raise DivergenceError when it arrives."""
    warnings: tuple[JobWarning, ...] = ()
    """The report's warnings with their topics, for rank 0's log."""
    late_ranks: Ranks = NOBODY
    """The report's unresponsive ranks that are known to be alive."""
    repair_from: int | None = None
    """The rank to copy from, if the policy is "repair" and this fault allows one."""
    compute_orders: Orders = AS_USUAL


@dataclass(frozen=True)
class RankLocal:
    """The names that checks have shown to differ between ranks on purpose."""

    weights: tuple[str, ...]
    settings: tuple[str, ...]
    """Optimizer state and hyperparameters."""


@dataclass(frozen=True)
class Participants:
    """The ranks that took part in a check, and those that did not."""

    step: int
    infos: Mapping[int, RankInfo]
    """By rank, for the ranks that took part."""
    hosts: Mapping[int, str]
    unresponsive: Ranks = NOBODY
    late: Ranks = NOBODY
    """The unresponsive ranks whose process has answered."""
    not_stepping: Ranks = NOBODY
    """Ranks that take part in training, but have missed two checks in a row."""
    detached: Ranks = NOBODY
    """Ranks that have stopped their monitors, and missed two checks in a row."""
    stalled: Mapping[int, JobWarning | None] = field(default_factory=dict)
    """Ranks whose weights change without a step that is seen, each with the reason if known."""
    skipping: Ranks = NOBODY
    """Ranks that have missed a check while their backward passes go on."""
    between_steps: bool = False
    callers: Ranks | None = None
    """The ranks of a blocking check. With `group=`, they may be only some of the replicas."""
    computed: Mapping[int, Computed] = field(default_factory=dict)
    """By rank, what the compute checks gave."""

    @property
    def joined(self) -> bool:
        return any(info.joined for info in self.infos.values())

    @property
    def non_finite_at_attach(self) -> bool:
        """Whether the weights hold NaN or Inf only where they did at attach."""
        return {i.non_finite_at_attach for i in self.infos.values() if i.non_finite} == {True}

    def lacks_training_rank(self, absent: Set[int]) -> bool:
        """Whether a rank that still trains is absent. One that has joined does not train."""
        if self.callers is not None:
            return not absent.isdisjoint(self.callers)
        if self.unresponsive or self.not_stepping:
            return True
        return not absent.isdisjoint(self.skipping) if self.joined else bool(absent)

    def first_non_finite(self) -> dict[int, NonFiniteSource]:
        """The ranks whose samples were the first to hold NaN or Inf."""
        joined = self.joined
        sources = {
            r: source for r, info in self.infos.items() if (source := info.non_finite_source)
        }
        times = {r: (s.collectives if joined else s.step, s.backward) for r, s in sources.items()}
        first = min(times.values(), default=None)
        return {rank: source for rank, source in sources.items() if times[rank] == first}

    def non_finite_ranks(self) -> list[int]:
        """Returns the first ranks with NaN, unless all had it at once or an update spread it."""
        first = self.first_non_finite()
        spread = any(source.backward == IN_UPDATED_WEIGHTS for source in first.values())
        return [] if spread or len(first) == len(self.infos) else sorted(first)
