"""Reads the two formats of torch.save: a zip archive, and the pickles used before torch 1.6.

A pickle is parsed into inert records. Among those, this module recognises the calls by which torch
would rebuild a tensor.
"""

import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ddpwatch.checkpoints.containers import find_tensors
from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.files import Blob, Deflated, Region
from ddpwatch.checkpoints.inert_pickle import STORAGE, InertObject, parse_pickle, sizes
from ddpwatch.checkpoints.rank_files import saved_dtensor, saved_sharded_tensor
from ddpwatch.checkpoints.stored import (
    NESTED,
    NO_VALUES,
    Computed,
    KeyedTensor,
    Spec,
    StoredTensor,
    Strided,
    Unreadable,
    limit_repeats,
)

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<26xHH")

Storages = Mapping[str, Blob]

_DTYPES = {f"torch.{n}": value for n, value in vars(torch).items() if type(value) is torch.dtype}
_QUANTISED = {"QInt8": torch.int8, "QUInt8": torch.uint8, "QInt32": torch.int32}
_STORAGE_DTYPES = _QUANTISED | {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "Untyped": torch.uint8,
    "QUInt4x2": torch.uint8,
    "QUInt2x4": torch.uint8,
}
_COMPRESSED_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def read_legacy(file: Region) -> list[KeyedTensor]:
    stream = file.stream()
    _magic, _protocol, _system, content, order = (parse_pickle(stream) for _ in range(5))
    _require_byte_order("little")  # This format is little-endian whatever machine wrote it.
    widths = {storage.args[1]: _storage_dtype(storage).itemsize for storage in content.storages}
    storages = {}
    position = stream.tell()
    for key in order.value:
        size = int.from_bytes(file.read(position, 8), "little") * widths[key]
        storages[key] = file.part(position + 8, size)
        position += 8 + size
    return _entries(content.value, storages)


def read_zip(file: Region) -> list[KeyedTensor]:
    """Lists the tensors of a zip archive, which may also be one of TorchScript."""
    members = _members(file)
    entries = _entries(*_read_pickle(file, members, "data"))
    if "constants.pkl" in members:  # Freezing a TorchScript module moves its weights here.
        for entry in _entries(*_read_pickle(file, members, "constants")):
            entries.append(replace(entry, path=(f"<constants>.{entry.dotted}",)))
    return entries


def parse_zip(file: Region) -> tuple[Any, Storages]:
    """Returns the saved object as plain data, and the storages that its tensors refer to."""
    return _read_pickle(file, _members(file), "data")


def _members(file: Region) -> dict[str, zipfile.ZipInfo]:
    """Returns the archive's records, by their names below its one top folder."""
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
    stored = info.compress_type == zipfile.ZIP_STORED
    return replace(data, crc32=info.CRC) if stored else Deflated(data, info.file_size)


def _contents(file: Region, info: zipfile.ZipInfo) -> bytearray:
    data = _blob(file, info).read(0, info.file_size)
    # torch can be told to write no checksums, and then leaves them zero.
    if info.CRC not in (0, zlib.crc32(data)):
        raise Unusable(f"damaged: {info.filename} fails its checksum")
    return data


def _require_byte_order(order: str) -> None:
    if order != sys.byteorder:
        raise Unusable(f"its values are {order}-endian; load and save it again on this machine")


def pickled_tensor(value: object, storages: Storages) -> StoredTensor | None:
    """Returns the tensor that `value` describes, or None if it describes something else."""
    if not isinstance(value, InertObject) or not value.args:
        return None
    if value.name == STORAGE:
        return _view(value, storages, 0, (value.args[3],), (1,))
    if builder := _BUILDERS.get(value.name):
        return builder(value.args, storages)
    if value.name.startswith("torch._utils._rebuild"):
        return Unreadable(f"was saved through {value.name}, which ddpwatch does not read")
    return None


def _storage_dtype(storage: InertObject) -> torch.dtype:
    if (kind := _storage_kind(storage)) not in _STORAGE_DTYPES:
        raise Unusable(f"holds a {kind}Storage, which ddpwatch does not know")
    return _STORAGE_DTYPES[kind]


def _storage_kind(storage: InertObject) -> str:
    return str(storage.args[0].name).rpartition(".")[2].removesuffix("Storage")


def _view(
    storage: InertObject,
    storages: Storages,
    offset: int,
    shape: Any,
    strides: Any,
    dtype: torch.dtype | None = None,
) -> Strided:
    _, key, _device, _length, *window = storage.args
    if key not in storages:
        raise Unusable(f"damaged: the data of storage {key} is missing")
    if window and window[0]:  # Before torch 0.4.1, a storage could be a slice of another.
        offset += window[0][1]
    dtype = dtype or _storage_dtype(storage)
    return Strided(storages[key], dtype, offset, sizes(shape), sizes(strides))


def _part(value: object, storages: Storages) -> StoredTensor:
    return pickled_tensor(value, storages) or Unreadable("keeps its values outside torch tensors")


def _dense(args: tuple[Any, ...], storages: Storages) -> StoredTensor:
    return _with_lazy_bits(_view(args[0], storages, *args[1:4]), *args[6:7])


def _dense_with_dtype(args: tuple[Any, ...], storages: Storages) -> StoredTensor:
    storage, offset, shape, strides, _, _, dtype, *bits = args
    if dtype.name not in _DTYPES:
        return Unreadable(f"has dtype {dtype.name}, which needs a newer torch")
    view = _view(storage, storages, offset, shape, strides, _DTYPES[dtype.name])
    return _with_lazy_bits(view, *bits)


def _with_lazy_bits(view: Strided, bits: Mapping[str, bool] | None = None) -> StoredTensor:
    """Applies the flags with which `x.conj()` and its negation are saved beside the bytes of x."""
    if not bits:
        return view

    def resolve() -> torch.Tensor:
        tensor = view.load().conj_physical() if bits.get("conj") else view.load()
        return -tensor if bits.get("neg") else tensor

    return Computed(view.spec, resolve)


def _quantised(args: tuple[Any, ...], storages: Storages) -> StoredTensor:
    storage, offset, shape, strides, (_scheme, scale, zero_point, *axis) = args[:5]
    if (kind := _storage_kind(storage)) not in _QUANTISED:
        return Unreadable(f"has dtype {kind.lower()}, which ddpwatch does not read")
    levels = _view(storage, storages, offset, shape, strides)
    # float32 would merge neighbouring 32-bit levels.
    dtype = torch.float64 if kind == "QInt32" else torch.float32

    def spread(value: Any) -> torch.Tensor:
        stored = pickled_tensor(value, storages)
        tensor = stored.load() if stored else torch.tensor(value, dtype=dtype, device="cpu")
        return tensor.to(dtype).reshape([-1 if [n] == axis else 1 for n in range(len(shape))])

    def dequantise() -> torch.Tensor:
        return levels.load().to(dtype).sub(spread(zero_point)).mul_(spread(scale))

    return Computed(Spec.of(kind.lower(), levels.shape), dequantise)


def _sparse(args: tuple[Any, ...], storages: Storages) -> StoredTensor:
    layout, data = _COMPRESSED_LAYOUTS.get(args[0].args[0]), args[1]
    count = 3 if layout else 2
    parts, shape = [_part(part, storages) for part in data[:count]], sizes(data[count])

    def assemble() -> torch.Tensor:
        build: Any = torch.sparse_compressed_tensor if layout else torch.sparse_coo_tensor
        options = {"layout": layout} if layout else {}
        # Unchecked indices would let a damaged file write out of bounds.
        tensor: torch.Tensor = build(
            *(part.load() for part in parts), shape, device="cpu", check_invariants=True, **options
        )
        return tensor

    return Computed(Spec.of(parts[-1].spec.dtype, shape, sparse=True), assemble)


def _subclass(args: tuple[Any, ...], storages: Storages) -> StoredTensor | None:
    rebuild, subclass, rebuild_args, state = args
    kind = subclass.name.rpartition(".")[2]
    if rebuild.name != "torch._utils._rebuild_wrapper_subclass":
        return _part(InertObject(rebuild.name, rebuild_args), storages)
    if kind not in ("DTensor", "ShardedTensor"):
        return None  # Other wrappers, such as torchao's, are read as the tensors inside them.
    saved = saved_dtensor if kind == "DTensor" else saved_sharded_tensor
    whole = Spec.of(rebuild_args[1].name, sizes(rebuild_args[2]))
    return saved(whole, state, lambda value: pickled_tensor(value, storages))


def _first_argument(args: tuple[Any, ...], storages: Storages) -> StoredTensor | None:
    return pickled_tensor(args[0], storages)


_BUILDERS: dict[str, Callable[[tuple[Any, ...], Storages], StoredTensor | None]] = {
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense_with_dtype,
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _first_argument,
    "torch._utils._rebuild_parameter_with_state": _first_argument,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first_argument,
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: Unreadable(NO_VALUES),
    "torch._utils._rebuild_nested_tensor": lambda *_: Unreadable(NESTED),
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.nn.parameter.Parameter": _first_argument,
}
