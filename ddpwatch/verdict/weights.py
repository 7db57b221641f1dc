"""Finds which parameters and buffers differ, by how much and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddpwatch.core.detail import WeightForm, WeightRecord
from ddpwatch.core.fingerprint import Fingerprint, relative_distance, unravel
from ddpwatch.core.ranks import Ranks, format_ranks
from ddpwatch.core.records import is_auto_ignored
from ddpwatch.core.report import Finding, Kind
from ddpwatch.core.text import printable
from ddpwatch.verdict.cohorts import Cohorts, Split

_ITEM_SIZES = (1, 2, 4, 8, 16)


@dataclass(frozen=True, slots=True)
class WeightDifference:
    """One parameter or buffer on which the cohorts disagree."""

    weight: WeightRecord
    """The record of the largest cohort."""
    finding: Finding


@dataclass
class WeightComparison:
    """The result of comparing the cohorts tensor by tensor."""

    differences: list[WeightDifference] = field(default_factory=list)
    """Tensors whose values differ, and buffers whose shape or dtype does."""
    other_shape: list[WeightDifference] = field(default_factory=list)
    """Parameters whose shape or dtype differs."""
    one_sided_buffers: list[WeightRecord] = field(default_factory=list)
    """Buffers that only some ranks have."""
    ignored: list[WeightRecord] = field(default_factory=list)
    """Tensors that were found to be rank-local before the ranks heard of that."""
    mismatches: list[str] = field(default_factory=list)
    """A description of each parameter that has another shape, or is only on some ranks."""
    common: int = 0
    """How many tensors every cohort has."""
    equal: int = 0


def compare_weights(
    cohorts: Cohorts, auto_ignored: frozenset[str], *, gathered: bool
) -> WeightComparison:
    """For `gathered` copies only the values count, since ranks may have read different gathers."""
    result = WeightComparison()
    for held in cohorts.tensors():
        present = [weight for weight in held if weight]
        first, form, lacking = present[0], present[0].form, len(present) < len(held)
        result.common += not lacking
        if auto_ignored and is_auto_ignored(first.name, form.kind, form.inferred, auto_ignored):
            result.ignored.append(first)
        elif lacking and form.kind is Kind.BUFFER:
            result.one_sided_buffers.append(first)
        elif lacking and not gathered:
            have, lack = (cohorts.groups[held.index(value)] for value in (first, None))
            name = printable(first.name)
            result.mismatches.append(
                f"{name} is on {format_ranks(have)} but not on {format_ranks(lack)}"
            )
        elif not gathered and (forms := cohorts.split(held, _dtype_and_shape)):
            finding = _finding(forms, values=tuple(map(_describe_form, forms.held)))
            difference = WeightDifference(first, finding)
            if form.kind is Kind.BUFFER:
                result.differences.append(difference)
            else:
                result.other_shape.append(difference)
                result.mismatches.append(f"{printable(first.name)} is {by_rank(finding)}")
        elif values := cohorts.split([w if w and w.form.readable else None for w in held], _hash):
            weight = values.held[values.largest]
            result.differences.append(WeightDifference(weight, _measured(values)))
        else:
            result.equal += 1
    return result


def exceeds(drift: float | None, tolerance: float) -> bool:
    """A difference that cannot be measured, as with NaN, is never within the tolerance."""
    return drift is None or drift >= tolerance


def describe_values(findings: Sequence[Finding]) -> str:
    """Writes "lr is 0.1 on rank 0; 0.05 on rank 1 (2 more differ)"."""
    first, more = findings[0], len(findings) - 1
    values = f"is {by_rank(first)}" if first.values else "differs between ranks"
    return f"{printable(first.name)} {values}" + f" ({more} more differ)" * bool(more)


def describe_counts(counts: Sequence[tuple[int, Ranks]]) -> str:
    """Writes "12 on rank 0; 11 on ranks 1-3"."""
    return "; ".join(f"{steps} on {format_ranks(ranks)}" for steps, ranks in counts[:4])


def by_rank(finding: Finding, limit: int = 4) -> str:
    """Writes "0.1 on rank 0; 0.05 on ranks 1-3"."""
    sides = zip(finding.values[:limit], finding.cohorts, strict=False)
    text = "; ".join(f"{printable(value)} on {format_ranks(ranks)}" for value, ranks in sides)
    return text + "; ..." * (len(finding.values) > limit)


def _describe_form(weight: WeightRecord) -> str:
    return f"{weight.form.dtype} {list(weight.form.shape)}"


def _dtype_and_shape(weight: WeightRecord) -> tuple[str, tuple[int, ...]]:
    return weight.form.dtype, weight.form.shape


def _hash(weight: WeightRecord) -> int:
    return weight.hash


def _finding(
    split: Split[WeightRecord],
    drift: float | None = None,
    index: tuple[int, ...] | None = None,
    values: tuple[str, ...] = (),
) -> Finding:
    name, form = split.held[0].name, split.held[0].form
    return Finding(form.kind, name, split.cohorts, drift, index, values, form.inferred)


def _measured(split: Split[WeightRecord]) -> Finding:
    if (drift := _plain_drift(split)) is not None:
        return _finding(split, drift)
    prints = [weight.fingerprint() for weight in split.held]
    reference = prints[split.largest]
    others = [found for found in prints if found is not reference]
    index = _index(reference, others, split.held[0].form)
    if not all(found.finite for found in prints):
        values = tuple("finite" if found.finite else "NaN or Inf" for found in prints)
        return _finding(split, None, index, values)
    if (packing := split.held[0].form.packing) and packing.encoded:
        return _finding(split, None, index)
    drift = relative_distance(reference, others)
    return _finding(split, drift if math.isfinite(drift) else None, index)


def _plain_drift(split: Split[WeightRecord]) -> float | None:
    """A quick path for finite tensors that differ in many elements. Returns None for others."""
    sums = [weight.sums() for weight in split.held]
    reference = sums.pop(split.largest)
    if (
        reference.flags
        or split.held[0].form.packing
        or not (scale := math.hypot(*reference.sketch))
    ):
        return None
    for other in sums:
        # The bits in which one element differs lie within its own bytes.
        flipped = reference.parity ^ other.parity
        spread = flipped.bit_length() - (flipped & -flipped).bit_length()
        if other.flags or spread * math.prod(split.held[0].form.shape) < 8 * other.nbytes:
            return None
    distances = [math.dist(reference.sketch, other.sketch) for other in sums]
    return max(distances) / scale if math.isfinite(sum(distances) / scale + scale) else None


def _index(
    reference: Fingerprint, others: Sequence[Fingerprint], form: WeightForm
) -> tuple[int, ...] | None:
    shape, size = form.shape, math.prod(form.shape)
    itemsize, remainder = divmod(reference.nbytes, size or 1)
    if form.packing:
        itemsize, remainder = form.packing.itemsize, 0
    if remainder or itemsize not in _ITEM_SIZES:
        return None
    places = {reference.locate(other, itemsize) for other in others}
    if len(places) > 1 or (flat := places.pop()) is None or flat >= size:
        return None
    return unravel(flat, shape)
