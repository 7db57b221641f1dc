"""Which parameters and buffers differ, by how much and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.ranks import spell
from ddpwatch.core.records import Weight, is_excused
from ddpwatch.core.report import Finding, Kind
from ddpwatch.core.text import printable
from ddpwatch.verdict.cohorts import Panel, Split, column

_ITEM_SIZES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Difference:
    weight: Weight
    """As the largest cohort holds it."""
    finding: Finding
    dissenters: tuple[int, ...]


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    """In value, between tensors of one shape and dtype, or between any two buffers."""
    misshapen: list[Difference] = field(default_factory=list)
    """Parameters whose shape or dtype differs."""
    stray_buffers: list[str] = field(default_factory=list)
    """Those that only some ranks have."""
    mismatches: list[str] = field(default_factory=list)
    """In words, each parameter that is misshapen or that only some ranks have."""
    equal: int = 0


def compare(panel: Panel, excused: frozenset[str]) -> Comparison:
    tables = [
        {w.key: w for w in detail.weights if not is_excused(w.name, w.kind, w.inferred, excused)}
        for detail in panel.details
    ]
    result = Comparison()
    for held in column(tables).values():
        first = next(filter(None, held))
        if None in held and first.kind is Kind.BUFFER:
            result.stray_buffers.append(first.name)
        elif None in held:
            have, lack = (panel.groups[held.index(value)] for value in (first, None))
            name = printable(first.name)
            result.mismatches.append(f"{name} is on {spell(have)} but not on {spell(lack)}")
        elif forms := panel.split(held, _form):
            finding = _finding(forms, values=tuple(map(_form, forms.held)))
            difference = Difference(first, finding, forms.dissenters)
            if first.kind is Kind.BUFFER:
                result.differences.append(difference)
            else:
                result.misshapen.append(difference)
                result.mismatches.append(f"{printable(first.name)} is {by_rank(finding)}")
        elif values := panel.split([w if w and w.hash is not None else None for w in held], _hash):
            weight = values.held[values.largest]
            result.differences.append(Difference(weight, _measured(values), values.dissenters))
        else:
            result.equal += 1
    return result


def by_rank(finding: Finding, limit: int = 4) -> str:
    """Writes "0.1 on rank 0; 0.05 on ranks 1-3"."""
    sides = zip(finding.values[:limit], finding.cohorts, strict=False)
    text = "; ".join(f"{printable(value)} on {spell(ranks)}" for value, ranks in sides)
    return text + "; ..." * (len(finding.values) > limit)


def _form(weight: Weight) -> str:
    return f"{weight.dtype} {list(weight.shape)}"


def _hash(weight: Weight) -> int | None:
    return weight.hash


def _finding(
    split: Split[Weight],
    drift: float | None = None,
    index: tuple[int, ...] | None = None,
    values: tuple[str, ...] = (),
) -> Finding:
    first = split.held[0]
    return Finding(first.kind, first.name, split.cohorts, drift, index, values, first.inferred)


def _measured(split: Split[Weight]) -> Finding:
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
    reference: Fingerprint, others: Sequence[Fingerprint], weight: Weight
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
