"""The DTensors and ShardedTensors in a file that one rank wrote with torch.save."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.inert_pickle import InertObject, sizes
from ddpwatch.checkpoints.stored import ONE_SHARD, Spec, StoredTensor, Strided, Unreadable
from ddpwatch.core.boxes import Box
from ddpwatch.layout.shards import AxisCut, ShardSpec, UnknownShardError

Reader = Callable[[object], StoredTensor | None]
Parts = list[tuple[Box, Strided]]


@dataclass(frozen=True)
class RankShard(Unreadable):
    """One rank's part of a tensor. It can be read only together with the other ranks' parts."""

    whole: Spec
    coordinate: tuple[int, ...]
    """The rank's, in a DTensor's mesh."""
    parts: Callable[[Sequence[int]], Parts]
    """Takes the shape of that mesh, which each torch release pickles in another way."""


def saved_dtensor(whole: Spec, state: Any, read: Reader) -> StoredTensor:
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
    try:
        shard = ShardSpec.after(cuts, whole, local.shape)
    except UnknownShardError:
        raise Unusable("its shards do not add up; is a rank's file missing?") from None
    positions = torch.empty_strided(local.shape, local.strides, device="meta")
    for box, view in shard.boxes(positions):
        offset = local.offset + int(view.storage_offset())
        yield box, Strided(local.blob, local.dtype, offset, box.size, local.strides)
