"""How two tensors differ, and how to measure that one block at a time.

The two sides are called A and B. In `verify`, A is the checkpoint and B is the model.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from ddpwatch.checkpoints.stored import Spec, StoredTensor, row_major_strides, split_blocks
from ddpwatch.core.fingerprint import Fingerprint, unravel
from ddpwatch.core.report import Kind
from ddpwatch.core.text import StrEnum

_Advance = Callable[[int], None]
"""Is told how many more elements have been read."""
_BlockPairs = Iterator[tuple[torch.Tensor, torch.Tensor]]

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDE_INTEGERS = (torch.int64, torch.uint64)


class DifferenceKind(StrEnum):
    """The ways in which a tensor can differ. Only `verify` tells those after VALUES apart."""

    ONLY_IN_A = "only_in_a"
    ONLY_IN_B = "only_in_b"
    SHAPE = "shape"
    DTYPE = "dtype"
    LAYOUT = "layout"
    """One side is sparse, and the other dense."""
    VALUES = "values"
    NO_VALUES = "no_values"
    ROUNDED = "rounded"
    """One side is the other, rounded to a narrower dtype."""
    SWAPPED = "swapped"
    """The model holds what a manifest has under another name."""
    REORDERED = "reordered"
    PIECES = "pieces"
    """The ranks' pieces do not make up one tensor."""
    STALE = "stale"
    """The shard is right, but the copy that FSDP has kept gathered is not."""


@dataclass(frozen=True)
class Change:
    """How far B's values are from A's. None stands for a figure that is not known.

    The distances leave out NaN and Inf. A packed dtype has none, and a manifest gives estimates.
    """

    elements: int
    differing: int | None = None
    first_index: tuple[int, ...] | None = None
    non_finite: int = 0
    distance: float | None = None
    relative: float | None = None
    largest: float | None = None
    cast: bool = False
    """The dtypes differ, and casting one tensor gives the other."""

    @property
    def index(self) -> tuple[int, ...] | None:
        """The index of the differing element, if there is exactly one."""
        return self.first_index if self.differing == 1 else None


@dataclass(frozen=True)
class Difference:
    """One tensor that differs between the two sides."""

    name: str
    how: DifferenceKind
    words: str = ""
    """What a message says about it, beside the figures."""
    change: Change | None = None
    """The figures, or None if the values could not be compared."""
    kind: Kind = Kind.PARAMETER
    """What the tensor is to the model. A checkpoint alone does not tell."""
    held: int = 0
    """The hash of a rank's values, by which `verify` groups the ranks that hold the same."""


def same_bits(a: StoredTensor, b: StoredTensor, advance: _Advance = lambda _: None) -> bool:
    if a.spec != b.spec:
        return False
    if not (a.has_values and b.has_values):
        return a.read_fingerprint() == b.read_fingerprint()
    for x, y in _block_pairs(a, b)[0]:
        if not torch.equal(_words(x), _words(y)):
            return False
        advance(len(x))
    return True


def is_constant(tensor: StoredTensor) -> bool:
    if tensor.spec.sparse:
        return False
    if not tensor.has_values:
        return not tensor.read_fingerprint().parity  # Equal values cancel in the XOR.
    return all((words == words[0]).all() for words in map(_words, tensor.blocks()))


def measure(a: StoredTensor, b: StoredTensor, advance: _Advance = lambda _: None) -> Change:
    """Compares two tensors of one shape. Against a manifest, the other is cast to its dtype."""
    spec, other_dtype = (b if a.has_values else a).spec, a.spec.dtype != b.spec.dtype
    if not (a.has_values and b.has_values):
        cast = spec.dtype if other_dtype and a.spec.floating and b.spec.floating else None
        first, second = a.read_fingerprint(cast), b.read_fingerprint(cast)
        if first == second:
            return Change(spec.numel, cast=bool(cast))
        return estimate(first, second, spec)
    pairs, locate = _block_pairs(a, b)
    tally = _Tally()
    for x, y in pairs:
        tally.add(x, y)
        advance(len(x))
    index = None if tally.first is None else unravel(locate(tally.first), spec.shape)
    if not tally.numeric:
        return Change(spec.numel, tally.differing, index)
    return Change(
        spec.numel,
        tally.differing,
        index,
        tally.non_finite,
        tally.distance,
        relative=tally.distance / tally.norm if 0 < tally.norm < math.inf else None,
        largest=tally.largest,
        cast=other_dtype and tally.cast,
    )


def estimate(a: Fingerprint, b: Fingerprint, spec: Spec) -> Change:
    """Compares two unequal fingerprints. They give a count only if one element differs."""
    flat = a.locate(b, a.nbytes // spec.numel) if spec.numel and not spec.sparse else None
    count, index = (None, None) if flat is None else (1, unravel(flat, spec.shape))
    if not (a.finite and b.finite):
        return Change(spec.numel, count, index, non_finite=int(a.finite != b.finite))
    relative = a.distance(b) / a.norm() if a.norm() else None
    return Change(spec.numel, count, index, distance=a.distance(b), relative=relative)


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


def _block_pairs(a: StoredTensor, b: StoredTensor) -> tuple[_BlockPairs, Callable[[int], int]]:
    """Returns blocks of equal length, and a map from a position among them to a flat index."""
    if not (a.spec.sparse and b.spec.sparse):
        return _zip_blocks(a.blocks(), b.blocks()), int
    # Two sparse tensors may be far too large to make dense: take the places that either fills.
    filled = [_filled(a.load()), _filled(b.load())]
    places = torch.cat([flat for flat, _ in filled]).unique()
    x, y = (
        values.new_zeros(len(places)).index_put_((torch.searchsorted(places, flat),), values)
        for flat, values in filled
    )
    return _zip_blocks(split_blocks(x), split_blocks(y)), lambda position: int(places[position])


def _filled(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the flat indices and the values of the elements that a sparse tensor stores."""
    coo = sparse.to_sparse_coo().coalesce()
    indices = coo.indices()
    strides = indices.new_tensor(row_major_strides(tuple(coo.shape))[: coo.sparse_dim()])
    within = torch.arange(math.prod(coo.shape[coo.sparse_dim() :]), device="cpu")
    flat = (indices * strides[:, None]).sum(dim=0)[:, None] + within
    return flat.flatten(), coo.values().flatten()


def _zip_blocks(xs: Iterable[torch.Tensor], ys: Iterator[torch.Tensor]) -> _BlockPairs:
    """Yields pairs of equal length, though each format cuts its blocks at other places."""
    y = None
    for x in xs:
        while len(x):
            if y is None or not len(y):
                y = next(ys)
            length = min(len(x), len(y))
            yield x[:length], y[:length]
            x, y = x[length:], y[length:]


def _words(block: torch.Tensor) -> torch.Tensor:
    """Views each element as a row of integers, so that NaN equals itself and -0.0 is not 0.0."""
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
    """Subtracts 64-bit integers in two halves, since float64 cannot tell 2**60 from 2**60 + 1."""

    def halves(block: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        bits = block.view(torch.int64)
        high = bits >> 32
        return high if block.dtype.is_signed else high & 0xFFFFFFFF, bits & 0xFFFFFFFF

    (high_x, low_x), (high_y, low_y) = halves(x), halves(y)
    return (high_x - high_y).double() * 2.0**32 + (low_x - low_y).double()


def _norm(magnitudes: torch.Tensor) -> tuple[float, float]:
    """Returns the 2-norm and the maximum. It scales in place, so no square over- or underflows."""
    largest = float(magnitudes.max())
    if not 0 < largest < math.inf:
        return largest, largest
    return largest * float(torch.linalg.vector_norm(magnitudes.div_(largest))), largest
