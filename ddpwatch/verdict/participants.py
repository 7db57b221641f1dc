"""Who took part in a check, and what is known of the ranks that did not."""

from collections.abc import Mapping
from dataclasses import dataclass

from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.records import NonFiniteSource, RankInfo


@dataclass(frozen=True)
class Participants:
    """The ranks that took part in a check, and those that did not."""

    step: int
    infos: Mapping[int, RankInfo]
    """By rank, of those that took part."""
    hosts: Mapping[int, str]
    unresponsive: Ranks = NOBODY
    late: Ranks = NOBODY
    """Those of the unresponsive whose process has answered."""
    not_stepping: Ranks = NOBODY
    """They take part in training, but have missed two checks in a row."""
    detached: Ranks = NOBODY
    """They have stopped their monitors, and missed two checks in a row."""
    stalled: Ranks = NOBODY
    """They run many backward passes, and no step."""
    explicit: bool = False
    """All ranks called for this check, between two steps."""

    def first_non_finite(self) -> dict[int, NonFiniteSource]:
        """The ranks whose own gradients were the first to hold NaN or Inf."""
        joined = any(info.joined for info in self.infos.values())
        sources = {
            r: source for r, info in self.infos.items() if (source := info.non_finite_source)
        }
        times = {r: (s.collectives if joined else s.step, s.backward) for r, s in sources.items()}
        first = min(times.values(), default=None)
        return {rank: source for rank, source in sources.items() if times[rank] == first}
