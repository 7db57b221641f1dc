"""Times `ddpwatch.manifest`: against a gather and SHA-256, by size, and by the kind of shard."""

import argparse
import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from common.harness import fastest_seconds, isolate, mebibytes, on_ranks, print_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ddpwatch

RANKS = 4
AXES = {"rows": 0, "columns": 1}
Call = Callable[[], object]


def sharded(mesh: Any, count: int, shape: tuple[int, int], axis: int) -> dict[str, DTensor]:
    local = [size // RANKS if n == axis else size for n, size in enumerate(shape)]
    return {
        f"layers.{n}.weight": DTensor.from_local(torch.randn(local), mesh, [Shard(axis)])
        for n in range(count)
    }


def hash_on_rank_0(tensors: dict[str, DTensor], whole: Callable[[DTensor], torch.Tensor]) -> None:
    for tensor in map(whole, tensors.values()):
        if dist.get_rank() == 0:
            hashlib.sha256(tensor.numpy()).digest()


def milliseconds(calls: list[Call], rounds: int) -> list[float]:
    """Until the last rank is done."""
    timed = {str(n): lambda call=call: (call(), dist.barrier()) for n, call in enumerate(calls)}
    return [1e3 * best for best in fastest_seconds(timed, rounds, budget=float("inf")).values()]


def costs(call: Call) -> list[str]:
    """The most that any rank adds to its resident memory in MiB, and sends in KiB."""
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    call()
    scratch = mebibytes("VmHWM") - before
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcasts,
    ):
        call()
    sent = sum(each.args[1].nbytes for each in gathers.call_args_list)
    sent += sum(each.args[0].nbytes for each in broadcasts.call_args_list)
    both = torch.tensor([scratch, sent / 1024])
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return [f"{value:.0f}" for value in both.tolist()]


def against_sha256(mesh: Any, side: int, rounds: int) -> None:
    rows, at_hand = [], torch.randn(side, side)
    for name, axis in AXES.items():
        tensors = sharded(mesh, 8, (side, side), axis)
        ours = [partial(ddpwatch.manifest, tensors, dtype=d) for d in (None, torch.bfloat16)]
        theirs = [
            partial(hash_on_rank_0, tensors, f) for f in (DTensor.full_tensor, lambda _: at_hand)
        ]
        spent = list(map(costs, ours))
        *times, gathered, hashed = milliseconds([*ours, *theirs], rounds)
        for label, time, cost in zip((name, f"{name}, as bf16"), times, spent, strict=True):
            rows.append(
                [label, f"{time:.0f}", f"{gathered / time:.1f}", f"{hashed / time:.1f}", *cost]
            )
    if dist.get_rank() == 0:
        ratios = ["Gather and SHA-256 take (times)", "SHA-256 alone takes (times)"]
        header = ["Shards", "Manifest (ms)", *ratios, "Scratch (MiB)", "Sent by a rank (KiB)"]
        print_table(f"8 float32 tensors of {side} x {side} on {RANKS} ranks", header, rows)


def at_ten_times(mesh: Any, side: int, rounds: int) -> None:
    rows, small = [], max(side // 64, RANKS)
    cases = {
        "the elements": [(4, (side, side)), (4, (10 * side, side))],
        "the tensors": [(4 * small, (small, small)), (40 * small, (small, small))],
    }
    for name, sizes in cases.items():
        calls: list[Call] = [partial(ddpwatch.manifest, sharded(mesh, *size, 0)) for size in sizes]
        scratch, _ = costs(calls[1])
        one, ten = milliseconds(calls, rounds)
        before = "{} of {} x {}".format(sizes[0][0], *sizes[0][1])
        rows.append([name, before, f"{one:.0f}", f"{ten:.0f}", f"{ten / one:.1f}", scratch])
    if dist.get_rank() == 0:
        header = [
            "Ten times",
            "Tensors before",
            "Before (ms)",
            "After (ms)",
            "Ratio",
            "Scratch (MiB)",
        ]
        print_table(f"At ten times the size, on {RANKS} ranks", header, rows)


def across_ranks(rank: int, side: int, rounds: int) -> None:
    mesh = init_device_mesh("cpu", (RANKS,))
    ddpwatch.manifest(sharded(mesh, 1, (8, 8), 1), dtype=torch.bfloat16)  # Imports are no scratch.
    against_sha256(mesh, side, rounds)
    at_ten_times(mesh, side, rounds)


def share_of_plain(shape: tuple[int, int], dtype: torch.dtype, axis: int, rounds: int) -> float:
    """One process holds all the shards, of enough tensors to outgrow the caches."""
    named = {}
    for n in range(max(1, 4 * shape[0] // shape[1] // dtype.itemsize)):
        parts = torch.randn(shape, dtype=dtype).chunk(RANKS, axis)
        offsets = ([k * shape[axis] // RANKS * (a == axis) for a in (0, 1)] for k in range(RANKS))
        pairs = zip(parts, offsets, strict=True)
        named[f"w{n}"] = [ddpwatch.LocalShard(p.contiguous(), at, shape) for p, at in pairs]
    plain = [shard.tensor for shards in named.values() for shard in shards]
    calls = {
        "plain": partial(ddpwatch.fingerprint, plain),
        "ours": partial(ddpwatch.manifest, named),
    }
    best = fastest_seconds(calls, 5 * rounds)
    return best["plain"] / best["ours"]


def by_kind_of_shard(side: int, rounds: int) -> None:
    torch.set_num_threads(1)
    rows = []
    for columns in (side, side // 4, side - RANKS):
        for dtype in (torch.float32, torch.bfloat16):
            shape, name = (4 * side, columns), str(dtype).removeprefix("torch.")
            shares = (f"{share_of_plain(shape, dtype, axis, rounds):.2f}" for axis in AXES.values())
            rows.append([f"{shape[0]} x {columns}, {name}", columns // RANKS, *shares])
    header = ["Whole tensor", "Width of a column shard", "Row shards", "Column shards"]
    print_table("Speed as a share of ddpwatch.fingerprint's, on one thread", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="a multiple of 16")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    isolate()
    on_ranks(RANKS, across_ranks, arguments.side, arguments.rounds)
    by_kind_of_shard(arguments.side, arguments.rounds)


if __name__ == "__main__":
    main()
