"""Measures the fingerprint call's extra memory, and how it scales.

Needs Linux and 3 GiB of memory.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from functools import partial
from pathlib import Path

import torch
from common import tensor_lists
from common.harness import fastest_seconds, mebibytes, print_table
from common.tensor_lists import Shape, filled

from ddpwatch import fingerprints

ROUNDS = 15
# Not the wall clock: a busy machine interrupts every long call, but not every short one.
CLOCK = time.thread_time
MATRIX = (4096, 4096)  # 64 MiB in float32, so that even the smaller case is not read from a cache


def check(tensors: list[torch.Tensor]) -> object:
    """The call that a monitor makes."""
    return fingerprints.start(tensors).result()


def extra_mib(shapes: list[Shape], transposed: bool) -> float:
    """Includes the first call's known-answer test, and the pages of code that it touches."""
    tensors = [tensor.t() if transposed else tensor for tensor in filled(shapes, torch.float32)]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = mebibytes("VmRSS")
    check(tensors)
    return mebibytes("VmHWM") - before


def print_extra_memory() -> None:
    cases: dict[str, tuple[list[Shape], bool]] = {
        "128 MiB, contiguous": ([MATRIX] * 2, False),
        "1,280 MiB, contiguous": ([MATRIX] * 20, False),
        "10,000 tiny tensors": (tensor_lists.tiny(), False),
        "one transposed tensor of 512 MiB": ([(512, 1 << 18)], True),
    }
    # A fresh process for each, whose allocator has no freed memory to hide a cost in.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [[name, f"{pool.apply(extra_mib, case):.1f}"] for name, case in cases.items()]
    print_table("Extra memory at the peak of the first call", ["Tensors", "MiB"], rows)


def print_scaling() -> None:
    cases: dict[str, tuple[list[Shape], list[Shape]]] = {
        "bytes: 128 and 1,280 MiB": ([MATRIX] * 2, [(10 * MATRIX[0], MATRIX[1])] * 2),
        "tensors: 10,000 and 100,000": (tensor_lists.tiny(), tensor_lists.tiny(100_000)),
    }
    rows = []
    for name, sizes in cases.items():
        calls = {
            label: partial(check, filled(shapes, torch.float32))
            for label, shapes in zip(("small", "large"), sizes, strict=True)
        }
        small, large = fastest_seconds(calls, ROUNDS, budget=5, clock=CLOCK).values()
        rows.append([name, f"{small * 1e3:.1f}", f"{large * 1e3:.1f}", f"{large / small:.1f}"])
    print_table("Ten times the work", ["Of", "Small, ms", "Large, ms", "Ratio"], rows)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    print(f"The {fingerprints.prepare([])} kernel on one thread, torch {torch.__version__}.")
    print(f"Times are that thread's processor time, the best of up to {ROUNDS} rounds.")
    print_extra_memory()
    print_scaling()


if __name__ == "__main__":
    main()
