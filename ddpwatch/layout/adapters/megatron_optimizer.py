"""megatron-core's optimizers: plain, with master weights, distributed, and chains of those."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ddpwatch.compat.stacks import Master, OptimizerAdapter, Partitioning, Stack, UnknownStackError

MEGATRON = Stack("megatron-core", "megatron.core", oldest=(0, 15), newest=(0, 16))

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

    def torch_optimizers(self) -> list[Any]:
        return [each.optimizer for each in self._members()]

    def masters(self) -> Iterator[Master]:
        for each in self._members():
            if hasattr(each, "ddp_config"):
                yield from _partitions(each)
            elif hasattr(each, "float16_groups"):
                groups = each.param_groups, each.fp32_from_float16_groups, each.float16_groups
                for group, copies, parameters in zip(*groups, strict=True):
                    for copy, parameter in zip(copies, parameters, strict=True):
                        yield Master(copy, [parameter], group, [parameter].copy)

    def partitionings(self) -> Iterator[Partitioning]:
        for each in (self.optimizer, *self.contents()):
            if hasattr(each, "allgather_params"):
                yield from _by_layer(each)
        for each in self._members():
            if hasattr(each, "ddp_config"):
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

    def _members(self) -> list[Any]:
        """Those with a torch optimizer. A rank that trains nothing has a stub."""
        found = (self.optimizer, *self.contents())
        ours = (each for each in found if "is_stub_optimizer" in vars(each))
        return [each for each in ours if vars(each).get("optimizer") is not None]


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
    own = slice(ranges["param"].start, ranges["param"].end)
    return Master(
        shard,
        [parameter],
        group,
        lambda: [parameter.detach().view(-1)[own]],
        lambda: parameter.main_grad.view(-1)[own],
    )


def _by_layer(outer: Any) -> Iterator[Partitioning]:
    """Of a `LayerWiseDistributedOptimizer`, which gives each parameter to one rank."""
    for experts, name in enumerate(("dp_cp", "expt_dp")):
        if by_rank := getattr(outer, f"{name}_params_list"):
            groups = [g for g in outer.param_groups if g.get("is_expert_parallel", 0) == experts]
            parameters = [parameter for own in by_rank for parameter in own]
            yield Partitioning(parameters, groups, getattr(outer.pg_collection, name))
