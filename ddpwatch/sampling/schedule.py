"""Tells where a rank is in the job, and at which steps it checks."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.core.computations import AS_USUAL
from ddpwatch.core.records import BATCH_STEPS, MAX_EXTRA_CHECKS, StepLabel
from ddpwatch.core.warnings import JobWarning
from ddpwatch.sampling.backward import BackwardCounter
from ddpwatch.sampling.history.ring import StepRing

_label: Callable[[tuple[int, int]], StepLabel] = functools.partial(tuple.__new__, StepLabel)
"""It saves the Python frame of a NamedTuple's constructor."""


class CollectiveCounter:
    """Counts the gradient group's collectives. Even a skipping or joined rank makes them all."""

    def __init__(self) -> None:
        self._group = internals.weak_group(None)
        self._origin = 0
        self._last = StepLabel(0, 0)
        self._ticked = False
        self._paused_at: int | None = None

    def follow(self, group: dist.ProcessGroup | None) -> None:
        if group is not self._group():
            count = None if group is None else internals.sequence_number(group)
            self._origin = (count or 0) - self._last.collectives  # It must never run backwards.
            self._group = internals.weak_group(group)

    def backdate(self, origin: int) -> None:
        self._origin = min(origin, self._origin)  # The group may have been made anew.

    def started(self) -> int:
        """Returns the group's own count, which a capture raises and a replay does not."""
        return internals.sequence_number(self._group()) or 0

    def add(self, collectives: int) -> None:
        """Counts those of a CUDA graph's replay."""
        self._origin -= collectives

    def collectives(self) -> int | None:
        count = internals.sequence_number(self._group())
        if self._paused_at is not None:
            return self._paused_at
        return None if count is None else count - self._origin

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out the block's collectives, of which different groups may make more or fewer."""
        before = self._paused_at = self.collectives()
        try:
            yield
        finally:
            if before is not None and (group := self._group()) is not None:
                self._origin = (internals.sequence_number(group) or 0) - before
            self._paused_at = None

    def steps_since(self, count: int | None) -> int:
        """Returns the last label's `since` if no collective has run after it, or else -1."""
        last = self._last
        return last.since if count == last.collectives and self._ticked else -1

    def tick(self, count: int | None) -> StepLabel | None:
        """Call once in each step, with `collectives()`."""
        if count is None:
            return None
        (before, since), self._ticked = self._last, True
        self._last = label = _label((count, since + 1 if count == before else 0))
        return label


class Schedule:
    """Checks fall on multiples of `every`. Extra ones bring together ranks whose counts parted."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.offset = 0
        self._ordered_offset = 0
        self.previous: int | None = 0
        """The count of collectives at the last step."""
        self._last_regular: int | None = None
        self.expected = -1
        """The count of collectives at which the next check should fall, or -1."""
        self._stride = 1
        self._extras = 0
        self.first_steps = 1
        """How many steps are checked at the start, whatever the interval."""

    def regular(self, step: int) -> bool:
        return step <= self.first_steps or (step + self.offset) % self.every == 0

    def steps_to_check(self, step: int) -> int:
        """Returns the distance from this step to the next multiple of `every`."""
        return -(step + self.offset) % self.every

    def due(self, step: int, label: StepLabel | None) -> bool:
        """Call once in each step."""
        if self.offset != self._ordered_offset:
            self.offset, self._last_regular, self.expected = self._ordered_offset, None, -1
        if label is None:
            return self.regular(step)
        now, previous, self.previous = label.collectives, self.previous or 0, label.collectives
        if self.regular(step):
            if step > self.first_steps:
                last, self._last_regular = self._last_regular, now
                self.expected = -1 if last is None else 2 * now - last
            return True
        if now == previous:
            return False
        if self._extras > 0 and now // self._stride != previous // self._stride:
            self._extras -= 1
            return True
        # As many collectives have passed as an interval usually has, but fewer steps. If this
        # rank alone skipped one, the others are checking right now.
        return now == self.expected

    def steps_far_from_check(self, step: int) -> int:
        """Returns how many steps from this one on need not prepare for a check, or ask `due`."""
        settled = step > self.first_steps and self.offset == self._ordered_offset
        return self.steps_to_check(step) - BATCH_STEPS if settled and not self._extras else 0

    def realign(self, stride: int) -> None:
        """Checks, for a while, at points that all ranks pass whatever their step counts."""
        self._stride, self._extras = max(stride, 1), MAX_EXTRA_CHECKS

    def rebase(self, offset: int) -> None:
        """From its next step on, this rank is `offset` steps behind the schedule."""
        self._ordered_offset, self._extras = offset, 0


class StepCounter:
    """Where this rank is in the job. The training thread writes it, and the others read it."""

    def __init__(self, every: int) -> None:
        self.steps = 0
        self.stepping = False
        """True from the start of a step until its check, if it has one, is handed over."""
        self.stepped: set[str | None] = set()
        """The names of the optimizers that have been seen to step."""
        self.flushed = False
        """True from a call of `flush` until the next step."""
        self.ordinary_until = 0
        """Below this count, steps take the short path. Whatever needs the long one sets it to 0."""
        self.passes_replayed = False
        """In this step, a CUDA graph has replayed a backward pass or a collective."""
        self.collectives_counter = CollectiveCounter()
        self.backward = BackwardCounter(every)
        self.schedule = Schedule(every)
        self.ring: StepRing | None = None
        """The step history, if one is kept."""
        self.unseen: JobWarning | None = None
        """Says why training has gone on since the last step, in steps that are not counted."""
        self.compute_orders = AS_USUAL

    def announced(self) -> JobWarning | None:
        """Returns `unseen`, unless that is to be said only if the job ends."""
        return unseen if (unseen := self.unseen) and unseen.coded else None

    def position(self) -> tuple[int, int | None, int] | None:
        """Returns the step and the label's two counts up to which all checks have been made."""
        steps, count = self.steps + self.schedule.offset, self.collectives_counter.collectives()
        position = steps, count, self.collectives_counter.steps_since(count)
        return None if self.stepping else position
