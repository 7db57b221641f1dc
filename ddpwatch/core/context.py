"""What all parts of one monitor have in common."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ddpwatch.core.diagnostics import Diagnostics
from ddpwatch.core.options import Options

attach_listeners: list[Callable[[bool], None]] = []
"""Called before each monitor is made, with whether `ddpwatch run` is making it."""


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int
    size: int
    host: str
    initialized: bool = True


@dataclass(frozen=True)
class MonitorContext:
    """A monitor's place, options, fault log and clock. Simulations replace the clock."""

    world: World
    options: Options
    diagnostics: Diagnostics
    clock: Callable[[], float] = time.monotonic
