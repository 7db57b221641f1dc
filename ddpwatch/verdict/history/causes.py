"""The cause of a divergence, from the inputs that differed in its first step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ddpwatch.core import step_history as row
from ddpwatch.core.ranks import Ranks, group_ranks, ranks_of, spell
from ddpwatch.core.records import SyncMechanism
from ddpwatch.core.report import Cause, Finding, Kind, Suspect
from ddpwatch.core.step_history import Row
from ddpwatch.core.text import listed, printable
from ddpwatch.verdict import fixes
from ddpwatch.verdict.history.columns import Reading, RowColumn
from ddpwatch.verdict.history.onset import Onset
from ddpwatch.verdict.weights import by_rank

_USUAL_STEPS = 8
"""So many earlier steps tell how many collectives a reduction takes."""
_STEADY = 3
"""Of fewer, each may be unusual: DDP rebuilds its buckets after the first."""
_NONE = 1
"""A count of no collectives."""


@dataclass(frozen=True)
class FirstStep:
    """All that the rules may go by."""

    onsets: Sequence[Onset]
    """Between the largest cohort and each one that parted from it in this step."""
    ranks: Ranks
    """All that were examined."""
    shown: Callable[[int], int] = int
    """Turns a step into the trainer's number for it."""
    state_is_equal: bool = False
    """A check has compared all of the optimizer's state since, and found it equal."""
    joined: bool = False

    @property
    def onset(self) -> Onset:
        return self.onsets[0]

    @property
    def step(self) -> int:
        return self.shown(self.onset.step)

    @property
    def cohorts(self) -> tuple[Ranks, Ranks]:
        """The largest cohort with the ranks that agreed with it, and those that did not."""
        return self.ranks_where(lambda _, side: not side), self.ranks_where(lambda _, side: side)

    def ranks_where(self, test: Callable[[Onset, int], object]) -> Ranks:
        """`test` takes an onset and one of its two sides."""
        parted = {rank for onset in self.onsets for rank in onset.sides[1].ranks}
        rest = [rank for rank in self.ranks if rank not in parted]
        others = (rank for o in self.onsets if test(o, 1) for rank in o.sides[1].ranks)
        return ranks_of([*others, *(rest if any(test(o, 0) for o in self.onsets) else ())])


@dataclass(frozen=True)
class Explanation:
    """The causes that a first step proves, and those that merely fit it."""

    proven: tuple[Suspect, ...] = ()
    hints: tuple[Suspect, ...] = ()
    findings: tuple[Finding, ...] = ()


_Answer = tuple[Suspect, bool]
"""A cause, and whether it is proven."""


def explain(case: FirstStep) -> Explanation:
    if skipped := _skipped_step(case):  # Everything else that differs is its effect.
        return Explanation((skipped,))
    settings = _unequal_settings(case)
    rules = (_hyperparameters(case, settings), _written(case), _gradients(case), _state(case))
    answers = [answer for rule in rules for answer in rule] or list(_update(case))
    proven, hints = (tuple(s for s, sure in answers if sure is wanted) for wanted in (True, False))
    return Explanation(proven, hints, tuple(settings.values()))


def _skipped_step(case: FirstStep) -> Suspect | None:
    onset = case.onset
    if onset.absence:
        absent = case.ranks_where(lambda o, side: o.absence and o.absence.absent == side)
        ranks = spell(absent)
        if case.joined:
            evidence = f"Before step {case.step}, {ranks} had made fewer steps under Join."
        else:
            made = spell(set(case.ranks).difference(absent))
            evidence = f"Step {case.step} was made on {made}, but skipped on {ranks}."
        return Suspect(Cause.SKIPPED_STEP, evidence, fixes.SKIPPED_STEP)
    if one_sided := onset.one_sided:
        ranks = spell(case.ranks_where(lambda o, side: one_sided & ~o.rows[side][row.STEPPED]))
        evidence = f"In step {case.step}, one of the optimizers did not step on {ranks}."
        return Suspect(Cause.SKIPPED_STEP, evidence, fixes.SKIPPED_OPTIMIZER)
    return None


def _unequal_settings(case: FirstStep) -> dict[RowColumn, Finding]:
    onset, findings = case.onset, {}
    # A value that the optimizer may not even read counts only if nothing else differs.
    columns = onset.differing(Reading.SETTING)
    if not onset.differing(Reading.SETTING, Reading.ENTERING, Reading.GRADIENT, Reading.STATE):
        columns = onset.differing(Reading.OTHER_SETTING)
    for column in columns:
        values = dict.fromkeys(case.ranks, _spell_setting(onset.rows[0][column.words[0]]))
        for each in case.onsets:
            for same in (other for other in each.compared if other.words[0] == column.words[0]):
                value = _spell_setting(each.rows[1][same.words[1]])
                values.update(dict.fromkeys(each.sides[1].ranks, value))
        held = group_ranks(values.items())
        findings[column] = Finding(
            Kind.HYPERPARAMETER, column.name, tuple(held.values()), values=tuple(held)
        )
    return findings


def _spell_setting(word: int) -> str:
    return f"{row.setting_value(word):.7g}"


def _hyperparameters(case: FirstStep, settings: dict[RowColumn, Finding]) -> Iterator[_Answer]:
    for column, finding in list(settings.items())[:1]:
        last = case.shown(case.onset.last_steps.get(column, case.onset.step))
        when = f"steps {case.step} to {last}" if last > case.step else f"step {case.step}"
        more = f" ({len(settings) - 1} more differed)" * (len(settings) > 1)
        at_first = ", at first" * (last > case.step)
        evidence = (
            f"{printable(finding.name)} differed in {when}{at_first}: {by_rank(finding)}{more}."
        )
        yield Suspect(Cause.HYPERPARAMETERS, evidence, fixes.HYPERPARAMETERS), True


def _written(case: FirstStep) -> Iterator[_Answer]:
    if not (columns := case.onset.differing(Reading.ENTERING)):
        return
    writers = case.ranks_where(_was_written)
    where = f" on {spell(writers)}" * bool(writers)
    # Where the step's own result could not be read, the update may have done it.
    proven = bool(writers) or case.onset.pair.elapsed == 1
    changed = "changed" if proven else "may have changed"
    evidence = f"Between the last update and step {case.step}, something {changed} "
    evidence += f"{_names(columns)}{where}."
    yield Suspect(Cause.WRITTEN_OUTSIDE_STEP, evidence, fixes.WRITTEN), proven


def _was_written(onset: Onset, side: int) -> bool:
    earlier = onset.sides[side].rows[: onset.pair.indices[side]]
    for column in onset.differing(Reading.ENTERING):
        word, bit = column.words[side], 0 if column.optimizer is None else 1 << column.optimizer
        last = next(
            (each for each in reversed(earlier) if each[word] or each[row.STEPPED] & bit), None
        )
        if last and last[word - row.ENTERING + row.LEAVING] not in (0, onset.rows[side][word]):
            return True
    return False


def _gradients(case: FirstStep) -> Iterator[_Answer]:
    onset, step = case.onset, case.step
    by_sync: dict[SyncMechanism, list[RowColumn]] = {}
    for column in onset.differing(Reading.GRADIENT):
        assert column.link
        by_sync.setdefault(column.link.sync, []).append(column)
    # After a closure the gradients are read late, and some optimizers add their state to them.
    sure = onset.pair.sure and not (onset.rows[0][row.CLOSURE] and onset.differing(Reading.STATE))
    if SyncMechanism.NOBODY in by_sync:
        evidence = f"Gradients differed in step {step}, and the model has no DDP or FSDP wrapper."
        yield Suspect(Cause.NOT_WRAPPED, evidence, fixes.NOT_WRAPPED), sure
    elif columns := by_sync.get(SyncMechanism.WRAPPER):
        yield from ((suspect, sure and known) for suspect, known in _reduction(case, columns[0]))
    elif columns := by_sync.get(SyncMechanism.UNMANAGED):
        evidence = f"In step {step}, nothing averaged the gradients of {_names(columns)}, which "
        evidence += "the wrapper does not know."
        yield Suspect(Cause.UNMANAGED_PARAMETER, evidence, fixes.UNMANAGED), sure
    elif columns := by_sync.get(SyncMechanism.TIED):
        evidence = f"In step {step}, the pipeline stages that share {_names(columns)} had "
        evidence += "different gradients for it."
        yield Suspect(Cause.GRADIENTS_NOT_REDUCED, evidence, fixes.TIED), sure
    elif by_sync and not onset.differing(Reading.ENTERING):
        # Each replica computes these from its own weights, of which most are not sampled.
        names = _names(onset.differing(Reading.GRADIENT))
        evidence = f"In step {step}, the replicas of {names} computed different gradients."
        yield Suspect(Cause.GRADIENTS_NOT_REDUCED, evidence, fixes.REDUNDANT), False


def _reduction(case: FirstStep, column: RowColumn) -> Iterator[_Answer]:
    link, step = column.link, case.step
    assert link
    answers = {_reducer_ran(case.onset, side) for side in (0, 1)} if link.counted else {None}
    ran = False if False in answers else True if answers == {True} else None
    if link.reducer and not ran:
        words = "may not have run" if ran is None else "did not run"
        evidence = f"Gradients were not averaged in step {step}: {link.reducer.name} {words}."
        yield Suspect(Cause.GRADIENTS_NOT_REDUCED, evidence, link.reducer.fix), ran is False
    if ran is not False:
        evidence = f"In step {step}, gradients may have been changed after backward."
        if ran:
            evidence = f"Gradients differed in step {step}, although the reducer ran: "
            evidence += f"{_against(case)}."
        yield Suspect(Cause.GRADIENTS_MODIFIED, evidence, fixes.GRADIENTS_MODIFIED), bool(ran)


def _reducer_ran(onset: Onset, side: int) -> bool | None:
    """By the step's counts of collectives, beside those of the healthy steps before it."""
    now, earlier = onset.rows[side], _earlier(onset, side)

    def usual(word: int) -> list[int]:
        return [each[word] for each in earlier if each[word] and now[word]]

    def fewer(word: int) -> bool:
        known = usual(word)
        return len(known) >= (1 if now[word] == _NONE else _STEADY) and now[word] < min(known)

    if now[row.BEFORE_UPDATE] == _NONE or fewer(row.IN_BACKWARD):
        return False
    # This count includes the script's own collectives, and those of each synchronised micro-batch.
    suspicious = fewer(row.BEFORE_UPDATE)
    if now[row.IN_BACKWARD] > _NONE and onset.sides[side].header.reducers == 1:
        return None if suspicious else True
    if suspicious:
        return False
    return set(usual(row.BEFORE_UPDATE)) == {now[row.BEFORE_UPDATE]} or None


def _state(case: FirstStep) -> Iterator[_Answer]:
    onset = case.onset
    word = row.CLEARED if onset.one_sided_clear else row.RESET
    resetters = case.ranks_where(lambda o, side: o.rows[side][word])
    inputs = onset.differing(Reading.ENTERING, Reading.GRADIENT, Reading.SETTING)
    reset = onset.has_one_sided_reset or onset.one_sided_clear
    if proven := reset and bool(onset.differing(Reading.STATE) or not inputs):
        evidence = f"The optimizer's state was cleared or loaded on {spell(resetters)} before "
        evidence += f"step {case.step}."
    elif columns := onset.differing(Reading.STATE):
        evidence = f"As step {case.step} began, the optimizer's state for {_names(columns)} "
        evidence += f"differed: {_against(case)}."
        proven = not onset.follows_unequal_gradients
    else:
        return
    yield Suspect(Cause.OPTIMIZER_STATE, evidence, fixes.OPTIMIZER_STATE), proven


def _update(case: FirstStep) -> Iterator[_Answer]:
    """Nothing that was read differs, except the step's result."""
    onset = case.onset
    changed = {column.name for column in onset.differing(Reading.LEAVING)}
    seen = {c.name for c in onset.compared if c.reading is Reading.GRADIENT and c.name in changed}
    if seen:
        whole = case.state_is_equal and not (
            onset.sides[0].header.opaque or onset.rows[0][row.CLOSURE]
        )
        evidence = f"In step {case.step}, equal samples of the weights and gradients gave "
        evidence += f"different updates: {_against(case)}."
        # One tensor's update may depend on its elements that are not sampled.
        yield Suspect(Cause.OPTIMIZER_UPDATE, evidence, fixes.RANDOMNESS), whole and len(seen) > 1
    if changed and (not seen or onset.rows[0][row.CLOSURE]):
        evidence = f"Something other than the optimizer may have changed {listed(sorted(changed))}."
        yield Suspect(Cause.WRITTEN_OUTSIDE_STEP, evidence, fixes.WRITTEN), False


def _earlier(onset: Onset, side: int) -> Sequence[Row]:
    index = onset.pair.indices[side]
    return onset.sides[side].rows[max(index - _USUAL_STEPS, 0) : index]


def _names(columns: Iterable[RowColumn]) -> str:
    return listed(list(dict.fromkeys(column.name for column in columns)))


def _against(case: FirstStep) -> str:
    rest, parted = case.cohorts
    return f"{spell(parted)} against {spell(rest)}"
