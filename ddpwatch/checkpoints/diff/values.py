"""Compares the values of two tensors of one shape, a block at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from ddpwatch.checkpoints.checkpoint import Checkpoint
from ddpwatch.checkpoints.manifest import differing_element
from ddpwatch.checkpoints.stored import row_major_strides, split_blocks
from ddpwatch.core.fingerprint import unravel

Advance = Callable[[int], None]
BlockPairs = Iterator[tuple[torch.Tensor, torch.Tensor]]

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDE_INTEGERS = (torch.int64, torch.uint64)


@dataclass(frozen=True)
class Change:
    """How far b is from a. The sizes leave out NaN and Inf, and are None for packed dtypes."""

    differing: int | None
    """None where a manifest tells only that more than one element differs."""
    non_finite: int
    distance: float | None
    relative: float | None
    largest: float | None
    first_index: tuple[int, ...] | None
    # The dtypes differ, and casting one tensor gives the other.
    cast: bool


def same_bits(
    a: Checkpoint, name_a: str, b: Checkpoint, name_b: str, advance: Advance = lambda _: None
) -> bool:
    if a.spec(name_a) != b.spec(name_b):
        return False
    if a.recorded(name_a) or b.recorded(name_b):
        return a.fingerprint(name_a) == b.fingerprint(name_b)
    for x, y in _block_pairs(a, name_a, b, name_b)[0]:
        if not torch.equal(_words(x), _words(y)):
            return False
        advance(len(x))
    return True


def is_constant(checkpoint: Checkpoint, name: str) -> bool:
    if checkpoint.spec(name).sparse:
        return False
    if recorded := checkpoint.recorded(name):
        return not recorded.parity  # Equal values cancel.
    return all((words == words[0]).all() for words in map(_words, checkpoint.blocks(name)))


def measure(a: Checkpoint, name_a: str, b: Checkpoint, name_b: str, advance: Advance) -> Change:
    if a.recorded(name_a) or b.recorded(name_b):
        return _estimate(a, name_a, b, name_b)
    pairs, locate = _block_pairs(a, name_a, b, name_b)
    tally = _Tally()
    for x, y in pairs:
        tally.add(x, y)
        advance(len(x))
    shape = a.spec(name_a).shape
    index = None
    if tally.first is not None:
        index = unravel(locate(tally.first), shape)
    if not tally.numeric:
        return Change(tally.differing, 0, None, None, None, index, cast=False)
    relative = tally.distance / tally.norm if 0 < tally.norm < math.inf else None
    cast = a.spec(name_a).dtype != b.spec(name_b).dtype and tally.cast
    return Change(
        tally.differing, tally.non_finite, tally.distance, relative, tally.largest, index, cast
    )


def _estimate(a: Checkpoint, name_a: str, b: Checkpoint, name_b: str) -> Change:
    """From fingerprints. The side that has values is cast to the manifest's dtype."""
    spec_a, spec_b = a.spec(name_a), b.spec(name_b)
    spec = spec_a if a.recorded(name_a) else spec_b
    castable = spec_a.dtype != spec_b.dtype and spec_a.floating and spec_b.floating
    cast = spec.dtype if castable else None
    x, y = a.fingerprint(name_a, cast), b.fingerprint(name_b, cast)
    if x == y:
        return Change(None, 0, None, None, None, None, cast=bool(cast))
    index = differing_element(x, y, spec)
    count = None if index is None else 1
    if not (x.finite and y.finite):
        return Change(count, int(x.finite != y.finite), None, None, None, index, cast=False)
    relative = x.distance(y) / x.norm() if x.norm() else None
    return Change(count, 0, x.distance(y), relative, None, index, cast=False)


@dataclass
class _Tally:
    """Running totals over the blocks of two tensors."""

    seen: int = 0
    differing: int = 0
    non_finite: int = 0
    first: int | None = None
    distance: float = 0.0
    norm: float = 0.0
    largest: float = 0.0
    numeric: bool = True
    cast: bool = True

    def add(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.numeric = _is_numeric(x.dtype) and _is_numeric(y.dtype)
        if x.dtype == y.dtype:
            differs = (_words(x) != _words(y)).any(dim=1)
            self.cast = self.cast and not differs.any()
        elif self.numeric:
            differs = ~_equal_values(x, y)
            self.cast = self.cast and _is_cast(x, y)
        else:
            differs = torch.ones_like(x, dtype=torch.bool)
        count = int(differs.count_nonzero())
        if count and self.first is None:
            self.first = self.seen + int(differs.view(torch.uint8).argmax())
        self.seen += len(x)
        self.differing += count
        if self.numeric:
            self._add_sizes(x, y, differs if count else None)

    def _add_sizes(self, x: torch.Tensor, y: torch.Tensor, differs: torch.Tensor | None) -> None:
        wide_x = _widen(x)
        self.norm = math.hypot(self.norm, _norm(wide_x.abs().nan_to_num_(0.0, 0.0))[0])
        if differs is None:
            return
        wide_y = _widen(y)
        wide_integers = x.dtype == y.dtype and x.dtype in _WIDE_INTEGERS
        gaps = (_exact_gaps(x, y) if wide_integers else wide_x - wide_y).abs()
        if not math.isfinite(gaps.max()):
            non_finite = ~(wide_x.isfinite() & wide_y.isfinite())
            self.non_finite += int((non_finite & differs).count_nonzero())
            gaps.masked_fill_(non_finite, 0.0)
        distance, largest = _norm(gaps)
        self.distance = math.hypot(self.distance, distance)
        self.largest = max(self.largest, largest)


def _block_pairs(
    a: Checkpoint, name_a: str, b: Checkpoint, name_b: str
) -> tuple[BlockPairs, Callable[[int], int]]:
    """Blocks of equal length, and a map from a position among them to a flat index."""
    if not (a.spec(name_a).sparse and b.spec(name_b).sparse):
        return _in_step(a.blocks(name_a), b.blocks(name_b)), int
    # Two sparse tensors may be far too large to make dense: take the places that either fills.
    filled = [_filled(a.load(name_a)), _filled(b.load(name_b))]
    places = torch.cat([flat for flat, _ in filled]).unique()
    x, y = (
        values.new_zeros(len(places)).index_put_((torch.searchsorted(places, flat),), values)
        for flat, values in filled
    )
    return _in_step(split_blocks(x), split_blocks(y)), lambda position: int(places[position])


def _filled(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The flat indices and the values of the elements that a sparse tensor stores."""
    coo = sparse.to_sparse_coo().coalesce()
    indices = coo.indices()
    strides = indices.new_tensor(row_major_strides(tuple(coo.shape))[: coo.sparse_dim()])
    within = torch.arange(math.prod(coo.shape[coo.sparse_dim() :]), device="cpu")
    flat = (indices * strides[:, None]).sum(dim=0)[:, None] + within
    return flat.flatten(), coo.values().flatten()


def _in_step(xs: Iterable[torch.Tensor], ys: Iterator[torch.Tensor]) -> BlockPairs:
    """Each format cuts its blocks at other places."""
    y = None
    for x in xs:
        while len(x):
            if y is None or not len(y):
                y = next(ys)
            length = min(len(x), len(y))
            yield x[:length], y[:length]
            x, y = x[length:], y[length:]


def _words(block: torch.Tensor) -> torch.Tensor:
    """Each element's bits, as a row of integers: NaN then equals itself, and -0.0 is not 0.0."""
    return block.view(_WORDS[min(block.itemsize, 8)]).view(len(block), -1)


def _is_numeric(dtype: torch.dtype) -> bool:
    try:
        _widen(torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype))
    except (RuntimeError, NotImplementedError):
        return False
    return True


def _widen(block: torch.Tensor) -> torch.Tensor:
    return block.to(torch.complex128 if block.is_complex() else torch.float64)


def _equal_values(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, y = _widen(x), _widen(y)
    return (x == y) | (x.isnan() & y.isnan())


def _is_cast(x: torch.Tensor, y: torch.Tensor) -> bool:
    return any(
        _equal_values(source.to(target.dtype), target).all()
        for source, target in ((x, y), (y, x))
        if target.is_complex() or not source.is_complex()
    )


def _exact_gaps(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """In two halves, since float64 cannot tell 2**60 from 2**60 + 1."""

    def halves(block: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        bits = block.view(torch.int64)
        high = bits >> 32
        return high if block.dtype.is_signed else high & 0xFFFFFFFF, bits & 0xFFFFFFFF

    (high_x, low_x), (high_y, low_y) = halves(x), halves(y)
    return (high_x - high_y).double() * 2.0**32 + (low_x - low_y).double()


def _norm(magnitudes: torch.Tensor) -> tuple[float, float]:
    """The 2-norm and the maximum. Scales in place, so that no square overflows or vanishes."""
    largest = float(magnitudes.max())
    if not 0 < largest < math.inf:
        return largest, largest
    return largest * float(torch.linalg.vector_norm(magnitudes.div_(largest))), largest
