"""Sends a few metrics, and each fault's message, to the loggers of a trainer."""

import math
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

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


class Loggers(NamedTuple):
    """A trainer's loggers, and a function for the step at which it would log its own values now."""

    each: Sequence[Logger]
    step: Callable[[], int]


def wandb_logger(run: Callable[[], Any], prefix: str, step_key: str) -> Logger:
    """Adds to W&B's next row, and to its summary, which shows the values at once.

    A row of its own would advance W&B's step, and W&B drops what a script logs for an earlier one.
    """

    def log(values: Mapping[str, object], step: int) -> None:
        row = {prefix + name: value for name, value in values.items()}
        run().log({**row, step_key: step}, commit=False)
        run().summary.update(row)

    return Logger("W&B", log, lambda text, step: log({TEXT_KEY: text}, step))


def as_markdown(text: str) -> str:
    """TensorBoard reads text as Markdown. In a code block, names and paths stay as they are."""
    return textwrap.indent(text, "    ")


def is_a(thing: object, name: str) -> bool:
    """Whether it has a class of this name. Two packages may each have one."""
    return any(base.__name__ == name for base in type(thing).__mro__)


class TrainerLog:
    """Only rank 0's training thread calls it, since a trainer's loggers expect no other."""

    def __init__(
        self, loggers: Loggers, reporters: Sequence[Reporter], diagnostics: Diagnostics
    ) -> None:
        self._loggers: Loggers | None = loggers
        self._reporters, self._diagnostics = reporters, diagnostics
        self._sent: list[ReportHistory] = [ReportHistory()] * len(reporters)
        self._due, self._sent_step = -math.inf, -1

    def send(self, *, last: bool = False, in_step: bool = False) -> None:
        """Call after each step and check. With `last`, it sends even a check without news."""
        histories = [each.history for each in self._reporters]
        pairs = list(zip(histories, self._sent, strict=True))
        if self._loggers is None or all(now is sent for now, sent in pairs):
            return
        faults = [report for now, sent in pairs for report in _begun(now, sent)]
        changed = any(now.healthy != sent.healthy for now, sent in pairs)
        # A monitor would read as not healthy before its first verdict, or FSDP's first gather.
        known = all(each.last_full for each in histories)
        if faults or last or (known and (changed or time.monotonic() >= self._due)):
            self._sent, self._due = histories, time.monotonic() + _ROUTINE_SECONDS
            with self._diagnostics.guard(Stage.OUTPUT, "cannot log to the trainer's loggers"):
                # Some loggers drop a second value for one step.
                self._sent_step = max(self._loggers.step() + in_step, self._sent_step + 1)
                self._send(self._loggers.each, "\n\n".join(map(message, faults)))

    def before_raise(self) -> None:
        """The error leaves from within a step that the trainer has yet to count."""
        self.send(last=True, in_step=True)

    def close(self) -> None:
        """Sends what is left. Call it before the trainer closes its loggers."""
        self.send(last=True)
        self._loggers = None

    def _send(self, loggers: Sequence[Logger], text: str) -> None:
        values = [flat(each.state()) for each in self._reporters]
        metrics = {name: worst(each[name] for each in values) for name, worst in _WORST.items()}
        for logger in loggers:
            with self._diagnostics.guard(Stage.OUTPUT, f"cannot log to {logger.name}"):
                if text and logger.text:
                    logger.text(text, self._sent_step)
                logger.metrics(dict(metrics), self._sent_step)


def _begun(now: ReportHistory, before: ReportHistory) -> list[Report]:
    return [report for kind, report in now.began.items() if before.began.get(kind) is not report]
