"""Starts ranks in a private network, measures time and memory, and prints the results."""

import ctypes
import fcntl
import multiprocessing
import os
import re
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

FEWEST_ROUNDS = 3
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


def enter_private_network() -> bool:
    """Moves this thread, and all that it starts, into an empty network. False if not allowed."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True


def isolate() -> None:
    """Keeps the store's connections from asking DNS. Call it before any thread starts."""
    if not enter_private_network():
        raise SystemExit("cannot make a network namespace; run as root, or under `unshare -r`")
    # Without DNS, torch warns about every connection.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR", OMP_NUM_THREADS="1")


def _main(rank: int, size: int, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=size)
    function(rank, *arguments)
    dist.destroy_process_group()
    # After fully_shard on gloo, torch sometimes aborts while Python exits, even without ddpwatch.
    sys.stdout.flush()
    os._exit(0)


def on_ranks(size: int, function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function(rank, *arguments)` on `size` gloo ranks, over a TCPStore on loopback."""
    context = multiprocessing.get_context("spawn")
    ranks = [
        context.Process(target=_main, args=(r, size, function, arguments)) for r in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        raise SystemExit("a rank failed")


def on_two_ranks(function: Callable[..., None], *arguments: Any) -> None:
    on_ranks(2, function, *arguments)


def fastest_seconds(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    budget: float = 1.0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Returns each call's best time, since interference and warming up only ever add to it.

    The calls take turns, so that a busy machine slows all alike. A call that has used `budget`
    seconds is left out of the later rounds.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for done in range(rounds):
        for name, call in calls.items():
            if done < FEWEST_ROUNDS or sum(times[name]) < budget:
                began = clock()
                call()
                times[name].append(clock() - began)
    return {name: min(seconds) for name, seconds in times.items()}


def mebibytes(field: str, process: int | str = "self") -> float:
    """Returns a line of /proc/PID/status, such as VmRSS, in MiB."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    assert found
    return int(found[1]) / 1024


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table that can be pasted into the docs."""
    rule = ["---", *["--:"] * (len(header) - 1)]
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows))
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)
