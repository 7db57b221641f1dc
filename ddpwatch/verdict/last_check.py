"""Judges the job's last check: first the samples of the last steps, then the final weights.

A script may change its weights after the last step, as rank 0 does to export them. So a difference
in the final weights is a divergence only if no such change would explain it. The samples were taken
as each step ended, and need no such care.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ddpwatch.core.detail import Detail
from ddpwatch.core.last_check import LastCheck, LastDetails
from ddpwatch.core.ranks import Ranks, format_ranks, group_ranks, ranks_of
from ddpwatch.core.records import (
    WEIGHT_CHANNELS,
    BatchSign,
    Channel,
    CheckSummary,
    Digest,
    RankInfo,
    SyncMechanism,
    digest_of,
)
from ddpwatch.core.report import WEIGHTS, Cause, Finding, Kind, Status
from ddpwatch.core.text import listed
from ddpwatch.core.warnings import AT_THE_END, JobWarning, WarningCode
from ddpwatch.verdict import warnings
from ddpwatch.verdict.cohorts import grouped, outliers_of
from ddpwatch.verdict.comparison import compare_group, step_counts
from ddpwatch.verdict.dating import FirstBadStep, HistoryComparison, scope_of
from ddpwatch.verdict.evidence import Evidence
from ddpwatch.verdict.onset import PairResult
from ddpwatch.verdict.results import (
    GroupCheck,
    GroupResult,
    GroupState,
    VerdictContext,
    group_checks,
)
from ddpwatch.verdict.rules import Diagnosis, suspects_of, unknown_cause
from ddpwatch.verdict.weights import describe_counts

_UNNAMED = "some tensors"
_UNNAMED_SAMPLES = "sampled parameters"


class LastComparison:
    """Compares the groups one by one. What an earlier group shows holds for the later ones."""

    def __init__(
        self, lasts: Mapping[int, LastCheck], infos: Mapping[int, RankInfo], context: VerdictContext
    ) -> None:
        self.from_history = False
        """Some group's divergence was found in the samples."""
        self._lasts, self._infos, self._context = lasts, infos, context
        self._histories = {
            rank: last.details.history
            for rank, last in lasts.items()
            if last.details and last.details.history
        }
        self._by_design = False
        """Some replicas are equal only at the checks, as under local SGD."""

    def checks(self) -> list[GroupCheck]:
        """Returns a check for each group. Those whose ranks sent the most details come first."""
        lasts, joined = self._lasts, any(info.joined for info in self._infos.values())
        summaries = {
            rank: CheckSummary(last.step, None, last.digests, batch=BatchSign(last.batch))
            for rank, last in lasts.items()
        }
        checks = group_checks(self._infos, summaries)
        checks.sort(key=lambda check: -sum(bool(lasts[rank].details) for rank in check.steps))
        return [replace(check, joined=joined, trained=True) for check in checks]

    def compare(self, check: GroupCheck, state: GroupState) -> GroupResult:
        sampled = None
        with self._context.guard():
            sampled = self._compare_samples(check, state)
        if sampled and sampled.status is Status.DIVERGED:
            self.from_history = True
            return sampled
        result = self._compare_weights(check, state)
        return replace(result, warnings=(*result.warnings, *(sampled.warnings if sampled else ())))

    def _compare_samples(self, check: GroupCheck, state: GroupState) -> GroupResult | None:
        """Returns None unless the ranks have diverged, or there is a warning."""
        options, sharded = self._context.options, check.group.sharded
        # A sample's hash cannot tell a difference within the tolerance from one beyond it.
        judged = sharded or (state.exact and not (state.diverged or options.tolerance))
        if not judged or (scope := scope_of(check, state, options.every)) is None:
            return None
        digests = {rank: each for rank, each in check.digests.items() if each[Channel.SAMPLES]}
        counts = {rank: check.steps[rank] + state.lags.get(rank, 0) for rank in digests}
        ends = {r: (counts[r], d[Channel.SAMPLES], d[Channel.SETTINGS]) for r, d in digests.items()}
        # The cohort that went on longest is first, so that each other is compared to its own end.
        cohorts = sorted(grouped(ends), key=lambda ranks: -counts[ranks[0]])
        if len(cohorts) < 2 or counts[cohorts[0][0]] <= scope.start:
            return None
        histories = HistoryComparison(cohorts, self._histories, scope, state, self._context)
        self._by_design |= any(pair.by_design for pair in histories.pairs)
        check = GroupCheck(
            check.group, {}, {r: check.steps[r] for r in digests}, joined=check.joined
        )
        result = GroupResult(Status.DIVERGED, state.last_good, check=check)
        if sharded:
            if (unequal := histories.unequal_updates()) is None:
                return None
            result = replace(result, findings=unequal.findings, suspects=unequal.suspects)
            return replace(result, outliers=unequal.outliers, first_bad=unequal.first_bad)
        if self._by_design:
            return None
        found = histories.first_bad_step()
        if findings := tuple(_unequal_samples(histories.pairs, found)):
            findings += found.findings if found else ()
        elif findings := tuple(self._unequal_digests(digests, counts)):
            found = None
        elif not check.joined and (text := histories.unequal_settings()):
            warned = tuple(warnings.about_settings([text]))
            return GroupResult(Status.INCONCLUSIVE, warnings=warned, check=check)
        else:
            return None
        proven, hints = found.diagnosis if found else Diagnosis()
        return replace(
            result,
            findings=findings,
            outliers=outliers_of(findings[:1]),
            suspects=proven or (unknown_cause(Evidence(self._context)), *hints),
            first_bad=found.onset.step if found else None,
        )

    def _unequal_digests(
        self, digests: Mapping[int, Digest], counts: Mapping[int, int]
    ) -> Iterator[Finding]:
        """Compares ranks that ended at the same point, if one cohort of them sent no history."""
        points = ((r, (counts[r], d[Channel.SAMPLE_POINT])) for r, d in digests.items())
        for (_, point), ranks in group_ranks(points).items():
            cohorts = sorted(grouped({rank: digests[rank][Channel.SAMPLES] for rank in ranks}))
            if point and len(cohorts) > 1 and any(map(self._histories.keys().isdisjoint, cohorts)):
                yield Finding(Kind.PARAMETER, _UNNAMED_SAMPLES, tuple(cohorts))

    def _compare_weights(self, check: GroupCheck, state: GroupState) -> GroupResult:
        # A rank that has yet to finish may still make its steps, unless it has passed them by.
        lasts, sharded = [self._lasts[rank] for rank in check.steps], check.group.sharded
        passed = _passed_steps_by(lasts, state)
        finished = [each for each in lasts if each.finished or each.rank in passed]
        digests = {
            each.rank: digest_of({c: check.digests[each.rank][c] for c in WEIGHT_CHANNELS})
            for each in finished
            if each.info and not sharded
        }
        check = replace(check, digests=digests, steps={e.rank: e.step for e in finished or lasts})
        result = GroupResult(Status.INCONCLUSIVE, state.last_good, check=check)
        if state.diverged or self._by_design:
            return result
        counts = state.uneven_counts(check, alone=True) if finished else ()
        skipped = bool(counts and passed)
        if sharded and skipped:
            findings, case = (
                [step_counts(check)],
                Evidence(self._context, sharded=True, counts=counts),
            )
            result = replace(result, status=Status.DIVERGED, suspects=suspects_of(case))
            return replace(result, findings=tuple(findings), outliers=outliers_of(findings))
        if sharded:
            status = Status.INCONCLUSIVE if counts else Status.NOTHING_TO_COMPARE
            return replace(result, status=status, warnings=tuple(_warn_of_counts(counts)))
        details = dict(self._details(check)) if check.differs() else {}
        found, _ = compare_group(check, details, state, self._context)
        if found.status is Status.IN_SYNC and (check.complete or not counts):
            return replace(found, warnings=())
        if found.status is Status.DIVERGED and (
            skipped if counts else _is_no_export(found, finished, details, state)
        ):
            # No step's inputs were read, so the other causes that would fit are only guesses.
            unknown = found.suspects[0].cause is Cause.UNKNOWN
            first = unknown_cause(Evidence(self._context)) if unknown else found.suspects[0]
            return replace(found, suspects=(first,))
        findings = [finding for finding in found.findings if finding.kind in WEIGHTS]
        cohorts = grouped(digests)
        # Digests may differ with no detail to name a tensor. Different models have their warning.
        alike = state.last_good is not None or not check.differs(Channel.TENSORS)
        if len(cohorts) > 1 and alike and not findings:
            findings = [Finding(Kind.PARAMETER, _UNNAMED, tuple(sorted(cohorts)))]
        warned = tuple(_warn_of_counts(counts)) or tuple(_warn_of_difference(findings, cohorts))
        return replace(result, findings=tuple(findings), warnings=warned)

    def _details(self, check: GroupCheck) -> Iterator[tuple[int, Detail]]:
        for rank in check.digests:
            sent = self._lasts[rank].details or LastDetails()
            for info, packed in zip(self._infos[rank].groups, sent.details, strict=False):
                if packed and info.group == check.group:
                    yield rank, Detail(packed)


def _unequal_samples(
    results: Sequence[PairResult], found: FirstBadStep | None
) -> Iterator[Finding]:
    """Where each replica computes its own gradient, a difference without a cause may be noise."""
    explained = bool(found and found.diagnosis.proven)
    parted: dict[str, list[Ranks]] = {}
    for result in results:
        for column in result.weights if result.last and result.last.sure else ():
            if column.link and (column.link.exact or explained):
                parted.setdefault(column.name, []).append(result.sides[1].ranks)
    everyone = {rank for result in results for side in result.sides for rank in side.ranks}
    for name, cohorts in parted.items():
        rest = ranks_of(everyone.difference(*cohorts))
        yield Finding(Kind.PARAMETER, name, tuple(sorted([rest, *cohorts])))


def _passed_steps_by(lasts: Sequence[LastCheck], state: GroupState) -> set[int]:
    """Returns the ranks that are behind, and ran a pass after a step that they left out."""
    counts = {each.rank: each.step + state.lags.get(each.rank, 0) for each in lasts}
    ahead = max(lasts, key=lambda each: counts[each.rank])
    behind = (each for each in lasts if counts[each.rank] < counts[ahead.rank] - 1)
    return {each.rank for each in behind if 0 < (ahead.collectives or 0) <= (each.collectives or 0)}


def _is_no_export(
    found: GroupResult,
    lasts: Sequence[LastCheck],
    details: Mapping[int, Detail],
    state: GroupState,
) -> bool:
    """Whether no export explains the difference. One changes many elements, on one side."""
    if found.suspects[0].cause is Cause.SINGLE_ELEMENT:
        return True
    forms = (form for detail in details.values() for form in detail.table.forms)
    if found.check.step == state.last_good or any(f.sync is SyncMechanism.MESH for f in forms):
        return False
    versions = (len(each.cohorts) for each in found.findings if each.kind is Kind.PARAMETER)
    return max(versions, default=0) > 2 and all(each.untouched for each in lasts)


def _warn_of_counts(counts: Sequence[tuple[int, Ranks]]) -> Iterator[JobWarning]:
    if counts:
        yield JobWarning(
            WarningCode.RANK_NOT_STEPPING,
            f"the ranks ended with different numbers of optimizer steps: "
            f"{describe_counts(counts)}. Unless the job was interrupted, some have left "
            "steps out. Skip a step on all ranks or on none",
        )


def _warn_of_difference(
    findings: Sequence[Finding], cohorts: Sequence[Ranks]
) -> Iterator[JobWarning]:
    if findings:
        others = format_ranks(rank for cohort in cohorts[1:] for rank in cohort)
        yield JobWarning(
            AT_THE_END,
            f"as the job ended, {listed([each.name for each in findings])} differed between "
            f"{others} and {format_ranks(cohorts[0])}. That is harmless if the script changed "
            "them after the last step, as for an export. If it did not, the replicas have "
            "diverged since the last check",
        )
