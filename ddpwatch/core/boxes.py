"""Rectangular parts of a tensor, and whether some of them make up the whole."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Box:
    """`size` indices along each axis, from `offset` on."""

    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(o, o + n) for o, n in zip(self.offset, self.size, strict=True))

    def __str__(self) -> str:
        return f"[{', '.join(f'{each.start}:{each.stop}' for each in self.slices)}]"

    def along(self, axis: int, offset: int, size: int) -> Box:
        """The same box, with other indices on one axis."""
        return Box(
            (*self.offset[:axis], offset, *self.offset[axis + 1 :]),
            (*self.size[:axis], size, *self.size[axis + 1 :]),
        )

    def intersection(self, other: Box) -> Box:
        pairs = list(zip(self.slices, other.slices, strict=True))
        offset = tuple(max(a.start, b.start) for a, b in pairs)
        stops = (min(a.stop, b.stop) for a, b in pairs)
        return Box(offset, tuple(max(0, stop - o) for o, stop in zip(offset, stops, strict=True)))

    def within(self, outer: Box) -> Box:
        """Counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.size)

    def window(self, start: int, stop: int, axis: int = 0) -> Iterator[Box]:
        """The boxes, in order, that hold its elements from `start` to `stop` in row-major order."""
        if start == 0 and stop == self.numel > 0:
            yield self
            return
        step = math.prod(self.size[axis + 1 :])
        while start < stop:
            row, within = divmod(start, step)
            count = max((stop - start) // step * (not within), 1)
            end = min(stop, (row + count) * step)
            rows = self.along(axis, self.offset[axis] + row, count)
            yield from rows.window(within, end - row * step, axis + 1)
            start = end


def cut_axes(shape: Sequence[int], boxes: Sequence[Box]) -> list[int]:
    return [axis for axis, n in enumerate(shape) if any(box.size[axis] != n for box in boxes)]


def tiles(shape: Sequence[int], boxes: Sequence[Box]) -> bool:
    """Whether the boxes hold each element once. It takes linear time.

    A box is the sum of the orthants at its corners, with alternating signs. So they do exactly if
    their signed corners cancel those of the whole.
    """
    cut = cut_axes(shape, boxes)
    if len(cut) == 1:  # The usual case: each box must begin where the one before it ends.
        spans = sorted((box.offset[cut[0]], box.size[cut[0]]) for box in boxes)
        ends = list(itertools.accumulate((size for _, size in spans), initial=0))
        return ends == [*(start for start, _ in spans), shape[cut[0]]]
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, box in [(-1, Box.all_of(shape)), *((1, box) for box in boxes)]:
        # The corners on the far faces of the whole say nothing about its elements.
        edges = [
            [(at, s) for at, s in ((box.offset[a], 1), (box.slices[a].stop, -1)) if at < shape[a]]
            for a in cut
        ]
        for corner in itertools.product(*edges):
            corners[tuple(at for at, _ in corner)] += sign * math.prod(s for _, s in corner)
    return not math.prod(shape) or not any(corners.values())


def overlapping(boxes: Sequence[Box]) -> tuple[Box, Box] | None:
    pairs = itertools.combinations(sorted(boxes), 2)
    return next((pair for pair in pairs if pair[0].intersection(pair[1]).numel), None)


def first_uncovered(shape: Sequence[int], boxes: Sequence[Box]) -> tuple[int, ...]:
    """An element that lies in none of the boxes, which must leave a gap and not overlap."""
    region = Box.all_of(shape)
    for axis in range(len(shape)):
        while (size := region.size[axis]) > 1:
            half = region.along(axis, region.offset[axis], size // 2)
            if sum(half.intersection(box).numel for box in boxes) == half.numel:
                half = region.along(axis, region.offset[axis] + size // 2, size - size // 2)
            region = half
    return region.offset
