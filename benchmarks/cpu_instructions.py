"""Counts the vector instructions in the CPU kernels' hot loops, and the speed that they allow.

Needs an x86-64 machine with a C++ compiler and objdump. It counts for AVX-512 on any of them, but
can time only the instructions that this processor has.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from common.harness import print_table

from ddpwatch.fingerprints import cpu

FOLDER = Path(__file__).resolve().parent
FLAGS = {"avx2": ["-mavx2", "-mf16c"], "avx512": ["-mavx512f"]}
# By a pattern in the name of the function that holds the loop.
LOOPS = {
    "float32": "read_runs<.*Builtin<float",
    "bfloat16": "read_runs<.*BFloat16",
    "float8_e4m3fn": "read_runs<.*SmallFloat<unsigned char, 3, 7",
    "float8_e5m2": "read_runs<.*SmallFloat<unsigned char, 2, 15",
    "int8": "read_runs<.*Builtin<signed char",
    "checksum": "checksum_s|read_span",
}


def compile_to(output: str, source: Path, *flags: str) -> None:
    common = ["-std=c++17", "-O3", "-fPIC"]
    subprocess.run(["c++", *common, *flags, source, "-o", output], check=True)


def per_cache_line(function: str) -> float:
    """Counts the arithmetic in the shortest loop that prefetches. One prefetch is 64 bytes."""
    code = [(int(at, 16), op, rest) for at, op, rest in re.findall(r"(\w+):\t(\w+)(.*)", function)]
    jumps = (
        (int(rest.split()[0], 16), at) for at, op, rest in code if op[0] == "j" and "*" not in rest
    )
    loops = ([op for at, op, _ in code if first <= at <= last] for first, last in jumps)
    loop = min((loop for loop in loops if "prefetcht0" in loop), key=len)
    arithmetic = [op for op in loop if op[0] == "v" and not op.startswith("vmov")]
    return len(arithmetic) / loop.count("prefetcht0")


def counts(kernel: str, folder: str) -> dict[str, float]:
    built = f"{folder}/{kernel}.o"
    compile_to(built, FOLDER.parent / "csrc" / "cpu" / f"{kernel}.cpp", "-c", *FLAGS[kernel])
    listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", built], text=True)
    functions = {text.partition("\n")[0]: text for text in listing.split("\n\n")}
    return {
        name: per_cache_line(
            next(text for title, text in functions.items() if re.search(part, title))
        )
        for name, part in LOOPS.items()
    }


def additions_per_second(kernel: str, folder: str) -> float:
    compile_to(f"{folder}/rate", FOLDER / "parts" / "vector_rate.cpp", *FLAGS[kernel])
    return float(subprocess.check_output([f"{folder}/rate"], text=True))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        for kernel in FLAGS:
            found = counts(kernel, folder)
            columns[f"{kernel}: instructions per 64 bytes"] = [f"{n:.1f}" for n in found.values()]
            if kernel in cpu.KERNELS:
                rate = additions_per_second(kernel, folder) / 1e9
                title = f"{kernel}: most GB/s, at {rate:.1f} billion a second"
                columns[title] = [f"{64 * rate / n:.1f}" for n in found.values()]
    rows = zip(LOOPS, *columns.values(), strict=True)
    print_table("Vector arithmetic in the hot loops", ["Loop", *columns], rows)


if __name__ == "__main__":
    main()
