"""Makes one report of several results, such as those of all replica groups at one step."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ddpwatch.core.ranks import NOBODY, Ranks, group_ranks, ranks_of, spell
from ddpwatch.core.records import RankInfo
from ddpwatch.core.report import (
    WEIGHTS,
    Cause,
    Finding,
    Host,
    Outlier,
    Report,
    Status,
    Suspect,
    Uncompared,
)
from ddpwatch.verdict.results import GroupResult, Result

_MAX_FINDINGS = 512
_MIN_FINDINGS = 16
_MAX_EVIDENCE = 64
_RANK_BUDGET = 200_000
"""A finding lists its ranks in full in JSON, so a larger job keeps fewer."""
_MAX_OUTLIERS = 64
_MAX_HOSTED_RANKS = 256
_MAX_WARNINGS = 16
_MAX_NON_FINITE = 16

ON_RANKS = " (on rank"
"""Begins the part of a warning that says where it applies."""


@dataclass(frozen=True)
class Participants:
    """The ranks that took part in a check, and those that did not answer."""

    step: int
    infos: Mapping[int, RankInfo]
    """By rank, of those that took part."""
    hosts: Mapping[int, str]
    unresponsive: Ranks = NOBODY


def merge(results: Sequence[GroupResult], participants: Participants) -> Report:
    infos = participants.infos
    absent = (rank for result in results for rank in _absent(result) if rank not in infos)
    return build_report(_status(results, infos.values()), results, participants, absent)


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
    good = [result.last_good for result in sources]
    listed = [Outlier(r, participants.hosts.get(r, ""), n) for r, n in _most(outliers)]
    non_finite = dict.fromkeys(name for p in infos.values() for name in p.non_finite)
    uncompared = _uncompared(list(infos.values()))
    return Report(
        status,
        participants.step,
        last_good_step=None if not good or None in good else min(s for s in good if s is not None),
        cause=suspects[0].cause if suspects else None,
        suspects=suspects,
        findings=findings,
        omitted_findings=len(found) - len(findings),
        max_drift=max((finding.drift or 0.0 for finding in found), default=0.0),
        diverged_tensors=len({f.name for f in found if f.kind in WEIGHTS}) if diverged else 0,
        diverged_ranks=len({*outliers, *(r for o in diverged for r in o.unexamined)}),
        outliers=tuple(listed),
        hosts=_hosts([*outliers, *missing], infos if diverged else (), participants.hosts),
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
        warnings=_warnings(results, participants),
    )


def _absent(result: GroupResult) -> Iterable[int]:
    check = result.check
    return () if check.complete else (r for r in check.replicas.ranks if r not in check.digests)


def _status(results: Sequence[GroupResult], infos: Iterable[RankInfo]) -> Status:
    statuses = {result.status for result in results}
    if Status.DIVERGED in statuses:
        return Status.DIVERGED
    # A rank that stood alone is covered by `missing_ranks`, if others could be compared.
    if any(o.status is Status.INCONCLUSIVE and len(o.check.digests) > 1 for o in results):
        return Status.INCONCLUSIVE
    if not any(info.compared_tensors for info in infos):
        return Status.NOTHING_TO_COMPARE
    return Status.IN_SYNC if Status.IN_SYNC in statuses else Status.INCONCLUSIVE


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
    ranked = sorted(diverged, key=lambda result: order.index(result.suspects[0].cause))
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
    """Per rank, on average."""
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
        for reason, same in itertools.islice(groups.items(), _MAX_WARNINGS)
    )


def _intervals(infos: Mapping[int, RankInfo]) -> Iterable[str]:
    ranks = group_ranks(sorted((rank, info.every) for rank, info in infos.items()))
    if len(ranks) > 1:
        given = "; ".join(f"{every} on {spell(ranks[every])}" for every in list(ranks)[:4])
        yield (
            "ranks were given different values of every=, so they are compared only at common "
            f"multiples{ON_RANKS}s: {given})"
        )


def _warnings(results: Sequence[Result], participants: Participants) -> tuple[str, ...]:
    texts = [*_intervals(participants.infos), *(text for o in results for text in o.warnings)]
    infos = participants.infos
    ranks = group_ranks((rank, text) for rank, info in infos.items() for text in info.warnings)
    for text, where in itertools.islice(ranks.items(), _MAX_WARNINGS):
        texts.append(text if len(where) == len(infos) else f"{text} (on {spell(where)})")
    return tuple(dict.fromkeys(texts))[:_MAX_WARNINGS]
