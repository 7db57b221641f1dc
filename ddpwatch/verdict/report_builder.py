"""Makes one report of all the replica sets that were checked at a step."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ddpwatch.core.ranks import NOBODY, Ranks, ranks_of, spell
from ddpwatch.core.records import Profile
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
from ddpwatch.verdict.results import Outcome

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
class Attendance:
    step: int
    profiles: Mapping[int, Profile]
    """By rank, of those that took part."""
    hosts: Mapping[int, str]
    unresponsive: Ranks = NOBODY


def merge(outcomes: Sequence[Outcome], attendance: Attendance) -> Report:
    profiles = attendance.profiles
    status = _status(outcomes, profiles.values())
    diverged = [outcome for outcome in outcomes if outcome.status is Status.DIVERGED]
    sources = diverged or outcomes
    found = [finding for outcome in sources for finding in outcome.findings]
    findings = _worst(found, len(profiles), tolerated=not diverged)
    suspects = likeliest(diverged)
    outliers: Counter[int] = Counter()
    for outcome in diverged:
        outliers.update(outcome.outliers)
    unexamined = ranks_of(itertools.chain(*(outcome.unexamined for outcome in outcomes)))
    absent = (rank for outcome in outcomes for rank in _absent(outcome) if rank not in profiles)
    missing = ranks_of(itertools.chain(absent, attendance.unresponsive))
    good = [outcome.last_good for outcome in sources]
    listed = [Outlier(r, attendance.hosts.get(r, ""), n) for r, n in _most(outliers)]
    non_finite = dict.fromkeys(name for p in profiles.values() for name in p.non_finite)
    uncompared = _uncompared(list(profiles.values()))
    return Report(
        status,
        attendance.step,
        last_good_step=None if not good or None in good else min(s for s in good if s is not None),
        cause=suspects[0].cause if suspects else None,
        suspects=suspects,
        findings=findings,
        omitted_findings=len(found) - len(findings),
        max_drift=max((finding.drift or 0.0 for finding in found), default=0.0),
        diverged_tensors=len({f.name for f in found if f.kind in WEIGHTS}) if diverged else 0,
        diverged_ranks=len({*outliers, *(r for o in diverged for r in o.unexamined)}),
        outliers=tuple(listed),
        hosts=_hosts([*outliers, *missing], profiles if diverged else (), attendance.hosts),
        ranks=ranks_of(profiles),
        missing_ranks=missing,
        unresponsive_ranks=attendance.unresponsive,
        unexamined_ranks=unexamined,
        compared_tensors=_mean([profile.compared_tensors for profile in profiles.values()]),
        compared_bytes=_mean([profile.compared_bytes for profile in profiles.values()]),
        uncompared_bytes=sum(group.nbytes for group in uncompared),
        uncompared=uncompared,
        non_finite_tensors=max((p.non_finite_tensors for p in profiles.values()), default=0),
        non_finite=tuple(non_finite)[:_MAX_NON_FINITE],
        warnings=_warnings(outcomes, attendance),
        time=time.time(),
    )


def _absent(outcome: Outcome) -> Iterable[int]:
    round = outcome.round
    return () if round.complete else (r for r in round.replicas.ranks if r not in round.digests)


def _status(outcomes: Sequence[Outcome], profiles: Iterable[Profile]) -> Status:
    statuses = {outcome.status for outcome in outcomes}
    if Status.DIVERGED in statuses:
        return Status.DIVERGED
    # A rank that stood alone is covered by `missing_ranks`, if others could be compared.
    if any(o.status is Status.INCONCLUSIVE and len(o.round.digests) > 1 for o in outcomes):
        return Status.INCONCLUSIVE
    if not any(profile.compared_tensors for profile in profiles):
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


def likeliest(diverged: Sequence[Outcome]) -> tuple[Suspect, ...]:
    order = list(Cause)
    ranked = sorted(diverged, key=lambda outcome: order.index(outcome.suspects[0].cause))
    suspects: dict[Cause, Suspect] = {}
    for suspect in (*ranked[0].suspects, *(o.suspects[0] for o in ranked)) if ranked else ():
        if suspect.cause is not Cause.UNKNOWN or not suspects:
            suspects.setdefault(suspect.cause, suspect)
    return tuple(suspects.values())


def _most(outliers: Counter[int]) -> list[tuple[int, int]]:
    return sorted(outliers.items(), key=lambda pair: (-pair[1], pair[0]))[:_MAX_OUTLIERS]


def _hosts(first: list[int], then: Iterable[int], hosts: Mapping[int, str]) -> tuple[Host, ...]:
    wanted = dict.fromkeys(rank for rank in itertools.chain(first, sorted(then)) if rank in hosts)
    ranks: dict[str, list[int]] = {}
    for rank in sorted(itertools.islice(wanted, _MAX_HOSTED_RANKS)):
        ranks.setdefault(hosts[rank], []).append(rank)
    return tuple(Host(name, ranks_of(members)) for name, members in ranks.items())


def _mean(values: Sequence[int]) -> int:
    return -(-sum(values) // len(values)) if values else 0


def _uncompared(profiles: Sequence[Profile]) -> tuple[Uncompared, ...]:
    """Per rank, on average."""
    groups: dict[str, list[Uncompared]] = {}
    for profile in profiles:
        for group in profile.uncompared:
            groups.setdefault(group.reason, []).append(group)
    return tuple(
        Uncompared(
            reason,
            -(-sum(group.tensors for group in same) // len(profiles)),
            -(-sum(group.nbytes for group in same) // len(profiles)),
            same[0].examples,
        )
        for reason, same in itertools.islice(groups.items(), _MAX_WARNINGS)
    )


def _intervals(profiles: Mapping[int, Profile]) -> Iterable[str]:
    ranks: dict[int, list[int]] = {}
    for rank, profile in sorted(profiles.items()):
        ranks.setdefault(profile.every, []).append(rank)
    if len(ranks) > 1:
        given = "; ".join(f"{every} on {spell(ranks[every])}" for every in list(ranks)[:4])
        yield (
            "ranks were given different values of every=, so they are compared only at common "
            f"multiples{ON_RANKS}s: {given})"
        )


def _warnings(outcomes: Sequence[Outcome], attendance: Attendance) -> tuple[str, ...]:
    texts = [*_intervals(attendance.profiles), *(text for o in outcomes for text in o.warnings)]
    ranks: dict[str, list[int]] = {}
    for rank, profile in attendance.profiles.items():
        for text in profile.warnings:
            ranks.setdefault(text, []).append(rank)
    for text, where in itertools.islice(ranks.items(), _MAX_WARNINGS):
        texts.append(
            text if len(where) == len(attendance.profiles) else f"{text} (on {spell(where)})"
        )
    return tuple(dict.fromkeys(texts))[:_MAX_WARNINGS]
