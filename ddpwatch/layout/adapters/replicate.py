"""`replicate()`, the composable form of DDP."""

import sys
from typing import Any

from torch import Tensor

from ddpwatch.compat.internals import or_none
from ddpwatch.core.report import Kind
from ddpwatch.layout.adapter import Claim, Excluded
from ddpwatch.layout.adapters.ddp import DDPAdapter


class ReplicateAdapter(DDPAdapter):
    """It builds a DDP, and so broadcasts the weights, only in its first forward pass."""

    wrapper_class = ("torch.distributed._composable.replicate", "DDP")
    encloses = False

    @property
    @or_none
    def ddp(self) -> Any:
        replicate = sys.modules[self.wrapper_class[0]].replicate
        return getattr(replicate.state(self.wrapper), "_ddp", None)

    @property
    def active(self) -> bool:
        return self.ddp is not None

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | Excluded | None:
        if not self.active:
            return Excluded("replicate() has not run yet")
        return super().claim(tensor, kind, owned=owned)
