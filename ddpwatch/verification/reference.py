"""The checkpoint as a model is compared with it: unlike a file, a state dict may hold shards."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ddpwatch.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from ddpwatch.checkpoints.errors import CheckpointError, blaming
from ddpwatch.checkpoints.formats import Format
from ddpwatch.checkpoints.live_tensors import live_tensor
from ddpwatch.checkpoints.selection import select_model
from ddpwatch.checkpoints.stored import Spec, StoredTensor, Unreadable
from ddpwatch.checkpoints.tree import find_tensors
from ddpwatch.compat import internals, subclasses
from ddpwatch.layout.shards import ShardSpec, UnknownShardError

_STATE_DICT = "the state dict"


@dataclass(frozen=True, eq=False)
class _Live(StoredTensor):
    """A tensor in memory, or this rank's part of one."""

    data: Tensor
    stored: StoredTensor
    shard: ShardSpec | None

    @property
    def spec(self) -> Spec:
        return self.stored.spec

    @property
    def identity(self) -> Hashable:
        return self.stored.identity

    def load(self) -> Tensor:
        return self.stored.load()


class Reference:
    """A checkpoint, and which shard of each tensor it holds."""

    def __init__(self, source: Source) -> None:
        self._live: dict[str, _Live] = {}
        if not isinstance(source, Mapping):
            self.checkpoint = open_checkpoint(source)
            return
        with blaming(_STATE_DICT):
            selection = select_model(find_tensors(source, _recognise))
        if not selection.tensors:
            raise CheckpointError(f"{_STATE_DICT}: holds no tensors")
        self.checkpoint = Checkpoint(_STATE_DICT, Format.MEMORY, selection)
        self._live = {n: t for n, t in selection.tensors.items() if isinstance(t, _Live)}

    def shard(self, name: str) -> ShardSpec:
        """What `checkpoint.load(name)` gives of the tensor."""
        shape, live = self.checkpoint.spec(name).shape, self._live.get(name)
        return live.shard if live and live.shard else ShardSpec.all_of(shape)

    def is_view_of(self, name: str, data: Tensor) -> bool:
        """Whether the state dict's tensor would follow every change to `data`."""
        live = self._live.get(name)
        if live is None or not live.data.layout is data.layout is torch.strided:
            return False
        return live.data.device == data.device and live.data.data_ptr() == data.data_ptr() != 0


def _recognise(value: object) -> StoredTensor | None:
    if not isinstance(value, Tensor):
        return None
    data, shard = value, None
    if (spread := internals.mesh_placement(value)) is not None:
        data = internals.local_tensor(value)
        try:
            shard = ShardSpec.of(spread, data.shape)
        except UnknownShardError as error:
            return Unreadable(str(error))
    stored = live_tensor(data)
    return stored and _Live(subclasses.without_wrapper(data), stored, shard)
