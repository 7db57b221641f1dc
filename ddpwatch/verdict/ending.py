"""Compares the ranks once the job has ended: their last steps, their counts, and all their weights.

A script may change its weights after the last step, as rank 0 does to export them. So a difference
in the final weights is a divergence only if no such change would explain it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ddpwatch.core.detail import Detail
from ddpwatch.core.ending import RankEnding
from ddpwatch.core.ranks import Ranks, ReplicaGroup, spell
from ddpwatch.core.records import Digest, GroupInfo, SyncMechanism
from ddpwatch.core.report import WEIGHTS, Cause, Finding, Kind, Status
from ddpwatch.core.text import listed
from ddpwatch.core.warnings import AT_THE_END, JobWarning, WarningCode
from ddpwatch.verdict import groups, shard_causes, shard_groups
from ddpwatch.verdict.cohorts import grouped, outliers_of, weights_of
from ddpwatch.verdict.groups import CompareOptions
from ddpwatch.verdict.history.ending import UNKNOWN, SampleComparison
from ddpwatch.verdict.participants import Participants
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState

_UNNAMED = "some tensors"

Members = list[tuple[GroupInfo, list[RankEnding]]]


def members_of(endings: Sequence[RankEnding], participants: Participants) -> Members:
    """Each group with its ranks' endings. Those with the most histories come first."""
    members: dict[int, tuple[GroupInfo, list[RankEnding]]] = {}
    for ending in endings:
        for group in participants.infos[ending.rank].replica_groups:
            members.setdefault(group.key, (group, []))[1].append(ending)
    return sorted(members.values(), key=lambda each: -sum(bool(e.records) for e in each[1]))


class EndComparison:
    """Takes the groups one by one, in the order of `members_of`."""

    def __init__(self, options: CompareOptions, *, joined: bool) -> None:
        self.from_history = False
        """Some group's divergence was found in the samples."""
        self._options, self._joined = options, joined
        self._samples = SampleComparison(options.settings, options.shown, joined=joined)

    def compare(
        self, group: GroupInfo, endings: Sequence[RankEnding], state: GroupState
    ) -> GroupResult:
        sampled = None
        with self._options.guard():
            sampled = self._samples.compare(group, endings, state)
        if sampled and sampled.status is Status.DIVERGED:
            self.from_history = True
            return sampled
        result = self._compare_whole(group, endings, state)
        return replace(result, warnings=(*result.warnings, *(sampled.warnings if sampled else ())))

    def _compare_whole(
        self, group: GroupInfo, endings: Sequence[RankEnding], state: GroupState
    ) -> GroupResult:
        # A rank that has yet to finish may still make its steps, unless it has passed them by.
        passed = _passed_steps_by(endings, state)
        finished = [each for each in endings if each.finished or each.rank in passed]
        digests, details = ({}, {}) if group.sharded else _final_records(group, finished)
        check = GroupCheck(
            ReplicaGroup(group.key, group.ranks),
            digests,
            {each.rank: each.step for each in finished or endings},
            group.tensors,
            joined=self._joined,
            explicit=True,
            trained=True,
            sharded=group.sharded,
        )
        result = GroupResult(Status.INCONCLUSIVE, state.last_good, check=check)
        if state.diverged or self._samples.by_design:
            return result
        counts = shard_groups.uneven_counts(check, state) if finished else ()
        skipped = bool(counts and passed)
        if group.sharded and skipped:
            findings, suspect = [shard_groups.step_counts(check.steps)], shard_causes.unequal_steps
            found = replace(result, status=Status.DIVERGED, suspects=(suspect(counts, []),))
            return replace(found, findings=tuple(findings), outliers=outliers_of(findings))
        if group.sharded:
            status = Status.INCONCLUSIVE if counts else Status.NOTHING_TO_COMPARE
            return replace(result, status=status, warnings=tuple(_of_counts(counts)))
        found, _ = groups.compare_group(check, details, state, self._options)
        if found.status is Status.IN_SYNC and (check.complete or not counts):
            return replace(found, warnings=())
        if found.status is Status.DIVERGED and (
            skipped if counts else _is_no_export(found, finished, details, state)
        ):
            # No step's inputs were read, so the other causes that would fit are only guesses.
            first = found.suspects[0]
            return replace(found, suspects=(UNKNOWN if first.cause is Cause.UNKNOWN else first,))
        findings = [finding for finding in found.findings if finding.kind in WEIGHTS]
        cohorts = grouped(digests, weights_of)
        # Those ranks have sent no details. Ranks that never held the same tensors were warned of.
        alike = state.last_good is not None or len({e.layout for e in digests.values()}) == 1
        if len(cohorts) > 1 and alike and not findings:
            findings = [Finding(Kind.PARAMETER, _UNNAMED, tuple(sorted(cohorts)))]
        warnings = tuple(_of_counts(counts)) or tuple(_of_difference(findings, cohorts))
        return replace(result, findings=tuple(findings), warnings=warnings)


def _final_records(
    group: GroupInfo, endings: Sequence[RankEnding]
) -> tuple[dict[int, Digest], dict[int, Detail]]:
    """The details are unpacked only if the digests differ."""
    digests, packed = {}, {}
    for ending in endings:
        if final := ending.final:
            at = [each.key for each in final.info.replica_groups].index(group.key)
            digests[ending.rank] = Digest(final.layouts[at], final.weights[at], 0, 0)
            if ending.records and ending.records.details and ending.records.details[at]:
                packed[ending.rank] = ending.records.details[at]
    differ = len(set(digests.values())) > 1
    return digests, {rank: Detail(data) for rank, data in packed.items() if differ}


def _passed_steps_by(endings: Sequence[RankEnding], state: GroupState) -> set[int]:
    """The ranks that are behind, and took part in a pass after a step that they left out."""
    counts = {each.rank: each.step + state.lags.get(each.rank, 0) for each in endings}
    ahead = max(endings, key=lambda each: counts[each.rank])
    behind = (each for each in endings if counts[each.rank] < counts[ahead.rank] - 1)
    return {each.rank for each in behind if 0 < (ahead.collectives or 0) <= (each.collectives or 0)}


def _is_no_export(
    found: GroupResult,
    endings: Sequence[RankEnding],
    details: Mapping[int, Detail],
    state: GroupState,
) -> bool:
    """An export changes many elements, and leaves two versions. Rounding may leave more."""
    if found.suspects[0].cause is Cause.SINGLE_ELEMENT:
        return True
    forms = (form for detail in details.values() for form in detail.header.forms)
    if found.check.step == state.last_good or any(f.sync is SyncMechanism.MESH for f in forms):
        return False
    versions = (len(each.cohorts) for each in found.findings if each.kind is Kind.PARAMETER)
    return max(versions, default=0) > 2 and all(e.last and e.last.untouched for e in endings)


def _of_counts(counts: Sequence[tuple[int, Ranks]]) -> Iterator[JobWarning]:
    if counts:
        yield JobWarning(
            WarningCode.RANK_NOT_STEPPING,
            f"the ranks ended with different numbers of optimizer steps: "
            f"{shard_causes.spell_counts(counts)}. Unless the job was interrupted, some have left "
            "steps out. Skip a step on all ranks or on none",
        )


def _of_difference(findings: Sequence[Finding], cohorts: Sequence[Ranks]) -> Iterator[JobWarning]:
    if findings:
        others = spell(rank for cohort in cohorts[1:] for rank in cohort)
        yield JobWarning(
            AT_THE_END,
            f"as the job ended, {listed([each.name for each in findings])} differed between "
            f"{others} and {spell(cohorts[0])}. That is harmless if the script changed them after "
            "the last step, as for an export. If it did not, the replicas have diverged since the "
            "last check",
        )
