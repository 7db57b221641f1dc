"""Decides which of one unit's gathers are read. On most steps, none is.

It wraps the method by which the unit gathers, since no public hook will do. `set_custom_all_gather`
never sees a copy that is reused, late module hooks are not called inside compiled blocks, and a
dispatch mode leaves those blocks uncompiled.
"""

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import MethodWrapper
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.records import LeftBy, Reuse
from ddpwatch.layout.adapter import GatheredTensor, Origin, Pass, Unit
from ddpwatch.layout.entries import ShardInfo
from ddpwatch.layout.shard_planner import PlannedUnit
from ddpwatch.sampling.gather_readings import (
    CopyReading,
    Gathered,
    SliceReading,
    read_copy,
    read_own_slices,
)

# An enum's member is slow to look up.
_FORWARD, _BACKWARD, _SHARDS, _KEPT = Pass.FORWARD, Pass.BACKWARD, Origin.SHARDS, Origin.KEPT
_BY_FORWARD, _BY_BACKWARD = LeftBy.FORWARD, LeftBy.BACKWARD
_is_grad_enabled = torch.is_grad_enabled
_REUSES_PER_READING, _REUSES_OF_THE_ROOT = 64, 8
_MAX_UNDELIVERED = 8
_MAX_FAULTS = 8


class _GatherWrapper(MethodWrapper):
    """Calls `listener` after each call that gathers. No error of ours reaches the caller.

    The listener must keep the compiler from whatever it calls.
    """

    def __init__(
        self,
        unit: Unit,
        method: str,
        listener: Callable[[Pass, Origin], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._classify, self._listener = unit.classify, listener
        self._on_fault = torch.compiler.disable(on_fault)
        # FSDP1 gathers while the compiler is looking for frames to compile.
        for function in (unit.classify, listener):
            internals.never_compile(function)
        super().__init__(unit.owner, method, unit.subject)
        self._gather = self.original()  # It runs twice in each step for each unit.

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self.active:
            return self.original()(*args, **kwargs)
        try:
            kind, origin = self._classify()
        except Exception as error:
            origin = None
            self._on_fault(error)
        result = self._gather(*args, **kwargs)
        if origin is not None:
            try:
                self._listener(kind, origin)
            except Exception as error:
                self._on_fault(error)
        return result


@dataclass(slots=True)
class WatchState:
    """The state that all units of one monitor share."""

    diagnostics: Diagnostics
    step: int = 1
    """The step in progress."""
    updates: int = 0
    """How many updates all watched optimizers have made."""
    armed: bool = False
    """This step will be checked."""
    round: int = 0
    """In a checked step, each unit is read once for each value of this."""
    representative: "UnitWatch | None" = None
    """The first trainable unit whose copy was used again in this step."""
    copies: list[CopyReading] = field(default_factory=list)
    unjudged: set["UnitWatch"] = field(default_factory=set)
    """The units that hold readings which have not been looked at."""


class UnitWatch:
    """Follows one unit's copy from its gather until the next."""

    def __init__(self, planned: PlannedUnit, shared: WatchState) -> None:
        self.planned, self._unit, self._shared = planned, planned.unit, shared
        self.gathers = 0
        """The count is equal on all ranks of the group, since a gather is a collective."""
        self.readings: list[SliceReading] = []
        self.faulty: SliceReading | None = None
        """A reading with a fault that no message has carried yet. Until then, no reuse is read."""
        self._obstacle: str | None = None
        self._unproven, self._first_readings = not planned.stack.is_tested, list[SliceReading]()
        self._left_by = LeftBy.UNKNOWN
        self._was_no_grad = False
        self._was_reused = False
        """The copy has been used again since the last evaluation gathered it."""
        self._gathered_at = shared.updates
        self._kept: _KeptCopy | None = None
        self._read_in: dict[str, int] = {}
        """By pass, the last round that has read it."""
        self._last_extra = self._extra_before = -1
        self._faults = 0
        self._on_unusual_gather = torch.compiler.disable(self._note)
        self._wrappers = [
            _GatherWrapper(self._unit, method, self._on_gather, self._on_fault)
            for method in self._unit.methods
        ]

    def close(self) -> None:
        for wrapper in self._wrappers:
            wrapper.remove()

    def take_obstacle(self) -> str | None:
        """Returns why the unit was not read. It does so again only if the unit was given up."""
        obstacle = self._obstacle
        self._obstacle = obstacle if self._faults >= _MAX_FAULTS else None
        return obstacle

    def note_update(self) -> None:
        try:
            self._unit.note_update()
        except Exception as error:
            self._on_fault(error)

    def is_misread(self) -> bool:
        """Whether its first readings on an untested version have turned out inconsistent."""
        while self._first_readings and self._first_readings[0].done():
            if self._first_readings[0].is_misread():
                return True
            if self._first_readings.pop(0).is_consistent():
                self._unproven, self._first_readings = False, []
        return False

    def _on_gather(self, kind: Pass, origin: Origin) -> None:
        """It runs twice in each step for each unit, so the usual cases come first."""
        shared = self._shared
        if origin is not _KEPT:
            self.gathers += self._unit.counts_gathers
            if origin is _SHARDS:
                self._gathered_at, self._kept = shared.updates, None
        if kind is _BACKWARD:
            self._left_by = _BY_BACKWARD
            if origin is _KEPT or not shared.armed:
                return
        elif kind is _FORWARD and not shared.armed and _is_grad_enabled():
            accumulates = self._left_by is _BY_BACKWARD and self._gathered_at == shared.updates
            if origin is _SHARDS or (accumulates and origin is _KEPT):
                self._left_by = _BY_FORWARD
                return
        self._on_unusual_gather(kind, origin)

    def _note(self, kind: Pass, origin: Origin) -> None:
        started = time.perf_counter()
        if kind is Pass.UNREAD:
            if not (self._kept and self._kept.baseline):
                self._kept = _KeptCopy(trusted=False)
        elif not (fingerprints.capturing() or internals.in_transform()):
            self._examine(kind, origin)
        self._shared.diagnostics.training_seconds += time.perf_counter() - started

    def _examine(self, kind: Pass, origin: Origin) -> None:
        evaluating = no_grad = kind is _FORWARD and internals.no_backward_follows()
        label = self._label(kind, origin)
        reuse, is_baseline, whole = None, False, True
        if origin is _SHARDS:
            is_baseline = self._needs_baseline(kind, evaluating)
            if kind is Pass.MANUAL and not is_baseline:
                self._kept = _KeptCopy(handed_over=True)
        elif kind is not _BACKWARD and not internals.in_backward():
            evaluating = evaluating or (kind is _FORWARD and not self._unit.is_training())
            # A model may also train in eval mode, to switch dropout off.
            resumes = not evaluating or (self._was_no_grad and not no_grad)
            due = bool(label) or (resumes and self._left_by is LeftBy.EVALUATION)
            (reuse, whole), self._was_reused = self._reuse(origin, evaluating, due=due), True
        if kind is not _BACKWARD:
            by_forward = LeftBy.EVALUATION if evaluating else LeftBy.FORWARD
            self._left_by = by_forward if kind is _FORWARD else LeftBy.UNSHARD
            self._was_no_grad = no_grad
        if not (label or reuse or is_baseline):
            return
        with internals.unobserved():
            tensors = self._unit.gathered()
            gathered = [(shard, tensors[place]) for place, shard in self.planned.shards.items()]
            if label:
                self._read_copy(gathered, label, fresh=origin is _SHARDS)
            if not whole:
                gathered = sorted(gathered, key=_best_to_sample)[:1]
            if reuse or origin is _SHARDS:
                self._read_own_slices(gathered, reuse, is_baseline=is_baseline or reuse is not None)

    def _label(self, kind: Pass, origin: Origin) -> str:
        """Names the first forward or backward gather of a checked step. Returns "" for others."""
        now = self._shared.round
        label = "backward" if kind is _BACKWARD else "kept" if origin is _KEPT else "forward"
        seen = (self._read_in.get(label), self._read_in.get("forward") if label == "kept" else -1)
        trusted = self._kept is None or self._kept.trusted
        if not (self._shared.armed and trusted) or now in seen:
            return ""
        self._read_in[label] = now
        return label

    def _needs_baseline(self, kind: Pass, evaluating: bool) -> bool:
        """Whether the shards may change while this new copy is kept.

        They are then fingerprinted now, since the script may later write to the copy on purpose.
        """
        if kind is Pass.MANUAL:
            return not self._is_routine() or self._shared.armed
        if not (evaluating and self._unit.stays_gathered()):
            return False
        # A teacher that is resharded after each forward pass should not pay in each step.
        reused, self._was_reused = self._was_reused, False
        return not self._is_routine() or reused

    def _reuse(self, origin: Origin, evaluating: bool, *, due: bool) -> tuple[Reuse | None, bool]:
        """Returns None if this use of an old copy is not to be compared with the shards.

        The second value says whether all of the unit is to be, or only one tensor. A copy is always
        compared after an update, and when training resumes after an evaluation. Within an
        evaluation, it is compared at the 1st, 2nd, 4th... use, and then at regular intervals.
        """
        if origin is Origin.EARLY:
            self._gathered_at, self._kept = self._shared.updates, None
            return Reuse(LeftBy.PREFETCH, stepped=True), True
        kept = self._kept = self._kept or _KeptCopy()
        if not kept.trusted or self.faulty or len(self.readings) >= _MAX_UNDELIVERED:
            return None, True
        updates, version = self._shared.updates, self._unit.shard_version()
        stepped = updates != self._gathered_at
        if kept.handed_over and not stepped:
            return None, True
        kept.uses += 1
        kept.left_by = kept.left_by or self._left_by
        reuse = Reuse(kept.left_by, kept.place, stepped)
        if (
            due
            or (stepped and updates != kept.read_at and self._is_trained())
            or (kept.baseline and version != kept.version)
            or (self._is_sampled(kept.uses) and (stepped or evaluating or not self._is_routine()))
        ):
            kept.read_at = updates
            return reuse, True
        # A write through `.data` changes no version counter, and may come before any use.
        return (
            (reuse, False)
            if evaluating and kept.baseline and self._is_representative()
            else (None, True)
        )

    def _is_representative(self) -> bool:
        """A swap of the weights changes all that are trained, so one unit stands for the others."""
        shared = self._shared
        if shared.representative is None and self._is_trained():
            shared.representative = self
        return shared.representative is self or self._unit.is_root()

    def _is_sampled(self, uses: int) -> bool:
        """Generation uses one copy thousands of times. The root stands for the other units."""
        period = _REUSES_OF_THE_ROOT if self._unit.is_root() else _REUSES_PER_READING
        return uses.bit_count() == 1 or uses % period == 0

    def _is_routine(self) -> bool:
        """Whether the last step did the same, as with two forward passes for each backward one."""
        step = self._shared.step
        if step != self._last_extra:
            self._extra_before, self._last_extra = self._last_extra, step
        return self._extra_before == step - 1

    def _is_trained(self) -> bool:
        return any(shard.tensor.trainable for shard in self.planned.shards.values())

    def _read_copy(self, gathered: Gathered, label: str, *, fresh: bool) -> None:
        """What a rank has written to its copy since the gather may differ by design."""
        unwritten = [pair for pair in gathered if fresh or not pair[1].written]
        reading = read_copy(unwritten, self.planned.group, f"{label}:{self.gathers}")
        self._shared.copies.append(reading)

    def _read_own_slices(
        self, gathered: Gathered, reuse: Reuse | None, *, is_baseline: bool
    ) -> None:
        planned, step, kept = self.planned, self._shared.step, self._kept
        rows, read = read_own_slices(gathered)
        baseline = kept.baseline if kept else None
        unproven = self.is_misread() or self._unproven  # That call may prove it.
        reading = SliceReading(
            planned.info, planned.group.key, step, rows, read, reuse, baseline, unproven
        )
        if unproven and len(self._first_readings) < _MAX_UNDELIVERED:
            self._first_readings.append(reading)
        if is_baseline:
            kept = self._kept = kept or _KeptCopy(place="" if reuse else _caller())
            kept.baseline, kept.version = baseline or reading, self._unit.shard_version()
        self.readings.append(reading)
        self._shared.unjudged.add(self)
        if len(self.readings) > 2:  # As in a long evaluation, when no step comes to judge them.
            self.judge()

    def judge(self) -> None:
        """Looks at the readings that the device has delivered, and keeps the first with a fault."""
        while self.readings and self.readings[0].done():
            reading = self.readings.pop(0)
            if reading.fault():
                self.faulty = self.faulty or reading

    def _on_fault(self, error: Exception) -> None:
        what = "cannot read the gathered weights"
        self._shared.diagnostics.fault(Stage.FINGERPRINT, error, what)
        self._faults, self._obstacle = self._faults + 1, self.planned.stack.explain(error)
        if self._faults >= _MAX_FAULTS:  # The reports then count the unit as not compared.
            self.close()


@dataclass(slots=True)
class _KeptCopy:
    """What is known of a copy that has outlived the pass for which it was gathered."""

    trusted: bool = True
    """False if it was gathered for a purpose that is not followed, such as a checkpoint."""
    handed_over: bool = False
    """The script may have written to it, and no baseline would tell that from staleness."""
    place: str = ""
    left_by: LeftBy | None = None
    baseline: SliceReading | None = None
    version: int = -1
    read_at: int = -1
    uses: int = 0


def _best_to_sample(pair: tuple[ShardInfo, GatheredTensor]) -> tuple[bool, bool, bool, int]:
    """Sorts a small trainable matrix first. A norm's weights may not change once they are cast."""
    shard, gathered = pair
    whole = gathered.parts[0]
    return gathered.own_slice is None, not shard.tensor.trainable, whole.dim() < 2, whole.numel()


def _caller() -> str:
    """Returns the line of the script that called the model, or that called `unshard()`."""
    place, in_torch = "", True
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("torch", "ddpwatch", "contextlib"):
            in_torch = in_torch or frame.f_code.co_name == "_call_impl"
        elif in_torch:
            place, in_torch = f"{frame.f_code.co_filename}:{line}", False
    return place
