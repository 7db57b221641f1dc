"""Tensors that were saved in parts."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ddpwatch.checkpoints.stored import Computed, Spec, StoredTensor, Unreadable
from ddpwatch.core.boxes import Box, cut_axes, tiles

_MAX_CUT_AXES = 8
"""Each one doubles the corners that `tiles` looks at."""


@dataclass(frozen=True)
class Chunk:
    """One part. Its tensor has the box's elements, in any shape."""

    box: Box
    open: Callable[[], StoredTensor]

    @classmethod
    def of(cls, box: Box, tensor: StoredTensor) -> "Chunk":
        return cls(box, lambda: tensor)


def from_chunks(spec: Spec, chunks: Iterable[Chunk], source: Hashable = None) -> StoredTensor:
    """`source` is as in `Computed`."""
    return _checked(spec, spec.shape, chunks, source)


def end_to_end(shape: tuple[int, ...], parts: Sequence[StoredTensor]) -> StoredTensor:
    """From flat tensors that follow each other."""
    chunks, start = [], 0
    for part in parts:
        chunks.append(Chunk.of(Box((start,), (part.spec.numel,)), part))
        start += part.spec.numel
    return _checked(Spec.of(parts[0].spec.dtype, shape), (math.prod(shape),), chunks, None)


def _checked(
    spec: Spec, grid: tuple[int, ...], chunks: Iterable[Chunk], source: Hashable
) -> StoredTensor:
    """`grid` is the shape in which the boxes lie."""
    filled = sorted((chunk for chunk in chunks if chunk.box.numel), key=lambda chunk: chunk.box)
    saved = sum(chunk.box.numel for chunk in filled)
    if saved != spec.numel:
        return Unreadable(f"has {spec.numel:,} elements, but its saved chunks hold {saved:,}")
    if len(cut_axes(grid, boxes := [chunk.box for chunk in filled])) > _MAX_CUT_AXES:
        return Unreadable(f"is cut along more than {_MAX_CUT_AXES} axes, which is the limit")
    if not tiles(grid, boxes):
        return Unreadable("has saved chunks that overlap, and leave a gap")
    load = functools.partial(_put_together, spec, grid, filled)
    if all(_is_one_run(box, grid) for box in boxes):
        return _InRuns(spec, load, source, tuple(filled))
    return Computed(spec, load, source)


@dataclass(frozen=True)
class _InRuns(Computed):
    """Its chunks follow each other in row-major order, as the whole rows that FSDP cuts do."""

    chunks: tuple[Chunk, ...] = ()

    def blocks(self) -> Iterator[torch.Tensor]:
        for chunk in self.chunks:
            yield from chunk.open().blocks()


def _put_together(spec: Spec, grid: tuple[int, ...], chunks: Sequence[Chunk]) -> torch.Tensor:
    if len(chunks) == 1:
        return chunks[0].open().load().reshape(spec.shape)
    whole = torch.zeros(grid, dtype=getattr(torch, spec.dtype), device="cpu")
    for chunk in chunks:
        whole[chunk.box.slices] = chunk.open().load().reshape(chunk.box.size)
    return whole.view(spec.shape)


def _is_one_run(box: Box, grid: tuple[int, ...]) -> bool:
    first = next((axis for axis, size in enumerate(box.size) if size > 1), len(box.size))
    return box.size[first + 1 :] == grid[first + 1 :]
