"""The state around the pure functions that make a verdict."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ddpwatch.core.detail import Detail
from ddpwatch.core.ending import RankEnding
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Ranks, ReplicaGroup, ranks_of
from ddpwatch.core.records import BatchSign
from ddpwatch.core.report import Kind, Report, Status, saw_no_gather, saw_non_finite
from ddpwatch.core.warnings import AT_THE_END, SET_UP, JobWarning, WarningCode
from ddpwatch.verdict import cohorts, groups, settings, shard_faults, shard_groups, warnings
from ddpwatch.verdict.ending import EndComparison, members_of
from ddpwatch.verdict.history import dating
from ddpwatch.verdict.incidents import Incidents
from ddpwatch.verdict.participants import Participants
from ddpwatch.verdict.report_builder import merge, total_coverage, with_warnings, without_set_aside
from ddpwatch.verdict.results import (
    GroupCheck,
    GroupResult,
    GroupState,
    RankLocal,
    Verdict,
    is_same_batch,
)
from ddpwatch.verdict.safe_steps import SafeSteps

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
        self._incidents, self._safe_steps = Incidents(), SafeSteps()
        self._last = Report(Status.INCONCLUSIVE, -1)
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
            needed = not known if differ else settings.differ(check)
        scope = dating.scope_of(check, state, self._settings.every)
        first = scope.start - scope.baseline if scope else 0
        return check.step - first + 1 if needed else 0

    def compare_group(
        self, check: GroupCheck, details: Mapping[int, Detail], hosts: Mapping[int, str]
    ) -> GroupResult:
        options = self._compare_options(hosts)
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

    def conclude(
        self, results: Sequence[GroupResult], participants: Participants, *, whole: bool = True
    ) -> Verdict:
        """Unless the ranks have all read their `whole` models, agreement proves nothing."""
        results = self._with_shard_faults(results, participants)
        participants = without_set_aside(participants, results)
        report = replace(merge(results, participants), every=self._settings.every)
        if not whole and report.status is not Status.DIVERGED:
            report = replace(report, status=Status.INCONCLUSIVE, coverage=0.0)
        found = self._warnings(report, results, participants)
        verdict = self._incidents.conclude(with_warnings(report, found), results)
        report = self._last = self._safe_steps.advise(verdict.report, len(participants.hosts))
        return replace(verdict, report=report, warnings=found, late_ranks=participants.late)

    def conclude_job(
        self, endings: Sequence[RankEnding], participants: Participants
    ) -> Verdict | None:
        """On the job's end. None if that adds nothing to the last check."""
        options, results = self._compare_options(participants.hosts), []
        comparison = EndComparison(options, joined=participants.joined)
        for group, own in members_of(endings, participants):
            if is_same_batch([BatchSign(each.last.batch if each.last else 0) for each in own]):
                self._same_batch[group.key] = ranks_of(each.rank for each in own)
            state = self._states.get(ReplicaGroup(group.key, group.ranks), self._prior)
            results.append(comparison.compare(group, own, state))
        whole = sum(bool(e.final and not e.unseen) for e in endings) == len(participants.hosts)
        last, verdict = self._last, self.conclude(results, participants, whole=whole)
        report = verdict.report
        if report.status is Status.DIVERGED:
            report = replace(report, from_history=comparison.from_history)
            return replace(verdict, report=report) if verdict.new_incident else None
        later = report.status is Status.IN_SYNC and not saw_no_gather(report)
        later &= report.step > last.step or last.status is not Status.IN_SYNC
        news = {each.topic for each in verdict.warnings if each.coded or each.topic == AT_THE_END}
        news.difference_update(last.warning_codes, SET_UP)
        return verdict if later or news or saw_non_finite(report) > saw_non_finite(last) else None

    def forget_unraised(self) -> None:
        """The ranks are about to raise for the last verdict, or to repair what they can."""
        self._unraised = []

    def rank_local(self) -> RankLocal:
        by_design = frozenset().union(*(state.by_design for state in self._states.values()))
        settings = (name for kind, name in by_design if kind is not Kind.GRADIENT)
        undecided = (state.undecided for state in self._states.values())
        return RankLocal(tuple(self.auto_ignored.union(*undecided)), tuple(settings))

    def _compare_options(self, hosts: Mapping[int, str]) -> groups.CompareOptions:
        settings, ignored = self._settings, self.auto_ignored
        return groups.CompareOptions(settings, ignored, hosts, self._shown, self._guard)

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
                if good := result.check.complete and _is_good(result, state):
                    gathers = state.compared or result.status is Status.IN_SYNC
                    state = replace(state, last_good=result.check.step, compared=gathers)
                    self._states[group] = state
                by_group[group] = replace(result, last_good=state.last_good, cleared=good)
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
            unread = any(each.topic == WarningCode.NOT_FULLY_CHECKED for each in found)
            found += warnings.of_coverage(coverage, report.uncompared, unread=unread)
        if report.status is not Status.DIVERGED:
            found += warnings.of_noise([s.noise for s in self._states.values() if s.noise])
        found += warnings.of_settings(state.unequal_settings for state in self._states.values())
        found += warnings.of_same_batch(set(self._same_batch.values()))
        return warnings.combined([*found, *warnings.of_non_finite(participants, self._shown)])


def _is_good(result: GroupResult, state: GroupState) -> bool:
    """Of a shard group. Where nothing is ever gathered, equal settings are all that can be seen."""
    if result.status is not Status.NOTHING_TO_COMPARE:
        return result.status is Status.IN_SYNC
    gathered = state.compared or any(each.gradients for each in result.check.digests.values())
    return result.check.step > 0 and not gathered
