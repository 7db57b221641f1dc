"""Compares one replica group: a pure function of its records and of its earlier state."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ddpwatch.core.detail import Detail
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Ranks, group_ranks
from ddpwatch.core.report import Finding, Status
from ddpwatch.core.warnings import JobWarning
from ddpwatch.verdict import causes, evidence, rank_local, rounding, settings, weights
from ddpwatch.verdict.cohorts import Cohorts, outliers_of, weights_of
from ddpwatch.verdict.divergence import DivergedTensor, Divergence
from ddpwatch.verdict.evidence import Evidence
from ddpwatch.verdict.history import dating
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState, Noise
from ddpwatch.verdict.shard_causes import spell_settings
from ddpwatch.verdict.weights import WeightComparison, WeightDifference

_MAX_HOSTS = 4
_MODELS = "different models"

Guard = Callable[[], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class CompareOptions:
    """What a comparison needs besides the ranks' records."""

    settings: Options
    auto_ignored: frozenset[str]
    hosts: Mapping[int, str]
    shown: dating.Shown = int
    guard: Guard = contextlib.nullcontext
    """Around the dating, whose failure must not cost the verdict."""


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
    result = GroupResult(Status.INCONCLUSIVE, state.last_good, check=check)
    if len(check.digests) < 2:
        return result, state
    if not weights_differ(check):
        return _in_sync(result, details, replace(state, noise=None), options)
    if warning := known_other_models(check, state):
        return replace(result, warnings=(JobWarning(_MODELS, warning),)), state
    if not check.aligned:
        return result, state
    cohorts = Cohorts(check, details, weights_of)
    result = replace(result, unexamined=cohorts.unexamined)
    if len(cohorts.groups) < 2:
        return result, state

    comparison = weights.compare(cohorts, options.auto_ignored)
    keys = {d.weight.key for d in (*comparison.differences, *comparison.other_shape)}
    found = evidence.gather(Cohorts(check, details, tuple), state.by_design, keys)
    remaining = rank_local.set_aside(comparison, found, result, state)
    differences, result, state = remaining.differences, remaining.result, remaining.state
    if comparison.mismatches:
        warning = f"ranks hold different parameters: {comparison.mismatches[0]}"
        if more := len(comparison.mismatches) - 1:
            warning += f", and {more} more"
        warning += ". Build the same model on each, or use group=, replicas= or ignore="
        result = replace(result, warnings=(*result.warnings, JobWarning(_MODELS, warning)))
        if not state.same_model:
            return result, _classify_models(check, comparison, differences, warning, state)
        differences += [d for d in comparison.other_shape if d.weight.key not in state.reshaped]

    alarming = [d for d in differences if _alarms(d.finding, options.settings.tolerance)]
    noise = _noise(check, alarming, found, state)
    if len(noise) < len(alarming):
        # Where there was no noise before, the small differences are effects of the large ones.
        alarming = [d for d in alarming if not (state.noise and d.weight.key in noise)]
        if check.initial:
            caches = frozenset(d.weight.name for d in alarming if not d.weight.form.persistent)
            state = replace(state, alarmed=state.alarmed | caches)
        if len(alarming) < len(keys):
            keys = {difference.weight.key for difference in alarming}
            found = evidence.gather(Cohorts(check, details, tuple), state.by_design, keys)
        result = _diverged(result, alarming, found, state, options)
        with options.guard():
            result = _dated(result, alarming, details, found, state, options)
        return result, replace(state, diverged=True, unequal_settings="")
    if comparison.mismatches:
        return result, state
    names, drift = (d.weight.name for d in alarming), (d.finding.drift or 0.0 for d in alarming)
    state = replace(state, noise=Noise(tuple(names), max(drift)) if alarming else None)
    tolerated = tuple(difference.finding for difference in differences)
    return _in_sync(replace(result, findings=tolerated), details, state, options)


def _noise(
    check: GroupCheck, alarming: list[WeightDifference], found: Evidence, state: GroupState
) -> set[str]:
    """The keys of those that differ only by rounding."""
    explained = found.hyperparameters or found.one_sided or _uneven_counts(check, state)
    if explained or check.out_of_step or state.diverged or state.last_good is None:
        return set()
    just_equal, known = _just_equal(check, state), state.noise is not None
    if just_equal and check.explicit:  # No step has run since they were equal.
        return set()
    return {
        d.weight.key
        for d in alarming
        if rounding.is_noise(d, found.inputs[d.weight.key], just_equal=just_equal, known=known)
    }


def _just_equal(check: GroupCheck, state: GroupState) -> bool:
    return state.exact and state.last_good == check.step - (not check.explicit)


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


def _in_sync(
    result: GroupResult, details: Mapping[int, Detail], state: GroupState, options: CompareOptions
) -> tuple[GroupResult, GroupState]:
    check, exact = result.check, not result.findings
    digest = check.digests[min(check.digests)].weights
    # Weights that stood still, as at a learning rate of 0, say nothing about their inputs.
    learns = exact and check.aligned and check.step > 0 and digest != state.weights
    if len(details) > 1 and (check.explicit or learns):
        cohorts = Cohorts(check, details, tuple)
        found = evidence.gather(cohorts, frozenset())
        if check.explicit:
            findings = (*result.findings, *found.hyperparameters, *found.findings)
            result = replace(result, findings=findings, omitted_findings=found.omitted_findings)
        else:
            aside = {tensor.name for tensor in result.set_aside}
            harmless = evidence.differing_inputs(cohorts, found, aside)
            state = replace(state, by_design=state.by_design.union(harmless))
    if not settings.differ(check) or check.joined:
        state = replace(state, unequal_settings="")
    elif len(details) > 1 and learns:
        with options.guard():
            unequal = _unequal_settings(check, details, state, options)
            state = replace(state, unequal_settings=unequal)
    if check.complete:
        step = check.step
        lags = {rank: step - steps for rank, steps in check.steps.items() if steps != step}
        if state.diverged or state.last_good is None:
            state = replace(state, good_since=step)
        state = replace(
            state, last_good=step, exact=exact, lags=lags, compared=True, diverged=False
        )
    state = replace(state, weights=digest, same_model=True, other_models=None)
    result = replace(result, last_good=state.last_good, cleared=check.complete)
    return replace(result, status=Status.IN_SYNC), state


def _unequal_settings(
    check: GroupCheck, details: Mapping[int, Detail], state: GroupState, options: CompareOptions
) -> str:
    """Those that differ now, or else those that did since the last check."""
    if findings := settings.of_replicas(check, details):
        return spell_settings(findings)
    if (scope := dating.scope_of(check, state, options.settings.every)) is None:
        return ""
    results = dating.compare_updates(check, details, state, scope)
    return dating.unequal_settings(results, scope, options.shown)


def _diverged(
    result: GroupResult,
    differences: list[WeightDifference],
    found: Evidence,
    state: GroupState,
    options: CompareOptions,
) -> GroupResult:
    check = result.check
    tensors = tuple(
        DivergedTensor(d.weight, d.finding, found.inputs[d.weight.key]) for d in differences
    )
    outliers = outliers_of(difference.finding for difference in differences)
    unseen = state.last_good is None and check.step == 1
    case = Divergence(
        tensors,
        initial=check.initial or (unseen and any(p.inputs.entering for p in tensors)),
        after_forward=state.after_forward,
        just_equal=_just_equal(check, state),
        explicit=check.explicit,
        counts=_uneven_counts(check, state),
        one_sided=found.one_sided,
        out_of_step=check.out_of_step and not check.joined,
        joined=check.joined,
        hyperparameters=found.hyperparameters,
        equal_hyperparameters=found.equal_hyperparameters,
        closure=found.closure,
        optimized=found.optimized,
        collectives=found.collectives,
        seeded_apart=state.seeded_apart,
        noise=state.noise,
        settings=options.settings,
        suspect_hosts={rank: options.hosts[rank] for rank in sorted(outliers)[:_MAX_HOSTS]},
    )
    return replace(
        result,
        status=Status.DIVERGED,
        findings=(*(p.finding for p in tensors), *found.hyperparameters, *found.findings),
        omitted_findings=found.omitted_findings,
        suspects=causes.diagnose(case),
        outliers=outliers,
    )


def _dated(
    result: GroupResult,
    differences: list[WeightDifference],
    details: Mapping[int, Detail],
    found: Evidence,
    state: GroupState,
    options: CompareOptions,
) -> GroupResult:
    check = result.check
    if _just_equal(check, state) and not (check.explicit or check.out_of_step):
        result = replace(result, first_bad=check.step)
    if (scope := dating.scope_of(check, state, options.settings.every)) is None:
        return result
    weights = [difference.weight for difference in differences]
    trained = [found.inputs[weight.key] for weight in weights if weight.form.trained]
    return dating.of_replicas(
        result,
        details,
        state,
        replace(scope, keys={weight.name for weight in weights}),
        options.shown,
        trained=bool(trained),
        state_is_equal=all(inputs.state is False for inputs in trained),
    )


def _uneven_counts(check: GroupCheck, state: GroupState) -> tuple[tuple[int, Ranks], ...]:
    if len({steps + state.lags.get(rank, 0) for rank, steps in check.steps.items()}) == 1:
        return ()
    counts = tuple(sorted(group_ranks(check.steps.items()).items(), reverse=True))
    return () if check.joined and len(counts) == 1 else counts
