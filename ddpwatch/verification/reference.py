"""The checkpoint that a model is compared with. Unlike a file, a state dict may hold shards."""

import contextlib
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ddpwatch.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from ddpwatch.checkpoints.containers import live_tensor
from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.formats import read_path
from ddpwatch.checkpoints.manifest import Fingerprinted
from ddpwatch.checkpoints.pairing import Pairing, pair_names
from ddpwatch.checkpoints.selection import Positions, state_beside, with_models_among
from ddpwatch.checkpoints.stored import Spec, StoredTensor, Unreadable
from ddpwatch.compat import internals, subclasses
from ddpwatch.core.state_names import owner_of, with_owner
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.verification.loader import PretrainedLoader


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
    """A checkpoint paired with a model's names, and the shard of each tensor that it holds."""

    def __init__(self, source: Source, loader: PretrainedLoader | None) -> None:
        self._opened, self._loader = open_checkpoint(source, _recognise), loader
        self.pairing, self.is_manifest = Pairing(self._opened), self._opened.is_manifest

    @property
    def checkpoint(self) -> Checkpoint:
        return self.pairing.checkpoint

    @property
    def _tensors(self) -> dict[str, StoredTensor]:
        return self.checkpoint.selection.tensors

    def count_matches(self, weights: Sequence[ModelTensor]) -> int:
        """Counts the weights that the checkpoint has, by name and by shape."""
        return _count_matches(pair_names(self._opened, _all_names(weights)), weights)

    def pair_with(self, weights: Sequence[ModelTensor]) -> None:
        """Pairs as `diff` does, after the loader's rules if more weights then match."""
        names, saved = _all_names(weights), self._opened
        saved = saved.with_selection(with_models_among(saved.selection, names))
        loaded = self._loader.as_loaded(saved.selection.tensors, set(names)) if self._loader else ()
        # A file of `state_dict()` has the model's own names, which the loader's rules may spoil.
        pairings = (pair_names(each, names) for each in (saved, *map(saved.with_tensors, loaded)))
        self.pairing = max(pairings, key=lambda pairing: _count_matches(pairing, weights))

    def rename(self, names: Mapping[str, str]) -> None:
        """Pairs each of these keys, and its optimizer state, with the given name in the model."""
        new = {key: self.pairing.as_key(name) for key, name in names.items()}
        tensors = self._tensors.items()
        self._use({with_owner(k, new.get(owner_of(k), owner_of(k))): t for k, t in tensors})

    def add_state(self, positions: Positions) -> None:
        """Adds the optimizer state that was saved beside the model."""
        keys = [[name and self.pairing.as_key(name) for name in each] for each in positions]
        # Hugging Face's Trainer saves the optimizer into a file of its own.
        beside = os.path.join(os.path.expanduser(self.checkpoint.label), "optimizer.pt")
        more = read_path(Path(beside)).entries if os.path.isfile(beside) else []
        self._use(self._tensors | state_beside(self.checkpoint.selection, keys, more))

    def discarded(self, keys: Sequence[str]) -> set[str]:
        return self._loader.discarded(keys) if self._loader else set()

    def other_heads(self, keys: Sequence[str]) -> list[str]:
        """Returns the keys of other tasks' heads. A manifest has none: all it lists is required."""
        loader = None if self.is_manifest else self._loader
        return loader.other_heads(keys, self._opened.names) if loader else []

    def hyperparameters(self, key: str) -> Mapping[str, float]:
        saved = self._tensors.get(key)
        return saved.hyperparameters if isinstance(saved, Fingerprinted) else {}

    def shard(self, key: str) -> ShardSpec:
        """Returns the part of the whole tensor that the checkpoint holds on this rank."""
        shape, live = self.checkpoint[key].spec.shape, self._tensors[key]
        return live.shard if isinstance(live, _Live) and live.shard else ShardSpec.all_of(shape)

    def is_view_of(self, key: str, data: Tensor) -> bool:
        """Tells whether the state dict's tensor would follow every change to `data`."""
        live = self._tensors[key]
        if not isinstance(live, _Live) or not live.data.layout is data.layout is torch.strided:
            return False
        return live.data.device == data.device and live.data.data_ptr() == data.data_ptr() != 0

    def _use(self, tensors: dict[str, StoredTensor]) -> None:
        self.pairing = replace(self.pairing, checkpoint=self.checkpoint.with_tensors(tensors))


def _all_names(weights: Sequence[ModelTensor]) -> list[str]:
    return [name for each in weights for name in each.all_names]


def _count_matches(pairing: Pairing, weights: Sequence[ModelTensor]) -> int:
    tensors = pairing.checkpoint.selection.tensors
    return sum(
        _whole_shape(tensors[key]) == weight.shard.whole
        for weight in weights
        if (key := pairing.key_of(weight.names[0])) and isinstance(weight.shard, ShardSpec)
    )


def _whole_shape(tensor: StoredTensor) -> tuple[int, ...] | None:
    """Returns None for an unreadable tensor, which is an error only if it is compared."""
    if isinstance(tensor, _Live) and tensor.shard:
        return tensor.shard.whole
    with contextlib.suppress(Unusable):
        return tensor.spec.shape
    return None


def _recognise(value: object) -> StoredTensor | None:
    """Describes a tensor of a state dict. Of a DTensor, it takes this rank's shard."""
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
