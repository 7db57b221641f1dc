"""What a kernel is given: contiguous stretches of tensors, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

Poll = Callable[[], "bytes | None"]
"""Returns a record for each span, or None while they are on their way. Any thread may call it."""


@dataclass(frozen=True)
class Queued:
    """The `Poll` of a read that a device has yet to make."""

    poll: Poll
    wait: Callable[[], None]
    """Blocks until the read is done. Unlike polling, it raises if the device has failed."""

    def __call__(self) -> bytes | None:
        return self.poll()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A uint8 view of a span's tensor, which is not empty."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


@dataclass
class Spans:
    """Spans on one device, as parallel lists because an object for each would double the cost."""

    device: torch.device
    table: list[int] = field(default_factory=list)
    """Address, length, offset and request of each span. A request is a format, which
    `_native.CHECKSUM_REQUEST` may be added to."""
    tensors: list[torch.Tensor] = field(default_factory=list)
    """Keeps each span's memory alive."""
    positions: list[int] = field(default_factory=list)
    """Which of the caller's tensors each span belongs to."""
    rows: list[int] = field(default_factory=list)
    """Empty, or for each span the bytes of a row and from one row's start to the next."""

    def add(self, position: int, tensor: torch.Tensor, offset: int, request: int) -> None:
        self.table += (tensor.data_ptr(), tensor.nbytes, offset, request)
        self.tensors.append(tensor)
        self.positions.append(position)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int, int]]:
        """Yields each span's tensor, offset and request."""
        return zip(self.tensors, self.table[2::4], self.table[3::4], strict=True)


@dataclass(frozen=True)
class Kernel:
    """One implementation of the fingerprint."""

    name: str
    read: Callable[[Spans], Poll]
