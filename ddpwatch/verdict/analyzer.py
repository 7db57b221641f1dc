"""Keeps the memory of a job's verdicts, for the pure functions that make them."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from ddpwatch.core.ranks import Replicas
from ddpwatch.core.records import Detail
from ddpwatch.core.report import Kind
from ddpwatch.verdict import cohorts, groups
from ddpwatch.verdict.incidents import Incidents
from ddpwatch.verdict.report_builder import Attendance, merge
from ddpwatch.verdict.results import Memory, Outcome, Round, Ruling

DETAILS_PER_CHECK = 64
_LESSON_WITNESSES = 8


class Bench:
    """The background thread and a blocking check may use it at the same time."""

    def __init__(self, tolerance: float, prior: Memory | None = None) -> None:
        self.excused: frozenset[str] = frozenset()
        self._tolerance = tolerance
        self._prior = prior or Memory()
        self._memories: dict[Replicas, Memory] = {}
        self._quirks: Counter[Replicas] = Counter()
        self._incidents = Incidents()
        self._lock = threading.Lock()

    def wanted(self, round: Round, allowance: int) -> list[int]:
        """The ranks whose details the verdict needs; no more than `allowance`."""
        if allowance < 2 or not round.aligned or len(set(round.digests.values())) < 2:
            return []
        with self._lock:
            if groups.known_strangers(round, self._memories.get(round.replicas, self._prior)):
                return []
            if round.explicit or groups.weights_differ(round):
                return cohorts.witnesses(round, allowance)
            # Only the evidence differs. Learning which is worth a look ever more rarely, and
            # never at the expense of a set that has diverged.
            if allowance <= DETAILS_PER_CHECK // 2:
                return []
            self._quirks[round.replicas] += 1
            if self._quirks[round.replicas].bit_count() > 1:
                return []
            return cohorts.witnesses(round, _LESSON_WITNESSES)

    def judge(
        self, round: Round, details: Mapping[int, Detail], hosts: Mapping[int, str]
    ) -> Outcome:
        with self._lock:
            terms = groups.Terms(self._tolerance, self.excused, hosts)
            memory = self._memories.get(round.replicas, self._prior)
            outcome, self._memories[round.replicas] = groups.judge(round, details, memory, terms)
            if outcome.excused:
                self.excused |= outcome.excused
            return outcome

    def rule(self, outcomes: Sequence[Outcome], attendance: Attendance) -> Ruling:
        with self._lock:
            return self._incidents.rule(merge(outcomes, attendance), outcomes)

    def by_design(self) -> frozenset[tuple[Kind, str]]:
        with self._lock:
            return frozenset().union(*(memory.by_design for memory in self._memories.values()))
