"""One module under ZeRO-3, whose parameters are gathered just before it runs."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import CallCounter
from ddpwatch.core.shard_faults import UnitInfo
from ddpwatch.core.text import bare_name
from ddpwatch.layout.adapter import OwnedTensor
from ddpwatch.layout.units import GatheredTensor, Origin, Pass, Unit

# An enum's member is slow to look up.
_FORWARD, _BACKWARD, _SHARDS, _KEPT = Pass.FORWARD, Pass.BACKWARD, Origin.SHARDS, Origin.KEPT
_in_backward = internals.in_backward

_FOLLOWED = 2
"""Of the persistent modules, and of the others. A model has hundreds, and each reading costs."""


def is_on_nvme(parameter: Any) -> bool:
    """Its partition is then in memory only at times, in a buffer that others use too."""
    return bool(parameter.ds_tensor.final_location == "nvme")


def own_shard(parameter: Any) -> tuple[int, Tensor]:
    """Where this rank's partition starts, and its elements without the padding."""
    partition = parameter.ds_tensor
    start = dist.get_rank(parameter.ds_process_group) * partition.ds_numel
    if is_on_nvme(parameter):
        return start, partition.new_empty(0)
    return start, partition.detach()[: max(parameter.ds_numel - start, 0)]


def zero3_units(engine: Any, shards: Sequence[OwnedTensor]) -> Iterator["ZeRO3Unit"]:
    """A tied parameter belongs to the first module that has it."""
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
    """`owner` is the engine's `DeepSpeedZeRoOffload`, which gathers for every module.

    Small parameters are persistent: each step ends by gathering them for the whole of the next.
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
        self._exact = not (owner.zero_quantized_weights or getattr(owner, "zenflow", False))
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
        whole, (start, shard) = parameter.detach(), own_shard(parameter)
        outdated = None if fresh else self._outdated
        # ZeRO++ gathers quantized weights, and torch_autocast may gather them in 16 bits.
        dtypes = {whole.dtype, shard.dtype, getattr(parameter, "comm_dtype", whole.dtype)}
        if not self._exact or len(dtypes) > 1 or not shard.numel():
            return GatheredTensor([whole], written=written, outdated=outdated)
        slot = whole.reshape(-1)[start : start + shard.numel()]
        return GatheredTensor([whole], slot, shard, (start,), written, outdated)
