"""Compares this rank's data of one tensor with the same part of the checkpoint's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ddpwatch.checkpoints.containers import in_memory, on_cpu
from ddpwatch.checkpoints.differences import Difference, DifferenceKind, measure
from ddpwatch.checkpoints.stored import split_blocks
from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.report import Kind
from ddpwatch.core.text import counted, listed
from ddpwatch.fingerprints import fingerprint, start
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import ShardSpec
from ddpwatch.verification.leftovers import Leftovers
from ddpwatch.verification.local import Outcome, for_report
from ddpwatch.verification.pairing import Paired
from ddpwatch.verification.reference import Reference

_OTHER_SHARD = "the state dict is sharded in another way than the model; gather a full one"
_HALVES = (torch.bfloat16, torch.float16)


class ByValues:
    """Compares this rank's data with the same part of a checkpoint. It starts no collective."""

    def __init__(self, reference: Reference, pairs: Sequence[Paired]) -> None:
        self._reference = reference
        self._positions = {paired.tensor: position for position, paired in enumerate(pairs)}
        self._held = start([paired.tensor.data for paired in pairs]).result()
        self._non_finite = set(self._held.non_finite)
        self._views: list[str] = []

    def compare(self, name: str, key: str, tensor: ModelTensor, shard: ShardSpec) -> Outcome:
        reference, position = self._reference, self._positions[tensor]
        if not shard.size:
            return None
        if (held := self._held[position]) is None:
            return self._held.unreadable[position]
        if (saved := shard.cut(reference.checkpoint[key].load(), reference.shard(key))) is None:
            return _OTHER_SHARD
        if reference.is_view_of(key, tensor.data):
            self._views.append(name)
        return _compare_values(name, tensor.kind, shard, tensor.data, held, saved)

    def is_finite(self, paired: Paired) -> bool:
        return self._positions[paired.tensor] not in self._non_finite

    def warnings(self) -> Iterator[str]:
        if self._views:
            yield (
                f"the state dict shares its memory with the model ({listed(self._views)}), so "
                "these cannot differ. To compare with an earlier state, keep a deep copy"
            )


def equal_keys(reference: Reference, group: Leftovers) -> dict[str, list[str]]:
    """Returns the keys that hold this rank's pieces of each weight. Each key is read once."""
    pieces = [piece for each in group.held.values() for piece in each if _size(piece)]
    held = dict(zip(pieces, start([piece.data for piece in pieces]).result(), strict=True))
    forms = {(p.shard, p.data.dtype) for p in pieces if isinstance(p.shard, ShardSpec)}
    saved: dict[object, list[str]] = defaultdict(list)
    for key in group.keys if forms else ():
        values = reference.checkpoint[key].load()
        for shard, dtype in forms:
            if (part := shard.cut(values, reference.shard(key))) is not None:
                saved[shard, dtype, fingerprint([part.to(dtype)])[0]].append(key)
    found = {}
    for name, own in group.held.items():
        equal = [saved[p.shard, p.data.dtype, held[p]] for p in own if p in held] or [group.keys]
        found[name] = [key for key in equal[0] if all(key in keys for keys in equal[1:])]
    return found


def _size(piece: ModelTensor) -> int:
    return piece.shard.size if isinstance(piece.shard, ShardSpec) else 0


def _compare_values(
    name: str, kind: Kind, shard: ShardSpec, data: Tensor, held: Fingerprint, saved: Tensor
) -> Difference | None:
    """Compares by `held`, the fingerprint of `data`, which leaves its device only if it differs."""
    if data.is_quantized:  # The checkpoint's comes dequantised.
        data = data.dequantize()
    expected = saved.to(data.dtype)  # As `load_state_dict` casts it.
    if fingerprint([expected])[0] == held:
        return None
    data = on_cpu(data)
    change = measure(in_memory(expected), in_memory(data))
    if not change.differing:
        return None
    # A cast gives a NaN other bits on a GPU than on a CPU.
    if change.differing == change.non_finite and _equal(expected, data):
        return None
    how, words = DifferenceKind.VALUES, ""
    if change.non_finite:
        words = f"NaN or Inf in {counted(change.non_finite, 'differing element')}"
    elif change.differing > 1 and change.distance and (words := _rounding(saved, data)):
        how = DifferenceKind.ROUNDED
    index = None if change.index is None else shard.in_whole(change.index)
    reported = for_report(change, math.prod(shard.whole), index)
    return Difference(name, how, words, reported, kind, held.hash)


def _equal(a: Tensor, b: Tensor, *casts: torch.dtype) -> bool:
    """Tells whether the casts turn `a` into `b`. Any NaN equals any other."""
    if not a.layout is b.layout is torch.strided:
        return False
    wide = torch.complex128 if b.is_complex() else torch.float64
    for x, y in zip(split_blocks(a), split_blocks(b), strict=True):
        for dtype in casts:
            x = x.to(dtype)
        if not torch.allclose(x.to(wide), y.to(wide), rtol=0, atol=0, equal_nan=True):
            return False
    return True


def _rounding(saved: Tensor, data: Tensor) -> str:
    """Says which side is exactly the other in fewer bits, or returns ""."""
    if not (saved.is_floating_point() and data.is_floating_point()):
        return ""
    if saved.dtype != data.dtype and _equal(data, saved, saved.dtype):
        return f"the checkpoint holds the model's values rounded to {_dtype_name(saved.dtype)}"
    for dtype in _HALVES:
        if _equal(saved, data, dtype, data.dtype):
            return f"the model holds the checkpoint's values rounded to {_dtype_name(dtype)}"
    return ""


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
