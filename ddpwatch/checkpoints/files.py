"""Reads files: byte ranges, JSON, and the further files that an index lists.

The reads are plain ones. A memory map would keep every touched page resident, and kill the process
if the file shrank.
"""

import io
import json
import os
import stat
import zlib
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ddpwatch.checkpoints.errors import Unusable

_MAX_JSON_BYTES = 200_000_000
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Region:
    """A range of bytes in a file.

    It keeps no file open, since a distributed checkpoint can have thousands of them.
    """

    path: Path
    version: tuple[int, int]
    """The size and modification time of the file when it was opened."""
    start: int
    size: int
    crc32: int = 0
    """The checksum that an archive gives for exactly this range, or 0."""

    @classmethod
    def of_file(cls, path: Path) -> "Region":
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Unusable("not a regular file; save what a pipe delivers to a file first")
        return cls(path, _version(status), 0, status.st_size)

    def part(self, start: int, size: int) -> "Region":
        """Returns a range within this one. Raises Unusable if it reaches past the end."""
        if start < 0 or size < 0:
            raise Unusable("damaged: it gives a negative offset or length")
        if start + size > self.size:
            raise Unusable(f"truncated: {start + size:,} bytes are needed, {self.size:,} are there")
        return replace(self, start=self.start + start, size=size, crc32=0)

    def read(self, start: int, size: int) -> bytearray:
        position = self.part(start, size).start
        data = bytearray(size)
        with self.path.open("rb") as file:
            file.seek(position)
            if file.readinto(data) != size or _version(os.fstat(file.fileno())) != self.version:
                raise Unusable("the file changed while it was read; is it still being written?")
        return data

    def fails_checksum(self) -> bool:
        crc32 = 0
        for start in range(0, self.size if self.crc32 else 0, _BLOCK_BYTES):
            crc32 = zlib.crc32(self.read(start, min(_BLOCK_BYTES, self.size - start)), crc32)
        return crc32 != self.crc32

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_RegionFile(self))


@dataclass(frozen=True)
class Deflated:
    """A compressed zip member. Every read inflates it from its start."""

    packed: Region
    size: int

    def read(self, start: int, size: int) -> bytearray:
        packed = self.packed.read(0, self.packed.size)
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, start + size or 1)
        if len(data) < start + size:
            raise Unusable("damaged: a compressed record is shorter than it claims")
        return bytearray(memoryview(data)[start : start + size])


Blob = Region | Deflated


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class _RegionFile(io.RawIOBase):
    """A region as a read-only file."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._region.size)[whence]
        if position < 0:
            raise OSError("an offset points before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._region.size - self._position)
        if size <= 0:
            return 0
        buffer[:size] = self._region.read(self._position, size)
        self._position += size
        return size


def require_inside(relative: str) -> None:
    """Checks only the text of the path, since the Hugging Face cache is made of links."""
    # Windows' rules know both separators and drive letters, so they are the stricter ones.
    parsed = PureWindowsPath(relative)
    if parsed.anchor or ".." in parsed.parts:
        raise Unusable(f"lists {relative}, which is outside its folder")


def listed_file(folder: Path, relative: str) -> Path:
    """Returns a file that an index names, which must lie in the index's folder."""
    require_inside(relative)
    if not (folder / relative).exists():
        raise Unusable(f"lists {relative}, which is missing")
    return folder / relative


def read_json(file: Region) -> Any:
    """Reads an index or a manifest."""
    if file.size > _MAX_JSON_BYTES:
        raise Unusable(f"larger than {_MAX_JSON_BYTES:,} bytes, the limit for JSON")
    if not (data := file.read(0, file.size)).strip():
        raise Unusable("the file is empty")
    try:
        return parse_json(data, "its JSON")
    except UnicodeDecodeError:
        raise Unusable("not JSON, so no manifest; `ddpwatch manifest` makes one") from None
    except ValueError as error:
        raise Unusable(f"truncated or invalid JSON: {error}") from error


def parse_json(data: bytearray, subject: str) -> Any:
    """Parses JSON, and refuses a repeated name, of which json.loads would keep only the last."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            raise Unusable(f"damaged: {subject} gives one name twice")
        return mapping

    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except RecursionError:
        raise Unusable(f"{subject} is nested too deeply to read") from None
