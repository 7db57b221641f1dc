"""The adapters for DeepSpeed: its engine, the modules that ZeRO-3 gathers, and its optimizers."""

import functools
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import CallCounter
from ddpwatch.compat.stacks import Master, OptimizerAdapter, Partitioning, Stack, UnknownStackError
from ddpwatch.core.records import Reducer, UnitInfo
from ddpwatch.core.text import bare_name
from ddpwatch.layout.adapter import (
    Claim,
    EngineAdapter,
    Excluded,
    GatheredTensor,
    ModelParallelism,
    Origin,
    OwnedTensor,
    Pass,
    Unit,
)
from ddpwatch.layout.shards import AxisCut, ShardSpec, UnknownShardError

DEEPSPEED = Stack("DeepSpeed", "deepspeed", oldest_tested=(0, 16), newest_tested=(0, 20))

_ZERO_3 = ("DeepSpeedZeroOptimizer_Stage3", "MiCS_Optimizer")
_ZERO_1_AND_2 = ("DeepSpeedZeroOptimizer", "BF16_Optimizer")
_AUTO_EP = ("deepspeed.module_inject.auto_ep_layer", "AutoEPMoELayer")

# An enum's member is slow to look up.
_FORWARD, _BACKWARD, _SHARDS, _KEPT = Pass.FORWARD, Pass.BACKWARD, Origin.SHARDS, Origin.KEPT
_in_backward = internals.in_backward

_FOLLOWED = 2
"""How many persistent modules, and how many others, have each reuse of a copy read.

A model has hundreds of modules, and each reading costs time.
"""


class DeepSpeedAdapter(EngineAdapter):
    """The adapter for the engine. Below ZeRO-3, a rank has all but other ranks' experts."""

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
        layer: Any = module
        if isinstance(module, internals.loaded_class("deepspeed.moe.sharded_moe", "MOELayer")):
            first = layer.num_local_experts * (layer.ep_group.rank() if layer.ep_group else 0)
            for n in range(layer.num_local_experts):
                found.renamed[f"{path}.experts.deepspeed_experts.{n}"] = str(first + n)
        elif isinstance(module, internals.loaded_class(*_AUTO_EP)):  # It stacks a rank's experts.
            cut = AxisCut(0, 1, layer.ep_size, layer.ep_rank)
            found.cuts.update((id(each), cut) for each in layer.experts.parameters())

    @property
    def whole_step(self) -> str:
        """The method that also clears gradients, steps the scheduler and counts batches."""
        return "train_batch" if hasattr(type(self.wrapper), "train_batch") else "step"

    def owned_tensors(self) -> list[OwnedTensor]:
        found: dict[int, OwnedTensor] = {}
        for path, module, _, parameter in self._partitioned():
            if tied := found.get(id(parameter)):
                found[id(parameter)] = replace(tied, paths=(*tied.paths, path))
                continue
            (start, data), shape = _own_shard(parameter), tuple(parameter.ds_shape)
            locate = functools.partial(_locate, parameter, range(start, start + data.numel()))
            found[id(parameter)] = OwnedTensor(
                (path,), parameter, data, shape, locate, module=module
            )
        return list(found.values())

    def substitutes(self) -> Mapping[tuple[int, str], Tensor | None]:
        """Skips each partitioned parameter, which is either empty or a gathered copy."""
        return {(id(module), name): None for _, module, name, _ in self._partitioned()}

    def units(self) -> Iterator[Unit]:
        if shards := self.owned_tensors():
            yield from _zero3_units(self.wrapper, shards)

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
        """Returns the path, module, name and parameter wherever a partitioned one is registered."""
        if not self.wrapper.zero_optimization_partition_weights():
            return []
        marked: list[tuple[str, Any, str, Any]] = [
            (f"{path}.{name}", module, name, parameter)
            for path, module in self.wrapper.named_modules(remove_duplicate=False)
            for name, parameter in internals.registries(module)[0].items()
            if hasattr(parameter, "ds_tensor")
        ]
        if not marked:
            raise UnknownStackError("no parameter has a ds_tensor, although ZeRO-3 is on")
        return [each for each in marked if each[-1].ds_tensor is not None and each[-1].ds_numel]


def _locate(parameter: Any, window: range) -> ShardSpec:
    if _is_on_nvme(parameter):
        raise UnknownShardError("its partition is on NVMe")
    return replace(ShardSpec.all_of(parameter.ds_shape), window=window)


def _is_on_nvme(parameter: Any) -> bool:
    """Whether its partition is in memory only at times, in a buffer that others use too."""
    return bool(parameter.ds_tensor.final_location == "nvme")


def _own_shard(parameter: Any) -> tuple[int, Tensor]:
    """Returns where this rank's partition starts, and its elements without the padding."""
    partition = parameter.ds_tensor
    start = dist.get_rank(parameter.ds_process_group) * partition.ds_numel
    if _is_on_nvme(parameter):
        return start, partition.new_empty(0)
    return start, partition.detach()[: max(parameter.ds_numel - start, 0)]


def _zero3_units(engine: Any, shards: Sequence[OwnedTensor]) -> Iterator["ZeRO3Unit"]:
    """Yields a unit for each module with parameters. A tied one belongs to its first module."""
    unclaimed, followed = {id(each.parameter): each for each in shards}, {False: 0, True: 0}
    owner = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    releases = CallCounter(owner, "partition_all_parameters")
    for path, module in internals.named_modules(engine.module):
        leaf = vars(module).get("_z3_leaf")  # It is gathered with all that is inside it.
        inside = [each for _, each in internals.named_modules(module)] if leaf else [module]
        held = (p for each in inside for p in internals.registries(each)[0].values())
        own: list[Any] = [unclaimed.pop(id(p)) for p in held if id(p) in unclaimed]
        own = [s for s in own if s.parameter.ds_process_group is own[0].parameter.ds_process_group]
        if own:
            persistent = all(each.parameter.ds_persist for each in own)
            followed[persistent] += 1
            yield ZeRO3Unit(
                engine, releases, path, module, own, followed=followed[persistent] <= _FOLLOWED
            )


class ZeRO3Unit(Unit):
    """One module under ZeRO-3, whose parameters are gathered just before it runs.

    `owner` is the engine's `DeepSpeedZeRoOffload`, which gathers for every module. Small parameters
    are persistent: each step ends by gathering them for the whole of the next.
    """

    # The fetch within these runs without gradients, so an evaluation would look like training.
    methods = ("pre_sub_module_forward_function", "pre_sub_module_backward_function")
    title = "ZeRO-3 module"
    counts_gathers = False

    def __init__(
        self,
        engine: Any,
        releases: CallCounter,
        path: str,
        module: nn.Module,
        shards: Sequence[OwnedTensor],
        *,
        followed: bool,
    ) -> None:
        """If it is not `followed`, a reused copy is read only after a write in place."""
        owner = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        super().__init__(owner, engine.device, module)
        # ZenFlow, Reflow and SuperOffload write to the shards while the passes run.
        plain = DEEPSPEED.class_of(engine.optimizer) in (*_ZERO_3, "DeepSpeedZeRoOffload")
        self._exact = plain and not (
            owner.zero_quantized_weights or getattr(owner, "zenflow", False)
        )
        self._path, self._followed = bare_name(path), followed
        self._keys = [(id(each.parameter), each.paths) for each in shards]
        self._parameters: list[Any] = [each.parameter for each in shards]
        self._renormalised = [
            each.module is not None and internals.renormalises(each.module) for each in shards
        ]
        self._available = sys.modules["deepspeed.runtime.zero"].ZeroParamStatus.AVAILABLE
        self._prefetched = engine.module.ds_inflight_param_registry.data
        self._releases, self._seen_releases = releases, releases.calls
        self._fresh = [False] * len(shards)
        self._version, self._outdated, self._updated = self.shard_version(), False, True

    def info(self, path: str, module_class: str) -> UnitInfo:
        call, module = "engine.empty_partition_cache()", type(self.subject).__name__
        return UnitInfo(self._path, module, call, "", on_engine=True)

    def shard_group(self) -> dist.ProcessGroup:
        return self._parameters[0].ds_process_group  # type: ignore[no-any-return]

    def keys(self) -> Sequence[Hashable]:
        return self._keys

    def classify(self) -> tuple[Pass, Origin | None]:
        available, prefetched = self._available, self._prefetched
        fresh = [p.ds_status is not available or p in prefetched for p in self._parameters]
        kind, updated = _BACKWARD if _in_backward() else _FORWARD, self._updated
        # Loading a checkpoint also frees every copy, and gathers the persistent ones again.
        updated = updated or self._releases.calls != self._seen_releases
        self._fresh, self._updated, self._outdated = fresh, False, False
        self._seen_releases = self._releases.calls
        if kind is _FORWARD and (version := self.shard_version()) != self._version:
            self._version, self._outdated = version, True not in fresh
        if self._outdated:
            return kind, _KEPT
        return kind, _SHARDS if updated or True in fresh else _KEPT if self._followed else None

    def note_update(self) -> None:
        self._updated = True

    def stays_gathered(self) -> bool:
        return self._followed

    def is_root(self) -> bool:
        return False

    def is_training(self) -> bool:
        return bool(self.subject.training)

    def shard_version(self) -> int:
        return sum([internals.version_of(parameter.ds_tensor) for parameter in self._parameters])

    def gathered(self) -> Sequence[GatheredTensor]:
        return list(map(self._gathered, self._parameters, self._fresh, self._renormalised))

    def release(self) -> None:
        if any(parameter.ds_status is self._available for parameter in self._parameters):
            self.owner.partition_all_parameters()

    def _gathered(self, parameter: Any, fresh: bool, written: bool) -> GatheredTensor:
        whole, (start, shard) = parameter.detach(), _own_shard(parameter)
        outdated = None if fresh else self._outdated
        # ZeRO++ gathers quantized weights, and torch_autocast may gather them in 16 bits.
        dtypes = {whole.dtype, shard.dtype, getattr(parameter, "comm_dtype", whole.dtype)}
        if not self._exact or len(dtypes) > 1 or not shard.numel():
            return GatheredTensor([whole], written=written, outdated=outdated)
        own_slice = whole.reshape(-1)[start : start + shard.numel()]
        return GatheredTensor([whole], own_slice, shard, (start,), written, outdated)


class DeepSpeedOptimizerAdapter(OptimizerAdapter):
    """The adapter for ZeRO 1 to 3, and for the optimizers that keep master weights without ZeRO.

    The engine calls `step()` only after the last micro-batch. In fp32 without ZeRO, it uses the
    torch optimizer as it is.
    """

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
        """The optimizer's class. If told by its attributes, a renamed one would mislead."""
        return DEEPSPEED.class_of(self.optimizer)


def _flat_partitions(outer: Any) -> tuple[Any, Any, Any]:
    """Returns, by group, this rank's master weights, the parameters, and each rank's part."""
    if DEEPSPEED.class_of(outer) == "BF16_Optimizer":
        return outer.fp32_groups_flat_partition, outer.bf16_groups, outer.bf16_partitioned_groups
    parts = outer.parallel_partitioned_bit16_groups
    return outer.single_partition_of_fp32_groups, outer.bit16_groups, parts


def _own_part(parts: Any, group: int, owners: dist.ProcessGroup) -> list[Tensor]:
    return [parts[group][dist.get_rank(owners)]]
