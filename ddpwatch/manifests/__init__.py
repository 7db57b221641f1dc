"""Fingerprints of whole tensors, from ranks that each read only their own pieces.

`contributions` reads the pieces, `collective` exchanges their sums, and `assembly` adds them up.
"""

from ddpwatch.layout.model_tensors import LocalShard
from ddpwatch.manifests.collective import manifest

__all__ = ["LocalShard", "manifest"]
