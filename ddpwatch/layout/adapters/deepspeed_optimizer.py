"""DeepSpeed's optimizers: ZeRO 1 to 3, and those that keep master weights without ZeRO."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat.stacks import Master, OptimizerAdapter, Partitioning, Stack, UnknownStackError

DEEPSPEED = Stack("DeepSpeed", "deepspeed", oldest=(0, 16), newest=(0, 20))


class DeepSpeedOptimizerAdapter(OptimizerAdapter):
    """The engine calls `step()` only after the last micro-batch. In fp32 without ZeRO, it uses
    the torch optimizer as it is."""

    stack = DEEPSPEED
    optimizer_classes = (
        ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"),
        ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"),
        ("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer"),
        ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer"),
        ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer"),
    )

    def parameters(self) -> list[Tensor]:
        lists = map(vars(self.optimizer).get, ("bit16_groups", "bf16_groups", "fp16_groups"))
        return [parameter for group in next(filter(None, lists), ()) for parameter in group]

    def masters(self) -> Iterator[Master]:
        outer, groups = self.optimizer, self.optimizer.optimizer.param_groups
        if getattr(outer, "zenflow", False):
            raise UnknownStackError("ZenFlow updates the weights in the background")
        if hasattr(outer, "sub_group_to_group_id"):  # ZeRO-3
            for n, flat in enumerate(outer.fp32_partitioned_groups_flat):
                yield Master(
                    flat, outer.fp16_groups[n], groups[outer.sub_group_to_group_id[n]], None
                )
        elif hasattr(outer, "real_dp_process_group"):
            flats, parameters, parts = _flat_partitions(outer)
            for n, owners in enumerate(outer.real_dp_process_group):
                own = functools.partial(_own_part, parts, n, owners)
                yield Master(flats[n], parameters[n], groups[n], own)
        elif hasattr(outer, "fp32_groups_flat"):  # The parameters may have left their flat buffer.
            for n, flat in enumerate(outer.fp32_groups_flat):
                yield Master(flat, outer.fp16_groups[n], groups[n], outer.fp16_groups[n].copy)
        else:
            for n, group in enumerate(groups):
                for copy, parameter in zip(outer.fp32_groups[n], outer.fp16_groups[n], strict=True):
                    yield Master(copy, [parameter], group, [parameter].copy)

    def hidden_masters(self) -> str | None:
        return "offload_states()" if getattr(self.optimizer, "offloaded_states", None) else None

    def partitionings(self) -> Iterator[Partitioning]:
        if hasattr(self.optimizer, "sub_group_to_group_id"):
            for each in self.masters():
                first: Any = each.parameters[0]
                yield Partitioning(each.parameters, [each.group], first.ds_process_group)
        elif groups := getattr(self.optimizer, "real_dp_process_group", None):
            for each, owners in zip(self.masters(), groups, strict=True):
                yield Partitioning(each.parameters, [each.group], owners)


def _flat_partitions(outer: Any) -> tuple[Any, Any, Any]:
    """For each group: this rank's master weights, the parameters, and each rank's part of them."""
    if hasattr(outer, "bf16_groups"):
        return outer.fp32_groups_flat_partition, outer.bf16_groups, outer.bf16_partitioned_groups
    parts = outer.parallel_partitioned_bit16_groups
    return outer.single_partition_of_fp32_groups, outer.bit16_groups, parts


def _own_part(parts: Any, group: int, owners: dist.ProcessGroup) -> list[Tensor]:
    return [parts[group][dist.get_rank(owners)]]
