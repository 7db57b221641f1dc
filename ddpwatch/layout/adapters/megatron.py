"""megatron-core's `DistributedDataParallel`, which wraps one model chunk."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.core.records import Reducer, SyncMechanism
from ddpwatch.layout.adapter import Claim, OtherReplicas
from ddpwatch.layout.adapters.engine import EngineAdapter
from ddpwatch.layout.adapters.megatron_optimizer import MEGATRON


class MegatronAdapter(EngineAdapter):
    """Its data-parallel groups lie within one pipeline stage, and span context parallelism."""

    wrapper_class = ("megatron.core.distributed", "DistributedDataParallel")
    stack = MEGATRON
    reducing_method = "finish_grad_sync"
    reducer = Reducer(
        "Megatron's gradient reduction",
        "Call finalize_model_grads(model_chunks) after the last micro-batch, or set "
        "config.finalize_model_grads_func so that the pipeline schedule does.",
    )

    def data_parallel_group(self) -> dist.ProcessGroup:
        return self.wrapper.dp_cp_group  # type: ignore[no-any-return]

    def claims(self) -> Iterator[tuple[Tensor, Claim]]:
        ddp, tied = self.wrapper, dict(self._tied())
        reduced = set(map(id, ddp.params_with_grad))
        self._ungathered()  # If this cannot be read, no moment is safe for a comparison.
        for path, tensor in internals.named_tensors(ddp):
            others, known = tied.get(id(tensor), ()), id(tensor) in reduced
            if not getattr(tensor, "allreduce", True):
                yield tensor, Claim(ddp.expt_dp_group, ddp.ep_group, known)
            elif self.unknown_version or self._may_be_split(path, tensor):
                yield tensor, Claim(ddp.dp_cp_group, ddp.tp_group, known, others=others)
            else:
                # Other layers may be the user's own, which split a tensor and leave no mark.
                inferred = "norm" not in path and ".router." not in path
                others += (OtherReplicas(ddp.tp_group, SyncMechanism.MESH, inferred),)
                yield tensor, Claim(ddp.dp_cp_group, None, known, others=others)

    def gather_pending(self) -> bool:
        """Megatron keeps no note of a step, so this is also true from backward until the step."""
        return internals.or_none(self._ungathered)() != []

    @internals.or_none
    def finish_gather(self) -> None:
        if self.wrapper.ddp_config.reuse_grad_buf_for_mxfp8_param_ag:
            return  # It would overwrite gradients. The step has left the model's weights alone.
        for bucket_group in self._ungathered():
            if bucket_group.param_gather_handle is not None:
                bucket_group.param_gather_handle.wait()
            else:
                bucket_group.start_param_sync(force_sync=True)
                bucket_group.param_gather_dispatched = False  # A step may yet come before forward.

    def _ungathered(self) -> list[Any]:
        ddp = self.wrapper
        if not (ddp.ddp_config.use_distributed_optimizer and ddp.ddp_config.overlap_param_gather):
            return []
        groups = (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)
        return [g for g in groups if not g.param_gather_dispatched or g.param_gather_handle]

    def _may_be_split(self, path: str, tensor: Tensor) -> bool:
        """Whether the tensor-parallel ranks may each hold another part of it."""
        if getattr(tensor, "tensor_model_parallel", False):
            return True
        # These have no mark: attention sinks, experts in Transformer Engine, and any matrix of a
        # model that was built without initial values.
        unmarked = not self.wrapper.config.perform_initialization and tensor.dim() > 1
        return unmarked or path.endswith(".softmax_offset") or ".experts." in path

    def _tied(self) -> Iterator[tuple[int, tuple[OtherReplicas, ...]]]:
        """The word embeddings, of which the last stage keeps a copy as its output layer."""
        for _, module in () if self.unknown_version else internals.named_modules(self.wrapper):
            if (group := vars(module).get("embd_group")) and _shares_embedding(module):
                replicas = OtherReplicas(group, SyncMechanism.TIED, alias="#word_embeddings")
                yield id(module.shared_embedding_or_output_weight()), (replicas,)  # type: ignore[operator]


def _shares_embedding(module: Any) -> bool:
    weight: nn.Parameter | None = module.shared_embedding_or_output_weight()
    return getattr(weight, "shared_embedding", False) and bool(module._is_in_embd_group())
