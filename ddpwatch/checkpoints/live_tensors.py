"""The tensors of a state dict that is already in memory."""

from typing import Any

import torch

from ddpwatch.checkpoints.stored import (
    NESTED,
    NO_VALUES,
    ONE_SHARD,
    Computed,
    Spec,
    StoredTensor,
    Unreadable,
)
from ddpwatch.compat import subclasses


def live_tensor(value: object) -> StoredTensor | None:
    if not isinstance(value, torch.Tensor):
        return None
    # By name, since importing these classes is slow, and fails in builds without distributed.
    lineage = {base.__name__ for base in type(value).__mro__}
    for kind in lineage & {"DTensor", "ShardedTensor"}:
        local = _only_local_part(value, kind)
        if local is None or local.shape != value.size():
            # Gathering it would be a collective, which the other ranks may never join.
            return Unreadable(ONE_SHARD.format(kind=kind))
        return live_tensor(local)
    value = subclasses.without_wrapper(value)
    if subclasses.inner_tensors(value):
        return None  # As in a file, it is read as the tensors inside it.
    if value.is_meta:
        return Unreadable(NO_VALUES)
    if value.is_nested:
        return Unreadable(NESTED)
    if torch.nn.parameter.is_lazy(value):
        return Unreadable("belongs to a lazy module that has not run yet, so it has no values")
    sparse = value.layout != torch.strided
    if not sparse and value.numel() and value.untyped_storage().nbytes() == 0:
        return Unreadable("has no values: its storage was freed, as FSDP does between uses")
    spec = Spec.of(value.dtype, value.shape, sparse)
    address = 0 if sparse else value.data_ptr()
    source = (value.device, address, value.stride(), spec) if address else None
    return Computed(spec, lambda: on_cpu(value), source)


def _only_local_part(tensor: Any, kind: str) -> Any:
    if kind == "DTensor":
        return None if any(p.is_partial() for p in tensor.placements) else tensor.to_local()
    shards = tensor.local_shards()
    return shards[0].tensor if len(shards) == 1 else None


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values, in plain host memory."""
    if tensor.is_quantized:
        return tensor.detach().cpu().dequantize()
    # Resolved first, since torch's strided copy from a GPU would conjugate or negate twice.
    return tensor.detach().resolve_conj().resolve_neg().cpu()
