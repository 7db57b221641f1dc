"""Sizes past 32 bits, and the memory that a read needs."""

import ctypes
import mmap
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from ddpwatch.fingerprints import cpu, fingerprint
from tests.fingerprints.samples import Backend
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's memory manager")

_M_MMAP_THRESHOLD = -3


def _resident_mib(field):
    return int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _extra_mib(rank, kernel, expressions):
    # With this threshold glibc returns freed memory at once, so that the peak is what was in use.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 65536)
    os.environ["DDPWATCH_KERNEL"] = kernel
    fingerprint([torch.ones(1 << 12)])  # Pages of code count as resident once they have run.
    found = []
    for expression in expressions:
        tensor = eval(expression)
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_mib("VmRSS")
        fingerprint([tensor])
        found.append(_resident_mib("VmHWM") - before)
    return found


def extra_mib(*expressions, kernel=""):
    """Returns the memory that the read of each tensor takes, in a process of its own."""
    return run_ranks(_extra_mib, 1, kernel, expressions, store=None)[0].value


@pytest.fixture(scope="module")
def huge():
    """Pages that were never written all map to one page of zeros, so this takes no memory."""
    memory = mmap.mmap(-1, 2**32 + 2**20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=torch.bfloat16)


@pytest.mark.parametrize("kernel", cpu.KERNELS)
def test_a_tensor_over_4_gib(huge, kernel):
    torch.set_num_threads(2)
    read, index = Backend(cpu.KERNELS[kernel]), 2**31 + 12_345
    huge[index] = 0
    (before,) = read(huge)
    huge[index] = 3
    (after,) = read(huge)
    assert before.nbytes == huge.nbytes > 2**32
    assert before.hash == 0x5A3F896AA058E0D6  # frozen
    assert before.locate(after, huge.itemsize) == index
    assert before.distance(after) == 3


def test_scratch_memory_is_bounded():
    contiguous, *copied = extra_mib(
        "torch.ones(64 << 20)",
        "torch.ones(64, 1 << 20).t()",
        "torch.ones(1).expand(2, 128 << 20)",
    )
    assert contiguous < 4
    assert max(copied) < 32


def test_the_reference_works_in_chunks():
    assert extra_mib("torch.ones(6 << 20)", kernel="reference")[0] < 24
