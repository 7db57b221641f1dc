"""Recognises, among inert records, the calls by which torch would rebuild a tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.inert_pickle import STORAGE, InertObject, sizes
from ddpwatch.checkpoints.rank_shards import saved_dtensor, saved_sharded_tensor
from ddpwatch.checkpoints.regions import Blob
from ddpwatch.checkpoints.stored import (
    NESTED,
    NO_VALUES,
    Computed,
    Spec,
    StoredTensor,
    Strided,
    Unreadable,
)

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


def pickled_tensor(value: object, storages: Storages) -> StoredTensor | None:
    """The tensor that `value` describes, or None if it describes something else."""
    if not isinstance(value, InertObject) or not value.args:
        return None
    if value.name == STORAGE:
        return _view(value, storages, 0, (value.args[3],), (1,))
    if builder := _BUILDERS.get(value.name):
        return builder(value.args, storages)
    if value.name.startswith("torch._utils._rebuild"):
        return Unreadable(f"was saved through {value.name}, which ddpwatch does not read")
    return None


def storage_dtype(storage: InertObject) -> torch.dtype:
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
    dtype = dtype or storage_dtype(storage)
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
    """`x.conj()` is saved as the bytes of x and a flag."""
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
