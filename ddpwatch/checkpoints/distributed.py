"""Reads a folder of torch.distributed.checkpoint, without a process group.

`.metadata` lists each tensor's chunks. A chunk is a torch.save archive inside a `.distcp` file.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddpwatch.checkpoints.errors import Unusable, prefix_errors
from ddpwatch.checkpoints.files import Region, listed_file
from ddpwatch.checkpoints.inert_pickle import InertObject, parse_pickle, sizes
from ddpwatch.checkpoints.stored import Chunk, KeyedTensor, Spec, StoredTensor, from_chunks
from ddpwatch.checkpoints.torch_save import ZIP_MAGIC, read_zip
from ddpwatch.core.boxes import Box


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
    """Returns where each chunk's archive lies, by the tensor's name and the chunk's offset."""
    files: dict[str, Region] = {}
    items: dict[str, dict[tuple[int, ...], Region]] = {}
    for index, info in places.items():
        key, place = index.attributes, info.attributes
        if transforms := place.get("transform_descriptors"):
            raise Unusable(f"saved through {transforms[0]}, which ddpwatch does not read")
        path = folder / (name := place["relative_path"])
        if name not in files:
            files[name] = Region.of_file(listed_file(folder, name))
        with prefix_errors(path):
            region = files[name].part(place["offset"], place["length"])
        items.setdefault(key["fqn"], {})[sizes(key.get("offset") or ())] = region
    return items


def _tensor(fields: dict[str, Any], archives: dict[tuple[int, ...], Region]) -> StoredTensor:
    properties = fields["properties"]
    dtype = properties.attributes.get("dtype") or properties.state[0]
    spec = Spec.of(dtype.name, sizes(fields["size"]))
    places = (chunk.attributes for chunk in fields["chunks"])
    boxes = {Box(sizes(place["offsets"]), sizes(place["sizes"])) for place in places}
    chunks = (
        Chunk(box, functools.partial(_open, archives[box.offset], Spec(spec.dtype, box.size)))
        for box in boxes
        if box.offset in archives
    )
    return from_chunks(spec, chunks)


def _open(archive: Region, spec: Spec) -> StoredTensor:
    (entry,) = _read_item(archive)
    if entry.tensor is None or entry.tensor.spec != spec:
        raise Unusable(f"has a chunk in {archive.path.name} that .metadata does not match")
    return entry.tensor


def _read_item(archive: Region) -> list[KeyedTensor]:
    with prefix_errors(archive.path):
        if archive.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
            raise Unusable("damaged, or its chunks are not in the format of torch.save")
        return read_zip(archive)
