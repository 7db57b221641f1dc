"""The checkpoint as a model is compared with it: unlike a file, a state dict may hold shards."""

import contextlib
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ddpwatch.checkpoints.checkpoint import Checkpoint, Source, read_source
from ddpwatch.checkpoints.errors import CheckpointError, Unusable, blaming
from ddpwatch.checkpoints.experts import FusedExperts
from ddpwatch.checkpoints.formats import Contents, Format, read_path
from ddpwatch.checkpoints.live_tensors import live_tensor
from ddpwatch.checkpoints.manifest import Fingerprinted, is_manifest
from ddpwatch.checkpoints.optimizer_state import Positions, state_beside
from ddpwatch.checkpoints.peft_names import SavedAdapter
from ddpwatch.checkpoints.prefixes import holder_prefix
from ddpwatch.checkpoints.selection import models_among, select_model, with_models
from ddpwatch.checkpoints.spelling import respell
from ddpwatch.checkpoints.stored import Spec, StoredTensor, Unreadable
from ddpwatch.checkpoints.tree import find_tensors
from ddpwatch.compat import internals, subclasses
from ddpwatch.core.state_names import owner_of, with_owner
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import ShardSpec, UnknownShardError
from ddpwatch.verification.loader import PretrainedLoader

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
    """A checkpoint under a model's names, and which shard of each tensor it holds."""

    def __init__(self, source: Source, loader: PretrainedLoader | None) -> None:
        if isinstance(source, Mapping) and not is_manifest(source):
            with blaming(label := _STATE_DICT):
                contents = Contents(Format.MEMORY, find_tensors(source, _recognise))
        else:
            label, contents = read_source(source)
        self._selection = select_model(contents.entries)
        if not self._selection.tensors:
            raise CheckpointError(f"{label}: holds no tensors")
        self.checkpoint = Checkpoint(label, contents.format, self._selection)
        self.is_manifest, self.ignored = contents.format is Format.MANIFEST, set(contents.ignored)
        self.adapter: SavedAdapter | None = None
        self.split: Mapping[str, FusedExperts] = {}
        self._ours = self._theirs = ""
        self._loader, self._saved_names = loader, self.checkpoint.names

    @property
    def _tensors(self) -> dict[str, StoredTensor]:
        return self._selection.tensors

    def count_matches(self, weights: Sequence[ModelTensor]) -> int:
        """How many of them it has, by name and by shape. Call it before `follow`."""
        self._find_prefixes([name for each in weights for name in each.all_names])
        return self._count_matches(weights)

    def follow(self, weights: Sequence[ModelTensor]) -> None:
        """Undoes what a trainer or a library did to the names of these weights on saving."""
        own = [name for each in weights for name in each.all_names]
        self._selection = with_models(self._selection, models_among(self._selection, own))
        saved = self._tensors
        readings = [saved, *(self._loader.readings(saved, set(own)) if self._loader else ())]

        def matches_of(reading: dict[str, StoredTensor]) -> int:
            self._respell(reading, own)
            return self._count_matches(weights)

        # A file of `state_dict()` has the model's own names, which the loader's rules may spoil.
        self._respell(max(readings, key=matches_of) if self._loader else saved, own)

    def rename(self, names: Mapping[str, str]) -> None:
        """Gives these keys, and their optimizer state, the names of these tensors of the model."""
        new = {key: self.spelled(name) for key, name in names.items()}
        tensors = self._tensors.items()
        self._use({with_owner(k, new.get(owner_of(k), owner_of(k))): t for k, t in tensors})

    def discarded(self, keys: Sequence[str]) -> set[str]:
        return self._loader.discarded(keys) if self._loader else set()

    def other_heads(self, keys: Sequence[str]) -> list[str]:
        """A model must have all that a manifest lists."""
        loader = None if self.is_manifest else self._loader
        return loader.other_heads(keys, self._saved_names) if loader else []

    def hyperparameters(self, key: str) -> Mapping[str, float]:
        saved = self._tensors.get(key)
        return saved.hyperparameters if isinstance(saved, Fingerprinted) else {}

    def add_state(self, positions: Positions) -> None:
        spelled = [[name and self.spelled(name) for name in each] for each in positions]
        # Hugging Face's Trainer saves the optimizer into a file of its own.
        beside = os.path.join(os.path.expanduser(self.checkpoint.label), "optimizer.pt")
        more = read_path(Path(beside)).entries if os.path.isfile(beside) else []
        self._use(self._tensors | state_beside(self._selection, spelled, more))

    def spelled(self, name: str) -> str:
        """What the checkpoint would call the model's tensor. Either may have a trainer's prefix."""
        return with_owner(name, self._theirs + owner_of(name).removeprefix(self._ours))

    def as_in_model(self, key: str) -> str:
        return with_owner(key, self._ours + owner_of(key).removeprefix(self._theirs))

    def key_of(self, name: str) -> str | None:
        keys = (self.spelled(name), name) if self._theirs else (self.spelled(name),)
        return next((key for key in keys if key in self._tensors), None)

    def shard(self, name: str) -> ShardSpec:
        """What `checkpoint.load(name)` gives of the tensor."""
        shape, live = self.checkpoint.spec(name).shape, self._tensors[name]
        return live.shard if isinstance(live, _Live) and live.shard else ShardSpec.all_of(shape)

    def is_view_of(self, name: str, data: Tensor) -> bool:
        """Whether the state dict's tensor would follow every change to `data`."""
        live = self._tensors[name]
        if not isinstance(live, _Live) or not live.data.layout is data.layout is torch.strided:
            return False
        return live.data.device == data.device and live.data.data_ptr() == data.data_ptr() != 0

    def _count_matches(self, weights: Sequence[ModelTensor]) -> int:
        saved = ((self._tensors.get(self.key_of(w.names[0]) or ""), w.shard) for w in weights)
        return sum(_whole_shape(t) == s.whole for t, s in saved if t and isinstance(s, ShardSpec))

    def _respell(self, saved: dict[str, StoredTensor], own: Sequence[str]) -> None:
        self._use(saved)
        self._find_prefixes(own)
        with blaming(self.checkpoint.label):
            found = respell(saved, set(map(self.spelled, own)), self.checkpoint.label)
        self.adapter, self.split = found.adapter, found.split
        self._use(found.tensors)

    def _find_prefixes(self, own: Sequence[str]) -> None:
        self._theirs = holder_prefix(self._tensors, own)
        self._ours = "" if self._theirs else holder_prefix(own, self._tensors)

    def _use(self, tensors: dict[str, StoredTensor]) -> None:
        self._selection = replace(self._selection, tensors=tensors)
        self.checkpoint = Checkpoint(self.checkpoint.label, self.checkpoint.format, self._selection)


def _whole_shape(tensor: StoredTensor) -> tuple[int, ...] | None:
    """A tensor that cannot be read is an error only if it is to be compared."""
    if isinstance(tensor, _Live) and tensor.shard:
        return tensor.shard.whole
    with contextlib.suppress(Unusable):
        return tensor.spec.shape
    return None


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
