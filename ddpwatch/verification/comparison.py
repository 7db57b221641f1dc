"""Compares one rank's tensors with a checkpoint's values, or with a manifest's fingerprints."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from ddpwatch.checkpoints.containers import in_memory, on_cpu
from ddpwatch.checkpoints.differences import Change, Difference, DifferenceKind, estimate, measure
from ddpwatch.checkpoints.pairing import ABSENT, BASE_MODEL, is_adapter, likely_key
from ddpwatch.checkpoints.stored import Spec, split_blocks
from ddpwatch.core import hyperparameters
from ddpwatch.core.boxes import Box
from ddpwatch.core.context import World
from ddpwatch.core.fingerprint import Fingerprint, folded_parity, relative_distance
from ddpwatch.core.hyperparameters import format_value
from ddpwatch.core.records import Coverage, RankInfo
from ddpwatch.core.report import WEIGHTS, Kind
from ddpwatch.core.text import counted, dtype_name, is_state, listed, owner_of, printable
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.fingerprints import fingerprint, start
from ddpwatch.layout import SkippedTensor
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.overrides import matches
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.manifests.assembly import WholeTensor
from ddpwatch.manifests.contributions import ToRead
from ddpwatch.sampling.selection import by_reason
from ddpwatch.verification.pairing import (
    TRANSIENT,
    Leftovers,
    Paired,
    RankPairs,
    Reference,
    leftovers,
)
from ddpwatch.verification.records import NOT_IN_CHECKPOINT, RankResult, not_in_model
from ddpwatch.verification.verdict import RESTORE_HYPERPARAMETERS

_RENAMED = "the checkpoint has as many elements under other names, so they may have been renamed"
_OTHER_VALUES = (
    "the checkpoint has tensors of the same shape left over, such as {}, with other values. If "
    "the load should have renamed those, it lost them. If the model's are new, use ignore="
)
_MAX_NON_FINITE = 8

Outcome = Difference | str | None
"""A difference, the reason why a tensor could not be compared, or None if it is equal."""

_OTHER_SHARD = "the state dict is sharded in another way than the model; gather a full one"
_HALVES = (torch.bfloat16, torch.float16)
_SHUFFLED = 0.5
"""The drift above which values may have been shuffled. A full shuffle gives about √2."""


class Judge(Protocol):
    """Compares values: with a checkpoint's, or by their fingerprints with a manifest."""

    def compare(self, name: str, key: str, tensor: ModelTensor, shard: ShardSpec) -> Outcome:
        """Compares a rank's part of a tensor whose whole shape is that of the saved one."""

    def is_finite(self, paired: Paired) -> bool: ...

    def warnings(self) -> Iterator[str]: ...


class RankComparison:
    """Compares a rank's tensors with the checkpoint, one at a time."""

    def __init__(
        self,
        reference: Reference,
        paired: RankPairs,
        unproven: Sequence[str],
        ignore: Sequence[str],
        *,
        strict: bool,
    ) -> None:
        self._reference, self._paired, self._unproven = reference, paired, unproven
        self._ignore, self._strict = ignore, strict or reference.is_manifest
        self._compared: list[ModelTensor] = []
        self._skipped: list[SkippedTensor] = []
        self._uncomparable: dict[str, list[str]] = {}
        """The tensors that both sides may have and that could not be compared, by reason."""
        self._differences = {name: not_in_model(name) for name in paired.not_restored}
        # A schedule may be changed on purpose, so that fails only where `strict` was asked for.
        changed = _changed_hyperparameters(paired.pairs, reference, ignore)
        self._differences |= {each.name: each for each in changed if strict}
        self._changed = [each.words for each in changed if not strict]

    def result(self, judge: Judge, world: World, limit: int) -> RankResult:
        """Compares all tensors. The result lists only the `limit` worst differences."""
        pairs = self._paired.pairs
        for paired in pairs:
            self._examine(paired, judge)
        if not self._strict and self._compared:
            self._uncomparable |= self._probably_renamed()
        parameters = (paired for paired in pairs if paired.tensor.kind is Kind.PARAMETER)
        broken = list({p.tensor.names[0]: None for p in parameters if not judge.is_finite(p)})
        nbytes = sum(tensor.nbytes for tensor in self._compared)
        missed = sum(each.nbytes for each in self._skipped if each.reason != TRANSIENT)
        texts = (*self._warnings(), *judge.warnings())
        info = replace(
            RankInfo.of(world),
            compared_tensors=len({tensor.names for tensor in self._compared}),
            compared_bytes=nbytes,
            uncompared=by_reason(self._skipped),
            non_finite_tensors=len(broken),
            non_finite=tuple(broken[:_MAX_NON_FINITE]),
            warnings=(*(JobWarning(t, t) for t in texts), *self._hyperparameter_warning()),
            coverage=Coverage(nbytes + missed, nbytes),
        )
        worst = sorted(self._differences.values(), key=_worst_first)
        compared = (tensor.names[0] for tensor in self._compared)
        keys = (key for each in pairs if each.tensor.trained for key in each.keys.values())
        settings = any(map(self._reference.hyperparameters, keys))
        incomplete = self._uncomparable or self._paired.state_not_saved
        return RankResult(
            self._reference.checkpoint.label,
            info,
            conclusive=(bool(self._compared) or self._is_idle()) and not incomplete,
            differing=len(worst),
            differences=tuple(worst[:limit]),
            spare=tuple(self._paired.spare),
            strict=self._strict,
            with_optimizer=settings or any(map(is_state, (*self._differences, *compared))),
            from_manifest=self._reference.is_manifest,
            other_heads=tuple(self._reference.other_heads(self._paired.spare)),
            saved_during=self._reference.checkpoint.saved_during,
        )

    def _examine(self, paired: Paired, judge: Judge) -> None:
        tensor, reason = paired.tensor, paired.skip_reason
        first = tensor.names[0]
        if self._strict and reason in (ABSENT, BASE_MODEL):
            words = f"missing from the {self._source}"
            self._differences[first] = Difference(first, NOT_IN_CHECKPOINT, words, kind=tensor.kind)
        for name, key in () if reason else paired.keys.items():
            outcome = self._compare(name, key, tensor, judge)
            if isinstance(outcome, str):
                self._uncomparable.setdefault(reason := outcome, []).append(first)
            elif outcome:
                self._differences.setdefault(name, outcome)
        if reason:
            self._skipped.append(SkippedTensor(first, tensor.nbytes, reason))
        else:
            self._compared.append(tensor)

    def _compare(self, name: str, key: str, tensor: ModelTensor, judge: Judge) -> Outcome:
        kind, data, shard = tensor.kind, tensor.data, tensor.shard
        if nn.parameter.is_lazy(data):
            words = "no values: its lazy module has not run"
            return Difference(name, DifferenceKind.NO_VALUES, words, kind=kind)
        if isinstance(shard, UnknownShardError):
            return str(shard)
        if shard.whole != (saved := self._reference.shard(key).whole):
            words = f"shape {list(shard.whole)} in the model, {list(saved)} in the {self._source}"
            return Difference(name, DifferenceKind.SHAPE, words, kind=kind)
        if shard.size and data.is_meta:
            words = "no values: it is on the meta device"
            return Difference(name, DifferenceKind.NO_VALUES, words, kind=kind)
        if (outcome := judge.compare(name, key, tensor, shard)) is None and tensor.stale:
            return Difference(
                name, DifferenceKind.STALE, "its gathered copy has other values", kind=kind
            )
        return outcome

    @property
    def _source(self) -> str:
        return "manifest" if self._reference.is_manifest else "checkpoint"

    def _is_idle(self) -> bool:
        """Tells whether this rank holds no piece, which is fine if others must hold them all."""
        return self._strict and not self._paired.pairs

    def _absent(self) -> list[ModelTensor]:
        """Lists the tensors that the checkpoint lacks, where that only gets a warning."""
        pairs = () if self._strict else self._paired.pairs
        absent = (each.tensor for each in pairs if each.skip_reason == ABSENT)
        said = set(self._paired.state_not_saved)
        return [tensor for tensor in absent if owner_of(tensor.names[0]) not in said]

    def _probably_renamed(self) -> dict[str, list[str]]:
        """Finds absent weights that a loader may have lost, and that must not pass as new ones."""
        if found := leftovers(self._paired, self._reference):
            reason = _OTHER_VALUES.format(printable(found[0].keys[0]))
            return {reason: [name for group in found for name in group.held]}
        absent = [tensor for tensor in self._absent() if tensor.kind is not Kind.OPTIMIZER_STATE]
        ours = sum(math.prod(t.shard.whole) for t in absent if isinstance(t.shard, ShardSpec))
        if not ours:
            return {}
        spare = (key for key in self._paired.spare if not is_state(key))
        theirs = sum(math.prod(self._reference.shard(key).whole) for key in spare)
        alike = math.isclose(ours, theirs, rel_tol=0.01)
        return {_RENAMED: [tensor.names[0] for tensor in absent]} if alike else {}

    def _hyperparameter_warning(self) -> Iterator[JobWarning]:
        if self._changed:
            yield JobWarning(
                WarningCode.HYPERPARAMETERS_DIFFER,
                "the optimizer's hyperparameters have CHANGED since the manifest was made: "
                f"{listed(self._changed, 6)}. {RESTORE_HYPERPARAMETERS.rstrip('.')}",
            )

    def _warnings(self) -> Iterator[str]:
        pairs, saved = self._paired.pairs, list(self._reference.checkpoint.names)
        if any(".lora_A." in key for key in self._paired.spare) and self._reference.is_manifest:
            yield "the manifest lists LoRA's adapters. To describe them as merged, use merged=True"
        if not any(each.keys for each in pairs):
            if not self._is_idle():
                yield _nothing_in_common([each.tensor.names[0] for each in pairs], saved)
        elif absent := self._absent():
            yield (
                f"the checkpoint LACKS {counted(len(absent), 'tensor')} of the model, which may "
                f"still hold initial values: {listed([tensor.names[0] for tensor in absent])}. "
                "If that is meant, use ignore="
            )
        elif all(each.skip_reason for each in pairs):
            yield "ignore= leaves no tensor that both the model and the checkpoint have"
        if lacking := self._paired.state_not_saved:
            yield (
                f"the {self._source} has NO OPTIMIZER STATE to compare for {listed(lacking)}. "
                "Save it with the optimizer's state, or verify without optimizer="
            )
        if self._unproven:
            yield (
                f"the {self._source} has the values of {listed(self._unproven)} under other "
                "names. They were paired by their values, so a swap among them would not be seen"
            )
        for reason, names in self._uncomparable.items():
            yield f"could not compare {listed(list(dict.fromkeys(names)))}: {reason}"
        others = {*saved, *(name for each in pairs for name in each.tensor.hyperparameters)}
        for pattern in self._ignore:
            if not any(p.tensor.matches(pattern) for p in pairs) and not matches(others, pattern):
                yield f'"{printable(pattern)}" in ignore= matches no tensor'


def for_report(change: Change, elements: int, index: tuple[int, ...] | None) -> Change:
    """Keeps the figures that a report shows. `elements` and `index` refer to the whole tensor."""
    drift = None
    if change.distance is not None and not change.non_finite:
        # Against zeros, the model's own norm is the scale, as it is between replicas.
        drift = float(change.distance > 0) if change.relative is None else change.relative
    finite = drift if drift is not None and math.isfinite(drift) else None
    return Change(elements, None if index is None else 1, index, relative=finite)


def _changed_hyperparameters(
    pairs: Sequence[Paired], reference: Reference, ignore: Sequence[str]
) -> list[Difference]:
    """Compares them with a manifest's by parameter, since the groups change with the layout."""
    changed: dict[str, Difference] = {}
    for paired in (each for each in pairs if each.tensor.hyperparameters and not each.skip_reason):
        saved = reference.hyperparameters(next(iter(paired.keys.values())))
        for key, now in paired.tensor.hyperparameters.items():
            same = hyperparameters.equal(saved.get(key, now), now)
            if not same and not any(matches([key], pattern) for pattern in ignore):
                name, owner = f"optimizer.{key}", printable(paired.tensor.names[0])
                was, held = map(format_value, (saved[key], now))
                words = f"{key} was {was} and is now {held} in the group of {owner}"
                found = Difference(name, DifferenceKind.VALUES, words, kind=Kind.HYPERPARAMETER)
                changed.setdefault(name, found)
    return list(changed.values())


def _worst_first(difference: Difference) -> tuple[bool, float]:
    drift = difference.change.relative if difference.change else None
    return difference.kind not in WEIGHTS, -math.inf if drift is None else -drift


def _nothing_in_common(own: Sequence[str], saved: Sequence[str]) -> str:
    if not own:
        return "the model has no parameter or buffer"
    advice = ""
    if key := likely_key(saved, own):
        advice = f'. Pass a state dict of what the checkpoint has under "{printable(key)}"'
    elif key := likely_key(own, saved):
        advice = f". Pass model.{printable(key)}"
    elif is_adapter(saved):
        advice = ". The checkpoint is a PEFT adapter; load it, and pass the model that has it"
    return (
        "the model and the checkpoint have no tensor in common: the model starts with "
        f"{printable(own[0])}, the checkpoint with {printable(saved[0])}{advice}"
    )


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
        return f"the checkpoint holds the model's values rounded to {dtype_name(saved.dtype)}"
    for dtype in _HALVES:
        if _equal(saved, data, dtype, data.dtype):
            return f"the model holds the checkpoint's values rounded to {dtype_name(dtype)}"
    return ""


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
            if whole.form.unreadable or whole.form.lacking:  # The ranks that lack it report that.
                return whole.problem if whole.form.unreadable else None
            return Difference(name, DifferenceKind.PIECES, printable(whole.problem, 400), kind=kind)
        if whole.form.dtype != spec.dtype:
            words = f"dtype {whole.form.dtype} in the model, {spec.dtype} in the manifest"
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
    folded = folded_parity(held.parity, itemsize)
    return (
        itemsize > 1 and drift > _SHUFFLED and 0 != folded == folded_parity(saved.parity, itemsize)
    )
