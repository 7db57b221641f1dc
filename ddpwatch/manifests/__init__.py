"""Fingerprints of whole tensors, from ranks that each read only their own pieces.

contributions -> rounds -> assembly -> collective
"""

from ddpwatch.layout.named_tensors import LocalShard
from ddpwatch.manifests.collective import manifest

__all__ = ["LocalShard", "manifest"]
