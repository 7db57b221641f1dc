"""Watches the gathers of all of a model's units, and hands their readings to checks and alarms."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ddpwatch import fingerprints
from ddpwatch.compat.stacks import UnknownStackError
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.layout.shard_planner import PlannedUnit, gathers_unread
from ddpwatch.sampling.gather_readings import CopyReading, SlotReading
from ddpwatch.sampling.unit_watch import Progress, UnitWatch

_POLL_SECONDS = 0.005
_MISREAD = "the first gather did not hold this rank's shard where ddpwatch expects it"
_UNSEEN = (
    "a checked step made no call of {} that ddpwatch could read, as when gathers are compiled or "
    "replayed from a CUDA graph"
)


@dataclass(frozen=True)
class GatherReadings:
    """What the units have read for one check."""

    all_copies: Sequence[CopyReading] | None
    """None if the check was not foreseen, or follows no pass."""
    slots: Sequence[SlotReading]
    counts: Mapping[ReplicaGroup, int]
    """Of each shard group's gathers since attach."""
    obstacle: str | None
    """Why some gathers could not be read."""
    if_misread: str | None
    """The obstacle, should one of `slots` be misread. A GPU may not have delivered them yet."""

    def done(self) -> bool:
        copies = all(each.read.done() for each in self.all_copies or ())
        return copies and all(each.done() for each in self.slots)

    @property
    def copies(self) -> Sequence[CopyReading] | None:
        """Those that can be trusted. Call it once the readings are done."""
        return () if self._is_misread() else self.all_copies

    def warnings(self) -> Iterator[JobWarning]:
        if obstacle := self.if_misread if self._is_misread() else self.obstacle:
            yield JobWarning(WarningCode.NOT_FULLY_CHECKED, gathers_unread(obstacle))

    def _is_misread(self) -> bool:
        return any(each.is_misread() for each in self.slots)


@dataclass(frozen=True)
class Alarm:
    """Faults that a rank has found between two checks. It is sent as a check without digests."""

    step: int
    slots: Sequence[SlotReading]

    def done(self) -> bool:
        return True

    def size(self) -> int:
        return 1


class GatherProbe:
    """The training thread calls it. So does autograd's, while that one waits in `backward`."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._progress = Progress(diagnostics)
        self._watches: dict[object, UnitWatch] = {}
        self._units: Sequence[PlannedUnit] = ()
        self._alarmed = self._closed = False
        self._stood_down: str | None = None
        """Why no gather is watched any more."""

    def __bool__(self) -> bool:
        return bool(self._watches)

    def follow(self, units: Sequence[PlannedUnit]) -> None:
        """Call with the units of the latest plan."""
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
                self._watches[key] = UnitWatch(each, self._progress)
            except Exception as error:
                self._progress.diagnostics.fault(Stage.LAYOUT, error, "cannot watch the gathers")
                return self._stand_down(each.stack.explain(error))

    def close(self) -> None:
        self.follow([])
        self._closed = True

    def note_update(self) -> None:
        """Call as any optimizer's step returns."""
        self._progress.updates += 1
        for watch in self._watches.values():
            watch.note_update()

    def begin_step(self, step: int, *, checked: bool) -> None:
        """Call before the step's forward pass, and so as the step before it ends."""
        progress = self._progress
        progress.step, progress.armed = step, checked
        progress.copies.clear()
        progress.round += 1
        progress.witness = None

    def read_next_pass(self) -> None:
        """Call where a checked step may be about to begin. What has been read so far is kept."""
        self._progress.armed = True
        self._progress.round += 1

    def renumber(self, step: int) -> None:
        """The passes since the last step turn out to belong to this one."""
        self._progress.step = step

    def take(self, *, after_step: bool) -> GatherReadings:
        """For a check."""
        if misread := next((w for w in self._watches.values() if w.is_misread()), None):
            self._stand_down(_explain(misread.planned, _MISREAD))
        if self._stood_down:
            return GatherReadings((), (), {}, self._stood_down, None)
        progress, counts = self._progress, Counter[ReplicaGroup]()
        for watch in self._watches.values():
            counts[watch.planned.group] += watch.gathers
        self._alarmed = False
        # A script may attach between its first backward pass and its first step.
        foreseen = progress.armed and (progress.step > 1 or bool(progress.copies))
        copies = list(progress.copies) if after_step and foreseen else None
        if_misread = _explain(self._units[0], _MISREAD) if self._units else None
        obstacle = self._take_obstacle(unseen=copies == [])
        return GatherReadings(copies, self._take_slots(), counts, obstacle, if_misread)

    def alarm(self, step: int) -> Alarm | None:
        """One at most between two checks. Later faults go with the next check."""
        unjudged = self._progress.unjudged
        for watch in list(unjudged):
            watch.judge()
            if not watch.readings:
                unjudged.discard(watch)
            if watch.faulty and not self._alarmed:
                return self._sound(step)
        return None

    def wait(self, seconds: float) -> None:
        """Until the device has delivered the readings. It makes no CUDA call, which could hang."""
        deadline, watches = time.monotonic() + seconds, self._progress.unjudged
        while time.monotonic() < deadline:
            if all(reading.done() for watch in watches for reading in watch.readings):
                return
            time.sleep(_POLL_SECONDS)

    def allow_alarm(self) -> None:
        """After DivergenceError, which a script may catch, the next fault is to raise at once."""
        self._alarmed = False
        for watch in self._watches.values():
            watch.faulty = None

    def _stand_down(self, reason: str) -> None:
        """For all units, since they are read by the same code."""
        self.close()
        self._stood_down = reason
        self._progress.unjudged.clear()

    def _take_obstacle(self, *, unseen: bool) -> str | None:
        obstacles = [watch.take_obstacle() for watch in self._watches.values()]
        # A step may rightly leave out some units, or a frozen model, but not all that it trains.
        for planned in self._units if unseen else ():
            if any(shard.tensor.trainable for shard in planned.shards.values()):
                obstacles.append(_explain(planned, _UNSEEN.format(planned.unit.methods[0])))
                break
        return next(filter(None, obstacles), None)

    def _sound(self, step: int) -> Alarm:
        found: list[SlotReading] = []
        for watch in self._watches.values():
            watch.judge()
            found += filter(None, [watch.faulty])
            watch.faulty = None
        self._alarmed = True
        return Alarm(max([step, *(reading.step for reading in found)]), found)

    def _take_slots(self) -> list[SlotReading]:
        slots: list[SlotReading] = []
        for watch in self._watches.values():
            slots += filter(None, [watch.faulty, *watch.readings])
            watch.faulty, watch.readings = None, []
        self._progress.unjudged.clear()
        return slots


def _explain(planned: PlannedUnit, problem: str) -> str:
    return planned.stack.explain(UnknownStackError(problem))
