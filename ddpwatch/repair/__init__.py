"""Copies one rank's weights and optimizer state to its replicas."""

from collections.abc import Sequence

from ddpwatch.compat.optimizers import Named, OptimizerView
from ddpwatch.compat.world import devices_of
from ddpwatch.core.context import World
from ddpwatch.layout import LiveTensors
from ddpwatch.layout.units import Unit
from ddpwatch.repair.copying import TrainingState, beyond_repair, copy_from, optimizers_of
from ddpwatch.transport.collectives import open_transport
from ddpwatch.transport.together import together
from ddpwatch.verdict.results import RankLocal

__all__ = ["TrainingState", "beyond_repair", "copy_from", "optimizers_of"]


def optimizers_to_repair(world: World, watched: Named, model: object) -> OptimizerView:
    """A collective. Every rank raises RuntimeError if any cannot reach its master weights."""

    def look() -> bytes:
        optimizers_of(model, watched)
        return b""

    together(open_transport(world, None, devices_of(model)), look, lambda _: b"")
    return optimizers_of(model, watched)


def resync(
    world: World,
    source: int,
    live: LiveTensors,
    optimizers: OptimizerView,
    rank_local: RankLocal,
    units: Sequence[Unit],
) -> None:
    """Calls `copy_from` with a state that the caller has prepared."""
    state = TrainingState(live, optimizers, units)
    copy_from(source, world, dict(enumerate(live.tensors)), lambda: state, lambda: rank_local)
