"""Answers what an engineer asks first: is the job healthy, since when, why, where, and what now."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core.ranks import format_ranks
from ddpwatch.core.report import UNDATED, FaultKind, SaveVerdict, SuspectDevice
from ddpwatch.core.text import counted, format_share, format_time, sentence
from ddpwatch.outputs.record.entries import EventKind, Fault
from ddpwatch.outputs.state import Health
from ddpwatch.outputs.summary.runs import Job, Run

FAULT_TITLES = {
    FaultKind.DIVERGENCE: "the replicas diverged",
    FaultKind.NON_FINITE: "NaN or Inf in the weights",
    FaultKind.FAILED_RESUME: "the resume failed",
    FaultKind.WRONG_COMPUTATION: "a device computes wrongly",
}
_SINCE, _WHY, _DEVICE, _RESTART = "Since when", "Why", "Which device", "Restart from"
_DEVICES = 4
_RESUMES: dict[SaveVerdict | None, str] = {
    SaveVerdict.HEALTHY: "verified",
    SaveVerdict.FAULTY: "FAILED",
}


class Answer(NamedTuple):
    """A few words, and the sentences behind them."""

    question: str
    lead: str
    detail: str = ""
    is_path: bool = False


@dataclass(frozen=True)
class Overview:
    """The first screen of the page, and the first lines of the text."""

    run: Run
    """The current run that is worst off."""
    health: Health
    headline: str
    as_of: str
    answers: list[Answer]
    notices: list[str]
    fault: Fault | None
    """The fault in force, or else the job's last one."""
    earlier_title: str = ""
    earlier: tuple[Answer, ...] = ()
    """The answers on that last fault, if it is not in force."""


def overview(job: Job, now: float) -> Overview:
    def health_of(run: Run) -> Health:
        doubted = run.health is Health.HEALTHY and _doubt(job, run, now)
        return Health.UNKNOWN if doubted else run.health

    run = max(
        job.current, key=lambda r: (health_of(r).severity(), bool(r.state.checkpoint), r.number)
    )
    health, notices = health_of(run), list(_notices(job, run))
    if faults := sorted(run.state.faults, key=lambda f: f.kind is FaultKind.WRONG_COMPUTATION):
        fault, *others = faults
        answers = [*_about_fault(fault, run), _restart_in_fault(run, fault), *_fix(fault)]
        notices[:0] = (f"Also in force: {each.headline}." for each in others)
        headline = f"Not healthy: {FAULT_TITLES[fault.kind]}"
        return Overview(run, health, headline, _as_of(job, run, now), answers, notices, fault)
    answers = [_since(run), _why(run), _devices_passed(run), _restart(run, health)]
    texts = _headline(job, run, now), _as_of(job, run, now)
    past = [(fault, each) for each in job.runs for fault in each.faults]
    if not past:
        return Overview(run, health, *texts, answers, notices, None)
    fault, owner = max(past, key=lambda pair: pair[0].time)
    where = "this run" if owner is run else f"run {owner.number}"
    title = f"Last incident, in {where}: {FAULT_TITLES[fault.kind]}"
    earlier = tuple(_about_fault(fault, owner))
    earlier = (earlier[0]._replace(question="When"), *earlier[1:], _outcome(fault, owner, job))
    return Overview(run, health, *texts, answers, notices, fault, title, earlier)


def _headline(job: Job, run: Run, now: float) -> str:
    if run.health is Health.FAULT:
        return "Not healthy: a fault is in force"
    if run.health is Health.WARNING:
        return "Needs attention: a warning is in force"
    if run.health is Health.UNKNOWN:
        return "Not known: the last check proved too little"
    return f"Not known: {doubt}" if (doubt := _doubt(job, run, now)) else "Healthy"


def _doubt(job: Job, run: Run, now: float) -> str | None:
    """Returns the reason why a run's passed checks do not show it to be healthy."""
    if run.is_overdue(now):
        return "the job has stopped reporting"
    if not run.recorded or any(time >= run.start.time for time, _ in job.problems):
        return "the record is incomplete"
    return "it may have resumed from a faulty step" if _faulty_origin(job, run) else None


def _faulty_origin(job: Job, run: Run) -> Run | None:
    """Returns the run before this one, if this began at a step that lay within its fault.

    Without a verified resume, no check would notice: DDP makes the replicas equal as it starts.
    """
    verified = any(e.verdict in _RESUMES for e in run.events_of(EventKind.RESUME))
    for before in [each for each in job.runs if each.last_time < run.start.time][-1:]:
        if before.state.advice and before.start.step is not None and not verified:
            safe = before.start.step if before.state.safe_step is None else before.state.safe_step
            return before if safe < (run.start.step or 0) <= before.steps[1] else None
    return None


def _as_of(job: Job, run: Run, now: float) -> str:
    which = f"Run {run.number} of {len(job.runs)}" if len(job.runs) > 1 else "The run"
    which += f", on {counted(run.start.ranks, 'rank')},"
    at = f"at step {run.steps[1]:,}, {format_time(run.last_time)}"
    if not run.recorded:
        return f"{which} wrote a report {at}. It has no record, so what followed is not known."
    if run.events_of(EventKind.END):
        return f"{which} ended {at}."
    if run.is_overdue(now):
        return f"{which} last reported {at}. It hangs or was killed, or this is an old copy."
    return f"{which} last reported {at}. It had not ended, unless it was killed."


def _notices(job: Job, run: Run) -> Iterator[str]:
    if others := [each for each in job.current if each is not run]:
        states = ", ".join(f"run {each.number} ({each.health})" for each in others[:_DEVICES])
        more = ", ..." * (len(others) > _DEVICES)
        yield f"Other jobs or optimizers wrote here at the same time: {states}{more}."
    if codes := run.state.warning_codes[run.health is Health.WARNING :]:
        yield f"Warnings in force: {', '.join(codes)}. The events below explain them."
    if before := _faulty_origin(job, run):
        yield (
            f"This run began at step {run.start.step:,}, which run {before.number} had not proved "
            "good. If it resumed from that run, its weights may hold that run's fault."
        )
    for _, problem in sorted(job.problems, reverse=True)[:_DEVICES]:
        yield sentence(problem)
    if more_problems := len(job.problems[_DEVICES:]):
        yield f"{counted(more_problems, 'more file')} could not be read in full."


def _about_fault(fault: Fault, run: Run) -> Iterator[Answer]:
    first, safe = fault.first_bad_step, fault.safe_step
    found = f"the check at step {fault.step:,}, {format_time(fault.time)}"
    if fault.kind is FaultKind.WRONG_COMPUTATION:
        lead = f"Step {fault.step if first is None else first:,} or earlier"
        yield Answer(_SINCE, lead, f"Confirmed by {found}.")
    elif fault.kind is FaultKind.FAILED_RESUME:
        yield Answer(_SINCE, f"The resume at step {fault.step:,}", f"{format_time(fault.time)}.")
    else:
        seen = fault.step if first is None else first
        if safe is not None and seen == safe + 1:
            lead = f"Step {seen:,}"
        elif first is not None:
            lead = f"First seen at step {first:,}"
        elif safe is not None and safe < seen:
            lead = f"After step {safe:,}, by step {seen:,}"
        else:
            lead = f"Step {seen:,}" + " or earlier" * (seen > run.steps[0])
        good = f" Step {safe:,} was the last good one." if safe is not None else ""
        yield Answer(_SINCE, lead, f"Found by {found}.{good}")
    yield _in_two(_WHY, fault.evidence, f"Cause: `{fault.cause}`" * bool(fault.cause))
    yield _suspects(fault, run.start.ranks)


def _in_two(question: str, text: str, more: str = "") -> Answer:
    """Leads with the first sentence."""
    first, _, rest = text.partition(". ")
    return Answer(question, f"{first.removesuffix('.')}.", f"{sentence(rest)} {more}".strip())


def _suspects(fault: Fault, ranks: int) -> Answer:
    def describe(each: SuspectDevice) -> str:
        place = ", ".join(filter(None, (each["host"], each["device"])))
        return f"rank {each['rank']}{f' on {place}' * bool(place)}"

    devices = fault.devices
    if not devices:
        return Answer(_DEVICE, "None stands out", "The checks point to no rank.")
    if fault.suspects <= 1:
        return Answer(_DEVICE, sentence(describe(devices[0]))[:-1], devices[0]["uuid"] or "")
    shown = [describe(e) + f", {e['uuid']}" * bool(e["uuid"]) for e in devices[:_DEVICES]]
    more = f"; and {fault.suspects - len(shown):,} more" * (fault.suspects > len(shown))
    listing = sentence("; ".join(shown) + more)
    if fault.suspects < ranks:
        few = fault.suspects == len(devices)
        lead = format_ranks(e["rank"] for e in devices) if few else counted(fault.suspects, "rank")
        return Answer(_DEVICE, f"{lead.capitalize()} may be at fault", listing)
    why = "No majority agrees" if fault.kind is FaultKind.DIVERGENCE else "It is on every rank"
    return Answer(_DEVICE, "None stands out", f"{why}. {listing * (ranks <= _DEVICES)}".strip())


def _fix(fault: Fault) -> list[Answer]:
    return [Answer("What to fix", "", sentence(fault.fix))] if fault.fix else []


def _restart_in_fault(run: Run, fault: Fault) -> Answer:
    if fault.kind is FaultKind.WRONG_COMPUTATION:
        return Answer(_RESTART, "No checkpoint is known to be safe", UNDATED)
    path, safe = run.state.checkpoint, run.state.safe_step
    advice = sentence(run.state.advice.removesuffix(f": {path}"))
    if path:
        return Answer(_RESTART, path, f"{advice} {_on_files(path)}", is_path=True)
    if safe is None:
        return Answer(_RESTART, "No checkpoint of this run", advice)
    caveats = "" if advice.startswith("Restart") and advice.endswith("or earlier.") else advice
    return Answer(_RESTART, f"A checkpoint of step {safe:,} or earlier", caveats)


def _on_files(path: str) -> str:
    if os.path.exists(path):
        return "`ddpwatch last-good` also checks that its files are intact."
    return "This path was not found from here. Ask `ddpwatch last-good` on the job's machine."


def _since(run: Run) -> Answer:
    """For a run in which no fault is in force."""
    other = [n for n, each in enumerate(run.checks) if each.health is not run.health]
    alike = run.checks[other[-1] + 1 :] if other else run.checks
    if not alike:
        return Answer(_SINCE, f"Step {run.steps[1]:,}")
    last = f"the last at step {alike[-1].step:,}"
    if run.health is not Health.HEALTHY:
        lead = f"Step {alike[0].step if alike[0].count == 1 or other else run.steps[0]:,}"
        return Answer(_SINCE, lead, f"{counted(sum(e.count for e in alike), 'check')}, {last}.")
    ends = run.events_of(EventKind.RECOVERY)
    lead = f"No fault since step {ends[-1].step:,}" if ends else "No fault in this run"
    passed = counted(sum(each.count for each in alike), "check")
    return Answer(_SINCE, lead, f"{passed} in a row passed, {last}.")


def _why(run: Run) -> Answer:
    state = run.state
    if run.health is Health.WARNING and state.warnings:
        return _in_two(_WHY, sentence(state.warnings[0]))
    if run.health is not Health.HEALTHY:
        return Answer(_WHY, sentence(state.doubt) or "The record does not say.")
    share = f"The last check compared {format_share(state.coverage or 0)} of the model."
    return Answer(_WHY, "The replicas were in sync and finite", share)


def _devices_passed(run: Run) -> Answer:
    if failed := run.state.computations_failed:
        detail = f"{counted(failed, 'computation')} failed the compute checks. See rank 0's log."
        return Answer(_DEVICE, "None is confirmed", detail)
    tested = "No compute check has failed." if run.state.devices_tested else "None was tested."
    return Answer(_DEVICE, "None is suspected", tested)


def _restart(run: Run, health: Health) -> Answer:
    need = "No fault calls for a restart. " * (health is Health.HEALTHY)
    if path := run.state.checkpoint:
        detail = f"{need}This is the last one that was healthy when saved. {_on_files(path)}"
        return Answer(_RESTART, path, detail, is_path=True)
    safe = run.checks[-1].safe_step if run.checks else None
    if safe is None:
        return Answer(_RESTART, "No step is proved good", f"{need}No checkpoint is known either.")
    counting = " Steps count from attach." * (run.start.step is None)
    detail = f"{need}This run has recorded no good checkpoint.{counting}"
    return Answer(_RESTART, f"A checkpoint of step {safe:,} or earlier", detail)


def _outcome(fault: Fault, owner: Run, job: Job) -> Answer:
    """For a fault that is not in force in the run that the overview describes."""
    question = "What followed"
    kinds = (EventKind.REPAIR, EventKind.RECOVERY)
    for end in (e for kind in kinds for e in owner.events_of(kind) if e.time >= fault.time):
        if fault not in owner.state.faults:
            return Answer(question, end.text, f"At step {end.step:,}. The run went on.")
    for run in (each for each in job.runs if each.start.time > owner.last_time):
        lead = f"Run {run.number} began"
        lead += "" if run.start.step is None else f" at step {run.start.step:,}"
        return Answer(question, lead, sentence(origin_of(run)))
    return Answer(question, "Nothing is recorded")


def origin_of(run: Run) -> str:
    """Says what the run has started from."""
    for resume in run.events_of(EventKind.RESUME)[-1:]:
        return f"resumed from {resume.path}, {_RESUMES.get(resume.verdict, 'not verified')}"
    if run.start.step is None:
        return "steps count from attach"
    return "resumed, not verified" if run.start.step else "from the beginning"
