"""Runs a function on a few gloo ranks, over a TCPStore on loopback."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any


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
