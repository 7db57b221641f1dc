"""Tells whether each rank's model holds a checkpoint's values.

Every rank compares its own part with its own copy of the checkpoint; only the results travel.
Against a manifest, the ranks first add up the fingerprints of their pieces.
"""

from ddpwatch.verification.collective import verify

__all__ = ["verify"]
