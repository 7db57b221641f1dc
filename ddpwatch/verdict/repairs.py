"""Decides whether `on_divergence="repair"` may undo a fault, and from which rank."""

from collections.abc import Set
from dataclasses import replace

from ddpwatch.core.ranks import format_ranks
from ddpwatch.core.report import WEIGHTS, Cause, FaultKind, Report, Status
from ddpwatch.verdict.cohorts import majority
from ddpwatch.verdict.results import Participants, Verdict

_HUGE_DRIFT = 100.0
"""A flip of a high bit of the exponent exceeds this by far, and no other comes near it."""


def with_repair(verdict: Verdict, participants: Participants, repaired: Set[int]) -> Verdict:
    """Adds the rank to copy from, or the reason why the ranks must raise instead."""
    report = verdict.report
    trusted = _trusted_ranks(report)
    if obstacle := _obstacle(report, participants, trusted, repaired):
        return replace(verdict, report=replace(report, not_repaired=obstacle))
    return replace(verdict, repair_from=min(trusted))


def _trusted_ranks(report: Report) -> set[int]:
    """Returns the ranks that are in a strict majority for each tensor that differs."""
    splits = {finding.cohorts for finding in report.findings if finding.kind in WEIGHTS}
    majorities = [set(majority(cohorts) or ()) for cohorts in splits]
    return set.intersection(*majorities) if majorities else set()


def _obstacle(
    report: Report, participants: Participants, trusted: Set[int], repaired: Set[int]
) -> str | None:
    weights = [finding for finding in report.findings if finding.kind in WEIGHTS]
    suspects = {each["rank"] for each in report.suspect_devices}
    broken = {rank for rank, info in participants.infos.items() if info.non_finite}
    if report.damaged_shards or any(len(finding.cohorts) < 2 for finding in weights):
        return "the fault is in a shard that has no replica"
    if report.status is not Status.DIVERGED or report.fault is not FaultKind.DIVERGENCE:
        return "no replica has sound weights"
    if not (broken <= suspects or participants.non_finite_at_attach):
        return "NaN or Inf has spread to other ranks"
    if absent := {*report.missing_ranks, *participants.hosts} - participants.infos.keys():
        return f"{format_ranks(absent)} took no part in the check"
    if report.cause is not Cause.SINGLE_ELEMENT or any(each.index is None for each in weights):
        return "the cause is not single_element, so the fault would probably recur"
    used = report.last_good_step != report.step
    if used and not broken and report.max_drift > _HUGE_DRIFT:
        return "the bad value is so large that its gradients may have ruined every replica"
    if not trusted or report.unexamined_ranks:
        return "no majority of the replicas agrees"
    if again := suspects & repaired:
        return f"{format_ranks(again)} needed a repair before, so the device is probably failing"
    return None
