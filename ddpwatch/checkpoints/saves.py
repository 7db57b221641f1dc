"""What a manifest records of the save that it belongs to: the job's verdict, and the files."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ddpwatch.core.report import SaveVerdict
from ddpwatch.core.text import printable

MANIFEST_NAME, MANIFEST_SUFFIX = "ddpwatch-manifest.json", ".manifest.json"
KEPT_FOLDER = "ddpwatch-last-good"
"""It ends the name of the folder in which the last good checkpoint is kept from rotation."""

_END_BYTES = 1 << 19
_MAX_CHECKSUMS = 256
"""With one file for each rank, more would hold up a large job."""

Listing = Mapping[str, tuple[int, int]]
"""The size and modification time of each of a checkpoint's files, by its name there."""


@dataclass(frozen=True)
class SavedFile:
    """One file of a checkpoint. A checkpoint that is a single file calls it ""."""

    name: str
    size: int
    crc32: int | None = None
    """The checksum of both ends, which hold a large file's index, and all of a small file."""

    def damage(self, checkpoint: Path) -> str | None:
        """Says how the file has changed. It may have grown, as during an asynchronous save."""
        path, name = checkpoint / self.name, printable(self.name or "the file")
        if not path.is_file():
            return f"{name} is missing"
        if (size := path.stat().st_size) < self.size:
            return f"{name} is truncated: it has {size:,} of {self.size:,} bytes"
        if self.crc32 is not None and self.crc32 != _crc_of_ends(path, self.size):
            return f"{name} has changed since it was saved"
        return None


@dataclass(frozen=True)
class SaveRecord:
    """The part of a manifest that only a monitor can write."""

    verdict: SaveVerdict
    step: int
    time: float
    reason: str = ""
    """Why the verdict is not `healthy`."""
    with_optimizer: bool = False
    files: tuple[SavedFile, ...] = ()
    superseded: bool = False
    """A later save to the same path has begun, so the files may rightly hold other values."""
    kept: bool = False
    """The checkpoint is ddpwatch's own link to one, or copy of one, and so may be replaced."""

    @property
    def fault(self) -> str | None:
        return (self.reason or "a fault") if self.verdict is SaveVerdict.FAULTY else None


def local_path(checkpoint: str | Path) -> Path:
    """Returns the absolute path. Of a link such as `last.ckpt`, it is that of the real file."""
    path = Path(os.path.abspath(os.path.expanduser(checkpoint)))
    return path.resolve() if path.is_symlink() else path


class ManifestPaths(NamedTuple):
    """The places where a checkpoint's manifest may be."""

    inside: Path
    hidden: Path
    """It is beside a file. A loop that rotates with a pattern such as `step-*` does not see it."""
    beside: Path


def manifest_paths(checkpoint: Path) -> ManifestPaths:
    real = local_path(checkpoint)
    hidden = real.parent / f".{real.name}{MANIFEST_SUFFIX}"
    return ManifestPaths(checkpoint / MANIFEST_NAME, hidden, Path(f"{real}{MANIFEST_SUFFIX}"))


def kept_folders(folder: Path) -> tuple[Path, Path]:
    """Returns where a folder's last good checkpoint may be kept: within it, and beside it."""
    return folder / KEPT_FOLDER, Path(f"{os.path.realpath(folder)}.{KEPT_FOLDER}")


def find_manifest(checkpoint: Path) -> Path | None:
    return next((path for path in manifest_paths(checkpoint) if os.path.isfile(path)), None)


def list_files(checkpoint: Path) -> Listing:
    """Lists a checkpoint's files, without its manifest and without temporary files."""
    paths = (Path(root, name) for root, _, names in os.walk(checkpoint) for name in names)
    listing = {}
    for path in paths if checkpoint.is_dir() else [checkpoint]:
        name = "" if path == checkpoint else str(path.relative_to(checkpoint))
        if name != MANIFEST_NAME and ".tmp" not in name and path.is_file():
            status = path.stat()
            listing[name] = status.st_size, status.st_mtime_ns
    return listing


def written_files(checkpoint: Path, before: Listing) -> tuple[SavedFile, ...]:
    """Describes the files that have changed. An asynchronous save may yet replace the others."""
    sizes = {n: each[0] for n, each in list_files(checkpoint).items() if before.get(n) != each}
    unnumbered_first = sorted(sizes, key=lambda name: (any(map(str.isdigit, name)), name))
    crcs = {n: _crc_of_ends(checkpoint / n, sizes[n]) for n in unnumbered_first[:_MAX_CHECKSUMS]}
    return tuple(SavedFile(name, sizes[name], crcs.get(name)) for name in sorted(sizes))


def _crc_of_ends(path: Path, size: int) -> int:
    with path.open("rb") as file:
        head = file.read(min(size, _END_BYTES))
        file.seek(start := max(len(head), size - _END_BYTES))
        return zlib.crc32(file.read(size - start), zlib.crc32(head))
