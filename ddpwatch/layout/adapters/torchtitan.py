"""The adapter for torchtitan's SimpleFSDP. Its other trainers use torch's own wrappers."""

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.core.records import Reducer
from ddpwatch.core.report import Kind
from ddpwatch.layout.adapter import Adapter, Claim


class SimpleFSDPAdapter(Adapter):
    """The adapter for one module, whose parameters are DTensors that each use gathers.

    The first axis of their mesh replicates or, if none does, shards.
    """

    wrapper_class = ("", "")
    precedence = 2
    reducer = Reducer(
        "SimpleFSDP's all-reduce",
        "Read each parameter as an attribute of its module, which is what reduces its gradient.",
    )
    hides_gathers = "SimpleFSDP gathers them inside the traced graph"

    @classmethod
    def reads(cls, kind: type) -> bool:
        """It makes a class for each module, and those share no base."""
        return kind.__name__.startswith("SimpleFSDP") and kind.__module__.endswith(".simple_fsdp")

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | None:
        return Claim(mesh_axis=0) if isinstance(tensor, internals.dtensor_class()) else None

    @internals.or_none
    def gradient_group(self) -> dist.ProcessGroup | None:
        for parameter in internals.registries(self.wrapper)[0].values():
            if parameter is not None and (placed := internals.mesh_placement(parameter)):
                return placed.mesh.get_group(0)  # type: ignore[no-any-return]
        return None
