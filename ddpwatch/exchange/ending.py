"""What a rank tells the coordinator, as it ends, about its steps since the last good check."""

from ddpwatch.core.records import RankInfo
from ddpwatch.core.step_history import BASELINE_ROWS
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.history.ending import RankEnding

_FIRST_RANKS = 16
_REPLICAS_OF_RANK_0 = 4
"""In each of its groups. Under tensor parallelism, the first ranks may share no replica."""


def ending_of(rank: int, info: RankInfo, counter: StepCounter, good_step: int) -> RankEnding | None:
    """None if there is nothing to tell."""
    ring, steps = counter.ring, counter.steps
    if not ring or steps <= good_step or not (last := ring.last_step(steps, steps - good_step)):
        return None
    source = ring.non_finite_source(steps) if ring.ends_non_finite(steps) else None
    rows = steps - good_step + min(info.every, BASELINE_ROWS)
    history = ring.history(steps, rows) if sends_history(rank, info) else None
    return RankEnding(rank, last, source, history)


def sends_history(rank: int, info: RankInfo) -> bool:
    """A rank cannot wait to be asked: rank 0 may go on for long, as when it saves the model."""
    with_rank_0 = (group.ranks for group in info.replica_groups if group.ranks[0] == 0)
    return rank < _FIRST_RANKS or any(rank in each[:_REPLICAS_OF_RANK_0] for each in with_rank_0)
