"""`ddpwatch diff`: compares each checkpoint with the first, and groups those that are equal."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ddpwatch.checkpoints.checkpoint import Checkpoint, open_checkpoint
from ddpwatch.checkpoints.differences import (
    Change,
    Difference,
    DifferenceKind,
    is_constant,
    measure,
    same_bits,
)
from ddpwatch.checkpoints.errors import CheckpointError, prefix_errors
from ddpwatch.checkpoints.formats import Format
from ddpwatch.checkpoints.pairing import (
    BASE_MODEL,
    LEFT_OUT,
    is_adapter,
    likely_key,
    pair_names,
    without_prefix,
)
from ddpwatch.checkpoints.progress import ProgressBar
from ddpwatch.checkpoints.selection import (
    Selection,
    further_models,
    has_numbered_state,
    select_all,
    with_models,
    with_saved_state,
    without,
)
from ddpwatch.checkpoints.stored import Spec, StoredTensor
from ddpwatch.core.text import is_state, printable

_NOT_COMPARED = {BASE_MODEL: "the adapter's base model", LEFT_OUT: "what a manifest ignores"}


@dataclass(frozen=True)
class Pair:
    """One tensor as each of two checkpoints has it, or None where it is missing."""

    a: StoredTensor | None
    b: StoredTensor | None

    @property
    def work(self) -> int:
        """The number of elements that the progress bar counts for it."""
        return self.a.spec.numel if self.a and self.b and not self.a.spec.sparse else 0


@dataclass(frozen=True)
class Tie:
    """A weight that one checkpoint omits, and that in the other is the same tensor as `twin`."""

    name: str
    twin: str
    omitted_by: str


@dataclass(frozen=True)
class Comparison:
    """The first checkpoint, A, beside the one at position `b`."""

    b: int
    pairs: dict[str, Pair]
    """The tensors by name, without the prefixes below."""
    ties: tuple[Tie, ...]
    prefix_a: str
    prefix_b: str
    differences: list[Difference]
    """The tensors that differ, the worst first."""


@dataclass(frozen=True)
class DiffResult:
    """All that `ddpwatch diff` found."""

    sides: Sequence[Checkpoint]
    comparisons: list[Comparison]
    cohorts: list[list[int]]
    """The positions of the checkpoints, in groups that are equal."""

    @property
    def same(self) -> bool:
        return len(self.cohorts) == 1

    @property
    def status(self) -> str:
        """Equal checkpoints do not pass if one was saved during a fault."""
        if not self.same:
            return "different"
        return "faulty" if any(side.saved_during for side in self.sides) else "same"


def open_sides(paths: Sequence[str], keys: Sequence[str], *, everything: bool) -> list[Checkpoint]:
    """Opens the checkpoints, and selects what is compared. By default, that is their models."""
    sides = [open_checkpoint(path) for path in paths]
    if keys:
        if len(keys) not in (1, len(sides)):
            raise CheckpointError(
                f"give --key once, or once for each of the {len(sides)} checkpoints"
            )
        advice = "; give --key once for each checkpoint, with '' for its model"
        sides = [side.under_key(keys[n % len(keys)], advice) for n, side in enumerate(sides)]
    else:
        selections = _everything(sides) if everything else _shared_models(sides)
        sides = list(map(Checkpoint.with_selection, sides, selections))
    return _without_left_out(_named_alike(sides))


def _shared_models(sides: Sequence[Checkpoint]) -> list[Selection]:
    """Selects the model, and the further ones, such as an EMA copy, that all checkpoints hold."""
    shared = set.intersection(*(further_models(side.selection) for side in sides))
    return [with_models(side.selection, shared) for side in sides]


def _everything(sides: Sequence[Checkpoint]) -> list[Selection]:
    """Selects all tensors. Beside a manifest, optimizer state is named after its parameters."""
    if not any(side.is_manifest for side in sides):
        return [select_all([*side.contents.entries, *side.optimizer_entries()]) for side in sides]
    positions = next((side.contents.positions for side in sides if side.contents.positions), ())
    models = (with_models(side.selection, further_models(side.selection)) for side in sides)
    selections = [
        with_saved_state(model, side.optimizer_entries(), positions)
        for side, model in zip(sides, models, strict=True)
    ]
    if any(is_state(name) for each in selections for name in each.tensors):
        for side, selection in zip(sides, selections, strict=True):
            if has_numbered_state(selection):
                raise CheckpointError(
                    f"{side.label}: it only numbers its optimizer's state, and the manifest does "
                    "not say what the numbers stand for. Leave out --all, or load it and call "
                    "ddpwatch.verify(..., optimizer=)"
                )
    return selections


def _named_alike(sides: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Pairs each checkpoint with all the others, since any of them may have the model's names."""
    alike = list(sides)
    for position in range(len(alike)):
        others = (tuple(side.names) for side in alike if side.names != alike[position].names)
        for names in dict.fromkeys(others):
            pairing = pair_names(alike[position], names)
            if fused := next(iter(pairing.unfused), None):
                raise CheckpointError(
                    f"{sides[position].label}: a manifest of separate experts cannot be compared "
                    f"with the fused {printable(fused)}; name the checkpoint that it was made from"
                )
            alike[position] = pairing.checkpoint
    return alike


def _without_left_out(sides: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Drops from every checkpoint what a manifest or a PEFT adapter leaves out by design."""
    kept = list(sides)
    for partial in (side for side in sides if side.adapter or side.contents.ignored):
        for position, side in enumerate(kept):
            if side.names <= partial.names:
                continue
            pairing, selection = pair_names(partial, side.names), side.selection
            absent = [name for name in side.names if pairing.key_of(name) is None]
            for reason, key in _NOT_COMPARED.items():
                names = {name for name in absent if pairing.why_absent(name) == reason}
                selection = without(selection, names, key)
            kept[position] = side.with_selection(selection)
    return kept


def compare(sides: Sequence[Checkpoint], bar: ProgressBar) -> DiffResult:
    """Compares each checkpoint with the first, and groups the equal ones."""
    # Reading the specs finds an unreadable tensor now, and not after minutes of work.
    for side in sides:
        for name in side.names:
            _ = side[name].spec
    first = sides[0]
    comparisons = [_paired(first, sides[b], b) for b in range(1, len(sides))]
    bar.expect(sum(pair.work for each in comparisons for pair in each.pairs.values()))
    for comparison in comparisons:
        labels = first.label, sides[comparison.b].label
        for name, pair in comparison.pairs.items():
            with bar.task(pair.work), prefix_errors(f"{' and '.join(labels)}: {name}"):
                if difference := _difference(name, pair, labels, bar):
                    comparison.differences.append(difference)
        comparison.differences.sort(key=_worst_first)
    return DiffResult(sides, comparisons, _cohorts(comparisons, bar))


def _paired(a: Checkpoint, b: Checkpoint, position: int) -> Comparison:
    """Returns a comparison that has its pairs, and no differences yet."""
    pairing = pair_names(b, a.names)
    b, prefix_a, prefix_b = pairing.checkpoint, pairing.name_prefix, pairing.key_prefix
    keys = {name: key for name in a.names if (key := pairing.key_of(name)) is not None}
    if not keys:
        raise CheckpointError(_nothing_in_common(a, b))
    only_a, only_b = _unpaired(a, keys, b), _unpaired(b, dict.fromkeys(keys.values()), a)
    pairs = {
        without_prefix(name, prefix_a): Pair(a[name], b[keys[name]] if name in keys else None)
        for name in a.names
        if only_a.get(name) is None
    }
    spare = (key for key, twin in only_b.items() if twin is None)
    pairs |= {without_prefix(key, prefix_b): Pair(None, b[key]) for key in spare}
    ties = tuple(
        Tie(without_prefix(name, prefix), without_prefix(twin, prefix), other.label)
        for twins, prefix, other in ((only_a, prefix_a, b), (only_b, prefix_b, a))
        for name, twin in twins.items()
        if twin is not None
    )
    return Comparison(position, pairs, ties, prefix_a, prefix_b, [])


def _unpaired(
    side: Checkpoint, paired: Collection[str], other: Checkpoint
) -> dict[str, str | None]:
    """Maps each name that `other` lacks to the paired one that it is tied to, or to None.

    Gathering or copying a state dict unties its tensors, so equal values count as a tie too. They
    count only where safetensors dropped a matrix or two, and not a whole layer with its vectors.
    """
    twins = side.unpaired(paired)
    untied = {name: side[name] for name, twin in twins.items() if twin is None}
    if other.contents.format is Format.SAFETENSORS and all(
        len(tensor.spec.shape) > 1 for tensor in untied.values()
    ):
        for name, tensor in untied.items():
            if not is_constant(tensor):
                twins[name] = next((n for n in paired if same_bits(tensor, side[n])), None)
    return twins


def _nothing_in_common(a: Checkpoint, b: Checkpoint) -> str:
    advice = ""
    if key := likely_key(a.names, b.names):
        advice = f"; try --key {key} --key ''"
    elif key := likely_key(b.names, a.names):
        advice = f"; try --key '' --key {key}"
    for adapter, other in ((a, b), (b, a)):
        if is_adapter(adapter.names) and not advice:
            advice = f"; {adapter.label} is a PEFT adapter, of which {other.label} has no weights"
    return (
        f"{a.label} and {b.label} have no tensor in common: "
        f"one starts with {next(iter(a.names))}, the other with {next(iter(b.names))}{advice}"
    )


def _difference(
    name: str, pair: Pair, labels: tuple[str, str], bar: ProgressBar
) -> Difference | None:
    if pair.a is None:
        return Difference(name, DifferenceKind.ONLY_IN_B, f"missing from {labels[0]}")
    if pair.b is None:
        return Difference(name, DifferenceKind.ONLY_IN_A, f"missing from {labels[1]}")
    # Equal bits are the usual case, and far cheaper to find than a distance.
    if same_bits(pair.a, pair.b, bar.advance):
        return None
    a, b = pair.a.spec, pair.b.spec
    if a.shape != b.shape:
        return Difference(name, DifferenceKind.SHAPE, "; ".join(_remarks(a, b, None)))
    if a.dtype != b.dtype:
        how = DifferenceKind.DTYPE
    else:
        how = DifferenceKind.VALUES if a.sparse == b.sparse else DifferenceKind.LAYOUT
    change = measure(pair.a, pair.b, bar.advance)
    return Difference(name, how, "; ".join(_remarks(a, b, change)), change)


def _remarks(a: Spec, b: Spec, change: Change | None) -> Iterator[str]:
    if a.shape != b.shape:
        yield f"shape {list(a.shape)} -> {list(b.shape)}"
    if a.dtype != b.dtype:
        yield f"dtype {a.dtype} -> {b.dtype}" + (", only a cast" if change and change.cast else "")
    if a.sparse != b.sparse:
        yield "sparse -> dense" if a.sparse else "dense -> sparse"
    if change is None:
        return
    if change.non_finite:
        yield f"{change.non_finite:,} NaN or Inf" if change.largest is not None else "NaN or Inf"
    elif a == b and change.largest == 0:
        yield "only the sign of zero"
    if change.index:
        yield f"at {list(change.index)}"


def _worst_first(difference: Difference) -> tuple[int, float]:
    """Puts a plain cast last, so that hundreds of casts do not hide the one tensor that changed."""
    change = difference.change
    if change is None:
        return 0, 0.0
    if change.non_finite:
        return 1, -change.non_finite
    if change.cast:
        return 3, 0.0
    if change.relative is None:
        return 2, -math.inf if change.distance else 0.0
    return 2, -change.relative


def _cohorts(comparisons: Sequence[Comparison], bar: ProgressBar) -> list[list[int]]:
    cohorts: list[list[Comparison]] = []
    for comparison in (each for each in comparisons if each.differences):
        if cohort := next((c for c in cohorts if _agree(c[0], comparison, bar)), None):
            cohort.append(comparison)
        else:
            cohorts.append([comparison])
    like_first = [0, *(each.b for each in comparisons if not each.differences)]
    return [like_first, *([each.b for each in cohort] for cohort in cohorts)]


def _agree(one: Comparison, other: Comparison, bar: ProgressBar) -> bool:
    """Tells whether two B sides are equal, reading only the tensors in which they differ from A."""
    ours, theirs = ({d.name: d.how for d in each.differences} for each in (one, other))
    if ours != theirs:
        return False
    for name in ours:
        pair, twin = one.pairs[name], other.pairs[name].b
        bar.expect(pair.work)
        with bar.task(pair.work):
            if pair.b and twin and not same_bits(pair.b, twin):
                return False
    return True
