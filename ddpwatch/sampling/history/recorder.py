"""Writes one row of the step history for each step, on the training thread."""

import array
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ddpwatch._native import SampleReader
from ddpwatch.compat import internals
from ddpwatch.core import step_history as row
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.records import BATCH_STEPS, StepLabel
from ddpwatch.fingerprints import Pending
from ddpwatch.fingerprints.samples import Request, RowMemory, works_on
from ddpwatch.layout import Layout, LayoutTracker, LiveTensors
from ddpwatch.sampling.history.local_gradients import (
    BackwardPasses,
    GradientHooks,
    GradientSource,
    gradient_sources,
)
from ddpwatch.sampling.history.optimizer_probe import OptimizerProbe
from ddpwatch.sampling.history.plan import HistoryPlanner
from ddpwatch.sampling.history.ring import StepRing
from ddpwatch.sampling.schedule import StepCounter

_TO_LEAVING = row.LEAVING - row.ENTERING
_FAILED = "cannot record the step history, so a divergence may not be dated"


class HistoryRecorder:
    """Puts its ring into the counter. After a fault, it records nothing until the next check."""

    def __init__(self, counter: StepCounter, diagnostics: Diagnostics) -> None:
        self._counter, self._diagnostics = counter, diagnostics
        self._count = counter.collectives_counter.collectives
        self._hooks = GradientHooks()
        self._passes: BackwardPasses | None = None
        self._sources: list[GradientSource] = []
        """Held so that no other parameter takes the id of a hooked one."""
        weakref.finalize(self, self._hooks.close).atexit = False
        self._memory: RowMemory | None = None
        self._layout: Layout | None = None
        self._optimizers: list[weakref.ref[Any]] = []
        self._probes: dict[str, OptimizerProbe] = {}
        self._sentinels: list[object] = []
        self._by_hand: SampleReader | None = None
        self._stepping: OptimizerProbe | None = None
        self._name = ""
        self._state_sizes: dict[str, int] = {}
        """By optimizer, after its last step. A successor has the same name."""
        self._even = True
        """Every rank has a state for a shard of the same parameters."""
        self._empty_row = memoryview(b"").cast("Q")
        self._closure = self._hooked = False
        self._start = self._at_last_update = 0
        self._at_update: int | None = None
        """These two are counts of collectives."""

    def follow(
        self, tracker: LayoutTracker, live: LiveTensors, optimizers: Mapping[str, Any]
    ) -> None:
        """Call between two updates."""
        identities = list(map(weakref.ref, optimizers.values()))
        if live.layout is self._layout and identities == self._optimizers:
            return
        self._layout, self._optimizers = live.layout, identities
        try:
            self._plan(tracker, live, optimizers)
        except Exception as error:
            self._fault(error)

    def needs_plan(self, name: str) -> bool:
        """Whether `follow` must be called before the optimizer of this name steps."""
        try:
            if (probe := self._probes.get(name)) and probe.has_other_groups():
                self._layout = None
                return True
        except Exception as error:
            self._fault(error)
        return False

    def first_layer_gradients(self) -> tuple[Pending, ...]:
        """As in `BackwardPasses`."""
        return tuple(self._passes.first_layers) if self._passes else ()

    def restart(self) -> None:
        """Forgets the steps so far, whose differences a repair has removed."""
        if ring := self._counter.ring:
            self._counter.ring = ring.starting_at(self._counter.steps + 1)

    def close(self) -> None:
        """The ring stays, for the comparison at the end of the job."""
        self._hooks.close()
        self._memory, self._probes, self._sentinels, self._sources = None, {}, [], []

    def before(self, name: str | None, closure: bool, label: StepLabel | None) -> None:
        """As the optimizer of this name begins its step. None for a step without hooks.

        `label` saves reading the count of collectives, if the caller has just done that.
        """
        self._stepping = None
        if (memory := self._memory) is None:
            return
        try:
            words, start = memory.words, self._start
            count = self._at_update = label.collectives if label else self._count()
            if count is not None and not words[start + row.COLLECTIVES]:
                words[start + row.COLLECTIVES] = 1 + count
            self._hooked = name is not None
            if name is None or (probe := self._probes.get(name)) is None:
                return
            with internals.without_overrides():
                probe.before(start, closure)
            size = probe.state_size()
            if size < self._state_sizes.get(name, 0):
                words[start + row.RESET] |= probe.bit
                words[start + row.CLEARED] |= probe.bit * (self._even or not size)
            elif size:
                words[start + row.HAS_STATE] |= probe.bit
            self._stepping, self._name, self._closure = probe, name, closure
        except Exception as error:
            self._fault(error)

    def note_late(self) -> None:
        """The update that is beginning belongs to the last step, although it goes into this row."""
        if self._memory and self._stepping:
            self._memory.words[self._start + row.LATE] |= self._stepping.bit

    def mark(self, word: int, name: str) -> None:
        """Sets the bit of the optimizer of this name, for what another does in its place."""
        if self._memory and (probe := self._probes.get(name)):
            self._memory.words[self._start + word] |= probe.bit

    def after(self, final: bool) -> None:
        """As that step ends. The weights are `final` if the replicas should now agree."""
        probe, self._stepping = self._stepping, None
        if (memory := self._memory) is None or not final:
            return
        try:
            if probe:
                self._state_sizes[self._name] = probe.state_size()
            with internals.without_overrides():
                if probe and not self._closure:
                    probe.reader.read_again(probe.weights, self._start + _TO_LEAVING)
                elif probe:
                    probe.after_closure(self._start)
                    memory.words[self._start + row.CLOSURE], self._at_update = 1, self._count()
                elif self._by_hand and not self._hooked:
                    self._by_hand.read(self._sentinels, self._start)
        except Exception as error:
            self._fault(error)

    def sample_weights(self) -> None:
        """Into the row of the step that has yet to begin."""
        if self._memory and self._by_hand:
            self._by_hand.read(self._sentinels, self._start)

    def end_row(self) -> None:
        """Call just before the step is counted: other threads expect a row for each that is."""
        if (memory := self._memory) is None:
            return
        words, start, step = memory.words, self._start, self._counter.steps + 1
        if (count := self._at_update) is not None and count >= self._at_last_update:
            words[start + row.BEFORE_UPDATE] = 1 + count - self._at_last_update
            self._at_last_update = count
        words[start + row.STEP] = step
        self._begin_row(memory, step + 1)

    def _begin_row(self, memory: RowMemory, step: int) -> None:
        self._start = start = memory.start_of(step)
        memory.words[start : start + memory.row_words] = self._empty_row
        if passes := self._passes:
            passes.step, passes.start, passes.done = step, start, 0
            passes.reads_last_layers = self._counter.schedule.steps_to_check(step) < BATCH_STEPS

    def _move_row(self, memory: RowMemory, step: int) -> None:
        """Begins the row anew, but keeps the counts of an optimizer that has stepped in it."""
        old, start = self._memory, self._start
        counts = array.array("Q", old.words[start : start + row.ENTERING] if old else ())
        self._begin_row(memory, step)
        memory.words[self._start : self._start + len(counts)] = memoryview(counts)

    def _plan(
        self, tracker: LayoutTracker, live: LiveTensors, optimizers: Mapping[str, Any]
    ) -> None:
        if not (tracker.plan and (live.layout.replica_groups or live.layout.shard_groups)):
            self._counter.ring = None
            return self.close()
        parameters = tracker.parameters()
        plan = HistoryPlanner(tracker.plan, live, optimizers).plan(parameters)
        sources = gradient_sources(parameters, tracker.units)
        devices = [*(each.device for each in plan.tensors), *(each.device() for each in sources)]
        gpu = next(filter(works_on, dict.fromkeys(devices)), None)
        ring, salt = self._counter.ring, sources[0].ranks if sources else 0
        memory = self._memory
        if not memory or memory.gpu != gpu or memory.row_words < plan.header.row_words:
            memory = RowMemory(gpu, plan.header.row_words)
            self._empty_row = memoryview(bytes(8 * memory.row_words)).cast("Q")
        if not self._passes or self._passes.memory is not memory:
            on_fault = functools.partial(self._diagnostics.fault, Stage.FINGERPRINT, what=_FAILED)
            self._passes = BackwardPasses(memory, torch.compiler.disable(on_fault))
        if not ring or (ring.memory, ring.header, ring.salt) != (memory, plan.header, salt):
            step, accumulates = self._counter.steps + 1, not any(each.unit for each in sources)
            earlier = ring.parts(since=step - row.MAX_ROWS) if ring else ()
            self._counter.ring = StepRing(memory, plan.header, salt, step, accumulates, earlier)
            self._move_row(memory, step)
        self._even = {shard.stepped_everywhere for shard in live.layout.shards} == {True}
        self._memory, self._sentinels = memory, list(plan.tensors)
        self._probes = {
            n: OptimizerProbe(p, plan.tensors, memory) for n, p in plan.optimizers.items()
        }
        leaving = range(row.LEAVING, row.LEAVING + len(plan.tensors))
        self._by_hand = memory.reader(list(map(Request, leaving)))
        self._hooks.follow(sources, self._passes)
        self._sources = sources

    def _fault(self, error: Exception) -> None:
        self._diagnostics.fault(Stage.FINGERPRINT, error, _FAILED)
        self._memory, self._layout, self._probes = None, None, {}
