"""Keeps what the ranks say as they end, until rank 0 ends too."""

from dataclasses import replace

from ddpwatch.core.ending import RankEnding
from ddpwatch.core.ranks import NOBODY
from ddpwatch.core.records import RankInfo
from ddpwatch.exchange.coordinator.commands import Command, Publish
from ddpwatch.exchange.coordinator.membership import Membership
from ddpwatch.verdict.analyzer import Analyzer


class Endings:
    """No rank waits for their comparison, so only rank 0 learns its result."""

    def __init__(self, analyzer: Analyzer, membership: Membership) -> None:
        self._analyzer, self._membership = analyzer, membership
        self._by_rank: dict[int, RankEnding] = {}

    def add(self, ending: RankEnding) -> None:
        self._by_rank[ending.rank] = ending

    def conclude(self, now: float) -> list[Command]:
        infos: dict[int, RankInfo] = {}
        for rank, ending in sorted(self._by_rank.items()):
            checked = self._membership.state(rank).info
            # The faults in the last check's info have been reported.
            info = ending.final.info if ending.final else checked and replace(checked, faults=())
            if info:
                source = info.non_finite_source or ending.non_finite_source
                warnings = (*info.warnings, *filter(None, [ending.unseen]))
                infos[rank] = replace(info, non_finite_source=source, warnings=warnings)
        endings, self._by_rank = [self._by_rank[rank] for rank in infos], {}
        if not endings:
            return []
        step = max(ending.step for ending in endings)
        participants = self._membership.participants(step, infos, NOBODY, now)
        verdict = self._analyzer.conclude_job(endings, replace(participants, explicit=True))
        return [Publish(verdict, ())] if verdict else []
