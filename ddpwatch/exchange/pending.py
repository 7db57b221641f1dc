"""The checks that await a verdict: all that the training and background threads share."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ddpwatch.sampling.record_builder import CheckRecords
from ddpwatch.sampling.snapshot import Snapshot

_FINGERPRINT_BUDGET = 60_000
"""About 20 MiB."""
_FEWEST, _MOST = 4, 512


@dataclass(eq=False)
class PendingCheck:
    snapshot: Snapshot
    deadline: float
    after_gap: bool
    waiting: bool
    records: CheckRecords | None = None
    """Set once it is posted."""
    expired: bool = False
    """It has timed out. It is kept while there is room, in case the coordinator asks."""
    extended: bool = False


class PendingChecks:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._checks: dict[int, PendingCheck] = {}
        self._gap = False
        self._changed = threading.Condition()

    def add(self, snapshot: Snapshot, *, waiting: bool) -> bool:
        """False if there is no room, and the check is dropped."""
        capacity = min(max(_FINGERPRINT_BUDGET // max(snapshot.size(), 1), _FEWEST), _MOST)
        with self._changed:
            if len(self._checks) >= capacity:
                oldest = next(iter(self._checks.values()))
                if not oldest.expired:
                    self._gap = True
                    return False
                del self._checks[oldest.snapshot.step]
            deadline = time.monotonic() + self._timeout
            self._checks[snapshot.step] = PendingCheck(snapshot, deadline, self._gap, waiting)
            self._gap = False
            return True

    def get(self, step: int) -> PendingCheck | None:
        return self._checks.get(step)

    def checks(self) -> list[PendingCheck]:
        with self._changed:
            return list(self._checks.values())

    def awaited(self) -> list[PendingCheck]:
        return [check for check in self.checks() if not check.expired]

    def next_deadline(self) -> float:
        with self._changed:
            return next((c.deadline for c in self._checks.values() if not c.expired), math.inf)

    def overdue(self, now: float) -> list[PendingCheck]:
        with self._changed:
            due = []
            for check in self._checks.values():
                if check.deadline > now and not check.extended:
                    break
                if check.deadline <= now and not check.expired:
                    due.append(check)
            return due

    def settle(self, step: int) -> None:
        with self._changed:
            self._checks.pop(step, None)
            self._changed.notify_all()

    def expire(self, check: PendingCheck, announce: Callable[[int], None]) -> None:
        """`announce` runs once for a check, before anyone who waits for it goes on."""
        with self._changed:
            if not check.expired and self._checks.get(check.snapshot.step) is check:
                check.expired = True
                announce(check.snapshot.step)
                self._changed.notify_all()

    def extend(self, check: PendingCheck, seconds: float) -> None:
        check.deadline, check.extended = time.monotonic() + seconds, True

    def wait(self, check: PendingCheck, until: Callable[[], float]) -> None:
        with self._changed:
            while not check.expired and self._checks.get(check.snapshot.step) is check:
                if (left := until() - time.monotonic()) <= 0:
                    return
                self._changed.wait(left)
