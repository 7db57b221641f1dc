"""megatron-core's optimizers: plain, with master weights, distributed, and chains of those."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ddpwatch.compat.method_hooks import HookedMethod
from ddpwatch.compat.stacks import Master, OptimizerAdapter, Partitioning, Stack, UnknownStackError

MEGATRON = Stack("megatron-core", "megatron.core", oldest_tested=(0, 15), newest_tested=(0, 16))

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


class MegatronOptimizerAdapter(OptimizerAdapter):
    """A chain has one member for the dense parameters, and one for the experts'."""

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

    def hides_steps(self) -> str | None:
        outermost = MEGATRON.class_of(vars(self.optimizer).get("step")) or ""
        if "Graph" not in outermost or not HookedMethod.is_hooked(self.optimizer, "step"):
            return None
        reason = MEGATRON.explain(UnknownStackError(f"{outermost} has wrapped optimizer.step"))
        return (
            f"steps that are replayed from a CUDA graph are NOT CHECKED: {reason}. Call attach() "
            "after wrapping it"
        )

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
        """A fused Adam counts steps in each group, unless this rank has no parameter in it."""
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
    """Those with a torch optimizer. A rank that trains nothing has a stub."""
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
    """Of a `DistributedOptimizer`. It cuts buckets, so a rank has parts of only some parameters."""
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
    """Of a `LayerWiseDistributedOptimizer`, which gives each parameter to one rank."""
    for experts, name in enumerate(("dp_cp", "expt_dp")):
        if by_rank := getattr(outer, f"{name}_params_list"):
            groups = [g for g in outer.param_groups if g.get("is_expert_parallel", 0) == experts]
            parameters = [parameter for own in by_rank for parameter in own]
            yield Partitioning(parameters, groups, getattr(outer.pg_collection, name))
