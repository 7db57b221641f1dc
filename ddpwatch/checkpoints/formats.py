"""Finds the checkpoint at a path, tells its format by its bytes, and lists its tensors."""

import enum
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ddpwatch.checkpoints.deepspeed_folder import is_partitioned, read_deepspeed
from ddpwatch.checkpoints.distributed import read_distributed
from ddpwatch.checkpoints.errors import CheckpointError, Unusable, prefix_errors
from ddpwatch.checkpoints.files import Region, listed_file, read_json
from ddpwatch.checkpoints.manifest import (
    Manifest,
    entries_of,
    extras_of,
    is_manifest,
    parse_manifest,
)
from ddpwatch.checkpoints.rank_files import RankShard, join_ranks, numbered_alike
from ddpwatch.checkpoints.safetensors_file import is_safetensors, read_safetensors
from ddpwatch.checkpoints.saves import SaveRecord
from ddpwatch.checkpoints.selection import Positions
from ddpwatch.checkpoints.stored import KeyedTensor, Strided, Unreadable
from ddpwatch.checkpoints.torch_save import ZIP_MAGIC, is_legacy, read_legacy, read_zip

_HEAD_BYTES = 512

_METADATA = ".metadata"

# These are in the order in which transformers, diffusers and peft look for them.
_USUAL_NAMES = (
    _METADATA,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# Trainers save these beside the weights, and macOS adds a "._" file for each file that it copies.
_NO_WEIGHTS = ("optimizer", "scheduler", "scaler", "sampler", "rng_state", "training_args", "._")
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "optimizer_0")
_MAX_TAG = 255
_RANK_PIECE = re.compile(r"shard-\d+-model-")

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"GGUF": "a GGUF file, which ddpwatch does not read",
    b"\x89HDF": "an HDF5 file, which ddpwatch does not read",
    b"\x93NUMPY": "a NumPy array, which ddpwatch does not read",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"BZh": "compressed with bzip2; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"PK\x05\x06": "an empty zip archive",
}
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_SHORTEST_CHECKPOINT = 24

_PLACEHOLDER = Unreadable(
    "is an empty placeholder, as ZeRO-3 leaves for a partitioned parameter; name the folder "
    "that save_checkpoint wrote, or gather the weights before saving them"
)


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
    """The names that a manifest has left out."""
    positions: Positions = ()
    """The parameters that a manifest gives for the numbers in an optimizer's state dict."""
    save: SaveRecord | None = None
    """The record in this manifest, or in the one that was saved with this checkpoint."""

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> "Contents":
        extras = extras_of(manifest)
        return cls(
            Format.MANIFEST, entries_of(manifest), manifest.ignored, extras.optimizers, extras.save
        )


def read_path(path: Path) -> Contents:
    """Lists the tensors in a file or a folder."""
    with prefix_errors(path):
        if path.is_dir():
            return _read_folder(path)
        file = Region.of_file(path)
        if path.name.endswith(_METADATA) and file.size:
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


def read_optimizer_files(folder: Path) -> list[KeyedTensor]:
    """Lists the state that Hugging Face's Trainer saves apart from the weights, if there is any."""
    paths = (folder / name for name in _OPTIMIZER_FILES)
    if (path := next(filter(os.path.exists, paths), None)) is None:
        return []
    entries = read_path(path).entries
    nested = all(entry.path[:1] == ("optimizer",) for entry in entries)
    return entries if nested else [replace(e, path=("optimizer", *e.path)) for e in entries]


def read_all_files(path: Path) -> Iterator[tuple[Path, list[KeyedTensor] | CheckpointError]]:
    """Lists the tensors of all that lies at or below `path`, by file or by set of ranks' files.

    A file that is no checkpoint gives an error only if it has the name of one.
    """
    names = sorted(each.name for each in path.iterdir()) if path.is_dir() else None
    if names is None or _METADATA in names or is_partitioned(names):
        whole = path / _METADATA if names and _METADATA in names else path
        try:
            yield path, read_path(whole).entries
        except CheckpointError as error:
            yield path, error
    if names is None or is_partitioned(names):
        return
    by_pattern: dict[str, dict[str, list[KeyedTensor]]] = defaultdict(dict)
    for each in (path / name for name in names if not name.startswith(".")):
        if each.is_dir() and not each.is_symlink():
            yield from read_all_files(each)
        elif each.suffix == ".distcp":
            if _METADATA not in names:
                yield path, CheckpointError(f"{path}: {_why_no_metadata(names)}")
        else:
            try:
                with prefix_errors(each):
                    entries = _read_single(Region.of_file(each)).entries
                by_pattern[re.sub(r"\d+", "", each.name)][each.name] = entries
            except CheckpointError as error:
                if each.suffix in SUFFIXES:
                    yield each, error
    for files in by_pattern.values():
        if any(isinstance(e.tensor, RankShard) for entries in files.values() for e in entries):
            yield path, join_ranks(files)
        else:
            yield from ((path / name, entries) for name, entries in files.items())


def _read_folder(folder: Path) -> Contents:
    names = _names_in(folder)
    if inner := _usual_file(folder, names) or _latest_folder(folder, names):
        return read_path(inner)
    if is_partitioned(names):
        return Contents(Format.DEEPSPEED, read_deepspeed(folder))
    ranks = numbered_alike(_weight_files(names))
    # The files of several epochs are numbered too, but hold no shards.
    if any(_holds_shards(folder / name) for name in ranks[:2]):
        files = {name: read_path(folder / name).entries for name in ranks}
        return Contents(Format.RANK_FILES, join_ranks(files))
    return read_path(_only_file(folder, names))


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
    raise Unusable(_describe_foreign(head, file.path.suffix))


def _read_index(folder: Path, shard_of: dict[str, str]) -> Contents:
    """Reads the shards of a Hugging Face index. `shard_of` gives each tensor's file."""
    entries: list[KeyedTensor] = []
    for name in dict.fromkeys(shard_of.values()):
        path = listed_file(folder, name)
        with prefix_errors(path):
            shard = _read_single(Region.of_file(path))
        # Loaders take all that a shard holds, so a tensor that the index forgets still counts.
        entries += [entry for entry in shard.entries if shard_of.get(entry.dotted, name) == name]
    found = {entry.dotted for entry in entries}
    for tensor, name in shard_of.items():
        if tensor not in found:
            raise Unusable(f"puts {tensor} in {name}, which does not hold it")
    return Contents(shard.format, entries)


def _weight_map(index: dict[str, object]) -> dict[str, str]:
    shard_of = index.get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise Unusable(
            "JSON without a weight_map, so not a sharded checkpoint's index, nor a manifest"
        )
    for tensor, name in shard_of.items():
        if not isinstance(name, str) or not name:
            raise Unusable(f"its weight_map gives no file name for {tensor}")
    return shard_of


def _names_in(folder: Path) -> list[str]:
    return sorted(p.name for p in folder.iterdir() if not p.name.startswith(_NO_WEIGHTS))


def _usual_file(folder: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in _USUAL_NAMES if name in names), None)


def _latest_folder(folder: Path, names: list[str]) -> Path | None:
    """Returns the folder of the last step, which DeepSpeed names in the file `latest`."""
    if "latest" not in names or not (folder / "latest").is_file():
        return None
    tag = (folder / "latest").read_bytes()[:_MAX_TAG].decode("utf-8-sig", "replace").strip()
    return listed_file(folder, tag) if tag.strip("./") else None


def _weight_files(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(SUFFIXES)]


def _only_file(folder: Path, names: list[str]) -> Path:
    """Returns the folder's one checkpoint, or raises Unusable with the reason why there is none."""
    if any(name.endswith(".distcp") for name in names):
        raise Unusable(_why_no_metadata(names))
    candidates = [name for name in names if name.endswith(".index.json")] or _weight_files(names)
    if len(candidates) == 1:
        if "-of-" in candidates[0] and "-of-00001" not in candidates[0]:
            raise Unusable(f"holds the shard {candidates[0]}, but not the others or their index")
        return folder / candidates[0]
    if any(map(_RANK_PIECE.match, candidates)):
        raise Unusable(
            "holds each rank's pieces of the tensors; join them with torch's "
            "HuggingFaceStorageWriter(..., enable_consolidation=True)"
        )
    if candidates:
        raise Unusable(f"holds several checkpoints and no index ({_some(candidates)}); name one")
    if inner := [name for name in names if (folder / name).is_dir() and name[0] != "."]:
        raise Unusable(f"holds no weights itself; name one of its folders ({_some(inner)})")
    raise Unusable("a folder with no weights in it")


def _why_no_metadata(names: list[str]) -> str:
    if per_rank := [name for name in names if name.endswith(_METADATA)]:
        return (
            "a distributed checkpoint saved with use_collectives=False, which has no index of "
            f"the whole model; name one rank's ({_some(per_rank)})"
        )
    return (
        f"a distributed checkpoint without its {_METADATA} file: "
        "the save did not finish, or a copy left out hidden files"
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _describe_foreign(head: bytes, suffix: str) -> str:
    """Says what a file is, when it is no checkpoint that ddpwatch reads."""
    if not head:
        return "the file is empty"
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            return description
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<error")):
        return "an HTML or XML page, probably the error page of a failed download"
    if head[257:262] == b"ustar":
        return "a tar archive; unpack it first"
    if suffix == ".onnx":
        return "an ONNX model, which ddpwatch does not read"
    if not any(head):
        return "it starts with zero bytes only; was the save or the copy interrupted?"
    if head.isascii() and "".join(head.decode().split()).isprintable() and len(head) > 2:
        return f"text, not a checkpoint; it starts with {head[:40].decode()!r}"
    if len(head) < _SHORTEST_CHECKPOINT:
        return f"truncated, or not a checkpoint: its length is only {len(head)}"
    if head.startswith(_PICKLE_STARTS):
        return "a plain pickle; save the weights with torch.save"
    return f"neither a torch.save nor a safetensors file; it starts with {head[:8].hex(' ')}"


def without_placeholders(entries: list[KeyedTensor]) -> list[KeyedTensor]:
    """Marks the empty tensors that ZeRO-3 and FSDP leave in place of parameters as unreadable.

    One empty bias or buffer is no placeholder, since real layers have those.
    """
    empty = {id(e): e for e in entries if isinstance(e.tensor, Strided) and e.tensor.shape == (0,)}
    weights = any(entry.dotted.endswith("weight") for entry in empty.values())
    if not weights and not len(empty) == len(entries) > 1:
        return entries
    return [replace(e, tensor=_PLACEHOLDER) if id(e) in empty else e for e in entries]
