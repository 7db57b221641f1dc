"""One flat parameter of FSDP1, whose all-gather fills one buffer for all its parameters."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.layout.units import GatheredTensor, Origin, Pass, Unit

# An enum's member is slow to look up.
_FORWARD, _BACKWARD, _SHARDS, _KEPT = Pass.FORWARD, Pass.BACKWARD, Origin.SHARDS, Origin.KEPT


class FSDP1Unit(Unit):
    """`owner` is a `FlatParamHandle`. It gathers on a stream that the computation waits for."""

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


def _gathered(flat: Any) -> Iterator[GatheredTensor]:
    copy, shard, sizes = flat._full_param_padded, flat._local_shard, flat._numels_with_padding
    starts = zip(itertools.accumulate(sizes, initial=0), flat._is_padding_mask, strict=False)
    for place, start in enumerate(start for start, padding in starts if not padding):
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
