"""Tells where a rank is in the job, and at which steps it checks."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.core.records import MAX_EXTRA_CHECKS, StepLabel
from ddpwatch.core.warnings import JobWarning
from ddpwatch.sampling.backward import BackwardCounter
from ddpwatch.sampling.history.ring import StepRing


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

    def collectives(self) -> int | None:
        group = self._group()
        count = None if group is None else internals.sequence_number(group)
        if (paused_at := self._paused_at) is not None:
            return paused_at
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

    def tick(self) -> StepLabel | None:
        """Call once in each step."""
        if (count := self.collectives()) is None:
            return None
        last, self._ticked = self._last, True
        self._last = StepLabel(count, last.since + 1 if count == last.collectives else 0)
        return self._last


class Schedule:
    """Checks fall on multiples of `every`. Extra ones bring together ranks whose counts parted."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.offset = 0
        self._ordered_offset = 0
        self._previous = 0
        self._last_regular: int | None = None
        self._expected: int | None = None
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
            self.offset, self._last_regular, self._expected = self._ordered_offset, None, None
        if label is None:
            return self.regular(step)
        now, previous, self._previous = label.collectives, self._previous, label.collectives
        if self.regular(step):
            if step > self.first_steps:
                last, self._last_regular = self._last_regular, now
                self._expected = None if last is None else 2 * now - last
            return True
        if now == previous:
            return False
        if self._extras > 0 and now // self._stride != previous // self._stride:
            self._extras -= 1
            return True
        # As many collectives have passed as an interval usually has, but fewer steps. If this
        # rank alone skipped one, the others are checking right now.
        return now == self._expected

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
        self.flushed = False
        """True from a call of `flush` until the next step."""
        self.collectives_counter = CollectiveCounter()
        self.backward = BackwardCounter(every)
        self.schedule = Schedule(every)
        self.ring: StepRing | None = None
        """The step history, if one is kept."""
        self.unseen: JobWarning | None = None
        """Says why training has gone on since the last step, in steps that are not counted."""

    def announced(self) -> JobWarning | None:
        """Returns `unseen`, unless that is to be said only if the job ends."""
        return unseen if (unseen := self.unseen) and unseen.coded else None

    def position(self) -> tuple[int, int | None, int] | None:
        """Returns the step and the label's two counts up to which all checks have been made."""
        steps, count = self.steps + self.schedule.offset, self.collectives_counter.collectives()
        position = steps, count, self.collectives_counter.steps_since(count)
        return None if self.stepping else position
