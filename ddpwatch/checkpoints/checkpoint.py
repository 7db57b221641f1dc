"""A checkpoint's tensors by name, whatever its format."""

import os
from collections.abc import Callable, Collection, Hashable, Iterator, KeysView, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from ddpwatch.checkpoints.containers import find_tensors, live_tensor
from ddpwatch.checkpoints.errors import CheckpointError, prefix_errors
from ddpwatch.checkpoints.formats import (
    Contents,
    Format,
    read_optimizer_files,
    read_path,
    without_placeholders,
)
from ddpwatch.checkpoints.manifest import Manifest, is_manifest, label_of, record_of
from ddpwatch.checkpoints.selection import Selection, select_key, select_model
from ddpwatch.checkpoints.stored import KeyedTensor, Spec, StoredTensor
from ddpwatch.core.fingerprint import Fingerprint

Source = str | os.PathLike[str] | Mapping[str, object]
_LISTED_KEYS = 6


@dataclass(frozen=True)
class Checkpoint:
    """The selected tensors of a checkpoint. It keeps no values, and no file open."""

    label: str
    """The path, or what messages call a checkpoint in memory."""
    contents: Contents
    selection: Selection
    adapter: str | None = None
    """The name of the PEFT adapter that it holds, once pairing has recognised one."""

    def __getitem__(self, name: str) -> StoredTensor:
        """Returns the tensor. Any failure to read it is a CheckpointError that names it."""
        return _Labelled(self.selection.tensors[name], f"{self.label}: {name}")

    @property
    def names(self) -> KeysView[str]:
        return self.selection.tensors.keys()

    @property
    def is_manifest(self) -> bool:
        return self.contents.format is Format.MANIFEST

    @property
    def saved_during(self) -> str | None:
        """The fault that was in force when it was saved, if its manifest records one."""
        return self.contents.save.fault if self.contents.save else None

    def optimizer_entries(self) -> list[KeyedTensor]:
        """Lists the optimizer's state that lies in files of its own in the checkpoint's folder."""
        in_memory = self.contents.format in (Format.MEMORY, Format.MANIFEST)
        return [] if in_memory else read_optimizer_files(Path(os.path.expanduser(self.label)))

    def with_selection(self, selection: Selection) -> "Checkpoint":
        return replace(self, selection=selection)

    def with_tensors(self, tensors: dict[str, StoredTensor]) -> "Checkpoint":
        return self.with_selection(replace(self.selection, tensors=tensors))

    def under_key(self, key: str, advice: str = "") -> "Checkpoint":
        """Selects what lies under a `--key`. The empty key leaves the model selected."""
        if not (key := key.removesuffix(".")):
            return self
        entries = self.contents.entries
        if not (selection := select_key(entries, key)).tensors:
            tops = list(dict.fromkeys(entry.dotted.partition(".")[0] for entry in entries))
            known = ", ".join(tops[:_LISTED_KEYS]) + (", ..." if tops[_LISTED_KEYS:] else "")
            raise CheckpointError(
                f"{self.label}: no tensors under the key {key} (it has {known}){advice}"
            )
        return self.with_selection(selection)

    def unpaired(self, paired: Collection[str]) -> dict[str, str | None]:
        """Maps each name outside `paired` to the one inside that it is tied to, or to None."""
        by_identity = {self[name].identity: name for name in paired}
        rest = (name for name in self.names if name not in paired)
        return {name: by_identity.get(self[name].identity) for name in rest}


def open_checkpoint(
    source: Source, recognise: Callable[[object], StoredTensor | None] = live_tensor
) -> Checkpoint:
    """Opens a file, a folder, a manifest or a state dict, and selects the model in it.

    It runs no code from the source, and starts no collective. `recognise` picks out the tensors of
    a state dict.
    """
    if is_manifest(source):
        manifest = source if isinstance(source, Manifest) else Manifest.from_dict(cast(Any, source))
        label, contents = label_of(manifest), Contents.of_manifest(manifest)
    elif isinstance(source, Mapping):
        with prefix_errors(label := "the state dict"):
            contents = Contents(Format.MEMORY, find_tensors(source, recognise))
    elif isinstance(source, str | os.PathLike):
        if not (label := os.fspath(source)):
            raise CheckpointError("the checkpoint's path is empty")
        if "://" in label and not os.path.exists(label):
            raise CheckpointError(f"{label}: a URL; download the checkpoint first")
        contents = read_path(path := Path(os.path.expanduser(label)))
        contents = replace(contents, entries=without_placeholders(contents.entries))
        if contents.format is not Format.MANIFEST:
            contents = replace(contents, save=record_of(path))
    else:
        raise CheckpointError(f"expected a path or a state dict, not a {type(source).__name__}")
    if not any(entry.tensor and entry.persistent for entry in contents.entries):
        arrays = any(entry.tensor is None for entry in contents.entries)
        others = ", only NumPy arrays" if arrays else ""
        raise CheckpointError(f"{label}: holds no tensors{others}")
    return Checkpoint(label, contents, select_model(contents.entries))


@dataclass(frozen=True)
class _Labelled(StoredTensor):
    """A tensor whose errors begin with the checkpoint's path and the tensor's name."""

    tensor: StoredTensor
    label: str

    @property
    def spec(self) -> Spec:
        with prefix_errors(self.label):
            return self.tensor.spec

    @property
    def identity(self) -> Hashable:
        return self.tensor.identity

    @property
    def has_values(self) -> bool:
        return self.tensor.has_values

    def load(self) -> torch.Tensor:
        with prefix_errors(self.label):
            return self.tensor.load()

    def blocks(self) -> Iterator[torch.Tensor]:
        with prefix_errors(self.label):
            yield from self.tensor.blocks()

    def read_fingerprint(self, dtype: str | None = None) -> Fingerprint:
        with prefix_errors(self.label):
            return self.tensor.read_fingerprint(dtype)
