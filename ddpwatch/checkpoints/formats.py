"""Tells the formats apart by their bytes, since a suffix says little, and lists their tensors."""

import enum
import json
from dataclasses import dataclass
from pathlib import Path

from ddpwatch.checkpoints.distributed import read_distributed
from ddpwatch.checkpoints.errors import Unusable, blaming
from ddpwatch.checkpoints.folders import METADATA, listed_file, main_file
from ddpwatch.checkpoints.foreign import describe_foreign
from ddpwatch.checkpoints.regions import Region
from ddpwatch.checkpoints.safetensors_file import is_safetensors, read_safetensors
from ddpwatch.checkpoints.stored import KeyedTensor
from ddpwatch.checkpoints.torch_save import ZIP_MAGIC, is_legacy, read_legacy, read_zip

_HEAD_BYTES = 512
_MAX_INDEX_BYTES = 200_000_000


class Format(enum.Enum):
    """The ways in which a checkpoint can be stored."""

    TORCH_ZIP = "torch_zip"
    TORCH_LEGACY = "torch_legacy"
    SAFETENSORS = "safetensors"
    DISTRIBUTED = "distributed"
    MEMORY = "memory"


@dataclass(frozen=True)
class Contents:
    """The tensors that were found in a file or folder."""

    format: Format
    entries: list[KeyedTensor]


def read_path(path: Path) -> Contents:
    with blaming(path):
        if path.is_dir():
            path = main_file(path)
    with blaming(path):
        file = Region.of_file(path)
        if path.name.endswith(METADATA) and file.size:
            return Contents(Format.DISTRIBUTED, read_distributed(file))
        if path.suffix == ".distcp":
            raise Unusable("one part of a distributed checkpoint; name its folder")
        head = _head(file)
        if not is_safetensors(head) and _is_json_object(head):
            return _read_index(file)
        return _read_single(file)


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


def _read_index(file: Region) -> Contents:
    """A Hugging Face index, which maps each tensor's name to the shard that holds it."""
    homes = _weight_map(file)
    entries: list[KeyedTensor] = []
    for name in dict.fromkeys(homes.values()):
        path = listed_file(file.path.parent, name)
        with blaming(path):
            shard = _read_single(Region.of_file(path))
        # Loaders take all that a shard holds, so a tensor that the index forgets still counts.
        entries += [entry for entry in shard.entries if homes.get(entry.dotted, name) == name]
    found = {entry.dotted for entry in entries}
    for tensor, name in homes.items():
        if tensor not in found:
            raise Unusable(f"puts {tensor} in {name}, which does not hold it")
    return Contents(shard.format, entries)


def _weight_map(file: Region) -> dict[str, str]:
    if file.size > _MAX_INDEX_BYTES:
        raise Unusable("JSON, and too large to be the index of a sharded checkpoint")
    try:
        homes = json.loads(file.read(0, file.size)).get("weight_map")
    except ValueError as error:
        raise Unusable(f"truncated or invalid JSON: {error}") from error
    if not isinstance(homes, dict) or not homes:
        raise Unusable("JSON without a weight_map, so not the index of a sharded checkpoint")
    for tensor, name in homes.items():
        if not isinstance(name, str) or not name:
            raise Unusable(f"its weight_map gives no file name for {tensor}")
    return homes
