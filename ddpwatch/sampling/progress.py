"""Finds trainable parameters that do not change, and frozen ones that do.

Such replicas agree, so each rank compares its fingerprints with its own earlier ones. This runs
on the exchange thread, and makes no torch call. docs/warnings.md gives the rules in words.
"""

import enum
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.problems import Problem, ProblemKind, pattern_of
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.fingerprints.reading import FingerprintTable
from ddpwatch.layout.entries import TensorInfo
from ddpwatch.sampling.inputs import Inputs, named_values
from ddpwatch.sampling.probe import CheckReadings
from ddpwatch.sampling.selection import fold

_CHECKS = 3
_STEPS = 100
"""A parameter may train only now and then, so it gets this long even if checks are frequent."""
_STEPS_OF_ALL, _STEPS_UNDER_SCALER = 8, 64
"""The same for the whole model. Training may begin with overflows, while GradScaler settles."""
_FEW = 0.02
"""Many models have up to this share of their tensors and bytes unused, such as a mask token."""
_OFTEN_IDLE = re.compile("expert|pooler", re.IGNORECASE)
_PEAK_RATES = ("lr", "initial_lr", "max_lr")
_HALF_PRECISION = 2**-10
_HARMLESS_DRIFT = 1e-5
"""Merging and unmerging an adapter in float32 stays below this."""

_NOT_UPDATING = JobWarning(
    WarningCode.WEIGHTS_NOT_UPDATING,
    "no trainable weight has changed over several checks, although the learning rate is above 0. "
    "Build the optimizer from the parameters that the model uses, copy master weights back after "
    "each step, and see that the gradients are not all None or zero",
)


class Updater(NamedTuple):
    """The watched optimizer and the parameter group that hold a parameter."""

    optimizer: str
    group: str | None
    """None if this rank does not know which."""
    is_torch_own: bool
    """Any other optimizer may keep the bits that the parameter's dtype loses."""


UNKNOWN = Updater("", None, False)
"""No optimizer is watched, or one cannot be read."""


class Parameter(NamedTuple):
    """What the rules know of a parameter, or of this rank's shard of it."""

    info: TensorInfo
    place: int
    """Its position among the layout's entries, followed by its lone shards."""
    key: int
    """The id of the object that an optimizer would hold."""
    updater: Updater | None
    epsilon: float
    """The spacing of its dtype's values at 1."""
    in_model: bool
    is_vector: bool
    is_embedding: bool
    zero_filled: bool
    """Its wrapper puts zeros in place of a missing gradient."""
    has_master: bool
    may_be_unused: bool
    """Its wrapper is one under which a missing gradient may be meant."""

    @property
    def identity(self) -> tuple[str, int]:
        return self.info.name, self.key

    def place_in(self, check: CheckReadings) -> tuple[FingerprintTable, int]:
        beyond = self.place - len(check.replicas.hashes)
        return (check.replicas, self.place) if beyond < 0 else (check.shards, beyond)

    def hash_in(self, check: CheckReadings) -> int:
        table, at = self.place_in(check)
        return table.hashes[at]

    def fingerprint_in(self, check: CheckReadings) -> Fingerprint | None:
        table, at = self.place_in(check)
        return table.fingerprint(at)


class StepFacts(NamedTuple):
    """What the training thread knew at a check."""

    parameters: Sequence[Parameter]
    """The same object for as long as the layout lasts."""
    inputs: Sequence[Inputs]
    stepped: Set[str | None]
    """The optimizers that have ever stepped. None stands for steps that no hook saw."""
    with_gradient: Set[int]
    """The keys of the parameters that have a `.grad`, among those of no such optimizer."""
    repairs: int


class _Rate(NamedTuple):
    """A parameter group's learning rate."""

    now: float
    peak: float
    """The highest that its schedule is known to reach."""
    highest: float
    """The highest that a check has seen."""
    rising: bool


class _Gradient(enum.IntEnum):
    """The most that any check has seen of a parameter's gradient."""

    UNREAD = enum.auto()
    ABSENT = enum.auto()
    ZERO = enum.auto()
    PRESENT = enum.auto()
    """Its values were not read."""
    NON_ZERO = enum.auto()


@dataclass(slots=True)
class _Unchanged:
    """A trainable parameter that has not changed since the first step that it was seen in."""

    parameter: Parameter
    hash: int
    since: int
    checks: int = 0
    gathered: int | None = None
    gradient: _Gradient = _Gradient.UNREAD
    changed_at_first: bool = False
    """It changed between attach and the first step's end, by that step or by a load."""


class Progress:
    """Applies all the rules to each periodic check."""

    def __init__(self, every: int) -> None:
        self._rates: dict[str, _Rate] = {}
        self._model, self._parts = _WholeModel(), _TrainableParameters(every)
        self._frozen = _FrozenParameters()

    def observe(self, check: CheckReadings, facts: StepFacts) -> None:
        for inputs in facts.inputs:
            self._rates |= dict(_rates_of(inputs, self._rates))
        check.warnings += self._model.observe(check, facts.inputs, self._rates)
        found = self._parts.observe(check, facts, self._rates)
        topics = {each.topic for each in (*check.warnings, *check.compared.layout.warnings)}
        check.problems += () if _NOT_UPDATING.topic in topics else found
        check.problems += self._frozen.observe(check, facts)


def _rates_of(inputs: Inputs, earlier: Mapping[str, _Rate]) -> Iterator[tuple[str, _Rate]]:
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for group, name, _, text in named_values(inputs.hyperparameters):
        if name in _PEAK_RATES and text[:1].isdigit():
            found[inputs.groups[group]][name] = float(text)
    for title in inputs.updating_groups:
        if (now := found[title].get("lr")) is not None:
            seen = earlier[title].highest if title in earlier else now
            yield title, _Rate(now, max(found[title].values()), max(now, seen), now > seen)


class _WholeModel:
    """Notices that steps leave all the weights as they were."""

    def __init__(self) -> None:
        self._weights: int | None = None
        self._since = self._checks = 0

    def observe(
        self, check: CheckReadings, inputs: Sequence[Inputs], rates: Mapping[str, _Rate]
    ) -> list[JobWarning]:
        positions = check.compared.trainable
        hashes = [check.replicas.hashes[position] for position in positions]
        # One rank's shards may rightly stand still, so they count only with their gathered copies.
        for shard, own in zip(check.compared.layout.lone_shards, check.shards.hashes, strict=False):
            if shard.tensor.trainable and check.gathered and shard.tensor.name in check.gathered:
                hashes += (check.gathered[shard.tensor.name], own)
        readable = check.replicas.unreadable.keys().isdisjoint(positions)
        groups = (group for each in inputs if each.gradients for group in each.updating_groups)
        learning = any(group not in rates or rates[group].now for group in groups)
        self._checks += 1
        weights = fold(hashes)
        if weights != self._weights or not (hashes and readable and check.finite and learning):
            self._weights, self._since, self._checks = weights, check.step, 0
        steps = _STEPS_UNDER_SCALER if any(each.may_skip for each in inputs) else _STEPS_OF_ALL
        return [_NOT_UPDATING] * (self._checks >= _CHECKS and check.step - self._since >= steps)


class _TrainableParameters:
    """Follows each until it first changes, so that a healthy model soon costs nothing."""

    def __init__(self, every: int) -> None:
        self._patience = max(_STEPS, _CHECKS * every - 1)  # The first step's change is excused.
        self._parameters: Sequence[Parameter] = ()
        self._unchanged: list[_Unchanged] = []
        self._changed: list[Parameter] = []
        self._last_step = 0
        self._other_optimizer = False
        """One that is not watched trains some of the parameters."""
        self._doubted = False

    def observe(
        self, check: CheckReadings, facts: StepFacts, rates: Mapping[str, _Rate]
    ) -> list[Problem]:
        if facts.parameters is not self._parameters:
            self._follow(check, facts.parameters)
        last_step, self._last_step = self._last_step, check.step
        if not (self._unchanged and check.step):
            return []
        absent = {key for e in facts.inputs if e.gradients for key in e.gradients.absent}
        read = {group for e in facts.inputs if e.gradients for group in e.updating_groups}
        earlier, self._unchanged = self._unchanged, []
        for each in earlier:
            parameter, updater = each.parameter, each.parameter.updater
            gradient = _gradient_of(parameter, check, facts, read, absent)
            each.gradient, each.checks = max(each.gradient, gradient), each.checks + 1
            if (changed := _note_values(each, check)) and last_step:
                self._changed.append(parameter)
                self._other_optimizer |= not updater and each.gradient > _Gradient.ABSENT
                continue
            each.changed_at_first |= changed
            if (rate := _rate_of(updater, rates)) and not rate.now:
                each.since, each.checks = check.step, 0
            self._unchanged.append(each)
        return list(self._problems(check, facts, rates, absent))

    def _follow(self, check: CheckReadings, parameters: Sequence[Parameter]) -> None:
        """A parameter keeps its record unless another object has taken its name."""
        changed = {each.identity for each in self._changed}
        known = {each.parameter.identity: each for each in self._unchanged}
        self._parameters, self._changed, self._unchanged = parameters, [], []
        for each in parameters:
            if each.identity in changed:
                self._changed.append(each)
            elif each.info.trainable and each.in_model:
                record = known.get(each.identity) or _Unchanged(
                    each, each.hash_in(check), check.step
                )
                record.parameter = each
                self._unchanged.append(record)

    def _problems(
        self, check: CheckReadings, facts: StepFacts, rates: Mapping[str, _Rate], absent: Set[int]
    ) -> Iterator[Problem]:
        left = [e.info.whole_bytes for e in self._parameters if not e.in_model and e.key in absent]
        by_kind: dict[ProblemKind | None, list[_Unchanged]] = defaultdict(list)
        for each in (each for each in self._unchanged if each.parameter.info.nbytes):
            parameter = each.parameter
            if (
                each.checks >= _CHECKS
                and check.step - each.since >= self._patience
                and self._changed
            ):
                rate = _rate_of(parameter.updater, rates)
                by_kind[self._reason(each, check, facts.stepped, rate)].append(each)
                continue
            # If the optimizer holds its predecessor, there is no need to wait.
            replaced = not parameter.updater and parameter.info.whole_bytes in left
            if replaced and each.gradient > _Gradient.ABSENT and not each.changed_at_first:
                by_kind[ProblemKind.NO_OPTIMIZER].append(each)
        doubts = by_kind.pop(ProblemKind.MAY_BE_IDLE, [])
        if records := by_kind.get(ProblemKind.NO_GRADIENT):
            by_kind[ProblemKind.NO_GRADIENT], excused = self._excuse(records)
            doubts += excused
        if doubts and not self._doubted:
            by_kind[ProblemKind.MAY_BE_IDLE], self._doubted = doubts, True
        for kind, records in by_kind.items():
            if kind and records:
                rate = _rate_of(records[0].parameter.updater, rates)
                rounded = kind is ProblemKind.UPDATES_ROUND_AWAY
                amount = rate.highest if rate and rounded else len(left)
                names = [each.parameter.info.name for each in records]
                yield Problem.of(kind, names, check.compared.sizes, amount)

    def _reason(
        self, record: _Unchanged, check: CheckReadings, stepped: Set[str | None], rate: _Rate | None
    ) -> ProblemKind | None:
        """Returns None if there is nothing to say, not even that ddpwatch cannot tell."""
        parameter, gradient, unsure = record.parameter, record.gradient, ProblemKind.MAY_BE_IDLE
        if not ((values := parameter.fingerprint_in(check)) and values.finite):
            return None
        if (updater := parameter.updater) is None:
            certain = gradient > _Gradient.ABSENT and not self._other_optimizer
            return ProblemKind.NO_OPTIMIZER if certain else unsure
        if updater is not UNKNOWN and updater.optimizer not in stepped:
            certain = gradient > _Gradient.ABSENT and None not in stepped
            return ProblemKind.OPTIMIZER_NEVER_STEPS if certain else unsure
        # A change below this rounds away. Adam changes an element by about the rate in each step.
        limit = parameter.epsilon / 2 * values.norm() / math.sqrt(math.prod(parameter.info.shape))
        if parameter.has_master and limit:  # The master weights may be changing all the same.
            travelled = rate.now * math.sqrt(check.step - record.since) if rate else 0.0
            if parameter.is_vector or travelled < limit:
                return None
            limit = 0.0
        if not rate or gradient is _Gradient.UNREAD or _OFTEN_IDLE.search(parameter.info.name):
            return unsure
        if limit and gradient >= _Gradient.PRESENT:
            if rate.rising or rate.highest < limit < rate.peak:  # It is warming up.
                return None
            if rate.highest < limit or parameter.epsilon >= _HALF_PRECISION:
                # Most matrices have small elements, which a gradient other than zeros would move.
                shown = gradient is _Gradient.NON_ZERO or (parameter.is_vector and rate.now < limit)
                return ProblemKind.UPDATES_ROUND_AWAY if shown and updater.is_torch_own else unsure
        trained = record.changed_at_first and gradient is not _Gradient.ABSENT
        return unsure if trained or gradient is _Gradient.NON_ZERO else ProblemKind.NO_GRADIENT

    def _excuse(self, records: list[_Unchanged]) -> tuple[list[_Unchanged], list[_Unchanged]]:
        """Divides parameters without a gradient into those to warn of and those that may idle."""
        trainable = [each.info for each in self._parameters if each.info.trainable]
        if 2 * len(records) > len(trainable):
            return records, []
        trained = {(pattern_of(each.info.name), each.info.whole_bytes) for each in self._changed}
        named, excused = list[_Unchanged](), list[_Unchanged]()
        for each in records:
            parameter, info = each.parameter, each.parameter.info
            # Zeros come from a loss that is switched off, or from rows that no batch has used.
            zeros = each.gradient > _Gradient.ABSENT
            zeros &= parameter.is_embedding or not parameter.zero_filled
            other_branch = (pattern_of(info.name), info.whole_bytes) in trained
            (excused if zeros or other_branch or parameter.may_be_unused else named).append(each)
        nbytes = sum(each.parameter.info.whole_bytes for each in named)
        few = len(named) <= max(1, _FEW * len(trainable))
        few &= nbytes < _FEW * sum(each.whole_bytes for each in trainable)
        return ([], records) if few else (named, excused)


def _note_values(record: _Unchanged, check: CheckReadings) -> bool:
    """Returns whether it has changed. A gathered copy shows a change in any rank's shard."""
    own, copy = record.hash, record.gathered
    record.hash = record.parameter.hash_in(check)
    record.gathered = (check.gathered or {}).get(record.parameter.info.name, copy)
    return own != record.hash or copy not in (None, record.gathered)


def _gradient_of(
    parameter: Parameter, check: CheckReadings, facts: StepFacts, read: Set[str], absent: Set[int]
) -> _Gradient:
    """`read` are the groups that have just stepped, and `absent` their keys without a `.grad`."""
    updater, index = parameter.updater, parameter.info.optimizer_index
    if updater is None or (updater is not UNKNOWN and updater.optimizer not in facts.stepped):
        return _Gradient.PRESENT if parameter.key in facts.with_gradient else _Gradient.ABSENT
    if index is not None and (non_zero := check.non_zero_gradient(index)) is not None:
        return _Gradient.NON_ZERO if non_zero else _Gradient.ZERO
    if updater is UNKNOWN or not (updater.group in read if updater.group else read):
        return _Gradient.UNREAD
    return _Gradient.ABSENT if parameter.key in absent else _Gradient.PRESENT


def _rate_of(updater: Updater | None, rates: Mapping[str, _Rate]) -> _Rate | None:
    """If this rank does not know the parameter's group, the lowest of all rates counts."""
    if updater is None or updater is UNKNOWN:
        return None
    return rates.get(updater.group) if updater.group else min(rates.values(), default=None)


class _FrozenParameters:
    """Compares them with their values after the first step, since a load may follow attach."""

    def __init__(self) -> None:
        self._parameters: Sequence[Parameter] = ()
        self._repairs = self._checks = 0
        self._ever_trainable: set[str] = set()
        """A GAN freezes each of its models while it trains the other."""
        self._baselines: dict[str, tuple[FingerprintTable, int]] = {}
        self._frozen: list[Parameter] = []
        self._places: list[int] = []
        self._hashes: list[int] = []
        self._found: list[Problem] = []

    def observe(self, check: CheckReadings, facts: StepFacts) -> list[Problem]:
        if facts.parameters is not self._parameters or facts.repairs != self._repairs:
            self._follow(check, facts)
        hashes = check.replicas.hashes + check.shards.hashes
        if list(map(hashes.__getitem__, self._places)) == self._hashes:
            self._checks, self._found = 0, []
            return []
        self._checks += 1
        # A teacher changes in every step, and a new figure costs time and a message.
        if self._checks.bit_count() == 1:
            self._found = list(self._measure(check))
        return self._found

    def _follow(self, check: CheckReadings, facts: StepFacts) -> None:
        self._ever_trainable.update(e.info.name for e in facts.parameters if e.info.trainable)
        if not check.step:
            return
        known = self._baselines if facts.repairs == self._repairs else {}
        self._parameters, self._repairs = facts.parameters, facts.repairs
        self._frozen = [e for e in facts.parameters if e.info.name not in self._ever_trainable]
        self._places = [each.place for each in self._frozen]
        found = [known.get(each.info.name) or each.place_in(check) for each in self._frozen]
        self._hashes = [table.hashes[at] for table, at in found]
        self._baselines = dict(zip((each.info.name for each in self._frozen), found, strict=True))

    def _measure(self, check: CheckReadings) -> Iterator[Problem]:
        names, distances, norms = [], [], []
        for parameter in self._frozen:
            info, (table, at) = parameter.info, self._baselines[parameter.info.name]
            if not parameter.in_model or parameter.place in check.compared.rank_local:
                continue
            then, now = table.fingerprint(at), parameter.fingerprint_in(check)
            if then and now and then != now and then.nbytes == now.nbytes:
                names.append(info.name)
                if then.finite and now.finite:
                    distances.append(then.distance(now))
                    norms.append(then.norm() or now.norm())
        drift = math.hypot(*distances) / (math.hypot(*norms) or 1.0)
        drift = drift if math.isfinite(drift) else 1.0
        if names and not 0 < drift < _HARMLESS_DRIFT:
            kind = ProblemKind.FROZEN_CHANGED
            yield Problem.of(kind, names, check.compared.sizes, drift, check.step)
