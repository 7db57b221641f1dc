"""Which parameters and buffers differ, by how much and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.ranks import spell
from ddpwatch.core.records import WeightRecord, is_auto_ignored
from ddpwatch.core.report import Finding, Kind
from ddpwatch.core.text import printable
from ddpwatch.verdict.cohorts import Cohorts, Split, column

_ITEM_SIZES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class WeightDifference:
    """One parameter or buffer on which the cohorts disagree."""

    weight: WeightRecord
    """As the largest cohort holds it."""
    finding: Finding
    outlying: tuple[int, ...]


@dataclass
class WeightComparison:
    """The result of comparing the cohorts tensor by tensor."""

    differences: list[WeightDifference] = field(default_factory=list)
    """In value, between tensors of one shape and dtype, or between any two buffers."""
    other_shape: list[WeightDifference] = field(default_factory=list)
    """Parameters whose shape or dtype differs."""
    one_sided_buffers: list[str] = field(default_factory=list)
    """Those that only some ranks have."""
    mismatches: list[str] = field(default_factory=list)
    """In words, each parameter that is misshapen or that only some ranks have."""
    equal: int = 0


def compare(cohorts: Cohorts, auto_ignored: frozenset[str]) -> WeightComparison:
    tables = [
        {
            w.key: w
            for w in detail.weights
            if not is_auto_ignored(w.name, w.kind, w.inferred, auto_ignored)
        }
        for detail in cohorts.details
    ]
    result = WeightComparison()
    for held in column(tables).values():
        first = next(filter(None, held))
        if None in held and first.kind is Kind.BUFFER:
            result.one_sided_buffers.append(first.name)
        elif None in held:
            have, lack = (cohorts.groups[held.index(value)] for value in (first, None))
            name = printable(first.name)
            result.mismatches.append(f"{name} is on {spell(have)} but not on {spell(lack)}")
        elif forms := cohorts.split(held, _form):
            finding = _finding(forms, values=tuple(map(_form, forms.held)))
            difference = WeightDifference(first, finding, forms.outlying)
            if first.kind is Kind.BUFFER:
                result.differences.append(difference)
            else:
                result.other_shape.append(difference)
                result.mismatches.append(f"{printable(first.name)} is {by_rank(finding)}")
        elif values := cohorts.split(
            [w if w and w.hash is not None else None for w in held], _hash
        ):
            weight = values.held[values.largest]
            result.differences.append(WeightDifference(weight, _measured(values), values.outlying))
        else:
            result.equal += 1
    return result


def by_rank(finding: Finding, limit: int = 4) -> str:
    """Writes "0.1 on rank 0; 0.05 on ranks 1-3"."""
    sides = zip(finding.values[:limit], finding.cohorts, strict=False)
    text = "; ".join(f"{printable(value)} on {spell(ranks)}" for value, ranks in sides)
    return text + "; ..." * (len(finding.values) > limit)


def _form(weight: WeightRecord) -> str:
    return f"{weight.dtype} {list(weight.shape)}"


def _hash(weight: WeightRecord) -> int | None:
    return weight.hash


def _finding(
    split: Split[WeightRecord],
    drift: float | None = None,
    index: tuple[int, ...] | None = None,
    values: tuple[str, ...] = (),
) -> Finding:
    first = split.held[0]
    return Finding(first.kind, first.name, split.cohorts, drift, index, values, first.inferred)


def _measured(split: Split[WeightRecord]) -> Finding:
    prints = [Fingerprint.from_bytes(weight.fingerprint) for weight in split.held]
    reference = prints[split.largest]
    others = [found for found in prints if found is not reference]
    index = _index(reference, others, split.held[0])
    if not all(found.finite for found in prints):
        values = tuple("finite" if found.finite else "NaN or Inf" for found in prints)
        return _finding(split, None, index, values)
    if (packing := split.held[0].packing) and packing.encoded:
        return _finding(split, None, index)
    scale = reference.norm() or max(found.norm() for found in others) or 1.0
    drift = max(map(reference.distance, others)) / scale
    return _finding(split, drift if math.isfinite(drift) else None, index)


def _index(
    reference: Fingerprint, others: Sequence[Fingerprint], weight: WeightRecord
) -> tuple[int, ...] | None:
    shape, size = weight.shape, math.prod(weight.shape)
    itemsize, remainder = divmod(reference.nbytes, size or 1)
    if weight.packing:
        itemsize, remainder = weight.packing.itemsize, 0
    if remainder or itemsize not in _ITEM_SIZES:
        return None
    places = {reference.locate(other, itemsize) for other in others}
    if len(places) > 1 or (flat := places.pop()) is None or flat >= size:
        return None
    index = []
    for length in reversed(shape):
        flat, place = divmod(flat, length)
        index.append(place)
    return tuple(reversed(index))
