"""Tensors that are described now and read later."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ddpwatch.checkpoints.errors import Unusable
from ddpwatch.checkpoints.regions import Blob, Region

BLOCK_ELEMENTS = 1 << 18
MAX_DIMENSIONS = 64
MAX_REPEATED = 1 << 28
"""The elements that `expand` may add to those that a file stores."""

ONE_SHARD = (
    "holds only one rank's shard ({kind}); name a folder with every rank's file, save with "
    "torch.distributed.checkpoint, or gather a full state dict first"
)
NO_VALUES = "is on the meta device, so it has no values"
NESTED = "is a nested tensor, which ddpwatch does not read"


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
        return cls(str(dtype).removeprefix("torch."), checked_shape(shape), sparse)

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
        """The whole tensor, on the CPU."""

    @property
    def identity(self) -> Hashable:
        """Equal for two names of one tensor, as tied weights are."""
        return id(self)

    def blocks(self) -> Iterator[torch.Tensor]:
        """The values in row-major order, as flat, non-empty tensors of bounded size."""
        tensor = self.load()
        yield from split_blocks(tensor.to_dense() if self.spec.sparse else tensor)


def split_blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Cuts before it flattens, so that a strided or expanded view is never copied whole."""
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
        """How many more elements it has than the file stores for it."""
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
    """Fails only when it is used, since it may be beside the weights and not among them."""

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
    # None is a NumPy array: never read, but listed, so that it is not passed over in silence.
    tensor: StoredTensor | None
    # False for what a module holds outside its state dict.
    persistent: bool = True

    @property
    def dotted(self) -> str:
        return ".".join(self.path)
