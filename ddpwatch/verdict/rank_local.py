"""Sets aside what is likelier to differ between ranks on purpose than by a fault."""

from collections.abc import Iterator
from dataclasses import replace

from ddpwatch.core.detail import WeightRecord
from ddpwatch.core.report import Kind
from ddpwatch.core.text import listed
from ddpwatch.core.warnings import JobWarning
from ddpwatch.verdict.inputs import InputComparison
from ddpwatch.verdict.results import GroupResult, GroupState, SetAside
from ddpwatch.verdict.weights import WeightComparison, WeightDifference

_MAX_UNDECIDED_CHECKS = 16
"""Each such check fetches details, and gradients that stay zero for this long tell nothing."""


def set_aside(
    comparison: WeightComparison, found: InputComparison, result: GroupResult, state: GroupState
) -> tuple[list[WeightDifference], GroupResult, GroupState]:
    """Returns the remaining differences, and a result and state that say what was set aside."""
    kept, caches = [], list(comparison.one_sided_buffers)
    local, undecided, seeded_apart = list[WeightRecord](), list[WeightRecord](), set[str]()
    patient = state.undecided_checks < _MAX_UNDECIDED_CHECKS
    for difference in comparison.differences:
        weight, form = difference.weight, difference.weight.form
        from_start = not state.compared or weight.name in state.undecided
        if form.kind is Kind.PARAMETER and form.inferred and from_start:
            # A rank's own expert gets its own gradient. One that is the same everywhere was summed.
            distance = found.tensors[weight.key].gradient_distance
            if distance == 0 and result.check.step > 0:
                seeded_apart.add(weight.name)
                kept.append(difference)
            else:
                waits = form.trained and distance is None and patient
                (undecided if waits else local).append(weight)
        elif not (form.persistent or result.check.initial or weight.name in state.alarmed):
            caches.append(weight)
        else:
            kept.append(difference)
    new = [] if state.compared else [*local, *undecided]
    result = replace(
        result,
        warnings=tuple(_warnings(new, caches)),
        auto_ignored=frozenset(weight.name for weight in (*local, *caches)),
        set_aside=tuple(
            SetAside(w.name, w.form.kind, w.fingerprint().nbytes, w.form.covered_bytes)
            for w in (*local, *undecided, *caches, *comparison.ignored)
        ),
    )
    state = replace(
        state,
        compared=True,
        undecided=frozenset(weight.name for weight in undecided),
        undecided_checks=state.undecided_checks
        + bool(undecided and not result.check.between_steps),
    )
    if seeded_apart:  # The replicas were never in sync.
        result = replace(result, last_good=None)
        state = replace(state, last_good=None, seeded_apart=state.seeded_apart | seeded_apart)
    return kept, result, state


def _warnings(undeclared: list[WeightRecord], caches: list[WeightRecord]) -> Iterator[JobWarning]:
    if undeclared:
        yield JobWarning(
            "undeclared",
            f"not comparing {listed([weight.name for weight in undeclared])}: no wrapper declares "
            "replicas of these parameters, and they differ from the start. If they should be "
            "equal, seed the ranks alike; if not, name them in ignore=",
        )
    if caches:
        yield JobWarning(
            "caches",
            f"no longer comparing {listed([weight.name for weight in caches])}: these buffers "
            "differ between ranks, but are non-persistent or on some ranks only, as caches are. "
            "Name them in ignore= to say so",
        )
