"""Measures the step history's memory and traffic. host_time.py measures its time."""

from __future__ import annotations

import argparse
import logging
import time
import tracemalloc
from collections import Counter
from typing import Any
from unittest import mock

import torch
from common.harness import isolate, on_two_ranks, print_table
from host_time import NEVER, Job
from torch.nn.parallel import DistributedDataParallel

import ddpwatch
from ddpwatch.transport.store import StoreClient


def watch(job: Job, every: int, *, history: bool) -> ddpwatch.Monitor:
    return ddpwatch.attach(job.model, job.optimizer, every, port=None, history=history)


def memory(rank: int) -> None:
    """What attach and 5,000 steps leave allocated, and the most at any time until detach."""
    logging.disable()
    rows = []
    watch(Job(2), 1, history=True).detach()  # The first monitor imports much.
    for every in (100, 10_000, NEVER):
        found = []
        for on in (False, True):
            job = Job(100)
            tracemalloc.start()
            monitor = watch(job, every, history=on)
            for _ in range(5000):
                job.optimizer.step()
            monitor.flush()
            held = tracemalloc.get_traced_memory()[0]
            torch.distributed.barrier()
            monitor.detach()
            found.append((held, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
        rows.append(
            [f"{every:,}", *(f"{(b - a) / 2**20:.1f}" for a, b in zip(*found, strict=True))]
        )
    if rank == 0:
        print_table("More than with `history=False`, MiB", ["`every`", "Held", "Peak"], rows)


def traffic(rank: int) -> None:
    """What rank 1 writes to the store in a healthy job."""
    logging.disable()
    written, call, rows = Counter[str](), StoreClient._call, []

    def counting(self: StoreClient, operation: str, *arguments: Any) -> Any:
        if operation in ("set", "append"):
            written[operation] += len(arguments[1])
        return call(self, operation, *arguments)

    for on in (False, True):
        model = DistributedDataParallel(
            torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(50)))
        )
        optimizer = torch.optim.AdamW(model.parameters())
        monitor, marks = ddpwatch.attach(model, optimizer, port=None, history=on), []
        with mock.patch.object(StoreClient, "_call", counting):
            for step in range(1, 391):
                optimizer.zero_grad()
                model(torch.randn(4, 8)).square().mean().backward()
                optimizer.step()
                if step % 100 == 0:  # `flush` would send a message of its own.
                    while not monitor.reports or monitor.reports[-1].step < step:
                        time.sleep(0.01)
                    marks.append(written.total())
            monitor.detach()
        rows.append(
            [f"`history={on}`", f"{marks[2] - marks[1]}", f"{written.total() - marks[2]:,}"]
        )
    if rank == 1:
        print_table(
            "Bytes that a rank sends", ["", "For a check", "At the end, 90 steps later"], rows
        )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    isolate()
    on_two_ranks(memory)
    on_two_ranks(traffic)
