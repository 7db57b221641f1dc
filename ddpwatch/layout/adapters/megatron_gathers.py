"""Tells whether a Megatron chunk's weights are final under `overlap_param_gather`."""

from collections.abc import Container
from typing import Any

import torch
import torch.distributed as dist


class LateGathers:
    """A step updates this rank's part of each bucket. The next forward pass gathers the rest."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._groups = (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)
        self._updated: bool | None = None
        """Whether a step has ended since the last one began. None if no step was seen."""
        self._stuck: list[Any] = []
        """A CUDA graph replays their gathers, and not the Python code that resets their flags."""

    def note_step(self, *, ended: bool) -> None:
        self._updated = ended
        self._stuck = [group for group in self._groups if ended and _is_gathered(group)]

    def pending(self) -> list[Any]:
        """The groups of buckets that may have yet to be gathered."""
        if self._updated is None:  # Then the flags do not tell a step from a backward pass.
            # Only a reduce-scatter fills this list, and layer-wise buckets may be all-reduced.
            updated = any(g.cached_grad_buffer_shard_list[0] is not None for g in self._groups)
        else:
            updated = self._updated
        groups = self._groups if updated else ()
        return [group for group in groups if not _is_gathered(group) or group in self._stuck]

    @torch.no_grad()
    def finish(self, present: Container[int]) -> None:
        if self._ddp.ddp_config.reuse_grad_buf_for_mxfp8_param_ag:
            return  # It would overwrite gradients. The step has left the model's weights alone.
        for group in self.pending():
            ranks = dist.get_process_group_ranks(group.intra_distributed_optimizer_instance_group)
            if group.param_gather_handle is not None:
                group.param_gather_handle.wait()
                if hasattr(group, "_post_param_sync") or _gathers_into_gradients(group):
                    group._post_param_sync()  # It copies what was gathered into the model.
            elif all(rank in present for rank in ranks):
                _gather_now(group)


def _gather_now(group: Any) -> None:
    """It leaves the flag and the gradients as they were: a step may yet come before forward."""
    buckets = group.buckets if _gathers_into_gradients(group) else ()
    saved = [(bucket.grad_data, bucket.grad_data.clone()) for bucket in buckets]
    dispatched = group.param_gather_dispatched
    group.start_param_sync(force_sync=True)
    group.param_gather_dispatched = dispatched
    for gradients, values in saved:
        gradients.copy_(values)


def _gathers_into_gradients(group: Any) -> bool:
    """Layer-wise Muon's compact buckets have no buffer for the weights to be gathered into."""
    return any(bucket.param_data is None for bucket in group.buckets)


def _is_gathered(group: Any) -> bool:
    return group.param_gather_handle is None and bool(group.param_gather_dispatched)
