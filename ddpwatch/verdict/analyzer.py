"""Keeps the state around the pure functions that make a verdict."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ddpwatch.core.detail import Detail
from ddpwatch.core.last_check import LastCheck
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Group, Ranks, ranks_of
from ddpwatch.core.records import WEIGHT_CHANNELS, Channel
from ddpwatch.core.report import Kind, Report, Status, saw_no_gather, saw_non_finite
from ddpwatch.core.warnings import AT_THE_END, SET_UP, JobWarning, WarningCode
from ddpwatch.verdict import warnings
from ddpwatch.verdict.cohorts import representatives
from ddpwatch.verdict.comparison import compare_group, known_other_models
from ddpwatch.verdict.dating import scope_of
from ddpwatch.verdict.devices import Devices
from ddpwatch.verdict.incidents import Incidents, SafeSteps
from ddpwatch.verdict.last_check import LastComparison
from ddpwatch.verdict.problems import about_problems
from ddpwatch.verdict.repairs import with_repair
from ddpwatch.verdict.report_builder import (
    merge,
    total_coverage,
    with_non_finite,
    with_warnings,
    without_set_aside,
)
from ddpwatch.verdict.results import (
    GroupCheck,
    GroupResult,
    GroupState,
    Guard,
    Participants,
    RankLocal,
    Shown,
    Verdict,
    VerdictContext,
)
from ddpwatch.verdict.shard_faults import with_faults

DETAILS_PER_CHECK = 64
_EVIDENCE_REPRESENTATIVES = 8


class Analyzer:
    """Turns the ranks' records into verdicts, and remembers what earlier checks showed."""

    def __init__(
        self,
        options: Options,
        prior: GroupState | None = None,
        shown: Shown = int,
        guard: Guard = contextlib.nullcontext,
    ) -> None:
        self.auto_ignored: frozenset[str] = frozenset()
        self.repaired: set[int] = set()
        """The ranks that the policy has repaired."""
        self.devices = Devices(shown)
        self._options, self._shown, self._guard = options, shown, guard
        self._same_batch: dict[int, Ranks] = {}
        """The ranks that read the same batches, by the key of their group."""
        self._prior = prior or GroupState()
        self._states: dict[Group, GroupState] = {}
        self._evidence_mismatches: Counter[Group] = Counter()
        self._differed: dict[Group, bool] = {}
        """Whether the group's weights differed at its last check, which may await its result."""
        self._incidents, self._safe_steps = Incidents(), SafeSteps()
        self._last = Report(Status.INCONCLUSIVE, -1)
        self._non_finite_at_save: Sequence[str] = ()
        self._about_steps: list[JobWarning] = []
        self._unraised: list[GroupResult] = []
        """Faults in shards for which the ranks have yet to raise. No later check finds them."""

    def wanted(self, check: GroupCheck, allowance: int) -> list[int]:
        """Returns the ranks whose details the verdict needs, at most `allowance` of them."""
        state = self._states.get(check.group, self._prior)
        if check.group.sharded:
            needed = (
                allowance > 1 and check.aligned and (check.differs() or state.uneven_counts(check))
            )
            return representatives(check, allowance) if needed else []
        if allowance < 2 or not check.aligned or not check.differs():
            return []
        if known_other_models(check, state):
            return []
        if check.between_steps or check.differs(*WEIGHT_CHANNELS):
            return representatives(check, allowance)
        # Only the inputs differ. Find out which on the 1st, 2nd, 4th... such check, and leave
        # half of the allowance to groups that have diverged.
        if allowance <= DETAILS_PER_CHECK // 2:
            return []
        self._evidence_mismatches[check.group] += 1
        news = check.differs(Channel.SETTINGS) and not (state.unequal_settings or check.joined)
        if self._evidence_mismatches[check.group].bit_count() > 1 and not news:
            return []
        return representatives(check, _EVIDENCE_REPRESENTATIVES)

    def history_steps(self, check: GroupCheck) -> int:
        """Returns how many steps of history the `wanted` ranks are to add to their details.

        Call it for each check, in order. Earlier ones may still await their results, and one of
        those may be the first that is in sync, or the one that ends an incident.
        """
        state = self._states.get(check.group, self._prior)
        if check.group.sharded:
            differ = check.differs(Channel.OPTIMIZER, Channel.SETTINGS)
            needed = differ or len(set(check.steps.values())) > 1
        else:
            known = self._differed.get(check.group) and self._incidents.covers(check.group)
            self._differed[check.group] = differ = check.differs(*WEIGHT_CHANNELS)
            needed = not known if differ else check.differs(Channel.SETTINGS)
        scope = scope_of(check, state, self._options.every)
        first = scope.start - scope.baseline if scope else 0
        return check.step - first + 1 if needed else 0

    def compare_group(
        self, check: GroupCheck, details: Mapping[int, Detail], hosts: Mapping[int, str]
    ) -> GroupResult:
        if check.same_batch:
            self._same_batch[check.group.key] = ranks_of(check.digests)
        elif len(check.digests) > 1:
            self._same_batch.pop(check.group.key, None)
        state = self._states.get(check.group, self._prior)
        result, self._states[check.group] = compare_group(
            check, details, state, self._context(hosts)
        )
        if result.auto_ignored:
            self.auto_ignored |= result.auto_ignored
        return result

    def conclude(
        self, results: Sequence[GroupResult], participants: Participants, *, whole: bool = True
    ) -> Verdict:
        """Unless the ranks have all read their `whole` models, agreement proves nothing."""
        results = self._with_shard_faults(results, participants)
        participants = without_set_aside(participants, results)
        report = replace(merge(results, participants), every=self._options.every)
        if not whole and report.status is not Status.DIVERGED:
            report = replace(report, status=Status.INCONCLUSIVE, coverage=0.0)
        self.devices.observe(participants)
        found = self._warnings(report, results, participants)
        report = with_warnings(report, found)
        non_finite = saw_non_finite(report) and not participants.non_finite_at_attach
        if non_finite:  # The checks see it too, and so will see when it is over.
            self._non_finite_at_save = ()
        elif self._non_finite_at_save:
            # It may have been undone since the search, so no step raises for it.
            report = with_non_finite(report, self._non_finite_at_save)
            non_finite = participants.between_steps
        verdict = self._incidents.conclude(report, results, non_finite=non_finite)
        report = self._last = self._safe_steps.advise(verdict.report, len(participants.hosts))
        verdict = replace(verdict, report=report, warnings=found, late_ranks=participants.late)
        verdict = self.devices.add_to(verdict)
        repairs = report.fault and self._options.on_divergence == "repair"
        return with_repair(verdict, participants, self.repaired) if repairs else verdict

    def conclude_job(
        self, lasts: Mapping[int, LastCheck], participants: Participants
    ) -> Verdict | None:
        """Returns the verdict on the job's last check, or None if it adds nothing to the others."""
        comparison = LastComparison(lasts, participants.infos, self._context(participants.hosts))
        results = []
        for check in comparison.checks():
            if check.same_batch:
                self._same_batch[check.group.key] = ranks_of(check.digests)
            results.append(comparison.compare(check, self._states.get(check.group, self._prior)))
        read = sum(bool(each.info and not each.unseen) for each in lasts.values())
        whole = read == len(participants.hosts)
        last, verdict = self._last, self.conclude(results, participants, whole=whole)
        report = verdict.report
        report = replace(report, not_repaired=None)  # No rank hears this verdict in time.
        verdict = replace(verdict, report=report, repair_from=None)
        if report.status is Status.DIVERGED:
            report = replace(report, from_history=comparison.from_history)
            return replace(verdict, report=report) if verdict.new_incident else None
        later = report.status is Status.IN_SYNC and not saw_no_gather(report)
        later &= report.step > last.step or last.status is not Status.IN_SYNC
        news = {each.topic for each in verdict.warnings if each.coded or each.topic == AT_THE_END}
        news.difference_update(last.warning_codes, SET_UP)
        return verdict if later or news or verdict.new_incident else None

    def note_resume(self, *, failed: bool) -> None:
        """After a failed resume no step is safe, until another resume has been verified."""
        self._incidents.failed_resume, self._non_finite_at_save = failed, ()

    def note_non_finite(self, names: Sequence[str]) -> None:
        """Takes what the search before a save has found. It holds until the next such search."""
        self._non_finite_at_save = names

    def note_healthy_save(self, step: int) -> None:
        self._safe_steps.add_saved(step)

    def forget_unraised(self) -> None:
        """Call when the ranks are about to raise for the last verdict, or to repair."""
        self._unraised = []

    def rank_local(self) -> RankLocal:
        by_design = frozenset().union(*(state.by_design for state in self._states.values()))
        settings = (name for kind, name in by_design if kind is not Kind.GRADIENT)
        undecided = (state.undecided for state in self._states.values())
        return RankLocal(tuple(self.auto_ignored.union(*undecided)), tuple(settings))

    def _context(self, hosts: Mapping[int, str]) -> VerdictContext:
        return VerdictContext(self._options, self.auto_ignored, hosts, self._shown, self._guard)

    def _with_shard_faults(
        self, results: Sequence[GroupResult], participants: Participants
    ) -> list[GroupResult]:
        found = with_faults(results, participants, self._context(participants.hosts))
        by_group = {result.check.group: result for result in found}
        for old in self._unraised:
            new = by_group.get(old.check.group)
            if new is None or new.status is not Status.DIVERGED:
                by_group[old.check.group] = replace(old, check=new.check) if new else old
        # Only now is it known whether a shard group was in sync.
        topics = {each.topic for info in participants.infos.values() for each in info.warnings}
        in_graph = WarningCode.GRAPH_HIDES_GATHERS in topics
        for group, result in by_group.items():
            if result.check.group.sharded:
                state = self._states.get(group, self._prior)
                if good := result.check.complete and _is_good(result, state, in_graph=in_graph):
                    gathers = state.compared or result.status is Status.IN_SYNC
                    state = replace(state, last_good=result.check.step, compared=gathers)
                    self._states[group] = state
                by_group[group] = replace(result, last_good=state.last_good, cleared=good)
        faulty = (
            r for r in by_group.values() if r.check.group.sharded and r.status is Status.DIVERGED
        )
        if self._options.raises and not participants.between_steps:  # That caller has the result.
            self._unraised = list(faulty)
        return list(by_group.values())

    def _warnings(
        self, report: Report, results: Sequence[GroupResult], participants: Participants
    ) -> tuple[JobWarning, ...]:
        found = [*warnings.about_ranks(participants), *warnings.about_absent_ranks(participants)]
        diverged = report.status is Status.DIVERGED
        found += about_problems(participants.infos, self._shown, diverged=diverged)
        if not participants.between_steps:
            self._about_steps = [warning for warning in found if warning.coded]
        found += self._about_steps  # A check between two steps does not see them.
        found += (warning for result in results for warning in result.warnings)
        # At attach, lazy modules are still empty. One rank alone has no replicas to miss.
        trained, topics = report.step or participants.between_steps, {each.topic for each in found}
        if (
            trained
            and len(participants.hosts) > 1
            and WarningCode.GRAPH_HIDES_GATHERS not in topics
        ):
            coverage = total_coverage(participants.infos.values())
            unread = WarningCode.NOT_FULLY_CHECKED in topics
            found += warnings.about_coverage(coverage, report.uncompared, unread=unread)
        if not diverged:
            found += warnings.about_noise([s.noise for s in self._states.values() if s.noise])
        found += warnings.about_settings(state.unequal_settings for state in self._states.values())
        found += warnings.about_same_batch(set(self._same_batch.values()))
        found += self.devices.warnings()
        return warnings.combined([*found, *warnings.about_non_finite(participants, self._shown)])


def _is_good(result: GroupResult, state: GroupState, *, in_graph: bool) -> bool:
    """Whether a shard group has passed. Equal settings are enough if no gather can be seen."""
    if result.status is not Status.NOTHING_TO_COMPARE:
        return result.status is Status.IN_SYNC
    gathered = state.compared or any(result.check.hashes(Channel.GATHERS).values())
    return result.check.step > 0 and (in_graph or not gathered)
