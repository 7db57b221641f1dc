"""The two formats of torch.save: a zip archive, and the pickle stream used before torch 1.6."""

import io
import struct
import sys
import zipfile
import zlib
from dataclasses import replace
from typing import Any

from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.inert_pickle import parse_pickle
from ddpwatch.checkpoints.pickled_tensors import Storages, pickled_tensor, storage_dtype
from ddpwatch.checkpoints.regions import Blob, Deflated, Region
from ddpwatch.checkpoints.stored import KeyedTensor, Strided, limit_repeats
from ddpwatch.checkpoints.tree import find_tensors

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<26xHH")


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def read_legacy(file: Region) -> list[KeyedTensor]:
    stream = file.stream()
    _magic, _protocol, _system, content, order = (parse_pickle(stream) for _ in range(5))
    _require_byte_order("little")  # This format is little-endian whatever machine wrote it.
    widths = {storage.args[1]: storage_dtype(storage).itemsize for storage in content.storages}
    storages = {}
    position = stream.tell()
    for key in order.value:
        size = int.from_bytes(file.read(position, 8), "little") * widths[key]
        storages[key] = file.part(position + 8, size)
        position += 8 + size
    return _entries(content.value, storages)


def read_zip(file: Region) -> list[KeyedTensor]:
    """Also reads TorchScript archives, which keep their tensors the same way."""
    members = _members(file)
    entries = _entries(*_read_pickle(file, members, "data"))
    if "constants.pkl" in members:  # Freezing a TorchScript module moves its weights here.
        for entry in _entries(*_read_pickle(file, members, "constants")):
            entries.append(replace(entry, path=(f"<constants>.{entry.dotted}",)))
    return entries


def parse_zip(file: Region) -> tuple[Any, Storages]:
    """The saved object as plain data, for a format whose other values say what its tensors are."""
    return _read_pickle(file, _members(file), "data")


def _members(file: Region) -> dict[str, zipfile.ZipInfo]:
    """The archive's records, by their names below its one top folder."""
    try:
        with zipfile.ZipFile(file.stream()) as archive:
            listed = archive.infolist()
    except zipfile.BadZipFile as error:
        raise Unusable(
            "truncated: the index that ends a zip archive is missing or damaged; "
            "was the save or the copy interrupted?"
        ) from error
    if listed and min(info.header_offset for info in listed) != 0:
        raise Unusable("damaged: several archives were written into it, or it lost some bytes")
    members = {info.filename.partition("/")[2]: info for info in listed}
    if "data.pkl" not in members:
        example = f" (it holds {listed[0].filename})" if listed else ""
        raise Unusable(f"a zip archive that torch.save did not write{example}")
    if len({info.filename.partition("/")[0] for info in listed} - {"__MACOSX"}) > 1:
        raise Unusable("a zip archive with several top folders, which torch.save never writes")
    if "byteorder" in members:
        _require_byte_order(_contents(file, members["byteorder"]).decode())
    return members


def _read_pickle(
    file: Region, members: dict[str, zipfile.ZipInfo], stem: str
) -> tuple[Any, Storages]:
    parsed = parse_pickle(io.BytesIO(_contents(file, members[f"{stem}.pkl"])))
    storages = {
        name.removeprefix(f"{stem}/"): _blob(file, info)
        for name, info in members.items()
        if name.startswith(f"{stem}/")
    }
    return parsed.value, storages


def _entries(root: object, storages: Storages) -> list[KeyedTensor]:
    entries = find_tensors(root, lambda value: pickled_tensor(value, storages))
    limit_repeats(sum(e.tensor.repeated for e in entries if isinstance(e.tensor, Strided)))
    return entries


def _blob(file: Region, info: zipfile.ZipInfo) -> Blob:
    header = file.read(info.header_offset, _LOCAL_HEADER.size)
    if not header.startswith(ZIP_MAGIC):
        raise Unusable(f"damaged: {info.filename} is not where the archive's index puts it")
    start = info.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
    data = file.part(start, info.compress_size)
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Unusable("encrypted, or compressed in a way that torch does not read")
    return data if info.compress_type == zipfile.ZIP_STORED else Deflated(data, info.file_size)


def _contents(file: Region, info: zipfile.ZipInfo) -> bytearray:
    data = _blob(file, info).read(0, info.file_size)
    # torch can be told to write no checksums, and then leaves them zero.
    if info.CRC not in (0, zlib.crc32(data)):
        raise Unusable(f"damaged: {info.filename} fails its checksum")
    return data


def _require_byte_order(order: str) -> None:
    if order != sys.byteorder:
        raise Unusable(f"its values are {order}-endian; load and save it again on this machine")
