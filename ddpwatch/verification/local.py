"""One rank's result: what it compared, what differs, and what it has to warn of."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import nn

from ddpwatch.checkpoints.peft_names import is_adapter
from ddpwatch.checkpoints.prefixes import likely_key
from ddpwatch.core.records import Coverage, RankInfo
from ddpwatch.core.report import WEIGHTS, Kind
from ddpwatch.core.state_names import is_state, owner_of
from ddpwatch.core.text import counted, listed, printable
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.layout import SkippedTensor
from ddpwatch.layout.model_tensors import ModelTensor, matches
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.sampling.selection import by_reason
from ddpwatch.verification import pairing
from ddpwatch.verification.causes import RESTORE_HYPERPARAMETERS
from ddpwatch.verification.hyperparameters import changed_hyperparameters
from ddpwatch.verification.leftovers import leftovers
from ddpwatch.verification.pairing import Paired, RankPairs
from ddpwatch.verification.records import Mismatch, MismatchKind, RankResult
from ddpwatch.verification.reference import Reference

_RENAMED = "the checkpoint has as many elements under other names, so they may have been renamed"
_OTHER_VALUES = (
    "the checkpoint has tensors of the same shape left over, such as {}, with other values. If "
    "the load should have renamed those, it lost them. If the model's are new, use ignore="
)
_MAX_NON_FINITE = 8

Outcome = Mismatch | str | None
"""How a rank's part of a tensor differs, or why that is not known."""


class Judge(Protocol):
    """Compares values: with a checkpoint's, or by their fingerprints with a manifest."""

    def compare(self, name: str, key: str, tensor: ModelTensor, shard: ShardSpec) -> Outcome:
        """The whole shapes are equal."""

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
        self.reference, self._pairing, self._unproven = reference, paired, unproven
        self._ignore, self._strict = ignore, strict or reference.is_manifest
        self._compared: list[ModelTensor] = []
        self._skipped: list[SkippedTensor] = []
        self._obstacles: dict[str, list[str]] = {}
        """By reason, the tensors that both sides may have and that could not be compared."""
        self._mismatches = {name: Mismatch.not_held(name) for name in paired.not_restored}
        # A schedule may be changed on purpose, so that fails only where `strict` was asked for.
        changed = changed_hyperparameters(paired.pairs, reference, ignore)
        self._mismatches |= {each.name: each for each in changed if strict}
        self._changed = [each.words for each in changed if not strict]

    def result(self, judge: Judge, host: str, limit: int) -> RankResult:
        """Tells of the `limit` worst tensors."""
        pairs = self._pairing.pairs
        for paired in pairs:
            self._examine(paired, judge)
        if not self._strict and self._compared:
            self._obstacles |= self._probably_renamed()
        parameters = (paired for paired in pairs if paired.tensor.kind is Kind.PARAMETER)
        broken = list({p.tensor.names[0]: None for p in parameters if not judge.is_finite(p)})
        nbytes = sum(tensor.nbytes for tensor in self._compared)
        missed = sum(each.nbytes for each in self._skipped if each.reason != pairing.TRANSIENT)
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
        worst = sorted(self._mismatches.values(), key=_severity)
        compared = (tensor.names[0] for tensor in self._compared)
        keys = (key for each in pairs if each.tensor.trained for key in each.keys.values())
        settings = any(map(self.reference.hyperparameters, keys))
        incomplete = self._obstacles or self._pairing.state_not_saved
        return RankResult(
            self.reference.checkpoint.label,
            info,
            conclusive=(bool(self._compared) or self._is_idle()) and not incomplete,
            differing=len(worst),
            mismatches=tuple(worst[:limit]),
            spare=tuple(self._pairing.spare),
            strict=self._strict,
            with_optimizer=settings or any(map(is_state, (*self._mismatches, *compared))),
            from_manifest=self.reference.is_manifest,
            other_heads=tuple(self.reference.other_heads(self._pairing.spare)),
        )

    def _examine(self, paired: Paired, judge: Judge) -> None:
        tensor, reason = paired.tensor, paired.set_aside
        first = tensor.names[0]
        if self._strict and reason in (pairing.ABSENT, pairing.BASE_MODEL):
            words = f"missing from the {self._source}"
            self._mismatches[first] = Mismatch(first, tensor.kind, MismatchKind.NOT_SAVED, words)
        for name, key in () if reason else paired.keys.items():
            outcome = self._compare(name, key, tensor, judge)
            if isinstance(outcome, str):
                self._obstacles.setdefault(reason := outcome, []).append(first)
            elif outcome:
                self._mismatches.setdefault(name, outcome)
        if reason:
            self._skipped.append(SkippedTensor(first, tensor.nbytes, reason))
        else:
            self._compared.append(tensor)

    def _compare(self, name: str, key: str, tensor: ModelTensor, judge: Judge) -> Outcome:
        kind, data, shard = tensor.kind, tensor.data, tensor.shard
        if nn.parameter.is_lazy(data):
            words = "no values: its lazy module has not run"
            return Mismatch(name, kind, MismatchKind.NO_VALUES, words)
        if isinstance(shard, UnknownShardError):
            return str(shard)
        if shard.whole != (saved := self.reference.shard(key).whole):
            words = f"shape {list(shard.whole)} in the model, {list(saved)} in the {self._source}"
            return Mismatch(name, kind, MismatchKind.SHAPE, words)
        if shard.size and data.is_meta:
            words = "no values: it is on the meta device"
            return Mismatch(name, kind, MismatchKind.NO_VALUES, words)
        if (outcome := judge.compare(name, key, tensor, shard)) is None and tensor.stale:
            return Mismatch(name, kind, MismatchKind.STALE, "its gathered copy has other values")
        return outcome

    @property
    def _source(self) -> str:
        return "manifest" if self.reference.is_manifest else "checkpoint"

    def _is_idle(self) -> bool:
        """A rank may hold no piece, since the others must then hold them all."""
        return self._strict and not self._pairing.pairs

    def _absent(self) -> list[ModelTensor]:
        """The tensors that only get a warning."""
        pairs = () if self._strict else self._pairing.pairs
        absent = (each.tensor for each in pairs if each.set_aside == pairing.ABSENT)
        said = set(self._pairing.state_not_saved)
        return [tensor for tensor in absent if owner_of(tensor.names[0]) not in said]

    def _probably_renamed(self) -> dict[str, list[str]]:
        """Loaders convert what libraries save, so such weights must not pass as a new head does."""
        if found := leftovers(self._pairing, self.reference):
            reason = _OTHER_VALUES.format(printable(found[0].keys[0]))
            return {reason: [name for group in found for name in group.held]}
        absent = [tensor for tensor in self._absent() if tensor.kind is not Kind.OPTIMIZER_STATE]
        ours = sum(math.prod(t.shard.whole) for t in absent if isinstance(t.shard, ShardSpec))
        if not ours:
            return {}
        spare = (key for key in self._pairing.spare if not is_state(key))
        theirs = sum(math.prod(self.reference.shard(key).whole) for key in spare)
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
        pairs, saved = self._pairing.pairs, self.reference.checkpoint.names
        if not any(each.keys for each in pairs):
            if not self._is_idle():
                yield _nothing_in_common([each.tensor.names[0] for each in pairs], saved)
        elif absent := self._absent():
            yield (
                f"the checkpoint LACKS {counted(len(absent), 'tensor')} of the model, which may "
                f"still hold initial values: {listed([tensor.names[0] for tensor in absent])}. "
                "If that is meant, use ignore="
            )
        elif all(each.set_aside for each in pairs):
            yield "ignore= leaves no tensor that both the model and the checkpoint have"
        if lacking := self._pairing.state_not_saved:
            yield (
                f"the {self._source} has NO OPTIMIZER STATE to compare for {listed(lacking)}. "
                "Save it with the optimizer's state, or verify without optimizer="
            )
        if self._unproven:
            yield (
                f"the {self._source} has the values of {listed(self._unproven)} under other "
                "names. They were paired by their values, so a swap among them would not be seen"
            )
        for reason, names in self._obstacles.items():
            yield f"could not compare {listed(list(dict.fromkeys(names)))}: {reason}"
        others = {*saved, *(name for each in pairs for name in each.tensor.hyperparameters)}
        for pattern in self._ignore:
            if not any(p.tensor.matches(pattern) for p in pairs) and not matches(others, pattern):
                yield f'"{printable(pattern)}" in ignore= matches no tensor'


def _severity(mismatch: Mismatch) -> tuple[bool, float]:
    drift = math.inf if mismatch.drift is None else mismatch.drift
    return mismatch.kind not in WEIGHTS, -drift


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
