"""The ranks' pieces of a tensor, and the whole tensor that they make up, or why they do not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch.core import boxes
from ddpwatch.core.boxes import Box
from ddpwatch.core.ranks import NOBODY, Ranks, format_ranks, group_ranks, ranks_of
from ddpwatch.core.text import is_state, owner_of
from ddpwatch.fingerprints.pieces import PartialSums, join

_MAX_VERSIONS = 16


@dataclass(frozen=True)
class PieceSums:
    """One box of a tensor, and its `PartialSums`."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    record: bytes
    edges: bytes


@dataclass(frozen=True)
class Hyperparameter:
    """One numeric setting of an optimizer's parameter group."""

    name: str
    value: float


@dataclass(frozen=True)
class Contribution:
    """What one rank holds of one tensor."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    pieces: tuple[PieceSums, ...] = ()
    tie: str = ""
    """The first name of the tensor, if it has several."""
    trained: bool = False
    hyperparameters: tuple[Hyperparameter, ...] = ()
    ignored: bool = False
    unreadable: str = ""


@dataclass(frozen=True)
class Version:
    """The tensor as some of its replicas have it."""

    fingerprint: bytes
    ranks: Ranks


@dataclass(frozen=True)
class WholeTensor:
    """One tensor, put together from all ranks."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    tie: str = ""
    versions: tuple[Version, ...] = ()
    """There are several if replicas disagree, and none if the pieces do not make a whole."""
    problem: str = ""
    """The reason, if there is not exactly one version or if some rank lacks it."""
    ignored: bool = False
    unreadable: bool = False
    holders: Ranks = NOBODY
    trainers: Ranks = NOBODY
    """The ranks whose optimizers are responsible for some of it."""
    lacking: Ranks = NOBODY
    """The ranks that lack this optimizer state although they train its parameter."""
    hyperparameters: tuple[Hyperparameter, ...] = ()
    """The hyperparameters on which all of `trainers` agree."""


_Holders = Mapping[Box, Sequence[tuple[int, PartialSums]]]
"""The ranks that hold each box, with their sums of it."""


def assemble(name: str, given: Sequence[tuple[int, Contribution]]) -> WholeTensor:
    """Returns the tensor that the contributions make up. `given` is in the order of the ranks."""
    if any(each.ignored for _, each in given):
        return WholeTensor(name, ignored=True)
    for reason, ranks in group_ranks((r, c.unreadable) for r, c in given if c.unreadable).items():
        return WholeTensor(name, problem=f"{reason} ({format_ranks(ranks)})", unreadable=True)
    forms = group_ranks((rank, (each.shape, each.dtype)) for rank, each in given)
    (shape, dtype), *others = forms
    settings = [each.hyperparameters for _, each in given if each.trained] or [()]
    whole = WholeTensor(
        name,
        shape,
        dtype,
        tie=next((each.tie for _, each in given if each.tie), ""),
        holders=ranks_of(rank for rank, _ in given),
        trainers=ranks_of(rank for rank, each in given if each.trained),
        hyperparameters=tuple(set(settings[0]).intersection(*settings)),
    )
    if others:
        seen = [
            f"{d} {list(s)} on {format_ranks(ranks)}" for (s, d), ranks in list(forms.items())[:2]
        ]
        return replace(whole, problem=f"it is {seen[0]}, but {seen[1]}")
    holders: dict[Box, list[tuple[int, PartialSums]]] = defaultdict(list)
    for rank, each in given:
        for piece in each.pieces:
            sums = PartialSums(piece.record, piece.edges)
            holders[Box(piece.offset, piece.size)].append((rank, sums))
    if problem := _gap_or_overlap(shape, holders):
        return replace(whole, problem=problem)
    return replace(whole, versions=tuple(_versions(holders)), problem=_disagreement(shape, holders))


def with_lacking(wholes: Mapping[str, WholeTensor]) -> dict[str, WholeTensor]:
    """Notes the ranks that train a parameter, and lack state that others have for it."""
    noted = dict(wholes)
    for name, state in wholes.items():
        weight = wholes.get(owner_of(name)) if is_state(name) and state.holders else None
        if weight and (lacking := ranks_of(set(weight.trainers) - set(state.holders))):
            problem = f"it is on {format_ranks(state.holders)}, but not on {format_ranks(lacking)}"
            noted[name] = replace(state, lacking=lacking, problem=problem)
    return noted


def _gap_or_overlap(shape: tuple[int, ...], holders: _Holders) -> str:
    for box, held in holders.items():
        if len({(rank, sums.exact) for rank, sums in held}) > len({rank for rank, _ in held}):
            return f"its pieces overlap: one rank has two different ones at {box}"
    if boxes.tiles(shape, list(holders)):
        return ""
    if pair := boxes.overlapping(list(holders)):
        a, b = (f"{box} on {format_ranks(rank for rank, _ in holders[box])}" for box in pair)
        return f"its pieces overlap: {a} and {b}"
    elements = sum(box.numel for box in holders)
    return (
        f"its pieces leave a gap: they hold {elements:,} of {Box.all_of(shape).numel:,} elements, "
        f"and no rank has element {list(boxes.first_uncovered(shape, list(holders)))}"
    )


def _disagreement(shape: tuple[int, ...], holders: _Holders) -> str:
    for box, held in holders.items():
        if len({sums.exact for _, sums in held}) > 1:
            first, *others = group_ranks((rank, sums.exact) for rank, sums in held).values()
            where = "" if box.size == shape else f" in {box}"
            rest = format_ranks(rank for ranks in others for rank in ranks)
            return f"its replicas disagree{where}: {format_ranks(first)} against {rest}"
    return ""


def _versions(holders: _Holders) -> Iterator[Version]:
    """Yields the distinct replicas. As in a device mesh, the n-th holders of all boxes are one."""
    exact = [[sums.exact for _, sums in held] for held in holders.values()]
    replicas: dict[tuple[object, ...], int] = {}
    for n in range(max(map(len, exact), default=1)):
        replicas.setdefault(tuple(each[n % len(each)] for each in exact), n)
    for chosen, n in list(replicas.items())[:_MAX_VERSIONS]:
        agrees: dict[int, bool] = {}
        for held, values, wanted in zip(holders.values(), exact, chosen, strict=True):
            for (rank, _), value in zip(held, values, strict=True):
                agrees[rank] = agrees.get(rank, True) and value == wanted
        fingerprint = join([held[n % len(held)][1] for held in holders.values()])
        yield Version(fingerprint.to_bytes(), ranks_of(r for r, same in agrees.items() if same))
