"""Which of a layout's tensors are compared, and in what order."""

import array
import functools
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from ddpwatch.core.ranks import Group
from ddpwatch.core.records import Coverage, GroupInfo, SyncMechanism, is_auto_ignored
from ddpwatch.core.report import AWAITS_GATHER, FOUND_LOCAL, Kind, Uncompared
from ddpwatch.core.text import token
from ddpwatch.layout import Layout, Replication, SkippedTensor, TensorInfo
from ddpwatch.layout.resolver import NO_REPLICA

_NOT_GATHERED = "sharded, and no gather of it was read"
_NOT_COVERED = "gathered by an optimizer that ddpwatch cannot read"
_EXAMPLES = 3
_MAX_REASONS = 12
_MAX_NAME = 300


def fold(hashes: Iterable[int]) -> int:
    """Returns one hash of a sequence of hashes."""
    return token(array.array("Q", hashes).tobytes())


@dataclass(frozen=True)
class GroupTensors:
    """The entries of one replica group, in an order on which its ranks agree."""

    info: GroupInfo
    positions: list[int]
    links: list[Replication]
    keys: list[str]
    indices: list[int]
    parameters_token: int
    buffers_token: int


@dataclass(frozen=True)
class Totals:
    """How much of the model one rank compares, and what it does not."""

    tensors: int
    nbytes: int
    uncompared: tuple[Uncompared, ...]
    coverage: Coverage


class ComparedTensors:
    """A layout's tensors by replica group, less those that were found to be rank-local."""

    def __init__(self, layout: Layout, auto_ignored: frozenset[str]) -> None:
        self.layout, self.auto_ignored = layout, auto_ignored
        self.parts = list(map(self._part, layout.replica_groups))
        left_out = set(range(len(layout.entries)) if auto_ignored else ())
        left_out.difference_update(*(part.positions for part in self.parts))
        self.rank_local = dict.fromkeys(left_out, FOUND_LOCAL)
        """The reason, by position, for each entry that no group compares."""
        self._totals: tuple[Set[str] | None, Totals] | None = None

    def totals(self, unreadable: Mapping[int, str], gathered: Set[str] | None) -> Totals:
        if unreadable:
            return totals_of(self.layout, {**unreadable, **self.rank_local}, gathered)
        if self._totals is None or self._totals[0] != gathered:
            self._totals = gathered, totals_of(self.layout, self.rank_local, gathered)
        return self._totals[1]

    @functools.cached_property
    def trainable(self) -> list[int]:
        """The positions of the trainable parameters. Empty if most such bytes are not compared."""
        entries = self.layout.entries
        positions = [position for position, entry in enumerate(entries) if entry.trainable]
        unseen = sum(each.whole_bytes for each in self.layout.skipped_tensors if each.trainable)
        unseen += sum(s.tensor.whole_bytes for s in self.layout.lone_shards if s.tensor.trainable)
        return positions if sum(entries[p].whole_bytes for p in positions) > unseen else []

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each of the model's tensors. A shard stands for all of its holders'."""
        layout = self.layout
        found = {each.name: each.nbytes for each in layout.skipped_tensors}
        found |= {each.name: each.nbytes for each in layout.entries if not each.master}
        shards = (each for each in layout.shards if not each.tensor.master)
        found |= {each.tensor.name: each.tensor.nbytes * len(each.holders.ranks) for each in shards}
        return found | dict.fromkeys(layout.outside, 0)

    def _part(self, replicas: Group) -> GroupTensors:
        entries, links = self.layout.entries, {}
        for position, entry in enumerate(entries):
            for link in entry.replications:
                local = is_auto_ignored(entry.name, entry.kind, link.inferred, self.auto_ignored)
                if link.replicas.key == replicas.key and not local:
                    links[position] = link
        # By name, since ranks may differ in their order.
        keys = {position: link.alias or entries[position].name for position, link in links.items()}
        # Declared replicas may go by different names, as an embedding and its tied head do.
        declared = (position for position, link in links.items() if link.sync is SyncMechanism.USER)
        keys |= {p: f"#{number}" for number, p in enumerate(sorted(declared, key=keys.__getitem__))}
        positions = sorted(keys, key=keys.__getitem__)
        indices = (entries[position].optimizer_index for position in positions)
        by_collectives = replicas in self.layout.by_collectives
        lockstep = self.layout.lockstep.issuperset(replicas.ranks)
        return GroupTensors(
            GroupInfo(replicas, by_collectives, len(positions), lockstep),
            positions,
            [links[position] for position in positions],
            [keys[position] for position in positions],
            list(dict.fromkeys(index for index in indices if index is not None)),
            _form(((keys[p], entries[p]) for p in positions), Kind.PARAMETER),
            _form(((keys[p], entries[p]) for p in positions), Kind.BUFFER),
        )


def totals_of(layout: Layout, reasons: Mapping[int, str], gathered: Set[str] | None) -> Totals:
    """`reasons` are by the positions of the entries that are not compared after all.

    `gathered` names the shards whose gathered copies were read. It is None if no pass was seen.
    """
    left_out = [
        *layout.skipped_tensors,
        *(layout.entries[p].skipped(reasons[p]) for p in sorted(reasons)),
    ]
    compared = [entry for position, entry in enumerate(layout.entries) if position not in reasons]
    for shard in (each for each in layout.lone_shards if not each.tensor.master):
        if shard.tensor.name in (gathered or ()):
            compared.append(shard.tensor)
        else:
            unread = AWAITS_GATHER if gathered is None else _NOT_GATHERED
            left_out.append(shard.tensor.skipped(unread if shard.gatherers else NO_REPLICA.reason))
    left_out += (entry.skipped(_NOT_COVERED) for entry in compared if not entry.covered)
    compared = [entry for entry in compared if entry.covered]
    whole = sum(entry.whole_bytes for entry in compared)
    parameters = sum(entry.whole_bytes for entry in compared if entry.kind is Kind.PARAMETER)
    coverage = Coverage(
        whole + sum(skipped.whole_bytes for skipped in left_out),
        whole,
        parameters + sum(skipped.whole_bytes for skipped in left_out if skipped.wanted),
        parameters,
        sum(skipped.whole_bytes for skipped in left_out if skipped.reason == AWAITS_GATHER),
    )
    return Totals(len(compared), sum(e.nbytes for e in compared), by_reason(left_out), coverage)


def _form(entries: Iterable[tuple[str, TensorInfo]], kind: Kind) -> int:
    return token("".join(f"{key!r}{e.shape}{e.dtype}" for key, e in entries if e.kind is kind))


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
