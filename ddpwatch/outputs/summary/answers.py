"""Answers what an engineer asks first: is the job healthy, since when, why, where, and what now."""

import datetime
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core.ranks import format_ranks
from ddpwatch.core.report import OTHER_OPTIMIZER, UNDATED, FaultKind, SaveVerdict, SuspectDevice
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
_HEADLINES = {
    Health.HEALTHY: "Healthy",
    Health.UNKNOWN: "Not known: the last check proved too little",
    Health.WARNING: "Needs attention: a warning is in force",
    Health.FAULT: "Not healthy: a fault is in force",
}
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


class _Doubt(NamedTuple):
    """Why a run whose checks passed is not called healthy."""

    health: Health
    headline: str
    since: str
    why: str


def overview(job: Job, now: float) -> Overview:
    healths = {e: doubt.health if (doubt := _doubt(job, e, now)) else e.health for e in job.current}
    run = max(healths, key=lambda r: (healths[r].severity(), bool(r.state.checkpoint), r.number))
    health, notices = healths[run], list(_notices(job, run, healths))
    # Without a first step, it may be another job, to which that run's checkpoint is of no use.
    origin = None if run.start.step is None else run.faulty_origin
    restart, as_of = _restart(origin or run), _as_of(job, run, now)
    if run.faulty_origin and not origin:
        restart = restart._replace(
            detail=f"Only if this run began from good weights. {restart.detail}"
        )
    if faults := _in_force(run):
        fault, *others = faults
        answers = [*_about_fault(fault, run), restart, *_fix(fault)]
        notices[:0] = (f"Also in force: {each.headline}." for each in others)
        headline = f"Not healthy: {FAULT_TITLES[fault.kind]}"
        return Overview(run, health, headline, as_of, answers, notices, fault)
    headline, since, why = _HEADLINES[run.health], _since(run), _why(run)
    if doubt := _doubt(job, run, now):
        headline, since, why = doubt.headline, Answer(_SINCE, doubt.since), _in_two(_WHY, doubt.why)
    elif health is Health.HEALTHY:
        restart = restart._replace(detail=f"No fault calls for a restart. {restart.detail}")
    answers = [since, why, _devices_passed(run), restart]
    past = [(fault, each) for each in job.runs for fault in each.faults]
    if not past:
        return Overview(run, health, headline, as_of, answers, notices, None)
    fault, owner = max(past, key=lambda pair: pair[0].time)
    where = "this run" if owner is run else f"run {owner.number}"
    title = f"Last incident, in {where}: {FAULT_TITLES[fault.kind]}"
    when, *earlier = _about_fault(fault, owner)
    if owner.state.faults and not origin and (run.faulty_origin or not run.state.checkpoint):
        earlier.append(_restart(owner)._replace(question="To undo it"))
    earlier = [when._replace(question="When"), *earlier, _outcome(fault, owner, job)]
    return Overview(run, health, headline, as_of, answers, notices, fault, title, tuple(earlier))


def _in_force(run: Run) -> list[Fault]:
    """Lists the faults in the weights first."""
    return sorted(run.state.faults, key=lambda fault: fault.kind is FaultKind.WRONG_COMPUTATION)


def _doubt(job: Job, run: Run, now: float) -> _Doubt | None:
    if run.health is not Health.HEALTHY:
        return None
    last, passed = f"Step {run.steps[1]:,}", "Its last check found the replicas in sync and finite."
    if run.faulty_origin:
        headline = "Not known: it may have resumed from a faulty step"
        return _Doubt(Health.UNKNOWN, headline, "Its start", _inherited(run, run.faulty_origin))
    if run.error:
        why = f"It ended with {run.error}. See the job's log. {passed}"
        return _Doubt(Health.WARNING, "Needs attention: the run ended with an error", last, why)
    if run.is_overdue(now):
        why = f"It hangs or was killed, or this is an old copy of its folder. {passed}"
        return _Doubt(Health.UNKNOWN, "Not known: the job has stopped reporting", last, why)
    if not run.recorded or any(time >= run.start.time for time, _ in job.problems):
        why = f"A fault may be missing from it. {passed}"
        return _Doubt(Health.UNKNOWN, "Not known: the record is incomplete", "Not known", why)
    return None


def _inherited(run: Run, origin: Run) -> str:
    how = "A restart began after that run's last good step, and was not verified."
    if run.start.step is None:
        how = "Without `start_step` or `verify_resume`, a fresh start and a resume look alike."
    return f"Its weights may hold the fault of run {origin.number}. {how}"


def _as_of(job: Job, run: Run, now: float) -> str:
    which = f"Run {run.number} of {len(job.runs)}" if len(job.runs) > 1 else "The run"
    which += f", on {counted(run.start.ranks, 'rank')},"
    at = f"at step {run.steps[1]:,}, {format_time(run.last_time)}"
    if not run.recorded:
        return f"{which} wrote a report {at}. It has no record, so what followed is not known."
    if run.error or run.events_of(EventKind.END):
        return f"{which} ended {f'with {run.error} ' * bool(run.error)}{at}."
    age = datetime.timedelta(seconds=round(min(max(now - run.last_time, 0), now)))
    state = " It is still running, or has been killed since." * (not run.is_overdue(now))
    return f"{which} last reported {at}, {age} before this summary.{state}"


def _notices(job: Job, run: Run, current: Mapping[Run, Health]) -> Iterator[str]:
    if others := [each for each in current if each is not run]:
        states = ", ".join(f"run {each.number} ({current[each]})" for each in others[:_DEVICES])
        more = ", ..." * (len(others) > _DEVICES)
        yield f"Other jobs or optimizers wrote here at the same time: {states}{more}."
    if (last := job.runs[-1]) not in current:
        yield f"Run {last.number} is newer, but had one rank and so compared nothing."
    if codes := run.state.warning_codes[run.health is Health.WARNING :]:
        yield f"Warnings in force: {', '.join(codes)}. The events below explain them."
    if run.faulty_origin and run.health is not Health.HEALTHY:
        yield _inherited(run, run.faulty_origin)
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
        good = f" Step {safe:,} was the last that a check proved good." if safe is not None else ""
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
    why = "It is on every rank"
    if fault.kind is FaultKind.DIVERGENCE:
        why = "No majority agrees, so only the cause can point to a rank"
    return Answer(_DEVICE, "None stands out", f"{why}. {listing * (ranks <= _DEVICES)}".strip())


def _fix(fault: Fault) -> list[Answer]:
    return [Answer("What to fix", "", sentence(fault.fix))] if fault.fix else []


def _restart(run: Run) -> Answer:
    kinds, safe = [each.kind for each in _in_force(run)], run.state.safe_step
    if kinds[:1] == [FaultKind.WRONG_COMPUTATION]:
        return Answer(_RESTART, "No checkpoint is known to be safe", UNDATED)
    if not kinds:
        safe = run.checks[-1].safe_step if run.checks else None
    path, about_files = _checkpoint(run, safe)
    if FaultKind.FAILED_RESUME in kinds:
        likely = f" Otherwise it will probably find {path}." * bool(path)
        detail = f"If that is the one that was loaded, the load is at fault, so fix it.{likely}"
        return Answer(_RESTART, "The checkpoint that ddpwatch last-good finds", detail)
    advice = sentence(run.state.advice.removesuffix(f": {run.state.checkpoint}"))
    if path:
        advice = advice or "This is the last one that was healthy when saved."
        return Answer(_RESTART, path, f"{advice} {about_files}", is_path=True)
    if not kinds:
        counting = " Steps count from attach." * (run.start.step is None)
        advice = f"This run has recorded no good checkpoint.{counting}" * (not about_files)
    advice = advice.removeprefix(f"Restart from a checkpoint of step {safe} or earlier.")
    lead = "No step is proved good" if safe is None else f"A checkpoint of step {safe:,} or earlier"
    return Answer(_RESTART, lead, f"{advice} {about_files}".strip())


def _checkpoint(run: Run, safe: int | None) -> tuple[str | None, str]:
    """Returns the last good one, or an earlier one if that is gone, and a sentence on its files."""
    if (path := run.state.checkpoint) is None:
        return None, ""
    if not os.path.isdir(os.path.dirname(path)):
        return (
            path,
            "This path was not found from here. Ask `ddpwatch last-good` on the job's host.",
        )
    last_saves = sorted({e.path: e for e in run.checkpoints}.values(), key=lambda e: -e.step)
    good = (
        e.path for e in last_saves if e.verdict is SaveVerdict.HEALTHY and e.step <= (safe or 0)
    )
    found = next((each for each in (path, *good) if each and os.path.exists(each)), None)
    gone = f"The last good one, {path}, is gone. " * (found != path)
    return found, gone + "`ddpwatch last-good` also checks that the files are intact."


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
    if any(each.reason == OTHER_OPTIMIZER for each in state.uncompared):
        share += " Each other optimizer's part has a run of its own."
    return Answer(_WHY, "The replicas were in sync and finite", share)


def _devices_passed(run: Run) -> Answer:
    if failed := run.state.computations_failed:
        detail = f"{counted(failed, 'computation')} failed the compute checks. See rank 0's log."
        return Answer(_DEVICE, "None is confirmed", detail)
    tested = "No compute check has failed." if run.state.devices_tested else "None was tested."
    return Answer(_DEVICE, "None is suspected", tested)


def _outcome(fault: Fault, owner: Run, job: Job) -> Answer:
    """For a fault that is not in force in the run that the overview describes."""
    question = "What followed"
    kinds = (EventKind.REPAIR, EventKind.RECOVERY)
    for end in (e for kind in kinds for e in owner.events_of(kind) if e.time >= fault.time):
        if fault not in owner.state.faults:
            return Answer(question, end.text, f"At step {end.step:,}. The run went on.")
    for run in (each for each in job.runs if each.start.time > owner.last_time):
        lead = f"Run {run.number} began"
        if run.start.step is None and not run.events_of(EventKind.RESUME):
            return Answer(question, lead, "What it started from is not known.")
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
