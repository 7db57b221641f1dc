"""The reports that a monitor remembers."""

import threading
from collections import deque

from ddpwatch.core.report import Report, Status
from ddpwatch.verdict.results import Verdict

_KEPT = 64


class History:
    def __init__(self) -> None:
        self.latest: Report | None = None
        self.incident: Report | None = None
        self.first_divergence: Report | None = None
        self.checks = dict.fromkeys(Status, 0)
        self.incidents = 0
        self._reports: deque[Report] = deque(maxlen=_KEPT)
        self.lock = threading.RLock()

    def reports(self) -> list[Report]:
        with self.lock:
            return list(self._reports)

    def record(self, verdict: Verdict) -> None:
        report = verdict.report
        with self.lock:
            self._reports.append(report)
            self.latest = report
            self.checks[report.status] += 1
            self.incidents += verdict.new_incident
            if report.status is Status.DIVERGED:
                self.incident = report
                self.recall(report)
            elif not verdict.open:
                self.incident = None

    def recall(self, divergence: Report) -> None:
        with self.lock:
            if self.first_divergence is None or divergence.step < self.first_divergence.step:
                self.first_divergence = divergence
