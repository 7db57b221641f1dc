"""One rank's result: what it compared, what differs, and what it has to warn of."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import nn

from ddpwatch.checkpoints.differences import Change, Difference, DifferenceKind
from ddpwatch.checkpoints.pairing import ABSENT, BASE_MODEL, is_adapter, likely_key
from ddpwatch.core import hyperparameters
from ddpwatch.core.records import Coverage, RankInfo
from ddpwatch.core.report import WEIGHTS, Kind
from ddpwatch.core.state_names import is_state, owner_of
from ddpwatch.core.text import counted, listed, printable
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.layout import SkippedTensor
from ddpwatch.layout.model_tensors import ModelTensor, matches
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.sampling.selection import by_reason
from ddpwatch.verification.leftovers import leftovers
from ddpwatch.verification.pairing import TRANSIENT, Paired, RankPairs
from ddpwatch.verification.records import NOT_IN_CHECKPOINT, RankResult, not_in_model
from ddpwatch.verification.reference import Reference
from ddpwatch.verification.verdict import RESTORE_HYPERPARAMETERS

_RENAMED = "the checkpoint has as many elements under other names, so they may have been renamed"
_OTHER_VALUES = (
    "the checkpoint has tensors of the same shape left over, such as {}, with other values. If "
    "the load should have renamed those, it lost them. If the model's are new, use ignore="
)
_MAX_NON_FINITE = 8

Outcome = Difference | str | None
"""A difference, the reason why a tensor could not be compared, or None if it is equal."""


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

    def result(self, judge: Judge, host: str, limit: int) -> RankResult:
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
        info = RankInfo(
            host,
            every=1,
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
                words = f"{key} {_was_and_is(saved[key], now)} in the group of {owner}"
                found = Difference(name, DifferenceKind.VALUES, words, kind=Kind.HYPERPARAMETER)
                changed.setdefault(name, found)
    return list(changed.values())


def _was_and_is(saved: float, now: float) -> str:
    # Nine digits tell any two float32 values apart, but would write 0.001 as 0.00100000005.
    digits = 9 if f"{saved:.7g}" == f"{now:.7g}" else 7
    return f"was {saved:.{digits}g} and is now {now:.{digits}g}"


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
