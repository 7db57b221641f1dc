"""Every metric, as a function of a monitor's state. docs/alerting.md lists them for users."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from ddpwatch.core import release
from ddpwatch.core.context import Stage
from ddpwatch.core.report import (
    WEIGHTS,
    Cause,
    FaultKind,
    Finding,
    Report,
    Status,
    shown_first_bad_step,
    shown_safe_step,
)
from ddpwatch.core.text import printable
from ddpwatch.core.warnings import WarningCode
from ddpwatch.outputs.state import MonitorState

Point = tuple[tuple[str, ...], float]
"""The label values and the number of one series."""

_NO_CHECK = Report(Status.INCONCLUSIVE, step=-1)
# These keep the number of series small in a job of any size.
_MAX_SERIES = 10
_MAX_NON_FINITE_RANKS = _MAX_WRONG_DEVICES = 4


@dataclass(frozen=True)
class Family:
    """One metric, and the function that gives its series."""

    name: str
    """The name without `ddpwatch_`. One that ends in `_total` is a counter."""
    help: str
    samples: Callable[[MonitorState], Iterable[Point]]
    labels: tuple[str, ...] = ()


def _one(name: str, help: str, value: Callable[[MonitorState], float]) -> Family:
    return Family(name, help, lambda state: [((), value(state))])


def _each(
    name: str,
    help: str,
    label: str,
    words: Iterable[str],
    values: Callable[[MonitorState], Mapping[str, float]],
) -> Family:
    """Gives each word a series from the start, so that `increase` sees the first event."""

    def samples(state: MonitorState) -> list[Point]:
        known = values(state)
        return [((str(word),), known.get(word, 0)) for word in words]

    return Family(name, help, samples, (label,))


def _latest(state: MonitorState) -> Report:
    return state.latest or _NO_CHECK


def _last_full(state: MonitorState) -> Report:
    return state.last_full or _latest(state)


def _incident(state: MonitorState) -> Report:
    return state.incident or _NO_CHECK


def _max_drift(state: MonitorState) -> float:
    drifts = (_incident(state).max_drift, _latest(state).max_drift)
    return max(filter(math.isfinite, drifts), default=0.0)


def _last_good_step(state: MonitorState) -> float:
    steps = (_incident(state).last_good_step, _last_full(state).last_good_step)
    return max(-1 if step is None else step for step in steps)


def _safe_step(state: MonitorState) -> float:
    safe = shown_safe_step(state.failed_resume or _latest(state))
    return -1 if safe is None else safe


def _interval_seconds(state: MonitorState) -> float:
    """Uses the mean time of a step, which is known an interval before any gap between checks."""
    latest = _latest(state)
    if latest.step < 1:
        return 0.0
    return max(latest.time - state.attach_time, 0.0) / latest.step * state.every


def _proven(state: MonitorState) -> Report:
    """Returns the last full report, with nothing counted as compared if it is inconclusive."""
    latest = _last_full(state)
    if latest.status is not Status.INCONCLUSIVE:
        return latest
    read = latest.compared_bytes + latest.uncompared_bytes
    return replace(latest, compared_tensors=0, compared_bytes=0, uncompared_bytes=read)


def _idle_ranks(state: MonitorState) -> float:
    latest = _latest(state)
    return len(latest.missing_ranks) - len(latest.unresponsive_ranks)


def _distinct(samples: Iterable[Point]) -> list[Point]:
    """Merges equal labels, which a scrape forbids. Stages reuse names, and long names are cut."""
    distinct: dict[tuple[str, ...], float] = {}
    for texts, value in samples:
        labels = tuple(map(printable, texts))
        distinct[labels] = max(value, distinct.get(labels, value))
    return list(distinct.items())


def _drift(finding: Finding) -> float:
    return math.inf if finding.drift is None or math.isnan(finding.drift) else finding.drift


def _element(finding: Finding) -> str:
    return "" if finding.index is None else str(list(finding.index))


def _worst_tensors(report: Report) -> list[Point]:
    weights = (finding for finding in report.findings if finding.kind in WEIGHTS)
    return _distinct(
        ((str(finding.kind), finding.name, _element(finding)), _drift(finding))
        for finding in heapq.nlargest(_MAX_SERIES, weights, key=_drift)
    )


def _worst_ranks(report: Report) -> list[Point]:
    outliers = heapq.nlargest(_MAX_SERIES, report.outliers, key=lambda outlier: outlier.tensors)
    return _distinct(((str(each.rank), each.host), each.tensors) for each in outliers)


def _missing_ranks(report: Report) -> list[Point]:
    return _with_hosts(report.unresponsive_ranks[:_MAX_SERIES], report)


def _non_finite_ranks(report: Report) -> list[Point]:
    ranks = report.non_finite_ranks
    return _with_hosts(
        ranks[:_MAX_NON_FINITE_RANKS] if len(ranks) < len(report.ranks) else (), report
    )


def _with_hosts(ranks: Iterable[int], report: Report) -> list[Point]:
    def host_of(rank: int) -> str:
        return next((host.name for host in report.hosts if rank in host.ranks), "")

    return _distinct(((str(rank), host_of(rank)), 1) for rank in ranks)


def _non_finite_tensors(report: Report) -> list[Point]:
    return _distinct(((name,), 1) for name in report.non_finite[:_MAX_SERIES])


def _suspect_devices(state: MonitorState) -> list[Point]:
    """Leaves out NaN that all ranks hold, which points to no device."""
    points: list[Point] = [
        ((str(fault), str(each["rank"]), each["host"], each["device"], each["uuid"] or ""), 1)
        for report in state.in_force
        if (fault := report.fault)
        and (fault is not FaultKind.NON_FINITE or _non_finite_ranks(report))
        for each in report.suspect_devices[:_MAX_SERIES]
    ]
    return _distinct(points)[:_MAX_SERIES]


def _wrong_computations(state: MonitorState) -> list[Point]:
    return _distinct(
        ((str(e.rank), e.host, e.device, e.uuid or "", str(e.computation)), e.failures)
        for e in state.wrong_computations[:_MAX_WRONG_DEVICES]
    )


def _last_good_checkpoint(state: MonitorState) -> list[Point]:
    known = [report for report in state.in_force if report.last_good_checkpoint]
    return [((printable(r.last_good_checkpoint or "", 1000),), r.time) for r in known[:1]]


def _reports(state: MonitorState) -> list[Point]:
    written = ((kind, report) for kind, report in state.began.items() if report.path)
    return [((str(kind), printable(r.path or "", 1000)), r.time) for kind, r in written]


FIXED = (
    _one(
        "healthy",
        "1 if the last check found the replicas in sync and finite, and no fault is in force.",
        lambda s: s.healthy,
    ),
    _one(
        "diverged",
        "1 from a check that finds replicas different until they are found in sync again.",
        lambda s: s.incident is not None,
    ),
    _each(
        "cause",
        "1 for the cause of the open incident.",
        "cause",
        Cause,
        lambda s: {s.incident.cause or Cause.UNKNOWN: 1} if s.incident else {},
    ),
    _one("incidents_total", "Times that replicas have parted.", lambda s: s.incidents),
    _one("repairs_total", "Divergences that the policy has repaired.", lambda s: s.repairs),
    _one(
        "failed_resume",
        "1 if the job does not hold what its checkpoint's manifest lists, or that was faulty.",
        lambda s: s.failed_resume is not None,
    ),
    _one(
        "max_drift_ratio",
        "Largest estimated relative distance between replicas of a tensor, tolerated or not.",
        _max_drift,
    ),
    _one(
        "diverged_tensors",
        "Parameters and buffers that differ in the open incident.",
        lambda s: _incident(s).diverged_tensors,
    ),
    _one(
        "diverged_ranks",
        "Ranks that may be at fault in the open incident: all of them, without a majority.",
        lambda s: _incident(s).diverged_ranks,
    ),
    _one(
        "non_finite_tensors",
        "Parameters that held NaN or Inf at the last check, on the worst rank.",
        lambda s: (s.non_finite or _NO_CHECK).non_finite_tensors,
    ),
    _each(
        "checks_total",
        "Checks, by their result.",
        "status",
        Status,
        lambda s: dict(s.checks.items()),
    ),
    _each(
        "last_check_status",
        "1 for the result of the last check.",
        "status",
        Status,
        lambda s: {_last_full(s).status: 1} if s.latest else {},
    ),
    _one(
        "last_check_timestamp_seconds",
        "When the last check finished; until the first, when the monitor attached.",
        lambda s: _latest(s).time or s.attach_time,
    ),
    _one("last_check_step", "Step of the last check, or -1.", lambda s: _latest(s).step),
    _one("last_good_step", "Last step with all ranks found in sync, or -1.", _last_good_step),
    _one(
        "safe_step",
        "Last step at which a whole check found the weights equal and finite, or -1.",
        _safe_step,
    ),
    _one(
        "steps_from_attach",
        "1 if the trainer's count is not known, so that all steps count from attach.",
        lambda s: _latest(s).global_step is None,
    ),
    _one(
        "first_bad_step",
        "Step at which the open incident was first seen, by the trainer's count, or -1.",
        lambda s: shown_first_bad_step(_incident(s)) or -1,
    ),
    _one("steps_total", "Optimizer steps of rank 0 since attach.", lambda s: s.steps),
    _one("check_interval_steps", "Steps between checks.", lambda s: s.every),
    _one(
        "check_interval_seconds",
        "Expected time between checks; 0 until a step has been checked.",
        _interval_seconds,
    ),
    _one("ranks", "Ranks in the job.", lambda s: s.world_size),
    _one(
        "missing_ranks",
        "Ranks that did not answer the last check in time.",
        lambda s: len(_latest(s).unresponsive_ranks),
    ),
    _one(
        "idle_ranks",
        "Ranks that said that they had no step for the last check: joined, skipping or finished.",
        _idle_ranks,
    ),
    _one(
        "compared_tensors",
        "Tensors that the last check compared, per rank.",
        lambda s: _proven(s).compared_tensors,
    ),
    _one(
        "compared_bytes",
        "Bytes that the last check compared, per rank.",
        lambda s: _proven(s).compared_bytes,
    ),
    _one(
        "uncompared_bytes",
        "Bytes that the last check could not compare or was told to ignore, per rank.",
        lambda s: _proven(s).uncompared_bytes,
    ),
    _one(
        "coverage_ratio",
        "Share of the model's bytes that the last check compared.",
        lambda s: _last_full(s).coverage or 0.0,
    ),
    _each(
        "warning",
        "1 for each coded warning that is in force.",
        "code",
        WarningCode,
        lambda s: dict.fromkeys(_latest(s).warning_codes, 1),
    ),
    _one(
        "computations_checked_total",
        "Computations that the ranks have run twice to test their devices.",
        lambda s: s.computations_checked,
    ),
    _one(
        "computations_failed_total",
        "Those that did not repeat, or disagreed with like ranks, whether confirmed or not.",
        lambda s: s.computations_failed,
    ),
    _one(
        "training_thread_seconds_total",
        "Wall time that rank 0's training thread has spent in ddpwatch.",
        lambda s: s.training_seconds,
    ),
    _one(
        "background_cpu_seconds_total",
        "CPU time of rank 0's background threads.",
        lambda s: s.background_seconds,
    ),
    _each(
        "errors_total",
        "Faults of ddpwatch itself in the whole job.",
        "stage",
        Stage,
        lambda s: dict(s.errors.items()),
    ),
    _one(
        "dropped_checks_total",
        "Checks that rank 0 gave up because earlier ones had not finished.",
        lambda s: s.dropped_checks,
    ),
    _one("running", "0 once the monitor has detached or is exiting.", lambda s: s.running),
    _one("attach_timestamp_seconds", "When the monitor attached.", lambda s: s.attach_time),
)
"""The families whose series are the same in every job and at every moment."""

VARYING = (
    Family(
        "tensor_drift_ratio",
        "Drift of the open incident's worst tensors; +Inf for NaN, Inf or unequal shapes.",
        lambda s: _worst_tensors(_incident(s)),
        ("kind", "tensor", "element"),
    ),
    Family(
        "rank_diverged_tensors",
        "Tensors in which the open incident's worst ranks are outside the majority.",
        lambda s: _worst_ranks(_incident(s)),
        ("rank", "host"),
    ),
    Family(
        "rank_missing",
        "1 for the first few missing ranks.",
        lambda s: _missing_ranks(_latest(s)),
        ("rank", "host"),
    ),
    Family(
        "tensor_non_finite",
        "1 for the first few tensors that hold NaN or Inf.",
        lambda s: _non_finite_tensors(s.non_finite or _NO_CHECK),
        ("tensor",),
    ),
    Family(
        "rank_non_finite",
        "1 for the first few ranks on which NaN or Inf was first seen, unless that is all of them.",
        lambda s: _non_finite_ranks(s.non_finite or _NO_CHECK),
        ("rank", "host"),
    ),
    Family(
        "suspect_device",
        "1 for the first few devices that may have caused a fault that is in force.",
        _suspect_devices,
        ("fault", "rank", "host", "device", "uuid"),
    ),
    Family(
        "device_wrong_computations",
        "Failed computations of the first few devices that are confirmed to compute wrongly.",
        _wrong_computations,
        ("rank", "host", "device", "uuid", "computation"),
    ),
    Family(
        "last_good_checkpoint_timestamp_seconds",
        "When a report of a fault last named this checkpoint as the one to restart from.",
        _last_good_checkpoint,
        ("path",),
    ),
    Family(
        "report_timestamp_seconds",
        "When the report on the latest incident of each kind was written.",
        _reports,
        ("fault", "path"),
    ),
    Family(
        "record_info",
        "The file in which rank 0 records this run.",
        lambda s: [((printable(s.record_path, 1000),), 1)] if s.record_path else [],
        ("path",),
    ),
    Family(
        "build_info",
        "Versions, and the fingerprint kernel of rank 0.",
        lambda s: [((release.version(), str(torch.__version__), s.kernel), 1)],
        ("version", "torch", "kernel"),
    ),
    # A Pushgateway or a file outlives a killed job; this tells old values from live ones.
    _one("export_timestamp_seconds", "When these values were exported.", lambda _: time.time()),
)

FAMILIES = FIXED + VARYING


def flat(state: MonitorState) -> dict[str, float]:
    """Returns the fixed metrics for TensorBoard or W&B: always the same keys, always finite."""
    return {
        "/".join(("ddpwatch", family.name, *labels)): float(value) if math.isfinite(value) else 0.0
        for family in FIXED
        for labels, value in family.samples(state)
    }


Labelled = tuple[Mapping[str, str], MonitorState]
"""The labels that tell a monitor from others, and its state."""


@dataclass(eq=False)
class _Collected(Collector):
    """A collector of metrics that were computed beforehand."""

    metrics: list[Metric]

    def collect(self) -> Iterator[Metric]:
        return iter(self.metrics)


def _metrics(monitors: Sequence[Labelled]) -> Iterator[Metric]:
    for family in FAMILIES:
        name = f"ddpwatch_{family.name}"
        kind = "counter" if name.endswith("_total") else "gauge"
        metric = Metric(name.removesuffix("_total"), family.help, kind)
        for identity, state in monitors:
            for values, number in family.samples(state):
                labels = dict(zip(family.labels, values, strict=True))
                metric.add_sample(name, {**identity, **labels}, float(number))
        if metric.samples:
            yield metric


def registry_of(monitors: Sequence[Labelled]) -> CollectorRegistry:
    """Returns the metrics in a registry of their own, apart from the application's."""
    registry = CollectorRegistry(auto_describe=True)
    registry.register(_Collected(list(_metrics(monitors))))
    return registry
