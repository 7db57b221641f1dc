"""Joins the DTensors and ShardedTensors that each rank of a job wrote with torch.save."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ddpwatch.checkpoints.differences import same_bits
from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.inert_pickle import InertObject, sizes
from ddpwatch.checkpoints.stored import (
    ONE_SHARD,
    Chunk,
    Computed,
    KeyedTensor,
    Spec,
    StoredTensor,
    Strided,
    Unreadable,
    from_chunks,
)
from ddpwatch.core.boxes import Box
from ddpwatch.layout.shards import AxisCut, ShardSpec, UnknownShardError

Reader = Callable[[object], StoredTensor | None]
Parts = list[tuple[Box, Strided]]

_NUMBER = re.compile(r"(\d+)")
_TRAINING_STATE = re.compile("optim|extra_state")

Copies = Mapping[str, StoredTensor]
"""A tensor as each file has it, by the file's name."""


@dataclass(frozen=True)
class RankShard(Unreadable):
    """One rank's part of a tensor. It can be read only together with the other ranks' parts."""

    whole: Spec
    coordinate: tuple[int, ...]
    """The rank's coordinate in a DTensor's mesh."""
    parts: Callable[[Sequence[int]], Parts]
    """Lists its pieces, given the mesh's shape, which each torch release pickles differently."""


def saved_dtensor(whole: Spec, state: Any, read: Reader) -> StoredTensor:
    """Returns the tensor if this rank saved all of it, and otherwise the rank's shard."""
    attributes = InertObject("DTensor", state=state).attributes
    spec, local = attributes["_spec"].attributes, read(attributes["_local_tensor"])
    placements, reason = spec["placements"], ONE_SHARD.format(kind="DTensor")
    if not isinstance(local, Strided) or any("Partial" in each.name for each in placements):
        return Unreadable(reason)
    if local.shape == whole.shape:
        return local
    coordinate = tuple(spec["mesh"].attributes["_coordinate_on_dim"] or ())

    def parts(mesh: Sequence[int]) -> Parts:
        cuts = [
            AxisCut(each.attributes["dim"], each.attributes.get("split_factor", 1), ranks, own)
            for each, ranks, own in zip(placements, mesh, coordinate, strict=False)
            if "Shard" in each.name
        ]
        return list(_placed(local, cuts, whole.shape)) if coordinate else []

    return RankShard(reason, whole, coordinate, parts)


def saved_sharded_tensor(whole: Spec, state: Any, read: Reader) -> StoredTensor:
    reason, parts = ONE_SHARD.format(kind="ShardedTensor"), []
    for shard in state[0]:
        if not isinstance(local := read(shard.attributes["tensor"]), Strided):
            return Unreadable(reason)
        offset = sizes(shard.attributes["metadata"].attributes["shard_offsets"])
        parts.append((Box(offset, local.shape), local))
    if len(parts) == 1 and parts[0][1].shape == whole.shape:
        return parts[0][1]
    return RankShard(reason, whole, (), lambda _: parts)


def _placed(
    local: Strided, cuts: Sequence[AxisCut], whole: tuple[int, ...]
) -> Iterator[tuple[Box, Strided]]:
    """Yields each piece of a rank's local tensor, with its place in the whole."""
    try:
        shard = ShardSpec.after(cuts, whole, local.shape)
    except UnknownShardError:
        raise Unusable("its shards do not add up; is a rank's file missing?") from None
    positions = torch.empty_strided(local.shape, local.strides, device="meta")
    for box, view in shard.boxes(positions):
        offset = local.offset + int(view.storage_offset())
        yield box, Strided(local.blob, local.dtype, offset, box.size, local.strides)


def numbered_alike(names: Sequence[str]) -> list[str]:
    """Returns the names, except those of training state, if they differ in one number alone."""
    names = [name for name in names if not _TRAINING_STATE.search(name)]
    parts = [_NUMBER.split(name) for name in names]
    if len({tuple(each[::2]) for each in parts}) != 1:
        return []
    varying = sum(len(set(column)) > 1 for column in zip(*parts, strict=True))
    return names if varying == 1 else []


def join_ranks(files: Mapping[str, Sequence[KeyedTensor]]) -> list[KeyedTensor]:
    """Makes one list of whole tensors from the entries of each rank's file."""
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
            if not same_bits(Computed(self.spec, lambda: tensor), other):
                raise Unusable(f"its replicas disagree: {first} and {file} hold different values")
        return tensor

    @property
    def _first(self) -> StoredTensor:
        return next(iter(self.copies.values()))
