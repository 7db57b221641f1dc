"""The outcome of a comparison, for people."""

from collections.abc import Iterator, Sequence

from ddpwatch.checkpoints.diff.comparison import Comparison, Difference, DifferenceKind, DiffResult
from ddpwatch.checkpoints.formats import Format
from ddpwatch.checkpoints.selection import OtherTensors
from ddpwatch.checkpoints.stored import Spec
from ddpwatch.core.text import printable

_HEADINGS = ("tensor", "elements", "distance", "relative", "max abs", "")
_LISTED = 4


def outcome_text(outcome: DiffResult, limit: int) -> str:
    """`limit` caps the rows of each table; 0 shows all."""
    labels = [printable(side.label, limit=1000) for side in outcome.sides]
    lines = []
    if outcome.same:
        count = _count(len(outcome.comparisons[0].matching.pairs), "tensor")
        lines.append(f"same: {_and(labels)} hold the same {count}, bit for bit")
    elif len(labels) > 2:
        lines.append(f"different: {len(labels)} checkpoints hold {len(outcome.cohorts)} versions")
        lines += [
            f"  {number}: {', '.join(labels[position] for position in cohort)}"
            for number, cohort in enumerate(outcome.cohorts, start=1)
        ]
    for cohort in outcome.cohorts[1:]:
        lines += [""] if lines else []
        lines += _table(outcome.comparisons[cohort[0] - 1], labels[0], labels[cohort[0]], limit)
    lines += [f"note: {printable(note, limit=1000)}" for note in dict.fromkeys(_notes(outcome))]
    return "\n".join(lines)


def _table(comparison: Comparison, a: str, b: str, limit: int) -> Iterator[str]:
    differences = comparison.differences
    total = _count(len(comparison.matching.pairs), "tensor")
    yield f"different: {a} and {b} differ in {len(differences):,} of {total}"
    shown = differences[: limit or None]
    rows = [_HEADINGS, *(_row(difference, a, b) for difference in shown)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADINGS))]
    for name, *numbers, remark in rows:
        cells = (cell.rjust(width) for cell, width in zip(numbers, widths[1:-1], strict=True))
        yield "  ".join(("", name.ljust(widths[0]), *cells, remark)).rstrip()
    if len(shown) < len(differences):
        yield f"  and {len(differences) - len(shown):,} more; --limit 0 shows all"


def _row(difference: Difference, a: str, b: str) -> tuple[str, ...]:
    name, change = printable(difference.name), difference.change
    remark = printable("; ".join(_remarks(difference, a, b)), limit=1100)
    if change is None or difference.a is None:
        return name, "-", "-", "-", "-", remark
    sizes = (change.distance, change.relative, change.largest)
    numbers = ("-" if size is None else f"{size:.3e}" if size else "0" for size in sizes)
    differing = "?" if change.differing is None else f"{change.differing:,}"
    return name, f"{differing} of {difference.a.numel:,}", *numbers, remark


def _remarks(difference: Difference, label_a: str, label_b: str) -> Iterator[str]:
    a, b, change = difference.a, difference.b, difference.change
    if a is None or b is None:
        yield f"missing from {label_a if a is None else label_b}"
        return
    if a.shape != b.shape:
        yield f"shape {list(a.shape)} -> {list(b.shape)}"
    if a.dtype != b.dtype:
        yield f"dtype {a.dtype} -> {b.dtype}" + (", only a cast" if change and change.cast else "")
    if a.sparse != b.sparse:
        yield f"{_layout(a)} -> {_layout(b)}"
    if change is None:
        return
    if change.non_finite:
        yield f"{change.non_finite:,} NaN or Inf" if change.largest is not None else "NaN or Inf"
    elif difference.kind is DifferenceKind.VALUES and change.largest == 0:
        yield "only the sign of zero"
    if change.differing == 1 and change.first_index:
        yield f"at {list(change.first_index)}"


def _layout(spec: Spec) -> str:
    return "sparse" if spec.sparse else "dense"


def _notes(outcome: DiffResult) -> Iterator[str]:
    first = outcome.sides[0]
    for comparison in outcome.comparisons:
        matching, side = comparison.matching, outcome.sides[comparison.b]
        for label, prefix in ((first.label, matching.prefix_a), (side.label, matching.prefix_b)):
            if prefix:
                yield f"the names in {label} were matched without their prefix '{prefix}'"
        for label in dict.fromkeys(tie.omitted_by for tie in matching.ties):
            ties = [f"{t.name} = {t.twin}" for t in matching.ties if t.omitted_by == label]
            yield f"{label} omits tied weights: {_some(ties)}"
    if not outcome.same and any(side.format is Format.MANIFEST for side in outcome.sides):
        yield "a manifest holds fingerprints, so the distances to it are estimates"
    holders: dict[str, list[str]] = {}
    for side in outcome.sides:
        if side.beside:
            holders.setdefault(_left_out(side.beside), []).append(side.label)
    for left_out, labels in holders.items():
        where = "" if len(labels) == len(outcome.sides) else f" in {_and(labels)}"
        yield f"not compared{where}: {left_out}"


def _left_out(groups: Sequence[OtherTensors]) -> str:
    described = []
    for group in groups:
        tensors = sum(entry.tensor is not None for entry in group.entries)
        amounts = ((tensors, "tensor"), (len(group.entries) - tensors, "NumPy array"))
        described.append(f"{group.key} ({', '.join(_count(n, noun) for n, noun in amounts if n)})")
    readable = any(entry.tensor for group in groups for entry in group.entries)
    return _some(described) + ("; see --all and --key" if readable else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _and(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _some(items: Sequence[str]) -> str:
    rest = len(items) - _LISTED
    return ", ".join(items[:_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
