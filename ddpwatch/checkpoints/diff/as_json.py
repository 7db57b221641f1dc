"""The outcome of a comparison, for programs."""

import math

from ddpwatch.checkpoints.checkpoint import Checkpoint
from ddpwatch.checkpoints.diff.comparison import Comparison, Difference, DiffResult
from ddpwatch.checkpoints.stored import Spec


def outcome_fields(outcome: DiffResult) -> dict[str, object]:
    return {
        "status": "same" if outcome.same else "different",
        "checkpoints": [_checkpoint(side) for side in outcome.sides],
        "cohorts": outcome.cohorts,
        "comparisons": [_comparison(comparison) for comparison in outcome.comparisons],
    }


def _checkpoint(side: Checkpoint) -> dict[str, object]:
    return {
        "path": side.label,
        "type": side.format.value,
        "key": side.key,
        "tensors": len(side.names),
        "not_compared": [{"key": group.key, "count": len(group.entries)} for group in side.beside],
    }


def _comparison(comparison: Comparison) -> dict[str, object]:
    matching = comparison.matching
    return {
        "a": 0,
        "b": comparison.b,
        "tensors": len(matching.pairs),
        "prefix_a": matching.prefix_a,
        "prefix_b": matching.prefix_b,
        "tied": [
            {"name": tie.name, "twin": tie.twin, "omitted_by": tie.omitted_by}
            for tie in matching.ties
        ],
        "differences": [_difference(difference) for difference in comparison.differences],
    }


def _difference(difference: Difference) -> dict[str, object]:
    change = difference.change
    return {
        "name": difference.name,
        "kind": difference.kind.value,
        "a": _spec(difference.a),
        "b": _spec(difference.b),
        "differing_elements": change and change.differing,
        "non_finite_elements": change and change.non_finite,
        "distance": change and _finite(change.distance),
        "relative_distance": change and _finite(change.relative),
        "max_abs": change and _finite(change.largest),
        "first_index": change and change.first_index,
        "cast": change is not None and change.cast,
    }


def _spec(spec: Spec | None) -> dict[str, object] | None:
    if spec is None:
        return None
    return {"dtype": spec.dtype, "shape": spec.shape, "sparse": spec.sparse}


def _finite(value: float | None) -> float | None:
    """JSON has no Inf, which the gap between two finite float64 values can be."""
    return value if value is not None and math.isfinite(value) else None
