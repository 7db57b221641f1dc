"""What a rank finds wrong with its parameters although the ranks agree, in a few bytes."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ddpwatch.core.text import StrEnum

SHOWN_PATTERNS = 4
_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)|(?<=\.)\d+$")


class ProblemKind(StrEnum):
    """The first five say why trainable parameters do not change while others do."""

    NO_OPTIMIZER = "no optimizer"
    OPTIMIZER_NEVER_STEPS = "optimizer never steps"
    NO_GRADIENT = "no gradient"
    UPDATES_ROUND_AWAY = "updates round away"
    MAY_BE_IDLE = "may be idle"
    FROZEN_CHANGED = "frozen changed"
    STALE_MASTERS = "stale masters"


@dataclass(frozen=True)
class Problem:
    """The parameters of one rank that have one kind of problem. Its size is bounded."""

    kind: ProblemKind
    example: str
    """The name of one of them."""
    patterns: tuple[str, ...]
    """Patterns that match no other tensor: all of them, or one more than a message shows."""
    share: float
    """Their share of the model's bytes, if all ranks were like this one."""
    amount: float = 0.0
    """A learning rate, a drift, or how many of the optimizer's tensors have left the model."""
    step: int = 0
    """The step at which a drift was measured."""

    @classmethod
    def of(
        cls,
        kind: ProblemKind,
        names: Collection[str],
        sizes: Mapping[str, int],
        amount: float = 0.0,
        step: int = 0,
    ) -> "Problem":
        """`sizes` has the bytes of each of the model's tensors."""
        others = sizes.keys() - set(names)
        alike = defaultdict(list)
        for name in names:
            alike[pattern_of(name)].append(name)
        patterns = []
        for pattern, same in alike.items():
            patterns += [pattern] if same[1:] and not fnmatch.filter(others, pattern) else same
        share = sum(map(sizes.__getitem__, names)) / max(sum(sizes.values()), 1)
        first = tuple(patterns[: SHOWN_PATTERNS + 1])
        return cls(kind, next(iter(names)), first, share, amount, step)


def pattern_of(name: str) -> str:
    """Turns "blocks.3.norm.weight" into "blocks.*.norm.weight"."""
    return _NUMBER.sub("*", name)
