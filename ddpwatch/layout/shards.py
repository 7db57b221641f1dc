"""Which elements of a whole tensor one rank holds."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.core.boxes import Box
from ddpwatch.core.fingerprint import unravel

Ranges = tuple[range, ...]
"""Indices along one axis, in the order in which they are held."""


class UnknownShardError(Exception):
    """A shard's place is unknown. The message is the reason, worded to follow "not compared:"."""


class AxisCut(NamedTuple):
    """One axis, divided among `ranks` ranks, of which this one has the index `own`."""

    axis: int
    stripes: int
    """The axis is first cut into this many, and each rank gets a part of each."""
    ranks: int
    own: int


@dataclass(frozen=True)
class ShardSpec:
    """A shard's place in its whole tensor."""

    whole: tuple[int, ...]
    axes: tuple[Ranges, ...]
    """The box that a DTensor's placements select."""
    window: range | None = None
    """The slice of the flattened box that lies in an FSDP1 shard."""
    order: tuple[int, ...] | None = None
    """The axes, slowest first, if the box was flattened in the order of its memory."""

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "ShardSpec":
        return _after((), tuple(shape))

    @classmethod
    def of(cls, placed: internals.MeshPlacement | None, local_shape: Sequence[int]) -> "ShardSpec":
        """Returns a DTensor's shard. Raises UnknownShardError unless that is a plain piece."""
        if placed is None:
            return cls.all_of(local_shape)
        if (coordinate := placed.mesh.get_coordinate()) is None:
            return replace(cls.all_of(placed.shape), window=range(0))
        cuts = []
        for mesh_axis, placement in enumerate(placed.placements):
            if placement.is_replicate():
                continue
            if (sharding := internals.sharding_of(placement)) is None:
                raise UnknownShardError(f"its placement is {placement}, which is not a piece of it")
            cuts.append(AxisCut(*sharding, placed.mesh.size(mesh_axis), coordinate[mesh_axis]))
        return cls.after(cuts, placed.shape, local_shape)

    @classmethod
    def after(
        cls, cuts: Iterable[AxisCut], whole: Sequence[int], local_shape: Sequence[int]
    ) -> "ShardSpec":
        """Returns what the cuts leave. Raises UnknownShardError if that has another local shape."""
        shard = _after(tuple(cuts), tuple(whole))
        if shard.box != tuple(local_shape) and (shard.size or math.prod(local_shape)):
            raise UnknownShardError("its local shape is not the one that its placements imply")
        return shard

    @classmethod
    def of_box(cls, box: Box, whole: Sequence[int]) -> "ShardSpec":
        """Returns the shard that is one box, which must not be empty."""
        runs = ((range(at, at + size),) for at, size in zip(box.offset, box.size, strict=True))
        return cls(tuple(whole), tuple(runs))

    @functools.cached_property
    def box(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.axes)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.box) if self.window is None else len(self.window)

    def cut(self, tensor: Tensor, source: "ShardSpec") -> Tensor | None:
        """Cuts this shard from `tensor`, which holds `source`. Returns None if some is missing."""
        if source.window is not None:
            return None
        for axis, (wanted, held) in enumerate(zip(self.axes, source.axes, strict=True)):
            if wanted == held:
                continue
            starts = [_position(run, held) for run in wanted]
            pieces = [
                _dense(tensor).narrow(axis, start, len(run))
                for run, start in zip(wanted, starts, strict=True)
                if start is not None
            ]
            if len(pieces) < len(wanted):
                return None
            tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
        if self.window is None:
            return tensor
        return _dense(tensor).permute(self._order).reshape(-1)[self.window.start : self.window.stop]

    def part(self, start: int, count: int) -> "ShardSpec":
        """Returns `count` consecutive elements of the flattened shard, from `start` on."""
        held = range(self.size) if self.window is None else self.window
        return replace(self, window=held[start : start + count])

    def boxes(self, data: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """Yields the boxes of the whole tensor that it is made of, each with its view of `data`."""
        if self.window is None and all(len(runs) == 1 for runs in self.axes):  # The usual case.
            yield Box(tuple(runs[0].start for runs in self.axes), self.box), data
            return
        for local, values in self._local_boxes(data) if self.size else ():
            runs = [
                list(_slice(held, s.start, s.stop))
                for held, s in zip(self.axes, local.slices, strict=True)
            ]
            placed = [
                zip(itertools.accumulate(map(len, each), initial=0), each, strict=False)
                for each in runs
            ]
            for picks in itertools.product(*placed):
                box = Box(tuple(r.start for _, r in picks), tuple(len(r) for _, r in picks))
                within = Box(tuple(at for at, _ in picks), box.size)
                yield box, values if box.size == local.size else values[within.slices]

    def in_whole(self, local: Sequence[int]) -> tuple[int, ...]:
        """Turns an index into the local tensor into one into the whole."""
        if self.window is not None:
            flat = self.window[local[0] if local else 0]
            local = self._from_order(unravel(flat, [self.box[axis] for axis in self._order]))
        pairs = zip(self.axes, local, strict=True)
        return tuple(next(_slice(runs, index, index + 1)).start for runs, index in pairs)

    @property
    def _order(self) -> tuple[int, ...]:
        return self.order or tuple(range(len(self.whole)))

    def _from_order(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(value for _, value in sorted(zip(self._order, values, strict=True)))

    def _local_boxes(self, data: Tensor) -> Iterator[tuple[Box, Tensor]]:
        if self.window is None:
            yield Box.all_of(self.box), data
            return
        flattened, rest = Box.all_of([self.box[axis] for axis in self._order]), data.reshape(-1)
        back = self._from_order(range(len(self.whole)))
        for box in flattened.window(self.window.start, self.window.stop):
            values, rest = rest[: box.numel].view(box.size), rest[box.numel :]
            yield Box(*map(self._from_order, (box.offset, box.size))), values.permute(back)


@functools.lru_cache(maxsize=1024)  # A model has many tensors, but few shapes.
def _after(cuts: tuple[AxisCut, ...], whole: tuple[int, ...]) -> ShardSpec:
    axes = [_joined([range(size)]) for size in whole]
    for axis, stripes, count, own in cuts:
        cut = (_chunk(axes[axis], stripes, stripe) for stripe in range(stripes))
        axes[axis] = _joined([run for runs in cut for run in _chunk(runs, count, own)])
    return ShardSpec(whole, tuple(axes))


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def _chunk(runs: Ranges, count: int, which: int) -> Ranges:
    """Returns one piece. As in `torch.chunk`, the last pieces may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    return tuple(_slice(runs, which * size, (which + 1) * size))


def _slice(runs: Ranges, start: int, stop: int) -> Iterator[range]:
    for run in runs:
        if piece := run[max(start, 0) : max(stop, 0)]:
            yield piece
        start, stop = start - len(run), stop - len(run)


def _joined(runs: Sequence[range]) -> Ranges:
    """Joins adjacent ranges, so that each sequence of indices has only one form."""
    joined: list[range] = []
    for run in filter(None, runs):
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return tuple(joined)


def _position(wanted: range, held: Ranges) -> int | None:
    before = 0
    for run in held:
        if run.start <= wanted.start and wanted.stop <= run.stop:
            return before + wanted.start - run.start
        before += len(run)
    return None
