"""Writes one row of the step history for each step. docs/reports.md says what a row holds."""

import array
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ddpwatch._native import SampleReader, StepRecorder
from ddpwatch.core import step_history as row
from ddpwatch.core.context import Stage
from ddpwatch.core.records import BATCH_STEPS, BatchSign, Channel, StepLabel
from ddpwatch.fingerprints import Pending
from ddpwatch.fingerprints.samples import Request, RowMemory, works_on
from ddpwatch.layout import Layout, LayoutTracker, LiveTensors
from ddpwatch.sampling.backward import GradientHooks
from ddpwatch.sampling.history.local_gradients import (
    GradientSource,
    HookTargets,
    follow_sources,
    gradient_sources,
    make_recorder,
)
from ddpwatch.sampling.history.optimizer_sampler import OptimizerSampler
from ddpwatch.sampling.history.plan import HistoryPlanner
from ddpwatch.sampling.history.ring import StepRing
from ddpwatch.sampling.probe import (
    CheckReadings,
    CheckRequest,
    OrdinaryStep,
    Probe,
    ProbeContext,
    ProbeResult,
    Reading,
    Update,
)

_FAILED = "cannot record the step history, so a divergence may not be dated"


@dataclass(frozen=True)
class _HistoryResult(ProbeResult):
    """Gives each group's settings of the last steps, the rows for details, and the batch's sign."""

    ring: StepRing
    steps: int
    """How many steps the settings cover."""
    first_layers: Sequence[Pending]
    """This rank's own gradient of the first layer, in the last few steps that measured one."""

    def done(self) -> bool:
        return all(read.done() for read in self.first_layers)

    def add_to(self, check: CheckReadings) -> None:
        ring, step, layout = self.ring, check.step, check.compared.layout
        rows = functools.partial(ring.history, step)
        # Where each rank updates a part, no replica shows what a setting did between two checks.
        for group in (*layout.replica_groups, *layout.shard_groups):
            settings = ring.updates_token(group.key, step, self.steps)
            check.readings.append(Reading(group, Channel.SETTINGS, settings, history=rows))
        check.find_non_finite_source = functools.partial(ring.non_finite_source, step)
        found = (read.result()[0] for read in self.first_layers)
        norms = [each.norm() if each else 0.0 for each in found]
        norms += [0.0] * (BATCH_STEPS - len(norms))
        scaled = (round(256 * math.log2(min(max(norm, 2.0**-127), 2.0**127))) for norm in norms)
        check.batch = BatchSign(ring.batch(step), tuple(scaled))


class HistoryProbe(Probe):
    """Puts its ring into the counter. After a fault, it records nothing until the next check."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        assert context.diagnostics
        self._counter, self._diagnostics = (counter := context.counter), context.diagnostics
        self._count = counter.collectives_counter.collectives
        self._hooks = GradientHooks()
        self._targets = HookTargets([], [])
        self._recorder: StepRecorder | None = None
        """None while nothing is recorded."""
        self._first_layers: deque[Pending] = deque(maxlen=BATCH_STEPS)
        self._sources: list[GradientSource] = []
        """Held so that no other parameter takes the id of a hooked one."""
        weakref.finalize(self, self._hooks.close).atexit = False
        self._memory: RowMemory | None = None
        self._layout: Layout | None = None
        self._optimizers: list[weakref.ref[Any]] = []
        self._samplers: dict[str | None, OptimizerSampler] = {}
        self._sentinels: list[object] = []
        self._weight_reader: SampleReader | None = None
        self._stepping: OptimizerSampler | None = None

    @classmethod
    def applies(cls, context: ProbeContext) -> bool:
        return context.diagnostics is not None and context.options.history

    def take(self, request: CheckRequest) -> ProbeResult | None:
        ring = self._counter.ring  # It has the rows from before any change of the model.
        if not request.last:
            self._follow(request.live)
        elif self._recorder and self._weight_reader:
            # Sampled into the unused next row, they show any change since the last step.
            self._weight_reader.read(self._sentinels, self._recorder.start)
        # Two intervals are covered, since the last check may have been late or inconclusive.
        steps = 2 * self.context.options.every
        return _HistoryResult(ring, steps, tuple(self._first_layers)) if ring else None

    def on_attach(self, live: LiveTensors) -> None:
        self._follow(live)

    def on_new_optimizer(self, name: str, live: LiveTensors) -> None:
        self._follow(live)
        self._mark(row.RESET, name)

    def on_stand_in(self, name: str) -> None:
        self._mark(row.STEPPED, name)

    def on_repair(self) -> None:
        if ring := self._counter.ring:  # The earlier steps' differences are gone.
            self._counter.ring = ring.starting_at(self._counter.steps + 1)

    def finish(self, seconds: float) -> None:
        if ring := self._counter.ring:
            ring.memory.wait(seconds)

    def close(self) -> None:
        """The ring stays, for the job's last check."""
        self._hooks.close()
        self._memory = self._recorder = None
        self._samplers, self._sentinels, self._sources = {}, [], []
        self._aim_hooks(self._counter.steps + 1)

    def before_update(
        self, update: Update, label: StepLabel | None, live: Callable[[], LiveTensors]
    ) -> None:
        self._stepping = None
        if self._recorder is None:
            return
        try:
            count = label.collectives if label else self._count()
            if not self._record_start(update, count):
                self._layout = None
                self._follow(live())
                self._record_start(update, count)
        except Exception as error:
            self._fault(error)

    def after_update(self, update: Update, *, final: bool) -> None:
        sampler, self._stepping = self._stepping, None
        if (recorder := self._recorder) is None or not final:
            return
        try:
            if sampler:
                sampler.after(update)
                if update.closure and self._memory:
                    self._memory.words[recorder.start + row.CLOSURE] = 1
                    recorder.at_update = self._count()
            elif self._weight_reader and update.optimizer is None:
                self._weight_reader.read(self._sentinels, recorder.start)
        except Exception as error:
            self._fault(error)

    def end_step(self) -> None:
        """Other threads expect a row for each step that has been counted."""
        if self._recorder:
            self._recorder.end_step()
            self._aim_hooks(self._counter.steps + 2)

    def ordinary_step(self, optimizer: str) -> OrdinaryStep | None:
        return sampler.ordinary_step() if (sampler := self._samplers.get(optimizer)) else None

    def _record_start(self, update: Update, count: int | None) -> bool:
        """Returns False if the optimizer has other parameter groups than the plan."""
        replayed, self._stepping = (
            self._counter.passes_replayed,
            self._samplers.get(update.optimizer),
        )
        if self._stepping:
            return self._stepping.before(update, count, replayed)
        return not self._recorder or self._recorder.before_update(None, None, [], count, replayed)

    def _aim_hooks(self, step: int) -> None:
        """Call before this step's passes."""
        near = self._counter.schedule.steps_to_check(step) < BATCH_STEPS
        self._targets.first_layer[:] = filter(None, [self._recorder])
        self._targets.last_layers[:] = self._targets.first_layer * near
        if self._recorder:
            self._recorder.measures = near

    def _mark(self, word: int, name: str) -> None:
        """Sets the bit of the optimizer of this name, for what another does in its place."""
        if self._memory and self._recorder and (sampler := self._samplers.get(name)):
            self._memory.words[self._recorder.start + word] |= sampler.bit

    def _follow(self, live: LiveTensors) -> None:
        """Plans anew if the model or an optimizer has changed. Call it between two updates."""
        optimizers = self.context.optimizers()
        identities = list(map(weakref.ref, optimizers.values()))
        if live.layout is self._layout and identities == self._optimizers:
            return
        self._layout, self._optimizers = live.layout, identities
        try:
            self._plan(self.context.tracker, live, optimizers)
        except Exception as error:
            self._fault(error)

    def _move_row(self, memory: RowMemory, recorder: StepRecorder, step: int) -> None:
        """Begins the row anew, but keeps the counts of an optimizer that has stepped in it."""
        counts = array.array("Q")
        if self._memory and (old := self._recorder):
            counts.extend(self._memory.words[old.start : old.start + row.ENTERING])
            recorder.at_update, recorder.at_last_update = old.at_update, old.at_last_update
        recorder.begin_row(step)
        memory.words[recorder.start : recorder.start + len(counts)] = memoryview(counts)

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
        ring, data_parallel_group_key = self._counter.ring, sources[0].ranks if sources else 0
        memory, recorder = self._memory, self._recorder
        if (
            not (memory and recorder)
            or memory.gpu != gpu
            or memory.row_words < plan.header.row_words
        ):
            memory = RowMemory(gpu, plan.header.row_words)
            on_fault = functools.partial(self._diagnostics.fault, Stage.FINGERPRINT, what=_FAILED)
            recorder = make_recorder(memory, self._first_layers, on_fault)
        if not ring or (ring.memory, ring.header, ring.data_parallel_group_key) != (
            memory,
            plan.header,
            data_parallel_group_key,
        ):
            step, accumulates = self._counter.steps + 1, all(each.accumulates for each in sources)
            earlier = ring.parts(since=step - row.MAX_ROWS) if ring else ()
            self._counter.ring = StepRing(
                memory, plan.header, data_parallel_group_key, step, accumulates, earlier
            )
            self._move_row(memory, recorder, step)
        even = {shard.stepped_everywhere for shard in live.layout.shards} == {True}
        self._memory, self._recorder = memory, recorder
        self._sentinels, old = list(plan.tensors), self._samplers
        self._samplers = {
            name: OptimizerSampler(each, plan.tensors, memory, recorder, even=even)
            for name, each in plan.optimizers.items()
        }
        for name in old.keys() & self._samplers.keys():  # A new optimizer has lost that state.
            self._samplers[name].state.last_size = old[name].state.last_size
        leaving = range(row.LEAVING, row.LEAVING + len(plan.tensors))
        self._weight_reader = memory.reader(list(map(Request, leaving)))
        self._aim_hooks(self._counter.steps + 1)
        follow_sources(self._hooks, sources, self._targets)
        self._sources = sources

    def _fault(self, error: Exception) -> None:
        self._diagnostics.fault(Stage.FINGERPRINT, error, _FAILED)
        self._memory = self._recorder = self._layout = self._stepping = None
        self._samplers = {}
