"""Reads the tensors of a checkpoint on demand, without running any code from it."""

from ddpwatch.checkpoints.checkpoint import Checkpoint, open_checkpoint
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.checkpoints.manifest import Manifest

__all__ = ["Checkpoint", "CheckpointError", "Manifest", "open_checkpoint"]
