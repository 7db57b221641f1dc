"""What a rank tells the coordinator, as it ends, about its weights and its last steps."""

from dataclasses import replace

from ddpwatch.core.ending import EndingRecords, FinalWeights, RankEnding
from ddpwatch.core.records import RankInfo
from ddpwatch.core.step_history import BASELINE_ROWS
from ddpwatch.sampling.record_builder import CheckRecords
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.cohorts import most_representatives

_FIRST_RANKS = 16
_REPLICAS_OF_RANK_0 = 4
"""In each of its groups. Under tensor parallelism, the first ranks may share no replica."""


def ending_of(
    rank: int,
    info: RankInfo,
    counter: StepCounter,
    good_step: int,
    final: CheckRecords | None = None,
    *,
    finished: bool = True,
) -> RankEnding:
    ring, steps, last, source, history = counter.ring, counter.steps, None, None, None
    sends = sends_history(rank, info)
    if ring and steps > good_step and (last := ring.last_step(steps, steps - good_step)):
        source = ring.non_finite_source(steps, in_weights=False)
        rows = steps - good_step + min(info.every, BASELINE_ROWS)
        history = ring.history(steps, rows) if sends else None
    details = _details(rank, final) if final and sends else ()
    return RankEnding(
        rank,
        steps,
        counter.collectives_counter.collectives(),
        finished,
        last,
        source,
        counter.unseen if finished else None,
        _final_weights(final) if final else None,
        EndingRecords(history, details) if history or details else None,
    )


def _final_weights(final: CheckRecords) -> FinalWeights:
    info, digests = final.info, final.summary.digests
    info = replace(info, warnings=tuple(each for each in info.warnings if each.coded))
    return FinalWeights(info, tuple(d.layout for d in digests), tuple(d.weights for d in digests))


def _details(rank: int, final: CheckRecords) -> tuple[bytes, ...]:
    """The more tensors a replica group has, the fewer of its ranks describe them."""
    return tuple(
        bytes(final.detail(group.key))
        if not group.sharded and rank in group.ranks[: most_representatives(group.tensors)]
        else b""
        for group in final.info.replica_groups
    )


def sends_history(rank: int, info: RankInfo) -> bool:
    """A rank cannot wait to be asked: rank 0 may go on for long, as when it saves the model."""
    with_rank_0 = (group.ranks for group in info.replica_groups if group.ranks[0] == 0)
    return rank < _FIRST_RANKS or any(rank in each[:_REPLICAS_OF_RANK_0] for each in with_rank_0)
