"""Seeded tensors that reach every loop of every kernel, and how to compare the outcomes."""

from __future__ import annotations

import ctypes
import hashlib
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ddpwatch.fingerprints import Batch, Fingerprint, planner, reference
from ddpwatch.fingerprints.reading import ChecksumTable
from ddpwatch.fingerprints.spans import DTYPE_OF_FORMAT, Kernel, Poll, Spans

DTYPES = [*DTYPE_OF_FORMAT.values(), torch.bool, torch.complex64, torch.complex128]
VECTORISED = [torch.float32, torch.bfloat16, torch.float16]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def normal(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> torch.Tensor:
    if dtype.is_complex:
        return torch.randn(shape, generator=seeded(seed), dtype=dtype)
    values = torch.randn(shape, generator=seeded(seed))
    if dtype is torch.bool:
        return values > 0
    values = values if dtype.is_signed else values.abs()
    return (values if dtype.is_floating_point else values * 20).to(dtype)


def random_bits(count: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Includes NaN, Inf, subnormal and huge values, where the dtype has them."""
    size = [count * dtype.itemsize]
    return torch.randint(256, size, generator=seeded(seed), dtype=torch.uint8).view(dtype)


def flipped(tensor: torch.Tensor, *bits: int) -> torch.Tensor:
    """A copy with these bits inverted, counted from the tensor's start."""
    copy = tensor.clone()
    for bit in bits:
        copy.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    return copy


def every_dtype(device: str = "cpu") -> list[torch.Tensor]:
    numbers = [normal(n, dtype=dtype) for dtype in DTYPES for n in (1, 37, 5001)]
    bits = [random_bits(4500, dtype) for dtype in DTYPE_OF_FORMAT.values() if dtype.itemsize < 8]
    return [tensor.to(device) for tensor in numbers + bits]


def boundary_lengths(device: str = "cpu") -> list[torch.Tensor]:
    """Around a unit, a vector, a run, a tile and a chunk, with empty tensors at both ends."""
    edges = (4, 8, 16, 32, 1024, 2048, 4096, 8192)
    lengths = [0, *(edge + step for edge in edges for step in (-1, 0, 1)), 0, 0, 20_001, 0]
    return [normal(n, dtype=dtype, seed=n).to(device) for dtype in VECTORISED for n in lengths]


def unaligned_views(device: str = "cpu") -> list[torch.Tensor]:
    bases = [normal(4300, dtype=d).to(device) for d in (*VECTORISED, torch.int8, torch.float64)]
    return [base[start:] for base in bases for start in (1, 2, 3, 4, 7)]


def extreme_values(device: str = "cpu") -> list[torch.Tensor]:
    tensors = []
    for dtype in VECTORISED:
        tensors.append(torch.full([5000], torch.finfo(dtype).min, dtype=dtype))
        for position, value in ((0, math.nan), (2500, math.inf), (4999, -math.inf)):
            tensors.append(normal(5000, dtype=dtype))
            tensors[-1][position] = value
    return [tensor.to(device) for tensor in tensors]


def every_byte(device: str = "cpu") -> list[torch.Tensor]:
    """Each 8-bit format's values in its vector loop: small, large, all of them, and one NaN."""
    tensors, codes = [], torch.arange(256).to(torch.uint8)
    for dtype in (dtype for dtype in DTYPE_OF_FORMAT.values() if dtype.itemsize == 1):
        sizes = codes.view(dtype).double().abs()
        finite = codes[sizes.argsort()[: int(sizes.isfinite().sum())]]
        # Sorted by size, and in parts, so that no large value hides a wrong small one.
        for chosen in (
            *finite.split(32),
            finite[-1:],
            finite[finite.long().argmax()][None],
            finite,
        ):
            picks = torch.randint(len(chosen), [4100], generator=seeded(len(tensors)))
            tensors.append(chosen[picks].view(dtype))
        for broken in codes[~sizes.isfinite()][[0, -1]] if len(finite) < 256 else ():
            tensors.append(
                finite[:64].repeat(80).index_fill(0, torch.tensor(2077), broken).view(dtype)
            )
    return [tensor.to(device) for tensor in tensors]


def strided_views(device: str = "cpu") -> list[torch.Tensor]:
    """Permuted, sliced and expanded, with every item size. Some are too irregular for a kernel."""
    chance, views = random.Random(0), []
    for dtype in (*VECTORISED, torch.int8, torch.float64, torch.complex64, torch.complex128):
        views.append(
            normal(24, 19, 3, 3, dtype=dtype).to(device, memory_format=torch.channels_last)
        )
        for dims in range(1, 7):
            shape = [chance.randint(1, 2 + 60 // dims**2) for _ in range(dims)]
            view = normal(*shape, dtype=dtype).to(device).permute(chance.sample(range(dims), dims))
            views += view, view[..., 1::2], view[:1].expand(3, *view.shape[1:])
    wide = normal(301, 257).to(device)
    wide[200, 100] = math.inf
    return [*views, wide.t(), wide[:, 3:], wide[1, 1].expand(70)]


SUITES = [every_dtype, boundary_lengths, unaligned_views, extreme_values, every_byte, strided_views]


@dataclass(frozen=True)
class Backend:
    """Forces a kernel."""

    kernel: Kernel
    device: str = "cpu"

    def batch(self, tensors: Sequence[torch.Tensor], checksums: bool = False) -> Batch:
        moved = [t if t.device.type == self.device else t.to(self.device) for t in tensors]
        return planner.read(moved, lambda _: self.kernel, checksums=checksums).result(timeout=60)

    def checksums(self, tensors: Sequence[torch.Tensor]) -> list[tuple[int, bool]]:
        """Each with whether the tensor holds a value that is not zero."""
        batch = self.batch(tensors, checksums=True)
        assert not batch.unreadable
        (found := ChecksumTable()).extend(batch)
        return list(zip(found.values, map(bool, found.non_zero), strict=True))

    def __call__(self, *tensors: torch.Tensor) -> list[Fingerprint]:
        batch = self.batch(tensors)
        assert not batch.unreadable
        return [found for found in batch if found is not None]


_reference_results: dict[bytes, Poll] = {}


def _read_once(spans: Spans) -> Poll:
    """The reference is slow, and each kernel is compared with it on the same tensors."""
    digest = hashlib.sha256(repr(spans.rows).encode())
    for tensor, offset, request in spans:
        digest.update(repr((tensor.nbytes, offset, request)).encode())
        digest.update(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    if (key := digest.digest()) not in _reference_results:
        _reference_results[key] = reference.KERNEL.read(spans)
    return _reference_results[key]


by_reference = Backend(Kernel("reference", _read_once))


def assert_same(found: Sequence[Fingerprint], expected: Sequence[Fingerprint]) -> None:
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a.hash, a.nbytes, a.finite) == (b.hash, b.nbytes, b.finite), position
        assert (a.moment, a.parity) == (b.moment, b.parity), position
        assert math.dist(a.sketch, b.sketch) <= 1e-6 * math.hypot(*b.sketch), position
