"""The state around the pure functions that make a verdict."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.records import Detail
from ddpwatch.core.report import Kind
from ddpwatch.verdict import cohorts, groups
from ddpwatch.verdict.incidents import Incidents
from ddpwatch.verdict.report_builder import Participants, merge
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState, RankLocal, Verdict

DETAILS_PER_CHECK = 64
_EVIDENCE_REPRESENTATIVES = 8


class Analyzer:
    """Turns the ranks' records into verdicts, and remembers what earlier checks showed."""

    def __init__(self, tolerance: float, prior: GroupState | None = None) -> None:
        self.auto_ignored: frozenset[str] = frozenset()
        self._tolerance = tolerance
        self._prior = prior or GroupState()
        self._states: dict[ReplicaGroup, GroupState] = {}
        self._evidence_mismatches: Counter[ReplicaGroup] = Counter()
        self._incidents = Incidents()

    def wanted(self, check: GroupCheck, allowance: int) -> list[int]:
        """The ranks whose details the verdict needs; no more than `allowance`."""
        if allowance < 2 or not check.aligned or len(set(check.digests.values())) < 2:
            return []
        if groups.known_other_models(check, self._states.get(check.replicas, self._prior)):
            return []
        if check.explicit or groups.weights_differ(check):
            return cohorts.representatives(check, allowance)
        # Only the inputs differ. Find out which on the 1st, 2nd, 4th... such check, and leave
        # half of the allowance to groups that have diverged.
        if allowance <= DETAILS_PER_CHECK // 2:
            return []
        self._evidence_mismatches[check.replicas] += 1
        if self._evidence_mismatches[check.replicas].bit_count() > 1:
            return []
        return cohorts.representatives(check, _EVIDENCE_REPRESENTATIVES)

    def compare_group(
        self, check: GroupCheck, details: Mapping[int, Detail], hosts: Mapping[int, str]
    ) -> GroupResult:
        options = groups.CompareOptions(self._tolerance, self.auto_ignored, hosts)
        state = self._states.get(check.replicas, self._prior)
        result, self._states[check.replicas] = groups.compare_group(check, details, state, options)
        if result.auto_ignored:
            self.auto_ignored |= result.auto_ignored
        return result

    def conclude(self, results: Sequence[GroupResult], participants: Participants) -> Verdict:
        return self._incidents.conclude(merge(results, participants), results)

    def rank_local(self) -> RankLocal:
        by_design = frozenset().union(*(state.by_design for state in self._states.values()))
        settings = (name for kind, name in by_design if kind is not Kind.GRADIENT)
        return RankLocal(tuple(self.auto_ignored), tuple(settings))
