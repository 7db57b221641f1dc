"""The worker's checks, from the training thread's handover until the coordinator is done."""

import math
from dataclasses import dataclass

from ddpwatch.exchange.queues import NewCheck
from ddpwatch.sampling.gathers import Alarm
from ddpwatch.sampling.record_builder import AlarmRecords, CheckRecords
from ddpwatch.sampling.snapshot import Snapshot

_FINGERPRINT_BUDGET = 60_000
"""About 20 MiB."""
_FEWEST, _MOST = 4, 512


def capacity(snapshot: Snapshot | Alarm) -> int:
    """How many checks of this size may be kept."""
    return min(max(_FINGERPRINT_BUDGET // max(snapshot.size(), 1), _FEWEST), _MOST)


@dataclass(eq=False)
class PendingCheck:
    """One of this rank's checks, and how far it has come."""

    step: int
    submitted: NewCheck
    deadline: float
    records: CheckRecords | AlarmRecords | None = None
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


class PendingChecks(dict[int, PendingCheck]):
    """By step, oldest first."""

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
