"""Finds the iteration from which two ranks' histories differ."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from ddpwatch.core import step_history as row
from ddpwatch.core.records import SyncMechanism
from ddpwatch.core.step_history import Row
from ddpwatch.verdict.row_pairs import (
    WEIGHT_SAMPLES,
    Pairing,
    RowColumn,
    RowPair,
    Sample,
    Timeline,
    common_columns,
    compare_rows,
)


@dataclass(frozen=True)
class Scope:
    """What is known about a group of ranks before their histories are read."""

    group: int
    start: int
    """The step of the last check up to which all is known."""
    baseline: int = 0
    """For how many steps up to `start` the ranks were healthy."""
    exact: bool = True
    """The weights were equal bit for bit at `start`."""
    joined: bool = False
    keys: Container[str] | None = None
    """The tensors that a check has found to differ."""
    reset: bool = False
    """A check has found unequal counts of steps in the optimizer's state."""
    sharded: bool = False
    """The ranks hold shards, so an unequal update shows in no sample of the weights."""


@dataclass(frozen=True)
class Onset:
    """An iteration in which two ranks began to differ."""

    sides: tuple[Timeline, Timeline]
    pair: RowPair
    step: int
    compared: Mapping[RowColumn, bool]
    """Whether each column differs. Those that may do so by design are left out."""
    follows_equal: bool
    """The weights were seen to be equal just before it."""
    follows_unequal_gradients: bool
    """The gradients differed in the step before."""
    has_beginning: bool
    """The histories hold the step before."""
    absence: RowPair | None = None
    """The first of the iterations just before it in which one rank made no step."""
    one_sided: int = 0
    """The bits of the sentinels' optimizers that only one rank stepped."""
    one_sided_clear: bool = False
    """One rank's optimizer had lost its state, and the other's had not."""
    last_steps: dict[RowColumn, int] = field(default_factory=dict)
    """For each setting that differs, the last step up to which it went on differing."""
    lasting: set[RowColumn] = field(default_factory=set)
    """The settings that have not been seen equal since."""

    @property
    def rows(self) -> tuple[Row, Row]:
        return self.sides[0].rows[self.pair.indices[0]], self.sides[1].rows[self.pair.indices[1]]

    @property
    def has_one_sided_reset(self) -> bool:
        return bool(self.rows[0][row.RESET]) != bool(self.rows[1][row.RESET])

    @property
    def has_unequal_updates(self) -> bool:
        """Whether the two ranks' optimizers did not do the same, whatever their gradients."""
        return bool(self.differing(Sample.SETTING) or self.one_sided or self.one_sided_clear)

    def differing(self, *samples: Sample) -> list[RowColumn]:
        return [c for c, differs in self.compared.items() if differs and c.sample in samples]


@dataclass(frozen=True)
class PairResult:
    """What the histories of two ranks show."""

    sides: tuple[Timeline, Timeline]
    run: Onset | None = None
    """Where an unbroken run of differences began that has left the weights unequal."""
    fact: Onset | None = None
    """The first unequal setting or skipped step whose effect the samples did not show."""
    weights: tuple[RowColumn, ...] = ()
    """The weights that differed when they were last read."""
    last: RowPair | None = None
    by_design: bool = False
    """Weights differed between earlier checks too, as under local SGD."""


def compare_pair(sides: tuple[Timeline, Timeline], scope: Scope) -> PairResult:
    columns = common_columns(sides[0].header, sides[1].header, scope.group, scope.keys)
    pairing = Pairing(sides, columns)
    earlier = [(compare_rows(columns, *rows), rows[0]) for rows in pairing.earlier(scope.baseline)]
    # Weights that stood still, as at a learning rate of 0, say nothing about their inputs.
    telling = (each for each, first in earlier if _moved(first))
    by_design = {column for each in telling for column, differs in each.items() if differs}
    search = _Search(sides, scope, [each for each in columns if each not in by_design])
    for compared, _ in reversed(earlier):
        search.note(compared)
    for pair in pairing.later():
        search.add(pair)
    return search.result(by_design=any(c.sample in WEIGHT_SAMPLES for c in by_design))


def _moved(words: Row) -> bool:
    """Whether the step changed the sampled weights. True if they were not read."""
    entering, leaving = (
        list(words[at : at + row.MAX_SENTINELS]) for at in (row.ENTERING, row.LEAVING)
    )
    return entering != leaving or not any(entering)


def _bits(columns: Iterable[RowColumn]) -> int:
    """Returns the bits of the columns' optimizers."""
    return sum({1 << column.optimizer for column in columns if column.optimizer is not None})


def _must_be_equal(column: RowColumn) -> bool:
    """Any other input counts only once it has been seen equal."""
    averaged = column.link is not None and column.link.sync is SyncMechanism.WRAPPER
    always = (*WEIGHT_SAMPLES, Sample.SETTING)
    return column.sample in always or (column.sample is Sample.GRADIENT and averaged)


class _Search:
    """Goes through the pairs of rows in order, and keeps the onsets that it finds."""

    def __init__(
        self, sides: tuple[Timeline, Timeline], scope: Scope, columns: list[RowColumn]
    ) -> None:
        self._sides, self._scope, self._columns = sides, scope, columns
        self._trusted = set(filter(_must_be_equal, columns))
        self._unequal_gradients = False
        self._optimizers = _bits(each for each in columns if each.link or scope.sharded)
        self._with_state = _bits(columns)
        self._unread = 0
        """The optimizers that only one rank stepped, until their weights are read again."""
        self._run: Onset | None = None
        self._fact: Onset | None = None
        self._absence: RowPair | None = None
        self._last: RowPair | None = None
        self._resets: list[Onset] = []
        self._unequal: dict[str, RowColumn] = {}
        """By name, the weights that differed when last read. An optimizer may step seldom."""
        self._seen_equal = False
        """The last pair has read weights, and left none unequal."""

    def note(self, compared: Mapping[RowColumn, bool]) -> None:
        """Learns from a pair of rows, for the next."""
        self._trusted.update(column for column, differs in compared.items() if not differs)
        gradients = (each for c, each in compared.items() if c.sample is Sample.GRADIENT)
        self._unequal_gradients = any(gradients)

    def add(self, pair: RowPair) -> None:
        if pair.absent is not None:
            self._absence = self._absence or pair
            return
        if self._scope.joined and not pair.sure:  # Equal counts of steps mean nothing here.
            return
        here = self._onset_at(pair)
        read = [column for column in here.compared if column.sample in WEIGHT_SAMPLES]
        weights = here.differing(*WEIGHT_SAMPLES)
        inputs = here.differing(Sample.GRADIENT, Sample.STATE, Sample.SETTING)
        were_unequal = bool(self._unequal)
        for column in read:  # What a step leaves comes last.
            self._unequal.pop(column.name, None)
            self._unequal.update({column.name: column} if here.compared[column] else {})
        self._unread = (self._unread & ~_bits(read)) | here.one_sided
        if weights or inputs or here.one_sided:
            self._run = self._run or here
        elif read and not (self._unequal or self._unread):
            self._run = None
            if were_unequal:  # They were made equal again, as by a broadcast.
                self._fact = None
        skipped = here.absence and not self._scope.joined
        unequal = here.differing(Sample.SETTING) or here.one_sided_clear
        unequal = unequal or (self._scope.sharded and bool(here.one_sided))
        if unequal or (skipped and not read):
            self._fact = self._fact or here
        elif self._scope.reset and here.has_one_sided_reset and not self._fact:
            self._resets.append(here)
        self._extend_settings(here)
        self._seen_equal = bool(read) and not self._unequal
        self._absence, self._last = None, pair

    def result(self, *, by_design: bool) -> PairResult:
        run, weights = self._run if self._unequal else None, tuple(self._unequal.values())
        # Loading an identical state is harmless, so none of several resets can be blamed.
        facts = [*self._resets, *filter(None, [self._fact])]
        fact = facts[0] if len(facts) == 1 else None
        if self._fact and self._fact.differing(Sample.SETTING):
            fact = self._fact
        return PairResult(self._sides, run, fact, weights, self._last, by_design)

    def _onset_at(self, pair: RowPair) -> Onset:
        sides, scope, absence = self._sides, self._scope, self._absence
        rows = [side.rows[index] for side, index in zip(sides, pair.indices, strict=True)]
        one_sided, recorded = 0, self._has_updates(pair)
        if recorded:
            one_sided = (rows[0][row.STEPPED] ^ rows[1][row.STEPPED]) & self._optimizers
        cleared = any(
            a[row.CLEARED] & b[row.HAS_STATE] & self._with_state for a, b in (rows, rows[::-1])
        )
        compared = compare_rows(self._columns, *rows)
        unequal_gradients = self._unequal_gradients
        self.note(compared)
        compared = {column: each for column, each in compared.items() if column in self._trusted}
        # Under Join, ranks with fewer batches skip steps by design, and get the weights later.
        first = absence if absence and not scope.joined else pair
        at_start = self._last is None and (absence or pair).elapsed == 1
        entering = {differs for c, differs in compared.items() if c.sample is Sample.ENTERING}
        follows_equal = (at_start and scope.exact) or self._seen_equal
        follows_equal |= entering == {False} and not absence
        has_beginning = at_start
        if self._last:  # With monitor.step() no step has updates, so none counts as missing.
            has_beginning = self._has_updates(self._last) or not recorded
        differing = _bits(column for column, differs in compared.items() if differs) | one_sided
        late = differing and not differing & ~(rows[0][row.LATE] | rows[1][row.LATE])
        step = scope.start + max(first.elapsed - bool(late), 1)
        return Onset(
            sides,
            pair,
            step,
            compared,
            follows_equal,
            unequal_gradients,
            has_beginning,
            absence,
            one_sided,
            cleared,
        )

    def _has_updates(self, pair: RowPair) -> bool:
        """False if a rank's step ran no hooks, as a new optimizer's first steps may not."""
        places = zip(self._sides, pair.indices, strict=True)
        return all(side.rows[index][row.STEPPED] for side, index in places)

    def _extend_settings(self, here: Onset) -> None:
        for onset in filter(None, (self._run, self._fact)):
            if onset is here:
                onset.lasting.update(here.differing(Sample.SETTING, Sample.OTHER_SETTING))
            for column in onset.lasting & here.compared.keys():
                if here.compared[column]:
                    onset.last_steps[column] = here.step
                else:
                    onset.lasting.remove(column)
