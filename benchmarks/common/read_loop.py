"""A plain loop that reads memory, whose speed is the limit for any fingerprint."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

READ_LOOP = "read loop"

_PIECE_BYTES = 1 << 20


class ReadLoop:
    """The loop of read_loop.cpp, built for this processor. It spends no time in Python."""

    def __init__(self) -> None:
        flags = ["-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", "-pthread"]
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("read_loop.cpp"), f"{folder}/read_loop.so"
            subprocess.run(["c++", *flags, source, "-o", library], check=True)
            self._read = ctypes.CDLL(library).read_loop
        self._read.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint]
        self._read.restype = ctypes.c_uint64

    def over(self, tensors: list[torch.Tensor]) -> Callable[[], int]:
        numbers: list[int] = []
        for tensor in tensors:
            for at in range(0, tensor.nbytes, _PIECE_BYTES):
                numbers += (tensor.data_ptr() + at, min(_PIECE_BYTES, tensor.nbytes - at))
        pieces = (ctypes.c_uint64 * len(numbers))(*numbers)
        return lambda: int(self._read(pieces, len(pieces) // 2, torch.get_num_threads()))
