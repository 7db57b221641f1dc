"""Which of a layout's tensors are compared, and in what order."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.records import GroupInfo, SyncMechanism, is_auto_ignored
from ddpwatch.core.report import FOUND_LOCAL, Kind, Uncompared
from ddpwatch.layout import Layout, Replication, SkippedTensor, TensorInfo

_EXAMPLES = 3
_MAX_REASONS = 12
_MAX_NAME = 300


def token(data: bytes | str, size: int = 8) -> int:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(data, digest_size=size).digest(), "little")


@dataclass(frozen=True)
class GroupTensors:
    """The entries of one replica group, in an order on which its ranks agree."""

    group_info: GroupInfo
    positions: list[int]
    links: list[Replication]
    keys: list[str]
    slots: list[int]
    parameters_token: int
    buffers_token: int


class ComparedTensors:
    """A layout's tensors by replica group, less those that were found to be rank-local."""

    def __init__(self, layout: Layout, auto_ignored: frozenset[str]) -> None:
        self.layout, self.auto_ignored = layout, auto_ignored
        self.parts = list(map(self._part, layout.replica_groups))
        self.positions = frozenset(p for part in self.parts for p in part.positions)

    def coverage(self, unreadable: Mapping[int, str]) -> tuple[int, int, tuple[Uncompared, ...]]:
        """The tensors and bytes that are compared, and what is not."""
        return self._coverage(unreadable) if unreadable else self._full_coverage

    @functools.cached_property
    def _full_coverage(self) -> tuple[int, int, tuple[Uncompared, ...]]:
        return self._coverage({})

    def _coverage(self, unreadable: Mapping[int, str]) -> tuple[int, int, tuple[Uncompared, ...]]:
        left_out, compared = list(self.layout.skipped_tensors), []
        for position, entry in enumerate(self.layout.entries):
            if position not in self.positions:
                left_out.append(SkippedTensor(entry.name, entry.nbytes, FOUND_LOCAL))
            elif position in unreadable:
                left_out.append(SkippedTensor(entry.name, entry.nbytes, unreadable[position]))
            else:
                compared.append(entry.nbytes)
        return len(compared), sum(compared), by_reason(left_out)

    def _part(self, replicas: ReplicaGroup) -> GroupTensors:
        entries, numbers, keyed = self.layout.entries, itertools.count(), []
        for position, link in self.layout.replica_groups[replicas]:
            entry = entries[position]
            if not is_auto_ignored(entry.name, entry.kind, link.inferred, self.auto_ignored):
                # Declared replicas may go by different names, as an embedding and its tied head do.
                key = f"#{next(numbers)}" if link.sync is SyncMechanism.USER else entry.name
                keyed.append((key, position, link))
        keyed.sort(key=lambda item: item[0])
        chosen = [(key, entries[position]) for key, position, _ in keyed]
        by_collectives = replicas in self.layout.by_collectives
        return GroupTensors(
            GroupInfo(replicas.key, replicas.ranks, by_collectives, len(keyed)),
            [position for _, position, _ in keyed],
            [link for *_, link in keyed],
            [key for key, *_ in keyed],
            list(dict.fromkeys(entry.slot for _, entry in chosen if entry.slot is not None)),
            _form(chosen, Kind.PARAMETER),
            _form(chosen, Kind.BUFFER),
        )


def _form(entries: list[tuple[str, TensorInfo]], kind: Kind) -> int:
    return token(repr([(key, e.shape, e.dtype) for key, e in entries if e.kind is kind]), 4)


def by_reason(skipped_tensors: Iterable[SkippedTensor]) -> tuple[Uncompared, ...]:
    groups: dict[str, list[SkippedTensor]] = {}
    for skipped in skipped_tensors:
        known = skipped.reason in groups or len(groups) < _MAX_REASONS
        groups.setdefault(skipped.reason if known else "other reasons", []).append(skipped)
    return tuple(
        Uncompared(
            reason,
            len(group),
            sum(skipped.nbytes for skipped in group),
            tuple(skipped.name[:_MAX_NAME] for skipped in group[:_EXAMPLES]),
        )
        for reason, group in groups.items()
    )
