"""Reads a folder's records and reports into runs, and finds those that are current."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddpwatch.core.report import FaultKind, Report, SaveVerdict, Status, SuspectDevice
from ddpwatch.outputs.record.entries import (
    FORMAT,
    PATTERN,
    Checks,
    Entry,
    Event,
    EventKind,
    Fault,
    Start,
    State,
    of_type,
    parse_json,
    parse_line,
)
from ddpwatch.outputs.record.recorder import Recorder
from ddpwatch.outputs.state import Health, MonitorState
from ddpwatch.outputs.summary.rank_map import ranks_apart
from ddpwatch.verdict.results import Verdict

_REPORTS = "step-*.json"
_MAX_BYTES = 256 << 20
_MAX_LOOSE_REPORTS = 200
_QUIET_SECONDS = 900
"""With three check intervals, this is also when the alert on stalled checks fires."""


class Run:
    """What one monitor has recorded, from its attach to its end."""

    def __init__(self, entries: Sequence[Entry], *, recorded: bool = True) -> None:
        self.recorded = recorded
        """False if it is known only from its reports."""
        self.number = 0
        self.faulty_origin: Run | None = None
        """The run whose fault may be in this one's weights, through any number of restarts."""
        self.start, *_ = of_type(Start, entries)
        self.checks, self.faults = of_type(Checks, entries), of_type(Fault, entries)
        self.events = of_type(Event, entries)
        self.state = [State(Health.UNKNOWN), *of_type(State, entries)][-1]
        judged = [each for each in entries if isinstance(each, Checks | State)]
        self.health = judged[-1].health if judged else Health.UNKNOWN
        timed = (each for each in entries if not isinstance(each, State))
        self.last_time = max(each.time for each in timed)

    def events_of(self, kind: EventKind) -> list[Event]:
        return [each for each in self.events if each.kind is kind]

    @property
    def error(self) -> str | None:
        """The name of the exception during which it ended."""
        return next((each.text for each in self.events_of(EventKind.ERROR)), None)

    @property
    def verified_resume(self) -> str | None:
        last = self.events_of(EventKind.RESUME)[-1:]
        return next((each.path for each in last if each.verdict is SaveVerdict.HEALTHY), None)

    @property
    def is_trivial(self) -> bool:
        """Whether it had one rank, and saved and found nothing, as a script for debugging does."""
        return self.start.ranks == 1 and not (self.faults or self.checkpoints)

    @property
    def check_count(self) -> int:
        return sum(each.count for each in self.checks)

    @functools.cached_property
    def steps(self) -> tuple[int, int]:
        """The first and the last step that it mentions."""
        steps = [each.step for part in (self.checks, self.faults, self.events) for each in part]
        steps.append(self.start.step or 0)
        return min(steps), max(steps)

    @functools.cached_property
    def checkpoints(self) -> list[Event]:
        """Its saves, each with its last verdict, since a fault may be dated before a save."""
        return list({(e.path, e.step): e for e in self.events_of(EventKind.CHECKPOINT)}.values())

    def is_overdue(self, now: float) -> bool:
        """Whether it has neither ended nor made a check for far too long."""
        if self.events_of(EventKind.END) or not self.recorded:
            return False
        first, last = self.steps
        interval = (self.last_time - self.start.time) / max(last - first, 1) * self.start.every
        return now - self.last_time > 3 * interval + _QUIET_SECONDS


@dataclass
class Job:
    """The runs in a folder, oldest first."""

    path: Path
    runs: list[Run] = field(default_factory=list)
    problems: list[tuple[float, str]] = field(default_factory=list)
    """What could not be read, with the time at which its file was last changed."""
    reports: dict[float, Report] = field(default_factory=dict)
    """The reports that have been read, by their time."""

    @property
    def current(self) -> list[Run]:
        """A trivial run counts only if there is no other."""
        return _latest([run for run in self.runs if not run.is_trivial] or self.runs)

    def before(self, run: Run) -> list[Run]:
        """Returns the runs that had stopped when this one started, except the trivial ones."""
        return [e for e in self.runs if e.last_time < run.start.time and not e.is_trivial]

    def report_of(self, fault: Fault) -> Report | None:
        """Looks beside the record, since the folder may have been moved."""
        if fault.report and fault.time not in self.reports:
            folder = self.path if self.path.is_dir() else self.path.parent
            try:
                report = read_report(folder / Path(fault.report).name)
            except (OSError, ValueError):
                return None
            self.reports[report.time] = report
        return self.reports.get(fault.time)


def read_job(path: Path) -> Job:
    """Reads a folder, or one record or report. Raises OSError or ValueError if it finds no run."""
    job = Job(path)
    if path.is_dir():
        _read_folder(job)
    elif is_record(path):
        job.runs.append(_read_record(path, job))
    else:
        job.runs += _runs_of_reports([(path, read_report(path))], job)
    if not job.runs:
        raise ValueError(job.problems[0][1] if job.problems else "it holds no record and no report")
    job.runs.sort(key=lambda run: run.start.time)
    for number, run in enumerate(job.runs, 1):
        run.number, run.faulty_origin = number, _faulty_origin(run, job.before(run))
    return job


def _latest(runs: list[Run]) -> list[Run]:
    """Returns the run that started last, and those that had not stopped by then."""
    return [run for run in runs if run.last_time >= runs[-1].start.time]


def _faulty_origin(run: Run, earlier: list[Run]) -> Run | None:
    """No check notices a resume from a faulty step, since DDP makes the replicas equal at once.

    The run is taken to go on from the latest that saved its first step, or else that reached it.
    If it tells neither its step nor its checkpoint, it may go on from the latest of all.
    """
    step, path = run.start.step or 0, run.verified_resume

    def saves(source: Run) -> list[Event]:
        return [e for e in source.checkpoints if (e.step == step if step else e.path == path)]

    def reached(source: Run) -> bool:
        unrecorded = 0 if source.events_of(EventKind.END) else source.start.every
        first, last = source.steps
        return source.start.step is not None and first < step <= last + unrecorded

    untold = run.start.step is None and not path
    sources = earlier if untold else list(filter(saves, earlier)) or list(filter(reached, earlier))
    for source in _latest(sources):
        safe = source.state.safe_step
        faulty = bool(source.state.advice) and (untold or safe is None or safe < step)
        faulty |= any(each.verdict is SaveVerdict.FAULTY for each in saves(source))
        if origin := source.faulty_origin or (source if faulty and not path else None):
            return origin
    return None


def is_record(path: Path) -> bool:
    return path.suffix.lower() == Path(PATTERN).suffix


def read_report(path: Path) -> Report:
    return Report.from_dict(parse_json(_read(path)))


def reason_of(error: OSError | ValueError) -> str:
    return str(getattr(error, "strerror", None) or error)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES)
    if not data.strip():
        raise ValueError("it is empty")
    return data


def _read_folder(job: Job) -> None:
    """A report that no record names is an earlier release's, or its job died at once."""
    files = {path: _changed(path) for path in job.path.iterdir()}
    for path in (path for path in files if path.match(PATTERN)):
        try:
            job.runs.append(_read_record(path, job))
        except (OSError, ValueError) as error:
            job.problems.append((files[path], f"cannot read {path.name}: {reason_of(error)}"))
    faults = (each for run in job.runs for each in (*run.faults, *run.state.faults))
    named = {Path(each.report).name for each in faults if each.report}
    loose = [path for path in files if path.match(_REPORTS) and path.name not in named]
    loose.sort(key=files.__getitem__)
    if older := len(loose[:-_MAX_LOOSE_REPORTS]):
        job.problems.append((0.0, f"the {older:,} oldest reports were not read"))
    reports = []
    for path in loose[older:]:
        try:
            reports.append((path, read_report(path)))
        except (OSError, ValueError) as error:
            job.problems.append((files[path], f"cannot read {path.name}: {reason_of(error)}"))
    job.runs += _runs_of_reports(reports, job)


def _changed(path: Path) -> float:
    try:
        return os.lstat(path).st_mtime
    except FileNotFoundError:  # A running job renames its drafts.
        return 0.0


def _read_record(path: Path, job: Job) -> Run:
    """The last line may be cut short by a kill. Other damage is named, and the rest is read."""
    first, *lines = filter(bytes.strip, _read(path).splitlines(keepends=True))
    if not isinstance(start := parse_line(first), Start):
        raise ValueError("it does not begin as a ddpwatch record does")
    entries: list[Entry] = [start]
    damaged = 0
    for line in lines:
        try:
            entries += filter(None, [parse_line(line)])
        except ValueError:
            damaged += line.endswith(b"\n")
    if damaged:
        job.problems.append(
            (_changed(path), f"{damaged:,} of the lines in {path.name} are damaged")
        )
    return Run(entries)


def _runs_of_reports(found: Iterable[tuple[Path, Report]], job: Job) -> list[Run]:
    """Records the reports as their monitors would have, if those had made no other check."""
    by_run: dict[str | None, list[Report]] = {}
    for path, stored in found:
        report = replace(_completed(stored), time=stored.time or _changed(path), path=str(path))
        job.reports[report.time] = report
        by_run.setdefault(report.run, []).append(report)
    runs = []
    for name, reports in by_run.items():
        reports.sort(key=lambda report: report.time)
        first = reports[0]
        step = None if first.global_step is None else first.global_step - first.step
        ranks = len(first.ranks) + len(first.missing_ranks)
        entries: list[Entry] = [Start(FORMAT, first.time, name, "", ranks, first.every or 0, step)]
        for report in reports:
            # It is not known what became of the earlier ones, so only the last is in force.
            verdict = Verdict(report, new_incident=True)
            monitor = MonitorState().with_verdict(verdict)
            entries += Recorder().entries(verdict, monitor, report.last_good_checkpoint)
        runs.append(Run(entries, recorded=False))
    return runs


def _completed(report: Report) -> Report:
    """Fills in what an earlier release's report implies and does not say."""
    if report.fault or report.status is not Status.DIVERGED:
        return report
    hosts = {rank: host.name for host in report.hosts for rank in host.ranks}
    ranks = sorted({rank for each in report.findings for rank in ranks_apart(each, report)})
    good = report.last_good_step
    proven = good is not None and good < (report.first_bad_step or report.step)
    if proven and not report.non_finite_tensors:
        report = replace(report, safe_step=good, safe_global_step=report.last_good_global_step)
    return replace(
        report,
        fault=FaultKind.DIVERGENCE if report.checkpoint is None else FaultKind.FAILED_RESUME,
        diverged_ranks=max(len(ranks), report.diverged_ranks),
        suspect_devices=tuple(
            SuspectDevice(rank=rank, host=hosts.get(rank, ""), device="", uuid=None)
            for rank in ranks
        ),
    )
