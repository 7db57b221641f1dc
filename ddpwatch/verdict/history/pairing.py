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
        if (last := self._start()) is not None:
            self._shift = self._gap(last)

    def earlier(self, count: int) -> Iterator[tuple[Row, Row]]:
        """Back from the start, for as long as the ranks made the same steps."""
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
        """If one rank has skipped steps here: the other, and its row that catches up with it."""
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
