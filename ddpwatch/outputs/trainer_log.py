"""Sends a few metrics, and each fault's message, to the loggers of a trainer."""

import math
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.report import Report, message
from ddpwatch.outputs.metrics import flat
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.outputs.state import ReportHistory

TEXT_KEY = "ddpwatch/fault"
_WORST: Mapping[str, Callable[..., float]] = {
    "ddpwatch/healthy": min,
    "ddpwatch/diverged": max,
    "ddpwatch/max_drift_ratio": max,
    "ddpwatch/coverage_ratio": min,
    "ddpwatch/safe_step": min,
}
"""The metrics, and how to get the worst of several monitors'."""
_ROUTINE_SECONDS = 30.0
"""Some loggers wait for a disk or a server, so checks that bring no news are sent seldom."""


class Logger(NamedTuple):
    """One of a trainer's loggers. Both functions also take the step."""

    name: str
    metrics: Callable[[dict[str, float], int], object]
    text: Callable[[str, int], object] | None = None


def as_markdown(text: str) -> str:
    """TensorBoard reads text as Markdown. In a code block, names and paths stay as they are."""
    return textwrap.indent(text, "    ")


def is_a(thing: object, name: str) -> bool:
    """Whether it has a class of this name. Two packages may each have one."""
    return any(base.__name__ == name for base in type(thing).__mro__)


class TrainerLog:
    """Only rank 0's training thread calls it, since a trainer's loggers expect no other."""

    def __init__(
        self,
        loggers: Sequence[Logger],
        reporters: Sequence[Reporter],
        diagnostics: Diagnostics,
        step: int,
    ) -> None:
        self._loggers, self._reporters, self._diagnostics = list(loggers), reporters, diagnostics
        self._sent: list[ReportHistory] = [ReportHistory()] * len(reporters)
        self._due = -math.inf
        self._step = step

    def send(self, step: int, *, last: bool = False) -> None:
        """Call after each step. With `last`, it sends even a check that brings no news."""
        self._step = step
        pairs = [
            (each.history, sent) for each, sent in zip(self._reporters, self._sent, strict=True)
        ]
        # Before the first step, a check of FSDP has seen no gather, and would read as not healthy.
        if all(now is sent or not (now.last_full or now.began or last) for now, sent in pairs):
            return
        faults = [report for now, sent in pairs for report in _begun(now, sent)]
        changed = any(now.healthy != sent.healthy for now, sent in pairs)
        if faults or changed or last or time.monotonic() >= self._due:
            self._sent, self._due = [now for now, _ in pairs], time.monotonic() + _ROUTINE_SECONDS
            self._send("\n\n".join(map(message, faults)))

    def before_raise(self) -> None:
        """The error leaves from within a step that the trainer has yet to count."""
        self.send(self._step + 1, last=True)

    def close(self) -> None:
        """Sends what is left. Call it before the trainer closes its loggers."""
        self.send(self._step, last=True)
        self._loggers = []

    def _send(self, text: str) -> None:
        values = [flat(each.state()) for each in self._reporters]
        metrics = {name: worst(each[name] for each in values) for name, worst in _WORST.items()}
        for logger in self._loggers:
            with self._diagnostics.guard(Stage.OUTPUT, f"cannot log to {logger.name}"):
                if text and logger.text:
                    logger.text(text, self._step)
                logger.metrics(dict(metrics), self._step)


def _begun(now: ReportHistory, before: ReportHistory) -> list[Report]:
    return [report for kind, report in now.began.items() if before.began.get(kind) is not report]
