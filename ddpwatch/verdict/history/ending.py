"""Compares the steps after the last check, once the job has ended.

It goes by the samples that each step left, and so not by what happened to the weights afterwards.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Ranks, ReplicaGroup, group_ranks, ranks_of
from ddpwatch.core.records import GroupInfo, NonFiniteSource
from ddpwatch.core.report import Cause, Finding, Kind, Status, Suspect
from ddpwatch.core.step_history import GroupEnd, LastStep, StepHistory
from ddpwatch.verdict.cohorts import outliers_of
from ddpwatch.verdict.history import dating
from ddpwatch.verdict.history.onset import PairResult
from ddpwatch.verdict.results import GroupCheck, GroupResult, GroupState
from ddpwatch.verdict.shard_groups import step_counts

_UNNAMED = "sampled parameters"
_UNKNOWN = Suspect(
    Cause.UNKNOWN,
    "Nothing in the step history proves why the replicas parted.",
    "Rerun from the last good checkpoint with every=1. The check then sees the inputs of the very "
    "step that does it.",
)


@dataclass(frozen=True)
class RankEnding:
    """What one rank has said as it ended."""

    rank: int
    last: LastStep
    non_finite_source: NonFiniteSource | None = None
    history: StepHistory | None = None
    """Only a few ranks send theirs."""


class EndComparison:
    """Takes the groups one by one, those with the most histories first."""

    def __init__(self, options: Options, shown: dating.Shown, *, joined: bool) -> None:
        self._options, self._shown, self._joined = options, shown, joined
        self._by_design = False
        """Some replicas are equal only at the checks, as under local SGD."""

    def compare(
        self, group: GroupInfo, endings: Sequence[RankEnding], state: GroupState
    ) -> GroupResult | None:
        """None unless the ranks have diverged."""
        steps = {each.rank: each.last.step for each in endings}
        replicas = ReplicaGroup(group.key, group.ranks)
        check = GroupCheck(replicas, {}, steps, joined=self._joined, sharded=group.sharded)
        # A token cannot tell a difference within the tolerance from one beyond it.
        judged = group.sharded or (state.exact and not (state.diverged or self._options.tolerance))
        if not judged or (scope := dating.scope_of(check, state, self._options.every)) is None:
            return None
        ends = {e.rank: end for e in endings for end in e.last.groups if end.group == group.key}
        counts = {rank: steps[rank] + state.lags.get(rank, 0) for rank in ends}
        by_end = group_ranks((rank, (counts[rank], end)) for rank, end in ends.items())
        # First the one that went on longest, so that each other is compared up to its own end.
        cohorts = sorted(by_end.values(), key=lambda each: (-counts[each[0]], -len(each), each[0]))
        if len(cohorts) < 2 or counts[cohorts[0][0]] <= scope.start:
            return None
        histories = {each.rank: each.history for each in endings if each.history}
        results = dating.compare_cohorts(cohorts, histories, scope, state)
        self._by_design |= any(each.by_design for each in results)
        found = dating.date(results, scope, self._shown)
        if group.sharded:
            findings = _unequal_updates(found, steps)
        elif self._by_design:
            return None
        elif findings := tuple(_unequal_samples(results, found)):
            findings += found.explanation.findings if found else ()
        else:
            findings, found = tuple(_unequal_ends(endings, ends, counts)), None
        if not findings:
            return None
        outliers = outliers_of(findings[:1])
        result = GroupResult(
            Status.DIVERGED, state.last_good, findings, (_UNKNOWN,), outliers, check=check
        )
        if found is None:
            return result
        suspects = found.explanation.proven or (_UNKNOWN, *found.explanation.hints)
        return replace(result, suspects=suspects, first_bad=found.onset.step)


def _unequal_updates(found: dating.Dating | None, steps: Mapping[int, int]) -> tuple[Finding, ...]:
    """Of ranks that hold shards of one tensor."""
    if found and found.onset.absence and len(set(steps.values())) > 1:
        return (step_counts(steps),)
    return found.explanation.findings if found and found.shows_unequal_settings else ()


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
    endings: Sequence[RankEnding], ends: Mapping[int, GroupEnd], counts: Mapping[int, int]
) -> Iterator[Finding]:
    """Among ranks that ended at the same step, if one cohort of them has sent no history."""
    exact = (each for each in endings if each.rank in ends and ends[each.rank].exact)
    places = ((e.rank, (counts[e.rank], e.last.collectives, ends[e.rank].form)) for e in exact)
    senders = {each.rank for each in endings if each.history}
    for ranks in group_ranks(places).values():
        cohorts = sorted(group_ranks((rank, ends[rank].token) for rank in ranks).values())
        if len(cohorts) > 1 and any(map(senders.isdisjoint, cohorts)):
            yield Finding(Kind.PARAMETER, _UNNAMED, tuple(cohorts))
