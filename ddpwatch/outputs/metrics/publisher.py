"""One thread for each target, so that a hung Pushgateway or disk delays nothing else."""

import math
import threading
import time

from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.outputs.metrics.targets import Target
from ddpwatch.outputs.state import ReadState

# The least time from one attempt to the next, for each reason to make one.
URGENT_SECONDS = 0.1
ROUTINE_SECONDS = 5.0
HEARTBEAT_SECONDS = 30.0


class Publisher:
    """Sends the metrics to one target when asked, and at intervals.

    Each has its own thread, so that a hung Pushgateway or disk delays nothing else.
    """

    def __init__(self, target: Target, read: ReadState, diagnostics: Diagnostics) -> None:
        self.target = target
        self._read = read
        self._diagnostics = diagnostics
        self._changed = threading.Condition()
        self._pause = 0.0
        self._started = 0
        self._finished = 0
        self._succeeded = 0
        self._last = math.inf
        self._thread = threading.Thread(target=self._run, name="ddpwatch-publish", daemon=True)
        self._thread.start()

    def request(self, pause: float) -> int:
        """Asks for an attempt `pause` after the last one ended, and returns its number."""
        with self._changed:
            if pause < self._pause:
                self._pause = pause
                self._changed.notify_all()
            return self._started + 1

    def request_last(self) -> int:
        with self._changed:
            self._last = self._started + 1
            return self.request(0.0)

    def wait(self, attempt: int, deadline: float) -> bool:
        """Returns whether that attempt, or a later one, had succeeded by `deadline`."""
        with self._changed:
            self._changed.wait_for(lambda: self._finished >= attempt, deadline - time.monotonic())
            return self._succeeded >= attempt

    def join(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0.0))
        if self._thread.is_alive():
            self._diagnostics.fault(Stage.OUTPUT, TimeoutError("timed out"), self.target.trouble)

    def _run(self) -> None:
        ended = time.monotonic()
        while self._finished < self._last:
            with self._changed:
                while (left := ended + self._pause - time.monotonic()) > 0:
                    self._changed.wait(left)
                self._pause = HEARTBEAT_SECONDS
                self._started += 1
            sent = False
            with self._diagnostics.guard(Stage.OUTPUT, self.target.trouble):
                self.target.send(self._read())
                sent = True
            ended = time.monotonic()
            with self._changed:
                self._finished = self._started
                if sent:
                    self._succeeded = self._started
                else:
                    self._pause = min(self._pause, ROUTINE_SECONDS)
                self._changed.notify_all()
