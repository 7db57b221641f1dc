"""What a monitor knows at one moment: the one input of every metric."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ddpwatch.core.diagnostics import Stage
from ddpwatch.core.report import Report, Status


@dataclass(frozen=True)
class MonitorState:
    """The values from which the metrics are made."""

    running: bool
    """False once the monitor is detached or the process is exiting."""
    kernel: str
    world_size: int
    every: int
    steps: int
    """Optimizer steps that this rank has made since attach."""
    attach_time: float
    latest: Report | None
    """The last verdict, whatever its status."""
    incident: Report | None
    """The last diverged verdict, until its ranks have been found in sync again."""
    checks: Mapping[Status, int]
    incidents: int
    errors: Mapping[Stage, int]
    """On rank 0, those of the whole job."""
    dropped_checks: int
    training_seconds: float
    """Wall time that this rank's training thread has spent in ddpwatch."""
    background_seconds: float
    """CPU time of this rank's exchange and verdict threads."""
    last_full: Report | None = None
    non_finite: Report | None = None
    """These two are as in `History`."""


IDLE = MonitorState(False, "", 0, 0, 0, 0.0, None, None, {}, 0, {}, 0, 0.0, 0.0)
"""Of a monitor that never ran."""

ReadState = Callable[[], MonitorState]
