"""Compares this rank's data of one tensor with the same part of the checkpoint's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ddpwatch.checkpoints.checkpoint import open_checkpoint
from ddpwatch.checkpoints.diff.values import Change, measure
from ddpwatch.checkpoints.live_tensors import on_cpu
from ddpwatch.checkpoints.stored import split_blocks
from ddpwatch.core.report import Kind
from ddpwatch.core.text import counted, listed
from ddpwatch.fingerprints import Fingerprint, fingerprint, start
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import ShardSpec
from ddpwatch.verification.leftovers import Leftovers
from ddpwatch.verification.local import Outcome
from ddpwatch.verification.pairing import Paired
from ddpwatch.verification.records import Mismatch, MismatchKind
from ddpwatch.verification.reference import Reference

_OTHER_SHARD = "the state dict is sharded in another way than the model; gather a full one"
_HALVES = (torch.bfloat16, torch.float16)


class ByValues:
    """The judge for a checkpoint. It starts no collective."""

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
        if (saved := shard.cut(reference.checkpoint.load(key), reference.shard(key))) is None:
            return _OTHER_SHARD
        if reference.is_view_of(key, tensor.data):
            self._views.append(name)
        return _compare(name, tensor.kind, shard, tensor.data, held, saved)

    def is_finite(self, paired: Paired) -> bool:
        return self._positions[paired.tensor] not in self._non_finite

    def warnings(self) -> Iterator[str]:
        if self._views:
            yield (
                f"the state dict shares its memory with the model ({listed(self._views)}), so "
                "these cannot differ. To compare with an earlier state, keep a deep copy"
            )


def equal_keys(reference: Reference, group: Leftovers) -> dict[str, list[str]]:
    """For each name, the keys that hold this rank's pieces of it. Each key is read once."""
    pieces = [piece for each in group.held.values() for piece in each if _size(piece)]
    held = dict(zip(pieces, start([piece.data for piece in pieces]).result(), strict=True))
    forms = {(p.shard, p.data.dtype) for p in pieces if isinstance(p.shard, ShardSpec)}
    saved: dict[object, list[str]] = defaultdict(list)
    for key in group.keys if forms else ():
        values = reference.checkpoint.load(key)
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


def _compare(
    name: str, kind: Kind, shard: ShardSpec, data: Tensor, held: Fingerprint, saved: Tensor
) -> Mismatch | None:
    """`held` is the fingerprint of `data`, which leaves its device only if it differs."""
    if data.is_quantized:  # The checkpoint's comes dequantised.
        data = data.dequantize()
    expected = saved.to(data.dtype)  # As `load_state_dict` casts it.
    if fingerprint([expected])[0] == held:
        return None
    data = on_cpu(data)
    change = _measure(expected, data)
    if not change.differing:
        return None
    # A cast gives a NaN other bits on a GPU than on a CPU.
    if change.differing == change.non_finite and _equal(expected, data):
        return None
    how, words, drift, index = MismatchKind.VALUES, "", _drift(change), None
    if change.differing == 1 and change.first_index is not None:
        index = shard.in_whole(change.first_index)
    if change.non_finite:
        words = f"NaN or Inf in {counted(change.non_finite, 'differing element')}"
    elif change.differing > 1 and change.distance and (words := _rounding(saved, data)):
        how = MismatchKind.ROUNDED
    return Mismatch(name, kind, how, words, held.hash, drift, index, math.prod(shard.whole))


def _measure(expected: Tensor, data: Tensor) -> Change:
    a, b = (open_checkpoint({"tensor": tensor}) for tensor in (expected, data))
    return measure(a, "tensor", b, "tensor", lambda _: None)


def _drift(change: Change) -> float | None:
    if change.non_finite or change.distance is None:
        return None
    # Against zeros, the model's own norm is the scale, as it is between replicas.
    drift = float(change.distance > 0) if change.relative is None else change.relative
    return drift if math.isfinite(drift) else None


def _equal(a: Tensor, b: Tensor, *casts: torch.dtype) -> bool:
    """Whether the casts turn `a` into `b`. Any NaN equals any other."""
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
    """Says so if one side is exactly the other in fewer bits."""
    if not (saved.is_floating_point() and data.is_floating_point()):
        return ""
    if saved.dtype != data.dtype and _equal(data, saved, saved.dtype):
        return f"the checkpoint holds the model's values rounded to {_spell(saved.dtype)}"
    for dtype in _HALVES:
        if _equal(saved, data, dtype, data.dtype):
            return f"the model holds the checkpoint's values rounded to {_spell(dtype)}"
    return ""


def _spell(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
