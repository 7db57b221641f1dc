"""Copies one rank's weights and optimizer state to its replicas."""

from ddpwatch.repair.copying import resync
from ddpwatch.repair.masters import optimizers_to_repair
from ddpwatch.repair.shards import beyond_repair

__all__ = ["beyond_repair", "optimizers_to_repair", "resync"]
