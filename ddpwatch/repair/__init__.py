"""Copies one rank's weights and optimizer state to its replicas."""

from ddpwatch.repair.copying import TrainingState, beyond_repair, copy_from, optimizers_of

__all__ = ["TrainingState", "beyond_repair", "copy_from", "optimizers_of"]
