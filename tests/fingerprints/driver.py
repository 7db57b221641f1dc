"""Builds native/driver.cpp, and presents it to the planner as a kernel."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import subprocess
from pathlib import Path

from ddpwatch import _native
from ddpwatch.fingerprints import cpu
from ddpwatch.fingerprints.spans import Kernel, Poll, Spans

NATIVE = Path(__file__).parent / "native"
CSRC = Path(__file__).parents[2] / "csrc"

_CPU_SOURCES = {"kernels": [], "portable": [], "scalar": [], "threads": []}
_X86_SOURCES = {"avx2": ["-mavx2", "-mf16c"], "avx512": ["-mavx512f"]}
if "avx512" not in cpu.KERNELS:
    # Unoptimised, the kernel does not ask for registers of 64 bytes.
    _X86_SOURCES["avx512"] = [f"-I{NATIVE / 'avx512'}", "-O0", "-Wno-psabi"]

KERNELS = [name for name, usable in _native.cpu_kernels().items() if usable or name == "avx512"]
"""The CPU kernels that the driver can run here."""


def build(folder: Path, compiler: str, flags: list[str], machine: str = platform.machine()) -> str:
    sources = _CPU_SOURCES | (_X86_SOURCES if machine == "x86_64" else {})
    common = [compiler, "-std=c++20", "-pthread", f"-I{CSRC}", f"-I{NATIVE / 'shim'}", *flags]
    if machine == "x86_64":
        common.append("-DDDPWATCH_X86")
    for name, extra in sources.items():
        subprocess.run([*common, *extra, "-c", CSRC / f"cpu/{name}.cpp"], cwd=folder, check=True)
    objects = [f"{name}.o" for name in sources]
    subprocess.run([*common, NATIVE / "driver.cpp", *objects, "-odriver"], cwd=folder, check=True)
    return str(folder / "driver")


def _reach(tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.nbytes and (last + 1) * tensor.itemsize


def as_kernel(*command: str, leading_zeros: int = 0) -> Kernel:
    def read(spans: Spans) -> Poll:
        rows = spans.rows or [0] * 2 * len(spans.tensors)
        message = b"".join(
            struct.pack("<5Q", tensor.nbytes, offset, code, tensor.data_ptr() % 64, leading_zeros)
            + struct.pack("<2Q", *rows[2 * index : 2 * index + 2])
            + struct.pack("<Q40s", _reach(tensor), spans.strides[index] if spans.strides else b"")
            + ctypes.string_at(tensor.data_ptr(), _reach(tensor))
            for index, (tensor, offset, code) in enumerate(spans)
        )
        # The driver leaves its input to the operating system to free.
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            command, input=message, capture_output=True, env=environment, timeout=300
        )
        assert done.returncode == 0 and not done.stderr, done.stderr.decode()
        return lambda: done.stdout

    return Kernel(" ".join(command), read, takes_strides=True)
