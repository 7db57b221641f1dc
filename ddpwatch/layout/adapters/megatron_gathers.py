"""Tells whether a Megatron chunk's weights are final under `overlap_param_gather`."""

from collections.abc import Container
from typing import Any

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
            trained = (g for g in self._groups if g.cached_grad_buffer_shard_list[0] is not None)
            return [group for group in trained if not _is_gathered(group)]
        groups = self._groups if self._updated else ()
        return [group for group in groups if not _is_gathered(group) or group in self._stuck]

    def finish(self, present: Container[int]) -> None:
        if self._ddp.ddp_config.reuse_grad_buf_for_mxfp8_param_ag:
            return  # It would overwrite gradients. The step has left the model's weights alone.
        for group in self.pending():
            ranks = dist.get_process_group_ranks(group.intra_distributed_optimizer_instance_group)
            if group.param_gather_handle is not None:
                group.param_gather_handle.wait()
            elif all(rank in present for rank in ranks):
                dispatched = group.param_gather_dispatched
                group.start_param_sync(force_sync=True)
                group.param_gather_dispatched = dispatched  # A step may yet come before forward.


def _is_gathered(group: Any) -> bool:
    return bool(group.param_gather_dispatched) and group.param_gather_handle is None
