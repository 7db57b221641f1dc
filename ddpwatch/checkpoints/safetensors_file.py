"""Reads a safetensors file: a length, a JSON header, then the values.

The safetensors package maps the whole file. Reading by offset bounds memory, and needs no package.
"""

import math
from typing import Any

import torch

from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.files import Region, parse_json
from ddpwatch.checkpoints.stored import (
    KeyedTensor,
    StoredTensor,
    Strided,
    Unreadable,
    checked_shape,
    row_major_strides,
)

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER_BYTES


def read_safetensors(file: Region) -> list[KeyedTensor]:
    length = int.from_bytes(file.read(0, 8), "little")
    try:
        header = parse_json(file.read(8, length), "its safetensors header")
    except ValueError as error:
        raise Unusable("damaged: its safetensors header is not valid JSON") from error
    metadata = header.pop("__metadata__", None) or {}
    end = 8 + length + max((fields["data_offsets"][1] for fields in header.values()), default=0)
    if file.part(0, end).size < file.size:
        raise Unusable(f"damaged: {file.size - end:,} bytes follow its last tensor")
    tensors = {name: _tensor(file, 8 + length, name, fields) for name, fields in header.items()}
    # save_model() drops all but one name of a tied weight, and notes here which one it kept.
    dropped = {
        n: tensors[kept] for n, kept in metadata.items() if kept in tensors and n != "format"
    }
    return [KeyedTensor((name,), tensor) for name, tensor in (dropped | tensors).items()]


def _tensor(file: Region, data_start: int, name: str, fields: dict[str, Any]) -> StoredTensor:
    dtype = getattr(torch, _DTYPE_NAMES.get(fields["dtype"], ""), None)
    if dtype is None:
        return Unreadable(f"has dtype {fields['dtype']}, which this torch does not have")
    shape = checked_shape(list(map(int, fields["shape"])))
    if fields["dtype"] == "F4":  # The header counts values, where torch counts pairs of them.
        shape = (*shape[:-1], shape[-1] // 2)
    begin, end = fields["data_offsets"]
    if begin < 0 or end - begin != math.prod(shape) * dtype.itemsize:
        raise Unusable(f"damaged: the length of {name} does not fit its shape and dtype")
    data = file.part(data_start + begin, end - begin)
    return Strided(data, dtype, 0, shape, row_major_strides(shape))
