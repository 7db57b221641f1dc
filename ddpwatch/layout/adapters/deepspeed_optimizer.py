"""DeepSpeed's optimizers: ZeRO 1 to 3, and those that keep master weights without ZeRO."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat.stacks import Master, OptimizerAdapter, Partitioning, Stack, UnknownStackError

DEEPSPEED = Stack("DeepSpeed", "deepspeed", oldest_tested=(0, 16), newest_tested=(0, 20))

_ZERO_3 = ("DeepSpeedZeroOptimizer_Stage3", "MiCS_Optimizer")
_ZERO_1_AND_2 = ("DeepSpeedZeroOptimizer", "BF16_Optimizer")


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
        ("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"),  # Any that a release adds.
    )

    def parameters(self) -> list[Tensor]:
        lists = map(vars(self.optimizer).get, ("bit16_groups", "bf16_groups", "fp16_groups"))
        return [parameter for group in next(filter(None, lists), ()) for parameter in group]

    def may_partition(self) -> bool:
        return self._kind not in ("FP16_Optimizer", "FP16_UnfusedOptimizer")

    def masters(self) -> Iterator[Master]:
        outer, groups = self.optimizer, self.optimizer.optimizer.param_groups
        if getattr(outer, "zenflow", False):
            raise UnknownStackError("ZenFlow updates the weights in the background")
        if self._kind in _ZERO_3:
            for n, flat in enumerate(outer.fp32_partitioned_groups_flat):
                yield Master(
                    flat, outer.fp16_groups[n], groups[outer.sub_group_to_group_id[n]], None
                )
        elif self._kind in _ZERO_1_AND_2:
            flats, parameters, parts = _flat_partitions(outer)
            for n, owners in enumerate(outer.real_dp_process_group):
                own = functools.partial(_own_part, parts, n, owners)
                yield Master(flats[n], parameters[n], groups[n], own)
        elif self._kind == "FP16_Optimizer":  # The parameters may have left their flat buffer.
            for n, flat in enumerate(outer.fp32_groups_flat):
                yield Master(flat, outer.fp16_groups[n], groups[n], outer.fp16_groups[n].copy)
        elif self._kind == "FP16_UnfusedOptimizer":
            for n, group in enumerate(groups):
                for copy, parameter in zip(outer.fp32_groups[n], outer.fp16_groups[n], strict=True):
                    yield Master(copy, [parameter], group, [parameter].copy)
        else:  # Reflow's and SuperOffload's, for example, update while the passes run.
            raise UnknownStackError(f"{self._kind} is not supported")

    def hidden_masters(self) -> str | None:
        return "offload_states()" if getattr(self.optimizer, "offloaded_states", None) else None

    def partitionings(self) -> Iterator[Partitioning]:
        if self._kind in _ZERO_3:
            for each in self.masters():
                first: Any = each.parameters[0]
                yield Partitioning(each.parameters, [each.group], first.ds_process_group)
        elif self._kind in _ZERO_1_AND_2:
            groups = self.optimizer.real_dp_process_group
            for each, owners in zip(self.masters(), groups, strict=True):
                yield Partitioning(each.parameters, [each.group], owners)

    @functools.cached_property
    def _kind(self) -> str | None:
        """Its attributes cannot tell: a renamed one would make it pass for another kind."""
        return DEEPSPEED.class_of(self.optimizer)


def _flat_partitions(outer: Any) -> tuple[Any, Any, Any]:
    """For each group: this rank's master weights, the parameters, and each rank's part of them."""
    if DEEPSPEED.class_of(outer) == "BF16_Optimizer":
        return outer.fp32_groups_flat_partition, outer.bf16_groups, outer.bf16_partitioned_groups
    parts = outer.parallel_partitioned_bit16_groups
    return outer.single_partition_of_fp32_groups, outer.bit16_groups, parts


def _own_part(parts: Any, group: int, owners: dist.ProcessGroup) -> list[Tensor]:
    return [parts[group][dist.get_rank(owners)]]
