"""The ranks' pieces of a tensor, and the whole tensor that they make up, or why they do not.

A model has many tensors but few shapes. So all but a tensor's name and sums is kept in a *form*,
which like tensors share, and whatever follows from the forms is worked out once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ddpwatch.core import boxes
from ddpwatch.core.boxes import Box
from ddpwatch.core.ranks import NOBODY, Ranks, format_ranks, group_ranks, ranks_of
from ddpwatch.core.text import is_state, owner_of
from ddpwatch.fingerprints.pieces import PartialSums, exact_part, join_each

_MAX_VERSIONS = 16


@dataclass(frozen=True)
class Hyperparameter:
    """One numeric setting of an optimizer's parameter group."""

    name: str
    value: float


@dataclass(frozen=True, eq=False)
class HeldForm:
    """What one rank holds of a tensor, apart from the values. It is hashed by identity."""

    shape: tuple[int, ...] = ()
    dtype: str = ""
    boxes: tuple[Box, ...] = ()
    trained: bool = False
    hyperparameters: tuple[Hyperparameter, ...] = ()
    ignored: bool = False
    unreadable: str = ""


class Contribution(NamedTuple):
    """What one rank holds of one tensor."""

    name: str
    tie: str
    """The first name of the tensor, if it has several."""
    form: HeldForm
    sums: Sequence[PartialSums]
    """Those of each box."""


@dataclass(frozen=True, eq=False)
class WholeForm:
    """How the ranks' pieces of a tensor fit together. It is hashed by identity."""

    shape: tuple[int, ...] = ()
    dtype: str = ""
    versions: tuple[Ranks, ...] = ()
    """The ranks that have each version of the tensor."""
    problem: str = ""
    ignored: bool = False
    unreadable: bool = False
    holders: Ranks = NOBODY
    trainers: Ranks = NOBODY
    """The ranks whose optimizers are responsible for some of it."""
    lacking: Ranks = NOBODY
    """The ranks that lack this optimizer state although they train its parameter."""
    hyperparameters: tuple[Hyperparameter, ...] = ()
    """The hyperparameters on which all of `trainers` agree."""


class Version(NamedTuple):
    """The tensor as some of its replicas have it."""

    fingerprint: bytes
    ranks: Ranks


class WholeTensor(NamedTuple):
    """One tensor, put together from all ranks."""

    name: str
    tie: str
    form: WholeForm
    fingerprints: Sequence[bytes]
    """Those of each version, packed."""

    @property
    def versions(self) -> list[Version]:
        """There are several if replicas disagree, and none if the pieces do not make a whole."""
        return list(map(Version, self.fingerprints, self.form.versions))

    @property
    def problem(self) -> str:
        """The reason, if there is not exactly one version or if some rank lacks it."""
        return self.form.problem


class _Held(NamedTuple):
    """One rank's piece in some box."""

    rank: int
    value: int
    """A number that is equal for pieces with equal data."""
    position: int
    """Its place among all ranks' pieces of the tensor."""


_Holders = Mapping[Box, Sequence[_Held]]
_Fit = tuple[WholeForm, list[list[int]]]
"""A tensor's form, and the positions of the pieces that make up each version."""


def assemble(by_rank: Mapping[int, Sequence[Contribution]]) -> list[WholeTensor]:
    """Returns the tensors that the contributions make up. The ranks must be in order."""
    ties: dict[str, str] = {}
    forms: dict[str, list[tuple[int, HeldForm]]] = defaultdict(list)
    pieces: dict[str, list[PartialSums]] = defaultdict(list)
    for rank, given in by_rank.items():
        for name, tie, form, sums in given:
            forms[name].append((rank, form))
            pieces[name] += sums
            if tie:
                ties.setdefault(name, tie)
    fits: dict[Hashable, _Fit] = {}
    found, to_join = [], []
    for (name, held), own in zip(forms.items(), pieces.values(), strict=True):
        numbers: dict[bytes, int] = {}
        values = [numbers.setdefault(exact_part(each), len(numbers)) for each in own]
        if (fit := fits.get(key := (*held, *values))) is None:
            fit = fits[key] = _fit(held, values)
        found.append((name, ties.get(name, ""), fit[0]))
        to_join += [[own[n] for n in version] for version in fit[1]]
    joined = iter(join_each(to_join))
    return [
        WholeTensor(name, tie, whole, [next(joined).to_bytes() for _ in whole.versions])
        for name, tie, whole in found
    ]


def with_lacking(wholes: Mapping[str, WholeTensor]) -> dict[str, WholeTensor]:
    """Notes the ranks that train a parameter, and lack state that others have for it."""
    noted = dict(wholes)
    for name, state in wholes.items():
        holders = state.form.holders
        weight = wholes.get(owner_of(name)) if is_state(name) and holders else None
        if weight is None or weight.form.trainers == holders:
            continue
        if lacking := ranks_of(set(weight.form.trainers) - set(holders)):
            problem = f"it is on {format_ranks(holders)}, but not on {format_ranks(lacking)}"
            noted[name] = state._replace(form=replace(state.form, lacking=lacking, problem=problem))
    return noted


def _fit(given: Sequence[tuple[int, HeldForm]], values: Sequence[int]) -> _Fit:
    if any(each.ignored for _, each in given):
        return WholeForm(ignored=True), []
    for reason, ranks in group_ranks((r, c.unreadable) for r, c in given if c.unreadable).items():
        return WholeForm(problem=f"{reason} ({format_ranks(ranks)})", unreadable=True), []
    specs = group_ranks((rank, (each.shape, each.dtype)) for rank, each in given)
    (shape, dtype), *others = specs
    settings = [each.hyperparameters for _, each in given if each.trained] or [()]
    whole = WholeForm(
        shape,
        dtype,
        holders=ranks_of(rank for rank, _ in given),
        trainers=ranks_of(rank for rank, each in given if each.trained),
        hyperparameters=tuple(set(settings[0]).intersection(*settings)),
    )
    if others:
        seen = [
            f"{d} {list(s)} on {format_ranks(ranks)}" for (s, d), ranks in list(specs.items())[:2]
        ]
        return replace(whole, problem=f"it is {seen[0]}, but {seen[1]}"), []
    holders: dict[Box, list[_Held]] = defaultdict(list)
    for position, (rank, box) in enumerate((r, box) for r, each in given for box in each.boxes):
        holders[box].append(_Held(rank, values[position], position))
    if problem := _gap_or_overlap(shape, holders):
        return replace(whole, problem=problem), []
    having, parts = zip(*_versions(holders), strict=True)
    return replace(whole, versions=having, problem=_disagreement(shape, holders)), list(parts)


def _gap_or_overlap(shape: tuple[int, ...], holders: _Holders) -> str:
    for box, held in holders.items():
        if len({(each.rank, each.value) for each in held}) > len({each.rank for each in held}):
            return f"its pieces overlap: one rank has two different ones at {box}"
    if boxes.tiles(shape, list(holders)):
        return ""
    if pair := boxes.overlapping(list(holders)):
        a, b = (f"{box} on {format_ranks(each.rank for each in holders[box])}" for box in pair)
        return f"its pieces overlap: {a} and {b}"
    elements = sum(box.numel for box in holders)
    return (
        f"its pieces leave a gap: they hold {elements:,} of {Box.all_of(shape).numel:,} elements, "
        f"and no rank has element {list(boxes.first_uncovered(shape, list(holders)))}"
    )


def _disagreement(shape: tuple[int, ...], holders: _Holders) -> str:
    for box, held in holders.items():
        if len({each.value for each in held}) > 1:
            first, *others = group_ranks((each.rank, each.value) for each in held).values()
            where = "" if box.size == shape else f" in {box}"
            rest = format_ranks(rank for ranks in others for rank in ranks)
            return f"its replicas disagree{where}: {format_ranks(first)} against {rest}"
    return ""


def _versions(holders: _Holders) -> Iterator[tuple[Ranks, list[int]]]:
    """Yields each distinct replica's ranks and pieces.

    As in a device mesh, the n-th holders of all boxes are one replica.
    """
    replicas: dict[tuple[int, ...], list[_Held]] = {}
    for n in range(max(map(len, holders.values()), default=1)):
        replica = [held[n % len(held)] for held in holders.values()]
        replicas.setdefault(tuple(each.value for each in replica), replica)
    for replica in list(replicas.values())[:_MAX_VERSIONS]:
        agrees: dict[int, bool] = {}
        for held, wanted in zip(holders.values(), replica, strict=True):
            for rank, value, _ in held:
                agrees[rank] = agrees.get(rank, True) and value == wanted.value
        yield ranks_of(r for r, same in agrees.items() if same), [each.position for each in replica]
