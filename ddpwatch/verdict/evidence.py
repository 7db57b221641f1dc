"""Where the inputs of a step differ. This explains a divergence, and never is one."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core.detail import NamedValue, WeightRecord
from ddpwatch.core.fingerprint import relative_distance
from ddpwatch.core.records import Reducer, SyncMechanism
from ddpwatch.core.report import Finding, Kind
from ddpwatch.verdict.cohorts import Cohorts, column

_ABSENT = NamedValue("", -1, "absent")
_MAX_FINDINGS = 512

ByDesign = frozenset[tuple[Kind, str]]


class InputDiffs(NamedTuple):
    """Whether each input of one weight's last update differed. False only if it was seen equal."""

    entering: bool | None = None
    gradient: bool | None = None
    state: bool | None = None
    reduced: bool | None = None
    """Whether the reducer ran on every rank."""
    reducer: Reducer | None = None
    state_entries: tuple[str, ...] = ()
    """Those that differ."""
    has_state: bool = False
    gradient_distance: float | None = None
    """Relative, where each replica computes the gradient for itself. None if any is all zeros."""


@dataclass(frozen=True)
class Evidence:
    """Which inputs of a step differed between the ranks."""

    inputs: dict[str, InputDiffs]
    """By key."""
    hyperparameters: tuple[Finding, ...]
    findings: tuple[Finding, ...]
    """The first few on gradients and state."""
    omitted_findings: int
    closure: bool
    optimized: bool
    """Whether an optimizer is watched at all."""
    collectives: int
    """The most that the optimizer started on a rank."""
    one_sided: tuple[str, ...]
    """Of several optimizers, those that only some ranks stepped."""
    equal_hyperparameters: bool
    """All were seen, and not even those that differ by design do."""


def gather(cohorts: Cohorts, by_design: ByDesign, keys: Container[str] | None = None) -> Evidence:
    """`cohorts` groups the ranks by their whole digests. `keys` are the tensors to look at."""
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
    headers = [detail.header for detail in cohorts.details]
    settings = [{named.name: named for named in h.hyperparameters} or None for h in headers]
    stepped = [set(map(_optimizer_of, table)) for table in settings if table]
    one_sided = set[str]().union(*stepped) - set.intersection(*stepped or [set()])
    differing = _differing(cohorts, Kind.HYPERPARAMETER, "", settings)
    unequal = [finding for finding in differing if _optimizer_of(finding.name) not in one_sided]
    return Evidence(
        inputs,
        tuple(finding for finding in unequal if (finding.kind, finding.name) not in by_design),
        tuple(findings),
        count - len(findings),
        any(header.closure for header in headers),
        any(settings),
        max(header.collectives for header in headers),
        tuple(sorted(one_sided)),
        equal_hyperparameters=all(settings) and not (unequal or one_sided),
    )


def differing_inputs(
    cohorts: Cohorts, found: Evidence, skipped: Container[str]
) -> Iterator[tuple[Kind, str]]:
    """By the names that their findings have, except those of the `skipped` tensors."""
    yield from ((finding.kind, finding.name) for finding in found.hyperparameters)
    for weight in (each for each in cohorts.details[0] if each.name not in skipped):
        if (inputs := found.inputs[weight.key]).gradient:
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
        w.detail.header.reducers[w.form.reducer] for w in weights if w.form.reducer is not None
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
    yield from _differing(cohorts, Kind.OPTIMIZER_STATE, f"{name}.", states)


def _named_state(weight: WeightRecord, entries: Container[str]) -> dict[str, NamedValue] | None:
    if (state := weight.state) is None:
        return None
    text_of = weight.detail.text_of
    return {n: NamedValue(n, token, text_of(token)) for n, token in state.items() if n in entries}


def _differing(
    cohorts: Cohorts, kind: Kind, prefix: str, tables: Sequence[Mapping[str, NamedValue] | None]
) -> Iterator[Finding]:
    for name, held in column([table or {} for table in tables]).items():
        pairs = zip(held, tables, strict=True)
        known = [None if table is None else value or _ABSENT for value, table in pairs]
        if split := cohorts.split(known, lambda named: named.token):
            texts = [named.text for named in split.held]
            values = tuple(text or "present" for text in texts) if any(texts) else ()
            yield Finding(kind, prefix + name, split.cohorts, values=values)
