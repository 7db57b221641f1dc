"""megatron-core's `DistributedDataParallel`, which wraps one model chunk."""

import functools
import sys
from collections.abc import Container, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.stacks import UnknownStackError
from ddpwatch.core.records import Reducer, SyncMechanism
from ddpwatch.layout.adapter import Claim, ModelParallelism, OtherReplicas
from ddpwatch.layout.adapters.engine import EngineAdapter
from ddpwatch.layout.adapters.megatron_gathers import LateGathers
from ddpwatch.layout.adapters.megatron_optimizer import MEGATRON
from ddpwatch.layout.adapters.megatron_parallelism import (
    PARALLEL_LAYERS,
    is_duplicated,
    note_module,
)

_MARKING = ("megatron.core.transformer.module", "megatron.core.extensions.transformer_engine")
"""With `PARALLEL_LAYERS`, the homes of the classes that mark each parameter that they split."""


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

    @classmethod
    def find_parallelism(cls, path: str, module: nn.Module, found: ModelParallelism) -> None:
        if MEGATRON.module in sys.modules:
            note_module(path, module, found)

    @functools.cached_property
    def gathers_late(self) -> bool:
        return bool(getattr(self.wrapper, "use_forward_hook", False))

    def note_step(self, *, ended: bool) -> None:
        with self.reading():
            self._gathers.note_step(ended=ended)

    def gather_pending(self) -> bool:
        with self.reading():
            return self.gathers_late and bool(self._gathers.pending())
        return False

    def finish_gather(self, present: Container[int]) -> None:
        with self.reading():
            if self.gathers_late:
                self._gathers.finish(present)

    def data_parallel_group(self) -> dist.ProcessGroup:
        return self.wrapper.dp_cp_group  # type: ignore[no-any-return]

    def claims(self) -> Iterator[tuple[Tensor, Claim]]:
        ddp, tied = self.wrapper, dict(self._tied())
        trained = set(map(id, ddp.params_with_grad))
        if ddp.use_forward_hook:  # If this cannot be read, no moment is safe for a comparison.
            self._gathers.pending()
        if not self.stack.is_tested:
            self._require_marks()
        for path, module in internals.named_modules(ddp):
            parameters, buffers, _ = internals.registries(module)
            in_expert = ".experts." in f"{path}."
            for name, tensor in (*parameters.items(), *buffers.items()):
                if tensor is None:
                    continue
                others, reduced = tied.get(id(tensor), ()), id(tensor) in trained
                if not getattr(tensor, "allreduce", True) or (in_expert and name in buffers):
                    yield tensor, Claim(ddp.expt_dp_group, ddp.ep_group, reduced)
                elif in_expert or self._may_be_split(module, name, tensor):
                    yield tensor, Claim(ddp.dp_cp_group, ddp.tp_group, reduced, others=others)
                else:
                    kind = f"{type(module).__name__}.{name}".lower()
                    inferred = "norm" not in kind and "router" not in kind
                    others += (OtherReplicas(ddp.tp_group, SyncMechanism.MESH, inferred),)
                    yield tensor, Claim(ddp.dp_cp_group, None, reduced, others=others)

    @functools.cached_property
    def _gathers(self) -> LateGathers:
        return LateGathers(self.wrapper)

    def _require_marks(self) -> None:
        """Without them, different parts of the model would be taken for replicas."""
        ddp = self.wrapper
        named = [(p, t) for p, t in internals.named_tensors(ddp) if isinstance(t, nn.Parameter)]
        experts = [(path, tensor) for path, tensor in named if ".experts." in path]
        for mark, group, among in (
            ("tensor_model_parallel", ddp.tp_group, named),
            ("allreduce", ddp.ep_group, experts),
        ):
            if among and group.size() > 1 and not any(hasattr(t, mark) for _, t in among):
                raise UnknownStackError(f"no parameter is marked with {mark}")

    def _may_be_split(self, module: nn.Module, name: str, tensor: Tensor) -> bool:
        """Whether the tensor-parallel ranks may each hold another part of it."""
        if is_duplicated(module):
            return False
        if getattr(tensor, "tensor_model_parallel", False):
            return True
        # A layer that splits a tensor without marking it must still say so for checkpoints.
        sharders = (kind for kind in type(module).__mro__ if "sharded_state_dict" in vars(kind))
        home = next((kind.__module__ for kind in sharders), _MARKING[0])
        if home == PARALLEL_LAYERS:  # These mark a matrix only as they give it initial values.
            return tensor.dim() > 1
        return home not in _MARKING or name == "softmax_offset"

    def _tied(self) -> Iterator[tuple[int, tuple[OtherReplicas, ...]]]:
        """The word embeddings, of which the last stage keeps a copy as its output layer."""
        for _, each in internals.named_modules(self.wrapper):
            if group := vars(each).get("embd_group"):
                model: Any = each
                weight = model.shared_embedding_or_output_weight()
                if getattr(weight, "shared_embedding", False) and model._is_in_embd_group():
                    yield (
                        id(weight),
                        (OtherReplicas(group, SyncMechanism.TIED, alias="#embeddings"),),
                    )
