"""What all parts of one monitor share: its place in the job, its options and its fault log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ddpwatch.core.log import log
from ddpwatch.core.options import Options
from ddpwatch.core.task_thread import TaskThread
from ddpwatch.core.text import StrEnum, first_line, printable

_MAX_TOPICS = 256


class Stage(StrEnum):
    """The part of ddpwatch in which a fault happened: the `stage` label of the metrics."""

    LAYOUT = "layout"
    FINGERPRINT = "fingerprint"
    EXCHANGE = "exchange"
    VERDICT = "verdict"
    OUTPUT = "output"


class Diagnostics:
    """One monitor's own faults and costs. Any thread may call its methods.

    The verdict thread does the counting and logging, so a slow log handler holds up no caller.
    """

    def __init__(self, rank: int = 0) -> None:
        self.verdict_thread = TaskThread()
        """Until it is started, callers do its work."""
        self.errors = dict.fromkeys(Stage, 0)
        self.dropped_checks = 0
        self.training_seconds = 0.0
        """The training thread writes this and `dropped_checks`."""
        self.exchange_seconds = 0.0
        """The exchange thread writes this."""
        self._rank, self._submit = rank, self.verdict_thread.submit
        self._logged: set[str] = set()

    def once(self, topic: str, text: str, level: int = logging.WARNING) -> None:
        """Logs one line, the first time that `topic` comes up."""

        def log_if_new() -> None:
            if topic not in self._logged and len(self._logged) < _MAX_TOPICS:
                self._logged.add(topic)
                log.log(level, "ddpwatch: %s", text)

        self._submit(log_if_new)

    def forget(self, topic: str) -> None:
        """The trouble is over, so it is logged again if it returns."""
        self._submit(lambda: self._logged.discard(topic))

    def count(self, stage: Stage, errors: int = 1) -> None:
        self._submit(lambda: self.errors.update({stage: self.errors[stage] + errors}))

    def fault(self, stage: Stage, error: BaseException, what: str | None = None) -> None:
        """Counts every fault and logs the first of each sort. `what` says what failed."""
        self.count(stage)
        what = what or f"internal error in the {stage} stage on rank {self._rank}"
        sort = type(error).__name__
        reason = printable(first_line(error), 300)
        self.once(f"{what}/{sort}", f"{what} ({sort}: {reason}); training goes on")
        if log.isEnabledFor(logging.DEBUG):
            text = f"ddpwatch: traceback of the {stage} fault"
            self._submit(lambda: log.debug(text, exc_info=error))

    @contextlib.contextmanager
    def guard(self, stage: Stage, what: str | None = None) -> Iterator[None]:
        """Keeps an exception from reaching the job. Ctrl-C passes."""
        try:
            yield
        except Exception as error:
            self.fault(stage, error, what)


attach_listeners: list[Callable[[bool], None]] = []
"""Called before each monitor is made, with whether `ddpwatch run` is making it."""


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int
    size: int
    host: str
    initialized: bool = True
    device: str = "cpu"
    """The device that holds its model."""
    uuid: str | None = None


@dataclass(frozen=True)
class MonitorContext:
    """A monitor's place, options, fault log and clock. Simulations replace the clock."""

    world: World
    options: Options
    diagnostics: Diagnostics
    clock: Callable[[], float] = time.monotonic
