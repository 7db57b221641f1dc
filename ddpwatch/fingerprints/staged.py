"""Reads a device that has no kernel: copies its tensors to the host, for a CPU kernel to read."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator

import torch

from ddpwatch import _native
from ddpwatch.fingerprints.spans import Kernel, Poll, Spans, bytes_of

NAME = "staged"
BUFFER_BYTES = 32 << 20
"""The size of each of the two buffers: enough for the CPU kernel to use up to 16 threads."""

_CPU = torch.device("cpu")
_CACHE_LINE = 64

_memory_in_use = threading.Lock()


def through(cpu_kernel: Kernel) -> Kernel:
    return Kernel(NAME, functools.partial(_read, cpu_kernel))


@functools.cache
def _memory(nbytes: int, pinned: bool) -> tuple[torch.Tensor, ...]:
    """Returns the two buffers, which are never freed: a failed GPU would refuse that call."""
    with torch.inference_mode(False):
        return tuple(torch.empty(2, nbytes, dtype=torch.uint8, device=_CPU, pin_memory=pinned))


class _Buffer:
    """Host memory that takes pieces of spans until it is full."""

    def __init__(self, memory: torch.Tensor, stream: torch.cuda.Stream | None) -> None:
        self._memory, self._stream = memory, stream
        self._copied: torch.cuda.Event | None = None
        self._spans = Spans(_CPU)
        self._used = 0

    def has_room(self, piece: torch.Tensor) -> bool:
        return self._used + len(piece) <= len(self._memory)

    def add(self, index: int, piece: torch.Tensor, offset: int, request: int) -> None:
        copy = self._memory[self._used : self._used + len(piece)]
        copy.copy_(piece, non_blocking=self._stream is not None)
        self._spans.add(index, copy, offset, request)
        self._used += len(piece) + -len(piece) % _CACHE_LINE

    def close(self) -> None:
        """Marks the end of its copies, so that `read` need not wait for later ones."""
        if self._stream is not None:
            self._copied = self._stream.record_event()

    def read(self, kernel: Kernel) -> tuple[list[int], bytes]:
        """Waits for the copies and reads them, which leaves the buffer empty."""
        if self._copied is not None:
            self._copied.synchronize()
        spans, self._spans, self._used = self._spans, Spans(_CPU), 0
        return spans.positions, kernel.read(spans)() or b""


def _pieces(spans: Spans) -> Iterator[tuple[int, torch.Tensor, int, int]]:
    for index, (tensor, offset, request) in enumerate(spans):
        for begin in range(0, tensor.nbytes, BUFFER_BYTES):
            yield index, bytes_of(tensor)[begin : begin + BUFFER_BYTES], offset + begin, request


def _stream_of(device: torch.device) -> torch.cuda.Stream | None:
    """Returns the stream of an NVIDIA or AMD GPU. Other devices make plain, blocking copies."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _read(cpu_kernel: Kernel, spans: Spans) -> Poll:
    """Reads the spans. The device fills one buffer while the processor reads the other."""
    stream, parts = _stream_of(spans.device), []
    with _memory_in_use:
        halves = _memory(BUFFER_BYTES, pinned=spans.device.type == "cuda")
        filling, full = (_Buffer(half, stream) for half in halves)
        for index, piece, offset, request in _pieces(spans):
            if not filling.has_room(piece):
                filling.close()
                parts.append(full.read(cpu_kernel))
                filling, full = full, filling
            filling.add(index, piece, offset, request)
        filling.close()
        parts += [full.read(cpu_kernel), filling.read(cpu_kernel)]
    records, _, _ = _native.combine(len(spans.positions), parts)
    return lambda: records
