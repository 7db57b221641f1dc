"""Every wait of the exchange, derived from the user's `timeout` and the size of the job."""

from dataclasses import dataclass

from ddpwatch.core.context import MonitorContext
from ddpwatch.core.records import RankInfo

GRACE = 0.5
"""After a check's deadline, the time in which the worker can still ask whether it was committed."""

_POLLS_PER_SECOND = 16_384
"""How often the whole job may poll the store."""
_SMALL_JOB = 256
_QUICKEST = 1e-3
_DETAILS_PER_PAUSE = 6
_LONGEST_QUIET_PAUSE = 7.5
_TIMEOUTS_PER_PAUSE = 10


@dataclass(frozen=True)
class Timing:
    """The seconds that the coordinator waits (`for_*`), and those between polls (`*pause`)."""

    timeout: float
    world_size: int
    steps_wait: bool = False
    """Training steps wait for their verdicts, as under "raise"."""
    scrape_wait: float = 0.0

    @classmethod
    def of(cls, context: MonitorContext) -> "Timing":
        options = context.options
        return cls(options.timeout, context.world.size, options.raises, options.scrape_wait)

    @property
    def margin(self) -> float:
        """The coordinator stops waiting this much before the ranks do, to answer in time."""
        return min(self.timeout / 5, 5.0)

    @property
    def for_ranks(self) -> float:
        return self.timeout - self.margin

    @property
    def for_pauses(self) -> float:
        """While rank 0 evaluates or saves, the others get ahead of it or of their own GPUs."""
        return _TIMEOUTS_PER_PAUSE * self.timeout

    @property
    def for_details(self) -> float:
        return self.timeout / 2

    @property
    def for_other_groups(self) -> float:
        """Replica groups need not keep pace with each other."""
        return min(self.timeout / 2, 10.0)

    @property
    def for_flushed(self) -> float:
        """A rank that has flushed or is skipping may be about to step again."""
        return min(self.timeout / 4, 2.0)

    @property
    def for_committed(self) -> float:
        """A rank waits this much longer for a committed verdict, which is held for the alert."""
        return self.scrape_wait + 2 * self.longest_pause + self.margin

    def listens(self, info: RankInfo | None) -> bool:
        """Whether a rank polls between its own checks, and so can be asked for its position."""
        return self.steps_wait or self.world_size <= _SMALL_JOB or bool(info and info.joined)

    @property
    def shortest_pause(self) -> float:
        return max(_QUICKEST, self.world_size / _POLLS_PER_SECOND)

    @property
    def longest_pause(self) -> float:
        return max(self.shortest_pause, min(self.timeout / 20, 1.0))

    @property
    def longest_quiet_pause(self) -> float:
        """A poll takes half a millisecond of a core that is training, with its caches cold."""
        return max(self.shortest_pause, min(self.timeout / 8, _LONGEST_QUIET_PAUSE))

    @property
    def for_exits(self) -> float:
        """Rank 0 waits this long at most for the others to hear that it is closing, and end."""
        return min(self.longest_quiet_pause, _LONGEST_QUIET_PAUSE) + self.for_flushed + 0.2

    def quiet_pause(self, idle: float) -> float:
        """Returns the pause between polls while no check is open. Each doubles the last."""
        return min(max(idle, self.shortest_pause), self.longest_quiet_pause)

    def coordinator_pause(self, idle: float) -> float:
        """The coordinator polls only one key for every 256 ranks, so it can look more often."""
        return min(max(idle / 4, self.shortest_pause / 16, _QUICKEST), self.longest_pause)

    def pause_for_details(self, requests: int) -> float:
        """While the coordinator reads this many details, polls would only load the store."""
        return min(self.shortest_pause * requests / _DETAILS_PER_PAUSE, self.timeout / 8)

    def pause(self, idle: float) -> float:
        """Returns the pause between polls for an open check, after `idle` seconds without news."""
        return min(max(idle / 4, self.shortest_pause), self.longest_pause)
