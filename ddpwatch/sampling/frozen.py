"""Compares each frozen shard with an earlier fingerprint of itself, since it has no replica.

Trainable shards are not compared in this way. A clamp through `.data` can look like a flipped bit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ddpwatch.compat import internals
from ddpwatch.core.fingerprint import relative_distance, unravel
from ddpwatch.core.report import MIN_ELEMENTS, Cause
from ddpwatch.core.shard_faults import FaultyTensor, ShardFault
from ddpwatch.fingerprints import Pending
from ddpwatch.layout import LiveTensors, ShardInfo

_ITEM_SIZES = (1, 2, 4, 8, 16)


class Baseline(NamedTuple):
    """Where a frozen shard's first fingerprint is."""

    read: Pending
    position: int


class FrozenHistory(NamedTuple):
    """What one check compares the frozen shards with."""

    baselines: Mapping[str, Baseline]
    """By name."""
    written: bool
    """Several have been written to in place since the last check."""
    after_writes: Mapping[str, Baseline]
    """Of those, at the last check that followed such a write to them."""


class FrozenBaselines:
    """The training thread keeps them, so that periodic and blocking checks share them."""

    def __init__(self) -> None:
        self._baselines: Mapping[str, Baseline] = {}
        self._settled = False
        self._versions: Mapping[int, int] = {}
        self._after_writes: Mapping[str, Baseline] = {}

    def advance(self, live: LiveTensors, read: Pending, *, trained: bool) -> FrozenHistory:
        """Returns those from before this check. A script may load weights until its first step."""
        earlier, before, shards = self._baselines, self._versions, live.layout.lone_shards
        pairs = zip(live.layout.shards, live.shard_parameters, strict=True)
        parameters = [parameter for shard, parameter in pairs if not shard.tensor.replications]
        frozen = (p for p in parameters if not (p.requires_grad or p.is_inference()))
        self._versions = {
            id(p): internals.version_of(p) + internals.version_of(internals.local_tensor(p))
            for p in frozen
        }
        written = {key for key, now in self._versions.items() if before.get(key, now) != now}
        if several := len(written) > 1:
            places = (at for at, parameter in enumerate(parameters) if id(parameter) in written)
            news = {shards[at].tensor.name: Baseline(read, at) for at in places}
            self._after_writes = {**self._after_writes, **news}
        kept = earlier if self._settled else {}
        self._baselines = {
            shard.tensor.name: kept.get(shard.tensor.name) or Baseline(read, position)
            for position, shard in enumerate(shards)
            if not shard.tensor.trainable
        }
        self._settled |= trained
        return FrozenHistory(earlier, several, self._after_writes)


def flipped_elements(
    shards: Sequence[ShardInfo], read: Pending, history: FrozenHistory
) -> Iterator[ShardFault]:
    """A shard that has changed in many elements is a teacher's, whose update is no fault."""
    now, singles, teaching = read.result(), [], history.written
    for position, shard in enumerate(shards):
        baseline = history.baselines.get(shard.tensor.name)
        if shard.tensor.trainable or baseline is None:
            continue
        then = baseline.read.result()
        if then.hashes[baseline.position] == now.hashes[position]:
            continue
        # Merging an adapter and taking it out again may leave one element rounded.
        known = history.after_writes.get(shard.tensor.name)
        if known and known.read.result().hashes[known.position] == now.hashes[position]:
            continue
        before, after = then[baseline.position], now[position]
        elements = math.prod(shard.tensor.shape)
        if not (before and after) or elements < MIN_ELEMENTS:
            continue
        packing = shard.tensor.packing
        itemsize = packing.itemsize if packing else shard.tensor.nbytes // elements
        flat = before.locate(after, itemsize) if itemsize in _ITEM_SIZES else None
        if flat is None or flat >= elements:
            teaching = True
            continue
        index, drift = unravel(flat, shard.tensor.shape), relative_distance(before, [after])
        measurable = math.isfinite(drift) and not (packing and packing.encoded)
        whole = shard.spec.in_whole(index) if shard.spec else None
        singles.append(
            (shard, FaultyTensor(shard.tensor.name, drift if measurable else None, index, whole))
        )
    for shard, tensor in singles:
        # In 16 bits, a teacher's small update can move just one element of a tensor.
        if not (teaching or len(singles) > 1) or shard.tensor.dtype in ("float32", "float64"):
            group = shard.gatherers or shard.holders
            yield ShardFault(Cause.SINGLE_ELEMENT, group.key, (tensor,), 1)
