"""Compares the ranks of one group: a pure function of their records and of the earlier state.

Replicas diverge if their weights differ, and the rules then say why. Shards have no replica, so
they diverge if a rule proves that they were gathered or updated unequally.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import ChannelValues, Detail
from ddpwatch.core.ranks import group_ranks, ranks_of
from ddpwatch.core.records import BEFORE_STEP, WEIGHT_CHANNELS, Channel
from ddpwatch.core.report import Cause, Finding, Kind, Status, Suspect
from ddpwatch.core.warnings import JobWarning
from ddpwatch.verdict import rank_local, rounding
from ddpwatch.verdict.cohorts import Cohorts, grouped, outliers_of
from ddpwatch.verdict.dating import HistoryComparison, scope_of
from ddpwatch.verdict.evidence import Evidence, TensorEvidence
from ddpwatch.verdict.inputs import (
    InputComparison,
    compare_inputs,
    compare_values,
    differing_inputs,
)
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState, Noise, VerdictContext
from ddpwatch.verdict.rules import Diagnosis, diagnose, suspects_of
from ddpwatch.verdict.weights import (
    WeightComparison,
    WeightDifference,
    compare_weights,
    describe_values,
    exceeds,
)

_MODELS = "different models"


def compare_group(
    check: GroupCheck, details: Mapping[int, Detail], state: GroupState, context: VerdictContext
) -> tuple[GroupResult, GroupState]:
    comparison = _Comparison(check, details, state, context)
    if len(check.digests) > 1:
        comparison.run()
    return comparison.result, comparison.state


def known_other_models(check: GroupCheck, state: GroupState) -> str | None:
    """Returns the warning, if these ranks were already found to hold different models."""
    if state.other_models and state.other_models[0] == _layouts(check):
        return state.other_models[1]
    return None


def step_counts(check: GroupCheck) -> Finding:
    """Returns a finding that says how many optimizer steps each rank has made."""
    counts = group_ranks(sorted(check.steps.items()))
    cohorts, values = tuple(counts.values()), tuple(map(str, counts))
    return Finding(Kind.OPTIMIZER_STATE, "optimizer steps", cohorts, values=values)


class _Comparison:
    """Fills in `result` and `state` as it goes. The result is inconclusive until it is decided."""

    def __init__(
        self,
        check: GroupCheck,
        details: Mapping[int, Detail],
        state: GroupState,
        context: VerdictContext,
    ) -> None:
        self.result = GroupResult(Status.INCONCLUSIVE, state.last_good, check=check)
        self.state = self._earlier = state
        self._check, self._details, self._context = check, details, context
        self._just_equal = state.exact and state.last_good == check.step - (not check.between_steps)

    def run(self) -> None:
        check = self._check
        if check.group.sharded:
            self._compare_shards()
        elif not check.differs(*WEIGHT_CHANNELS):
            self.state = replace(self.state, noise=None)
            self._replicas_agree()
        elif warning := known_other_models(check, self.state):
            self.result = replace(self.result, warnings=(JobWarning(_MODELS, warning),))
        elif check.aligned:
            self._compare_replicas()

    # What both kinds of group have in common

    def _compare_weights(self) -> WeightComparison | None:
        """Returns None if the weights agree, or if the details of unequal replicas are lacking."""
        hashes, sharded = self._check.hashes(*WEIGHT_CHANNELS), self._check.group.sharded
        if sharded:  # A rank may have read no gather.
            hashes = {
                r: each for r, each in hashes.items() if self._check.digests[r][Channel.TENSORS]
            }
        if len(set(hashes.values())) < 2:
            return None
        cohorts = Cohorts(hashes, self._details)
        self.result = replace(self.result, unexamined=cohorts.unexamined)
        if len(cohorts.groups) < 2:
            return WeightComparison() if sharded else None
        return compare_weights(cohorts, self._context.auto_ignored, gathered=sharded)

    def _beyond_tolerance(self, differences: list[WeightDifference]) -> list[WeightDifference]:
        tolerance = self._context.options.tolerance
        return [each for each in differences if exceeds(each.finding.drift, tolerance)]

    def _evidence(self) -> Evidence:
        """Returns what is known of any check."""
        check = self._check
        return Evidence(
            self._context,
            sharded=check.group.sharded,
            joined=check.joined,
            between_steps=check.between_steps,
            counts=self._earlier.uneven_counts(check),
        )

    def _histories(
        self, hashes: Mapping[int, Hashable], state: GroupState, **known: Any
    ) -> HistoryComparison | None:
        """Compares the histories of the ranks whose `hashes` differ. `known` adds to the Scope."""
        check, context = self._check, self._context
        histories = {rank: d.history for rank, d in self._details.items() if d.history}
        if not histories or (scope := scope_of(check, state, context.options.every)) is None:
            return None
        # The largest cohort comes first, but under Join the one that has made the most steps.
        steps = check.steps if check.joined else dict.fromkeys(check.steps, 0)
        cohorts = [sorted(each, key=lambda r: -steps[r]) for each in grouped(hashes)]
        cohorts.sort(key=lambda ranks: (-steps[ranks[0]], -len(ranks), ranks[0]))
        return HistoryComparison(cohorts, histories, replace(scope, **known), state, context)

    def _update_histories(self, state: GroupState, **known: Any) -> HistoryComparison | None:
        """Compares the histories of the ranks whose settings, state or step counts differ."""
        if not self._details:  # As at every healthy check.
            return None
        hashes, steps = self._check.hashes(Channel.OPTIMIZER, Channel.SETTINGS), self._check.steps
        return self._histories({r: (each, steps[r]) for r, each in hashes.items()}, state, **known)

    def _explain(self, diagnosis: Diagnosis, findings: Sequence[Finding]) -> None:
        """Puts the first bad step's cause first, since what the check saw may be its effect."""
        own = self.result.suspects
        unknown = bool(own) and own[0].cause is Cause.UNKNOWN
        if diagnosis.proven:
            own = (*diagnosis.proven, *(() if unknown else own))
        elif unknown and diagnosis.hints:  # These fit better than the check's.
            own = (own[0], *diagnosis.hints)
        distinct: dict[Cause, Suspect] = {}
        for suspect in own:
            distinct.setdefault(suspect.cause, suspect)
        self.result = with_findings(
            replace(self.result, suspects=tuple(distinct.values())), findings
        )

    # Replicas

    def _compare_replicas(self) -> None:
        check, details = self._check, self._details
        if (weights := self._compare_weights()) is None:
            return
        keys = {each.weight.key for each in (*weights.differences, *weights.other_shape)}
        inputs = compare_inputs(check, details, self.state.by_design, keys)
        differences, self.result, self.state = rank_local.set_aside(
            weights, inputs, self.result, self.state
        )
        if weights.mismatches:
            warning = self._warn_of_other_models(weights.mismatches)
            if not self.state.same_model:
                return self._classify_models(weights, differences, warning)
            reshaped = self.state.reshaped
            differences += [d for d in weights.other_shape if d.weight.key not in reshaped]
        alarming = self._beyond_tolerance(differences)
        if len(noise := self._noise(alarming, inputs)) < len(alarming):
            # Where there was no noise before, the small differences are effects of the large ones.
            alarming = [d for d in alarming if not (self.state.noise and d.weight.key in noise)]
            if len(alarming) < len(keys):
                keys = {difference.weight.key for difference in alarming}
                inputs = compare_inputs(check, details, self.state.by_design, keys)
            self._replicas_diverged(alarming, inputs)
        elif not weights.mismatches:
            names = tuple(each.weight.name for each in alarming)
            drift = max((each.finding.drift or 0.0 for each in alarming), default=0.0)
            self.state = replace(self.state, noise=Noise(names, drift) if alarming else None)
            self.result = replace(self.result, findings=tuple(d.finding for d in differences))
            self._replicas_agree()

    def _warn_of_other_models(self, mismatches: Sequence[str]) -> str:
        warning = f"ranks hold different parameters: {mismatches[0]}"
        warning += f", and {len(mismatches) - 1} more" * (len(mismatches) > 1)
        warning += ". Build the same model on each, or use group=, replicas= or ignore="
        warnings = (*self.result.warnings, JobWarning(_MODELS, warning))
        self.result = replace(self.result, warnings=warnings)
        return warning

    def _classify_models(
        self, weights: WeightComparison, differences: list[WeightDifference], warning: str
    ) -> None:
        """Ranks with different parameters are replicas only if those in common are equal."""
        if weights.equal and not differences:
            reshaped = frozenset(each.weight.key for each in weights.other_shape)
            self.state = replace(self.state, same_model=True, reshaped=reshaped)
        else:
            self.state = replace(self.state, other_models=(_layouts(self._check), warning))

    def _noise(self, alarming: list[WeightDifference], inputs: InputComparison) -> set[str]:
        """Returns the keys of the tensors that differ only by rounding."""
        check, state, just_equal = self._check, self.state, self._just_equal
        explained = (
            inputs.values[Channel.OPTIMIZER] or inputs.one_sided or state.uneven_counts(check)
        )
        if explained or check.out_of_step or state.diverged or state.last_good is None:
            return set()
        if just_equal and check.between_steps:  # No step has run since they were equal.
            return set()
        known = state.noise is not None
        return {
            d.weight.key
            for d in alarming
            if rounding.is_noise(
                d, inputs.tensors[d.weight.key], just_equal=just_equal, known=known
            )
        }

    def _replicas_agree(self) -> None:
        check, exact = self._check, not self.result.findings
        weights = check.digests[min(check.digests)][Channel.WEIGHTS]
        # Weights that stood still, as at a learning rate of 0, say nothing about their inputs.
        moved = exact and check.aligned and check.step > 0 and weights != self.state.weights
        if len(self._details) > 1 and (check.between_steps or moved):
            self._note_harmless_inputs()
        if not check.differs(Channel.SETTINGS) or check.joined:
            self.state = replace(self.state, unequal_settings="")
        elif len(self._details) > 1 and moved:
            with self._context.guard():
                self.state = replace(self.state, unequal_settings=self._unequal_settings())
        state = replace(self.state, weights=weights, same_model=True, other_models=None)
        if check.complete:
            if state.diverged or state.last_good is None:
                state = replace(state, good_since=check.step)
            state = replace(state, last_good=check.step, exact=exact, lags=_lags(check))
            state = replace(state, compared=True, diverged=False)
        self.state = state
        self.result = replace(
            self.result, status=Status.IN_SYNC, last_good=state.last_good, cleared=check.complete
        )

    def _note_harmless_inputs(self) -> None:
        """A blocking check reports unequal inputs. A periodic one learns that they are intended."""
        inputs, result = compare_inputs(self._check, self._details), self.result
        if self._check.between_steps:
            findings = (*result.findings, *inputs.value_findings, *inputs.findings)
            self.result = replace(
                result, findings=findings, omitted_findings=inputs.omitted_findings
            )
        else:
            aside = {tensor.name for tensor in result.set_aside}
            harmless = differing_inputs(inputs, self._details[min(self._details)], aside)
            self.state = replace(self.state, by_design=self.state.by_design.union(harmless))

    def _unequal_settings(self) -> str:
        """Describes the hyperparameters that differ now, or else did since the last check."""
        if findings := compare_values(self._check, self._details, Channel.SETTINGS):
            return describe_values(findings)
        histories = self._update_histories(self.state)
        return histories.unequal_settings() if histories else ""

    def _replicas_diverged(
        self, differences: list[WeightDifference], inputs: InputComparison
    ) -> None:
        check, state = self._check, self.state
        findings = tuple(each.finding for each in differences)
        tensors = tuple(
            TensorEvidence(w.name, w.form, inputs.tensors[w.key], finding.drift, finding.index)
            for w, finding in zip((each.weight for each in differences), findings, strict=True)
        )
        outliers, unchecked = outliers_of(findings), state.last_good is None and check.step == 1
        just_equal = self._just_equal and state.last_good is not None
        case = replace(
            self._evidence(),
            tensors=tensors,
            values=inputs.values,
            initial=check.initial or (unchecked and any(t.inputs.entering for t in tensors)),
            after_forward=state.after_forward,
            just_equal=just_equal,
            one_sided=inputs.one_sided,
            out_of_step=check.out_of_step and not check.joined,
            identical_hyperparameters=inputs.identical_hyperparameters,
            closure=inputs.closure,
            optimized=inputs.optimized,
            collectives=inputs.collectives,
            seeded_apart=state.seeded_apart,
            noise=state.noise,
            suspect_ranks=ranks_of(outliers),
        )
        saw_the_step = just_equal and not (check.between_steps or check.out_of_step)
        self.result = replace(
            self.result,
            status=Status.DIVERGED,
            findings=(*findings, *inputs.value_findings, *inputs.findings),
            omitted_findings=inputs.omitted_findings,
            suspects=suspects_of(case),
            outliers=outliers,
            first_bad=check.step if saw_the_step else None,
        )
        with self._context.guard():
            self._date_replicas(tensors)
        caches = (each.name for each in tensors if check.initial and not each.form.persistent)
        alarmed = state.alarmed.union(caches)
        self.state = replace(state, diverged=True, unequal_settings="", alarmed=alarmed)

    def _date_replicas(self, tensors: Sequence[TensorEvidence]) -> None:
        """If the check saw the first bad step itself, the cause that it found stands."""
        cause, first_bad = self.result.suspects[0].cause, self.result.first_bad
        if cause is Cause.INITIAL_STATE or (first_bad and cause is not Cause.UNKNOWN):
            return
        names, trained = {t.name for t in tensors}, [t.inputs for t in tensors if t.form.trained]
        histories = self._histories(self._check.hashes(*WEIGHT_CHANNELS), self.state, keys=names)
        state_is_equal = all(inputs.state is False for inputs in trained)
        if not (histories and (found := histories.first_bad_step(state_is_equal=state_is_equal))):
            return
        if not (
            histories.shows_in_weights(found) or (trained and cause is not Cause.SINGLE_ELEMENT)
        ):
            return
        # Ranks whose samples are all equal have met another fault, which may have been the earlier.
        if all(pair.run or pair.fact for pair in histories.pairs):
            self.result = replace(self.result, first_bad=first_bad or found.onset.step)
        if cause is not Cause.SINGLE_ELEMENT:
            self._explain(found.diagnosis, found.findings)

    # Shards

    def _compare_shards(self) -> None:
        """The status is `nothing_to_compare` if all is well, but no gathered copy was read."""
        check = self._check
        held = [each for d in self._details.values() for each in d.values(Channel.OPTIMIZER)]
        self.result = replace(self.result, lone_shards=not all(each.replicated for each in held))
        if not check.aligned and check.differs():
            return
        copies, updates = self._compare_weights(), self._compare_updates(held)
        unequal = copies.differences if copies else []
        first: dict[str, WeightDifference] = {}  # A step may gather a tensor several times.
        differences = [d for d in unequal if first.setdefault(d.finding.name, d) is d]
        alarming = tuple(each.finding for each in self._beyond_tolerance(differences))
        case = replace(
            updates or Evidence(self._context, sharded=True),
            copies=alarming,
            copies_before_step=all(each.weight.key.startswith(BEFORE_STEP) for each in unequal),
            suspect_ranks=ranks_of(outliers_of(alarming[:1])),
        )
        findings = alarming or tuple(each.finding for each in differences)
        read = [bool(each) for each in check.hashes(Channel.TENSORS).values()]
        if suspects := diagnose(case).proven:
            in_state = case.differing(Channel.OPTIMIZER, Kind.OPTIMIZER_STATE)
            counts = [step_counts(check)] if case.counts and not in_state else []
            values = (*itertools.chain(*case.values.values()), *counts)
            outliers = outliers_of(alarming or values)
            self.result = replace(self.result, status=Status.DIVERGED, suspects=suspects)
            self.result = replace(self.result, findings=(*findings, *values), outliers=outliers)
        elif updates and not self.result.unexamined:
            if copies.common if copies else all(read):
                self.result = replace(self.result, status=Status.IN_SYNC, findings=findings)
            elif not any(read):
                self.result = replace(self.result, status=Status.NOTHING_TO_COMPARE)
        if check.aligned:
            with self._context.guard():
                self._date_shards()
        if self.result.suspects:
            self.state = replace(self.state, last_bad=check.step)

    def _compare_updates(self, held: Sequence[ChannelValues]) -> Evidence | None:
        """Returns how the ranks update their shards. None if the details for that are lacking."""
        check, case = self._check, self._evidence()
        if (unequal := check.differs(Channel.OPTIMIZER)) or case.counts:
            at_hand = {check.digests[rank][Channel.OPTIMIZER] for rank in self._details}
            if len(at_hand) < 1 + unequal:
                return None
        values = {c: compare_values(check, self._details, c) for c in Channel if self._details}
        found = values.get(Channel.OPTIMIZER, ())
        steps = [each for each in found if each.kind is Kind.OPTIMIZER_STATE]
        settings = [each for each in found if each.kind is Kind.HYPERPARAMETER]
        proven = [each for each in settings if hyperparameters.changes_update(each.name)]
        others = [each for each in settings if each not in proven]
        # The optimizer's own counts are trusted, since they also reflect a loaded checkpoint. After
        # a resync, the comparison of the replicas decides.
        counted = held and all(each.step for each in held)
        resynced = check.between_steps and any(each.replicated for each in held)
        counts = () if not steps and (counted or resynced) else case.counts
        if check.complete or counts:
            earlier = {r: lag for r, lag in self.state.lags.items() if r not in check.steps}
            self.state = replace(self.state, lags=earlier | _lags(check))
        self.state = replace(self.state, unequal_settings=describe_values(others) if others else "")
        return replace(case, counts=counts, values=values | {Channel.OPTIMIZER: (*proven, *steps)})

    def _date_shards(self) -> None:
        """The check sees only the present step, so the histories may find what it did not."""
        reset = any(finding.kind is Kind.OPTIMIZER_STATE for finding in self.result.findings)
        if (histories := self._update_histories(self._earlier, reset=reset)) is None:
            return
        if reset and (found := histories.first_bad_step()):
            self.result = replace(self.result, first_bad=found.onset.step)
            self._explain(found.diagnosis, found.findings)
        elif unequal := histories.unequal_updates():
            if self.result.status is not Status.DIVERGED:
                self.result = replace(self.result, findings=(), outliers=unequal.outliers)
            self.result = replace(self.result, status=Status.DIVERGED, first_bad=unequal.first_bad)
            self._explain(Diagnosis(unequal.suspects), unequal.findings)


def with_findings(result: GroupResult, findings: Iterable[Finding]) -> GroupResult:
    """Adds those whose names the result does not have yet."""
    known = {finding.name for finding in result.findings}
    return replace(
        result, findings=(*result.findings, *(f for f in findings if f.name not in known))
    )


def _layouts(check: GroupCheck) -> frozenset[int]:
    return frozenset(digest[Channel.TENSORS] for digest in check.digests.values())


def _lags(check: GroupCheck) -> dict[int, int]:
    step = check.step
    return {rank: step - steps for rank, steps in check.steps.items() if steps != step}
