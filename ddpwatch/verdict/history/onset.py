"""Finds the iteration from which two ranks' histories differ."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from ddpwatch.core import step_history as row
from ddpwatch.core.step_history import Row
from ddpwatch.verdict.history.columns import (
    WEIGHT_READINGS,
    Reading,
    RowColumn,
    common_columns,
    compare_rows,
)
from ddpwatch.verdict.history.pairing import Pairing, RowPair, Timeline


@dataclass(frozen=True)
class Scope:
    """What is known about a group of ranks before their histories are read."""

    group: int
    start: int
    """The step of the last check that leaves nothing to be found."""
    baseline: int = 0
    """For so many steps up to that one, the ranks were healthy."""
    exact: bool = True
    """Their weights were then equal bit for bit."""
    joined: bool = False
    keys: Container[str] | None = None
    """The tensors that a check has found to differ."""
    reset: bool = False
    """A check has found unequal counts of steps in the optimizer's state."""


@dataclass(frozen=True)
class Onset:
    """An iteration in which two ranks began to differ."""

    sides: tuple[Timeline, Timeline]
    pair: RowPair
    step: int
    compared: Mapping[RowColumn, bool]
    """Whether each column differs. Those that may do so by design are left out."""
    follows_equal: bool
    """The step before was seen to leave equal weights."""
    has_beginning: bool
    """The histories reach back to the step before."""
    absence: RowPair | None = None
    """The first of the iterations just before it in which one rank made no step."""
    one_sided: int = 0
    """The bits of the sentinels' optimizers that only one rank stepped."""
    last_steps: dict[RowColumn, int] = field(default_factory=dict)
    """By setting that differs, the last step for which it went on doing so."""

    @property
    def rows(self) -> tuple[Row, Row]:
        return self.sides[0].rows[self.pair.indices[0]], self.sides[1].rows[self.pair.indices[1]]

    def differing(self, *readings: Reading) -> list[RowColumn]:
        return [c for c, differs in self.compared.items() if differs and c.reading in readings]


@dataclass(frozen=True)
class PairResult:
    """What the histories of two ranks show."""

    sides: tuple[Timeline, Timeline]
    run: Onset | None = None
    """Where an unbroken run of differences began that has left the weights unequal."""
    fact: Onset | None = None
    """The first unequal setting or skipped step whose effect the samples did not show."""
    weights: tuple[RowColumn, ...] = ()
    """Those that differ in the last pair of rows."""
    last: RowPair | None = None
    by_design: bool = False
    """Weights differed between earlier checks too, as under local SGD."""


def compare_pair(sides: tuple[Timeline, Timeline], scope: Scope) -> PairResult:
    columns = common_columns(sides[0].header, sides[1].header, scope.group, scope.keys)
    pairing = Pairing(sides, columns)
    earlier = [compare_rows(columns, *rows) for rows in pairing.earlier(scope.baseline)]
    by_design = {column for each in earlier for column, differs in each.items() if differs}
    search = _Search(sides, scope, [each for each in columns if each not in by_design])
    search.trust(column for each in earlier for column in each)
    for pair in pairing.later():
        search.add(pair)
    return search.result(by_design=any(c.reading in WEIGHT_READINGS for c in by_design))


class _Search:
    """Takes the pairs of rows in order."""

    def __init__(
        self, sides: tuple[Timeline, Timeline], scope: Scope, columns: list[RowColumn]
    ) -> None:
        self._sides, self._scope, self._columns = sides, scope, columns
        # An input counts only once it has been seen equal. Shards' settings must always be.
        always = (*WEIGHT_READINGS, Reading.SETTING)
        self._trusted = {each for each in columns if each.reading in always}
        self._optimizers = sum({1 << c.optimizer for c in columns if c.optimizer is not None})
        self._run: Onset | None = None
        self._fact: Onset | None = None
        self._absence: RowPair | None = None
        self._last: RowPair | None = None
        self._weights: list[RowColumn] = []
        self._equal: list[RowColumn] = []
        """The weights that the last pair showed to be equal."""

    def trust(self, columns: Iterable[RowColumn]) -> None:
        self._trusted.update(columns)

    def add(self, pair: RowPair) -> None:
        if pair.absent is not None:
            self._absence = self._absence or pair
            return
        if self._scope.joined and not pair.sure:  # Equal counts of steps mean nothing here.
            return
        here = self._onset_at(pair)
        read = [column for column in here.compared if column.reading in WEIGHT_READINGS]
        weights = here.differing(*WEIGHT_READINGS)
        inputs = here.differing(Reading.GRADIENT, Reading.STATE, Reading.SETTING)
        if weights or inputs or here.one_sided:
            self._run = self._run or here
        elif read:
            self._run = None
            if self._weights:  # They were made equal again, as by a broadcast.
                self._fact = None
        if here.differing(Reading.SETTING) or (not read and self._is_unseen_fault(here)):
            self._fact = self._fact or here
        self._extend_settings(here)
        if read:
            leaving = [column for column in read if column.reading is Reading.LEAVING]
            self._weights = [column for column in leaving or read if here.compared[column]]
        self._equal = [] if self._weights else read
        self._absence, self._last = None, pair

    def result(self, *, by_design: bool) -> PairResult:
        run = self._run if self._weights else None
        return PairResult(self._sides, run, self._fact, tuple(self._weights), self._last, by_design)

    def _onset_at(self, pair: RowPair) -> Onset:
        sides, scope, absence = self._sides, self._scope, self._absence
        rows = [side.rows[index] for side, index in zip(sides, pair.indices, strict=True)]
        one_sided = (rows[0][row.STEPPED] ^ rows[1][row.STEPPED]) & self._optimizers
        compared = compare_rows(self._columns, *rows)
        self.trust(column for column, differs in compared.items() if not differs)
        compared = {column: each for column, each in compared.items() if column in self._trusted}
        # Under Join, ranks with fewer batches skip steps by design, and get the weights later.
        first = absence if absence and not scope.joined else pair
        at_start = self._last is None and (absence or pair).elapsed == 1
        follows_equal = (at_start and scope.exact) or bool(self._equal)
        has_beginning = at_start or self._last is not None
        step = scope.start + first.elapsed
        return Onset(sides, pair, step, compared, follows_equal, has_beginning, absence, one_sided)

    def _is_unseen_fault(self, here: Onset) -> bool:
        first, second = here.rows
        if here.absence and not self._scope.joined:
            return True
        return self._scope.reset and bool(first[row.RESET]) != bool(second[row.RESET])

    def _extend_settings(self, here: Onset) -> None:
        step = self._scope.start + here.pair.elapsed
        for onset in filter(None, (self._run, self._fact)):
            for column in here.differing(Reading.SETTING, Reading.OTHER_SETTING):
                if onset is here or onset.last_steps.get(column) == step - 1:
                    onset.last_steps[column] = step
