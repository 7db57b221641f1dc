"""The adapter for `fully_shard`, the second FSDP."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.internals import dtensor_class, or_none
from ddpwatch.core.report import Kind
from ddpwatch.layout.adapter import (
    Adapter,
    Claim,
    GatheredTensor,
    Origin,
    Pass,
    Unit,
    UnknownUnitError,
)
from ddpwatch.layout.adapters.fsdp1 import FSDP_REDUCER

# An enum's member is slow to look up.
_FORWARD, _BACKWARD, _SHARDS, _KEPT = Pass.FORWARD, Pass.BACKWARD, Origin.SHARDS, Origin.KEPT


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
                shards[id(holder), name] = _current_shard(group, parameter)
    return shards


class FSDP2Unit(Unit):
    """One `FSDPParamGroup`, the `owner`, whose all-gather fills a buffer for each parameter."""

    methods = ("wait_for_unshard",)
    reduces = "post_backward"
    reshard = "reshard()"
    keeps_after_backward = "set_reshard_after_backward(False)"

    def __init__(self, owner: Any) -> None:
        if not getattr(torch._dynamo.config, "skip_fsdp_hooks", True):
            raise UnknownUnitError("the compiler is set to trace FSDP's hooks")
        super().__init__(owner, owner.device)
        passes, states = type(owner._training_state), type(owner._sharded_state)
        self._forward, self._backward = passes.FORWARD, passes.PRE_BACKWARD
        self._sharded, self._unsharded = states.SHARDED, states.UNSHARDED
        self._pending_at_update = owner._all_gather_result is not None

    def shard_group(self) -> dist.ProcessGroup:
        return self.owner.mesh_info.shard_process_group  # type: ignore[no-any-return]

    def keys(self) -> Sequence[Hashable]:
        return [id(_current_shard(self.owner, parameter)) for parameter in self.owner.fsdp_params]

    def copies(self) -> Iterator[tuple[int, Tensor]]:
        for place, parameter in enumerate(self.owner.fsdp_params):
            for name in ("_unsharded_param", "_sharded_post_forward_param"):
                if (copy := getattr(parameter, name, None)) is not None:
                    yield place, copy

    def classify(self) -> tuple[Pass, Origin | None]:
        group = self.owner
        state, held = group._training_state, group._sharded_state
        kind = _FORWARD if state is self._forward else _BACKWARD
        if kind is _BACKWARD and state is not self._backward:
            kind = _BACKWARD if internals.in_backward() else Pass.MANUAL
        if group._all_gather_result is None:
            return kind, _KEPT if held is self._unsharded else None
        if self._pending_at_update:
            self._pending_at_update = False
            return kind, Origin.EARLY
        return kind, _SHARDS if held is self._sharded else Origin.REGATHERED

    def note_update(self) -> None:
        self._pending_at_update = self.owner._all_gather_result is not None

    def stays_gathered(self) -> bool:
        return not self.owner._reshard_after_forward or self.owner._use_post_forward_mesh

    def is_root(self) -> bool:
        return not self.owner._module_fqn

    def is_training(self) -> bool:
        return bool(self.owner.modules[0].training)

    def shard_version(self) -> int:
        shard = self.owner.fsdp_params[0].sharded_param
        return internals.version_of(shard) + internals.version_of(shard._local_tensor)

    def gathered(self) -> Sequence[GatheredTensor]:
        rank = self.owner.mesh_info.shard_mesh_rank
        return [_gathered(parameter, rank) for parameter in self.owner.fsdp_params]

    def local_gradient(self, place: int) -> Tensor | None:
        copy = getattr(self.owner.fsdp_params[place], "_unsharded_param", None)
        return None if copy is None else copy.grad

    def release(self) -> None:
        self.owner._to_sharded()


def _current_shard(group: Any, parameter: Any) -> Tensor:
    """Returns the shard. A loader may have replaced it, which FSDP notices as it first gathers."""
    info = parameter._module_info
    adopted = group._reset_sharded_params
    shard: Tensor = parameter.sharded_param if adopted else getattr(info.module, info.param_name)
    return shard


def _gathered(parameter: Any, rank: int) -> GatheredTensor:
    outputs, shape = parameter.all_gather_outputs, parameter._orig_size
    shard, size = parameter.sharded_param._local_tensor, math.prod(shape)
    written = _is_written(parameter)
    if not outputs[0].untyped_storage().nbytes():  # An extension has made its own copy of them.
        return GatheredTensor(parameter._unsharded_inner_tensors, written=written)
    if len(outputs) > 1 or outputs[0].numel() < size:
        return GatheredTensor(outputs, written=written)
    whole = outputs[0][:size].view(shape)
    # An extension's input comes from `fsdp_pre_all_gather`, which may run a collective.
    if hasattr(shard, "fsdp_pre_all_gather") or not shard.numel():
        return GatheredTensor([whole], written=written)
    axis, start = parameter.fsdp_placement.dim, [0] * len(shape)
    start[axis] = rank * parameter.padded_sharded_param_size[axis]
    own_slice = whole.narrow(axis, start[axis], shard.shape[axis])
    return GatheredTensor([whole], own_slice, shard, tuple(start), written)


def _is_written(parameter: Any) -> bool:
    """Whether the model writes to the gathered copy. FSDP keeps its version at 0 as it gathers."""
    copies = parameter._unsharded_param, parameter.all_gather_outputs[0]
    changed = any(not copy.is_inference() and internals.version_of(copy) for copy in copies)
    return changed or internals.renormalises(parameter._module_info.module)
