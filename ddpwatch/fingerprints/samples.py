"""Hashes a few elements of some tensors into rows of host memory. It never waits for a GPU."""

import ctypes
import functools
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ddpwatch import _native
from ddpwatch.compat import internals
from ddpwatch.core.log import log
from ddpwatch.core.step_history import MAX_ROWS
from ddpwatch.fingerprints import cuda
from ddpwatch.fingerprints.backends import kernel_for
from ddpwatch.fingerprints.plain import PLAIN_TYPES
from ddpwatch.fingerprints.spans import TENSORS, UNQUANTIZED_FORMATS

_LAST_QUEUED = 1
_WIDTH_UNIT = 128
"""Rows have room to spare, so that a new parameter group seldom needs new memory."""
_POLL_SECONDS = 0.005


class Request(NamedTuple):
    """What is to be written into one word of a row."""

    word: int
    runs: int = 4
    """The number of 64-byte runs to hash, which are spread over the tensor."""
    path: tuple[object, ...] = ()
    """Leads from the value that is given, or from the target of a weak reference, to what is read.

    A first string names an attribute. The rest are indices and keys, and a missing key gives None.
    The caller must keep alive a key that is no number or string.
    """

    @classmethod
    def value(cls, word: int, *path: object) -> "Request":
        """Requests a number or a scalar tensor, as a float64."""
        return cls(word, 0, path)


def can_sample(tensor: Tensor) -> bool:
    local = internals.local_tensor(tensor)
    plain = type(local) in PLAIN_TYPES and local.layout is torch.strided and not local.is_nested
    return (
        plain and local.is_contiguous() and local.numel() > 0 and local.dtype in UNQUANTIZED_FORMATS
    )


class RowMemory:
    """A ring of rows. With a GPU it is pinned memory, which the GPU writes its hashes to."""

    def __init__(self, gpu: torch.device | None = None, row_words: int = _WIDTH_UNIT) -> None:
        self.gpu, self.row_words = gpu, -(-row_words // _WIDTH_UNIT) * _WIDTH_UNIT
        # Row 0 is reserved for the pool's flag and the kernel's progress.
        size = (MAX_ROWS + 1) * 8 * self.row_words
        if gpu is None:
            memory = (ctypes.c_char * size)()
        else:
            memory = (ctypes.c_char * size).from_address(cuda.pool.lend(range(size, size)).address)
            ctypes.memset(memory, 0, size)
        self.address = ctypes.addressof(memory)
        self.words = memoryview(memory).cast("B").cast("Q")
        if gpu is not None:
            weakref.finalize(self, _give_back, self.words).atexit = False

    def start_of(self, step: int) -> int:
        """Returns the index in `words` at which this step's row begins."""
        return (1 + step % MAX_ROWS) * self.row_words

    def wait(self, seconds: float) -> None:
        """Waits until the GPU has written its hashes. It makes no CUDA call, which could hang."""
        deadline = time.monotonic() + seconds
        while not _is_delivered(self.words) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def reader(self, requests: Sequence[Request]) -> _native.SampleReader:
        """Returns a reader that writes to this memory. The caller must keep this object alive."""
        device, stream_of = -1 if self.gpu is None else self.gpu.index, internals.raw_stream
        return _native.SampleReader(TENSORS, requests, self.address, device, stream_of)


def _is_delivered(words: memoryview) -> bool:
    return not words[_LAST_QUEUED] or words[words[_LAST_QUEUED]] != 0


def _give_back(words: memoryview) -> None:
    """Sets the pool's flag. Memory that the GPU may still write to is never lent again."""
    if _is_delivered(words):
        words[0] = 1


def works_on(device: torch.device) -> bool:
    """Whether it is a GPU whose tensors can be sampled. The first call waits for it."""
    return device.type == "cuda" and kernel_for(device) is cuda.KERNEL and _agrees(device)


@functools.cache
def _agrees(gpu: torch.device) -> bool:
    values = (torch.arange(3001, device="cpu") * 7919 % 509 - 254).float() / 64
    values[-1] = torch.inf
    on_host = [values, values.bfloat16(), values[:3].half(), values[:70] * 0]
    tensors, memory = [*on_host, *(each.to(gpu) for each in on_host)], RowMemory(gpu)
    start = memory.start_of(0)
    memory.reader([Request(word, 32) for word in range(len(tensors))]).read(tensors, start)
    torch.cuda.current_stream(gpu).synchronize()
    tokens = memory.words[start : start + len(tensors)].tolist()
    if not (passed := tokens[: len(on_host)] == tokens[len(on_host) :]):
        log.warning(
            f"ddpwatch: the step history's kernel gave a wrong answer on {gpu}, so no tensor is "
            "sampled there. The checks are not affected"
        )
    return passed
