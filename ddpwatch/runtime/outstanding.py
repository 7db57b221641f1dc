"""The training thread's end of the queues to the exchange thread."""

import contextlib
import math
import queue
import threading
from collections.abc import Callable

from ddpwatch.core.context import MonitorContext
from ddpwatch.exchange.messages import ScheduleUpdate
from ddpwatch.exchange.queues import CheckEnded, DeadlineExtended, Event, NewCheck, Queues, capacity
from ddpwatch.exchange.timing import GRACE
from ddpwatch.runtime.policy import Policy
from ddpwatch.sampling.records import Snapshot
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.results import Verdict

_LONGEST_WAIT = 0.25
"""For one event. A `flush` on another of the user's threads may take it from the queue."""


class OutstandingChecks:
    """Hands checks over, and applies the events that come back to the schedule and the policy.

    It keeps each check's deadline too, since a frozen store can block the exchange thread for good.
    """

    def __init__(
        self,
        context: MonitorContext,
        queues: Queues,
        counter: StepCounter,
        report_timeout: Callable[[int], None],
    ) -> None:
        self.policy = Policy(raises=context.options.raises)
        self.deadlines: dict[int, float] = {}
        """By step, of the checks that have not ended."""
        self._queues, self._counter, self._report_timeout = queues, counter, report_timeout
        self._rank, self._timeout = context.world.rank, context.options.timeout
        self._diagnostics, self._clock = context.diagnostics, context.clock
        self.has_no_events = queues.events.empty
        self._after_gap = False
        self._waited_step: int | None = None

    def submit(self, snapshot: Snapshot, *, waiting: bool = False) -> None:
        self.expire(self._clock() - GRACE)
        room, unread = capacity(snapshot), self._queues.checks
        # Checks that were given up stay in the queue while the exchange thread is stuck.
        with contextlib.suppress(IndexError):
            while len(unread) >= room > len(self.deadlines):
                unread.popleft()
        if dropped := len(self.deadlines) >= room:
            self._diagnostics.dropped_checks += 1
            self._diagnostics.once(
                "dropped",
                f"rank {self._rank} drops checks, since earlier ones still await their verdict; "
                "if all ranks are at work, raise every=",
            )
        else:
            deadline = self.deadlines[snapshot.step] = self._clock() + self._timeout
            unread.append(NewCheck(snapshot, deadline, self._after_gap, waiting))
        self._after_gap, self._waited_step = dropped, snapshot.step if waiting else None
        self._queues.wake()

    def submit_final(self, snapshot: Snapshot) -> None:
        """It goes with this rank's ending, and no rank waits for its verdict."""
        self._queues.final = snapshot

    def resume(self) -> None:
        """Call as each step begins."""
        if self._counter.flushed:
            self._counter.flushed = False
            self._queues.wake()
        self.apply_events()

    def apply_events(self) -> None:
        while not self._queues.events.empty():
            self._apply_next(0.0)

    def wait(self, step: int, until: float = math.inf) -> None:
        """Until the check has ended, or `until`. If its deadline has passed, it is given up."""
        while (deadline := self.deadlines.get(step)) is not None:
            left = min(deadline + GRACE, until) - self._clock()
            if not self._apply_next(min(max(left, 0.0), _LONGEST_WAIT)) and left <= 0:
                return self._give_up(step) if deadline <= until else None

    def flush(self) -> None:
        until = self._clock() + self._timeout
        self._counter.flushed, self._counter.ordinary_until = True, 0
        self._queues.wake()
        for step in list(self.deadlines):
            self.wait(step, until)
        polled = threading.Event()  # For verdicts on checks that this rank had no part in.
        self._queues.wake(polled)
        polled.wait(min(until - self._clock(), 1.0))
        self.apply_events()

    def expire(self, due_by: float) -> None:
        self.apply_events()
        for step, deadline in self.deadlines.copy().items():
            if deadline <= due_by:
                self._give_up(step)

    def _give_up(self, step: int) -> None:
        self._report_timeout(step)
        self._apply(CheckEnded(step, timed_out=True))

    def _apply_next(self, timeout: float) -> bool:
        try:
            self._apply(self._queues.events.get(timeout=timeout))
        except queue.Empty:
            return False
        return True

    def _apply(self, event: Event) -> None:
        self._counter.ordinary_until = 0
        match event:
            case Verdict():
                self._counter.compute_orders = event.compute_orders
                self.policy.on_verdict(event, self._counter.steps)
            case CheckEnded(step, timed_out):
                if self.deadlines.pop(step, None) is not None and timed_out:
                    self.policy.on_timeout(waited=step == self._waited_step)
            case DeadlineExtended(step, deadline) if step in self.deadlines:
                self.deadlines[step] = deadline
            case ScheduleUpdate(stride=int(stride)):
                self._counter.schedule.realign(stride)
            case ScheduleUpdate(offset=int(offset)):
                self._counter.schedule.rebase(offset)
