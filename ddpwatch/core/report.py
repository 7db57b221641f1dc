"""The result of a check, as users, files and every output see it, and its text."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from ddpwatch.core import codec
from ddpwatch.core.computations import WrongComputation
from ddpwatch.core.ranks import NOBODY, Ranks, format_ranks, ranks_of
from ddpwatch.core.text import StrEnum, counted, format_bytes, format_share, listed, printable
from ddpwatch.core.warnings import WarningCode

FORMAT = 1

_WIDTH = 100
_LABEL = 10
_WORST = 3
_COHORTS = 4
_VERBATIM = ("worst", "report")
_FROM_ATTACH = ". Steps count from attach, so add the starting step if the job was resumed"
OTHER_OPTIMIZER = "trained by another optimizer"
DEVICE_FIX = (
    "Restart the job without this device, and run `ddpwatch selftest` and the vendor's "
    "diagnostics on its host."
)
UNDATED = (
    "Its wrong results may be in every rank's weights, from any earlier step. No checkpoint is "
    "known to be free of them: choose one by the loss, or from before the job used this device."
)


class Status(StrEnum):
    """The result of a check."""

    IN_SYNC = "in_sync"
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"
    NOTHING_TO_COMPARE = "nothing_to_compare"


class FaultKind(StrEnum):
    """What has gone wrong with a job. Every kind reaches every output and the policy."""

    DIVERGENCE = "divergence"
    NON_FINITE = "non_finite"
    FAILED_RESUME = "failed_resume"
    WRONG_COMPUTATION = "wrong_computation"
    """It cannot be dated, so it never raises, names no safe step and marks no checkpoint."""


class SaveVerdict(StrEnum):
    """What the job knew of its weights when it saved them."""

    HEALTHY = "healthy"
    FAULTY = "faulty"
    UNPROVEN = "unproven"


class Kind(StrEnum):
    """What sort of tensor or value a finding is about."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    GRADIENT = "gradient"
    OPTIMIZER_STATE = "optimizer_state"
    HYPERPARAMETER = "hyperparameter"


WEIGHTS = (Kind.PARAMETER, Kind.BUFFER)
"""In a replica group, only these kinds raise the alarm. The others explain it."""


class Cause(StrEnum):
    """Why ranks differ, in order of precedence."""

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
    """One tensor or value on which ranks disagree."""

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


class SuspectDevice(TypedDict):
    """The device of a rank that may be at fault. A CPU has no `uuid`."""

    rank: int
    host: str
    device: str
    uuid: str | None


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
    fault: FaultKind | None = None
    failed_resume: bool = False
    suspect_devices: tuple[SuspectDevice, ...] = field(default=(), hash=False)
    last_good_checkpoint: str | None = None
    not_repaired: str | None = None
    saved_during: str | None = None
    wrong_computations: tuple[WrongComputation, ...] = ()
    computations_checked: int = 0
    computations_failed: int = 0

    @property
    def healthy(self) -> bool:
        """Whether the ranks are in sync, their weights are finite, and no fault is in force."""
        faulty = self.non_finite_tensors or self.wrong_computations or fault_in_force(self)
        return self.status is Status.IN_SYNC and not faulty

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
        return message(self)


def saw_no_gather(report: Report) -> bool:
    """Whether it is of an FSDP model, and found no fault, but could see only the shards."""
    awaited = any(group.reason == AWAITS_GATHER for group in report.uncompared)
    return awaited and report.status in (Status.IN_SYNC, Status.NOTHING_TO_COMPARE)


def saw_only_graph(report: Report) -> bool:
    """Whether it compared no parameter because FSDP's gathers are replayed from a CUDA graph."""
    hidden = WarningCode.GRAPH_HIDES_GATHERS in report.warning_codes
    return hidden and report.status is Status.NOTHING_TO_COMPARE


def passed_in_graph(report: Report) -> bool:
    """Whether such a check found all ranks' shards finite and updated alike."""
    return saw_only_graph(report) and shows_finite_weights(report) and not fault_in_force(report)


def saw_non_finite(report: Report) -> bool:
    """Whether weights hold NaN or Inf. As a job ends, the samples alone may show that."""
    return bool(report.non_finite_tensors) or WarningCode.NON_FINITE_SOURCE in report.warning_codes


def shows_finite_weights(report: Report) -> bool:
    """Returns whether the check heard from every rank, and found no NaN or Inf."""
    complete = report.status is not Status.INCONCLUSIVE and not report.missing_ranks
    return complete and not saw_non_finite(report)


def announces_device(report: Report) -> bool:
    """Whether it only announces a device that computes wrongly. Its check has a report too."""
    return report.fault is FaultKind.WRONG_COMPUTATION


def fault_in_force(report: Report) -> str | None:
    """Describes the fault that this check found in the weights, or an earlier one still in them."""
    if report.fault and not announces_device(report):
        return summary(report)
    if report.incident_step is not None:
        return f"the incident of step {_shown_incident_step(report)} is still open"
    if report.damaged_shards:
        return "an earlier fault has changed the shards' updates, which are not undone"
    return "the job has trained on after a failed resume" if report.failed_resume else None


class DivergenceError(RuntimeError):
    """The job has a fault, which `report` describes. All ranks raise it, so it is one line."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        report = self.report
        parts = [summary(report)]
        if report.not_repaired:
            parts.append(f"not repaired, because {report.not_repaired}")
        if report.path:
            parts.append(f"report: {printable(report.path, 1000)}")
        elif report.fault:
            parts.append("rank 0's log has the details")
        else:
            parts += (printable(warning, 1000) for warning in report.warnings[:1])
        return f"ddpwatch: {'; '.join(parts)}"


_Line = tuple[str, str]


# A report as the few lines that are logged


def message(report: Report) -> str:
    return "\n".join([f"ddpwatch: {headline(report)}", *_lines(_rows(report))])


def summary(report: Report) -> str:
    """Returns the headline with the cause, in one line."""
    explained = report.cause and report.fault is not FaultKind.NON_FINITE
    return headline(report) + f" [{report.cause}]" * bool(explained)


def headline(report: Report) -> str:
    compared = (
        f"{counted(report.compared_tensors, 'tensor')}, {format_bytes(report.compared_bytes)}"
    )
    if report.checkpoint is not None:
        # Reports of earlier releases lack the share.
        share = "" if report.coverage is None else f"{format_share(report.coverage)} "
        verified = _verified(report, report.checkpoint)
        if report.fault is FaultKind.FAILED_RESUME:
            return f"the resume FAILED: {verified}"
        return f"{share}compared ({compared}): {verified}"
    at = f"at step {shown_step(report)}"
    if report.fault is FaultKind.NON_FINITE:
        return describe_non_finite(report)
    if announces_device(report):
        found = describe_devices(report.suspect_devices)
        return f"WRONG COMPUTATION on {found}, confirmed {at} [{report.fault}]"
    if report.coverage is not None:
        compared += f", {format_share(report.coverage)} of the model"
    if report.status is Status.IN_SYNC:
        return f"{counted(len(report.ranks), 'rank')} in sync {at} ({compared})"
    if saw_only_graph(report) or (
        report.status is Status.NOTHING_TO_COMPARE and saw_no_gather(report)
    ):
        return f"only the shards were checked {at}, since no gather was seen"
    if report.status is Status.NOTHING_TO_COMPARE:
        return f"nothing to compare {at}: each parameter lacks a replica or is left out"
    if report.status is Status.INCONCLUSIVE:
        return f"the check {at} is inconclusive"
    good, first = _shown_good_step(report), shown_first_bad_step(report)
    notes = [f"in sync at step {good}"] * (good is not None)
    obvious = report.first_bad_step == report.step == (report.last_good_step or 0) + 1
    if first is not None and not obvious:
        notes.insert(0, f"first seen at step {first}")
    return f"replicas DIVERGED {at}" + f" ({'; '.join(notes)})" * bool(notes)


def _verified(report: Report, checkpoint: str) -> str:
    checkpoint = printable(checkpoint, 1000)
    if report.saved_during:
        return f"{checkpoint} was SAVED DURING A FAULT"
    if report.status is Status.IN_SYNC:
        who = "the model" if len(report.ranks) == 1 else "every rank"
        return f"{who} holds {checkpoint}{', BUT' * bool(report.warnings)}"
    if report.status is Status.DIVERGED:
        in_optimizer = report.cause in (Cause.OPTIMIZER_STATE, Cause.HYPERPARAMETERS)
        subject = "optimizer" if in_optimizer else "model"
        return f"the {subject} DIFFERS from {checkpoint}"
    return f"cannot tell whether the model holds {checkpoint}"


def shown_step(report: Report) -> int:
    """Returns the step by the trainer's count, if that is known."""
    return report.step if report.global_step is None else report.global_step


def shown_first_bad_step(report: Report) -> int | None:
    return report.first_bad_global_step or report.first_bad_step


def shown_safe_step(report: Report) -> int | None:
    return report.safe_step if report.safe_global_step is None else report.safe_global_step


def restart_advice(report: Report) -> str:
    caveat = "any checkpoint may hold the wrong computations, but to undo this fault, "
    return caveat * bool(report.wrong_computations) + _advice_on_weights(report)


def _advice_on_weights(report: Report) -> str:
    """Only a whole check proves a step good, so the samples' first bad step has no part in it."""
    safe, path = shown_safe_step(report), printable(report.last_good_checkpoint or "", 1000)
    if report.failed_resume:
        likely = f" (probably {path})" * bool(path)
        return (
            "if `ddpwatch last-good` passes over the checkpoint that was loaded, restart from the "
            f"one that it finds{likely}. If not, fix the load"
        )
    if safe is None and path:
        return f"restart from {path}"
    if safe is None:
        advice = "no check has proved a step good, so trust no checkpoint that this run has saved"
    else:
        advice = f"restart from a checkpoint of step {safe} or earlier"
        advice += ", but not one saved during an earlier fault" * bool(report.earlier_faults)
    return f"{advice}: {path}" if path else advice + _FROM_ATTACH * (report.global_step is None)


def _shown_good_step(report: Report) -> int | None:
    known = report.last_good_global_step
    return report.last_good_step if known is None else known


def _shown_incident_step(report: Report) -> int:
    steps = (report.incident_global_step, report.incident_step, shown_step(report))
    return next(step for step in steps if step is not None)


def format_drift(drift: float) -> str:
    return "< 1e-6" if drift < RESOLUTION else f"{drift:.0e}"


def describe(finding: Finding, *, in_full: bool = False) -> str:
    """How a tensor differs, in a few words."""
    words = [" or ".join(dict.fromkeys(map(printable, finding.values)))] if finding.values else []
    if finding.drift is not None:
        words = [f"drift {format_drift(finding.drift)}", *words * in_full]
    if finding.index:
        words.append(f"element {list(finding.index)}")
    return ", ".join(words + ["inferred replica"] * finding.inferred) or "differs"


def describe_uncompared(group: Uncompared) -> str:
    more = ", ..." * (group.tensors > len(group.examples))
    return (
        f"not compared, {printable(group.reason)}: {counted(group.tensors, 'tensor')}, "
        f"{format_bytes(group.nbytes)} ({listed(group.examples)}{more})"
    )


def describe_trend(report: Report) -> str:
    first, last = report.drift_history[0], report.drift_history[-1]
    return (
        f"{report.trend}: {format_drift(first.drift)} at step {_shown_incident_step(report)}, "
        f"{format_drift(last.drift)} at step {shown_step(report)}"
    )


def with_hosts(ranks: Ranks, report: Report) -> str:
    members = set(ranks)
    hosts = [host.name for host in report.hosts if members.intersection(host.ranks)]
    return f"{format_ranks(ranks)} ({listed(hosts, 2)})" if hosts else format_ranks(ranks)


def describe_devices(devices: Iterable[SuspectDevice]) -> str:
    """Writes "rank 3 (node-b, cuda:3, GPU-1f3c...)" for the first few."""

    def describe_one(each: SuspectDevice) -> str:
        place = filter(None, (each["host"], each["device"], each["uuid"]))
        return f"rank {each['rank']} ({', '.join(place)})"

    return listed(list(map(describe_one, devices)))


def device_of(wrong: WrongComputation) -> SuspectDevice:
    return SuspectDevice(rank=wrong.rank, host=wrong.host, device=wrong.device, uuid=wrong.uuid)


def describe_wrong_computation(wrong: WrongComputation) -> str:
    """A race in software looks the same, so this says only what was seen."""
    where, what = describe_devices([device_of(wrong)]), printable(str(wrong.computation))
    outvoted = f"gave another result than on {wrong.majority:,} like ranks"
    how = f"{what} {outvoted if wrong.majority else 'did not repeat its result'}"
    failed = f"{wrong.failures:,} of {wrong.computations:,} computations failed on {where}"
    if wrong.failures == 1:
        return f"{failed}, at step {wrong.first_step}: {how}"
    return f"{failed}, the first at step {wrong.first_step}. Most often, {how}"


def describe_non_finite(report: Report) -> str:
    names = listed(report.non_finite, total=report.non_finite_tensors) or "the weights"
    ranks = report.non_finite_ranks
    text = f"NaN or Inf in {names} at step {shown_step(report)}"
    everywhere = not ranks or len(ranks) == len(report.ranks)
    return text if everywhere else f"{text}, first seen on {with_hosts(ranks, report)}"


def _rows(report: Report) -> Iterator[_Line]:
    yield from _device_rows(report) if announces_device(report) else _weight_rows(report)
    if report.path:
        yield "report", printable(report.path, 1000)


def _device_rows(report: Report) -> Iterator[_Line]:
    for wrong in report.wrong_computations[:_WORST]:
        yield "found", f"{describe_wrong_computation(wrong)}."
    yield "fix", DEVICE_FIX
    yield "next", UNDATED


def _weight_rows(report: Report) -> Iterator[_Line]:
    verified = report.checkpoint is not None  # Then optimizer state counts as much as a weight.
    weights = [finding for finding in report.findings if finding.kind in WEIGHTS or verified]
    if report.fault is FaultKind.NON_FINITE:
        pass  # The headline names the tensors, and the warning `non_finite_source` the fix.
    elif report.status is Status.DIVERGED:
        yield from _causes(report)
        if weights and (report.checkpoint is None or len(report.ranks) > 1):
            yield "ranks", _ranks(report, weights)
        elif report.findings and report.checkpoint is None:
            yield "ranks", _ranks(report, list(report.findings))
        yield from _worst(report, weights)
        yield from _onset(report)
        if report.from_history:
            yield (
                "note",
                "Found as the job ended, in the samples that each step takes of a few tensors. "
                "More tensors may differ.",
            )
        if shown_step(report) != report.step:
            yield "note", f"Counted from attach, this is optimizer step {report.step}."
        if any(finding.inferred for finding in weights):
            yield (
                "note",
                "No wrapper declares the replicas that are marked inferred. If such a tensor is "
                "rank-local on purpose, name it in ignore=.",
            )
    else:
        if weights and report.status is Status.INCONCLUSIVE:
            yield from _worst(report, weights)
        elif weights:
            noise = WarningCode.ROUNDING_NOISE in report.warning_codes
            why = "no more than rounding or the tolerance" if noise else "within the tolerance"
            yield "drift", f"{format_drift(report.max_drift)}, which is {why}"
        if others := [f.name for f in report.findings if f.kind not in WEIGHTS]:
            yield "note", f"Optimizer state or settings differ between ranks: {listed(others)}."
        for group in report.uncompared:
            if group.reason == FOUND_LOCAL:
                names = listed(group.examples) + ", ..." * (group.tensors > len(group.examples))
                yield "note", f"These differ, but were taken to be rank-local: {names}"
        if earlier := fault_in_force(report):
            yield "note", f"{earlier.capitalize()}."
    if gpus := [each for each in report.suspect_devices if each["uuid"]]:
        yield "devices", describe_devices(gpus)
    if report.missing_ranks:
        yield "missing", with_hosts(report.missing_ranks, report)
    if report.non_finite and report.fault is not FaultKind.NON_FINITE:
        yield "note", f"{describe_non_finite(report)}."
    if verified or not (report.status is Status.DIVERGED or report.fault):
        yield from (("note", printable(warning, 1000)) for warning in report.warnings)
    elif report.wrong_computations:
        devices = describe_devices(map(device_of, report.wrong_computations))
        yield "note", f"Wrong computations were found too. Restart without {devices}."
    if report.optimizer_compared is False:
        yield "note", "The optimizer was not compared. Pass optimizer=, and a file with its state."
    # Without a monitor there are no earlier checks, and older releases' reports have no safe step.
    known = report.safe_step is not None or report.last_good_step is None
    faulty = report.status is Status.DIVERGED or report.non_finite or report.fault
    if report.not_repaired:
        yield "repair", f"Not possible, because {report.not_repaired}."
    if report.every and known and faulty:
        yield "next", restart_advice(report)


def _causes(report: Report) -> Iterator[_Line]:
    for position, suspect in enumerate(report.suspects):
        label = "or" if position else "cause"
        yield label, f"{printable(suspect.evidence, 2000)} [{suspect.cause}]"
        yield "fix", printable(suspect.fix, 2000)


def _ranks(report: Report, weights: list[Finding]) -> str:
    if report.checkpoint is not None:
        ranks = format_ranks(outlier.rank for outlier in report.outliers)
        if (more := report.diverged_ranks - len(report.outliers)) > 0:
            ranks += f" and {more} more"
        everyone = report.diverged_ranks == len(report.ranks)
        return f"all {len(report.ranks)}" if everyone else f"{ranks}, of {len(report.ranks)}"
    splits = Counter(finding.cohorts for finding in weights)
    cohorts = sorted(splits.most_common(1)[0][0], key=len, reverse=True)
    members = [rank for cohort in cohorts for rank in cohort]
    if len(cohorts) == 1:  # They have found it by themselves.
        alone = (rank for split in splits if len(split) == 1 for rank in split[0])
        text = with_hosts(ranks_of(alone), report)
    elif len(cohorts) == 2:
        text = f"{with_hosts(cohorts[1], report)} against {with_hosts(cohorts[0], report)}"
    elif len(cohorts) == len(members):
        whole = len(members) == len(report.ranks)
        text = f"{f'all {len(members)}' if whole else format_ranks(members)} differ from each other"
    else:
        text = " | ".join(format_ranks(cohort) for cohort in cohorts[:_COHORTS])
        text = f"{len(cohorts)} groups: {text}{' | ...' * (len(cohorts) > _COHORTS)}"
    if len(splits) > 1 and len(cohorts) > 1:
        text += "; other tensors split the ranks in other ways"
    if report.unexamined_ranks:
        text += f"; {len(report.unexamined_ranks)} more differ too, and were not examined"
    return text


def _worst(report: Report, weights: list[Finding]) -> Iterator[_Line]:
    by_name = {finding.name: finding for finding in reversed(weights)}
    names = list(dict.fromkeys(finding.name for finding in weights))[:_WORST]
    width = max(map(len, map(printable, names)), default=0)
    full = report.checkpoint is not None
    lines = [f"{printable(n):{width}}   {describe(by_name[n], in_full=full)}" for n in names]
    if lines and (more := report.diverged_tensors - len(names)) > 0:
        total = max(report.compared_tensors, report.diverged_tensors)
        lines[-1] += f"      and {more} more of {total} tensors"
    if lines:
        yield "worst", "\n".join(lines)


def _onset(report: Report) -> Iterator[_Line]:
    """The fault may have begun before its first bad step, in elements that are not sampled."""
    good, step = report.last_good_step, report.first_bad_step or report.incident_step or report.step
    if good is not None and step - good > 1:
        last = shown_first_bad_step(report) or _shown_incident_step(report)
        yield "onset", f"after step {_shown_good_step(report)} and by step {last}"
    if report.trend and report.drift_history:
        yield "drift", describe_trend(report)


def _lines(rows: Iterable[_Line]) -> Iterator[str]:
    for label, text in rows:
        lines = text.split("\n")
        if label not in _VERBATIM:
            width = _WIDTH - _LABEL
            lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        for number, line in enumerate(lines):
            yield f"  {'' if number else label}".ljust(_LABEL) + line
