"""Checks at every step for a long time, and shows that nothing piles up."""

import argparse
import logging
import os
import tempfile

from common.harness import isolate, mebibytes, on_two_ranks, print_table

import ddpwatch

SAMPLES = 5
PERIOD = 1000
"""Once in so many steps the replicas part for ten, and are repaired."""


def train(rank: int, checks: int, folder: str) -> None:
    import torch
    import torch.distributed as dist

    logging.getLogger("ddpwatch").setLevel(logging.CRITICAL)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters())
    monitor = ddpwatch.attach(model, optimizer, every=1, port=0, report_dir=folder)
    store, rows = dist.TCPStore("127.0.0.1", 29_500), []
    for step in range(1, checks + 1):
        optimizer.zero_grad()
        forward = layers if 500 <= step % PERIOD < 510 else model
        (forward(torch.randn(4, 8)) - 1).square().mean().backward()
        optimizer.step()
        if step % PERIOD == 510:
            monitor.resync()
        if step % (checks // SAMPLES) == 0:
            monitor.flush()
            counts = [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]
            metrics = monitor.metrics()
            verdicts = sum(value for name, value in metrics.items() if "checks_total/" in name)
            memory, files = f"{mebibytes('VmRSS'):.1f}", len(os.listdir(folder))
            rows.append([f"{verdicts:,.0f}", memory, *counts, store.num_keys(), files])
    header = ["Verdicts", "Memory, MiB", "Threads", "Descriptors", "Store keys", "Report files"]
    for turn in range(2):
        if turn == rank:
            print_table(f"Rank {rank}", header, rows)
        dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=50_000)
    isolate()
    with tempfile.TemporaryDirectory() as reports:
        on_two_ranks(train, parser.parse_args().checks, reports)
