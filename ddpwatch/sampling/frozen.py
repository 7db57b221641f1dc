"""Compares each frozen shard with an earlier fingerprint of itself, since it has no replica.

Trainable shards are not compared in this way. A clamp through `.data` can look like a flipped bit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ddpwatch.core.fingerprint import relative_distance, unravel
from ddpwatch.core.report import MIN_ELEMENTS, Cause
from ddpwatch.core.shard_faults import FaultyTensor, ShardFault
from ddpwatch.fingerprints import Pending
from ddpwatch.layout import ShardInfo

_ITEM_SIZES = (1, 2, 4, 8, 16)


class Baseline(NamedTuple):
    """Where a frozen shard's first fingerprint is."""

    read: Pending
    position: int


class FrozenBaselines:
    """The training thread keeps them, so that periodic and blocking checks share them."""

    def __init__(self) -> None:
        self._baselines: Mapping[str, Baseline] = {}
        self._settled = False

    def advance(
        self, shards: Sequence[ShardInfo], read: Pending, *, trained: bool
    ) -> Mapping[str, Baseline]:
        """Returns those from before this check. A script may load weights until its first step."""
        earlier = self._baselines
        kept = earlier if self._settled else {}
        self._baselines = {
            shard.tensor.name: kept.get(shard.tensor.name) or Baseline(read, position)
            for position, shard in enumerate(shards)
            if not shard.tensor.trainable
        }
        self._settled |= trained
        return earlier


def flipped_elements(
    shards: Sequence[ShardInfo], read: Pending, baselines: Mapping[str, Baseline]
) -> Iterator[ShardFault]:
    """A shard that has changed in many elements is a teacher's, whose update is no fault."""
    now, singles, teachers = read.result(), [], set()
    for position, shard in enumerate(shards):
        if shard.tensor.trainable or (baseline := baselines.get(shard.tensor.name)) is None:
            continue
        then = baseline.read.result()
        if then.hashes[baseline.position] == now.hashes[position]:
            continue
        before, after = then[baseline.position], now[position]
        elements = math.prod(shard.tensor.shape)
        if not (before and after) or elements < MIN_ELEMENTS:
            continue
        packing = shard.tensor.packing
        itemsize = packing.itemsize if packing else shard.tensor.nbytes // elements
        flat = before.locate(after, itemsize) if itemsize in _ITEM_SIZES else None
        if flat is None or flat >= elements:
            teachers.add(shard.unit)
            continue
        index, drift = unravel(flat, shard.tensor.shape), relative_distance(before, [after])
        measurable = math.isfinite(drift) and not (packing and packing.encoded)
        whole = shard.spec.in_whole(index) if shard.spec else None
        singles.append(
            (shard, FaultyTensor(shard.tensor.name, drift if measurable else None, index, whole))
        )
    for shard, tensor in singles:
        # In 16 bits, a teacher's small update can move just one element of a tensor.
        if shard.unit not in teachers or shard.tensor.dtype in ("float32", "float64"):
            group = shard.gatherers or shard.holders
            yield ShardFault(Cause.SINGLE_ELEMENT, group.key, (tensor,), 1)
