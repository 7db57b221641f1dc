"""Pairs two ranks' step histories: word by word, and row by row although either may skip steps."""

import bisect
import enum
import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ddpwatch.core import hyperparameters
from ddpwatch.core import step_history as row
from ddpwatch.core.hyperparameters import changes_update
from ddpwatch.core.ranks import Ranks
from ddpwatch.core.step_history import HistoryHeader, Row, SentinelLink


class Sample(enum.Enum):
    """What a column holds."""

    ENTERING = enum.auto()
    GRADIENT = enum.auto()
    STATE = enum.auto()
    LEAVING = enum.auto()
    SETTING = enum.auto()
    """A hyperparameter that is known to enter the update."""
    OTHER_SETTING = enum.auto()


WEIGHT_SAMPLES = (Sample.ENTERING, Sample.LEAVING)
_SETTINGS = (Sample.SETTING, Sample.OTHER_SETTING)


@dataclass(frozen=True, eq=False)
class RowColumn:
    """One value, and its word in each rank's rows."""

    sample: Sample
    name: str
    words: tuple[int, int]
    link: SentinelLink | None = None
    optimizer: int | None = None


def common_columns(
    first: HistoryHeader, second: HistoryHeader, group: int, keys: Container[str] | None = None
) -> list[RowColumn]:
    """Returns the columns of one group that both ranks record.

    A sentinel that may differ by design counts only if it is among `keys`. Without `keys`, it
    counts unless its replicas are inferred.
    """
    columns: list[RowColumn] = []
    others = {link.key: (at, each) for at, each, link in second.sentinels_in(group)}
    for at, sentinel, link in first.sentinels_in(group):
        counts = link.exact or (not link.inferred if keys is None else sentinel.name in keys)
        if not counts or link.key not in others:
            continue
        other_at, other = others[link.key]
        starts = {Sample.ENTERING: row.ENTERING, Sample.LEAVING: row.LEAVING}
        starts[Sample.GRADIENT] = row.GRADIENT
        places = [(sample, (start + at, start + other_at)) for sample, start in starts.items()]
        if sentinel.has_state and other.has_state:
            words = zip(row.state_columns(at), row.state_columns(other_at), strict=True)
            places += ((Sample.STATE, pair) for pair in words)
        columns += (
            RowColumn(r, sentinel.name, pair, link, sentinel.optimizer) for r, pair in places
        )
    theirs = second.settings_in(group)
    for key, (word, setting) in first.settings_in(group).items():
        if key in theirs:
            sample = Sample.SETTING if changes_update(setting.name) else Sample.OTHER_SETTING
            columns.append(
                RowColumn(sample, setting.name, (word, theirs[key][0]), None, setting.optimizer)
            )
    return columns


def compare_rows(columns: Iterable[RowColumn], first: Row, second: Row) -> dict[RowColumn, bool]:
    """For each column that both ranks have read, whether it differs."""
    found = {}
    for column in columns:
        one, other = first[column.words[0]], second[column.words[1]]
        if not (one and other):
            continue
        if one == other:
            found[column] = False
        elif column.sample in _SETTINGS:
            values = row.setting_value(one), row.setting_value(other)
            found[column] = not hyperparameters.equal(*values)
        else:
            found[column] = one >> row.FLAG_BITS != other >> row.FLAG_BITS
    return found


@dataclass(frozen=True)
class Timeline:
    """The history of one rank, which stands for a cohort."""

    ranks: Ranks
    header: HistoryHeader
    rows: Sequence[Row]
    start: int
    """The last step that is known to be good, by this rank's own count."""

    def index_of(self, step: int) -> int:
        """Returns the index of the first row from that step on."""
        return bisect.bisect_left(self.rows, step, key=lambda each: each[row.STEP])


@dataclass(frozen=True, slots=True)
class RowPair:
    """The rows of one iteration."""

    indices: tuple[int, int]
    elapsed: int
    """The steps since the start, with this one."""
    sure: bool = True
    """False if nothing but the counts of steps says that they belong together."""
    absent: int | None = None
    """0 or 1, if that rank made no step in the iteration. Its index is then that of its next."""


class Pairing:
    """Pairs rows by their counts of collectives, unless their content contradicts those.

    Gloo counts `send` and `recv` too, so those counts may part without a skipped step.
    """

    def __init__(self, sides: tuple[Timeline, Timeline], columns: Sequence[RowColumn]) -> None:
        self._sides = sides
        self._gradients = [each for each in columns if each.sample is Sample.GRADIENT]
        self._leaving = [each for each in columns if each.sample is Sample.LEAVING]
        self._shift = 0
        """By how much the first rank's count of collectives is known to be ahead."""
        if (last := self._start()) is not None:
            self._shift = self._gap(last)

    def earlier(self, count: int) -> Iterator[tuple[Row, Row]]:
        """Yields the pairs back from the start, for as long as the ranks made the same steps."""
        if (last := self._start()) is None:
            return
        for back in range(min(count, min(last) + 1)):
            at = [index - back for index in last]
            if self._gap(at) != self._gap(last) and not self._equal(self._gradients, at):
                return
            yield self._rows(at)

    def later(self) -> Iterator[RowPair]:
        sides = self._sides
        lost = max((s.rows[0][row.STEP] - s.start for s in sides if s.rows), default=0)
        at, sure = [side.index_of(side.start + max(lost, 1)) for side in sides], True
        while all(index < len(side.rows) for index, side in zip(at, sides, strict=True)):
            elapsed = max(self._elapsed(at))
            if self._equal(self._gradients, at):
                sure = True
            elif skip := self._skip(at):
                behind, index = skip
                yield RowPair((at[0], at[1]), elapsed, absent=1 - behind)
                at[behind] = index
                continue
            elif self._gap(at):
                sure = self._equal(self._leaving, at)
            self._shift += self._gap(at)
            yield RowPair((at[0], at[1]), elapsed, sure)
            at = [at[0] + 1, at[1] + 1]

    def _start(self) -> list[int] | None:
        """Where the rows of that step are, if both histories have one."""
        at = [side.index_of(side.start + 1) - 1 for side in self._sides]
        return at if min(at) >= 0 and not any(self._elapsed(at)) else None

    def _skip(self, at: Sequence[int]) -> tuple[int, int] | None:
        """If one side skipped steps here, returns the other side and its row that catches up."""
        for behind, sign in ((1, 1), (0, -1)):
            for index in range(at[behind] + 1, len(self._sides[behind].rows)):
                tried = (at[0], index) if behind else (index, at[1])
                left = sign * self._gap(tried)
                by_counts = sign * self._gap(at) > 0 and left == 0 and self._end_together
                if by_counts or self._equal(self._gradients, tried):
                    return behind, index
                if left <= 0:
                    break
        return None

    @functools.cached_property
    def _end_together(self) -> bool:
        """Whether the counts of collectives can be trusted throughout."""
        uneven = len(set(self._elapsed((-1, -1)))) > 1
        # Without samples of the gradients, nothing else would show skips that even out.
        return not self._gap((-1, -1)) and (uneven or not self._gradients + self._leaving)

    def _rows(self, at: Sequence[int]) -> tuple[Row, Row]:
        return self._sides[0].rows[at[0]], self._sides[1].rows[at[1]]

    def _elapsed(self, at: Sequence[int]) -> list[int]:
        return [
            side.rows[i][row.STEP] - side.start for side, i in zip(self._sides, at, strict=True)
        ]

    def _gap(self, at: Sequence[int]) -> int:
        one, other = (each[row.COLLECTIVES] for each in self._rows(at))
        return one - other - self._shift if one and other else 0

    def _equal(self, columns: Sequence[RowColumn], at: Sequence[int]) -> bool:
        """Whether a sample proves that the rows are from one iteration. A constant one cannot."""
        (first, second), before = self._rows(at), self._rows([max(index - 1, 0) for index in at])
        for one, other in (column.words for column in columns):
            token = first[one]
            constant = min(at) > 0 and token == before[0][one] == before[1][other]
            if token == second[other] and row.is_informative(token) and not constant:
                return True
        return False
