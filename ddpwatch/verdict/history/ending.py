"""Compares the histories of the steps after the last check, once the job has ended.

It goes by the samples that each step left, and so not by what happened to the weights afterwards.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from ddpwatch.core.ending import RankEnding
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Ranks, ReplicaGroup, group_ranks, ranks_of
from ddpwatch.core.records import GroupInfo
from ddpwatch.core.report import Cause, Finding, Kind, Status, Suspect
from ddpwatch.core.step_history import GroupEnd, LastStep
from ddpwatch.verdict import warnings
from ddpwatch.verdict.cohorts import outliers_of
from ddpwatch.verdict.history import dating
from ddpwatch.verdict.history.onset import PairResult
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState

_UNNAMED = "sampled parameters"
UNKNOWN = Suspect(
    Cause.UNKNOWN,
    "Nothing that was recorded proves why the replicas parted.",
    "Rerun from a safe checkpoint with every=1. The check then sees the inputs of the very "
    "step that does it.",
)


class SampleComparison:
    """Takes the groups one by one, those with the most histories first."""

    def __init__(self, options: Options, shown: dating.Shown, *, joined: bool) -> None:
        self._options, self._shown, self._joined = options, shown, joined
        self.by_design = False
        """Some replicas are equal only at the checks, as under local SGD."""

    def compare(
        self, group: GroupInfo, endings: Sequence[RankEnding], state: GroupState
    ) -> GroupResult | None:
        """None unless the ranks have diverged, or the result has a warning."""
        lasts = {each.rank: each.last for each in endings if each.last}
        steps = {rank: last.step for rank, last in lasts.items()}
        replicas = ReplicaGroup(group.key, group.ranks)
        check = GroupCheck(replicas, {}, steps, joined=self._joined, sharded=group.sharded)
        # A token cannot tell a difference within the tolerance from one beyond it.
        judged = group.sharded or (state.exact and not (state.diverged or self._options.tolerance))
        if not judged or (scope := dating.scope_of(check, state, self._options.every)) is None:
            return None
        ends = {
            r: end for r, last in lasts.items() for end in last.groups if end.group == group.key
        }
        counts = {rank: steps[rank] + state.lags.get(rank, 0) for rank in ends}
        by_end = group_ranks((rank, (counts[rank], end)) for rank, end in ends.items())
        # First the one that went on longest, so that each other is compared up to its own end.
        cohorts = sorted(by_end.values(), key=lambda each: (-counts[each[0]], -len(each), each[0]))
        if len(cohorts) < 2 or counts[cohorts[0][0]] <= scope.start:
            return None
        histories = {e.rank: e.records.history for e in endings if e.records and e.records.history}
        results = dating.compare_cohorts(cohorts, histories, scope, state)
        self.by_design |= any(each.by_design for each in results)
        result = GroupResult(Status.DIVERGED, state.last_good, (), (UNKNOWN,), check=check)
        if group.sharded:
            if (unequal := dating.unequal_updates(results, scope, self._shown)) is None:
                return None
            result = replace(result, findings=unequal.findings, suspects=unequal.suspects)
            return replace(result, outliers=unequal.outliers, first_bad=unequal.first_bad)
        if self.by_design:
            return None
        found = dating.date(results, scope, self._shown)
        if findings := tuple(_unequal_samples(results, found)):
            findings += found.explanation.findings if found else ()
        elif findings := tuple(_unequal_ends(lasts, ends, counts, histories.keys())):
            found = None
        elif not self._joined and (words := dating.unequal_settings(results, scope, self._shown)):
            warned = tuple(warnings.of_settings([words]))
            return GroupResult(Status.INCONCLUSIVE, warnings=warned, check=check)
        else:
            return None
        result = replace(result, findings=findings, outliers=outliers_of(findings[:1]))
        if found is None:
            return result
        suspects = found.explanation.proven or (UNKNOWN, *found.explanation.hints)
        return replace(result, suspects=suspects, first_bad=found.onset.step)


def _unequal_samples(
    results: Sequence[PairResult], found: dating.Dating | None
) -> Iterator[Finding]:
    """Where each replica computes its own gradient, a difference without a cause may be noise."""
    explained = bool(found and found.explanation.proven)
    parted: dict[str, list[Ranks]] = {}
    for result in results:
        for column in result.weights if result.last and result.last.sure else ():
            if column.link and (column.link.exact or explained):
                parted.setdefault(column.name, []).append(result.sides[1].ranks)
    everyone = {rank for result in results for side in result.sides for rank in side.ranks}
    for name, cohorts in parted.items():
        rest = ranks_of(everyone.difference(*cohorts))
        yield Finding(Kind.PARAMETER, name, tuple(sorted([rest, *cohorts])))


def _unequal_ends(
    lasts: Mapping[int, LastStep],
    ends: Mapping[int, GroupEnd],
    counts: Mapping[int, int],
    senders: Set[int],
) -> Iterator[Finding]:
    """Among ranks that ended at the same step, if one cohort of them has sent no history."""
    places = ((r, (counts[r], lasts[r].collectives, e.form)) for r, e in ends.items() if e.exact)
    for ranks in group_ranks(places).values():
        cohorts = sorted(group_ranks((rank, ends[rank].token) for rank in ranks).values())
        if len(cohorts) > 1 and any(map(senders.isdisjoint, cohorts)):
            yield Finding(Kind.PARAMETER, _UNNAMED, tuple(cohorts))
