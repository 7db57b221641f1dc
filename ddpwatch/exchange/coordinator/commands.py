"""What the coordinator asks its driver to do."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ddpwatch.core.diagnostics import Stage
from ddpwatch.exchange.messages import CoordinatorMessage, ErrorCount, FinishedCheck
from ddpwatch.verdict.results import Verdict


@dataclass(frozen=True)
class Publish:
    """Report the verdict on rank 0, then send it to all ranks."""

    verdict: Verdict
    finished: tuple[FinishedCheck, ...]
    commit_steps: range | None = None
    """The ranks wait at these steps. If none has timed out yet, commit them all to raising."""


@dataclass(frozen=True)
class Fault:
    """Log and count an exception."""

    stage: Stage
    error: Exception
    what: str | None = None


Command = CoordinatorMessage | Publish | Fault | ErrorCount
"""A CoordinatorMessage is to be sent to all ranks, and an ErrorCount added to the metrics."""


@contextlib.contextmanager
def faults_into(commands: list[Command], stage: Stage) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        commands.append(Fault(stage, error))
