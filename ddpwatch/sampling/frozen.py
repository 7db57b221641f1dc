"""Compares each frozen shard with an earlier fingerprint of itself, since it has no replica.

Trainable shards are not compared in this way. A clamp through `.data` can look like a flipped bit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.core.fingerprint import Fingerprint, relative_distance, unravel
from ddpwatch.core.report import MIN_ELEMENTS, Cause
from ddpwatch.core.shard_faults import FaultyTensor, ShardFault
from ddpwatch.fingerprints import Pending
from ddpwatch.layout import LiveTensors, ShardInfo

_ITEM_SIZES = (1, 2, 4, 8, 16)
_MAX_FLIPPED_BITS = 2
_ROUNDED_BITS = 16
"""Repeated rounding can reach so many of an element's lowest bits: in 16 bits, all of them."""


class Baseline(NamedTuple):
    """Where a frozen shard's first fingerprint is."""

    read: Pending
    position: int


class FrozenHistory(NamedTuple):
    """What one check compares the frozen shards with."""

    baselines: Mapping[str, Baseline]
    """By name. Those that the script has written to since the last check are left out."""
    written: bool
    """There are such shards."""


class FrozenBaselines:
    """The training thread keeps them, so that periodic and blocking checks share them."""

    def __init__(self) -> None:
        self._baselines: dict[str, Baseline] = {}
        self._settled = False
        self._marks: Mapping[str, object] = {}

    def advance(self, live: LiveTensors, read: Pending, *, trained: bool) -> FrozenHistory:
        """Returns those from before this check. A script may load weights until its first step."""
        pairs = zip(live.layout.shards, live.shard_parameters, strict=True)
        lone = [(shard.tensor, each) for shard, each in pairs if not shard.tensor.replications]
        before = self._marks
        self._marks = {info.name: _writes_to(each) for info, each in lone if not info.trainable}
        written = {name for name, now in self._marks.items() if before.get(name, now) != now}
        earlier = {name: each for name, each in self._baselines.items() if name not in written}
        kept = earlier if self._settled else {}
        self._baselines = {
            info.name: kept.get(info.name) or Baseline(read, position)
            for position, (info, _) in enumerate(lone)
            if not info.trainable
        }
        self._settled |= trained
        return FrozenHistory(earlier, bool(written))


def _writes_to(parameter: Tensor) -> object:
    """It changes with each write except one through `.data`, and if the parameter is replaced."""
    tensors = parameter, internals.local_tensor(parameter)
    return id(parameter), [internals.version_of(t) for t in tensors if not t.is_inference()]


def flipped_elements(
    shards: Sequence[ShardInfo], read: Pending, history: FrozenHistory
) -> Iterator[ShardFault]:
    """Only one or two flipped bits of one element count. Any other change is the script's."""
    now, flips, others = read.result(), list[_Flip](), history.written
    for position, shard in enumerate(shards):
        baseline = history.baselines.get(shard.tensor.name)
        if shard.tensor.trainable or baseline is None:
            continue
        then = baseline.read.result()
        if then.hashes[baseline.position] != now.hashes[position]:
            flip = _flip(shard, then[baseline.position], now[position])
            flips += filter(None, [flip])
            others |= flip is None
    for flip in flips:
        # A moving average or a merged adapter may round a single element of a tensor.
        if not (flip.may_be_rounding and (others or len(flips) > 1)):
            group = flip.shard.gatherers or flip.shard.holders
            yield ShardFault(Cause.SINGLE_ELEMENT, group.key, (flip.tensor,), 1)


class _Flip(NamedTuple):
    """A change of one or two bits in one element of a shard."""

    shard: ShardInfo
    tensor: FaultyTensor
    may_be_rounding: bool


def _flip(shard: ShardInfo, before: Fingerprint | None, after: Fingerprint | None) -> _Flip | None:
    info, elements = shard.tensor, math.prod(shard.tensor.shape)
    if not (before and after) or elements < MIN_ELEMENTS or info.dtype == "bool":
        return None
    itemsize = info.packing.itemsize if info.packing else info.nbytes // elements
    flat = before.locate(after, itemsize) if itemsize in _ITEM_SIZES else None
    bits = before.parity ^ after.parity
    if flat is None or flat >= elements or bits.bit_count() > _MAX_FLIPPED_BITS:
        return None
    index, drift = unravel(flat, info.shape), relative_distance(before, [after])
    measurable = math.isfinite(drift) and not (info.packing and info.packing.encoded)
    whole = shard.spec.in_whole(index) if shard.spec else None
    highest_bit = (bits.bit_length() - 1) % (8 * itemsize)
    tensor = FaultyTensor(info.name, drift if measurable else None, index, whole)
    return _Flip(shard, tensor, may_be_rounding=highest_bit < _ROUNDED_BITS)
