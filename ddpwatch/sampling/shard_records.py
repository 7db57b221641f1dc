"""Makes the records of a snapshot's shards: a digest and a detail for each shard group."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import (
    DetailHeader,
    NamedValue,
    ShardSettings,
    WeightForm,
    pack_detail,
    pack_row,
)
from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.records import Digest, GroupInfo, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.core.shard_faults import ShardFault
from ddpwatch.core.step_history import StepHistory
from ddpwatch.core.sums import RECORD_BYTES
from ddpwatch.core.warnings import SHARDS_ONLY, JobWarning
from ddpwatch.fingerprints import Batch
from ddpwatch.layout import TensorInfo
from ddpwatch.sampling.frozen import flipped_elements
from ddpwatch.sampling.gather_readings import MAX_FAULTY_TENSORS, CopyRow, SlotReading
from ddpwatch.sampling.selection import fold, token
from ddpwatch.sampling.snapshot import ShardReadings, Snapshot, Values
from ddpwatch.sampling.step_inputs import named_values

_Row = tuple[CopyRow, Batch, int]


class ShardRecords:
    """What one rank has to say about its shards at one check."""

    def __init__(self, snapshot: Snapshot, readings: ShardReadings) -> None:
        self._snapshot, self._layout, self._readings = snapshot, snapshot.layout, readings
        gathers = readings.gathers
        self._slots = gathers.slots if gathers else ()
        self._rows: dict[ReplicaGroup, list[_Row]] = defaultdict(list)
        before_step = (copy for inputs in snapshot.inputs for copy in inputs.copies)
        for copy in (*((gathers and gathers.copies) or ()), *before_step):
            batch = copy.read.result()
            rows = ((row, batch, at) for at, row in enumerate(copy.rows))
            self._rows[copy.group] += (row for row in rows if row[2] not in batch.unreadable)
        for rows_of_group in self._rows.values():  # Ranks may reach their units in any order.
            rows_of_group.sort(key=lambda row: row[0].key)

    @property
    def gathered(self) -> frozenset[str] | None:
        """The names of those whose gathered copies were read. None if that was not tried."""
        if (gathers := self._readings.gathers) is None or gathers.copies is None:
            return None if gathers else frozenset()
        return frozenset(row.name for rows in self._rows.values() for row, *_ in rows)

    def groups(self) -> Iterator[GroupInfo]:
        layout = self._layout
        for group in layout.shard_groups:
            by_collectives = group in layout.by_collectives
            yield GroupInfo(group.key, group.ranks, by_collectives, len(layout.shards), True)

    def digests(self) -> Iterator[Digest]:
        gathers = self._readings.gathers
        for group in self._layout.shard_groups:
            rows, count = self._rows.get(group, ()), gathers.counts.get(group) if gathers else 0
            keys = token("\0".join(row.key for row, *_ in rows), 4) | 1 if rows else 0
            weights = fold([count or 0, *(batch.hashes[at] for _, batch, at in rows)])
            settings = sum(map(_token_of, self._settings.get(group, ()))) % 2**32
            yield Digest(keys, weights, count or 0, settings)

    def detail(self, key: int, history: StepHistory | None) -> bytearray:
        group = next(group for group in self._layout.shard_groups if group.key == key)
        rows, forms = self._rows.get(group, []), dict[tuple[tuple[int, ...], str], int]()
        packed = [
            pack_row(
                forms.setdefault((row.shape, row.dtype), len(forms)),
                (batch.hashes[at], 0, 0),
                batch.records[at * RECORD_BYTES : (at + 1) * RECORD_BYTES],
                b"",
            )
            for row, batch, at in rows
        ]
        header = DetailHeader(
            tuple(row.key for row, *_ in rows),
            tuple(row.name for row, *_ in rows),
            tuple(WeightForm(Kind.PARAMETER, *form, SyncMechanism.WRAPPER) for form in forms),
            shards=tuple(self._settings.get(group, ())),
            history=history,
        )
        return pack_detail(header, packed, sum(map(len, packed)))

    def non_finite(self) -> list[tuple[TensorInfo, int]]:
        """Each with its hash."""
        shards, batch = self._layout.lone_shards, self._readings.weights.result()
        return [(shards[at].tensor, batch.hashes[at]) for at in batch.non_finite]

    def non_finite_early(self) -> bool:
        return any(reading.has_non_finite_shard() for reading in self._slots)

    def faults(self) -> tuple[ShardFault, ...]:
        readings = self._readings
        flipped = flipped_elements(self._layout.lone_shards, readings.weights, readings.frozen)
        return (*faults_of(self._slots), *_merged(flipped))

    def trained_hashes(self) -> list[int]:
        """Of the whole model, if it was gathered: one rank's shards may rightly stand still."""
        trained = {each.tensor.name for each in self._layout.lone_shards if each.tensor.trainable}
        rows = (row for rows in self._rows.values() for row in rows)
        whole = {row.name: batch.hashes[at] for row, batch, at in rows if row.name in trained}
        own = zip(self._layout.lone_shards, self._readings.weights.result().hashes, strict=True)
        local = [value for shard, value in own if shard.tensor.name in whole]
        return [*sorted(whole.values()), *local]

    def note(self) -> Iterator[JobWarning]:
        """For a check between two steps: what it could do without a gather."""
        lone = self._layout.lone_shards
        if any(shard.gatherers for shard in lone):
            done = ["NaN and Inf"]
            done += ["unequal hyperparameters and step counts"] * bool(self._settings)
            if any(shard.tensor.name in self._readings.frozen.baselines for shard in lone):
                done.append("a changed element where they are frozen")
            yield JobWarning(
                SHARDS_ONLY,
                f"the shards were checked for {', for '.join(done)}. Their values were not "
                "compared: that takes a gather, which only a monitor's periodic checks see",
            )

    @functools.cached_property
    def _settings(self) -> dict[ReplicaGroup, list[ShardSettings]]:
        """By the holders. Tensors that are updated alike share one entry."""
        found: dict[ReplicaGroup, list[ShardSettings]] = defaultdict(list)
        for inputs in self._snapshot.inputs:
            if inputs.shards is None:
                continue
            values: dict[int, list[NamedValue]] = defaultdict(list)
            for number, name, value, text in named_values(inputs.hyperparameters):
                named = NamedValue(f"{inputs.groups[number]}.{name}", value, text)
                values[number] += [named] * hyperparameters.matters(named)
            steps = _by_owner(inputs.shards.steps)
            alike: dict[tuple[ReplicaGroup, int, NamedValue | None, bool], list[str]] = {}
            for at, number in inputs.shards.groups.items():
                shard = self._layout.shards[at]
                key = shard.holders, number, steps.get(at), bool(shard.tensor.replications)
                alike.setdefault(key, []).append(shard.tensor.name)
            for (holders, number, step, replicated), names in alike.items():
                settings = ShardSettings(tuple(names), tuple(values[number]), step, replicated)
                found[holders].append(settings)
            steps = _by_owner(inputs.shards.group_steps)
            for number, name in enumerate(inputs.groups):
                if owners := self._layout.partitioned_groups.get(name):
                    settings = ShardSettings(
                        (name,), tuple(values[number]), steps.get(number), False
                    )
                    found[owners].append(settings)
        return dict(found)


def _by_owner(values: Values) -> dict[int, NamedValue]:
    return {at: NamedValue(name, value, text) for at, name, value, text in named_values(values)}


def faults_of(readings: Iterable[SlotReading]) -> Iterator[ShardFault]:
    """A unit that was read several times gives each cause once."""
    firsts: dict[object, ShardFault] = {}
    for reading in readings:
        if fault := reading.fault():
            firsts.setdefault((fault.cause, fault.group, fault.unit), fault)
    return _merged(firsts.values())


def _merged(faults: Iterable[ShardFault]) -> Iterator[ShardFault]:
    """One for each cause and group, so that a rank's message stays small."""
    alike: dict[object, list[ShardFault]] = defaultdict(list)
    for fault in faults:
        alike[fault.cause, fault.group].append(fault)
    return map(_as_one, alike.values())


def _as_one(faults: Sequence[ShardFault]) -> ShardFault:
    first = min(faults, key=lambda fault: fault.step or 0)
    tensors = [tensor for fault in faults for tensor in fault.tensors][:MAX_FAULTY_TENSORS]
    count = sum(fault.count for fault in faults)
    return replace(first, tensors=tuple(tensors), count=count, other_units=len(faults) - 1)


def _token_of(settings: ShardSettings) -> int:
    values = (*settings.hyperparameters, *filter(None, [settings.step]))
    texts = sorted(f"{named.name}={hyperparameters.comparable(named)}" for named in values)
    return token("\0".join([*sorted(settings.tensors), *texts]), 4)
