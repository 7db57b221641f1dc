"""Times `ddpwatch.manifest`: against a gather and SHA-256, by the kind of shard, and by size."""

import argparse
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from gloo_ranks import on_ranks
from interleave import fastest_seconds
from isolation import isolate, mebibytes
from markdown_table import print_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ddpwatch

RANKS = 4
AXES = {"rows": 0, "columns": 1}
MIB = 1 << 20


def sharded(mesh: Any, count: int, shape: tuple[int, int], axis: int) -> dict[str, DTensor]:
    local = [size // RANKS if n == axis else size for n, size in enumerate(shape)]
    return {
        f"layers.{n}.weight": DTensor.from_local(torch.randn(local), mesh, [Shard(axis)])
        for n in range(count)
    }


def gather_and_hash(tensors: dict[str, DTensor]) -> None:
    """Only rank 0 hashes, and it hashes the gathered memory in place."""
    for tensor in tensors.values():
        whole = tensor.full_tensor()
        if dist.get_rank() == 0:
            hashlib.sha256(whole.numpy()).digest()


def on_all_ranks(call: Callable[[], object]) -> Callable[[], None]:
    def timed() -> None:
        call()
        dist.barrier()

    return timed


def costs(call: Callable[[], object]) -> tuple[float, float]:
    """The most that any rank adds to its resident memory, and sends, in MiB."""
    sent = []

    def counting(real: Callable[..., object], position: int) -> Callable[..., object]:
        def collective(*args: Any, **kwargs: Any) -> object:
            sent.append(args[position].nbytes)
            return real(*args, **kwargs)

        return collective

    counters = {
        "all_gather": counting(dist.all_gather, 1),
        "broadcast": counting(dist.broadcast, 0),
    }
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    with mock.patch.multiple(dist, **counters):
        call()
    both = torch.tensor([mebibytes("VmHWM") - before, sum(sent) / MIB])
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return float(both[0]), float(both[1])


def across_ranks(rank: int, side: int, rounds: int) -> None:
    mesh, rows = init_device_mesh("cpu", (RANKS,)), []
    ddpwatch.manifest(
        sharded(mesh, 1, (64, 64), 1), dtype=torch.bfloat16
    )  # Imports are not scratch.
    for name, axis in AXES.items():
        tensors = sharded(mesh, 16, (side, side), axis)
        for dtype in (None, torch.bfloat16):

            def call(tensors: Any = tensors, dtype: Any = dtype) -> None:
                ddpwatch.manifest(tensors, dtype=dtype)

            scratch, sent = costs(call)
            calls = {"manifest": call, "gather": lambda tensors=tensors: gather_and_hash(tensors)}
            best = fastest_seconds({n: on_all_ranks(c) for n, c in calls.items()}, rounds, 1e9)
            times = (f"{best[n] * 1e3:.0f}" for n in calls)
            ratio, label = best["gather"] / best["manifest"], name + ", cast to bf16" * bool(dtype)
            rows.append([label, *times, f"{ratio:.1f}", f"{scratch:.0f}", f"{sent * 1024:.0f}"])
        del tensors, call, calls
    if rank == 0:
        header = ["Shards", "Manifest (ms)", "Gather and SHA-256 (ms)", "Times as fast"]
        title = f"16 float32 tensors of {side} x {side} on {RANKS} ranks"
        print_table(title, [*header, "Scratch (MiB)", "Sent by a rank (KiB)"], rows)

    rows, small = [], side // 64
    cases = {
        "larger tensors": ((4, (side // 2, side)), (4, (5 * side, side))),
        "more tensors": ((4 * small, (small, small)), (40 * small, (small, small))),
    }
    for name, sizes in cases.items():
        both = [sharded(mesh, count, shape, 0) for count, shape in sizes]
        calls = {str(n): lambda t=t: ddpwatch.manifest(t) for n, t in enumerate(both)}
        scratch, _ = costs(calls["1"])
        one, ten = fastest_seconds(
            {n: on_all_ranks(c) for n, c in calls.items()}, rounds, 1e9
        ).values()
        before = f"{sizes[0][0]} of {sizes[0][1][0]} x {sizes[0][1][1]}"
        times = (f"{seconds * 1e3:.0f}" for seconds in (one, ten))
        rows.append([name, before, *times, f"{ten / one:.1f}", f"{scratch:.0f}"])
    if rank == 0:
        header = ["Ten times", "From", "Before (ms)", "After (ms)", "Ratio", "Scratch after (MiB)"]
        print_table("At ten times the size", header, rows)


def share_of_plain_speed(
    shape: tuple[int, int], dtype: torch.dtype, axis: int, rounds: int
) -> float:
    """One process holds all the shards, of enough tensors to outgrow the caches."""
    count = max(1, 32 * shape[0] // shape[1] // dtype.itemsize)
    parts = [part.contiguous() for part in torch.randn(shape).to(dtype).chunk(RANKS, axis)]
    step = parts[0].shape[axis]
    offsets = [[n * step if each == axis else 0 for each in range(2)] for n in range(RANKS)]
    named = {
        f"w{n}": [
            ddpwatch.LocalShard(p.clone(), o, shape) for p, o in zip(parts, offsets, strict=True)
        ]
        for n in range(count)
    }
    plain = [shard.tensor for shards in named.values() for shard in shards]
    calls = {"plain": lambda: ddpwatch.fingerprint(plain), "ours": lambda: ddpwatch.manifest(named)}
    best = fastest_seconds(calls, 3 * rounds)
    return best["plain"] / best["ours"]


def in_one_process(side: int, rounds: int) -> None:
    torch.set_num_threads(1)
    rows = []
    for columns in (side, side // 4, side - 4):
        for dtype in (torch.float32, torch.bfloat16):
            shape, name = (side, columns), str(dtype).removeprefix("torch.")
            shares = (share_of_plain_speed(shape, dtype, axis, rounds) for axis in AXES.values())
            rows.append(
                [f"{side} x {columns}, {name}", columns // RANKS, *map("{:.2f}".format, shares)]
            )
    header = ["Whole tensor", "Width of a column shard", "Row shards", "Column shards"]
    print_table("Speed as a share of ddpwatch.fingerprint's, on one thread", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="of the square tensors")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    isolate()
    on_ranks(RANKS, across_ranks, arguments.side, arguments.rounds)
    in_one_process(arguments.side, arguments.rounds)


if __name__ == "__main__":
    main()
