"""Pairs the rows that two ranks wrote in the same iteration, although either may skip steps."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ddpwatch.core import step_history as row
from ddpwatch.core.ranks import Ranks
from ddpwatch.core.step_history import HistoryHeader, Row
from ddpwatch.verdict.history.columns import Reading, RowColumn


@dataclass(frozen=True)
class Timeline:
    """The history of one rank, which stands for a cohort."""

    ranks: Ranks
    header: HistoryHeader
    rows: Sequence[Row]
    start: int
    """By its own count, the step up to which nothing is to be found."""

    def index_of(self, step: int) -> int:
        """Of the first row from that step on."""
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
    """Goes by the counts of collectives, where the rows' content does not contradict them.

    Gloo counts `send` and `recv` too, so those counts may part without a skipped step.
    """

    def __init__(self, sides: tuple[Timeline, Timeline], columns: Sequence[RowColumn]) -> None:
        self._sides = sides
        self._gradients = [each for each in columns if each.reading is Reading.GRADIENT]
        self._leaving = [each for each in columns if each.reading is Reading.LEAVING]
        self._shift = 0
        """By how much the first rank's count of collectives is known to be ahead."""
        if last := next(self.earlier(1), None):
            self._shift = self._gap(*last)

    def earlier(self, count: int) -> Iterator[tuple[Row, Row]]:
        """Back from the start, for as long as the ranks made the same steps."""
        first, second = (reversed(s.rows[: s.index_of(s.start + 1)]) for s in self._sides)
        gaps = set()
        for back, *rows in zip(range(count), first, second, strict=False):
            gaps.add(self._gap(*rows))
            steps = (
                side.start - each[row.STEP] for side, each in zip(self._sides, rows, strict=True)
            )
            if set(steps) != {back} or (len(gaps) > 1 and not self._equal(self._gradients, *rows)):
                return
            yield rows[0], rows[1]

    def later(self) -> Iterator[RowPair]:
        sides = self._sides
        lost = max((s.rows[0][row.STEP] - s.start for s in sides if s.rows), default=0)
        at, sure = [side.index_of(side.start + max(lost, 1)) for side in sides], True
        while all(index < len(side.rows) for index, side in zip(at, sides, strict=True)):
            rows = sides[0].rows[at[0]], sides[1].rows[at[1]]
            elapsed = max(r[row.STEP] - side.start for r, side in zip(rows, sides, strict=True))
            if self._equal(self._gradients, *rows):
                sure = True
            elif skip := self._skip(at):
                behind, index = skip
                yield RowPair((at[0], at[1]), elapsed, absent=1 - behind)
                at[behind] = index
                continue
            elif self._gap(*rows):
                sure = self._equal(self._leaving, *rows)
            self._shift += self._gap(*rows)
            yield RowPair((at[0], at[1]), elapsed, sure)
            at = [at[0] + 1, at[1] + 1]

    def _skip(self, at: Sequence[int]) -> tuple[int, int] | None:
        """If one rank has skipped steps here: the other, and its row that catches up with it."""
        first, second = (side.rows for side in self._sides)
        gap = self._gap(first[at[0]], second[at[1]])
        for behind in (1, 0):
            sign, rows = 2 * behind - 1, (first, second)[behind]
            for index in range(at[behind] + 1, len(rows)):
                pair = (first[at[0]], rows[index]) if behind else (rows[index], second[at[1]])
                left = sign * self._gap(*pair)
                if self._equal(self._gradients, *pair):
                    return behind, index
                if sign * gap > 0 and left == 0 and self._end_together:
                    return behind, index
                if left <= 0:
                    break
        return None

    @functools.cached_property
    def _end_together(self) -> bool:
        """Whether the counts of collectives can be trusted throughout."""
        last = [side.rows[-1] for side in self._sides]
        counts = {each[row.STEP] - side.start for each, side in zip(last, self._sides, strict=True)}
        return not self._gap(*last) and len(counts) > 1

    def _gap(self, first: Row, second: Row) -> int:
        one, other = first[row.COLLECTIVES], second[row.COLLECTIVES]
        return one - other - self._shift if one and other else 0

    @staticmethod
    def _equal(columns: Sequence[RowColumn], first: Row, second: Row) -> bool:
        """Whether some sample proves that the rows are from one iteration."""
        tokens = ((first[each.words[0]], second[each.words[1]]) for each in columns)
        return any(one == other and row.is_informative(one) for one, other in tokens)
