"""DeepSpeed's engine, at any ZeRO stage."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.stacks import UnknownStackError
from ddpwatch.core.records import Reducer
from ddpwatch.layout.adapter import Claim, Excluded, ModelParallelism, OwnedTensor
from ddpwatch.layout.adapters.deepspeed_optimizer import DEEPSPEED
from ddpwatch.layout.adapters.deepspeed_unit import is_on_nvme, own_shard, zero3_units
from ddpwatch.layout.adapters.engine import EngineAdapter
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.layout.units import Unit


class DeepSpeedAdapter(EngineAdapter):
    """Below ZeRO-3, each rank has the whole of every tensor, except for other ranks' experts."""

    wrapper_class = ("deepspeed.runtime.engine", "DeepSpeedEngine")
    stack = DEEPSPEED
    reducing_method = "buffered_allreduce_fallback"
    reducer = Reducer(
        "DeepSpeed's all-reduce",
        "Call engine.backward(loss), and leave no_sync() for the last micro-batch. With "
        "enable_backward_allreduce off, call engine.allreduce_gradients() before engine.step().",
    )

    @classmethod
    def find_parallelism(cls, path: str, module: nn.Module, found: ModelParallelism) -> None:
        if isinstance(module, internals.loaded_class("deepspeed.moe.sharded_moe", "MOELayer")):
            layer: Any = module
            first = layer.num_local_experts * (layer.ep_group.rank() if layer.ep_group else 0)
            for n in range(layer.num_local_experts):
                found.renamed[f"{path}.experts.deepspeed_experts.{n}"] = str(first + n)

    @property
    def whole_step(self) -> str:
        """It goes on to clear the gradients, step the scheduler and count micro-batches."""
        return "train_batch" if hasattr(type(self.wrapper), "train_batch") else "step"

    def owned_tensors(self) -> list[OwnedTensor]:
        found: dict[int, OwnedTensor] = {}
        for path, module, _, parameter in self._partitioned():
            if tied := found.get(id(parameter)):
                found[id(parameter)] = replace(tied, paths=(*tied.paths, path))
                continue
            (start, data), shape = own_shard(parameter), tuple(parameter.ds_shape)
            locate = functools.partial(_locate, parameter, range(start, start + data.numel()))
            found[id(parameter)] = OwnedTensor(
                (path,), parameter, data, shape, locate, module=module
            )
        return list(found.values())

    def substitutes(self) -> Mapping[tuple[int, str], Tensor | None]:
        """A partitioned parameter is empty at times, and at others a gathered copy."""
        return {(id(module), name): None for _, module, name, _ in self._partitioned()}

    def units(self) -> Iterator[Unit]:
        if shards := self.owned_tensors():
            yield from zero3_units(self.wrapper, shards)

    def data_parallel_group(self) -> dist.ProcessGroup:
        return self.wrapper.seq_data_parallel_group  # type: ignore[no-any-return]

    def claims(self) -> Iterator[tuple[Tensor, Claim | Excluded]]:
        engine, dense = self.wrapper, Claim(self.data_parallel_group())
        readable = {id(each.parameter) for each in self.owned_tensors()}
        for path, tensor in internals.named_tensors(engine):
            parameter: Any = tensor
            if id(tensor) in readable:
                yield tensor, Claim(shard_group=parameter.ds_process_group)
            elif hasattr(tensor, "ds_tensor"):
                yield tensor, Excluded("partitioned by ZeRO-3")
            elif hasattr(tensor, "ds_optim_param") and tensor.dim() == 1:
                yield tensor, Excluded("sharded by OptimizedLinear")
            elif not getattr(tensor, "allreduce", True):
                name = parameter.group_name
                groups = engine.expert_data_parallel_group[name], engine.expert_parallel_group[name]
                yield tensor, Claim(*groups)
            elif ".deepspeed_experts." in path:  # Buffers carry no mark.
                if tensor.requires_grad and not self.stack.is_tested:
                    raise UnknownStackError("an expert's parameter lacks the mark allreduce=False")
                yield tensor, Excluded("an expert's buffer")
            else:
                yield tensor, dense

    def _partitioned(self) -> list[tuple[str, Any, str, Any]]:
        """Each place at which such a parameter is registered: path, module, name, parameter."""
        if not self.wrapper.zero_optimization_partition_weights():
            return []
        marked: list[tuple[str, Any, str, Any]] = [
            (f"{path}.{name}", module, name, parameter)
            for path, module in internals.named_modules(self.wrapper)
            for name, parameter in internals.registries(module)[0].items()
            if hasattr(parameter, "ds_tensor")
        ]
        if not marked:
            raise UnknownStackError("no parameter has a ds_tensor, although ZeRO-3 is on")
        return [each for each in marked if each[-1].ds_tensor is not None and each[-1].ds_numel]


def _locate(parameter: Any, window: range) -> ShardSpec:
    if is_on_nvme(parameter):
        raise UnknownShardError("its partition is on NVMe")
    return replace(ShardSpec.all_of(parameter.ds_shape), window=window)
