"""Adds the first bad step and its cause to the result of a check that has found a difference."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch.core.detail import Detail
from ddpwatch.core.ranks import group_ranks, ranks_of
from ddpwatch.core.report import Cause, Finding, Kind, Status, Suspect
from ddpwatch.core.step_history import BASELINE_ROWS, StepHistory
from ddpwatch.verdict.cohorts import outliers_of, weights_of
from ddpwatch.verdict.history.causes import Explanation, FirstStep, explain
from ddpwatch.verdict.history.onset import Onset, PairResult, Scope, compare_pair
from ddpwatch.verdict.history.pairing import Timeline
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState, Result

Shown = Callable[[int], int]
"""Turns a step into the trainer's number for it."""
_UPDATE = "the optimizer's update"


@dataclass(frozen=True)
class Dating:
    """The first bad step, and what the inputs of that step say."""

    onset: Onset
    explanation: Explanation
    sampled: bool
    """The samples of the weights show it, and not just a setting or a count."""


def scope_of(check: GroupCheck, state: GroupState, every: int) -> Scope | None:
    """None if the ranks were never seen to agree."""
    start = state.last_good
    if check.sharded:  # What an earlier check has reported is over, even if shards bear its mark.
        start = max(start or 0, state.last_bad)
    if start is None:
        return None
    baseline = 0 if check.sharded else min(start - state.good_since, every, BASELINE_ROWS)
    return Scope(
        check.replicas.key, start, baseline, state.exact, check.joined, sharded=check.sharded
    )


def compare_cohorts(
    cohorts: Sequence[Sequence[int]],
    histories: Mapping[int, StepHistory],
    scope: Scope,
    state: GroupState,
) -> list[PairResult]:
    """Compares the first cohort with each of the others.

    A cohort is represented by its first rank that has sent a history, or else left out.
    """
    pairs = ((ranks_of(each), next((r for r in each if r in histories), None)) for each in cohorts)
    timelines = (
        Timeline(each, histories[r].header, histories[r].rows(), scope.start - state.lags.get(r, 0))
        for each, r in pairs
        if r is not None
    )
    first = next(timelines, None)
    return [compare_pair((first, other), scope) for other in timelines] if first else []


def date(
    results: Sequence[PairResult], scope: Scope, shown: Shown, *, state_is_equal: bool = False
) -> Dating | None:
    """None if the histories saw nothing, or not its beginning."""

    def earliest(onsets: Sequence[Onset], *, sampled: bool) -> Dating | None:
        case = _first_step(onsets, results, scope, shown)
        if case is None:
            return None
        return Dating(case.onset, explain(replace(case, state_is_equal=state_is_equal)), sampled)

    runs = [result.run for result in results if result.run]
    if not all(run.follows_equal for run in runs):
        return None
    run = earliest(runs, sampled=True)
    fact = earliest([result.fact for result in results if result.fact], sampled=False)
    if fact and not fact.onset.has_beginning:
        fact = None
    # A small change of master weights may take many steps to show in the model's.
    if run and (run.explanation.proven or not fact or fact.onset.step > run.onset.step):
        return run
    return fact


def of_replicas(
    result: GroupResult,
    details: Mapping[int, Detail],
    state: GroupState,
    scope: Scope,
    shown: Shown,
    *,
    trained: bool,
    state_is_equal: bool,
) -> GroupResult:
    """`result` is diverged. If its check saw the first bad step itself, its cause stands."""
    cause = result.suspects[0].cause
    if cause is Cause.INITIAL_STATE or (result.first_bad and cause is not Cause.UNKNOWN):
        return result
    keys = {rank: weights_of(digest) for rank, digest in result.check.digests.items()}
    results = compare_cohorts(_cohorts(keys, result.check), _histories(details), scope, state)
    found = date(results, scope, shown, state_is_equal=state_is_equal)
    if not found or not (found.sampled or (trained and cause is not Cause.SINGLE_ELEMENT)):
        return result
    # Ranks whose samples are all equal have met another fault, which may have been the earlier.
    if all(each.run or each.fact for each in results):
        result = replace(result, first_bad=result.first_bad or found.onset.step)
    return result if cause is Cause.SINGLE_ELEMENT else _explained(result, found.explanation)


def unequal_updates(results: Sequence[PairResult], scope: Scope, shown: Shown) -> Result | None:
    """The first step in which the ranks' optimizers are proven not to have done the same."""
    facts = (each.fact for each in results if each.fact and each.fact.pair.sure)
    unequal = [
        each for each in facts if each.has_unequal_updates or (scope.sharded and each.absence)
    ]
    case = _first_step(unequal, results, scope, shown)
    if case is None or not (explanation := explain(case)).proven:
        return None
    findings = explanation.findings or (Finding(Kind.OPTIMIZER_STATE, _UPDATE, case.cohorts),)
    return Result(
        Status.DIVERGED,
        findings=findings,
        suspects=explanation.proven,
        outliers=outliers_of(findings[:1]),
        first_bad=case.onset.step if case.onset.has_beginning else None,
    )


def unequal_settings(results: Sequence[PairResult], scope: Scope, shown: Shown) -> str:
    """In words, the first hyperparameters that differed, or the state that some ranks lost."""
    found = unequal_updates(results, scope, shown)
    causes = (Cause.HYPERPARAMETERS, Cause.OPTIMIZER_STATE)
    words = (each.evidence for each in (found.suspects if found else ()) if each.cause in causes)
    return next(words, "").removesuffix(".").replace("The optimizer", "the optimizer")


def compare_updates(
    check: GroupCheck, details: Mapping[int, Detail], state: GroupState, scope: Scope
) -> list[PairResult]:
    """Compares the histories of ranks whose optimizers' settings, state or counts differ."""
    if not (histories := _histories(details)):  # As at every healthy check.
        return []
    keys = {rank: (d.optimizer, d.settings, check.steps[rank]) for rank, d in check.digests.items()}
    return compare_cohorts(_cohorts(keys, check), histories, scope, state)


def of_shards(
    result: GroupResult,
    details: Mapping[int, Detail],
    state: GroupState,
    scope: Scope,
    shown: Shown,
) -> GroupResult:
    """The check sees only the present step, so the histories may find what it did not."""
    reset = any(finding.kind is Kind.OPTIMIZER_STATE for finding in result.findings)
    scope = replace(scope, reset=reset)
    results = compare_updates(result.check, details, state, scope)
    if reset and (found := date(results, scope, shown)):
        return _explained(replace(result, first_bad=found.onset.step), found.explanation)
    if (unequal := unequal_updates(results, scope, shown)) is None:
        return result
    if result.status is not Status.DIVERGED:
        result = replace(result, status=Status.DIVERGED, findings=(), outliers=unequal.outliers)
    explanation = Explanation(unequal.suspects, findings=unequal.findings)
    return _explained(replace(result, first_bad=unequal.first_bad), explanation)


def _first_step(
    onsets: Sequence[Onset], results: Sequence[PairResult], scope: Scope, shown: Shown
) -> FirstStep | None:
    ranks = ranks_of(rank for result in results for side in result.sides for rank in side.ranks)
    step = min((onset.step for onset in onsets), default=None)
    first = [onset for onset in onsets if onset.step == step]
    return FirstStep(first, ranks, shown, joined=scope.joined) if first else None


def _explained(result: GroupResult, explanation: Explanation) -> GroupResult:
    """The cause of the first bad step comes first. What the check saw may be its effect."""
    own = result.suspects
    unknown = bool(own) and own[0].cause is Cause.UNKNOWN
    if explanation.proven:
        suspects = (*explanation.proven, *(() if unknown else own))
    elif unknown and explanation.hints:  # These fit better than the check's.
        suspects = (own[0], *explanation.hints)
    else:
        suspects = own
    known = {finding.name for finding in result.findings}
    findings = (*result.findings, *(f for f in explanation.findings if f.name not in known))
    distinct: dict[Cause, Suspect] = {}
    for suspect in suspects:
        distinct.setdefault(suspect.cause, suspect)
    return replace(result, suspects=tuple(distinct.values()), findings=findings)


def _cohorts(keys: Mapping[int, Hashable], check: GroupCheck) -> list[list[int]]:
    """The largest first. Under `Join`, steps go by the highest count, so that rank comes first."""
    steps = check.steps if check.joined else dict.fromkeys(check.steps, 0)
    cohorts = (sorted(each, key=lambda r: -steps[r]) for each in group_ranks(keys.items()).values())
    return sorted(cohorts, key=lambda ranks: (-steps[ranks[0]], -len(ranks), ranks[0]))


def _histories(details: Mapping[int, Detail]) -> dict[int, StepHistory]:
    return {rank: d.header.history for rank, d in details.items() if d.header.history}
