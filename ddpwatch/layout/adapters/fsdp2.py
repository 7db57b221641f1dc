"""The adapter for `fully_shard`, the second FSDP."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat.internals import dtensor_class, or_none
from ddpwatch.core.report import Kind
from ddpwatch.layout.adapter import Adapter, Claim
from ddpwatch.layout.adapters.fsdp1 import FSDP_REDUCER
from ddpwatch.layout.adapters.fsdp2_unit import FSDP2Unit, current_shard
from ddpwatch.layout.units import Unit


class FSDP2Adapter(Adapter):
    """The adapter for one unit of DTensors. Under HSDP, the mesh's first axis replicates."""

    wrapper_class = ("torch.distributed.fsdp", "FSDPModule")
    precedence = 2
    reducer = FSDP_REDUCER

    def substitutes(self) -> Mapping[tuple[int, str], Tensor | None]:
        """Returns the shards, since the modules hold full copies while the unit is gathered."""
        return _shards(self.wrapper)

    def units(self) -> Iterator[Unit]:
        for group in _parameter_groups(self.wrapper):
            if group.mesh_info.shard_mesh_dim is not None:  # `replicate` has no shards.
                yield FSDP2Unit(group)

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | None:
        return Claim(mesh_axis=0) if isinstance(tensor, dtensor_class()) else None

    @or_none
    def gradient_group(self) -> dist.ProcessGroup | None:
        for group in _parameter_groups(self.wrapper):
            replicas = getattr(group.mesh_info, "replicate_process_group", None)
            return replicas or group.mesh_info.shard_process_group  # type: ignore[no-any-return]
        return None


def _parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [g for g in ([state._fsdp_param_group] if groups is None else groups) if g is not None]


def _shards(module: Any) -> dict[tuple[int, str], Tensor]:
    shards = {}
    for group in _parameter_groups(module):
        for parameter in group.fsdp_params:
            info = parameter._module_info
            names = [info.param_name, *info.shared_param_names]
            for holder, name in zip([info.module, *info.shared_modules], names, strict=True):
                shards[id(holder), name] = current_shard(group, parameter)
    return shards
