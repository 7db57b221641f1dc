"""Makes one report of several results, such as those of all replica groups at one step."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import astuple, replace

from ddpwatch.core.ranks import NOBODY, group_ranks, ranks_of
from ddpwatch.core.records import Coverage, RankInfo
from ddpwatch.core.report import (
    FOUND_LOCAL,
    WEIGHTS,
    Cause,
    Finding,
    Host,
    Kind,
    Outlier,
    Report,
    Status,
    Suspect,
    SuspectDevice,
    Uncompared,
)
from ddpwatch.core.warnings import JobWarning
from ddpwatch.verdict.results import GroupResult, Participants, Result, SetAside

_MAX_FINDINGS = 512
_MIN_FINDINGS = 16
_MAX_EVIDENCE = 64
_RANK_BUDGET = 200_000
"""A finding lists its ranks in full in JSON, so a larger job keeps fewer."""
_MAX_OUTLIERS = 64
_MAX_HOSTED_RANKS = 256
_MAX_REASONS = 16
_EXAMPLES = 3
_MAX_NON_FINITE = 16


def merge(results: Sequence[GroupResult], participants: Participants) -> Report:
    """Returns the report on all groups at one step, still without its warnings."""
    infos = participants.infos
    absent = {rank for result in results for rank in _absent(result) if rank not in infos}
    report = build_report(_status(results, participants, absent), results, participants, absent)
    if report.status is Status.NOTHING_TO_COMPARE:
        return replace(report, last_good_step=None)
    return report


def with_warnings(report: Report, warnings: Sequence[JobWarning]) -> Report:
    codes = tuple(dict.fromkeys(str(warning.topic) for warning in warnings if warning.coded))
    return replace(report, warnings=tuple(map(str, warnings)), warning_codes=codes)


def with_non_finite(report: Report, names: Sequence[str]) -> Report:
    shown = tuple(names[:_MAX_NON_FINITE])
    return replace(report, non_finite=shown, non_finite_tensors=len(names), non_finite_ranks=NOBODY)


def without_set_aside(participants: Participants, results: Sequence[GroupResult]) -> Participants:
    """Takes out of the ranks' coverage what the check has found to be rank-local."""
    infos = dict(participants.infos)
    for result in results:
        if aside := [tensor for tensor in result.set_aside if tensor.covered_bytes]:
            less = functools.cache(functools.partial(_less, aside))
            infos.update(
                (rank, less(infos[rank])) for rank in result.check.digests if rank in infos
            )
    return replace(participants, infos=infos)


def total_coverage(infos: Iterable[RankInfo]) -> Coverage:
    counts = Counter(info.coverage for info in infos)
    rows = ([count * value for value in astuple(each)] for each, count in counts.items())
    return Coverage(*map(sum, zip(*rows, strict=True)))


def build_report(
    status: Status,
    results: Sequence[Result],
    participants: Participants,
    absent: Iterable[int] = (),
) -> Report:
    infos = participants.infos
    diverged = [result for result in results if result.status is Status.DIVERGED]
    sources = diverged or results
    found = [finding for result in sources for finding in result.findings]
    findings = _worst(found, len(infos), tolerated=not diverged)
    suspects = likeliest(diverged)
    outliers: Counter[int] = Counter()
    for result in diverged:
        outliers.update(result.outliers)
    unexamined = ranks_of(itertools.chain(*(result.unexamined for result in results)))
    missing = ranks_of(itertools.chain(absent, participants.unresponsive))
    good = [r.last_good for r in sources if r.status is not Status.NOTHING_TO_COMPARE]
    listed = [Outlier(r, participants.hosts.get(r, ""), n) for r, n in _most(outliers)]
    non_finite = dict.fromkeys(name for p in infos.values() for name in p.non_finite)
    broken = _non_finite_ranks(participants)
    uncompared = _uncompared(list(infos.values()))
    differing = {*outliers, *(rank for result in diverged for rank in result.unexamined)}
    return Report(
        status,
        participants.step,
        last_good_step=None if not good or None in good else min(s for s in good if s is not None),
        cause=suspects[0].cause if suspects else None,
        suspects=suspects,
        findings=findings,
        omitted_findings=len(found) - len(findings) + sum(r.omitted_findings for r in sources),
        max_drift=max((finding.drift or 0.0 for finding in found), default=0.0),
        diverged_tensors=len({f.name for f in found if f.kind in WEIGHTS}) if diverged else 0,
        diverged_ranks=len(differing),
        outliers=tuple(listed),
        hosts=_hosts([*outliers, *missing, *broken], infos if diverged else (), participants.hosts),
        ranks=ranks_of(infos),
        missing_ranks=missing,
        unresponsive_ranks=participants.unresponsive,
        unexamined_ranks=unexamined,
        compared_tensors=_mean([info.compared_tensors for info in infos.values()]),
        compared_bytes=_mean([info.compared_bytes for info in infos.values()]),
        uncompared_bytes=sum(group.nbytes for group in uncompared),
        uncompared=uncompared,
        non_finite_tensors=max((p.non_finite_tensors for p in infos.values()), default=0),
        non_finite=tuple(non_finite)[:_MAX_NON_FINITE],
        non_finite_ranks=ranks_of(broken),
        coverage=0.0 if status is Status.INCONCLUSIVE else total_coverage(infos.values()).share,
        suspect_devices=_devices(differing or broken, infos),
    )


def _devices(ranks: Iterable[int], infos: Mapping[int, RankInfo]) -> tuple[SuspectDevice, ...]:
    known = ((rank, infos[rank]) for rank in sorted(ranks) if rank in infos)
    return tuple(
        SuspectDevice(rank=rank, host=info.host, device=info.device, uuid=info.uuid)
        for rank, info in itertools.islice(known, _MAX_HOSTED_RANKS)
    )


def _non_finite_ranks(participants: Participants) -> list[int]:
    """Returns the smallest set of ranks that is known to have had NaN or Inf first."""
    infos = participants.infos.items()
    in_shards = [rank for rank, info in infos if info.non_finite_early]
    in_weights = [rank for rank, info in infos if info.non_finite]
    candidates = (in_shards or in_weights, participants.non_finite_ranks())
    return min(filter(None, reversed(candidates)), key=len, default=[])


def _absent(result: GroupResult) -> Iterable[int]:
    check = result.check
    if check.complete or not check.digests:  # An alarm expects no rank.
        return ()
    return (rank for rank in check.group.ranks if rank not in check.digests)


def _less(aside: Sequence[SetAside], info: RankInfo) -> RankInfo:
    nbytes, old = sum(tensor.nbytes for tensor in aside), info.coverage
    parameters = sum(tensor.covered_bytes for tensor in aside if tensor.kind is Kind.PARAMETER)
    local = Uncompared(FOUND_LOCAL, len(aside), nbytes, tuple(t.name for t in aside[:_EXAMPLES]))
    return replace(
        info,
        compared_tensors=max(info.compared_tensors - len(aside), 0),
        compared_bytes=max(info.compared_bytes - nbytes, 0),
        uncompared=(*info.uncompared, local),
        coverage=replace(
            old,
            compared=max(old.compared - sum(tensor.covered_bytes for tensor in aside), 0),
            compared_parameters=max(old.compared_parameters - parameters, 0),
        ),
    )


def _status(results: Sequence[GroupResult], participants: Participants, absent: Set[int]) -> Status:
    statuses = {result.status for result in results}
    if Status.DIVERGED in statuses:
        return Status.DIVERGED
    # A rank that stood alone is judged below, by who is missing.
    if any(o.status is Status.INCONCLUSIVE and len(o.check.digests) > 1 for o in results):
        return Status.INCONCLUSIVE
    if not any(info.coverage.compared_parameters for info in participants.infos.values()):
        return Status.NOTHING_TO_COMPARE
    in_sync = Status.IN_SYNC in statuses and not participants.lacks_training_rank(absent)
    return Status.IN_SYNC if in_sync else Status.INCONCLUSIVE


def _worst(found: list[Finding], ranks: int, *, tolerated: bool) -> tuple[Finding, ...]:
    limit = max(_MIN_FINDINGS, min(_MAX_FINDINGS, _RANK_BUDGET // max(ranks, 1)))
    weights = [finding for finding in found if finding.kind in WEIGHTS]
    weights.sort(key=lambda f: (-(math.inf if f.drift is None else f.drift), f.cohorts[0][0]))
    evidence = [finding for finding in found if finding.kind not in WEIGHTS]
    if tolerated:
        return (*weights[:_MIN_FINDINGS], *evidence[:limit])
    return (*weights[:limit], *evidence[: min(limit, _MAX_EVIDENCE)])


def likeliest(diverged: Sequence[Result]) -> tuple[Suspect, ...]:
    order = list(Cause)

    def precedence(result: Result) -> tuple[bool, float, int]:
        """A fault spreads from the group in which it was first."""
        cause = result.suspects[0].cause
        return cause is Cause.UNKNOWN, result.first_bad or latest, order.index(cause)

    latest = max((result.first_bad or 0 for result in diverged), default=0)
    ranked = sorted(diverged, key=precedence)
    suspects: dict[Cause, Suspect] = {}
    for suspect in (*ranked[0].suspects, *(o.suspects[0] for o in ranked)) if ranked else ():
        if suspect.cause is not Cause.UNKNOWN or not suspects:
            suspects.setdefault(suspect.cause, suspect)
    return tuple(suspects.values())


def _most(outliers: Counter[int]) -> list[tuple[int, int]]:
    return sorted(outliers.items(), key=lambda pair: (-pair[1], pair[0]))[:_MAX_OUTLIERS]


def _hosts(first: list[int], then: Iterable[int], hosts: Mapping[int, str]) -> tuple[Host, ...]:
    wanted = dict.fromkeys(rank for rank in itertools.chain(first, sorted(then)) if rank in hosts)
    shown = sorted(itertools.islice(wanted, _MAX_HOSTED_RANKS))
    return tuple(Host(*pair) for pair in group_ranks((r, hosts[r]) for r in shown).items())


def _mean(values: Sequence[int]) -> int:
    return -(-sum(values) // len(values)) if values else 0


def _uncompared(infos: Sequence[RankInfo]) -> tuple[Uncompared, ...]:
    """Returns the average over the ranks."""
    groups: dict[str, list[Uncompared]] = {}
    for info in infos:
        for group in info.uncompared:
            groups.setdefault(group.reason, []).append(group)
    return tuple(
        Uncompared(
            reason,
            -(-sum(group.tensors for group in same) // len(infos)),
            -(-sum(group.nbytes for group in same) // len(infos)),
            same[0].examples,
        )
        for reason, same in itertools.islice(groups.items(), _MAX_REASONS)
    )
