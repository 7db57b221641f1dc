"""A manifest: the name, shape, dtype and fingerprint of each whole tensor."""

import base64
import contextlib
import errno
import json
import math
import os
import re
import stat
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ddpwatch.checkpoints.errors import CheckpointError, Unusable, prefix_errors
from ddpwatch.checkpoints.files import Region, read_json, require_inside
from ddpwatch.checkpoints.saves import SaveRecord, find_manifest, manifest_paths
from ddpwatch.checkpoints.stored import KeyedTensor, Spec, StoredTensor
from ddpwatch.core import codec
from ddpwatch.core.drafts import drafted
from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.text import STATE_PREFIX, counted, is_state, printable

FORMAT = 1
KIND = "ddpwatch manifest"
_LABEL = "the manifest"
_HEAD_BYTES = 1 << 20
_MANIFEST_HEAD = re.compile(rf'\s*\{{[^\0]*"kind"\s*:\s*"{KIND}"')
"""Matches the start of a manifest, even a damaged one, but not a checkpoint that holds one."""


@dataclass(frozen=True)
class Fingerprinted(StoredTensor):
    """A tensor of which only the fingerprint was kept."""

    description: Spec
    fingerprint: Fingerprint
    tie: str
    """The name that stands for all names of a tied tensor."""
    hyperparameters: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The numbers in its parameter group, if the manifest was made with an optimizer."""

    @property
    def spec(self) -> Spec:
        return self.description

    @property
    def identity(self) -> Hashable:
        return self.tie

    @property
    def has_values(self) -> bool:
        return False

    def load(self) -> torch.Tensor:
        raise Unusable("a manifest holds no values")

    def read_fingerprint(self, dtype: str | None = None) -> Fingerprint:
        return self.fingerprint


@dataclass(frozen=True)
class _Row:
    """One tensor's entry in the file."""

    shape: tuple[int, ...]
    dtype: str
    hash: str
    fingerprint: str
    tied_to: str | None = None


@dataclass(frozen=True)
class Extras:
    """What a manifest may record besides its tensors. It has no say in equality."""

    optimizers: tuple[tuple[str | None, ...], ...] = ()
    """The parameter that each number in a state dict stands for, for each optimizer."""
    save: SaveRecord | None = None


class Manifest(Mapping[str, Fingerprint]):
    """The fingerprints of whole tensors, by name. Equal manifests stand for equal tensors."""

    def __init__(
        self,
        tensors: Mapping[str, Fingerprinted],
        ignored: Iterable[str] = (),
        label: str = _LABEL,
        extras: Extras | None = None,
    ) -> None:
        """Users get one from `ddpwatch.manifest` or `Manifest.load`."""
        self._label, self._extras = label, extras or Extras()
        self._tensors = dict(sorted(tensors.items()))
        self._ignored = tuple(sorted(set(ignored) - tensors.keys()))

    def __getitem__(self, name: str) -> Fingerprint:
        return self._tensors[name].fingerprint

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Manifest):
            return NotImplemented
        return self._contents() == other._contents()

    def __repr__(self) -> str:
        return f"<ddpwatch.Manifest of {counted(len(self), 'tensor')}>"

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].spec.shape

    def dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self._tensors[name].spec.dtype)  # type: ignore[no-any-return]

    def hyperparameters(self, name: str) -> dict[str, float]:
        """Returns the numbers in this parameter's group, if it was made with the optimizer."""
        return dict(self._tensors[name].hyperparameters)

    @property
    def ignored(self) -> tuple[str, ...]:
        """The tensors that were left out. `verify` skips them too."""
        return self._ignored

    def to_dict(self) -> dict[str, Any]:
        """Returns the manifest as JSON values, as it is written to disk."""
        tensors = {name: _row(name, tensor) for name, tensor in self._tensors.items()}
        head = {"kind": KIND, "format": FORMAT, "ignored": list(self._ignored)}
        extras = {key: value for key, value in codec.dump(self._extras).items() if value}
        return {**head, **extras, "tensors": tensors}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Manifest":
        """Reads what `to_dict` returns. Raises CheckpointError for anything else."""
        with prefix_errors(_LABEL):
            return parse_manifest(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file, which appears whole or not at all, even if several ranks write it.

        Raises FileExistsError if the path is that of anything but a manifest or an empty file.
        """
        require_replaceable(path)
        target = Path(os.path.realpath(os.path.expanduser(path)))
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafted(target, as_text(self)) as draft:
            draft.replace(target)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Manifest":
        """Reads a file. Raises CheckpointError, with the reason, if it is no manifest."""
        with prefix_errors(label := os.fspath(path)):
            return parse_manifest(read_json(Region.of_file(Path(os.path.expanduser(path)))), label)

    def _contents(self) -> dict[str, tuple[Spec, Fingerprint]]:
        return {name: (each.spec, each.fingerprint) for name, each in self._tensors.items()}


def require_replaceable(path: str | os.PathLike[str]) -> None:
    """Raises FileExistsError if writing a manifest here would overwrite anything else."""
    target = Path(os.path.expanduser(path))
    try:
        if stat.S_ISREG(target.stat().st_mode):
            with target.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if not head or _MANIFEST_HEAD.match(head.decode(json.detect_encoding(head), "replace")):
                return
            reason = "it exists, and is no manifest, so it is not overwritten"
        else:
            reason = "it exists, and is not a file; name a file for the manifest"
    except FileNotFoundError:
        return
    raise FileExistsError(errno.EEXIST, reason, os.fspath(path))


def as_text(manifest: Manifest) -> str:
    """Returns JSON with one tensor to a line, which suits grep and a diff of two files."""
    head = manifest.to_dict()
    rows = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in head.pop("tensors").items())
    return json.dumps(head)[:-1] + ', "tensors": {\n' + ",\n".join(rows) + "\n}}\n"


def label_of(manifest: Manifest) -> str:
    """Returns what messages call the manifest: its path, if it was loaded from one."""
    return manifest._label


def tensors_of(manifest: Manifest) -> Mapping[str, Fingerprinted]:
    return manifest._tensors


def extras_of(manifest: Manifest) -> Extras:
    return manifest._extras


def with_record(manifest: Manifest, record: SaveRecord) -> Manifest:
    extras = replace(manifest._extras, save=record)
    return Manifest(manifest._tensors, manifest.ignored, manifest._label, extras)


def read_record(path: Path) -> SaveRecord | None:
    """Reads only the record of the save, which is far quicker than reading the fingerprints."""
    with prefix_errors(path):
        return _parse_extras(read_json(Region.of_file(path))).save


def record_at(checkpoint: Path) -> SaveRecord | None:
    """Returns the record in the checkpoint's own manifest, whatever its files now hold."""
    return read_record(manifest) if (manifest := find_manifest(checkpoint)) else None


def write_record(checkpoint: Path, record: SaveRecord, *, to: Path | None = None) -> None:
    """Gives the checkpoint's manifest another record, in place or as the manifest of `to`."""
    places = zip(manifest_paths(checkpoint), manifest_paths(to or checkpoint), strict=True)
    for source, target in places:
        if os.path.isfile(source):
            return with_record(Manifest.load(source), record).save(target)
    raise FileNotFoundError(f"the manifest of {checkpoint} is gone")


def delete_manifest(path: Path) -> None:
    """Deletes it if a monitor wrote it. A user's own file may have the same name."""
    with contextlib.suppress(CheckpointError):
        if read_record(path):
            path.unlink()


def record_of(checkpoint: Path) -> SaveRecord | None:
    """Returns the record of the save that wrote this checkpoint, or this file of a checkpoint."""
    for place in (checkpoint, Path(os.path.abspath(checkpoint)).parent):
        with contextlib.suppress(CheckpointError, OSError):
            if record := record_at(place):
                files = [
                    f
                    for f in record.files
                    if place is checkpoint or Path(f.name).parts[:1] == (checkpoint.name,)
                ]
                # Something else may have been saved there since, without a manifest.
                largest = max(files, key=lambda file: file.size, default=None)
                if largest.damage(place) is None if largest else place is checkpoint:
                    return record
    return None


def entries_of(manifest: Manifest) -> list[KeyedTensor]:
    """Lists the tensors, with the optimizer's state nested as in a checkpoint."""
    nest = tuple(STATE_PREFIX.split(".")[:-1])
    return [
        KeyedTensor((*nest, name.removeprefix(STATE_PREFIX)) if is_state(name) else (name,), tensor)
        for name, tensor in manifest._tensors.items()
    ]


def is_manifest(data: object) -> bool:
    """Tells whether the data is meant as a manifest, even if it has lost its `kind`."""
    if isinstance(data, Manifest) or not isinstance(data, Mapping):
        return isinstance(data, Manifest)
    kind, version = data.get("kind"), data.get("format")
    return (isinstance(kind, str) and kind == KIND) or (type(version) is int and "tensors" in data)


def parse_manifest(data: Any, label: str = _LABEL) -> Manifest:
    extras, rows, ignored = _parse_extras(data), data.get("tensors"), data.get("ignored", [])
    named = isinstance(rows, Mapping) and all(isinstance(name, str) for name in rows)
    if not (named and (rows or extras.save)):
        raise Unusable("a damaged manifest: it lists no tensors by name")
    if not isinstance(ignored, list) or not all(isinstance(name, str) for name in ignored):
        raise Unusable("a damaged manifest: what it ignores is no list of names")
    tensors = {}
    for name, row in rows.items():
        try:
            tensors[name] = _tensor(name, row)
        except (ValueError, Unusable) as error:
            raise Unusable(f"a damaged manifest: {printable(name)}: {error}") from error
    for name, tensor in tensors.items():
        if tensors.get(tensor.tie) != tensor:
            raise Unusable(f"a damaged manifest: {printable(name)} is not what it is tied to")
    return Manifest(tensors, ignored, label, extras)


def _parse_extras(data: Any) -> Extras:
    if not is_manifest(data) or data.get("kind") != KIND:
        raise Unusable("not a ddpwatch manifest")
    if type(version := data.get("format")) is not int or version < 1:
        raise Unusable("a damaged manifest: its format is no version number")
    if version > FORMAT:
        raise Unusable(f"a manifest of format {version}; upgrade ddpwatch, which reads {FORMAT}")
    try:
        extras = codec.load(Extras, dict(data))
    except ValueError as error:
        raise Unusable(f"a damaged manifest: {error}") from error
    for file in extras.save.files if extras.save else ():
        require_inside(file.name)
    return extras


def _row(name: str, tensor: Fingerprinted) -> dict[str, Any]:
    spec, found = tensor.spec, tensor.fingerprint
    packed = base64.b64encode(found.to_bytes()).decode()
    row = codec.dump(_Row(spec.shape, spec.dtype, f"{found.hash:016x}", packed, tensor.tie))
    if tensor.hyperparameters:
        row["hyperparameters"] = dict(sorted(tensor.hyperparameters.items()))
    return {key: value for key, value in row.items() if key != "tied_to" or value != name}


def _tensor(name: str, data: Any) -> Fingerprinted:
    for key in ("shape", "dtype", "hash", "fingerprint"):
        if not isinstance(data, dict) or key not in data:
            raise ValueError(f"it has no {key}")
    row = codec.load(_Row, data)
    found = Fingerprint.from_bytes(base64.b64decode(row.fingerprint, validate=True))
    spec, dtype = Spec.of(row.dtype, row.shape, found.sparse), vars(torch).get(row.dtype)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {printable(row.dtype, 40)}")
    if row.hash != f"{found.hash:016x}":
        raise ValueError("its hash is not that of its fingerprint")
    dense = not (found.sparse or spec.quantised)
    if dense and found.nbytes != spec.numel * dtype.itemsize:
        raise ValueError("its fingerprint is of a tensor with another shape or dtype")
    settings = data.get("hyperparameters", {})
    if not isinstance(settings, dict) or not all(map(_is_number, settings.values())):
        raise ValueError("its hyperparameters are not numbers by name")
    return Fingerprinted(spec, found, name if row.tied_to is None else row.tied_to, dict(settings))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf
