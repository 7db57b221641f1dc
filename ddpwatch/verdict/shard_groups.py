"""Compares one shard group: the copies that its ranks gathered, and how they update the shards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import Detail
from ddpwatch.core.ranks import NOBODY, Ranks, group_ranks
from ddpwatch.core.report import Finding, Kind, Status, Suspect
from ddpwatch.core.shard_faults import BEFORE_STEP
from ddpwatch.verdict import settings, shard_causes, weights
from ddpwatch.verdict.cohorts import Cohorts, outliers_of, weights_of
from ddpwatch.verdict.groups import CompareOptions
from ddpwatch.verdict.history import dating
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState


@dataclass(frozen=True)
class _Part:
    """What one of the two comparisons has found."""

    findings: tuple[Finding, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    compared: bool = False
    unexamined: Ranks = NOBODY


def needs_details(check: GroupCheck, state: GroupState) -> bool:
    return check.aligned and (
        len(set(check.digests.values())) > 1 or bool(uneven_counts(check, state))
    )


def compare_group(
    check: GroupCheck, details: Mapping[int, Detail], state: GroupState, options: CompareOptions
) -> tuple[GroupResult, GroupState]:
    """The status is `nothing_to_compare` if all is well, but no gathered copy was read."""
    result, after = _compare_now(check, details, state, options)
    shards = (each for detail in details.values() for each in detail.header.shards)
    result = replace(result, lone_shards=not all(each.replicated for each in shards))
    if check.aligned and (scope := dating.scope_of(check, state, options.settings.every)):
        with options.guard():
            result = dating.of_shards(result, details, state, scope, options.shown)
    return result, replace(after, last_bad=check.step) if result.suspects else after


def step_counts(steps: Mapping[int, int]) -> Finding:
    """How many optimizer steps each rank has made."""
    counts = group_ranks(sorted(steps.items()))
    cohorts, values = tuple(counts.values()), tuple(map(str, counts))
    return Finding(Kind.OPTIMIZER_STATE, "optimizer steps", cohorts, values=values)


def _compare_now(
    check: GroupCheck, details: Mapping[int, Detail], state: GroupState, options: CompareOptions
) -> tuple[GroupResult, GroupState]:
    result = GroupResult(Status.INCONCLUSIVE, state.last_good, check=check)
    if len(check.digests) < 2 or (not check.aligned and len(set(check.digests.values())) > 1):
        return result, state
    copies = _compare_copies(check, details, options)
    updates, state = _compare_updates(check, details, state)
    if suspects := (*updates.suspects, *copies.suspects):
        findings = (*copies.findings, *updates.findings)
        outliers = outliers_of(copies.findings if copies.suspects else updates.findings)
        result = replace(result, findings=findings, suspects=suspects, outliers=outliers)
        return replace(result, status=Status.DIVERGED, unexamined=copies.unexamined), state
    if not updates.compared or copies.unexamined:
        return replace(result, unexamined=copies.unexamined), state
    if copies.compared:
        return replace(result, status=Status.IN_SYNC, findings=copies.findings), state
    read = any(digest.layout for digest in check.digests.values())
    return result if read else replace(result, status=Status.NOTHING_TO_COMPARE), state


def _compare_copies(
    check: GroupCheck, details: Mapping[int, Detail], options: CompareOptions
) -> _Part:
    read = {rank: digest for rank, digest in check.digests.items() if digest.layout}
    if len(set(map(weights_of, read.values()))) < 2:
        return _Part(compared=len(read) == len(check.digests))
    own = {rank: detail for rank, detail in details.items() if rank in read}
    cohorts = Cohorts(replace(check, digests=read), own, weights_of)
    found: dict[str, Finding] = {}
    common, before_step = False, True
    for held in cohorts.tensors() if len(cohorts.groups) > 1 else ():
        common |= all(held)
        if split := cohorts.split(held, lambda weight: weight.hash):
            first = split.held[0]
            found.setdefault(first.name, weights.measured(split))
            before_step &= first.key.startswith(BEFORE_STEP)
    tolerance = options.settings.tolerance
    alarming = tuple(f for f in found.values() if f.drift is None or f.drift >= tolerance)
    explain = shard_causes.unequal_before_step if before_step else shard_causes.unequal_copies
    suspects = (explain(alarming, options.hosts),) if alarming else ()
    return _Part(alarming or tuple(found.values()), suspects, common, cohorts.unexamined)


def _compare_updates(
    check: GroupCheck, details: Mapping[int, Detail], state: GroupState
) -> tuple[_Part, GroupState]:
    cohorts = Cohorts(check, details, lambda digest: digest.optimizer)
    unequal = len({digest.optimizer for digest in check.digests.values()}) > 1
    counts = uneven_counts(check, state)
    if len(cohorts.groups) < 1 + unequal and (unequal or counts):
        return _Part(), state
    found = settings.of_shards(cohorts) if unequal else []
    steps = [finding for finding in found if finding.kind is Kind.OPTIMIZER_STATE]
    values = [finding for finding in found if finding.kind is Kind.HYPERPARAMETER]
    proven = [finding for finding in values if hyperparameters.changes_update(finding.name)]
    shards = [each for detail in cohorts.details for each in detail.header.shards]
    # The optimizer's own counts know of a reload. Replicas know of a resync.
    counted = shards and all(each.step for each in shards)
    if not steps and (counted or (check.explicit and any(each.replicated for each in shards))):
        counts = ()
    suspects = [shard_causes.unequal_steps(counts, steps)] if counts or steps else []
    suspects += [shard_causes.unequal_hyperparameters(proven)] if proven else []
    if counts and not steps:
        steps = [step_counts(check.steps)]
    step, others = check.step, [finding for finding in values if finding not in proven]
    lags = {**state.lags, **{rank: step - steps for rank, steps in check.steps.items()}}
    state = replace(
        state,
        lags={r: lag for r, lag in lags.items() if lag} if check.complete or counts else state.lags,
        unequal_settings=shard_causes.spell_settings(others) if others else "",
    )
    return _Part((*proven, *steps), tuple(suspects), compared=True), state


def uneven_counts(check: GroupCheck, state: GroupState) -> tuple[tuple[int, Ranks], ...]:
    """The steps that the ranks have made, if their differences are not those of the last check."""
    levelled = {steps + state.lags.get(rank, 0) for rank, steps in check.steps.items()}
    counts = tuple(sorted(group_ranks(check.steps.items()).items(), reverse=True))
    return () if len(levelled) == 1 or len(counts) == 1 or check.joined else counts
