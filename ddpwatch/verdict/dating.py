"""Finds the first bad step in the ranks' histories, and gives the rules that step's evidence."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ddpwatch.core import hyperparameters
from ddpwatch.core import step_history as row
from ddpwatch.core.detail import WeightForm
from ddpwatch.core.ranks import NOBODY, Ranks, group_ranks, ranks_of
from ddpwatch.core.records import Channel
from ddpwatch.core.report import Cause, Finding, Kind, Status
from ddpwatch.core.step_history import BASELINE_ROWS, Row, SentinelLink, StepHistory
from ddpwatch.verdict.cohorts import outliers_of
from ddpwatch.verdict.evidence import Evidence, Samples, TensorEvidence
from ddpwatch.verdict.inputs import InputDiffs
from ddpwatch.verdict.onset import Onset, Scope, compare_pair
from ddpwatch.verdict.results import GroupCheck, GroupState, Result, VerdictContext
from ddpwatch.verdict.row_pairs import RowColumn, Sample, Timeline
from ddpwatch.verdict.rules import Diagnosis, diagnose

_UPDATE = "the optimizer's update"
_USUAL_STEPS = 8
"""How many earlier steps are read to learn how many collectives a reduction takes."""
_STEADY = 3
"""With fewer earlier steps, each may be unusual: DDP rebuilds its buckets after the first."""
_NO_COLLECTIVES = 1
"""A row stores a count of collectives as count + 1."""


@dataclass(frozen=True)
class FirstBadStep:
    """The first step in which the histories differ, and what its inputs say."""

    onset: Onset
    diagnosis: Diagnosis
    findings: tuple[Finding, ...]
    """The hyperparameters that differed in it."""
    cohorts: tuple[Ranks, Ranks]
    """The ranks that stayed with the largest cohort, and those that parted from it."""


def scope_of(check: GroupCheck, state: GroupState, every: int) -> Scope | None:
    """Returns None if the ranks were never seen to agree."""
    start = state.last_good
    if check.group.sharded:  # The faults up to `last_bad` have been reported.
        start = max(start or 0, state.last_bad)
    if start is None:
        return None
    baseline = 0 if check.group.sharded else min(start - state.good_since, every, BASELINE_ROWS)
    return Scope(
        check.group.key, start, baseline, state.exact, check.joined, sharded=check.group.sharded
    )


class HistoryComparison:
    """Compares the history of the first cohort with that of each other cohort."""

    def __init__(
        self,
        cohorts: Sequence[Sequence[int]],
        histories: Mapping[int, StepHistory],
        scope: Scope,
        state: GroupState,
        context: VerdictContext,
    ) -> None:
        """A cohort is represented by its first rank that has sent a history, or else left out."""

        def timelines() -> Iterator[Timeline]:
            for cohort in cohorts:
                for rank in [rank for rank in cohort if rank in histories][:1]:
                    history, start = histories[rank], scope.start - state.lags.get(rank, 0)
                    yield Timeline(ranks_of(cohort), history.header, history.rows(), start)

        first = next(others := timelines(), None)
        self.pairs = [compare_pair((first, other), scope) for other in others] if first else []
        self._scope, self._context = scope, context

    def first_bad_step(self, *, state_is_equal: bool = False) -> FirstBadStep | None:
        """Returns None if the histories saw nothing, or not its beginning.

        `state_is_equal` says that a check has since found all of the optimizer's state equal.
        """
        runs = [pair.run for pair in self.pairs if pair.run]
        if not all(run.follows_equal for run in runs):
            return None
        run = self._earliest(runs, state_is_equal)
        fact = self._earliest([pair.fact for pair in self.pairs if pair.fact], state_is_equal)
        if fact and not fact.onset.has_beginning:
            fact = None
        # A small change of master weights may take many steps to show in the model's.
        if run and (run.diagnosis.proven or not fact or fact.onset.step > run.onset.step):
            return run
        return fact

    def shows_in_weights(self, found: FirstBadStep) -> bool:
        """Whether samples of the weights show it, and not just a setting or a count."""
        return any(pair.run is found.onset for pair in self.pairs)

    def unequal_updates(self) -> Result | None:
        """Returns the first step in which the optimizers are proven not to have done the same."""
        facts = (pair.fact for pair in self.pairs if pair.fact and pair.fact.pair.sure)
        sharded = self._scope.sharded
        found = self._earliest(
            [f for f in facts if f.has_unequal_updates or (sharded and f.absence)]
        )
        if found is None or not found.diagnosis.proven:
            return None
        findings = found.findings or (Finding(Kind.OPTIMIZER_STATE, _UPDATE, found.cohorts),)
        return Result(
            Status.DIVERGED,
            findings=findings,
            suspects=found.diagnosis.proven,
            outliers=outliers_of(findings[:1]),
            first_bad=found.onset.step if found.onset.has_beginning else None,
        )

    def unequal_settings(self) -> str:
        """Describes the first hyperparameters that differed, or the state that some ranks lost."""
        found, causes = self.unequal_updates(), (Cause.HYPERPARAMETERS, Cause.OPTIMIZER_STATE)
        texts = (
            each.evidence for each in (found.suspects if found else ()) if each.cause in causes
        )
        return next(texts, "").removesuffix(".").replace("The optimizer", "the optimizer")

    def _earliest(
        self, onsets: Sequence[Onset], state_is_equal: bool = False
    ) -> FirstBadStep | None:
        if not onsets:
            return None
        step = min(onset.step for onset in onsets)
        first = [onset for onset in onsets if onset.step == step]
        ranks = ranks_of(rank for pair in self.pairs for side in pair.sides for rank in side.ranks)
        case = _StepReader(first, ranks).evidence(self._scope, self._context, state_is_equal)
        diagnosis, samples = diagnose(case), case.samples
        assert samples
        # After a skipped step, the hyperparameters are those of different iterations.
        skipped = samples.skipped_on or samples.optimizer_skipped_on
        findings = () if skipped else tuple(case.hyperparameters)
        return FirstBadStep(first[0], diagnosis, findings, (samples.rest, samples.parted))


class _StepReader:
    """Turns the onsets of one step, between the largest cohort and each other, into Evidence."""

    def __init__(self, onsets: Sequence[Onset], ranks: Ranks) -> None:
        self._onsets, self._onset, self._ranks = onsets, onsets[0], ranks

    def evidence(self, scope: Scope, context: VerdictContext, state_is_equal: bool) -> Evidence:
        onset, where, settings = self._onset, self._ranks_where, self._unequal_settings()
        closure, state = bool(onset.rows[0][row.CLOSURE]), onset.differing(Sample.STATE)
        until = onset.last_steps.get(next(iter(settings)), onset.step) if settings else onset.step
        skipped = where(lambda each, side: each.absence and each.absence.absent == side)
        samples = Samples(
            context.shown(onset.step),
            parted=where(lambda _, side: side),
            rest=where(lambda _, side: not side),
            settings_until=context.shown(until),
            skipped_on=skipped if onset.absence else NOBODY,
            optimizer_skipped_on=where(lambda o, s: onset.one_sided & ~o.rows[s][row.STEPPED]),
            written_on=where(_was_written),
            reset_on=self._resetting_ranks(),
            # After a closure, gradients are read late, when an optimizer may have changed them.
            gradients_certain=onset.pair.sure and not (closure and state),
            follows_unequal_gradients=onset.follows_unequal_gradients,
            other_inputs_equal=state_is_equal and not (onset.sides[0].header.opaque or closure),
        )
        return Evidence(
            context,
            tuple(self._tensors()),
            {Channel.OPTIMIZER: tuple(settings.values())},
            samples,
            sharded=scope.sharded,
            joined=scope.joined,
            just_equal=bool(samples.written_on) or onset.pair.elapsed == 1,
            closure=closure,
        )

    def _ranks_where(self, test: Callable[[Onset, int], object]) -> Ranks:
        """`test` takes an onset and one of its two sides."""
        onsets = self._onsets
        parted = {rank for onset in onsets for rank in onset.sides[1].ranks}
        rest = [rank for rank in self._ranks if rank not in parted]
        others = (rank for onset in onsets if test(onset, 1) for rank in onset.sides[1].ranks)
        return ranks_of([*others, *(rest if any(test(onset, 0) for onset in onsets) else ())])

    def _tensors(self) -> Iterator[TensorEvidence]:
        onset = self._onset
        read: dict[tuple[str, SentinelLink], dict[Sample, bool]] = {}
        for column, differs in onset.compared.items():
            if column.link:
                own = read.setdefault((column.name, column.link), {})
                own[column.sample] = own.get(column.sample, False) or differs
        answers = {_reducer_ran(onset, side) for side in (0, 1)}
        ran = False if False in answers else True if answers == {True} else None
        for (name, link), own in read.items():
            entering, gradient, state = map(
                own.get, (Sample.ENTERING, Sample.GRADIENT, Sample.STATE)
            )
            inputs = InputDiffs(
                entering, gradient, state, ran if link.counted else None, link.reducer
            )
            form = WeightForm(
                Kind.PARAMETER, (), "", link.sync, trained=True, has_gradient=gradient is not None
            )
            yield TensorEvidence(name, form, inputs, differs=own.get(Sample.LEAVING, False))

    def _resetting_ranks(self) -> Ranks:
        """A reset counts if it shows in the state, or if no other input differs."""
        onset = self._onset
        others = onset.differing(Sample.ENTERING, Sample.GRADIENT, Sample.SETTING)
        reset = onset.has_one_sided_reset or onset.one_sided_clear
        if not (reset and (onset.differing(Sample.STATE) or not others)):
            return NOBODY
        word = row.CLEARED if onset.one_sided_clear else row.RESET
        return self._ranks_where(lambda each, side: each.rows[side][word])

    def _unequal_settings(self) -> dict[RowColumn, Finding]:
        onset, findings = self._onset, {}
        # A value that the optimizer may not even read counts only if nothing else differs.
        columns = onset.differing(Sample.SETTING)
        if not onset.differing(Sample.SETTING, Sample.ENTERING, Sample.GRADIENT, Sample.STATE):
            columns = onset.differing(Sample.OTHER_SETTING)
        for column in columns:
            values = dict.fromkeys(self._ranks, _format_setting(onset.rows[0][column.words[0]]))
            for each in self._onsets:
                for same in (other for other in each.compared if other.words[0] == column.words[0]):
                    value = _format_setting(each.rows[1][same.words[1]])
                    values.update(dict.fromkeys(each.sides[1].ranks, value))
            held = group_ranks(values.items())
            findings[column] = Finding(
                Kind.HYPERPARAMETER, column.name, tuple(held.values()), values=tuple(held)
            )
        return findings


def _format_setting(word: int) -> str:
    return hyperparameters.format_value(row.setting_value(word))


def _was_written(onset: Onset, side: int) -> bool:
    earlier = onset.sides[side].rows[: onset.pair.indices[side]]
    for column in onset.differing(Sample.ENTERING):
        word, bit = column.words[side], 0 if column.optimizer is None else 1 << column.optimizer
        last = next(
            (each for each in reversed(earlier) if each[word] or each[row.STEPPED] & bit), None
        )
        if last and last[word - row.ENTERING + row.LEAVING] not in (0, onset.rows[side][word]):
            return True
    return False


def _reducer_ran(onset: Onset, side: int) -> bool | None:
    """Compares the step's counts of collectives with those of the healthy steps before it."""
    now, earlier = onset.rows[side], _earlier(onset, side)
    if now[row.REPLAYED]:
        return None

    def usual(word: int) -> list[int]:
        return [each[word] for each in earlier if each[word] and now[word]]

    def fewer(word: int) -> bool:
        known = usual(word)
        return len(known) >= (1 if now[word] == _NO_COLLECTIVES else _STEADY) and now[word] < min(
            known
        )

    if now[row.BEFORE_UPDATE] == _NO_COLLECTIVES or fewer(row.IN_BACKWARD):
        return False
    # This count includes the script's own collectives, and those of each synchronised micro-batch.
    suspicious = fewer(row.BEFORE_UPDATE)
    if now[row.IN_BACKWARD] > _NO_COLLECTIVES and onset.sides[side].header.reducers == 1:
        return None if suspicious else True
    if suspicious:
        return False
    return set(usual(row.BEFORE_UPDATE)) == {now[row.BEFORE_UPDATE]} or None


def _earlier(onset: Onset, side: int) -> Sequence[Row]:
    index = onset.pair.indices[side]
    return onset.sides[side].rows[max(index - _USUAL_STEPS, 0) : index]
