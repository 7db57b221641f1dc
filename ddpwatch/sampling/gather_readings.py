"""Fingerprints a gathered unit. Nothing here waits for a device, or keeps a tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.core.boxes import Box
from ddpwatch.core.fingerprint import relative_distance, unravel
from ddpwatch.core.ranks import Group
from ddpwatch.core.records import BEFORE_STEP, FaultyTensor, Reuse, ShardFault, UnitInfo
from ddpwatch.core.report import Cause
from ddpwatch.core.text import dtype_name
from ddpwatch.fingerprints import Pending
from ddpwatch.fingerprints.plain import PLAIN_TYPES
from ddpwatch.layout import ShardInfo
from ddpwatch.layout.adapter import GatheredTensor
from ddpwatch.layout.shards import ShardSpec

MAX_FAULTY_TENSORS = 8

Gathered = Sequence[tuple[ShardInfo, GatheredTensor]]


class CopyRow(NamedTuple):
    """One tensor of a gathered copy."""

    key: str
    """It names the gather too, so ranks that read different gathers are never compared."""
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class CopyReading:
    """A whole gathered copy, to be compared across the ranks that gathered it."""

    group: Group
    rows: list[CopyRow]
    read: Pending


def read_copy(gathered: Gathered, group: Group, label: str) -> CopyReading:
    rows, tensors = [], []
    for shard, each in gathered:
        for number, part in enumerate(each.parts):
            name, dtype = shard.tensor.name, dtype_name(part.dtype)
            key = BEFORE_STEP * (each.outdated is not None) + f"{label}:{number}:{name}"
            rows.append(CopyRow(key, name, tuple(part.shape), dtype))
            tensors.append(part)
    return CopyReading(group, rows, fingerprints.start(tensors))


class _SliceRow(NamedTuple):
    """Where this rank's shard lies in a gathered tensor."""

    shard: ShardInfo
    shape: tuple[int, ...]
    start: tuple[int, ...]
    whole: tuple[int, ...]
    itemsize: int
    written: bool
    cast: bool
    outdated: bool | None

    def in_whole(self, flat: int) -> tuple[int, ...] | None:
        if len(self.start) == len(self.whole):
            spec = ShardSpec.of_box(Box(self.start, self.shape), self.whole)
        else:
            spec = ShardSpec.all_of(self.whole).part(self.start[0], self.shape[0])
        return spec.in_whole(unravel(flat, self.shape))


@dataclass(frozen=True)
class SliceReading:
    """This rank's part of a gathered copy, and the shards that it should equal."""

    unit: UnitInfo
    group: int
    step: int
    rows: list[_SliceRow]
    read: Pending
    """For each row, the fingerprint of this rank's slice of the copy, then that of its shard."""
    reuse: Reuse | None
    """None if the copy has just been gathered."""
    baseline: "SliceReading | None"
    """An earlier reading of the same copy."""
    unproven: bool
    """The library's version is untested, and no reading of this unit has been consistent yet."""

    def done(self) -> bool:
        return self.read.done() and (self.baseline is None or self.baseline.read.done())

    def has_non_finite_shard(self) -> bool:
        shards = (at // 2 for at in self.read.result().non_finite if at % 2)
        return any(self.rows[place].shard.tensor.holds_numbers for place in shards)

    def is_consistent(self) -> bool:
        """Whether each slice equals its shard, which shows that the unit is read correctly."""
        hashes = self.read.result().hashes
        return any(hashes) and hashes[::2] == hashes[1::2]

    def is_misread(self) -> bool:
        """Whether it shows a fault, for which a change in the library is the likelier cause."""
        return self.unproven and bool(self._faulty_places())

    def fault(self) -> ShardFault | None:
        if self.unproven or not (places := self._faulty_places()):
            return None
        tensors = tuple(map(self._measured, places[:MAX_FAULTY_TENSORS]))
        cause = Cause.STALE_GATHERED_WEIGHTS if self.reuse else Cause.GATHER_CORRUPTED
        step = self.step if self.reuse else None
        return ShardFault(cause, self.group, tensors, len(places), self.unit, step, self.reuse)

    def _faulty_places(self) -> list[int]:
        batch = self.read.result()
        hashes, broken = batch.hashes, {at for at in batch.non_finite if self.rows[at // 2].cast}
        differing = [
            place
            for place, (own_slice, shard) in enumerate(zip(hashes[::2], hashes[1::2], strict=True))
            # Two casts of a NaN need not give the same bits.
            if own_slice != shard
            and own_slice
            and shard
            and not {2 * place, 2 * place + 1} <= broken
        ]
        if differing and self.reuse:
            return self._stale(differing, self.reuse)
        return [place for place in differing if self.rows[place].outdated is None]

    def _stale(self, differing: list[int], reuse: Reuse) -> list[int]:
        """A script may also write to the copy, as it does to merge an adapter for generation."""
        if self.baseline:
            then, now = self.baseline._current_shards(), self.read.result().hashes[1::2]
            names = ((place, self.rows[place].shard.tensor.name) for place in differing)
            return [place for place, name in names if then.get(name, now[place]) != now[place]]
        unwritten = [place for place in differing if not self.rows[place].written]
        if any(row.outdated is not None for row in self.rows):
            return [place for place in unwritten if self.rows[place].outdated]
        if reuse.stepped and any(self.rows[place].shard.tensor.trainable for place in unwritten):
            return unwritten
        return unwritten if len(unwritten) > max(len(self.rows) // 2, 1) else []

    def _current_shards(self) -> Mapping[str, int | None]:
        """By name, the shards' hashes. None where the copy was stale already."""
        stale, hashes = self._faulty_places() if self.reuse else (), self.read.result().hashes[1::2]
        names = (row.shard.tensor.name for row in self.rows)
        return {name: None if at in stale else hashes[at] for at, name in enumerate(names)}

    def _measured(self, place: int) -> FaultyTensor:
        row, (own_slice, shard) = self.rows[place], self.read.result()[2 * place : 2 * place + 2]
        assert own_slice and shard
        flat = shard.locate(own_slice, row.itemsize)
        index = None if flat is None else row.in_whole(flat)
        drift = relative_distance(shard, [own_slice])
        return FaultyTensor(row.shard.tensor.name, drift if drift < float("inf") else None, index)


def read_own_slices(gathered: Gathered) -> tuple[list[_SliceRow], Pending]:
    rows, tensors = [], list[Tensor]()
    for shard, (parts, own_slice, own, start, written, outdated) in gathered:
        if own_slice is not None and own is not None and type(own) in PLAIN_TYPES:
            shape, whole = tuple(own_slice.shape), tuple(parts[0].shape)
            cast = own.dtype != own_slice.dtype
            size = own_slice.element_size()
            rows.append(_SliceRow(shard, shape, start, whole, size, written, cast, outdated))
            # An offloaded shard is read on the host: the fingerprint is the same on any device.
            tensors += (own_slice, own.to(own_slice.dtype))
    return rows, fingerprints.start(tensors)


def faults_of(readings: Iterable[SliceReading]) -> Iterator[ShardFault]:
    """Returns the faults that the readings show, counting each cause once for each unit."""
    firsts: dict[object, ShardFault] = {}
    for reading in readings:
        if fault := reading.fault():
            firsts.setdefault((fault.cause, fault.group, fault.unit), fault)
    return merged_faults(firsts.values())


def merged_faults(faults: Iterable[ShardFault]) -> Iterator[ShardFault]:
    """Leaves one fault for each cause and group, so that a rank's message stays small."""
    alike: dict[object, list[ShardFault]] = defaultdict(list)
    for fault in faults:
        alike[fault.cause, fault.group].append(fault)
    return map(_as_one, alike.values())


def _as_one(faults: Sequence[ShardFault]) -> ShardFault:
    first = min(faults, key=lambda fault: fault.step or 0)
    tensors = [tensor for fault in faults for tensor in fault.tensors][:MAX_FAULTY_TENSORS]
    count = sum(fault.count for fault in faults)
    return replace(first, tensors=tuple(tensors), count=count, other_units=len(faults) - 1)
