"""Finds which inputs of an update differ: gradients, state, hyperparameters and other values."""

import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import Detail, WeightRecord
from ddpwatch.core.fingerprint import relative_distance
from ddpwatch.core.hyperparameters import NamedValue
from ddpwatch.core.records import Channel, Reducer, SyncMechanism
from ddpwatch.core.report import Finding, Kind
from ddpwatch.verdict.cohorts import Cohorts, column
from ddpwatch.verdict.results import GroupCheck

_ABSENT = NamedValue("", -1, "absent")
_MAX_FINDINGS = 512

ByDesign = frozenset[tuple[Kind, str]]
Values = Mapping[Channel, tuple[Finding, ...]]
"""By channel, the named values on which the ranks disagree."""


class InputDiffs(NamedTuple):
    """Whether each input of one weight's last update differed. False only if it was seen equal."""

    entering: bool | None = None
    gradient: bool | None = None
    state: bool | None = None
    reduced: bool | None = None
    """Whether the reducer ran on every rank."""
    reducer: Reducer | None = None
    state_entries: tuple[str, ...] = ()
    """The entries of the state that differ."""
    has_state: bool = False
    gradient_distance: float | None = None
    """The relative distance, where each replica computes its own gradient and none is zero."""


@dataclass(frozen=True)
class InputComparison:
    """Which inputs of one step differed between the replicas."""

    tensors: dict[str, InputDiffs]
    """By the key of each tensor."""
    values: Values
    findings: tuple[Finding, ...]
    """The first few findings on gradients and state."""
    omitted_findings: int
    closure: bool
    optimized: bool
    """Whether an optimizer is watched at all."""
    collectives: int
    """The most collectives that the optimizer started on a rank."""
    one_sided: tuple[str, ...]
    """The optimizers that only some ranks stepped."""
    identical_hyperparameters: bool
    """Every rank's were read, and they are the same to the last bit."""

    @property
    def value_findings(self) -> tuple[Finding, ...]:
        return tuple(itertools.chain(*self.values.values()))


def compare_inputs(
    check: GroupCheck,
    details: Mapping[int, Detail],
    by_design: ByDesign = frozenset(),
    keys: Container[str] | None = None,
) -> InputComparison:
    """`keys` are the tensors to look at. What is known to differ `by_design` is left out."""
    cohorts = Cohorts(check.digests, details)
    inputs, findings, count = {}, list[Finding](), 0
    shared: dict[InputDiffs, InputDiffs] = {}
    for held in cohorts.tensors():
        weights = [weight for weight in held if weight]
        if keys is None or weights[0].key in keys:
            found = _inputs(weights, by_design)
            inputs[weights[0].key] = shared.setdefault(found, found)
            count += bool(found.gradient) + len(found.state_entries)
            if len(findings) < min(count, _MAX_FINDINGS):
                findings += _findings(cohorts, held, weights[0].name, found)
    settings = [
        frozenset(named for each in detail.values(Channel.OPTIMIZER) for named in each.values)
        for detail in cohorts.details
    ]
    stepped = [{_optimizer_of(named.name) for named in each} for each in settings if each]
    one_sided = set[str]().union(*stepped) - set.intersection(*stepped or [set()])

    def counts(finding: Finding) -> bool:
        expected = (finding.kind, finding.name) in by_design
        return not (expected or _optimizer_of(finding.name) in one_sided)

    # SETTINGS is skipped, since OPTIMIZER lists those values too.
    channels = (channel for channel in Channel if channel is not Channel.SETTINGS)
    tables = [detail.table for detail in cohorts.details]
    return InputComparison(
        inputs,
        {c: tuple(filter(counts, compare_values(check, details, c))) for c in channels},
        tuple(findings),
        count - len(findings),
        any(table.closure for table in tables),
        any(settings),
        max(table.collectives for table in tables),
        tuple(sorted(one_sided)),
        identical_hyperparameters=all(settings) and len(set(settings)) == 1,
    )


def compare_values(
    check: GroupCheck, details: Mapping[int, Detail], channel: Channel
) -> tuple[Finding, ...]:
    """Returns a finding for each of one channel's named values on which the ranks disagree."""
    if not (check.differs(channel) and any(each.values(channel) for each in details.values())):
        return ()
    cohorts = Cohorts(check.hashes(channel), details)
    by_tensor = [
        {tensor: each for each in detail.values(channel) for tensor in each.tensors or [""]}
        for detail in cohorts.details
    ]
    # Most shards have the same values, which are then compared only once.
    distinct = {tuple(map(id, held)): (name, held) for name, held in column(by_tensor).items()}
    findings: dict[str, Finding] = {}
    for tensor, held in distinct.values():
        # The ranks of a shard group may number their parameter groups differently.
        key: Callable[[str], str] = hyperparameters.key_of if tensor else str
        values = [{key(v.name): v for v in each.values} if each else {} for each in held]
        steps = [{"": each.step} if each and each.step else None for each in held]
        absent = _ABSENT if channel is Channel.OPTIMIZER and not tensor else None
        found = itertools.chain(
            _differing(cohorts, Kind.HYPERPARAMETER, "", [v or None for v in values], absent),
            _differing(cohorts, Kind.OPTIMIZER_STATE, f"{tensor}.", steps, None),
        )
        findings.update((finding.name, finding) for finding in found)
    return tuple(findings.values())


def differing_inputs(
    found: InputComparison, detail: Detail, skipped: Container[str]
) -> Iterator[tuple[Kind, str]]:
    """Yields the kind and name of each, except for those of the `skipped` tensors."""
    yield from ((finding.kind, finding.name) for finding in found.value_findings)
    for weight in (each for each in detail if each.name not in skipped):
        if (inputs := found.tensors[weight.key]).gradient:
            yield Kind.GRADIENT, weight.name
        yield from ((Kind.OPTIMIZER_STATE, f"{weight.name}.{e}") for e in inputs.state_entries)


def _optimizer_of(hyperparameter: str) -> str:
    return hyperparameter.partition("param_groups[")[0].removesuffix(".")


def _inputs(weights: Sequence[WeightRecord], by_design: ByDesign) -> InputDiffs:
    name, form = weights[0].name, weights[0].form
    # Adam's first update is the gradient's sign, so replicas can stay equal by luck for a step.
    if form.sync is SyncMechanism.UNMANAGED:
        by_design = frozenset()
    entering, gradients = map(set, zip(*map(WeightRecord.checksums, weights), strict=True))
    gradient = None
    if None not in gradients and gradients != {0}:
        gradient = len(gradients) > 1
        gradient = None if gradient and (Kind.GRADIENT, name) in by_design else gradient
    states = [state for weight in weights if (state := weight.state) is not None]
    entries = _differing_entries(states)
    suspect = [e for e in entries if (Kind.OPTIMIZER_STATE, f"{name}.{e}") not in by_design]
    seen = len(states) == len(weights) and not any(w.form.hidden_state for w in weights)
    reducers = [
        w.detail.table.reducers[w.form.reducer] for w in weights if w.form.reducer is not None
    ]
    reduced = {reducer.ran for reducer in reducers} - {None}
    return InputDiffs(
        None if None in entering else len(entering) > 1,
        gradient,
        True if suspect else False if seen and not entries else None,
        all(reduced) if reduced else None,
        reducers[0] if reducers else None,
        tuple(suspect),
        any(states),
        _gradient_distance(weights) if form.measured_gradient else None,
    )


def _differing_entries(states: Sequence[Mapping[str, int]]) -> list[str]:
    unequal = {name for state in states[1:] for name, _ in state.items() ^ states[0].items()}
    return sorted(unequal)


def _gradient_distance(weights: Sequence[WeightRecord]) -> float | None:
    prints = [found for weight in weights if (found := weight.gradient_fingerprint())]
    if len(prints) < max(len(weights), 2) or not all(0 < p.norm() < math.inf for p in prints):
        return None
    # Tensors that differ can have equal sketches, and 0 is to mean equal bytes.
    unequal = any(found != prints[0] for found in prints)
    return max(relative_distance(prints[0], prints[1:]), math.ulp(0.0) * unequal)


def _findings(
    cohorts: Cohorts, held: Sequence[WeightRecord | None], name: str, inputs: InputDiffs
) -> Iterator[Finding]:
    if inputs.gradient and (
        split := cohorts.split([w.checksums()[1] if w else None for w in held], int)
    ):
        values = tuple("present" if value else "absent" for value in split.held)
        yield Finding(Kind.GRADIENT, name, split.cohorts, values=values if 0 in split.held else ())
    states = [_named_state(weight, inputs.state_entries) if weight else None for weight in held]
    yield from _differing(cohorts, Kind.OPTIMIZER_STATE, f"{name}.", states, _ABSENT, _token)


def _named_state(weight: WeightRecord, entries: Container[str]) -> dict[str, NamedValue] | None:
    if (state := weight.state) is None:
        return None
    text_of = weight.detail.text_of
    return {n: NamedValue(n, token, text_of(token)) for n, token in state.items() if n in entries}


def _token(named: NamedValue) -> int:
    return named.token


def _differing(
    cohorts: Cohorts,
    kind: Kind,
    prefix: str,
    tables: Sequence[Mapping[str, NamedValue] | None],
    absent: NamedValue | None,
    key: Callable[[NamedValue], Hashable] = hyperparameters.comparable,
) -> Iterator[Finding]:
    """A table is None if it was not read. `absent` stands for a name that a table lacks."""
    for held in column([table or {} for table in tables]).values():
        pairs = zip(held, tables, strict=True)
        known = [None if table is None else value or absent for value, table in pairs]
        if split := cohorts.split(known, key):
            name = next(named.name for named in split.held if named is not absent)
            texts = [named.text for named in split.held]
            values = tuple(text or "present" for text in texts) if any(texts) else ()
            yield Finding(kind, prefix + name, split.cohorts, values=values)
