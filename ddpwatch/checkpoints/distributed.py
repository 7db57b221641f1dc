"""Folders of torch.distributed.checkpoint, read without a process group.

`.metadata` lists each tensor's chunks. A chunk is a torch.save archive inside a `.distcp` file.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ddpwatch.checkpoints.errors import Unusable, blaming
from ddpwatch.checkpoints.folders import listed_file
from ddpwatch.checkpoints.inert_pickle import InertObject, parse_pickle
from ddpwatch.checkpoints.pickled_tensors import sizes
from ddpwatch.checkpoints.regions import Region
from ddpwatch.checkpoints.stored import KeyedTensor, Spec, StoredTensor, Unreadable
from ddpwatch.checkpoints.torch_save import ZIP_MAGIC, read_zip


@dataclass(frozen=True)
class _Chunk:
    """The part of a tensor that one rank saved."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    archive: Region

    def open(self, dtype: str) -> StoredTensor:
        (entry,) = _read_item(self.archive)
        if entry.tensor is None or entry.tensor.spec != Spec(dtype, self.shape):
            raise Unusable(f"has a chunk in {self.archive.path.name} that .metadata does not match")
        return entry.tensor


@dataclass(frozen=True)
class _Chunked(StoredTensor):
    """A tensor that was saved in chunks."""

    description: Spec
    chunks: tuple[_Chunk, ...]

    @property
    def spec(self) -> Spec:
        return self.description

    def load(self) -> torch.Tensor:
        if len(self.chunks) == 1:
            return self.chunks[0].open(self.spec.dtype).load()
        whole = torch.zeros(self.spec.shape, dtype=getattr(torch, self.spec.dtype), device="cpu")
        for chunk in self.chunks:
            box = tuple(slice(o, o + n) for o, n in zip(chunk.offsets, chunk.shape, strict=True))
            whole[box] = chunk.open(self.spec.dtype).load()
        return whole

    def blocks(self) -> Iterator[torch.Tensor]:
        if all(chunk.shape[1:] == self.spec.shape[1:] for chunk in self.chunks):
            for chunk in self.chunks:  # Runs of whole rows, as FSDP cuts them, follow in order.
                yield from chunk.open(self.spec.dtype).blocks()
        else:
            yield from super().blocks()


def read_distributed(metadata_file: Region) -> list[KeyedTensor]:
    metadata = parse_pickle(metadata_file.stream()).value
    if not isinstance(metadata, InertObject) or "state_dict_metadata" not in metadata.attributes:
        raise Unusable("not the metadata of a distributed checkpoint")
    fields = metadata.attributes
    items = _locate_items(metadata_file.path.parent, fields["storage_data"])
    # Keys were flattened with dots on saving; the planner noted how they had been nested.
    nesting = fields.get("planner_data")
    entries = []
    for name, description in fields["state_dict_metadata"].items():
        keys = nesting.get(name, (name,)) if isinstance(nesting, dict) else (name,)
        path = tuple(str(key) for key in keys)
        if "chunks" in description.attributes:
            entries.append(KeyedTensor(path, _tensor(description.attributes, items.get(name, {}))))
        else:  # Any other object is saved whole, and may have tensors inside.
            inside = _read_item(items[name][()])
            entries += [replace(entry, path=path + entry.path) for entry in inside]
    return entries


def _locate_items(folder: Path, places: Any) -> dict[str, dict[tuple[int, ...], Region]]:
    files: dict[str, Region] = {}
    items: dict[str, dict[tuple[int, ...], Region]] = {}
    for index, info in places.items():
        key, place = index.attributes, info.attributes
        if transforms := place.get("transform_descriptors"):
            raise Unusable(f"saved through {transforms[0]}, which ddpwatch does not read")
        path = folder / (name := place["relative_path"])
        if name not in files:
            files[name] = Region.of_file(listed_file(folder, name))
        with blaming(path):
            region = files[name].part(place["offset"], place["length"])
        items.setdefault(key["fqn"], {})[sizes(key.get("offset") or ())] = region
    return items


def _tensor(fields: dict[str, Any], archives: dict[tuple[int, ...], Region]) -> StoredTensor:
    properties = fields["properties"]
    dtype = properties.attributes.get("dtype") or properties.state[0]
    spec = Spec.of(dtype.name, sizes(fields["size"]))
    boxes = {
        (sizes(c.attributes["offsets"]), sizes(c.attributes["sizes"])) for c in fields["chunks"]
    }
    chunks = tuple(
        _Chunk(offsets, shape, archives[offsets])
        for offsets, shape in sorted(boxes)
        if math.prod(shape) and offsets in archives
    )
    saved = sum(math.prod(chunk.shape) for chunk in chunks)
    if saved != spec.numel:
        return Unreadable(f"has {spec.numel:,} elements, but its saved chunks hold {saved:,}")
    return _Chunked(spec, chunks)


def _read_item(archive: Region) -> list[KeyedTensor]:
    with blaming(archive.path):
        if archive.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
            raise Unusable("damaged, or its chunks are not in the format of torch.save")
        return read_zip(archive)
