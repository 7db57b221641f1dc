"""The adapters for megatron-core: its `DistributedDataParallel` and its optimizers."""

import functools
import sys
from collections.abc import Container, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpwatch.compat import internals
from ddpwatch.compat.stacks import Master, OptimizerAdapter, Partitioning, Stack, UnknownStackError
from ddpwatch.core.records import Reducer, SyncMechanism
from ddpwatch.layout.adapter import (
    Claim,
    EngineAdapter,
    ModelParallelism,
    OtherReplicas,
    OwnedTensor,
    OwnGradient,
)
from ddpwatch.layout.shards import AxisCut

MEGATRON = Stack("megatron-core", "megatron.core", oldest_tested=(0, 15), newest_tested=(0, 21))

# Optimizers are told apart by class. By its attributes, a renamed one would pass for another kind.
_CHAIN, _BY_LAYER = "ChainedOptimizer", "LayerWiseDistributedOptimizer"
_DISTRIBUTED = "DistributedOptimizer"
_WITH_MASTERS = ("Float16OptimizerWithFloat16Params", "GraphedGradCopyFloat16Optimizer")
_UNPARTITIONED = ("FP32Optimizer", *_WITH_MASTERS)

_HIDING_MASTERS = (
    "use_precision_aware_optimizer",
    "reuse_grad_buf_for_mxfp8_param_ag",
    "optimizer_cpu_offload",
)


_PARALLEL_LAYERS = "megatron.core.tensor_parallel.layers"
_EXPERTS = "megatron.core.transformer.moe.experts"
_AXES = {"VocabParallelEmbedding": 0, "ColumnParallelLinear": 0, "RowParallelLinear": 1}
"""The axis that each of these layers splits. They mark a matrix only as they initialise it."""


_MARKING = ("megatron.core.transformer.module", "megatron.core.extensions.transformer_engine")
"""The modules, beside `_PARALLEL_LAYERS`, whose classes mark each parameter that they split."""


class MegatronAdapter(EngineAdapter):
    """The adapter for the `DistributedDataParallel` around one model chunk.

    Its data-parallel groups lie within one pipeline stage, and span context parallelism.
    """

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
            _note_module(path, module, found)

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

    def own_gradient(self, parameter: Tensor, owned: OwnedTensor | None) -> OwnGradient | None:
        """A fused backward kernel adds to `main_grad`, and gives autograd uninitialised memory."""
        attributes = vars(parameter)

        def find(gradient: Tensor | None) -> Tensor | None:
            fused = attributes.get("grad_added_to_main_grad")
            return attributes.get("main_grad") if fused else gradient

        found = super().own_gradient(parameter, owned)
        return found and found._replace(find=find)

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
    def _gathers(self) -> "LateGathers":
        return LateGathers(self.wrapper)

    def _require_marks(self) -> None:
        """Raises if the marks are missing, since different parts would be taken for replicas."""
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
        if _is_duplicated(module):
            return False
        if getattr(tensor, "tensor_model_parallel", False):
            return True
        # A layer that splits a tensor without marking it must still say so for checkpoints.
        sharders = (kind for kind in type(module).__mro__ if "sharded_state_dict" in vars(kind))
        home = next((kind.__module__ for kind in sharders), _MARKING[0])
        if home == _PARALLEL_LAYERS:  # These mark a matrix only as they give it initial values.
            return tensor.dim() > 1
        return home not in _MARKING or name == "softmax_offset"

    def _tied(self) -> Iterator[tuple[int, tuple[OtherReplicas, ...]]]:
        """Yields the word embeddings, of which the last stage keeps a copy as its output layer."""
        for _, each in internals.named_modules(self.wrapper):
            if group := vars(each).get("embd_group"):
                model: Any = each
                weight = model.shared_embedding_or_output_weight()
                if getattr(weight, "shared_embedding", False) and model._is_in_embd_group():
                    yield (
                        id(weight),
                        (OtherReplicas(group, SyncMechanism.TIED, alias="#embeddings"),),
                    )


class LateGathers:
    """Tells whether a chunk's weights are final under `overlap_param_gather`.

    A step updates this rank's part of each bucket. The next forward pass gathers the rest.
    """

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._groups = (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)
        self._updated: bool | None = None
        """Whether a step has ended since the last one began. None if no step was seen."""
        self._stuck: list[Any] = []
        """The bucket groups whose flags are never reset, since a CUDA graph replays them."""

    def note_step(self, *, ended: bool) -> None:
        self._updated = ended
        self._stuck = [group for group in self._groups if ended and _is_gathered(group)]

    def pending(self) -> list[Any]:
        """Returns the groups of buckets that may have yet to be gathered."""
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
    """Gathers, and restores the flag and the gradients, since a step may come before forward."""
    buckets = group.buckets if _gathers_into_gradients(group) else ()
    saved = [(bucket.grad_data, bucket.grad_data.clone()) for bucket in buckets]
    dispatched = group.param_gather_dispatched
    group.start_param_sync(force_sync=True)
    group.param_gather_dispatched = dispatched
    for gradients, values in saved:
        gradients.copy_(values)


def _gathers_into_gradients(group: Any) -> bool:
    """Whether it lacks a buffer for the weights, as layer-wise Muon's compact buckets do."""
    return any(bucket.param_data is None for bucket in group.buckets)


def _is_gathered(group: Any) -> bool:
    return group.param_gather_handle is None and bool(group.param_gather_dispatched)


class MegatronOptimizerAdapter(OptimizerAdapter):
    """The adapter for the plain, mixed-precision and distributed optimizers, and their chains.

    A chain has one member for the dense parameters, and one for the experts'.
    """

    stack = MEGATRON
    optimizer_classes = (
        ("megatron.core.optimizer.optimizer", "MegatronOptimizer"),
        ("megatron.core.optimizer.optimizer", "ChainedOptimizer"),  # It has its own __init__.
    )

    def contents(self) -> Iterator[Any]:
        return _contents(self.optimizer)

    def gathers_late(self) -> bool:
        configs = (getattr(each, "ddp_config", None) for each in (self.optimizer, *self.contents()))
        return any(getattr(config, "overlap_param_gather", False) for config in configs)

    def may_partition(self) -> bool:
        own = (e for e in (self.optimizer, *self.contents()) if not isinstance(e, Optimizer))
        kinds = set(map(MEGATRON.class_of, own)) - {_CHAIN}
        return not (kinds and kinds.issubset(_UNPARTITIONED))

    def torch_optimizers(self) -> list[Any]:
        return [each.optimizer for each in _members(self.optimizer)]

    def masters(self) -> Iterator[Master]:
        for each in _members(self.optimizer):
            if (kind := MEGATRON.class_of(each)) == _DISTRIBUTED:
                yield from _partitions(each)
            elif kind in _WITH_MASTERS:
                groups = each.param_groups, each.fp32_from_float16_groups, each.float16_groups
                for group, copies, parameters in zip(*groups, strict=True):
                    for copy, parameter in zip(copies, parameters, strict=True):
                        yield Master(copy, [parameter], group, [parameter].copy)

    def partitionings(self) -> Iterator[Partitioning]:
        for each in (self.optimizer, *self.contents()):
            if MEGATRON.class_of(each) == _BY_LAYER:
                yield from _by_layer(each)
        for each in _members(self.optimizer):
            if MEGATRON.class_of(each) == _DISTRIBUTED:
                parameters = [parameter for buffer in each.buffers for parameter in buffer.params]
                yield Partitioning(parameters, each.param_groups, each.data_parallel_group)

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        """Gives an empty group the others' step count, since a fused Adam does not count there."""
        if group["params"]:
            return group
        stepped = (g for g in self.optimizer.param_groups if g["params"] and "step" in g)
        counted = next(stepped, None)
        rest = {key: value for key, value in group.items() if key != "step"}
        return rest | {"step": counted["step"]} if counted else rest

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return getattr(parameter, "main_grad", parameter.grad)

    def hidden_masters(self) -> str | None:
        held = (p for master in self.masters() for p in master.parameters)
        if any(type(parameter) is not nn.Parameter for parameter in held):
            return "fp8_param_gather"
        return next((n for n in _HIDING_MASTERS if getattr(self.optimizer.config, n, False)), None)


def _members(optimizer: Any) -> Iterator[Any]:
    """Yields the members that have a torch optimizer. A rank that trains nothing has a stub."""
    kind = MEGATRON.class_of(optimizer)
    if kind in (_CHAIN, _BY_LAYER):
        for inner in optimizer.chained_optimizers:
            yield from _members(inner)
    elif kind not in (_DISTRIBUTED, *_UNPARTITIONED):
        raise UnknownStackError(f"{type(optimizer).__name__} is not supported")
    elif optimizer.optimizer is not None:
        yield optimizer


def _contents(optimizer: Any) -> Iterator[Any]:
    attributes = vars(optimizer)
    for inner in filter(None, attributes.get("chained_optimizers", [attributes.get("optimizer")])):
        yield inner
        yield from _contents(inner)


def _partitions(outer: Any) -> Iterator[Master]:
    """Yields a `DistributedOptimizer`'s master weights, which cover parts of some parameters."""
    if getattr(outer.ddp_config, "use_megatron_fsdp", False):
        raise UnknownStackError("Megatron-FSDP is not supported")
    for number, group in enumerate(outer.param_groups):
        parameters = (*outer.model_fp32_groups[number], *outer.model_float16_groups[number])
        for shard, parameter in zip(group["params"], parameters, strict=True):
            yield _partition(shard, parameter, group, outer._get_model_param_range_map(parameter))


def _partition(shard: Tensor, parameter: Any, group: dict[str, Any], ranges: Any) -> Master:
    own, gradient = slice(ranges["param"].start, ranges["param"].end), parameter.main_grad
    return Master(
        shard,
        [parameter],
        group,
        lambda: [parameter.detach().view(-1)[own]],
        lambda: gradient.view(-1)[own],
    )


def _by_layer(outer: Any) -> Iterator[Partitioning]:
    """Yields how a `LayerWiseDistributedOptimizer` gives each parameter to one rank."""
    for experts, name in enumerate(("dp_cp", "expt_dp")):
        if by_rank := getattr(outer, f"{name}_params_list"):
            groups = [g for g in outer.param_groups if g.get("is_expert_parallel", 0) == experts]
            parameters = [parameter for own in by_rank for parameter in own]
            yield Partitioning(parameters, groups, getattr(outer.pg_collection, name))


# Where a chunk's layers, experts and tensor-parallel parts lie in the whole model


def _is_duplicated(module: Any) -> bool:
    """Whether it is an unsplit `TELinear`, which megatron-core before 0.21 marks as split."""
    kinds = internals.loaded_class("megatron.core.extensions.transformer_engine", "TELinear")
    return type(module) in kinds and getattr(module, "parallel_mode", "") is None


def _note_module(path: str, module: Any, found: ModelParallelism) -> None:
    if path.rpartition(".")[2].isdigit() and isinstance(vars(module).get("layer_number"), int):
        if any(kind.__module__.startswith("megatron.") for kind in type(module).__mro__):
            found.renamed[path] = str(module.layer_number - 1)
    elif isinstance(module, internals.loaded_class(_EXPERTS, "SequentialMLP")):
        _note_experts(module, [f"{path}.local_experts."], found)
    elif isinstance(module, internals.loaded_class(_EXPERTS, "TEGroupedMLP")):
        stems = [f"{path}.linear_fc{n}.{name}" for n in (1, 2) for name in ("weight", "bias")]
        _note_experts(module, stems, found)
    for name, tensor in internals.registries(module)[0].items():
        if tensor is not None and (cut := _cut(path, module, tensor)):
            found.cuts[id(tensor)] = cut
        if getattr(tensor, "shared_embedding", False) and getattr(tensor, "shared", False):
            original = path.replace("output_layer", "embedding.word_embeddings")
            found.copies[f"{path}.{name}"] = f"{original}.{name}"


def _note_experts(module: Any, stems: list[str], found: ModelParallelism) -> None:
    first = module.ep_group.rank() * module.num_local_experts
    for stem in stems:
        for n in range(module.num_local_experts):
            found.renamed[f"{stem}{n}"] = f"{stem.rpartition('.')[2]}{first + n}"


def _cut(path: str, module: nn.Module, tensor: Tensor) -> AxisCut | None:
    if _is_duplicated(module) and ".experts." not in path:
        return None
    axis = getattr(tensor, "partition_dim", -1)
    if axis < 0 or not getattr(tensor, "tensor_model_parallel", False):
        kinds = [
            name
            for name in _AXES
            if isinstance(module, internals.loaded_class(_PARALLEL_LAYERS, name))
        ]
        if not kinds or tensor.dim() < 2:
            return None
        axis = _AXES[kinds[0]]
    if (group := vars(module).get("tp_group")) is None:
        kind = "expert_tensor" if ".experts." in path else "tensor_model"
        getter = getattr(sys.modules["megatron.core.parallel_state"], f"get_{kind}_parallel_group")
        group = getter(check_initialized=False)
    # Each rank has its part of the gate, followed by its part of the up projection.
    config = vars(module).get("config")
    gated = path.endswith("linear_fc1") and getattr(config, "gated_linear_unit", False)
    stripes = 2 if gated else getattr(tensor, "partition_stride", 1)
    return AxisCut(axis, stripes, group.size(), group.rank()) if group else None
