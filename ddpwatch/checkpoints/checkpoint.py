"""A checkpoint's weights by name, whatever its format."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from ddpwatch.checkpoints.errors import CheckpointError, blaming
from ddpwatch.checkpoints.formats import Contents, Format, read_path
from ddpwatch.checkpoints.live_tensors import live_tensor
from ddpwatch.checkpoints.manifest import Fingerprinted, Manifest, is_manifest, label_of
from ddpwatch.checkpoints.placeholders import without_placeholders
from ddpwatch.checkpoints.selection import ModelSelection, select_model
from ddpwatch.checkpoints.stored import Spec
from ddpwatch.checkpoints.tree import find_tensors
from ddpwatch.core.fingerprint import Fingerprint

Source = str | os.PathLike[str] | Mapping[str, object]


class Checkpoint:
    """Tensors by bare name. Values are read when asked for, and never kept."""

    def __init__(self, label: str, format: Format, selection: ModelSelection) -> None:
        self.label = label
        self.format = format
        self.key = selection.key
        self.beside = selection.beside
        self.names: Sequence[str] = tuple(selection.tensors)
        self._tensors = dict(selection.tensors)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of a state dict's tensors. No file stays open between reads."""
        self._tensors.clear()
        self.beside = ()

    def load(self, name: str) -> torch.Tensor:
        """The whole tensor, on the CPU. A quantised one comes dequantised, a sparse one sparse.

        It may be strided, and may share memory with a state dict that was given in memory.
        """
        tensor = self._tensors[name]
        with self._blaming(name):
            return tensor.load()

    def blocks(self, name: str) -> Iterator[torch.Tensor]:
        """The values in row-major order, as flat tensors of bounded size."""
        tensor = self._tensors[name]
        with self._blaming(name):
            yield from tensor.blocks()

    def spec(self, name: str) -> Spec:
        """The dtype and shape, without reading any values."""
        tensor = self._tensors[name]
        with self._blaming(name):
            return tensor.spec

    def recorded(self, name: str) -> Fingerprint | None:
        """What a manifest has in place of the values."""
        tensor = self._tensors[name]
        return tensor.fingerprint if isinstance(tensor, Fingerprinted) else None

    def fingerprint(self, name: str, dtype: str | None = None) -> Fingerprint:
        """Of the whole tensor, cast to `dtype`. Only this method needs the kernels."""
        from ddpwatch.fingerprints import fingerprint, pieces

        spec = self.spec(name)
        if recorded := self.recorded(name):
            return recorded
        with self._blaming(name):
            if spec.sparse or spec.quantised:
                tensor = self.load(name)
                return fingerprint([tensor.to(getattr(torch, dtype)) if dtype else tensor])[0]
            target = getattr(torch, dtype or spec.dtype)
            return pieces.read_stream(self.blocks(name), spec.numel, target)

    def identity(self, name: str) -> Hashable:
        """Equal for names that were saved as one tensor."""
        return self._tensors[name].identity

    def _blaming(self, name: str) -> AbstractContextManager[None]:
        return blaming(f"{self.label}: {name}")


def open_checkpoint(source: Source) -> Checkpoint:
    """Opens a file, a folder or a state dict. Runs no code from it and starts no collective."""
    label, contents = read_source(source)
    return Checkpoint(label, contents.format, select_model(contents.entries))


def read_source(source: Source) -> tuple[str, Contents]:
    if is_manifest(source):
        manifest = source if isinstance(source, Manifest) else Manifest.from_dict(cast(Any, source))
        return label_of(manifest), Contents.of_manifest(manifest)
    if isinstance(source, Mapping):
        with blaming(label := "the state dict"):
            contents = Contents(Format.MEMORY, find_tensors(source, live_tensor))
    elif isinstance(source, str | os.PathLike):
        if not (label := os.fspath(source)):
            raise CheckpointError("the checkpoint's path is empty")
        if "://" in label and not os.path.exists(label):
            raise CheckpointError(f"{label}: a URL; download the checkpoint first")
        contents = read_path(Path(os.path.expanduser(label)))
        contents = replace(contents, entries=without_placeholders(contents.entries))
    else:
        raise CheckpointError(f"expected a path or a state dict, not a {type(source).__name__}")
    if not any(entry.tensor and entry.persistent for entry in contents.entries):
        arrays = any(entry.tensor is None for entry in contents.entries)
        others = ", only NumPy arrays" if arrays else ""
        raise CheckpointError(f"{label}: holds no tensors{others}")
    return label, contents
