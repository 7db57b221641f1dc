"""Rank 0's log of the job: the line at attach, each incident and warning once, the closing line."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from ddpwatch.core.context import Diagnostics, World
from ddpwatch.core.log import log
from ddpwatch.core.ranks import Ranks, format_ranks
from ddpwatch.core.report import (
    IN_GATHERS,
    FaultKind,
    Report,
    Status,
    announces_device,
    describe_devices,
    describe_non_finite,
    describe_trend,
    device_of,
    headline,
    message,
    passed_in_graph,
    restart_advice,
    saw_no_gather,
    saw_only_graph,
    shown_step,
    shows_finite_weights,
    with_hosts,
)
from ddpwatch.core.text import counted, format_bytes, format_share, listed, printable
from ddpwatch.core.warnings import MAY_BE_IDLE, SET_UP, SHARDS_ONLY, JobWarning, WarningCode
from ddpwatch.layout import Layout
from ddpwatch.outputs.state import MonitorState
from ddpwatch.sampling.selection import totals_of
from ddpwatch.verdict.results import Verdict

_NO_STEP = (
    "no step was seen, so all training went unchecked. Give attach() the optimizer, or call "
    "monitor.step() after each update"
)
NO_REPLICAS = "each parameter lacks a replica or is left out, so there is nothing to compare"
_TORCHFT = (
    "torchft's replica groups CANNOT BE COMPARED with each other, since each has its own store and "
    "world. Only the ranks within one group can"
)
_NOTES = (
    SHARDS_ONLY,
    MAY_BE_IDLE,
    WarningCode.GRAPH_HIDES_GATHERS,
    WarningCode.FROZEN_WEIGHTS_CHANGED,
)
"""The topics that are logged once, as information."""
_LOGGED_AS_INCIDENT = WarningCode.WRONG_COMPUTATION
_UNTHROTTLED_INCIDENTS = 10
_QUIET_SECONDS = 60.0
_LINES_PER_TOPIC = 3
_UNCONFIRMED_CHECKS = 3


def log_unless_in_sync(report: Report) -> None:
    """Logs the result of a call without a monitor, since its caller may not look at it."""
    if report.status is Status.DIVERGED or report.fault:
        log.error("%s", message(report))
    elif report.status is not Status.IN_SYNC or report.warnings:
        log.warning("%s", message(report))


class JobLog:
    """Decides which verdicts and warnings are worth a line in the log."""

    def __init__(self, diagnostics: Diagnostics, timeout: float) -> None:
        self._diagnostics, self._timeout = diagnostics, timeout
        self._lines: Counter[str] = Counter()
        """The number of warnings logged for each topic."""
        self._warned: set[str] = set()
        self._inconclusive = 0
        self._logged = self._unlogged = 0
        self._quiet_until = 0.0
        self._incident_logged = self._sharded = False

    def attached(self, layout: Layout, line: str, *, under_torchft: bool = False) -> None:
        """Logs the line at attach. Call it before the verdict thread starts."""
        self._sharded = bool(layout.lone_shards)
        topic = "attached" if layout.compares_parameters else "alone"
        if under_torchft:  # If nothing else is compared, this is all that there is to say.
            self._diagnostics.once("torchft" if layout.compares_parameters else topic, _TORCHFT)
        self._diagnostics.once(topic, line, logging.INFO)
        self.warn(layout.warnings)

    def announce(self, verdict: Verdict) -> None:
        report, step = verdict.report, shown_step(verdict.report)
        self.warn([each for each in verdict.warnings if each.topic != _LOGGED_AS_INCIDENT])
        if verdict.new_incident:
            self._log_incident(report)
        if report.checkpoint is not None or announces_device(report):
            return  # It says nothing of the replicas.
        if self._incident_logged and not verdict.incident_open:
            self._incident_logged = False
            kept = ", but the updates made meanwhile are not undone" * self._sharded
            log.info("ddpwatch: the replicas are in sync again at step %d%s", step, kept)
        # At attach, lazy modules are still empty.
        alone = report.status is Status.NOTHING_TO_COMPARE and not saw_no_gather(report)
        if alone and report.step and not report.warning_codes:
            self._diagnostics.once("alone", NO_REPLICAS)
        if report.non_finite and not (report.fault or self._logged):  # They were so at attach.
            text = f"{describe_non_finite(report)}; {restart_advice(report)}"
            self._diagnostics.once("non-finite", text)
        elif shows_finite_weights(report):
            self._diagnostics.forget("non-finite")
        if report.unexamined_ranks and report.status is Status.INCONCLUSIVE:
            self._diagnostics.once(
                "unexamined",
                f"the weights' digests differ at step {step}, but the ranks left or fell "
                "silent before they said in which tensors, or too many groups differ to ask all. "
                "If the job has ended, call monitor.flush() before exit",
            )
        self._log_unconfirmed(verdict)
        self._log_silent_ranks(report, verdict.late_ranks)

    def repaired(self, report: Report, source: int) -> None:
        log.warning(
            "ddpwatch: REPAIRED %s from rank %d at step %d, and training goes on. Any gradient "
            "that was computed from the bad value stays in the weights",
            *(describe_devices(report.suspect_devices), source, shown_step(report)),
        )

    def warn(self, warnings: Sequence[JobWarning]) -> None:
        """Logs one line for each topic, however many layers, groups and stages it concerns."""
        new: dict[str, list[JobWarning]] = {}
        for warning in warnings:
            once = warning.coded or warning.topic in _NOTES
            if self._lines[warning.subject] < (1 if once else _LINES_PER_TOPIC):
                new.setdefault(warning.subject, []).append(warning)
        for topic, same in new.items():
            if same := [warning for warning in same if warning.text not in self._warned]:
                self._lines[topic] += 1
                self._warned.update(warning.text for warning in same)
                more = f" ({len(same) - 1} more like this in the report)" * (len(same) > 1)
                level = logging.INFO if topic in _NOTES else logging.WARNING
                log.log(level, "ddpwatch: %s%s", printable(str(same[0]), 8000), more)

    def _log_unconfirmed(self, verdict: Verdict) -> None:
        """Warns if checks keep proving nothing, since the ranks may be at different steps."""
        report = verdict.report
        explained = report.unexamined_ranks or any(w.topic not in SET_UP for w in verdict.warnings)
        if report.status is not Status.INCONCLUSIVE:
            self._inconclusive = 0
        elif len(report.ranks) > 1 and not (explained or report.unresponsive_ranks):
            self._inconclusive += 1
        if self._inconclusive == _UNCONFIRMED_CHECKS:
            self._diagnostics.once(
                "unconfirmed",
                f"{_UNCONFIRMED_CHECKS} checks in a row proved nothing, the last at step "
                f"{shown_step(report)}: the ranks could not be matched to the same step, and may "
                "have diverged. Call monitor.assert_synced() on every rank to find out",
            )

    def _log_incident(self, report: Report) -> None:
        """Logs it, with a rate limit for replicas that diverge and recover at every check."""
        now = time.monotonic()
        throttled = self._logged >= _UNTHROTTLED_INCIDENTS and now < self._quiet_until
        if throttled and not announces_device(report):
            self._unlogged += 1
            return
        skipped = f"\n  note    {counted(self._unlogged, 'earlier incident')} went unlogged."
        log.error("%s%s", message(report), skipped * bool(self._unlogged))
        self._logged, self._unlogged = self._logged + 1, 0
        self._incident_logged |= report.fault is FaultKind.DIVERGENCE
        self._quiet_until = now + _QUIET_SECONDS

    def _log_silent_ranks(self, report: Report, late: Ranks) -> None:
        silent, at = report.unresponsive_ranks, f"the check at step {shown_step(report)}"
        if not report.missing_ranks:
            return self._diagnostics.forget("unresponsive")
        if not silent:
            return None
        if not any(set(host.ranks).intersection(silent) for host in report.hosts):
            text = f"no word from {format_ranks(silent)}; every rank must call attach()"
        else:
            why = "alive, but late or hung" if late == silent else "late, stopped or dead"
            text = (
                f"no answer from {with_hosts(silent, report)} to {at} "
                f"(timeout={self._timeout:g}): {why}, and not compared meanwhile"
            )
        return self._diagnostics.once("unresponsive", text)


def closing_line(state: MonitorState) -> str:
    """Returns the line that is logged at the end, so that silence is not taken for health.

    It leads with the worst fault that is in force, and with "in sync" only if there is none.
    """
    latest = state.latest or Report(Status.INCONCLUSIVE, 0)
    faults, codes = list(_describe_faults(state)), latest.warning_codes
    warned = [f"warnings in force: {', '.join(codes)}"] * bool(codes)
    checks = [*_describe_doubts(state), _describe_last_check(state)]
    leads = any(code not in SET_UP for code in codes)
    parts = [*faults, *warned, *checks] if leads else [*faults, *checks, *warned]
    if state.computations_failed and not state.wrong_computations:
        failed = counted(state.computations_failed, "computation")
        parts.append(f"{failed} failed the compute checks, and no device was confirmed")
    if state.in_force:
        parts.append(restart_advice(state.in_force[0]))
    elif latest.status is Status.INCONCLUSIVE and latest.findings:
        parts.append(f"if the script did not change them, {restart_advice(latest)}")
    elif state.faults:
        repaired = f", {state.repairs} by a repair" * bool(state.repairs)
        parts.append(f"{counted(state.faults, 'earlier incident')} ended{repaired}")
    return "; ".join(parts)


def _describe_faults(state: MonitorState) -> Iterator[str]:
    if state.failed_resume:
        yield headline(state.failed_resume)
    if wrong := state.wrong_computations:
        yield f"wrong computations on {describe_devices(map(device_of, wrong))}"
    if incident := state.incident:
        at = f"at step {shown_step(incident)}"
        if incident.from_history:
            yield f"the replicas differed as step {shown_step(incident)}, the job's last, ended"
        elif incident.cause in IN_GATHERS:
            yield f"{incident.cause} {at}, and no later gather was checked"
        else:
            trend = f", and the drift is {describe_trend(incident)}" if incident.trend else ""
            yield f"the replicas still differ {at}{trend}"
    if broken := state.non_finite:
        yield describe_non_finite(broken)
    if (damage := state.damage) and not incident:
        yield f"{damage.cause} at step {shown_step(damage)}, and its updates were not undone"


def _describe_doubts(state: MonitorState) -> Iterator[str]:
    latest, code = state.latest, WarningCode.HYPERPARAMETERS_DIFFER
    if latest and state.had_unequal_settings and code not in latest.warning_codes:
        yield f"an earlier warning: {code}"
    if latest and latest.status is Status.INCONCLUSIVE and state.last_compared:
        if names := [finding.name for finding in latest.findings]:
            yield f"the ranks ended with different values of {listed(names)}"
        else:
            without = f", without {format_ranks(latest.missing_ranks)}" * bool(latest.missing_ranks)
            yield f"the last check was inconclusive{without}"


def _describe_last_check(state: MonitorState) -> str:
    last, latest = state.last_compared, state.latest
    steps = max(state.steps, latest.step if latest else 0)
    if (full := state.last_full) and saw_only_graph(full):
        passed = f"the shards passed the check at step {shown_step(full)}, which saw no gather; "
        unchecked = f"{counted(steps - full.step, 'later step')} went unchecked"
        return f"{passed * passed_in_graph(full)}{unchecked} (every={state.every})"
    if last is None:
        unchecked = f"{counted(steps, 'step')} went unchecked"
        share = format_share((latest and latest.coverage) or 0)
        return (
            f"no parameter was compared ({share} of the model); {unchecked if steps else _NO_STEP}"
        )
    unchecked = f"{counted(max(steps - last.step, 0), 'later step')} went unchecked"
    unchecked = f"{unchecked} (every={state.every})" if steps else _NO_STEP
    if not last.healthy or state.failed_resume:
        return unchecked
    which = "the last check" if last is latest else "the last conclusive check"
    share = f"{format_share(last.coverage or 0)} of the model"
    without = f", without {format_ranks(last.missing_ranks)}" * bool(last.missing_ranks)
    return f"in sync at step {shown_step(last)}, {which} ({share}){without}; {unchecked}"


def attach_line(world: World, layout: Layout, every: int, kernel: str, hooked: bool) -> str:
    """Returns the line that says at attach what is watched."""
    if not world.initialized:
        return (
            "there is no process group, so there is nothing to compare. In a distributed job, "
            "call attach() after init_process_group()"
        )
    if world.size == 1:
        return "the job has one rank, so there is nothing to compare"
    gathered = [shard for shard in layout.lone_shards if shard.gatherers]
    totals = totals_of(layout, {}, {shard.tensor.name for shard in gathered})
    share = f"{format_share(totals.coverage.share)} of the model"
    if not layout.compares_parameters:
        reasons = ", ".join(group.reason for group in totals.uncompared)
        return f"watching {share} on rank 0 ({reasons or 'it has no parameters'}): {NO_REPLICAS}"
    size = f"{format_bytes(totals.nbytes)}, {share}"
    sizes = sorted({len(replicas.ranks) for replicas in layout.replica_groups})
    ranks = f"{world.size} ranks"
    if sizes and sizes != [world.size]:
        ranks += f" in replica sets of {' and '.join(map(str, sizes))}"
    if units := {shard.unit: shard.unit_title for shard in layout.shards if shard.gatherers}:
        ranks += f", with the gathers of {counted(len(units), min(units.values()))}"
    unit = "step" if hooked else "monitor.step() call"
    interval = unit if every == 1 else counted(every, unit)
    skipped = sum(group.tensors for group in totals.uncompared)
    left_out = f"; {skipped} not compared" if skipped else ""
    return (
        f"watching {counted(totals.tensors, 'tensor')} ({size}{left_out}) on {ranks}, "
        f"every {interval}, with the {kernel} kernel"
    )
