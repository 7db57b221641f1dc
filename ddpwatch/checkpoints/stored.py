"""The tensors of a checkpoint, which are described when it is opened and read when asked for."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.files import Blob, Region
from ddpwatch.core.boxes import Box, cut_axes, tiles
from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.text import dtype_name

BLOCK_ELEMENTS = 1 << 18
MAX_DIMENSIONS = 64
MAX_REPEATED = 1 << 28
"""The most elements that `expand` may add to those that a file stores."""

ONE_SHARD = (
    "holds only one rank's shard ({kind}); name a folder with every rank's file, save with "
    "torch.distributed.checkpoint, or gather a full state dict first"
)
NO_VALUES = "is on the meta device, so it has no values"
NESTED = "is a nested tensor, which ddpwatch does not read"

_MAX_CUT_AXES = 8
"""Each such axis doubles the corners that `tiles` looks at."""


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) > MAX_DIMENSIONS:
        raise Unusable(f"a tensor has {len(shape):,} dimensions; the limit is {MAX_DIMENSIONS}")
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise Unusable("damaged: a tensor's shape is not valid")
    return tuple(shape)


def limit_repeats(elements: int) -> None:
    if elements > MAX_REPEATED:
        raise Unusable(
            f"its expanded views repeat {elements:,} elements; the limit is {MAX_REPEATED:,}"
        )


@dataclass(frozen=True)
class Spec:
    """A tensor's dtype, shape and layout."""

    dtype: str
    shape: tuple[int, ...]
    sparse: bool = False

    @classmethod
    def of(cls, dtype: object, shape: tuple[int, ...], sparse: bool = False) -> "Spec":
        return cls(dtype_name(dtype), checked_shape(shape), sparse)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return self.dtype.startswith(("float", "bfloat"))

    @property
    def quantised(self) -> bool:
        return self.dtype.startswith(("qint", "quint"))


class StoredTensor(ABC):
    """A tensor of a checkpoint, whose values are read only when asked for."""

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @abstractmethod
    def load(self) -> torch.Tensor:
        """Returns the whole tensor on the CPU: dequantised, but possibly sparse or strided."""

    @property
    def identity(self) -> Hashable:
        """A value that is equal for two names of one tensor, such as tied weights."""
        return id(self)

    @property
    def has_values(self) -> bool:
        """False for a manifest's tensor, of which only the fingerprint is known."""
        return True

    def blocks(self) -> Iterator[torch.Tensor]:
        """Yields the values in row-major order, as flat, non-empty tensors of bounded size."""
        tensor = self.load()
        yield from split_blocks(tensor.to_dense() if self.spec.sparse else tensor)

    def read_fingerprint(self, dtype: str | None = None) -> Fingerprint:
        """Returns the fingerprint of the values, after a cast to `dtype` if that is given."""
        # Imported here, since nothing else in a comparison of files needs the kernels.
        from ddpwatch.fingerprints import fingerprint, pieces

        if (spec := self.spec).sparse or spec.quantised:
            tensor = self.load()
            return fingerprint([tensor.to(getattr(torch, dtype)) if dtype else tensor])[0]
        return pieces.read_stream(self.blocks(), spec.numel, getattr(torch, dtype or spec.dtype))


def split_blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields flat blocks. It cuts before it flattens, so a strided view is never copied whole."""
    if tensor.numel() == 0:
        return
    if tensor.numel() <= BLOCK_ELEMENTS:
        # contiguous() leaves any stride on a single element, and view(dtype) rejects that.
        yield tensor.contiguous().as_strided((tensor.numel(),), (1,))
        return
    rows = BLOCK_ELEMENTS // tensor[0].numel()
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from split_blocks(part)


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Strided(StoredTensor):
    """A view of bytes in a file. The offset and the strides count elements."""

    blob: Blob
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and n >= 0 for n in (self.offset, *self.strides)):
            raise Unusable("damaged: a tensor's offset or strides are not valid")
        if self.spec.numel and (self.offset + self._span) * self.dtype.itemsize > self.blob.size:
            raise Unusable(
                "a tensor needs more bytes than were saved for it: the file is damaged, "
                "or the tensor's storage had been freed, as FSDP does"
            )
        limit_repeats(self.repeated)

    @property
    def spec(self) -> Spec:
        return Spec.of(self.dtype, self.shape)

    @property
    def repeated(self) -> int:
        """The number of elements beyond those that the file stores, as after `expand`."""
        numel = self.spec.numel
        return numel and max(numel - self._span, 0)

    def narrow(self, axis: int, start: int, length: int) -> "Strided":
        if not 0 <= start <= start + length <= self.shape[axis]:
            raise Unusable("damaged: a tensor is shorter than its parts need")
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, offset=self.offset + start * self.strides[axis], shape=shape)

    @property
    def identity(self) -> Hashable:
        return self

    def load(self) -> torch.Tensor:
        if self.spec.numel == 0:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self._read(0, self._span).as_strided(self.shape, self.strides)

    def blocks(self) -> Iterator[torch.Tensor]:
        axes = zip(self.shape, self.strides, row_major_strides(self.shape), strict=True)
        if isinstance(self.blob, Region) and all(n == 1 or s == dense for n, s, dense in axes):
            total = self.spec.numel
            for start in range(0, total, BLOCK_ELEMENTS):
                yield self._read(start, min(BLOCK_ELEMENTS, total - start))
        else:
            yield from super().blocks()

    @property
    def _span(self) -> int:
        return 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    def _read(self, start: int, count: int) -> torch.Tensor:
        width = self.dtype.itemsize
        data = self.blob.read((self.offset + start) * width, count * width)
        return torch.frombuffer(data, dtype=torch.uint8).view(self.dtype)


@dataclass(frozen=True)
class Computed(StoredTensor):
    """A tensor that has to be put together in memory, such as a sparse or a quantised one."""

    description: Spec
    compute: Callable[[], torch.Tensor]
    source: Hashable = None
    """What its values come from. Tensors with an equal source count as tied."""

    @property
    def spec(self) -> Spec:
        return self.description

    @property
    def identity(self) -> Hashable:
        return id(self) if self.source is None else self.source

    def load(self) -> torch.Tensor:
        return self.compute()


@dataclass(frozen=True)
class Unreadable(StoredTensor):
    """A tensor that cannot be read. It fails only when used, since it may not be selected."""

    reason: str

    @property
    def spec(self) -> Spec:
        raise Unusable(self.reason)

    def load(self) -> torch.Tensor:
        raise Unusable(self.reason)


@dataclass(frozen=True)
class KeyedTensor:
    """A tensor and the keys that lead to it."""

    path: tuple[str, ...]
    tensor: StoredTensor | None
    """None stands for a NumPy array, which is never read, but which a note must mention."""
    persistent: bool = True
    """False for a tensor that a module holds outside its state dict."""

    @property
    def dotted(self) -> str:
        return ".".join(self.path)


@dataclass(frozen=True)
class Chunk:
    """One saved part of a tensor. What it opens has the box's elements, in any shape."""

    box: Box
    open: Callable[[], StoredTensor]

    @classmethod
    def of(cls, box: Box, tensor: StoredTensor) -> "Chunk":
        return cls(box, lambda: tensor)


def from_chunks(spec: Spec, chunks: Iterable[Chunk], source: Hashable = None) -> StoredTensor:
    """Joins the parts of a tensor. Tensors with an equal `source` count as tied."""
    return _joined(spec, spec.shape, chunks, source)


def end_to_end(shape: tuple[int, ...], parts: Sequence[StoredTensor]) -> StoredTensor:
    """Joins flat tensors that follow each other into one of this shape."""
    chunks, start = [], 0
    for part in parts:
        chunks.append(Chunk.of(Box((start,), (part.spec.numel,)), part))
        start += part.spec.numel
    return _joined(Spec.of(parts[0].spec.dtype, shape), (math.prod(shape),), chunks, None)


def _joined(
    spec: Spec, grid: tuple[int, ...], chunks: Iterable[Chunk], source: Hashable
) -> StoredTensor:
    """Joins chunks that must cover `grid`, the shape in which their boxes lie, exactly once."""
    filled = sorted((chunk for chunk in chunks if chunk.box.numel), key=lambda chunk: chunk.box)
    saved = sum(chunk.box.numel for chunk in filled)
    if saved != spec.numel:
        return Unreadable(f"has {spec.numel:,} elements, but its saved chunks hold {saved:,}")
    if len(cut_axes(grid, boxes := [chunk.box for chunk in filled])) > _MAX_CUT_AXES:
        return Unreadable(f"is cut along more than {_MAX_CUT_AXES} axes, which is the limit")
    if not tiles(grid, boxes):
        return Unreadable("has saved chunks that overlap, and leave a gap")
    load = functools.partial(_put_together, spec, grid, filled)
    if all(_is_consecutive(box, grid) for box in boxes):
        return _ConsecutiveChunks(spec, load, source, tuple(filled))
    return Computed(spec, load, source)


@dataclass(frozen=True)
class _ConsecutiveChunks(Computed):
    """A tensor whose chunks follow each other in row-major order, as FSDP's shards do."""

    chunks: tuple[Chunk, ...] = ()

    def blocks(self) -> Iterator[torch.Tensor]:
        for chunk in self.chunks:
            yield from chunk.open().blocks()


def _put_together(spec: Spec, grid: tuple[int, ...], chunks: Sequence[Chunk]) -> torch.Tensor:
    if len(chunks) == 1:
        return chunks[0].open().load().reshape(spec.shape)
    whole = torch.zeros(grid, dtype=getattr(torch, spec.dtype), device="cpu")
    for chunk in chunks:
        whole[chunk.box.slices] = chunk.open().load().reshape(chunk.box.size)
    return whole.view(spec.shape)


def _is_consecutive(box: Box, grid: tuple[int, ...]) -> bool:
    """Tells whether the box's elements are consecutive in row-major order."""
    first = next((axis for axis, size in enumerate(box.size) if size > 1), len(box.size))
    return box.size[first + 1 :] == grid[first + 1 :]
