"""The log, and the count of ddpwatch's own faults and costs."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator

from ddpwatch.core.report import StrEnum
from ddpwatch.core.text import first_line, printable

log = logging.getLogger("ddpwatch")

_MAX_TOPICS = 256


class _Fallback(logging.Handler):
    """Writes to stderr only while the application has no handler of its own.

    Python's last resort would hide the line that says what is watched.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            with contextlib.suppress(Exception):  # stderr may be closed or full.
                sys.stderr.write(self.format(record) + "\n")
                sys.stderr.flush()


log.addHandler(_Fallback())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


class Stage(StrEnum):
    LAYOUT = "layout"
    FINGERPRINT = "fingerprint"
    EXCHANGE = "exchange"
    VERDICT = "verdict"
    OUTPUT = "output"


class Diagnostics:
    """One monitor's record of itself. Safe to use from any thread."""

    def __init__(self, rank: int = 0) -> None:
        self.errors = dict.fromkeys(Stage, 0)
        self.dropped_checks = 0
        self.training_seconds = 0.0
        self.background_seconds = 0.0
        self._rank = rank
        self._said: set[str] = set()
        self._lock = threading.RLock()

    def once(self, topic: str, text: str, level: int = logging.WARNING) -> None:
        """Logs one line, the first time that `topic` comes up."""
        with self._lock:
            if topic in self._said or len(self._said) >= _MAX_TOPICS:
                return
            self._said.add(topic)
        log.log(level, "ddpwatch: %s", text)

    def forget(self, topic: str) -> None:
        """The trouble is over, so its return is news."""
        with self._lock:
            self._said.discard(topic)

    def count(self, stage: Stage, errors: int = 1) -> None:
        with self._lock:
            self.errors[stage] += errors

    def fault(self, stage: Stage, error: BaseException, what: str | None = None) -> None:
        """Counts every fault and logs the first of each sort. `what` says what failed."""
        self.count(stage)
        what = what or f"internal error in the {stage} stage on rank {self._rank}"
        sort = type(error).__name__
        reason = printable(first_line(error), 300)
        self.once(f"{what}/{sort}", f"{what} ({sort}: {reason}); training goes on")
        log.debug("ddpwatch: traceback of the %s fault", stage, exc_info=error)

    @contextlib.contextmanager
    def guard(self, stage: Stage, what: str | None = None) -> Iterator[None]:
        """Keeps an exception from reaching the job. Ctrl-C passes."""
        try:
            yield
        except Exception as error:
            self.fault(stage, error, what)
