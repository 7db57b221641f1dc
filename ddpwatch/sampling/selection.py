"""The part of a layout that is compared, once the judge's excuses are taken off."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ddpwatch.core.ranks import Replicas
from ddpwatch.core.records import Keeper, Membership, is_excused
from ddpwatch.core.report import FOUND_LOCAL, Kind, Uncompared
from ddpwatch.layout import Entry, Layout, Link, Omission

_EXAMPLES = 3
_MAX_REASONS = 12
_MAX_NAME = 300


def token(data: bytes | str, size: int = 8) -> int:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(data, digest_size=size).digest(), "little")


@dataclass(frozen=True)
class Part:
    """The entries of one replica set, in an order on which its ranks agree."""

    membership: Membership
    positions: list[int]
    links: list[Link]
    keys: list[str]
    slots: list[int]
    parameters_token: int
    buffers_token: int


class Selection:
    def __init__(self, layout: Layout, excused: frozenset[str]) -> None:
        self.layout, self.excused = layout, excused
        self.parts = [self._part(replicas, pairs) for replicas, pairs in layout.sets.items()]
        self.positions = frozenset(p for part in self.parts for p in part.positions)

    def coverage(self, unreadable: Mapping[int, str]) -> tuple[int, int, tuple[Uncompared, ...]]:
        """The tensors and bytes that are compared, and what is not."""
        return self._coverage(unreadable) if unreadable else self._full_coverage

    @functools.cached_property
    def _full_coverage(self) -> tuple[int, int, tuple[Uncompared, ...]]:
        return self._coverage({})

    def _coverage(self, unreadable: Mapping[int, str]) -> tuple[int, int, tuple[Uncompared, ...]]:
        omissions, compared = list(self.layout.omissions), []
        for position, entry in enumerate(self.layout.entries):
            if position not in self.positions:
                omissions.append(Omission(entry.name, entry.nbytes, FOUND_LOCAL))
            elif position in unreadable:
                omissions.append(Omission(entry.name, entry.nbytes, unreadable[position]))
            else:
                compared.append(entry.nbytes)
        return len(compared), sum(compared), by_reason(omissions)

    def _part(self, replicas: Replicas, pairs: list[tuple[int, Link]]) -> Part:
        entries = self.layout.entries
        # Declared replicas may go by different names, as an embedding and its tied head do.
        numbers = itertools.count()
        keyed = [
            (f"#{next(numbers)}" if link.keeper is Keeper.USER else entries[p].name, p, link)
            for p, link in pairs
            if not is_excused(entries[p].name, entries[p].kind, link.inferred, self.excused)
        ]
        keyed.sort(key=lambda item: item[0])
        chosen = [(key, entries[position]) for key, position, _ in keyed]
        return Part(
            Membership(replicas.key, replicas.ranks, replicas in self.layout.clocked, len(keyed)),
            [position for _, position, _ in keyed],
            [link for *_, link in keyed],
            [key for key, *_ in keyed],
            list(dict.fromkeys(entry.slot for _, entry in chosen if entry.slot is not None)),
            _form(chosen, Kind.PARAMETER),
            _form(chosen, Kind.BUFFER),
        )


def _form(entries: list[tuple[str, Entry]], kind: Kind) -> int:
    return token(repr([(key, e.shape, e.dtype) for key, e in entries if e.kind is kind]), 4)


def by_reason(omissions: Iterable[Omission]) -> tuple[Uncompared, ...]:
    groups: dict[str, list[Omission]] = {}
    for omission in omissions:
        known = omission.reason in groups or len(groups) < _MAX_REASONS
        groups.setdefault(omission.reason if known else "other reasons", []).append(omission)
    return tuple(
        Uncompared(
            reason,
            len(group),
            sum(omission.nbytes for omission in group),
            tuple(omission.name[:_MAX_NAME] for omission in group[:_EXAMPLES]),
        )
        for reason, group in groups.items()
    )
