"""The state around the pure functions that make a verdict."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ddpwatch.core.detail import Detail
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Ranks, ReplicaGroup, ranks_of
from ddpwatch.core.records import GroupInfo
from ddpwatch.core.report import Kind, Report, Status
from ddpwatch.core.warnings import JobWarning
from ddpwatch.verdict import cohorts, groups, settings, shard_faults, shard_groups, warnings
from ddpwatch.verdict.history import dating
from ddpwatch.verdict.history.ending import EndComparison, RankEnding
from ddpwatch.verdict.incidents import Incidents
from ddpwatch.verdict.participants import Participants
from ddpwatch.verdict.report_builder import (
    build_report,
    merge,
    total_coverage,
    with_warnings,
    without_set_aside,
)
from ddpwatch.verdict.results import (
    GroupCheck,
    GroupResult,
    GroupState,
    RankLocal,
    Verdict,
    is_same_batch,
)

DETAILS_PER_CHECK = 64
_EVIDENCE_REPRESENTATIVES = 8


class Analyzer:
    """Turns the ranks' records into verdicts, and remembers what earlier checks showed."""

    def __init__(
        self,
        options: Options,
        prior: GroupState | None = None,
        shown: dating.Shown = int,
        guard: groups.Guard = contextlib.nullcontext,
    ) -> None:
        self.auto_ignored: frozenset[str] = frozenset()
        self._settings, self._shown, self._guard = options, shown, guard
        self._same_batch: dict[int, Ranks] = {}
        """By the key of their group."""
        self._prior = prior or GroupState()
        self._states: dict[ReplicaGroup, GroupState] = {}
        self._evidence_mismatches: Counter[ReplicaGroup] = Counter()
        self._differed: dict[ReplicaGroup, bool] = {}
        """Whether the group's weights differed at its last check, which may await its result."""
        self._incidents = Incidents()
        self._about_steps: list[JobWarning] = []
        self._unraised: list[GroupResult] = []
        """Under "raise", faults in shards. Unlike unequal replicas, no later check finds them."""

    def wanted(self, check: GroupCheck, allowance: int) -> list[int]:
        """The ranks whose details the verdict needs; no more than `allowance`."""
        state = self._states.get(check.replicas, self._prior)
        if check.sharded:
            needed = allowance > 1 and shard_groups.needs_details(check, state)
            return cohorts.representatives(check, allowance) if needed else []
        if allowance < 2 or not check.aligned or len(set(check.digests.values())) < 2:
            return []
        if groups.known_other_models(check, state):
            return []
        if check.explicit or groups.weights_differ(check):
            return cohorts.representatives(check, allowance)
        # Only the inputs differ. Find out which on the 1st, 2nd, 4th... such check, and leave
        # half of the allowance to groups that have diverged.
        if allowance <= DETAILS_PER_CHECK // 2:
            return []
        self._evidence_mismatches[check.replicas] += 1
        news = settings.differ(check) and not (state.unequal_settings or check.joined)
        if self._evidence_mismatches[check.replicas].bit_count() > 1 and not news:
            return []
        return cohorts.representatives(check, _EVIDENCE_REPRESENTATIVES)

    def history_steps(self, check: GroupCheck) -> int:
        """How many steps of history the `wanted` ranks are to add to their details.

        Call it for each check, in order. Earlier ones may still await their results, and one of
        those may be the first that is in sync, or the one that ends an incident.
        """
        state = self._states.get(check.replicas, self._prior)
        if check.sharded:
            optimizers = {digest.optimizer for digest in check.digests.values()}
            differ = settings.differ(check) or len(optimizers) > 1
            needed = differ or len(set(check.steps.values())) > 1
        else:
            known = self._differed.get(check.replicas) and self._incidents.covers(check.replicas)
            self._differed[check.replicas] = differ = groups.weights_differ(check)
            needed = differ and not known
        scope = dating.scope_of(check, state, self._settings.every)
        first = scope.start - scope.baseline if scope else 0
        return check.step - first + 1 if needed else 0

    def compare_group(
        self, check: GroupCheck, details: Mapping[int, Detail], hosts: Mapping[int, str]
    ) -> GroupResult:
        options = groups.CompareOptions(
            self._settings, self.auto_ignored, hosts, self._shown, self._guard
        )
        if check.same_batch:
            self._same_batch[check.replicas.key] = ranks_of(check.digests)
        elif len(check.digests) > 1:
            self._same_batch.pop(check.replicas.key, None)
        state = self._states.get(check.replicas, self._prior)
        compare = shard_groups.compare_group if check.sharded else groups.compare_group
        result, self._states[check.replicas] = compare(check, details, state, options)
        if result.auto_ignored:
            self.auto_ignored |= result.auto_ignored
        return result

    def conclude(self, results: Sequence[GroupResult], participants: Participants) -> Verdict:
        results = self._with_shard_faults(results, participants)
        participants = without_set_aside(participants, results)
        report = replace(merge(results, participants), every=self._settings.every)
        found = self._warnings(report, results, participants)
        verdict = self._incidents.conclude(with_warnings(report, found), results)
        return replace(verdict, warnings=found, late_ranks=participants.late)

    def conclude_job(
        self, endings: Sequence[RankEnding], participants: Participants
    ) -> tuple[Verdict | None, tuple[JobWarning, ...]]:
        """On the steps after the last check: a verdict if an incident began there, and warnings."""
        infos, results = participants.infos, list[GroupResult]()
        members: dict[int, tuple[GroupInfo, list[RankEnding]]] = {}
        for ending in endings:
            for group in infos[ending.rank].replica_groups:
                members.setdefault(group.key, (group, []))[1].append(ending)
        joined = any(info.joined for info in infos.values())
        comparison = EndComparison(self._settings, self._shown, joined=joined)
        for group, own in sorted(
            members.values(), key=lambda m: -sum(bool(e.history) for e in m[1])
        ):
            if is_same_batch([ending.last.batch for ending in own]):
                self._same_batch[group.key] = ranks_of(ending.rank for ending in own)
            state = self._states.get(ReplicaGroup(group.key, group.ranks), self._prior)
            results += filter(None, [comparison.compare(group, own, state)])
        found = self._about_gradients(participants)
        if not results:
            return None, found
        report = replace(
            build_report(Status.DIVERGED, results, participants),
            every=self._settings.every,
            from_history=True,
        )
        report = with_warnings(report, self._warnings(report, results, participants))
        verdict = self._incidents.conclude(report, results)
        return verdict if verdict.new_incident else None, found

    def forget_unraised(self) -> None:
        """The ranks are about to raise for the last verdict, or to repair what they can."""
        self._unraised = []

    def rank_local(self) -> RankLocal:
        by_design = frozenset().union(*(state.by_design for state in self._states.values()))
        settings = (name for kind, name in by_design if kind is not Kind.GRADIENT)
        undecided = (state.undecided for state in self._states.values())
        return RankLocal(tuple(self.auto_ignored.union(*undecided)), tuple(settings))

    def _with_shard_faults(
        self, results: Sequence[GroupResult], participants: Participants
    ) -> list[GroupResult]:
        found = shard_faults.with_faults(results, participants, self._settings.tolerance)
        by_group = {result.check.replicas: result for result in found}
        for old in self._unraised:
            new = by_group.get(old.check.replicas)
            if new is None or new.status is not Status.DIVERGED:
                by_group[old.check.replicas] = replace(old, check=new.check) if new else old
        # Only now is it known whether a shard group was in sync.
        for group, result in by_group.items():
            if result.check.sharded:
                state = self._states.get(group, self._prior)
                if result.check.complete and _is_good(result, state):
                    gathers = state.compared or result.status is Status.IN_SYNC
                    state = replace(state, last_good=result.check.step, compared=gathers)
                    self._states[group] = state
                by_group[group] = replace(result, last_good=state.last_good)
        faulty = (r for r in by_group.values() if r.check.sharded and r.status is Status.DIVERGED)
        if self._settings.raises and not participants.explicit:  # That caller has the result.
            self._unraised = list(faulty)
        return list(by_group.values())

    def _warnings(
        self, report: Report, results: Sequence[GroupResult], participants: Participants
    ) -> tuple[JobWarning, ...]:
        found = [*warnings.of_ranks(participants), *warnings.of_absent_ranks(participants)]
        if not participants.explicit:
            self._about_steps = [warning for warning in found if warning.coded]
        found += self._about_steps  # A check between two steps does not see them.
        found += (warning for result in results for warning in result.warnings)
        # At attach, lazy modules are still empty. One rank alone has no replicas to miss.
        if (report.step or participants.explicit) and len(participants.hosts) > 1:
            coverage = total_coverage(participants.infos.values())
            found += warnings.of_coverage(coverage, report.uncompared)
        if report.status is not Status.DIVERGED:
            found += warnings.of_noise([s.noise for s in self._states.values() if s.noise])
        found += warnings.of_settings(
            [f for s in self._states.values() for f in s.unequal_settings]
        )
        return warnings.combined([*found, *self._about_gradients(participants)])

    def _about_gradients(self, participants: Participants) -> tuple[JobWarning, ...]:
        same = warnings.of_same_batch(set(self._same_batch.values()))
        return (*same, *warnings.of_non_finite(participants, self._shown))


def _is_good(result: GroupResult, state: GroupState) -> bool:
    """Of a shard group. Where nothing is ever gathered, equal settings are all that can be seen."""
    if result.status is not Status.NOTHING_TO_COMPARE:
        return result.status is Status.IN_SYNC
    gathered = state.compared or any(each.gradients for each in result.check.digests.values())
    return result.check.step > 0 and not gathered
