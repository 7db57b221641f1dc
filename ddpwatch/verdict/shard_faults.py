"""Adds the faults that ranks have found by themselves to their shard groups' results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddpwatch.core.ranks import Group, ranks_of
from ddpwatch.core.records import FaultyTensor, ShardFault
from ddpwatch.core.report import Cause, Finding, Kind, Status
from ddpwatch.verdict.comparison import with_findings
from ddpwatch.verdict.evidence import Evidence
from ddpwatch.verdict.results import GroupCheck, GroupResult, Participants, VerdictContext
from ddpwatch.verdict.rules import suspects_of
from ddpwatch.verdict.weights import exceeds

_ByRank = dict[int, ShardFault]


def with_faults(
    results: Sequence[GroupResult], participants: Participants, context: VerdictContext
) -> list[GroupResult]:
    found: dict[tuple[int, Cause], _ByRank] = defaultdict(dict)
    for rank, info in participants.infos.items():
        for fault in info.faults:
            if fault.tensors and not _is_tolerated(fault, context.options.tolerance):
                found[fault.group, fault.cause][rank] = fault
    by_key = {result.check.group.key: result for result in results}
    for (key, _), faults in found.items():
        result = by_key.get(key) or _without_digests(key, min(faults), participants)
        by_key[key] = _with(result, dict(sorted(faults.items())), context)
    return list(by_key.values())


def _is_tolerated(fault: ShardFault, tolerance: float) -> bool:
    small = not any(exceeds(tensor.drift, tolerance) for tensor in fault.tensors)
    return small and fault.cause is not Cause.STALE_GATHERED_WEIGHTS


def _without_digests(key: int, rank: int, participants: Participants) -> GroupResult:
    """Returns an empty result for an alarm, which only the ranks with a fault send."""
    groups = (info.group for info in participants.infos[rank].groups if info.group.key == key)
    group = next(groups, Group(key, ranks_of([rank]), sharded=True))
    return GroupResult(Status.INCONCLUSIVE, check=GroupCheck(group, {}, {rank: participants.step}))


def _with(result: GroupResult, faults: _ByRank, context: VerdictContext) -> GroupResult:
    first = min(faults.values(), key=lambda fault: fault.step or 0)
    case = Evidence(context, sharded=True, fault=first, suspect_ranks=ranks_of(faults))
    suspect = suspects_of(case)[0]
    if result.status is not Status.DIVERGED:
        result = replace(result, findings=())
    suspects = {each.cause: each for each in result.suspects}
    outliers = {rank: fault.count for rank, fault in faults.items()}
    if earlier := suspects.get(suspect.cause):  # The copies differ between ranks too.
        suspect = replace(earlier, evidence=f"{earlier.evidence} {suspect.evidence}")
    suspects[suspect.cause] = suspect
    # Of two ranks with unequal copies, the one whose copy is not its own shard is at fault.
    decided = earlier and len(result.check.digests) == 2
    return replace(
        with_findings(result, _findings(faults)),
        status=Status.DIVERGED,
        omitted_findings=result.omitted_findings + first.count - len(first.tensors),
        suspects=tuple(suspects[cause] for cause in Cause if cause in suspects),
        outliers=outliers if decided else {**result.outliers, **outliers},
        first_bad=min(filter(None, (first.step, result.first_bad)), default=None),
    )


def _findings(faults: _ByRank) -> Iterator[Finding]:
    """Each finding has one cohort: the ranks on which the tensor is wrong."""
    by_name: dict[str, dict[int, FaultyTensor]] = defaultdict(dict)
    for rank, fault in faults.items():
        for tensor in fault.tensors:
            by_name[tensor.name][rank] = tensor
    for name, tensors in by_name.items():
        drifts = [tensor.drift for tensor in tensors.values()]
        drift = None if None in drifts else max(filter(None, drifts), default=0.0)
        indices = {tensor.index for tensor in tensors.values()}
        index = indices.pop() if len(indices) == 1 else None
        yield Finding(Kind.PARAMETER, name, (ranks_of(tensors),), drift, index)
