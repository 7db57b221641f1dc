"""Reads the gathered copies of a sharded model, and raises alarms between checks."""

import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ddpwatch import fingerprints
from ddpwatch.compat.stacks import UnknownStackError
from ddpwatch.core.context import Stage
from ddpwatch.core.detail import TensorRows, TensorTable, WeightForm, pack_row
from ddpwatch.core.fingerprint import RECORD_BYTES
from ddpwatch.core.ranks import Group
from ddpwatch.core.records import Channel, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.core.text import token
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.fingerprints.spans import Batch
from ddpwatch.layout.shard_planner import PlannedUnit, gathers_unread
from ddpwatch.sampling.gather_readings import CopyReading, CopyRow, SliceReading, faults_of
from ddpwatch.sampling.probe import (
    CheckReadings,
    CheckRequest,
    MidStep,
    Probe,
    ProbeContext,
    ProbeResult,
    Reading,
    Update,
)
from ddpwatch.sampling.selection import fold
from ddpwatch.sampling.unit_watch import UnitWatch, WatchState

_POLL_SECONDS = 0.005
_MISREAD = "the first gather did not hold this rank's shard where ddpwatch expects it"
_UNSEEN = "a checked step made no call of {} that ddpwatch could read, as when gathers are compiled"
_IN_GRAPH = JobWarning(
    WarningCode.GRAPH_HIDES_GATHERS,
    "the gathers are replayed from a CUDA graph, where ddpwatch cannot read them. The shards are "
    "still checked for NaN and Inf, for unequal hyperparameters and step counts, and against any "
    "replicas. A stale or corrupted gather goes unseen",
)

_Row = tuple[CopyRow, Batch, int]
"""A gathered tensor, the fingerprints that were taken with it, and its position among them."""


@dataclass(frozen=True)
class _Alarm(ProbeResult):
    """Faults that a rank has found between two checks."""

    slices: Sequence[SliceReading]

    def add_to(self, check: CheckReadings) -> None:
        check.faults += faults_of(self.slices)


@dataclass(frozen=True)
class _GatherResult(ProbeResult):
    """What the units have read for one check."""

    before_step: Sequence[CopyReading]
    """The weights as they were before the step's own all-gather made them equal."""
    copies: Sequence[CopyReading] | None = ()
    """None if the check was not foreseen, or follows no pass."""
    slices: Sequence[SliceReading] = ()
    counts: Mapping[Group, int] = field(default_factory=dict)
    """How many gathers each shard group has made since attach."""
    obstacle: str | None = None
    """Why some gathers could not be read."""
    if_misread: str | None = None
    """The obstacle, should one of `slices` be misread. A GPU may not have delivered them yet."""
    replayed: bool = False
    """A CUDA graph has made passes of this step."""

    def done(self) -> bool:
        copies = all(each.read.done() for each in self.copies or ())
        return copies and all(each.done() for each in self.slices)

    def add_to(self, check: CheckReadings) -> None:
        misread = any(each.is_misread() for each in self.slices)
        copies, by_group = (
            () if misread else self.copies,
            defaultdict[Group, list[_Row]](list),
        )
        for copy in (*(copies or ()), *self.before_step):
            batch = copy.read.result()
            rows = ((row, batch, at) for at, row in enumerate(copy.rows))
            by_group[copy.group] += (row for row in rows if row[2] not in batch.unreadable)
        for group in check.compared.layout.shard_groups:
            # Ranks may reach their units in any order.
            by_group[group].sort(key=lambda row: row[0].key)
            check.readings += _readings(group, by_group[group], self.counts.get(group, 0))
        read = itertools.chain(*by_group.values())
        hashes = {row.name: batch.hashes[at] for row, batch, at in read}
        check.gathered = None if copies is None else hashes
        check.faults += faults_of(self.slices)
        check.non_finite_early = any(each.has_non_finite_shard() for each in self.slices)
        gathered = (each.tensor for each in check.compared.layout.shards if each.gatherers)
        if self.replayed and any(each.trainable and each.name not in hashes for each in gathered):
            check.warnings.append(_IN_GRAPH)
        if obstacle := self.if_misread if misread else self.obstacle:
            check.warnings.append(
                JobWarning(WarningCode.NOT_FULLY_CHECKED, gathers_unread(obstacle))
            )


def _readings(group: Group, rows: Sequence[_Row], gathers: int) -> list[Reading]:
    keys = token("\0".join(row.key for row, *_ in rows)) | 1 if rows else 0
    weights = fold([gathers, *(batch.hashes[at] for _, batch, at in rows)])
    return [
        Reading(group, Channel.TENSORS, keys),
        Reading(group, Channel.WEIGHTS, weights, tensors=functools.partial(_pack, rows)),
        Reading(group, Channel.GATHERS, gathers),
    ]


def _pack(rows: Sequence[_Row]) -> TensorRows:
    forms: dict[tuple[tuple[int, ...], str], int] = {}
    packed = [
        pack_row(
            forms.setdefault((row.shape, row.dtype), len(forms)),
            (batch.hashes[at], 0, 0),
            batch.records[at * RECORD_BYTES : (at + 1) * RECORD_BYTES],
            b"",
        )
        for row, batch, at in rows
    ]
    table = TensorTable(
        tuple(row.key for row, *_ in rows),
        tuple(row.name for row, *_ in rows),
        tuple(WeightForm(Kind.PARAMETER, *form, SyncMechanism.WRAPPER) for form in forms),
    )
    return TensorRows(table, packed, sum(map(len, packed)))


class GatherProbe(Probe):
    """Watches every unit's gathers. Those of a backward pass run on autograd's thread."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        assert context.diagnostics
        self._shared, self._counter = WatchState(context.diagnostics), context.counter
        self._watches: dict[object, UnitWatch] = {}
        self._units: Sequence[PlannedUnit] = ()
        self._alarmed = self._closed = False
        self._stood_down: str | None = None
        """Why no gather is watched any more."""

    @classmethod
    def applies(cls, context: ProbeContext) -> bool:
        return context.diagnostics is not None

    def take(self, request: CheckRequest) -> ProbeResult | None:
        if not request.live.layout.shard_groups:
            return None
        before_step = [copy for inputs in request.inputs for copy in inputs.copies]
        if misread := next((w for w in self._watches.values() if w.is_misread()), None):
            self._stand_down(_explain(misread.planned, _MISREAD))
        if self._stood_down:
            return _GatherResult(before_step, obstacle=self._stood_down)
        shared, counts = self._shared, Counter[Group]()
        for watch in self._watches.values():
            counts[watch.planned.group] += watch.gathers
        self._alarmed = False
        # A script may attach between its first backward pass and its first step.
        foreseen = shared.armed and (shared.step > 1 or bool(shared.copies))
        copies = list(shared.copies) if foreseen and not request.between_steps else None
        if_misread = _explain(self._units[0], _MISREAD) if self._units else None
        replayed = copies is not None and self._counter.passes_replayed
        obstacle, slices = (
            self._take_obstacle(unseen=copies == [] and not replayed),
            self._take_slices(),
        )
        return _GatherResult(before_step, copies, slices, counts, obstacle, if_misread, replayed)

    def take_alarm(self, seconds: float = 0.0) -> tuple[int, ProbeResult] | None:
        """It gives one alarm at most between two checks. Later faults go with the next check."""
        if not (unjudged := self._shared.unjudged):
            return None
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(
            r.done() for w in unjudged for r in w.readings
        ):
            time.sleep(_POLL_SECONDS)  # A CUDA call could hang.
        for watch in list(unjudged):
            watch.judge()
            if not watch.readings:
                unjudged.discard(watch)
            if watch.faulty and not self._alarmed:
                return self._alarm()
        return None

    def after_update(self, update: Update, *, final: bool) -> None:
        shared = self._shared
        shared.updates += 1
        for watch in self._watches.values():
            watch.note_update()
        # If no other optimizer follows, the next pass is the next step's, which may be checked.
        if not update.ends_step and self._counter.schedule.regular(self._counter.steps + 2):
            shared.armed = True
            shared.round += 1

    def begin_step(self, *, checked: bool) -> None:
        shared = self._shared
        shared.step, shared.armed, shared.representative = self._counter.steps + 1, checked, None
        shared.copies.clear()
        shared.round += 1

    def on_layout(self) -> None:
        self._follow(self.context.tracker.units)
        self.follows_steps = bool(self._watches)

    def on_mid_step_attach(self, mid_step: MidStep) -> None:
        if self._watches and mid_step.after_backward:  # This step's gathers are over.
            self.begin_step(checked=False)
            self._counter.schedule.first_steps = 2

    def on_missed_step(self) -> None:
        self._shared.step = self._counter.steps + 1

    def on_raise(self) -> None:
        self._alarmed = False  # The next fault is to raise at once too.
        for watch in self._watches.values():
            watch.faulty = None

    def close(self) -> None:
        self._follow([])
        self._closed = True

    def _follow(self, units: Sequence[PlannedUnit]) -> None:
        if units is self._units or self._closed:
            return
        self._units, planned = units, {each.unit.key: each for each in units}
        for key in self._watches.keys() - planned.keys():
            self._watches.pop(key).close()
        for key, each in planned.items():
            if key in self._watches:
                self._watches[key].planned = each
                continue
            try:
                fingerprints.prepare([each.unit.device])  # Its first use waits for the device.
                self._watches[key] = UnitWatch(each, self._shared)
            except Exception as error:
                self._shared.diagnostics.fault(Stage.LAYOUT, error, "cannot watch the gathers")
                return self._stand_down(each.stack.explain(error))

    def _stand_down(self, reason: str) -> None:
        """Stops watching all units, since they are read by the same code."""
        self.close()
        self._stood_down = reason
        self._shared.unjudged.clear()

    def _take_obstacle(self, *, unseen: bool) -> str | None:
        obstacles = [watch.take_obstacle() for watch in self._watches.values()]
        # A step may rightly leave out some units, or a frozen model, but not all that it trains.
        for planned in self._units if unseen else ():
            if any(shard.tensor.trainable for shard in planned.shards.values()):
                obstacles.append(_explain(planned, _UNSEEN.format(planned.unit.methods[0])))
                break
        return next(filter(None, obstacles), None)

    def _alarm(self) -> tuple[int, ProbeResult]:
        found: list[SliceReading] = []
        for watch in self._watches.values():
            watch.judge()
            found += filter(None, [watch.faulty])
            watch.faulty = None
        self._alarmed = True
        return max([self._counter.steps, *(reading.step for reading in found)]), _Alarm(found)

    def _take_slices(self) -> list[SliceReading]:
        slices: list[SliceReading] = []
        for watch in self._watches.values():
            slices += filter(None, [watch.faulty, *watch.readings])
            watch.faulty, watch.readings = None, []
        self._shared.unjudged.clear()
        return slices


def _explain(planned: PlannedUnit, problem: str) -> str:
    return planned.stack.explain(UnknownStackError(problem))
