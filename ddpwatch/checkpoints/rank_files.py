"""Joins the files that the ranks of a sharded job each wrote with torch.save."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ddpwatch.checkpoints.chunked import Chunk, from_chunks
from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.rank_shards import RankShard
from ddpwatch.checkpoints.stored import KeyedTensor, Spec, StoredTensor, Unreadable, split_blocks
from ddpwatch.core.boxes import Box

_NUMBER = re.compile(r"(\d+)")
_NO_WEIGHTS = re.compile("optim|extra_state")

Copies = Mapping[str, StoredTensor]
"""By the name of the file."""


def numbered_alike(names: Sequence[str]) -> list[str]:
    """The names, if they differ in one number alone. Files of training state are left out."""
    names = [name for name in names if not _NO_WEIGHTS.search(name)]
    parts = [_NUMBER.split(name) for name in names]
    if len({tuple(each[::2]) for each in parts}) != 1:
        return []
    varying = sum(len(set(column)) > 1 for column in zip(*parts, strict=True))
    return names if varying == 1 else []


def join_ranks(files: Mapping[str, Sequence[KeyedTensor]]) -> list[KeyedTensor]:
    firsts: dict[tuple[str, ...], KeyedTensor] = {}
    copies: dict[tuple[str, ...], dict[str, StoredTensor]] = defaultdict(dict)
    for file, entries in files.items():
        for entry in entries:
            firsts.setdefault(entry.path, entry)
            if entry.tensor:
                copies[entry.path][file] = entry.tensor
    return [
        replace(entry, tensor=_joined(copies[path])) if copies[path] else entry
        for path, entry in firsts.items()
    ]


def _joined(copies: Copies) -> StoredTensor:
    shards = {file: each for file, each in copies.items() if isinstance(each, RankShard)}
    # A tensor with one row lies whole on the first rank, and the others have empty shards.
    if whole := {file: each for file, each in copies.items() if file not in shards}:
        return _Replicated(whole)
    spec = next(iter(shards.values())).whole
    if any(shard.whole != spec for shard in shards.values()):
        return Unreadable("has another shape or dtype in each rank's file")
    coordinates = filter(None, (shard.coordinate for shard in shards.values()))
    mesh = [max(axis) + 1 for axis in zip(*coordinates, strict=False)]
    by_box: dict[Box, dict[str, StoredTensor]] = defaultdict(dict)
    try:
        for file, shard in shards.items():
            for box, part in shard.parts(mesh):
                by_box[box][file] = part
    except Unusable as error:
        return Unreadable(str(error))
    parts = {box: _Replicated(each) for box, each in by_box.items()}
    source = tuple(part.identity for part in parts.values())
    return from_chunks(spec, (Chunk.of(*pair) for pair in parts.items()), source)


@dataclass(frozen=True)
class _Replicated(StoredTensor):
    """A tensor, or a part of one, that several files hold. They must agree."""

    copies: Copies

    @property
    def spec(self) -> Spec:
        return self._first.spec

    @property
    def identity(self) -> Hashable:
        return self._first.identity

    def load(self) -> torch.Tensor:
        (first, _), *others = self.copies.items()
        tensor = self._first.load()
        for file, other in others:
            if other.spec != self.spec or not _same_bits(tensor, other.load()):
                raise Unusable(f"its replicas disagree: {first} and {file} hold different values")
        return tensor

    @property
    def _first(self) -> StoredTensor:
        return next(iter(self.copies.values()))


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    pairs = zip(split_blocks(a.to_dense()), split_blocks(b.to_dense()), strict=True)
    return all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in pairs)
