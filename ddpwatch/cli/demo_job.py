"""The training job that `ddpwatch demo` runs."""

import multiprocessing
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpwatch.monitor import attach

_STEPS, _ONSET = 12, 8
_STORIES = {
    "bypass": f"From step {_ONSET} on, the script calls model.module(x) instead of model(x).",
    "bit-flip": f"In step {_ONSET}, one bit of one weight flips on rank 2.",
    "scheduler": f"Before step {_ONSET}, only rank 0 lowers its learning rate.",
}


def train(rank: int, size: int, store: str, fault: str, port: int | None) -> int:
    """Returns the exit code."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    for name in [name for name in os.environ if name.startswith("DDPWATCH_")]:
        if name not in ("DDPWATCH_ADDRESS", "DDPWATCH_KERNEL"):  # They are meant for real jobs.
            del os.environ[name]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    if rank == 0:
        print(f"Training on {size} CPU ranks. {_STORIES[fault]}\n", flush=True)

    torch.manual_seed(rank)
    network = nn.Sequential()
    network.add_module("body", nn.Linear(32, 64))
    network.add_module("activation", nn.GELU())
    network.add_module("head", nn.Linear(64, 8))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    monitor = attach(model, optimizer, every=1, port=port, report_dir=None)

    for step in range(1, _STEPS + 1):
        inputs = torch.randn(16, 32)
        forward = network if fault == "bypass" and step >= _ONSET else model
        optimizer.zero_grad()
        nn.functional.mse_loss(forward(inputs), inputs[:, :8].sin()).backward()
        if (fault, step, rank) == ("bit-flip", _ONSET, 2):
            network.get_parameter("head.weight").data.view(torch.int32)[3, 5] ^= 1 << 20
        if (fault, step, rank) == ("scheduler", _ONSET, 0):
            optimizer.param_groups[0]["lr"] /= 10
        optimizer.step()
    monitor.flush()

    if rank == 0 and port is not None:
        if monitor.metrics_url is None:
            return 1
        print(f"\nServing {monitor.metrics_url} until Ctrl-C.", flush=True)
        while (parent := multiprocessing.parent_process()) and parent.is_alive():
            time.sleep(0.5)
    dist.destroy_process_group()
    return int(monitor.first_divergence is None)
