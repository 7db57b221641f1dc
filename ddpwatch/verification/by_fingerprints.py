"""Compares whole tensors, which all ranks have put together, with a manifest."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from ddpwatch.checkpoints.manifest import differing_element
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
from ddpwatch.verification.local import Outcome
from ddpwatch.verification.pairing import Paired
from ddpwatch.verification.records import Mismatch, MismatchKind
from ddpwatch.verification.reference import Reference

_SHUFFLED = 0.5
"""Values that have all moved have a drift of about √2."""


def requests(reference: Reference, pairs: Sequence[Paired]) -> list[ToRead]:
    """Each tensor is read under the manifest's name, and cast to the manifest's dtype."""
    return [
        ToRead(paired.tensor, (key,), _cast(reference, key))
        for paired in pairs
        for key in (() if paired.set_aside else paired.keys.values())
    ]


def leftover_requests(reference: Reference, found: Sequence[Leftovers]) -> list[ToRead]:
    """Each tensor is read under its own name, in each dtype that it may have in the manifest."""
    return [
        ToRead(piece, (f"{name} as {cast}",), cast)
        for group in found
        for cast in {_cast(reference, key) for key in group.keys}
        for name, pieces in group.held.items()
        for piece in pieces
    ]


def saved_alike(
    reference: Reference, wholes: Mapping[str, WholeTensor], group: Leftovers
) -> dict[str, list[str]]:
    """For each name, the keys with the fingerprint of one of its replicas."""
    saved: dict[object, list[str]] = defaultdict(list)
    for key in group.keys:
        saved[_cast(reference, key), reference.checkpoint.fingerprint(key)].append(key)
    casts = {_cast(reference, key) for key in group.keys}
    return {
        name: sorted(
            key
            for cast in casts
            for version in wholes[f"{name} as {cast}"].versions
            for key in saved[cast, Fingerprint.from_bytes(version.fingerprint)]
        )
        for name in group.held
    }


def _cast(reference: Reference, key: str) -> torch.dtype | None:
    spec = reference.checkpoint.spec(key)
    return getattr(torch, spec.dtype) if spec.floating else None


class ByFingerprints:
    """The judge for a manifest."""

    def __init__(self, reference: Reference, wholes: Mapping[str, WholeTensor], rank: int) -> None:
        self._manifest, self._wholes, self._rank = reference.checkpoint, wholes, rank
        self._narrowed: dict[str, dict[str, None]] = defaultdict(dict)
        self._names: dict[Fingerprint, list[str]] = defaultdict(list)
        for key in self._manifest.names:
            self._names[self._manifest.fingerprint(key)].append(reference.as_in_model(key))

    def compare(self, name: str, key: str, tensor: ModelTensor, shard: ShardSpec) -> Outcome:
        whole, spec, kind = self._wholes[key], self._manifest.spec(key), tensor.kind
        if not whole.versions:
            if whole.unreadable or whole.lacking:  # The ranks that lack it report that.
                return whole.problem if whole.unreadable else None
            return Mismatch(name, kind, MismatchKind.PIECES, printable(whole.problem, 400))
        if whole.dtype != spec.dtype:
            words = f"dtype {whole.dtype} in the model, {spec.dtype} in the manifest"
            return Mismatch(name, kind, MismatchKind.VALUES, words)
        if not shard.size or tensor.overwritten:
            return None
        saved, own = self._manifest.fingerprint(key), self._own(whole)
        step, saved_step = map(_rounding_step, (tensor.data.dtype, getattr(torch, spec.dtype)))
        if saved in own:
            if step < saved_step:
                self._narrowed[spec.dtype][name] = None
            return None
        if not own:
            return Mismatch(name, kind, MismatchKind.VALUES)
        held, drift = own[0], relative_distance(saved, own[:1])
        if step > saved_step and drift < step:
            return (
                f"the manifest is of {spec.dtype} values, and the model has rounded them. Make "
                f"it with dtype={tensor.data.dtype}"
            )
        index = differing_element(held, saved, spec)
        if index and not _holds(shard, tensor, index):
            return None
        how, words = self._explain(held, saved, spec, drift)
        known = drift if math.isfinite(drift) else None
        return Mismatch(name, kind, how, words, held.hash, known, index, spec.numel)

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
        """The versions that this rank's pieces are part of."""
        versions = (each for each in whole.versions if self._rank in each.ranks)
        return [Fingerprint.from_bytes(each.fingerprint) for each in versions]

    def _explain(
        self, held: Fingerprint, saved: Fingerprint, spec: Spec, drift: float
    ) -> tuple[MismatchKind, str]:
        if not held.finite:
            return MismatchKind.VALUES, "NaN or Inf"
        # The parity of a constant tensor is zero, and many layers hold the same one.
        if held.parity and (others := self._names.get(held)):
            return MismatchKind.SWAPPED, f"the values of {listed(others, 1)}"
        if not spec.sparse and _is_reordered(held, saved, saved.nbytes // spec.numel, drift):
            return MismatchKind.REORDERED, "probably the same values, reordered"
        return MismatchKind.VALUES, ""


def _rounding_step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def _holds(shard: ShardSpec, tensor: ModelTensor, index: tuple[int, ...]) -> bool:
    element = Box(index, (1,) * len(index))
    return any(box.intersection(element).numel for box, _ in shard.boxes(tensor.data))


def _is_reordered(held: Fingerprint, saved: Fingerprint, itemsize: int, drift: float) -> bool:
    """The parity, an XOR of all 16-byte units, does not depend on their order."""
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
    """The XOR of all elements."""
    bits = 8 * UNIT_BYTES
    while bits > 8 * itemsize:
        bits //= 2
        parity = parity >> bits ^ parity % (1 << bits)
    return parity
