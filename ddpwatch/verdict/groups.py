"""Compares one replica group: a pure function of its records and of its earlier state."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ddpwatch.core.ranks import Ranks, group_ranks
from ddpwatch.core.records import Detail
from ddpwatch.core.report import Finding, Kind, Status
from ddpwatch.core.text import listed
from ddpwatch.verdict import causes, evidence, weights
from ddpwatch.verdict.cohorts import Cohorts, weights_of
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState
from ddpwatch.verdict.weights import WeightComparison, WeightDifference

_MAX_HOSTS = 4


@dataclass(frozen=True)
class CompareOptions:
    """What a comparison needs besides the ranks' records."""

    tolerance: float
    auto_ignored: frozenset[str]
    hosts: Mapping[int, str]


def weights_differ(check: GroupCheck) -> bool:
    return len(set(map(weights_of, check.digests.values()))) > 1


def known_other_models(check: GroupCheck, state: GroupState) -> str | None:
    """The warning, if these ranks were already found to hold different models."""
    if state.other_models and state.other_models[0] == {d.layout for d in check.digests.values()}:
        return state.other_models[1]
    return None


def compare_group(
    check: GroupCheck, details: Mapping[int, Detail], state: GroupState, options: CompareOptions
) -> tuple[GroupResult, GroupState]:
    undecided = GroupResult(Status.INCONCLUSIVE, state.last_good, check=check)
    if len(check.digests) < 2:
        return undecided, state
    if not weights_differ(check):
        return _in_sync(undecided, details, state)
    if warning := known_other_models(check, state):
        return replace(undecided, warnings=(warning,)), state
    if not check.aligned:
        return undecided, state
    cohorts = Cohorts(check, details, weights_of)
    undecided = replace(undecided, unexamined=cohorts.unexamined)
    if len(cohorts.groups) < 2:
        return undecided, state

    comparison = weights.compare(cohorts, options.auto_ignored)
    differences, undecided = _set_aside(comparison, undecided, state)
    state = replace(state, compared=True)
    if comparison.mismatches:
        warning = f"ranks hold different parameters: {comparison.mismatches[0]}"
        if more := len(comparison.mismatches) - 1:
            warning += f", and {more} more"
        warning += ". Build the same model on each, or use group=, replicas= or ignore="
        undecided = replace(undecided, warnings=(*undecided.warnings, warning))
        if not state.same_model:
            return undecided, _classify_models(check, comparison, differences, warning, state)
        differences += [d for d in comparison.other_shape if d.weight.key not in state.reshaped]

    if alarming := [d for d in differences if _alarms(d.finding, options.tolerance)]:
        if check.initial:
            non_persistent = frozenset(d.weight.name for d in alarming if not d.weight.persistent)
            state = replace(state, alarmed=state.alarmed | non_persistent)
        return _diverged(undecided, alarming, cohorts, details, state, options), state
    if comparison.mismatches:
        return undecided, state
    tolerated = tuple(difference.finding for difference in differences)
    return _in_sync(replace(undecided, findings=tolerated), details, state)


def _alarms(finding: Finding, tolerance: float) -> bool:
    return finding.drift is None or finding.drift >= tolerance


def _classify_models(
    check: GroupCheck,
    comparison: WeightComparison,
    differences: list[WeightDifference],
    warning: str,
    state: GroupState,
) -> GroupState:
    """Ranks with unlike parameters are replicas only if what they have in common is equal."""
    if comparison.equal and not differences:
        reshaped = frozenset(d.weight.key for d in comparison.other_shape)
        return replace(state, same_model=True, reshaped=reshaped)
    layouts = frozenset(digest.layout for digest in check.digests.values())
    return replace(state, other_models=(layouts, warning))


def _set_aside(
    comparison: WeightComparison, result: GroupResult, state: GroupState
) -> tuple[list[WeightDifference], GroupResult]:
    """Sets aside what is likelier to be rank-local on purpose than to be a fault."""
    kept, undeclared, caches = [], [], list(comparison.one_sided_buffers)
    for difference in comparison.differences:
        weight = difference.weight
        if weight.kind is Kind.PARAMETER and weight.inferred and not state.compared:
            undeclared.append(weight.name)
        elif not (weight.persistent or result.check.initial or weight.name in state.alarmed):
            caches.append(weight.name)
        else:
            kept.append(difference)
    warnings = []
    if undeclared:
        warnings.append(
            f"not comparing {listed(undeclared)}: no wrapper declares replicas of these "
            "parameters, and they differ from the start. If they should be equal, seed the ranks "
            "alike; if not, name them in ignore="
        )
    if caches:
        warnings.append(
            f"no longer comparing {listed(caches)}: these buffers differ between ranks, but are "
            "non-persistent or on some ranks only, as caches are. Name them in ignore= to say so"
        )
    return kept, replace(
        result, warnings=tuple(warnings), auto_ignored=frozenset(undeclared + caches)
    )


def _in_sync(
    result: GroupResult, details: Mapping[int, Detail], state: GroupState
) -> tuple[GroupResult, GroupState]:
    check, exact = result.check, not result.findings
    digest = check.digests[min(check.digests)].weights
    differing: list[Finding] = []
    if len(details) > 1:
        differing += evidence.gather(Cohorts(check, details, tuple), frozenset()).findings()
    if check.explicit:
        result = replace(result, findings=(*result.findings, *differing))
    elif exact and check.aligned and check.step > 0 and digest != state.weights:
        # Weights that stood still, as at a learning rate of 0, say nothing about their inputs.
        harmless = {(finding.kind, finding.name) for finding in differing}
        state = replace(state, by_design=state.by_design | harmless)
    if check.complete:
        step = check.step
        lags = {rank: step - steps for rank, steps in check.steps.items() if steps != step}
        state = replace(state, last_good=step, exact=exact, lags=lags, compared=True)
    state = replace(state, weights=digest, same_model=True, other_models=None)
    return replace(result, status=Status.IN_SYNC, last_good=state.last_good), state


def _diverged(
    result: GroupResult,
    differences: list[WeightDifference],
    cohorts: Cohorts,
    details: Mapping[int, Detail],
    state: GroupState,
    options: CompareOptions,
) -> GroupResult:
    check = result.check
    found = evidence.gather(Cohorts(check, details, tuple), state.by_design)
    tensors = tuple(
        causes.DivergedTensor(d.weight, d.finding, found.inputs[d.weight.key]) for d in differences
    )
    counts = Counter(group for difference in differences for group in difference.outlying)
    outliers = {rank: count for group, count in counts.items() for rank in cohorts.groups[group]}
    # Without a majority, any of the ranks may be the one at fault.
    suspected = outliers if 2 * len(outliers) < len(check.digests) else check.digests
    unseen = state.last_good is None and check.step == 1
    case = causes.Divergence(
        tensors,
        initial=check.initial or (unseen and any(p.inputs.entering for p in tensors)),
        just_equal=state.exact and state.last_good == check.step - (not check.explicit),
        explicit=check.explicit,
        counts=_uneven_counts(check, state),
        out_of_step=check.out_of_step,
        joined=check.joined,
        hyperparameters=found.hyperparameters,
        closure=found.closure,
        optimized=found.optimized,
        suspect_hosts={rank: options.hosts[rank] for rank in sorted(suspected)[:_MAX_HOSTS]},
    )
    explaining = (finding for tensor in tensors for finding in tensor.inputs.findings)
    return replace(
        result,
        status=Status.DIVERGED,
        findings=(*(p.finding for p in tensors), *found.hyperparameters, *explaining),
        suspects=causes.diagnose(case),
        outliers=outliers,
    )


def _uneven_counts(check: GroupCheck, state: GroupState) -> tuple[tuple[int, Ranks], ...]:
    if len({steps + state.lags.get(rank, 0) for rank, steps in check.steps.items()}) == 1:
        return ()
    return tuple(sorted(group_ranks(check.steps.items()).items(), reverse=True))
