"""The adapter for `FullyShardedDataParallel`, the first FSDP."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.core.records import Reducer
from ddpwatch.core.report import Kind
from ddpwatch.layout.adapter import (
    Adapter,
    Claim,
    GatheredTensor,
    Origin,
    OwnedTensor,
    OwnGradient,
    Pass,
    Unit,
)
from ddpwatch.layout.shards import ShardSpec

# An enum's member is slow to look up.
_FORWARD, _BACKWARD, _SHARDS, _KEPT = Pass.FORWARD, Pass.BACKWARD, Origin.SHARDS, Origin.KEPT

_INNER = "_fsdp_wrapped_module."

FSDP_REDUCER = Reducer(
    "FSDP's all-reduce",
    "Leave no_sync(), or switch gradient sync back on, for the last micro-batch.",
)


class FSDP1Adapter(Adapter):
    """The adapter for one unit, whose parameters lie in a flat buffer that the ranks divide."""

    wrapper_class = ("torch.distributed.fsdp", "FullyShardedDataParallel")
    encloses = True
    precedence = 1
    reducer = FSDP_REDUCER

    @classmethod
    def hides_parameters(cls, module: nn.Module) -> bool:
        # FSDP marks the modules that it manages, for the compiler's sake.
        return bool(vars(module).get("_is_fsdp_managed_module"))

    def owned_tensors(self) -> Iterable[OwnedTensor]:
        return _slices(self.wrapper)

    def substitutes(self) -> Mapping[tuple[int, str], Tensor | None]:
        return dict.fromkeys(_views(self.wrapper))

    def prepare(self) -> Set[int]:
        self._groups()  # The other methods rely on it.
        return frozenset()

    def units(self) -> Iterator[Unit]:
        if (slices := _slices(self.wrapper)) and self._groups().shard_group:
            yield FSDP1Unit(self.wrapper, [(id(each.parameter), each.paths) for each in slices])

    def claim(self, tensor: Tensor, kind: Kind, *, owned: bool) -> Claim | None:
        return self._groups() if owned else None

    def claim_outside(self, *, trained: bool) -> Claim:
        return replace(self._groups(), inferred=True)

    def own_gradient(self, parameter: Tensor, owned: OwnedTensor | None) -> OwnGradient | None:
        if owned is None:
            return None
        handle, own = self.wrapper._handle, self._in_flat[owned.paths[0]]

        def find(gradient: Tensor | None) -> Tensor | None:
            return None if gradient is None else gradient[own]

        return OwnGradient(handle.flat_param, self.wrapper.process_group, handle.device, find)

    def gradient_group(self) -> dist.ProcessGroup | None:
        groups = self._groups()
        return groups.replica_group or groups.shard_group

    @functools.cached_property
    def _in_flat(self) -> dict[str, slice]:
        flat = self.wrapper._handle.flat_param
        places = zip(flat._fqns, _starts(flat), flat._numels, strict=True)
        return {_INNER + name: slice(start, start + size) for name, start, size in places}

    def _groups(self) -> Claim:
        fsdp = self.wrapper
        if fsdp.sharding_strategy.name == "NO_SHARD":
            return Claim(fsdp.process_group)
        hybrid = "HYBRID" in fsdp.sharding_strategy.name
        return Claim(fsdp._inter_node_pg if hybrid else None, shard_group=fsdp.process_group)


def _slices(fsdp: Any) -> list[OwnedTensor]:
    """Returns the part of each original parameter that lies in this rank's shard."""
    if fsdp._handle is None:  # The unit has no parameters.
        return []
    flat = fsdp._handle.flat_param
    # After a forward pass without a backward one, `data` is still the gathered whole.
    shard = getattr(flat, "_local_shard", flat).detach()
    tied: dict[str, list[str]] = {}
    for info in flat._shared_param_infos:
        first = f"{info.prim_module_name}.{info.prim_param_name}".lstrip(".")
        tied.setdefault(first, []).append(f"{info.module_name}.{info.param_name}".lstrip("."))
    slices = []
    for index, (name, part) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
        offset, numel = (part.offset_in_shard, part.numel_in_shard) if part.in_shard else (0, 0)
        slices.append(
            OwnedTensor(
                tuple(_INNER + each for each in (name, *tied.get(name, ()))),
                flat._params[index] if flat._params else flat,
                shard[offset : offset + numel],
                getattr(flat._param_extensions[index], "shape", flat._shapes[index]),
                functools.partial(_locate, flat, index, part.intra_param_start_idx or 0, numel),
                shared_by_all=not flat._params,
                module=flat._param_infos[index].module,
                offset=0 if flat._params else offset,
            )
        )
    return slices


def _locate(flat: Any, index: int, start: int, numel: int) -> ShardSpec:
    # Under tensor parallelism, what FSDP flattened was itself the local part of a DTensor.
    placement = internals.placement_of_spec(flat._param_extensions[index])
    shard, order = ShardSpec.of(placement, flat._shapes[index]), None
    if not flat._contiguities[index]:  # A channels-last parameter lies there as in its memory.
        strides = flat._strides[index]
        order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    return replace(shard, window=range(start, start + numel), order=order)


def _views(fsdp: Any) -> list[tuple[int, str]]:
    """Returns the places at which views of the flat buffer may be registered as parameters."""
    if fsdp._handle is None:
        return []
    flat = fsdp._handle.flat_param
    infos = (*flat._param_infos, *flat._shared_param_infos)
    return [
        *((id(info.module), info.param_name) for info in infos),
        (id(fsdp.module), "_flat_param"),
    ]


class FSDP1Unit(Unit):
    """One flat parameter, whose all-gather fills one buffer for all its parameters.

    `owner` is a `FlatParamHandle`. It gathers on a stream that the computation waits for.
    """

    methods = ("unshard",)
    reshard = "_handle.reshard(True)"
    keeps_after_backward = "no_sync() with SHARD_GRAD_OP"

    def __init__(self, wrapper: Any, keys: Sequence[Hashable]) -> None:
        super().__init__(wrapper._handle, wrapper._handle.device)
        self._wrapper, self._keys = wrapper, keys
        passes = type(self.owner._training_state)
        self._forward, self._backward = passes.FORWARD, passes.BACKWARD_PRE

    def shard_group(self) -> dist.ProcessGroup:
        return self.owner.process_group  # type: ignore[no-any-return]

    def keys(self) -> Sequence[Hashable]:
        return self._keys

    def classify(self) -> tuple[Pass, Origin | None]:
        handle = self.owner
        state = handle._training_state
        kept = handle.flat_param._full_param_padded.untyped_storage().nbytes()
        if handle._use_full_prec_in_eval and handle._force_full_precision:
            return Pass.UNREAD, _SHARDS
        origin = _KEPT if kept else _SHARDS
        if state is self._forward:
            return _FORWARD, origin
        # Otherwise it is `summon_full_params`, whose caller may write to a copy that was kept.
        return (_BACKWARD if state is self._backward else Pass.UNREAD), origin

    def stays_gathered(self) -> bool:
        frees = self.owner._sharding_strategy.name in ("FULL_SHARD", "HYBRID_SHARD")
        return self.is_root() or not frees

    def is_root(self) -> bool:
        return bool(self._wrapper._is_root)

    def is_training(self) -> bool:
        return bool(self._wrapper.training)

    def shard_version(self) -> int:
        flat = self.owner.flat_param
        return internals.version_of(flat._params[0] if flat._params else flat)

    def gathered(self) -> Sequence[GatheredTensor]:
        return list(_gathered(self.owner.flat_param))

    def release(self) -> None:
        padded = getattr(self.owner.flat_param, "_full_param_padded", None)
        if padded is not None and padded.untyped_storage().nbytes():
            self.owner.reshard(True)
            self.owner._prefetched = False


def _starts(flat: Any) -> list[int]:
    """Returns where each parameter begins in the whole flat buffer."""
    ends = itertools.accumulate(flat._numels_with_padding, initial=0)
    return [at for at, padding in zip(ends, flat._is_padding_mask, strict=False) if not padding]


def _gathered(flat: Any) -> Iterator[GatheredTensor]:
    copy, shard = flat._full_param_padded, flat._local_shard
    for place, start in enumerate(_starts(flat)):
        whole, part = copy[start : start + flat._numels[place]], flat._shard_param_infos[place]
        written = internals.renormalises(flat._param_infos[place].module)
        # A channels-last parameter lies there in the order of its memory.
        parts = [whole.view(flat._shapes[place]) if flat._contiguities[place] else whole]
        if not part.in_shard:
            yield GatheredTensor(parts, written=written)
            continue
        first, size = part.intra_param_start_idx, part.numel_in_shard
        own = shard[part.offset_in_shard : part.offset_in_shard + size]
        yield GatheredTensor(parts, whole[first : first + size], own, (first,), written)
