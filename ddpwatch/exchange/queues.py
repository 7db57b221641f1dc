"""How checks and events pass between the threads, and where a check waits for its verdict."""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ddpwatch.core.report import Report
from ddpwatch.exchange.messages import ScheduleUpdate
from ddpwatch.sampling.records import CheckRecords, Snapshot
from ddpwatch.verdict.results import Verdict

_FINGERPRINT_BUDGET = 60_000
"""The pending checks may hold this many fingerprints, which is about 20 MiB."""
_FEWEST, _MOST = 4, 512


@dataclass(frozen=True)
class NewCheck:
    """A check that the training thread has started."""

    snapshot: Snapshot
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
    """The queues between the training thread and the exchange thread."""

    def __init__(self) -> None:
        self.checks: deque[NewCheck] = deque()
        """They go to the exchange thread."""
        self.final: Snapshot | None = None
        """The weights as the monitor stops, for the job's last check."""
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        """They go to the training thread."""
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


def capacity(snapshot: Snapshot) -> int:
    """Returns how many checks of this size may be kept."""
    return min(max(_FINGERPRINT_BUDGET // max(snapshot.size(), 1), _FEWEST), _MOST)


@dataclass(eq=False)
class PendingCheck:
    """One of this rank's checks, and how far it has come."""

    step: int
    submitted: NewCheck
    deadline: float
    records: CheckRecords | None = None
    """Set once its digests are sent."""
    timed_out: bool = False
    """It is then kept while there is room, in case the coordinator asks for its details."""
    extended: bool = False
    released: bool = False
    """The training thread has been told not to wait for it."""
    undelivered: bool = False
    """Its fingerprints were not there when it was first to be sent."""

    @property
    def waiting(self) -> bool:
        return self.submitted.waiting and not (self.timed_out or self.released)

    def position_before(self) -> tuple[int, int | None, int]:
        """Returns the counts just before this check, as `StepCounter.position` gives them."""
        snapshot = self.submitted.snapshot
        collectives, since = snapshot.label or (None, 0)
        return snapshot.step + snapshot.offset - 1, collectives, since - 1


class PendingChecks(dict[int, PendingCheck]):
    """The worker's checks by step, oldest first, until the coordinator is done with them."""

    def add(self, new: NewCheck) -> None:
        if (excess := len(self) + 1 - capacity(new.snapshot)) > 0:
            for step in [step for step, check in self.items() if check.timed_out][:excess]:
                del self[step]
        self[new.snapshot.step] = PendingCheck(new.snapshot.step, new, new.deadline)

    def awaited(self) -> list[PendingCheck]:
        return [check for check in self.values() if not check.timed_out]

    def unsent(self) -> list[PendingCheck]:
        return [check for check in self.values() if check.records is None]

    def overdue(self, now: float) -> list[PendingCheck]:
        return [check for check in self.awaited() if check.deadline <= now]

    def next_deadline(self) -> float:
        return min((check.deadline for check in self.awaited()), default=math.inf)
