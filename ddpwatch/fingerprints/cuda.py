"""The compiled CUDA kernel, and the pinned host buffers that it writes its results to.

torch provides the kernel's memory and its stream. Completion is a flag in the buffer and not a CUDA
event, because querying an event from another thread ends a graph capture. For the same reason,
buffers are reused but never freed.
"""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable

import torch

from ddpwatch import _native
from ddpwatch.fingerprints.faults import capturing, wait_for
from ddpwatch.fingerprints.spans import Kernel, Poll, Queued, Spans

_SMALLEST = 1 << 12
_SLAB_BYTES = 1 << 21

_REINSTALL = "`DDPWATCH_CUDA=1 pip install --no-cache-dir --force-reinstall --no-deps .`"


class Transfer:
    """A buffer that is lent to the GPU, which sets its first byte when the results are in it."""

    def __init__(self, pool: Pool, address: int, size: int, results: range) -> None:
        self.address = address
        self.size = size
        self._pool = pool
        self._results = results
        self._records: bytes | None = None

    def poll(self) -> bytes | None:
        """Returns the results once they have arrived, and then gives the buffer back."""
        with self._pool.lock:
            if self._records is None and _native.flag_is_set(self.address):
                first = self.address + self._results.start
                self._records = ctypes.string_at(first, len(self._results))
                self._pool.take_back(self)
            return self._records


def _pin(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class Pool:
    """Lends buffers whose sizes are powers of two, cut from slabs because pinning is slow."""

    def __init__(self, allocate: Callable[[int], torch.Tensor] = _pin) -> None:
        self.lock = threading.RLock()
        self._cutting = threading.RLock()  # Pinning may wait for the GPU, and `poll` must not.
        self._allocate = allocate
        self._slabs: list[torch.Tensor] = []
        self._uncut = range(0)
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._lent: set[Transfer] = set()

    def lend(self, results: range) -> Transfer:
        """Lends a buffer that reaches to the end of `results`, the bytes that `poll` returns."""
        size = max(_SMALLEST, 1 << (results.stop - 1).bit_length())
        address = self._reuse(size) or self._cut(size)
        ctypes.memset(address, 0, 1)
        transfer = Transfer(self, address, size, results)
        with self.lock:
            self._lent.add(transfer)
        return transfer

    def take_back(self, transfer: Transfer) -> None:
        self._lent.remove(transfer)
        self._free[transfer.size].append(transfer.address)

    def abandon(self, transfer: Transfer) -> None:
        """Drops the buffer of a failed launch for good, since a queued copy may still use it."""
        with self.lock:
            self._lent.discard(transfer)

    def _reuse(self, size: int) -> int | None:
        with self.lock:
            if not self._free[size]:
                for transfer in list(self._lent):  # finished, perhaps, but never asked for
                    transfer.poll()
            return self._free[size].pop() if self._free[size] else None

    def _cut(self, size: int) -> int:
        with self._cutting:
            if len(self._uncut) < size:
                slab = self._allocate(max(size, _SLAB_BYTES))
                self._slabs.append(slab)
                self._uncut = range(slab.data_ptr(), slab.data_ptr() + slab.nbytes)
            address, self._uncut = self._uncut.start, self._uncut[size:]
            return address


pool = Pool()


def refuse_capture() -> None:
    if capturing():
        raise RuntimeError(
            "tensors cannot be fingerprinted while a CUDA graph is being captured; "
            "do it before or after the capture"
        )


def obstacle() -> str | None:
    """Returns why this build or this torch rules the kernel out, if either does."""
    if torch.version.hip:
        return "ddpwatch has no kernel for AMD GPUs"
    if _native.CUDA_BUILD is None:
        return f"ddpwatch was built without it; reinstall with {_REINSTALL}"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    return None


def advice(*, transient: bool) -> str:
    """Says what to do about a failed known-answer test."""
    if not transient:
        return "Test this GPU with `ddpwatch info` and a hardware diagnostic"
    return (
        f"It will be tried again. If the driver or the GPU does not suit this build "
        f"({_native.CUDA_BUILD}), set CUDA_HOME to a toolkit that does, and run {_REINSTALL}"
    )


def _read(spans: Spans) -> Poll:
    count = len(spans.positions)
    nbytes = _native.cuda_buffer_bytes(count)
    with torch.cuda.device(spans.device):
        # torch reuses freed memory in stream order, so this may be dropped before the launch runs.
        scratch = torch.empty(nbytes, dtype=torch.uint8, device=spans.device)
        stream = torch.cuda.current_stream()
        transfer = pool.lend(range(_native.cuda_results_offset(count), nbytes))
        try:
            _native.cuda_launch(
                spans.table,
                spans.device.index,
                stream.cuda_stream,
                transfer.address,
                scratch.data_ptr(),
                spans.rows,
                spans.strides,
            )
        except RuntimeError:
            pool.abandon(transfer)
            raise
    return Queued(transfer.poll, lambda: wait_for(stream))


KERNEL = Kernel("cuda", _read, takes_strides=True)
