"""Compares each checkpoint with the first, and finds which of them equal each other."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch.checkpoints.checkpoint import Checkpoint
from ddpwatch.checkpoints.diff.matching import Matching, Pair, match
from ddpwatch.checkpoints.diff.progress import ProgressBar
from ddpwatch.checkpoints.diff.values import Change, measure, same_bits
from ddpwatch.checkpoints.errors import blaming
from ddpwatch.checkpoints.stored import Spec


class DifferenceKind(enum.Enum):
    """In what way a tensor differs between two checkpoints."""

    ONLY_IN_A = "only_in_a"
    ONLY_IN_B = "only_in_b"
    SHAPE = "shape"
    DTYPE = "dtype"
    LAYOUT = "layout"
    VALUES = "values"


@dataclass(frozen=True)
class Difference:
    """One tensor that differs between two checkpoints."""

    name: str
    kind: DifferenceKind
    a: Spec | None
    b: Spec | None
    change: Change | None = None


@dataclass(frozen=True)
class Comparison:
    """The first checkpoint (a) against the one at position `b`. The worst difference is first."""

    b: int
    matching: Matching
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class DiffResult:
    """All that `ddpwatch diff` found."""

    sides: tuple[Checkpoint, ...]
    comparisons: tuple[Comparison, ...]
    # Positions of the checkpoints, grouped by agreement.
    cohorts: tuple[tuple[int, ...], ...]

    @property
    def same(self) -> bool:
        return len(self.cohorts) == 1


def compare(sides: Sequence[Checkpoint], bar: ProgressBar) -> DiffResult:
    first = sides[0]
    # All that can fail without reading a value comes first, not after minutes of work.
    for side in sides:
        for name in side.names:
            side.spec(name)
    matchings = [match(first, side) for side in sides[1:]]
    bar.expect(sum(_work(first, matching) for matching in matchings))
    comparisons = [
        Comparison(position, matching, _differences(first, sides[position], matching, bar))
        for position, matching in enumerate(matchings, start=1)
    ]
    return DiffResult(tuple(sides), tuple(comparisons), _cohorts(sides, comparisons, bar))


def _work(a: Checkpoint, matching: Matching) -> int:
    return sum(_elements(a, pair) for pair in matching.pairs)


def _elements(a: Checkpoint, pair: Pair) -> int:
    return 0 if pair.a is None or pair.b is None or a.spec(pair.a).sparse else a.spec(pair.a).numel


def _differences(
    a: Checkpoint, b: Checkpoint, matching: Matching, bar: ProgressBar
) -> tuple[Difference, ...]:
    found = []
    for pair in matching.pairs:
        with bar.task(_elements(a, pair)), blaming(f"{a.label} and {b.label}: {pair.name}"):
            if difference := _difference(a, b, pair, bar):
                found.append(difference)
    return tuple(sorted(found, key=_rank))


def _difference(a: Checkpoint, b: Checkpoint, pair: Pair, bar: ProgressBar) -> Difference | None:
    spec_a = None if pair.a is None else a.spec(pair.a)
    spec_b = None if pair.b is None else b.spec(pair.b)
    if pair.a is None or spec_a is None:
        return Difference(pair.name, DifferenceKind.ONLY_IN_B, None, spec_b)
    if pair.b is None or spec_b is None:
        return Difference(pair.name, DifferenceKind.ONLY_IN_A, spec_a, None)
    if spec_a.shape != spec_b.shape:
        return Difference(pair.name, DifferenceKind.SHAPE, spec_a, spec_b)
    # Equal bits are the usual case, and far cheaper to find than a distance.
    if same_bits(a, pair.a, b, pair.b, bar.advance):
        return None
    if spec_a.dtype != spec_b.dtype:
        kind = DifferenceKind.DTYPE
    else:
        kind = DifferenceKind.VALUES if spec_a.sparse == spec_b.sparse else DifferenceKind.LAYOUT
    return Difference(pair.name, kind, spec_a, spec_b, measure(a, pair.a, b, pair.b, bar.advance))


def _rank(difference: Difference) -> tuple[int, float]:
    """A plain cast comes last: hundreds of them must not hide the one tensor that changed."""
    change = difference.change
    if change is None:
        return 0, 0.0
    if change.non_finite:
        return 1, -change.non_finite
    if change.cast:
        return 3, 0.0
    if change.relative is None:
        return 2, -math.inf if change.distance else 0.0
    return 2, -change.relative


def _cohorts(
    sides: Sequence[Checkpoint], comparisons: Sequence[Comparison], bar: ProgressBar
) -> tuple[tuple[int, ...], ...]:
    cohorts: list[list[Comparison]] = []
    for comparison in (c for c in comparisons if c.differences):
        for cohort in cohorts:
            if _agree(sides, cohort[0], comparison, bar):
                cohort.append(comparison)
                break
        else:
            cohorts.append([comparison])
    like_first = (0, *(c.b for c in comparisons if not c.differences))
    return (like_first, *(tuple(c.b for c in cohort) for cohort in cohorts))


def _agree(
    sides: Sequence[Checkpoint], one: Comparison, other: Comparison, bar: ProgressBar
) -> bool:
    """Two equal checkpoints differ from the first in the same places, so only those are read."""
    outline = _outline(one)
    if outline != _outline(other):
        return False
    in_other = {pair.name: pair.b for pair in other.matching.pairs}
    for pair in one.matching.pairs:
        if pair.name in outline and pair.b is not None:
            bar.expect(elements := _elements(sides[0], pair))
            with bar.task(elements):
                twin = in_other[pair.name]
                if twin is None or not same_bits(sides[one.b], pair.b, sides[other.b], twin):
                    return False
    return True


def _outline(comparison: Comparison) -> dict[str, DifferenceKind]:
    return {d.name: d.kind for d in comparison.differences}
