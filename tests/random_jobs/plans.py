"""Draws a training job from a seed: its layout, its harmless habits, and at most one fault."""

import random
from dataclasses import dataclass

REPLICATED = ("DDP", "DDP", "DDP", "by hand", "ZeRO")
SHARDED = ("fully_shard", "fully_shard", "FSDP1")
ON_FOUR = ("HSDP", "HSDP", "DDP", "fully_shard")

HABITS = (
    "accumulation",
    "added group",
    "all skip",
    "average swapped in",
    "checks before saves",
    "clipping",
    "evaluation",
    "export",
    "frozen layer",
    "logging",
    "many groups",
    "new optimizer",
    "reload",
    "repair",
    "resumed",
    "scheduler",
    "second optimizer",
    "seldom second optimizer",
)
_ANYWHERE = ("rate", "decay", "skip", "stop", "clear", "rebuild", "NaN loss", "NaN element")
_IN_REPLICAS = ("flip", "row", "layer", "gradient", "gradient element")
FAULTS = {
    "DDP": (*_ANYWHERE, *_IN_REPLICAS, "bypass"),
    "by hand": (*_ANYWHERE, *_IN_REPLICAS),
    "ZeRO": ("rate", "decay", "NaN loss", "NaN element"),
    "fully_shard": (*_ANYWHERE, "stale"),
    "FSDP1": ("rate", "decay", "skip", "stop", "clear", "NaN loss"),
    "HSDP": (*_ANYWHERE, *_IN_REPLICAS, "stale"),
}
"""Those that docs/support.md says can be seen. A changed value in a lone shard cannot."""
_NOT_UNDER = {
    "ZeRO": {"added group", "many groups", "new optimizer", "reload", "repair"},
    "by hand": {"new optimizer"},
    "FSDP1": {"average swapped in", "frozen layer", "export", "repair"},
    "fully_shard": {"repair"},
    "HSDP": {"repair"},
}


@dataclass(frozen=True)
class Plan:
    seed: int
    layout: str
    optimizer: str
    depth: int
    every: int
    steps: int
    habits: dict[str, int]
    """Each with the iteration in which it happens, if it does so once."""
    fault: str | None
    fault_rank: int
    fault_at: int
    fault_length: int

    @property
    def sharded(self):
        return self.layout in ("fully_shard", "FSDP1", "HSDP")

    @property
    def start_step(self):
        return 1000 if "resumed" in self.habits else None


def draw(seed, world):
    chance = random.Random(seed)
    layout = chance.choice(ON_FOUR if world == 4 else REPLICATED + SHARDED)
    steps = chance.randrange(8, 45)
    allowed = [habit for habit in HABITS if habit not in _NOT_UNDER.get(layout, ())]
    habits = chance.sample(allowed, chance.randrange(5))
    return Plan(
        seed,
        layout,
        chance.choice(("SGD", "momentum", "AdamW")),
        chance.choice((2, 2, 7)),
        chance.choice((3, 7, 10, 10, 100)),
        steps,
        {habit: chance.randrange(2, steps) for habit in habits},
        chance.choice(FAULTS[layout]) if chance.random() < 0.6 else None,
        chance.randrange(world),
        chance.randrange(2, steps + 1),
        chance.choice((1, 3, 100)),
    )
