"""Compares whole tensors, which all ranks have put together, with a manifest."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from ddpwatch.checkpoints.differences import Difference, DifferenceKind, estimate
from ddpwatch.checkpoints.stored import Spec
from ddpwatch.core.boxes import Box
from ddpwatch.core.fingerprint import Fingerprint, relative_distance
from ddpwatch.core.sums import UNIT_BYTES
from ddpwatch.core.text import listed, printable
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import ShardSpec
from ddpwatch.manifests.contributions import ToRead
from ddpwatch.manifests.records import WholeTensor
from ddpwatch.verification.leftovers import Leftovers
from ddpwatch.verification.local import Outcome, for_report
from ddpwatch.verification.pairing import Paired
from ddpwatch.verification.reference import Reference

_SHUFFLED = 0.5
"""The drift above which values may have been shuffled. A full shuffle gives about √2."""


def requests(reference: Reference, pairs: Sequence[Paired]) -> list[ToRead]:
    """Asks for each tensor under the manifest's name, cast to the manifest's dtype."""
    return [
        ToRead(paired.tensor, (key,), _saved_dtype(reference, key))
        for paired in pairs
        for key in (() if paired.skip_reason else paired.keys.values())
    ]


def leftover_requests(reference: Reference, found: Sequence[Leftovers]) -> list[ToRead]:
    """Asks for each leftover under its own name, in each dtype that the manifest may give it."""
    return [
        ToRead(piece, (f"{name} as {cast}",), cast)
        for group in found
        for cast in {_saved_dtype(reference, key) for key in group.keys}
        for name, pieces in group.held.items()
        for piece in pieces
    ]


def saved_alike(
    reference: Reference, wholes: Mapping[str, WholeTensor], group: Leftovers
) -> dict[str, list[str]]:
    """Returns, for each leftover weight, the keys with the fingerprint of one of its replicas."""
    saved: dict[object, list[str]] = defaultdict(list)
    for key in group.keys:
        saved[_saved_dtype(reference, key), reference.checkpoint[key].read_fingerprint()].append(
            key
        )
    casts = {_saved_dtype(reference, key) for key in group.keys}
    return {
        name: sorted(
            key
            for cast in casts
            for version in wholes[f"{name} as {cast}"].versions
            for key in saved[cast, Fingerprint.from_bytes(version.fingerprint)]
        )
        for name in group.held
    }


def _saved_dtype(reference: Reference, key: str) -> torch.dtype | None:
    spec = reference.checkpoint[key].spec
    return getattr(torch, spec.dtype) if spec.floating else None


class ByFingerprints:
    """Compares whole tensors, which all ranks have put together, with a manifest."""

    def __init__(self, reference: Reference, wholes: Mapping[str, WholeTensor], rank: int) -> None:
        self._manifest, self._wholes, self._rank = reference.checkpoint, wholes, rank
        self._narrowed: dict[str, dict[str, None]] = defaultdict(dict)
        self._names: dict[Fingerprint, list[str]] = defaultdict(list)
        for key in self._manifest.names:
            name = reference.pairing.as_name(key)
            self._names[self._manifest[key].read_fingerprint()].append(name)

    def compare(self, name: str, key: str, tensor: ModelTensor, shard: ShardSpec) -> Outcome:
        whole, spec, kind = self._wholes[key], self._manifest[key].spec, tensor.kind
        if not whole.versions:
            if whole.unreadable or whole.lacking:  # The ranks that lack it report that.
                return whole.problem if whole.unreadable else None
            return Difference(name, DifferenceKind.PIECES, printable(whole.problem, 400), kind=kind)
        if whole.dtype != spec.dtype:
            words = f"dtype {whole.dtype} in the model, {spec.dtype} in the manifest"
            return Difference(name, DifferenceKind.DTYPE, words, kind=kind)
        if not shard.size or tensor.overwritten:
            return None
        saved, own = self._manifest[key].read_fingerprint(), self._own(whole)
        step, saved_step = map(_rounding_step, (tensor.data.dtype, getattr(torch, spec.dtype)))
        if saved in own:
            if step < saved_step:
                self._narrowed[spec.dtype][name] = None
            return None
        if not own:
            return Difference(name, DifferenceKind.VALUES, kind=kind)
        held, drift = own[0], relative_distance(saved, own[:1])
        if step > saved_step and drift < step:
            return (
                f"the manifest is of {spec.dtype} values, and the model has rounded them. Make "
                f"it with dtype={tensor.data.dtype}"
            )
        change = estimate(saved, held, spec)
        if change.index and not _holds(shard, tensor, change.index):
            return None
        how, words = self._explain(held, saved, spec, drift)
        reported = for_report(change, spec.numel, change.index)
        return Difference(name, how, words, reported, kind, held.hash)

    def is_finite(self, paired: Paired) -> bool:
        wholes = filter(None, map(self._wholes.get, paired.keys.values()))
        return all(found.finite for whole in wholes for found in self._own(whole))

    def warnings(self) -> Iterator[str]:
        for dtype, names in self._narrowed.items():
            yield (
                f"the manifest is of {dtype} values, so {listed(list(names))} could be compared "
                "only after rounding to that"
            )

    def _own(self, whole: WholeTensor) -> list[Fingerprint]:
        """Returns the fingerprints of the replicas that this rank's pieces are part of."""
        versions = (each for each in whole.versions if self._rank in each.ranks)
        return [Fingerprint.from_bytes(each.fingerprint) for each in versions]

    def _explain(
        self, held: Fingerprint, saved: Fingerprint, spec: Spec, drift: float
    ) -> tuple[DifferenceKind, str]:
        """Tells from the fingerprints whether the tensor was swapped or reordered."""
        if not held.finite:
            return DifferenceKind.VALUES, "NaN or Inf"
        # The parity of a constant tensor is zero, and many layers hold the same one.
        if held.parity and (others := self._names.get(held)):
            return DifferenceKind.SWAPPED, f"the values of {listed(others, 1)}"
        if not spec.sparse and _is_reordered(held, saved, saved.nbytes // spec.numel, drift):
            return DifferenceKind.REORDERED, "probably the same values, reordered"
        return DifferenceKind.VALUES, ""


def _rounding_step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def _holds(shard: ShardSpec, tensor: ModelTensor, index: tuple[int, ...]) -> bool:
    element = Box(index, (1,) * len(index))
    return any(box.intersection(element).numel for box, _ in shard.boxes(tensor.data))


def _is_reordered(held: Fingerprint, saved: Fingerprint, itemsize: int, drift: float) -> bool:
    """Goes by the parity, an XOR of all 16-byte units, which does not depend on their order."""
    # A change of sign or of exponent in every element can cancel in it too.
    alike = sum(a * b for a, b in zip(held.sketch, saved.sketch, strict=True))
    scaled = math.isclose(abs(alike), held.norm() * saved.norm(), rel_tol=1e-9)
    if scaled or not saved.finite:
        return False
    if held.parity == saved.parity:
        return bool(held.parity)
    # A transpose moves elements within their units. One byte would too often agree by chance.
    folded = _folded(held.parity, itemsize)
    return itemsize > 1 and drift > _SHUFFLED and 0 != folded == _folded(saved.parity, itemsize)


def _folded(parity: int, itemsize: int) -> int:
    """Returns the XOR of all elements, given that of all 16-byte units."""
    bits = 8 * UNIT_BYTES
    while bits > 8 * itemsize:
        bits //= 2
        parity = parity >> bits ^ parity % (1 << bits)
    return parity
