"""Measures what the step history costs: host time in a step without a check, memory and traffic.

A time is the difference between the fastest bursts of steps, with and without a monitor, which are
made in turn. With a backward pass, it includes the gradient hooks.
"""

from __future__ import annotations

import argparse
import logging
import time
import tracemalloc
from collections import Counter
from functools import partial
from typing import Any
from unittest import mock

import torch
from common.harness import fastest_seconds, isolate, on_two_ranks, print_table
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_pre_hooks

import ddpwatch
from ddpwatch.runtime import succession
from ddpwatch.transport.store import StoreClient

NEVER = 10**9
BURST = 50


class Idle(torch.optim.AdamW):
    """AdamW's settings and state, without its time."""

    def step(self, closure: Any = None) -> Any:
        return None


class Job:
    """Only the first and the last layer take part in a pass. The others cost no time."""

    def __init__(self, tensors: int, groups: int = 1) -> None:
        layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(tensors // 2))
        self.model, self._layers = DistributedDataParallel(layers), [layers[0], layers[-1]]
        parameters = list(layers.parameters())
        self.optimizer = Idle([{"params": parameters[at::groups]} for at in range(groups)])
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
            moments = {name: torch.ones_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.ones(()), **moments}
        self._batch = torch.randn(4, 32)

    def watch(self, every: int, *, history: bool) -> ddpwatch.Monitor:
        monitor = ddpwatch.attach(self.model, self.optimizer, every, port=None, history=history)
        self._followers = succession._followers[-1:]
        return monitor

    def steps(self, *, backward: bool) -> None:
        for _ in range(BURST):
            if backward:
                self._layers[1](self._layers[0](self._batch)).sum().backward()
            self.optimizer.step()

    def watched_steps(self, *, backward: bool) -> None:
        """Another job's monitor would examine each step too, as that of a new optimizer."""
        with mock.patch.object(succession, "_followers", self._followers):
            self.steps(backward=backward)

    def unhooked_steps(self, *, backward: bool) -> None:
        with mock.patch.dict(_global_optimizer_pre_hooks, clear=True):
            self.steps(backward=backward)


def host_time(rank: int, rounds: int) -> None:
    logging.disable()
    rows = []
    for tensors, groups in ((20, 1), (1000, 1), (10_000, 1), (1000, 1000)):
        plain, *jobs = (Job(tensors, groups) for _ in range(3))
        monitors = [job.watch(NEVER, history=job is jobs[1]) for job in jobs]
        row = [f"{tensors:,}", f"{groups:,}"]
        for backward in (False, True) if rank == 0 else ():
            runs = [plain.unhooked_steps, *(job.watched_steps for job in jobs)]
            calls = {str(at): partial(run, backward=backward) for at, run in enumerate(runs)}
            base, off, on = fastest_seconds(calls, rounds, budget=30).values()
            row += (f"{seconds / BURST * 1e6:.0f}" for seconds in (off - base, on - off))
        rows.append(row)
        torch.distributed.barrier()
        for monitor in monitors:
            monitor.detach()
    if rank == 0:
        costs = ["`history=False`", "The history adds"]
        header = ["Tensors", "Groups", *costs, *(f"{each}, with backward" for each in costs)]
        print_table("A step without a check, µs", header, rows)


def memory(rank: int) -> None:
    """What attach and 5,000 steps leave allocated, and the most at any time until detach."""
    logging.disable()
    rows = []
    Job(2).watch(1, history=True).detach()  # The first monitor imports much.
    for every in (100, 10_000, NEVER):
        found = []
        for on in (False, True):
            job = Job(100)
            tracemalloc.start()
            monitor = job.watch(every, history=on)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    arguments = parser.parse_args()
    isolate()
    on_two_ranks(host_time, arguments.rounds)
    on_two_ranks(memory)
    on_two_ranks(traffic)
