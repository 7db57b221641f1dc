"""Copies one rank's weights and optimizer state to its replicas."""

from ddpwatch.repair.copying import resync
from ddpwatch.repair.shards import beyond_repair

__all__ = ["beyond_repair", "resync"]
