"""Writes the result of `ddpwatch diff` as text or as JSON."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from ddpwatch.checkpoints.checkpoint import Checkpoint
from ddpwatch.checkpoints.diff import Comparison, DiffResult, Pair
from ddpwatch.checkpoints.differences import Difference
from ddpwatch.checkpoints.selection import OtherTensors
from ddpwatch.checkpoints.stored import StoredTensor
from ddpwatch.core.text import counted, printable

_HEADINGS = ("tensor", "elements", "distance", "relative", "max abs", "")
_LISTED = 4


def as_text(result: DiffResult, limit: int) -> str:
    """Writes the result for people. `limit` caps the rows of each table, and 0 shows all."""
    labels = [printable(side.label, limit=1000) for side in result.sides]
    lines = [
        f"faulty: {label} was SAVED DURING A FAULT: {printable(side.saved_during, 1000)}"
        for label, side in zip(labels, result.sides, strict=True)
        if side.saved_during
    ]
    if result.same:
        count = counted(len(result.comparisons[0].pairs), "tensor")
        lines.append(
            f"{'note' if lines else 'same'}: {_and(labels)} hold the same {count}, bit for bit"
        )
    elif len(labels) > 2:
        lines.append(f"different: {len(labels)} checkpoints hold {len(result.cohorts)} versions")
        lines += [
            f"  {number}: {', '.join(labels[position] for position in cohort)}"
            for number, cohort in enumerate(result.cohorts, start=1)
        ]
    for cohort in result.cohorts[1:]:
        lines += [""] if lines else []
        lines += _table(result.comparisons[cohort[0] - 1], labels[0], labels[cohort[0]], limit)
    lines += [f"note: {printable(note, limit=1000)}" for note in dict.fromkeys(_notes(result))]
    return "\n".join(lines)


def _table(comparison: Comparison, a: str, b: str, limit: int) -> Iterator[str]:
    differences = comparison.differences
    total = counted(len(comparison.pairs), "tensor")
    yield f"different: {a} and {b} differ in {len(differences):,} of {total}"
    shown = differences[: limit or None]
    rows = [_HEADINGS, *map(_row, shown)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADINGS))]
    for name, *numbers, remark in rows:
        cells = (cell.rjust(width) for cell, width in zip(numbers, widths[1:-1], strict=True))
        yield "  ".join(("", name.ljust(widths[0]), *cells, remark)).rstrip()
    if len(shown) < len(differences):
        yield f"  and {len(differences) - len(shown):,} more; --limit 0 shows all"


def _row(difference: Difference) -> tuple[str, ...]:
    name, remark = printable(difference.name), printable(difference.words, limit=1100)
    if (change := difference.change) is None:
        return name, "-", "-", "-", "-", remark
    sizes = (change.distance, change.relative, change.largest)
    numbers = ("-" if size is None else f"{size:.3e}" if size else "0" for size in sizes)
    differing = "?" if change.differing is None else f"{change.differing:,}"
    return name, f"{differing} of {change.elements:,}", *numbers, remark


def _notes(result: DiffResult) -> Iterator[str]:
    first = result.sides[0]
    for comparison in result.comparisons:
        side, prefix_a = result.sides[comparison.b], comparison.prefix_a
        for label, prefix in ((first.label, prefix_a), (side.label, comparison.prefix_b)):
            if prefix:
                yield f"the names in {label} were matched without their prefix '{prefix}'"
        for label in dict.fromkeys(tie.omitted_by for tie in comparison.ties):
            ties = [f"{t.name} = {t.twin}" for t in comparison.ties if t.omitted_by == label]
            yield f"{label} omits tied weights: {_some(ties)}"
    if not result.same and any(side.is_manifest for side in result.sides):
        yield "a manifest holds fingerprints, so the distances to it are estimates"
    holders: dict[str, list[str]] = {}
    for side in result.sides:
        if side.selection.beside:
            holders.setdefault(_left_out(side.selection.beside), []).append(side.label)
    for left_out, labels in holders.items():
        where = "" if len(labels) == len(result.sides) else f" in {_and(labels)}"
        yield f"not compared{where}: {left_out}"


def _left_out(groups: Sequence[OtherTensors]) -> str:
    described = []
    for group in groups:
        tensors = sum(entry.tensor is not None for entry in group.entries)
        amounts = ((tensors, "tensor"), (len(group.entries) - tensors, "NumPy array"))
        described.append(f"{group.key} ({', '.join(counted(n, noun) for n, noun in amounts if n)})")
    readable = any(entry.tensor for group in groups for entry in group.entries)
    return _some(described) + ("; see --all and --key" if readable else "")


def _and(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _some(items: Sequence[str]) -> str:
    rest = len(items) - _LISTED
    return ", ".join(items[:_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def as_json_fields(result: DiffResult) -> dict[str, object]:
    return {
        "status": result.status,
        "checkpoints": [_checkpoint_fields(side) for side in result.sides],
        "cohorts": result.cohorts,
        "comparisons": [_comparison_fields(comparison) for comparison in result.comparisons],
    }


def _checkpoint_fields(side: Checkpoint) -> dict[str, object]:
    return {
        "path": side.label,
        "type": side.contents.format.value,
        "saved_during": side.saved_during,
        "key": side.selection.key,
        "tensors": len(side.names),
        "not_compared": [
            {"key": group.key, "count": len(group.entries)} for group in side.selection.beside
        ],
    }


def _comparison_fields(comparison: Comparison) -> dict[str, object]:
    return {
        "a": 0,
        "b": comparison.b,
        "tensors": len(comparison.pairs),
        "prefix_a": comparison.prefix_a,
        "prefix_b": comparison.prefix_b,
        "tied": list(map(dataclasses.asdict, comparison.ties)),
        "differences": [
            _difference_fields(d, comparison.pairs[d.name]) for d in comparison.differences
        ],
    }


def _difference_fields(difference: Difference, pair: Pair) -> dict[str, object]:
    change = difference.change
    return {
        "name": difference.name,
        "kind": difference.how.value,
        "a": _spec_fields(pair.a),
        "b": _spec_fields(pair.b),
        "differing_elements": change and change.differing,
        "non_finite_elements": change and change.non_finite,
        "distance": change and _finite(change.distance),
        "relative_distance": change and _finite(change.relative),
        "max_abs": change and _finite(change.largest),
        "first_index": change and change.first_index,
        "cast": change is not None and change.cast,
    }


def _spec_fields(tensor: StoredTensor | None) -> dict[str, object] | None:
    return None if tensor is None else dataclasses.asdict(tensor.spec)


def _finite(value: float | None) -> float | None:
    """Replaces Inf, which JSON lacks and the gap between two float64 values can be, by None."""
    return value if value is not None and math.isfinite(value) else None
