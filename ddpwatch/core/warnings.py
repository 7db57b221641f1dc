"""What is less than proof of a divergence, but must not go unsaid."""

from dataclasses import dataclass

from ddpwatch.core.text import StrEnum


class WarningCode(StrEnum):
    """The warnings that are also exported as metrics. docs/runbook.md explains each."""

    LOW_COVERAGE = "low_coverage"
    NOT_FULLY_CHECKED = "not_fully_checked"
    GRAPH_HIDES_GATHERS = "graph_hides_gathers"
    RANK_NOT_STEPPING = "rank_not_stepping"
    NO_STEPS_SEEN = "no_steps_seen"
    WEIGHTS_NOT_UPDATING = "weights_not_updating"
    PARAMETERS_NOT_TRAINING = "parameters_not_training"
    FROZEN_WEIGHTS_CHANGED = "frozen_weights_changed"
    STALE_MASTER_WEIGHTS = "stale_master_weights"
    TIE_BROKEN = "tie_broken"
    ROUNDING_NOISE = "rounding_noise"
    HYPERPARAMETERS_DIFFER = "hyperparameters_differ"
    SAME_BATCH = "same_batch"
    NON_FINITE_SOURCE = "non_finite_source"
    WRONG_COMPUTATION = "wrong_computation"


SET_UP = (
    WarningCode.LOW_COVERAGE,
    WarningCode.GRAPH_HIDES_GATHERS,
    WarningCode.ROUNDING_NOISE,
    WarningCode.FROZEN_WEIGHTS_CHANGED,
)
"""The codes that describe how a job is set up. They do not say that anything has gone wrong."""

SHARDS_ONLY = "shards only"
"""The topic of the note on what a check between two steps could do under FSDP."""

MAY_BE_IDLE = "may be idle"
"""The topic of the note on parameters that do not change, and may not be meant to."""

AT_THE_END = "at the end"
"""The topic of what keeps a job from ending in sync, but may be harmless, such as an export."""

_CODES = frozenset(WarningCode)


@dataclass(frozen=True)
class JobWarning:
    """A problem and its fix. Warnings that differ only in their tensors share a topic."""

    topic: str
    """The code, if it has one."""
    text: str
    where: str = ""
    """The ranks, unless it applies to all."""

    @property
    def coded(self) -> bool:
        return self.topic in _CODES

    @property
    def subject(self) -> str:
        """Warnings with one subject say the same. Several things can keep ddpwatch from reading."""
        return self.text if self.topic == WarningCode.NOT_FULLY_CHECKED else self.topic

    def __str__(self) -> str:
        return (
            self.text + f" (on {self.where})" * bool(self.where) + f" [{self.topic}]" * self.coded
        )
