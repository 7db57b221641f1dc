"""Times ddpwatch's CPU kernels beside a plain read loop and the usual alternatives.

Prints Markdown: speeds, the ratios that ddpwatch aims for, and the faults that each method misses.
Needs a C++ compiler and the `dev` extra.
"""

from __future__ import annotations

import argparse
import platform
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from common import tensor_lists
from common.harness import fastest_seconds, print_table
from common.read_loop import READ_LOOP, ReadLoop
from common.tensor_lists import filled, total_bytes
from matplotlib.figure import Figure
from parts import compared_methods as methods
from parts.compared_methods import Tensors, ddpwatch_name

GPT2 = "GPT-2 small"
LISTS = {
    GPT2: tensor_lists.gpt2_small(),
    "ResNet-50": tensor_lists.resnet50(),
    "10,000 tiny tensors": tensor_lists.tiny(),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
BYTE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)
BYTE_TARGET = 0.4

OURS = (*methods.KERNELS, methods.CHECKSUM, methods.STAGED)
BEST = methods.KERNELS[0].name
# On GPT-2 small: a method, what it is held against, and the least ratio in fp32 and in bf16.
TARGETS = [
    (ddpwatch_name("avx512"), READ_LOOP, 0.85, 0.75),
    (ddpwatch_name("avx2"), READ_LOOP, 0.75, 0.65),
    (methods.STAGED.name, BEST, 0.25, 0.25),
    (BEST, methods.HASH_TENSOR, 1.8, 1.8),
    (BEST, methods.SHA1, 6, 16),
]

# The reference would take most of the run, so it reads one tensor in this many.
REFERENCE_STRIDE = 25

Speeds = dict[str, float]
"""GB/s by method."""
Columns = dict[tuple[str, int], Speeds]
"""By dtype and number of threads."""


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return found[1] if found else platform.machine()


def threads_label(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def labels(columns: Columns) -> list[str]:
    return [f"{dtype}, {threads_label(threads)}" for dtype, threads in columns]


def measure(
    tensors: Tensors, loop: ReadLoop, by_broadcast: Callable[[], object], rounds: int
) -> Speeds:
    sample = tensors[len(tensors) // 2 % REFERENCE_STRIDE :: REFERENCE_STRIDE]
    calls: dict[str, Callable[[], object]] = {READ_LOOP: loop.over(tensors)}
    for method in (*OURS, methods.REFERENCE, *methods.ALTERNATIVES):
        calls[method.name] = partial(method.of, sample if method is methods.REFERENCE else tensors)
    calls[methods.BROADCAST] = by_broadcast
    return {
        name: total_bytes(sample if name == methods.REFERENCE.name else tensors) / seconds / 1e9
        for name, seconds in fastest_seconds(calls, rounds).items()
    }


def print_speeds(title: str, columns: Columns) -> None:
    names = next(iter(columns.values()))
    rows = ([name, *(f"{speeds[name]:.3g}" for speeds in columns.values())] for name in names)
    print_table(f"{title}, GB/s", ["Method", *labels(columns)], rows)


def target_rows(columns: Columns) -> Iterator[list[str]]:
    for method, baseline, *least in TARGETS:
        row = [f"{method} / {baseline}", " / ".join(map(str, least))]
        for (dtype, _), speeds in columns.items():
            if not {method, baseline} <= speeds.keys():  # this processor or this torch lacks one
                row.append("not measured")
                continue
            ratio = speeds[method] / speeds[baseline]
            row.append(f"{ratio:.2f}" + " (missed)" * (ratio < least[list(DTYPES).index(dtype)]))
        yield row


def print_cached_speeds(loop: ReadLoop, rounds: int) -> None:
    """A kernel that is no faster here than from memory is limited by arithmetic, not by reading."""
    torch.set_num_threads(1)
    columns: Columns = {}
    for label, dtype in DTYPES.items():
        tensors = filled([((512 << 10) // dtype.itemsize,)], dtype) * 200
        calls: dict[str, Callable[[], object]] = {READ_LOOP: loop.over(tensors)}
        calls |= {method.name: partial(method.of, tensors) for method in methods.KERNELS}
        seconds = fastest_seconds(calls, rounds)
        columns[label, 1] = {name: total_bytes(tensors) / seconds[name] / 1e9 for name in calls}
    print_speeds("One 512 KiB tensor that stays in the cache", columns)


def print_byte_speeds(loop: ReadLoop, rounds: int) -> None:
    torch.set_num_threads(1)
    rows = []
    for dtype in BYTE_DTYPES:
        tensors = filled(LISTS[GPT2], dtype)
        calls = {READ_LOOP: loop.over(tensors), BEST: partial(methods.KERNELS[0].of, tensors)}
        limit, ours = (
            total_bytes(tensors) / s / 1e9 for s in fastest_seconds(calls, rounds).values()
        )
        ratio = f"{ours / limit:.2f}" + " (missed)" * (ours / limit < BYTE_TARGET)
        rows.append([str(dtype).removeprefix("torch."), f"{limit:.3g}", f"{ours:.3g}", ratio])
    print_table(f"{GPT2} in 8 bits, 1 thread, GB/s", ["dtype", READ_LOOP, BEST, "Ratio"], rows)


def print_misses() -> None:
    judges = {
        m.name: m.notices for m in (methods.KERNELS[0], methods.CHECKSUM, *methods.ALTERNATIVES)
    }
    judges[methods.BROADCAST] = methods.broadcast_notices
    rows = ([name, *methods.misses(notices).values()] for name, notices in judges.items())
    print_table(f"Faults missed, of {methods.TRIALS} each", ["Method", *methods.FAULTS], rows)


def colour(method: str) -> str:
    if method == READ_LOOP:
        return "#333333"
    return "#1b6ec2" if method.startswith("ddpwatch") else "#b0b0b0"


def save_plot(path: str, title: str, panels: dict[str, Speeds]) -> None:
    """Draws one panel of bars for each entry of `panels`."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(title)
    row = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, speeds) in zip(row, panels.items(), strict=True):
        bars = axes.barh(list(speeds), list(speeds.values()), color=list(map(colour, speeds)))
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=name, xlabel="GB/s")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help=f"draw {GPT2}'s speeds on one thread")
    parser.add_argument("--rounds", type=int, default=15, help="the fastest one counts")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.plot and not Path(arguments.plot).parent.is_dir():
        parser.error(f"there is no folder for {arguments.plot}")

    thread_counts = sorted({1, torch.get_num_threads()})
    print(f"{processor()}, {threads_label(thread_counts[-1])}, torch {torch.__version__}.")
    print(f"Best of up to {arguments.rounds} interleaved rounds. The reference reads one tensor in")
    print(f"{REFERENCE_STRIDE}. The broadcast also occupies a second process.")
    loop = ReadLoop()
    results: dict[str, Columns] = {name: {} for name in LISTS}
    with methods.broadcasting_peer() as peer:
        for name, shapes in LISTS.items():
            for label, dtype in DTYPES.items():
                tensors = filled(shapes, dtype)
                check = peer.over(tensors)
                for threads in thread_counts:
                    torch.set_num_threads(threads)
                    results[name][label, threads] = measure(tensors, loop, check, arguments.rounds)
            print_speeds(name, results[name])
    print_byte_speeds(loop, arguments.rounds)
    print_cached_speeds(loop, arguments.rounds)
    header = ["Ratio", "Target (fp32 / bf16)", *labels(results[GPT2])]
    print_table(f"Targets on {GPT2}", header, target_rows(results[GPT2]))
    print_misses()
    if arguments.plot:
        panels = {label: results[GPT2][label, 1] for label in DTYPES}
        save_plot(arguments.plot, f"Reading {GPT2} on one thread of {processor()}", panels)


if __name__ == "__main__":
    main()
