"""Turns a monitor's verdicts into the entries of its record."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ddpwatch.core.report import (
    DEVICE_FIX,
    FaultKind,
    Report,
    Status,
    announces_device,
    describe_non_finite,
    describe_wrong_computation,
    headline,
    restart_advice,
    shown_first_bad_step,
    shown_safe_step,
    shown_step,
    summary,
    with_hosts,
)
from ddpwatch.core.text import listed, printable, sentence
from ddpwatch.core.warnings import SET_UP, WarningCode
from ddpwatch.outputs.record.entries import Checks, Entry, Event, EventKind, Fault, State
from ddpwatch.outputs.state import MonitorState
from ddpwatch.verdict.results import Verdict

_LISTED = 8
_TEXT = 1000
_RECOVERIES = {
    FaultKind.DIVERGENCE: "The replicas are in sync again",
    FaultKind.NON_FINITE: "The weights are finite again",
    FaultKind.FAILED_RESUME: "Another resume was verified",
}


class Recorder:
    """Remembers the faults in force and what it has recorded. It does no I/O."""

    def __init__(self) -> None:
        self._faults: list[Fault] = []
        self._state: State | None = None
        self._codes: set[str] = set()
        """The warnings that have been recorded. Each is an event only once."""

    def entries(
        self, news: Verdict | Event | None, monitor: MonitorState, checkpoint: str | None
    ) -> list[Entry]:
        """`monitor` already includes the news. `checkpoint` is the last good one."""
        entries: list[Entry] = [news] if isinstance(news, Event) else []
        if isinstance(news, Verdict):
            entries += self._follow_faults(news, _in_force(monitor))
            entries += self._check(news.report, monitor)
        before, self._state = self._state, _state(monitor, tuple(self._faults), checkpoint)
        # The state goes first, so that a write that is cut short hides no fault.
        return entries if self._state == before else [self._state, *entries]

    def _follow_faults(self, verdict: Verdict, in_force: dict[FaultKind, Report]) -> list[Entry]:
        report, known = verdict.report, dict.fromkeys(each.kind for each in self._faults)
        # NaN opens no incident of its own if it was there at attach, or came with a divergence.
        begun = {kind: each for kind, each in in_force.items() if kind not in known}
        if verdict.new_incident and report.fault:
            begun[report.fault] = report
        new = [_fault(kind, each) for kind, each in begun.items()]
        self._faults = [each for each in self._faults if each.kind in in_force]
        self._faults += [e for e in new if e.kind not in known or len(self._faults) < _LISTED]
        ended = (_RECOVERIES[kind] for kind in known if kind not in in_force)
        return [
            *new,
            *(Event(EventKind.RECOVERY, report.time, shown_step(report), t) for t in ended),
        ]

    def _check(self, report: Report, monitor: MonitorState) -> Iterator[Entry]:
        if report.checkpoint is not None or announces_device(report):
            return
        step = shown_step(report)
        for code in _codes(report):
            if code not in self._codes:
                self._codes.add(code)
                yield Event(EventKind.WARNING, report.time, step, _warning(report, code))
        measured = report.healthy or 0 < report.max_drift < math.inf
        drift = report.max_drift if measured else None
        yield Checks(report.time, step, monitor.health, shown_safe_step(report), drift)


def _codes(report: Report) -> list[str]:
    """Lists the serious warnings first. A wrong computation is recorded as a fault."""
    codes = (code for code in report.warning_codes if code != WarningCode.WRONG_COMPUTATION)
    return sorted(codes, key=lambda code: code in SET_UP)


def _in_force(monitor: MonitorState) -> dict[FaultKind, Report]:
    reports = {
        FaultKind.FAILED_RESUME: monitor.failed_resume,
        FaultKind.DIVERGENCE: monitor.incident or monitor.damage,
        FaultKind.NON_FINITE: monitor.non_finite,
        FaultKind.WRONG_COMPUTATION: monitor.began.get(FaultKind.WRONG_COMPUTATION),
    }
    return {kind: report for kind, report in reports.items() if report}


def _warning(report: Report, code: str) -> str:
    return printable(next((t for t in report.warnings if t.endswith(f"[{code}]")), code), _TEXT)


def _fault(kind: FaultKind, report: Report) -> Fault:
    fault = Fault(
        kind,
        report.time,
        shown_step(report),
        printable(summary(report), _TEXT),
        safe_step=shown_safe_step(report),
        suspects=report.diverged_ranks or len(report.suspect_devices),
        devices=report.suspect_devices[:_LISTED],
        report=report.path,
    )
    if kind is FaultKind.WRONG_COMPUTATION:
        named = {each["rank"] for each in report.suspect_devices}
        wrong = [each for each in report.wrong_computations if each.rank in named][:1]
        evidence = "".join(map(describe_wrong_computation, wrong))
        first = min((each.first_step for each in wrong), default=None)
        return replace(
            fault, first_bad_step=first, safe_step=None, evidence=evidence, fix=DEVICE_FIX
        )
    if kind is FaultKind.NON_FINITE:
        code, text = WarningCode.NON_FINITE_SOURCE, describe_non_finite(report)
        ranks = set(report.non_finite_ranks or report.ranks)
        devices = tuple(each for each in report.suspect_devices if each["rank"] in ranks)
        return replace(
            fault,
            headline=text,
            evidence=text,
            fix=_warning(report, code) if code in report.warning_codes else "",
            suspects=len(ranks),
            devices=devices[:_LISTED],
        )
    fault = replace(fault, first_bad_step=shown_first_bad_step(report), evidence=fault.headline)
    for suspect in report.suspects[:1]:
        evidence, fix = printable(suspect.evidence, _TEXT), printable(suspect.fix, _TEXT)
        if kind is FaultKind.FAILED_RESUME:
            evidence = f"{sentence(printable(headline(report), _TEXT))} {evidence}"
        fault = replace(fault, cause=str(suspect.cause), evidence=evidence, fix=fix)
    return fault


def _state(monitor: MonitorState, faults: tuple[Fault, ...], checkpoint: str | None) -> State:
    state = State(
        monitor.health,
        faults,
        checkpoint=checkpoint,
        devices_tested=monitor.computations_checked > 0,
        computations_failed=monitor.computations_failed,
        errors=tuple(str(stage) for stage, count in monitor.errors.items() if count),
    )
    for report in monitor.in_force[:1]:
        named = None if report.failed_resume else checkpoint  # That advice would only repeat it.
        advice = restart_advice(replace(report, last_good_checkpoint=named))
        state = replace(state, advice=advice, safe_step=shown_safe_step(report))
    if (latest := monitor.latest) is None:
        return state
    full = monitor.last_full or latest
    return replace(
        state,
        doubt=_doubt(full),
        warning_codes=tuple(codes := _codes(latest)),
        warnings=tuple(_warning(latest, code) for code in codes),
        coverage=full.coverage,
        uncompared=tuple(
            replace(each, examples=tuple(map(printable, each.examples))) for each in full.uncompared
        ),
        missing=with_hosts(full.missing_ranks, full) if full.missing_ranks else "",
    )


def _doubt(report: Report) -> str:
    if report.status in (Status.IN_SYNC, Status.DIVERGED):
        return ""
    reasons = [headline(report)]
    if report.missing_ranks:
        reasons.append(f"{with_hosts(report.missing_ranks, report)} took no part")
    if names := [finding.name for finding in report.findings]:
        reasons.append(f"the ranks hold different values of {listed(names)}")
    reasons += report.warnings[:1] if report.status is Status.INCONCLUSIVE else ()
    return printable("; ".join(reasons), _TEXT)
