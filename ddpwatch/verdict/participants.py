"""Who took part in a check, and what is known of the ranks that did not."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from ddpwatch.core.ranks import NOBODY, Ranks
from ddpwatch.core.records import IN_UPDATED_WEIGHTS, NonFiniteSource, RankInfo
from ddpwatch.core.warnings import JobWarning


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
    stalled: Mapping[int, JobWarning | None] = field(default_factory=dict)
    """Their weights change without a step that is seen. Each has the reason, if it knows."""
    skipping: Ranks = NOBODY
    """Their backward passes go on, and they have missed a check."""
    explicit: bool = False
    """All ranks called for this check, between two steps."""
    callers: Ranks | None = None
    """Of a blocking check. With `group=`, they may be only some of a tensor's replicas."""

    @property
    def joined(self) -> bool:
        return any(info.joined for info in self.infos.values())

    def lacks_training_rank(self, absent: Set[int]) -> bool:
        """Only under `Join` does a rank that gives no weights to compare also train with none."""
        if self.callers is not None:
            return not absent.isdisjoint(self.callers)
        if self.unresponsive or self.not_stepping:
            return True
        return not absent.isdisjoint(self.skipping) if self.joined else bool(absent)

    def first_non_finite(self) -> dict[int, NonFiniteSource]:
        """The ranks whose samples were the first to hold NaN or Inf."""
        joined = self.joined
        sources = {
            r: source for r, info in self.infos.items() if (source := info.non_finite_source)
        }
        times = {r: (s.collectives if joined else s.step, s.backward) for r, s in sources.items()}
        first = min(times.values(), default=None)
        return {rank: source for rank, source in sources.items() if times[rank] == first}

    def non_finite_ranks(self) -> list[int]:
        """Those, if they are not all. An update spreads one rank's NaN, so it points to none."""
        first = self.first_non_finite()
        spread = any(source.backward == IN_UPDATED_WEIGHTS for source in first.values())
        return [] if spread or len(first) == len(self.infos) else sorted(first)
