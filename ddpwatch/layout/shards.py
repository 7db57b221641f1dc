"""Which elements of a whole tensor one rank holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ddpwatch.compat import internals

Ranges = tuple[range, ...]
"""Indices along one axis, in the order in which they are held."""


class UnknownShardError(Exception):
    """The message is the reason, worded to follow "not compared:"."""


@dataclass(frozen=True)
class ShardSpec:
    """A shard's place in its whole tensor."""

    whole: tuple[int, ...]
    axes: tuple[Ranges, ...]
    """The box that a DTensor's placements select."""
    window: range | None = None
    """The slice of the flattened box that lies in an FSDP1 shard."""

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "ShardSpec":
        return cls(tuple(shape), tuple(_joined([range(size)]) for size in shape))

    @classmethod
    def of(cls, placed: internals.MeshPlacement | None, local_shape: Sequence[int]) -> "ShardSpec":
        """Raises UnknownShardError unless the local tensor is a plain piece of the whole."""
        if placed is None:
            return cls.all_of(local_shape)
        if (coordinate := placed.mesh.get_coordinate()) is None:
            return replace(cls.all_of(placed.shape), window=range(0))
        axes = list(cls.all_of(placed.shape).axes)
        for mesh_axis, placement in enumerate(placed.placements):
            if placement.is_replicate():
                continue
            if (sharding := internals.sharding_of(placement)) is None:
                raise UnknownShardError(f"its placement is {placement}, which is not a piece of it")
            axis, stripes = sharding
            count, own = placed.mesh.size(mesh_axis), coordinate[mesh_axis]
            # A strided shard takes its turn in each stripe that a later axis of the mesh gets.
            cut = (_chunk(axes[axis], stripes, stripe) for stripe in range(stripes))
            axes[axis] = _joined([run for runs in cut for run in _chunk(runs, count, own)])
        shard = cls(placed.shape, tuple(axes))
        if shard.box != tuple(local_shape) and (shard.size or math.prod(local_shape)):
            raise UnknownShardError("its local shape is not the one that its placements imply")
        return shard

    @property
    def box(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.box) if self.window is None else len(self.window)

    def cut(self, tensor: Tensor, source: "ShardSpec") -> Tensor | None:
        """This shard, cut from `tensor`, which holds `source`. None if some of it is not there."""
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
        return _dense(tensor).reshape(-1)[self.window.start : self.window.stop]

    def in_whole(self, local: Sequence[int]) -> tuple[int, ...]:
        """Turns an index into the local tensor into one into the whole."""
        if self.window is not None:
            flat, box = self.window[local[0]], self.box
            local = [flat // math.prod(box[axis + 1 :]) % box[axis] for axis in range(len(box))]
        pairs = zip(self.axes, local, strict=True)
        return tuple(next(_slice(runs, index, index + 1)).start for runs, index in pairs)


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def _chunk(runs: Ranges, count: int, which: int) -> Ranges:
    """As `torch.chunk` cuts: pieces of one size, then a short one, then empty ones."""
    size = -(-sum(map(len, runs)) // count)
    return tuple(_slice(runs, which * size, (which + 1) * size))


def _slice(runs: Ranges, start: int, stop: int) -> Iterator[range]:
    for run in runs:
        if piece := run[max(start, 0) : max(stop, 0)]:
            yield piece
        start, stop = start - len(run), stop - len(run)


def _joined(runs: Sequence[range]) -> Ranges:
    """One spelling for each sequence of indices."""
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
