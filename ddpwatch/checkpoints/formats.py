"""Tells the formats apart by their bytes, since a suffix says little, and lists their tensors."""

import enum
import json
from dataclasses import dataclass
from pathlib import Path

from ddpwatch.checkpoints import folders
from ddpwatch.checkpoints.deepspeed_folder import is_partitioned, read_deepspeed
from ddpwatch.checkpoints.distributed import read_distributed
from ddpwatch.checkpoints.errors import CheckpointError, Unusable, blaming
from ddpwatch.checkpoints.foreign import describe_foreign
from ddpwatch.checkpoints.manifest import (
    Manifest,
    entries_of,
    is_manifest,
    parse_manifest,
    read_json,
)
from ddpwatch.checkpoints.rank_files import join_ranks, numbered_alike
from ddpwatch.checkpoints.rank_shards import RankShard
from ddpwatch.checkpoints.regions import Region
from ddpwatch.checkpoints.safetensors_file import is_safetensors, read_safetensors
from ddpwatch.checkpoints.stored import KeyedTensor
from ddpwatch.checkpoints.torch_save import ZIP_MAGIC, is_legacy, read_legacy, read_zip

_HEAD_BYTES = 512


class Format(enum.Enum):
    """The ways in which a checkpoint can be stored."""

    TORCH_ZIP = "torch_zip"
    TORCH_LEGACY = "torch_legacy"
    SAFETENSORS = "safetensors"
    DISTRIBUTED = "distributed"
    DEEPSPEED = "deepspeed"
    RANK_FILES = "rank_files"
    MANIFEST = "manifest"
    MEMORY = "memory"


@dataclass(frozen=True)
class Contents:
    """The tensors that were found in a file or folder."""

    format: Format
    entries: list[KeyedTensor]
    ignored: tuple[str, ...] = ()
    """What a manifest has left out."""

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> "Contents":
        return cls(Format.MANIFEST, entries_of(manifest), manifest.ignored)


def read_path(path: Path) -> Contents:
    with blaming(path):
        if path.is_dir():
            return _read_folder(path)
        file = Region.of_file(path)
        if path.name.endswith(folders.METADATA) and file.size:
            return Contents(Format.DISTRIBUTED, read_distributed(file))
        if path.suffix == ".distcp":
            raise Unusable("one part of a distributed checkpoint; name its folder")
        head = _head(file)
        if not is_safetensors(head) and _is_json_object(head):
            data = read_json(file)
            if is_manifest(data):
                return Contents.of_manifest(parse_manifest(data))
            return _read_index(path.parent, _weight_map(data))
        return _read_single(file)


def _read_folder(folder: Path) -> Contents:
    names = folders.names_in(folder)
    if inner := folders.usual_file(folder, names) or folders.latest_folder(folder, names):
        return read_path(inner)
    if is_partitioned(names):
        return Contents(Format.DEEPSPEED, read_deepspeed(folder))
    ranks = numbered_alike(folders.weight_files(names))
    # The files of several epochs are numbered too, but hold no shards.
    if any(_holds_shards(folder / name) for name in ranks[:2]):
        files = {name: read_path(folder / name).entries for name in ranks}
        return Contents(Format.RANK_FILES, join_ranks(files))
    return read_path(folders.only_file(folder, names))


def _holds_shards(path: Path) -> bool:
    try:
        return any(isinstance(entry.tensor, RankShard) for entry in read_path(path).entries)
    except CheckpointError:
        return False


def _head(file: Region) -> bytes:
    return bytes(file.read(0, min(file.size, _HEAD_BYTES)))


def _is_json_object(head: bytes) -> bool:
    return head.decode(json.detect_encoding(head), errors="replace").lstrip().startswith("{")


def _read_single(file: Region) -> Contents:
    head = _head(file)
    if is_safetensors(head):
        return Contents(Format.SAFETENSORS, read_safetensors(file))
    if head.startswith(ZIP_MAGIC):
        return Contents(Format.TORCH_ZIP, read_zip(file))
    if is_legacy(head):
        return Contents(Format.TORCH_LEGACY, read_legacy(file))
    raise Unusable(describe_foreign(head, file.path.suffix))


def _read_index(folder: Path, homes: dict[str, str]) -> Contents:
    """A Hugging Face index, which maps each tensor's name to the shard that holds it."""
    entries: list[KeyedTensor] = []
    for name in dict.fromkeys(homes.values()):
        path = folders.listed_file(folder, name)
        with blaming(path):
            shard = _read_single(Region.of_file(path))
        # Loaders take all that a shard holds, so a tensor that the index forgets still counts.
        entries += [entry for entry in shard.entries if homes.get(entry.dotted, name) == name]
    found = {entry.dotted for entry in entries}
    for tensor, name in homes.items():
        if tensor not in found:
            raise Unusable(f"puts {tensor} in {name}, which does not hold it")
    return Contents(shard.format, entries)


def _weight_map(index: dict[str, object]) -> dict[str, str]:
    homes = index.get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise Unusable(
            "JSON without a weight_map, so not a sharded checkpoint's index, nor a manifest"
        )
    for tensor, name in homes.items():
        if not isinstance(name, str) or not name:
            raise Unusable(f"its weight_map gives no file name for {tensor}")
    return homes
