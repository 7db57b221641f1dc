"""Guards a job's checkpoints, for `Monitor.checkpoint` and the trainers' callbacks alike.

It checks before a save, writes the manifest after it, and verifies a resume.
"""

from ddpwatch.guard.saves import SaveGuard

__all__ = ["SaveGuard"]
