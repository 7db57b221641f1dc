"""Which tensors a model has, and which ranks must hold the same values of each."""

from ddpwatch.layout.entries import Layout, Replication, ShardInfo, SkippedTensor, TensorInfo
from ddpwatch.layout.overrides import (
    Declared,
    LayoutOverrides,
    as_module,
    checked_group,
    declarations,
)
from ddpwatch.layout.tracker import LayoutTracker, LiveTensors, Watchable

__all__ = [
    "Declared",
    "Layout",
    "LayoutOverrides",
    "LayoutTracker",
    "LiveTensors",
    "Replication",
    "ShardInfo",
    "SkippedTensor",
    "TensorInfo",
    "Watchable",
    "as_module",
    "checked_group",
    "declarations",
]
