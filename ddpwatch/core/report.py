"""The result of a check, as users, files and every output see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ddpwatch.core import codec
from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.text import StrEnum
from ddpwatch.core.warnings import WarningCode

FORMAT = 1


class Status(StrEnum):
    """The result of a check."""

    IN_SYNC = "in_sync"
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"
    NOTHING_TO_COMPARE = "nothing_to_compare"


class Kind(StrEnum):
    """What sort of tensor or value a finding is about."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    GRADIENT = "gradient"
    OPTIMIZER_STATE = "optimizer_state"
    HYPERPARAMETER = "hyperparameter"


WEIGHTS = (Kind.PARAMETER, Kind.BUFFER)
"""The kinds that raise the alarm. The others only explain it."""


class Cause(StrEnum):
    """Why replicas differ, in order of precedence."""

    INITIAL_STATE = "initial_state"
    SKIPPED_STEP = "skipped_step"
    HYPERPARAMETERS = "hyperparameters"
    SINGLE_ELEMENT = "single_element"
    STALE_GATHERED_WEIGHTS = "stale_gathered_weights"
    GATHER_CORRUPTED = "gather_corrupted"
    WRITTEN_OUTSIDE_STEP = "written_outside_step"
    BUFFER_DRIFT = "buffer_drift"
    NOT_WRAPPED = "not_wrapped"
    UNMANAGED_PARAMETER = "unmanaged_parameter"
    GRADIENTS_NOT_REDUCED = "gradients_not_reduced"
    GRADIENTS_MODIFIED = "gradients_modified"
    OPTIMIZER_STATE = "optimizer_state"
    OPTIMIZER_UPDATE = "optimizer_update"
    UNKNOWN = "unknown"


IN_GATHERS = (Cause.STALE_GATHERED_WEIGHTS, Cause.GATHER_CORRUPTED)
"""The causes that only a check which sees a gather can find, or find to be over."""

OTHER_WORLDS = "replicated across torchft's replica groups"
MASTER = ".master"
"""It ends the name of an optimizer's copy of a parameter."""
MIN_ELEMENTS = 32
"""In a smaller tensor, one differing element is no sign of a flipped bit."""

RESOLUTION = 1e-6
"""A smaller drift is rounding noise."""


class Trend(StrEnum):
    """How an incident's drift has changed since its first check."""

    GROWING = "growing"
    STEADY = "steady"
    SHRINKING = "shrinking"


@dataclass(frozen=True)
class Finding:
    """One tensor or value on which replicas disagree."""

    kind: Kind
    name: str
    cohorts: tuple[Ranks, ...]
    drift: float | None = None
    """Estimated ‖Δ‖/‖w‖. None for evidence, unequal shapes, NaN and Inf."""
    index: tuple[int, ...] | None = None
    """The element, where exactly one differs; within the local shard if the tensor is sharded."""
    values: tuple[str, ...] = ()
    """What each cohort holds, where a few words can say it."""
    inferred: bool = False
    """No wrapper declares these ranks replicas; the rest of the layout implies it."""


@dataclass(frozen=True)
class Suspect:
    """A cause that fits, with the evidence for it and the fix."""

    cause: Cause
    evidence: str
    fix: str


@dataclass(frozen=True)
class Outlier:
    """A rank that may be at fault: one outside the majority, or any if there is no majority."""

    rank: int
    host: str
    tensors: int


@dataclass(frozen=True)
class Host:
    """A machine, and its ranks."""

    name: str
    ranks: Ranks


FOUND_LOCAL = "found to be rank-local"
"""The reason for leaving out tensors that differ where that may be on purpose."""


AWAITS_GATHER = "sharded, and compared only as a checked step gathers it"
"""The reason for leaving out FSDP's parameters, at a check that saw no pass."""


@dataclass(frozen=True)
class Uncompared:
    """The tensors that were left out for one reason."""

    reason: str
    tensors: int
    nbytes: int
    examples: tuple[str, ...]


@dataclass(frozen=True)
class Drift:
    """An incident's largest drift at one check."""

    step: int
    drift: float


@dataclass(frozen=True)
class Report:
    """One check of the whole job. docs/reports.md describes each field."""

    status: Status
    step: int
    last_good_step: int | None = None
    cause: Cause | None = None
    suspects: tuple[Suspect, ...] = ()
    findings: tuple[Finding, ...] = ()
    omitted_findings: int = 0
    max_drift: float = 0.0
    diverged_tensors: int = 0
    diverged_ranks: int = 0
    outliers: tuple[Outlier, ...] = ()
    hosts: tuple[Host, ...] = ()
    ranks: Ranks = NOBODY
    missing_ranks: Ranks = NOBODY
    unresponsive_ranks: Ranks = NOBODY
    unexamined_ranks: Ranks = NOBODY
    compared_tensors: int = 0
    compared_bytes: int = 0
    uncompared_bytes: int = 0
    uncompared: tuple[Uncompared, ...] = ()
    non_finite_tensors: int = 0
    non_finite: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    incident_step: int | None = None
    drift_history: tuple[Drift, ...] = ()
    trend: Trend | None = None
    checkpoint: str | None = None
    time: float = 0.0
    path: str | None = None
    coverage: float | None = None
    warning_codes: tuple[str, ...] = ()
    global_step: int | None = None
    last_good_global_step: int | None = None
    incident_global_step: int | None = None
    run: str | None = None
    every: int | None = None
    first_bad_step: int | None = None
    first_bad_global_step: int | None = None
    non_finite_ranks: Ranks = NOBODY
    from_history: bool = False
    optimizer_compared: bool | None = None
    safe_step: int | None = None
    safe_global_step: int | None = None
    earlier_faults: int = 0
    damaged_shards: bool = False

    @property
    def healthy(self) -> bool:
        """Whether the ranks are in sync, their weights are finite, and no fault is in force."""
        faults = self.non_finite_tensors, self.damaged_shards, self.incident_step is not None
        return self.status is Status.IN_SYNC and not any(faults)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values; this is what is written to disk."""
        return {"format": FORMAT, **codec.dump(self), "healthy": self.healthy}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        """The inverse of `to_dict`. Raises ValueError, with the reason, for anything else."""
        version = data.get("format") if isinstance(data, Mapping) else None
        if type(version) is not int or version < 1 or "status" not in data:
            raise ValueError("it is not a ddpwatch report")
        if version > FORMAT:
            raise ValueError(f"its format is {version}; upgrade ddpwatch, which reads {FORMAT}")
        return codec.load(cls, dict(data))

    def __str__(self) -> str:
        from ddpwatch.core.message import message  # It imports this module.

        return message(self)


def saw_no_gather(report: Report) -> bool:
    """Whether it is of an FSDP model, and found no fault, but could see only the shards."""
    awaited = any(group.reason == AWAITS_GATHER for group in report.uncompared)
    return awaited and report.status in (Status.IN_SYNC, Status.NOTHING_TO_COMPARE)


def saw_non_finite(report: Report) -> bool:
    """Whether weights hold NaN or Inf. As a job ends, the samples alone may show that."""
    return bool(report.non_finite_tensors) or WarningCode.NON_FINITE_SOURCE in report.warning_codes


class DivergenceError(RuntimeError):
    """Replicas differ. `report` says where and why."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
