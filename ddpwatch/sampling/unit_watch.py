"""Decides which of one unit's gathers are read. On most steps, none is."""

import sys
import time
import traceback
from dataclasses import dataclass, field

import torch

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.shard_faults import LeftBy, Reuse
from ddpwatch.layout.entries import ShardInfo
from ddpwatch.layout.shard_planner import PlannedUnit
from ddpwatch.layout.units import GatheredTensor, Origin, Pass
from ddpwatch.sampling.gather_readings import (
    CopyReading,
    Gathered,
    SlotReading,
    read_copy,
    read_slots,
)
from ddpwatch.sampling.interception import Interception

# An enum's member is slow to look up.
_FORWARD, _BACKWARD, _SHARDS, _KEPT = Pass.FORWARD, Pass.BACKWARD, Origin.SHARDS, Origin.KEPT
_BY_FORWARD, _BY_BACKWARD = LeftBy.FORWARD, LeftBy.BACKWARD
_is_grad_enabled = torch.is_grad_enabled

_REUSES_PER_READING, _REUSES_OF_THE_ROOT = 64, 8
_MAX_UNDELIVERED = 8
_MAX_FAULTS = 8


@dataclass(slots=True)
class Progress:
    """What all the units of one monitor go by."""

    diagnostics: Diagnostics
    step: int = 1
    """The one in progress."""
    updates: int = 0
    """The steps of all watched optimizers."""
    armed: bool = False
    """This step will be checked."""
    round: int = 0
    """In a checked step, each unit is read once for each value of this."""
    witness: "UnitWatch | None" = None
    """The first trainable unit whose copy was used again in this step."""
    copies: list[CopyReading] = field(default_factory=list)
    unjudged: set["UnitWatch"] = field(default_factory=set)
    """Those that hold readings of their slots."""


class UnitWatch:
    """Follows one unit's copy from its gather until the next."""

    def __init__(self, planned: PlannedUnit, progress: Progress) -> None:
        self.planned, self._unit, self._progress = planned, planned.unit, progress
        self.gathers = 0
        """Equal on all ranks of the group, since a gather is a collective."""
        self.readings: list[SlotReading] = []
        self.faulty: SlotReading | None = None
        """One that no message has carried yet. Until then, no reuse is read."""
        self._obstacle: str | None = None
        self._on_trial, self._trial = not planned.stack.is_tested, list[SlotReading]()
        self._left_by = LeftBy.UNKNOWN
        self._was_no_grad = False
        self._was_reused = False
        """Since the last evaluation's gather."""
        self._gathered_at = progress.updates
        self._kept: _KeptCopy | None = None
        self._read_in: dict[str, int] = {}
        """By pass, the last round that has read it."""
        self._last_extra = self._extra_before = -1
        self._faults = 0
        self._on_unusual_gather = torch.compiler.disable(self._note)
        self._interceptions = [
            Interception(self._unit, method, self._on_gather, self._on_fault)
            for method in self._unit.methods
        ]

    def close(self) -> None:
        for interception in self._interceptions:
            interception.remove()

    def take_obstacle(self) -> str | None:
        """For a check. It is reported again only if the unit has been given up."""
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
        while self._trial and self._trial[0].done():
            if self._trial[0].is_misread():
                return True
            if self._trial.pop(0).is_consistent():
                self._on_trial, self._trial = False, []
        return False

    def _on_gather(self, kind: Pass, origin: Origin) -> None:
        """It runs twice in each step for each unit, so the usual cases come first."""
        progress = self._progress
        if origin is not _KEPT:
            self.gathers += self._unit.counts_gathers
            if origin is _SHARDS:
                self._gathered_at, self._kept = progress.updates, None
        if kind is _BACKWARD:
            self._left_by = _BY_BACKWARD
            if origin is _KEPT or not progress.armed:
                return
        elif kind is _FORWARD and not progress.armed and _is_grad_enabled():
            accumulates = self._left_by is _BY_BACKWARD and self._gathered_at == progress.updates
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
        self._progress.diagnostics.training_seconds += time.perf_counter() - started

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
                gathered = sorted(gathered, key=_cheapest_telling)[:1]
            if reuse or origin is _SHARDS:
                self._read_slots(gathered, reuse, is_baseline=is_baseline or reuse is not None)

    def _label(self, kind: Pass, origin: Origin) -> str:
        """Of the first forward and the first backward gather of a checked step. Else empty."""
        now = self._progress.round
        label = "backward" if kind is _BACKWARD else "kept" if origin is _KEPT else "forward"
        seen = (self._read_in.get(label), self._read_in.get("forward") if label == "kept" else -1)
        trusted = self._kept is None or self._kept.trusted
        if not (self._progress.armed and trusted) or now in seen:
            return ""
        self._read_in[label] = now
        return label

    def _needs_baseline(self, kind: Pass, evaluating: bool) -> bool:
        """Whether the shards may change while this new copy is kept."""
        if kind is Pass.MANUAL:
            return not self._is_routine() or self._progress.armed
        if not (evaluating and self._unit.stays_gathered()):
            return False
        # A teacher that is resharded after each forward pass should not pay in each step.
        reused, self._was_reused = self._was_reused, False
        return not self._is_routine() or reused

    def _reuse(self, origin: Origin, evaluating: bool, *, due: bool) -> tuple[Reuse | None, bool]:
        """None if this use of an old copy is not to be compared with the shards.

        The second value says whether all of the unit is to be, or only one tensor.
        """
        if origin is Origin.EARLY:
            self._gathered_at, self._kept = self._progress.updates, None
            return Reuse(LeftBy.PREFETCH, stepped=True), True
        kept = self._kept = self._kept or _KeptCopy()
        if not kept.trusted or self.faulty or len(self.readings) >= _MAX_UNDELIVERED:
            return None, True
        updates, version = self._progress.updates, self._unit.shard_version()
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
            (reuse, False) if evaluating and kept.baseline and self._is_witness() else (None, True)
        )

    def _is_witness(self) -> bool:
        """A swap of the weights changes all that are trained, so one unit stands for the others."""
        progress = self._progress
        if progress.witness is None and self._is_trained():
            progress.witness = self
        return progress.witness is self or self._unit.is_root()

    def _is_sampled(self, uses: int) -> bool:
        """Generation uses one copy thousands of times. The root stands for the other units."""
        period = _REUSES_OF_THE_ROOT if self._unit.is_root() else _REUSES_PER_READING
        return uses.bit_count() == 1 or uses % period == 0

    def _is_routine(self) -> bool:
        """Whether the last step did the same, as with two forward passes for each backward one."""
        step = self._progress.step
        if step != self._last_extra:
            self._extra_before, self._last_extra = self._last_extra, step
        return self._extra_before == step - 1

    def _is_trained(self) -> bool:
        return any(shard.tensor.trainable for shard in self.planned.shards.values())

    def _read_copy(self, gathered: Gathered, label: str, *, fresh: bool) -> None:
        """What a rank has written to its copy since the gather may differ by design."""
        unwritten = [pair for pair in gathered if fresh or not pair[1].written]
        reading = read_copy(unwritten, self.planned.group, f"{label}:{self.gathers}")
        self._progress.copies.append(reading)

    def _read_slots(self, gathered: Gathered, reuse: Reuse | None, *, is_baseline: bool) -> None:
        planned, step, kept = self.planned, self._progress.step, self._kept
        rows, read = read_slots(gathered)
        baseline = kept.baseline if kept else None
        on_trial = self.is_misread() or self._on_trial  # That call may end the trial.
        reading = SlotReading(
            planned.info, planned.group.key, step, rows, read, reuse, baseline, on_trial
        )
        if on_trial and len(self._trial) < _MAX_UNDELIVERED:
            self._trial.append(reading)
        if is_baseline:
            kept = self._kept = kept or _KeptCopy(place="" if reuse else _caller())
            kept.baseline, kept.version = baseline or reading, self._unit.shard_version()
        self.readings.append(reading)
        self._progress.unjudged.add(self)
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
        self._progress.diagnostics.fault(Stage.FINGERPRINT, error, what)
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
    baseline: SlotReading | None = None
    version: int = -1
    read_at: int = -1
    uses: int = 0


def _cheapest_telling(pair: tuple[ShardInfo, GatheredTensor]) -> tuple[bool, bool, bool, int]:
    """A trainable matrix comes first. A norm's weights may stand still once they are cast."""
    shard, gathered = pair
    whole = gathered.parts[0]
    return gathered.slot is None, not shard.tensor.trainable, whole.dim() < 2, whole.numel()


def _caller() -> str:
    """The line of the script that called the model, or else `unshard()`."""
    place, in_torch = "", True
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("torch", "ddpwatch", "contextlib"):
            in_torch = in_torch or frame.f_code.co_name == "_call_impl"
        elif in_torch:
            place, in_torch = f"{frame.f_code.co_filename}:{line}", False
    return place
