"""How the exchange thread talks to the other two. All that passes between them is immutable."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ddpwatch.core.report import Report
from ddpwatch.exchange.messages import ScheduleUpdate
from ddpwatch.sampling.gathers import Alarm
from ddpwatch.sampling.snapshot import Snapshot
from ddpwatch.verdict.results import Verdict


@dataclass(frozen=True)
class NewCheck:
    """A check that the training thread has started."""

    snapshot: Snapshot | Alarm
    deadline: float
    after_gap: bool
    """A check before this one was dropped."""
    waiting: bool
    """The training thread waits for the verdict."""


@dataclass(frozen=True)
class CheckEnded:
    """Nothing more is to be waited for about this rank's check."""

    step: int
    timed_out: bool = False


@dataclass(frozen=True)
class DeadlineExtended:
    """The verdict will come later: it is committed and held, or the check waits out a pause."""

    step: int
    deadline: float


Event = Verdict | ScheduleUpdate | CheckEnded | DeadlineExtended


class Queues:
    """Between the training thread and the exchange thread."""

    def __init__(self) -> None:
        self.checks: deque[NewCheck] = deque()
        self.final: Snapshot | None = None
        """These two go to the exchange thread. The second has the weights as the monitor stops."""
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        """To the training thread."""
        # Unlike threading.Event, this is safe in a finalizer that interrupts its own thread.
        self.wakeups: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()

    def wake(self, polled: threading.Event | None = None) -> None:
        """Wakes the exchange thread, which sets `polled` once it has read the store."""
        self.wakeups.put(polled)


class Outputs(Protocol):
    """What the exchange needs of `outputs.reporter.Reporter`, which describes each method."""

    def publish(self, verdict: Verdict) -> Verdict: ...
    def deliver_alert(self, then: Callable[[], None]) -> threading.Event: ...
    def on_verdict(self, verdict: Verdict) -> None: ...
    def on_missed_divergence(self, report: Report) -> None: ...
    def on_store_lost(self, reason: str) -> None: ...
    def on_timeout(self, step: int, reason: str) -> None: ...
