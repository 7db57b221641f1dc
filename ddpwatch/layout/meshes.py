"""Replica groups from device meshes, as sets of ranks, since meshes overlap."""

from collections.abc import Iterable
from typing import Any

from ddpwatch.core.ranks import ReplicaGroup, replicas_of


class MeshView:
    """A device mesh, seen from one of its ranks."""

    def __init__(self, mesh: Any, rank: int) -> None:
        self._table = mesh.mesh
        self.ranks = frozenset(self._table.flatten().tolist())
        self._rank = rank
        self._place = (self._table == rank).nonzero()[0].tolist() if rank in self.ranks else None
        self._spans: dict[tuple[int, ...], ReplicaGroup] = {}
        self._across: dict[frozenset[int], ReplicaGroup] = {}

    def along(self, axes: Iterable[int]) -> ReplicaGroup:
        """The ranks that differ from this one only on these axes."""
        axes = tuple(axes)
        if axes not in self._spans:
            ranks = [self._rank]
            if self._place is not None:
                index = tuple(slice(None) if a in axes else i for a, i in enumerate(self._place))
                ranks = self._table[index].flatten().tolist()
            self._spans[axes] = replicas_of(ranks)
        return self._spans[axes]

    def across(self, covered: frozenset[int]) -> ReplicaGroup:
        """The ranks along every axis on which no other rank of `covered` lies."""
        if covered not in self._across:
            axes = range(self._table.ndim)
            self._across[covered] = self.along(
                a for a in axes if len(covered.intersection(self.along([a]).ranks)) <= 1
            )
        return self._across[covered]
