"""The job's runs, events and checkpoints, and what its checks left out, as rows of text."""

from collections.abc import Iterator
from typing import NamedTuple

from ddpwatch.core.report import describe_uncompared
from ddpwatch.core.text import counted, format_share, format_time, sentence
from ddpwatch.core.warnings import WarningCode
from ddpwatch.outputs.record.entries import EventKind
from ddpwatch.outputs.summary.answers import origin_of
from ddpwatch.outputs.summary.runs import Job, Run

_ON_COVERAGE = (
    WarningCode.LOW_COVERAGE,
    WarningCode.NOT_FULLY_CHECKED,
    WarningCode.GRAPH_HIDES_GATHERS,
    WarningCode.NO_STEPS_SEEN,
)
_NEVER = (
    "no check sees a wrong gradient that is averaged into every replica, or a changed value in a "
    "trainable shard that has no copy"
)


class Table(NamedTuple):
    """Its rows are oldest first."""

    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    omitted: int
    """How many earlier rows are left out."""


def tables(job: Job, limit: int) -> list[Table]:
    """Returns those that have rows, each with its last `limit`."""
    # The monitors of one fit record the same saves.
    saved_by = {each: run for run in reversed(job.runs) for each in run.checkpoints}
    saves = [
        (e.time, run, e.step, str(e.verdict), f"{e.path}{f' ({e.text})' * bool(e.text)}")
        for e, run in saved_by.items()
    ]
    events = [event for run in job.runs for event in _events(run)]
    found = []
    for title, columns, timed in (
        ("Events", ("Event", "Details"), events),
        ("Checkpoints", ("Verdict", "Path"), saves),
    ):
        timed.sort(key=lambda row: row[0])
        rows: list[tuple[str, ...]] = [
            (format_time(time), str(run.number), f"{step:,}", kind, text)
            for time, run, step, kind, text in timed[-limit:]
        ]
        header = ("Time", "Run", "Step", *columns)
        found.append(Table(title, header, rows, len(timed) - len(rows)))
    return [table for table in found if table.rows]


def _events(run: Run) -> Iterator[tuple[float, Run, int, str, str]]:
    start = run.start
    if run.recorded:
        text = (
            f"{start.run} on {counted(start.ranks, 'rank')}, with rank 0 on {start.host}, "
            f"every={start.every}; {origin_of(run)}"
        )
        dropped = f"; its record has dropped {start.omitted:,} events and checkpoints"
        kind = "restart" if start.step and run.number > 1 else "start"
        yield start.time, run, run.steps[0], kind, text + dropped * bool(start.omitted)
    for fault in run.faults:
        report = f"; report: {fault.report}" * bool(fault.report)
        yield fault.time, run, fault.step, "fault", fault.headline + report
    for event in run.events:
        if event.kind is not EventKind.CHECKPOINT and event.text:
            yield event.time, run, event.step, str(event.kind), event.text


def not_covered(run: Run) -> list[str]:
    return list(map(sentence, _gaps(run)))


def _gaps(run: Run) -> Iterator[str]:
    state = run.state
    if state.coverage is not None:
        yield f"the last check compared {format_share(state.coverage)} of the model's bytes"
    yield from map(describe_uncompared, state.uncompared)
    if state.missing:
        yield f"{state.missing} took no part in the last check"
    checked = max((each.step for each in run.checks), default=run.steps[0])
    if not run.events_of(EventKind.END):
        yield f"nothing is known of the steps after step {run.steps[1]:,}"
    elif later := run.steps[1] - checked:
        yield f"{counted(later, 'step')} after the last check went unchecked"
    if run.recorded:
        if not state.devices_tested:
            yield "no device was tested for wrong computations"
        if not run.checkpoints:
            yield "this run recorded no save. Only a callback or `monitor.checkpoint` does that"
    if state.errors:
        yield f"the log names errors of ddpwatch itself, in: {', '.join(state.errors)}"
    warnings = zip(state.warning_codes, state.warnings, strict=False)
    yield from (text for code, text in warnings if code in _ON_COVERAGE)
    yield _NEVER
