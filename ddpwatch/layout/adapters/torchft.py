"""The adapter for torchft's `DistributedDataParallel`, whose replicas are in other worlds."""

from torch import Tensor

from ddpwatch.core.report import OTHER_WORLDS, Kind
from ddpwatch.layout.adapter import Excluded
from ddpwatch.layout.adapters.ddp import DDPAdapter


class TorchFTAdapter(DDPAdapter):
    """The adapter that compares nothing: each replica group has a store and ranks of its own."""

    wrapper_class = ("torchft.ddp", "DistributedDataParallel")

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Excluded:
        return Excluded(OTHER_WORLDS, chosen=True)

    def claim_outside(self, *, trained: bool) -> None:
        return None

    def gradient_group(self) -> None:
        return None
