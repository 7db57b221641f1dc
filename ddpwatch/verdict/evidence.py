"""Where the inputs of a step differ. This explains a divergence, and never is one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ddpwatch.core.records import NamedValue, Reducer, SyncMechanism, WeightRecord
from ddpwatch.core.report import Finding, Kind
from ddpwatch.verdict.cohorts import Cohorts, column

_ABSENT = NamedValue("", -1, "absent")


@dataclass(frozen=True)
class InputDiffs:
    """Whether each input of one weight's last update differed; None where it was not sampled."""

    entering: bool | None = None
    gradient: bool | None = None
    state: bool | None = None
    reduced: bool | None = None
    """Whether the reducer ran on every rank."""
    reducer: Reducer | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Evidence:
    """Which inputs of a step differed between the ranks."""

    inputs: dict[str, InputDiffs]
    hyperparameters: tuple[Finding, ...]
    closure: bool
    optimized: bool
    """Whether an optimizer is watched at all."""

    def findings(self) -> Iterator[Finding]:
        yield from self.hyperparameters
        for inputs in self.inputs.values():
            yield from inputs.findings


def gather(cohorts: Cohorts, by_design: frozenset[tuple[Kind, str]]) -> Evidence:
    """`cohorts` groups the ranks by their whole digests."""
    tables = [{weight.key: weight for weight in detail.weights} for detail in cohorts.details]
    inputs = {key: _inputs(cohorts, held, by_design) for key, held in column(tables).items()}
    settings = [detail.hyperparameters or None for detail in cohorts.details]
    found = _differing(cohorts, Kind.HYPERPARAMETER, "", settings)
    return Evidence(
        inputs,
        tuple(finding for finding in found if (finding.kind, finding.name) not in by_design),
        any(detail.closure for detail in cohorts.details),
        any(settings),
    )


def _inputs(
    cohorts: Cohorts, held: Sequence[WeightRecord | None], by_design: frozenset[tuple[Kind, str]]
) -> InputDiffs:
    weights = [weight for weight in held if weight]
    name = weights[0].name
    findings = []
    if split := cohorts.split([w.gradient if w else None for w in held], int):
        values = tuple("present" if value else "absent" for value in split.held)
        shown = values if 0 in split.held else ()
        findings.append(Finding(Kind.GRADIENT, name, split.cohorts, values=shown))
    states = [w.state if w else None for w in held]
    findings += _differing(cohorts, Kind.OPTIMIZER_STATE, f"{name}.", states)
    # Adam's first update is the gradient's sign, so replicas can stay equal by luck for a step.
    if weights[0].sync is not SyncMechanism.UNMANAGED:
        findings = [f for f in findings if (f.kind, f.name) not in by_design]
    kinds = {finding.kind for finding in findings}
    pairs = zip(held, cohorts.details, strict=True)
    reducers = [detail.reducers[w.reducer] for w, detail in pairs if w and w.reducer is not None]
    entering, reduced = {w.entering for w in weights}, {r.ran for r in reducers} - {None}
    return InputDiffs(
        None if None in entering else len(entering) > 1,
        None if any(w.gradient is None for w in weights) else Kind.GRADIENT in kinds,
        None if any(w.state is None for w in weights) else Kind.OPTIMIZER_STATE in kinds,
        all(reduced) if reduced else None,
        reducers[0] if reducers else None,
        tuple(findings),
    )


def _differing(
    cohorts: Cohorts, kind: Kind, prefix: str, lists: Sequence[tuple[NamedValue, ...] | None]
) -> Iterator[Finding]:
    if len(set(lists) - {None}) < 2:
        return
    tables = [{named.name: named for named in each or ()} for each in lists]
    for name, held in column(tables).items():
        pairs = zip(held, lists, strict=True)
        known = [None if each is None else value or _ABSENT for value, each in pairs]
        if split := cohorts.split(known, lambda named: named.token):
            texts = [named.text for named in split.held]
            values = tuple(text or "present" for text in texts) if any(texts) else ()
            yield Finding(kind, prefix + name, split.cohorts, values=values)
