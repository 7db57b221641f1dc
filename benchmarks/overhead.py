"""Measures what a monitor costs a job: in a whole check, and in GPT-2 training.

The cost is the wall time spent in the hooks plus the CPU time of the background threads. In
training it is that of the rank which spends more.
"""

from __future__ import annotations

import argparse
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import tensor_lists
from common.harness import fastest_seconds, isolate, on_two_ranks, print_table
from common.read_loop import READ_LOOP, ReadLoop

import ddpwatch

SPENT = ("ddpwatch/training_thread_seconds_total", "ddpwatch/background_cpu_seconds_total")


def spent(monitor: ddpwatch.Monitor) -> list[float]:
    monitor.flush()
    metrics = monitor.metrics()
    assert not metrics["ddpwatch/dropped_checks_total"] and not metrics["ddpwatch/diverged"]
    return [metrics[name] for name in SPENT]


def cost_of_training(
    monitor: ddpwatch.Monitor, train: Callable[[int], float], steps: int
) -> list[float]:
    """Returns the hook, background and total seconds of the rank where ddpwatch costs more."""
    train(1)  # The checks at attach and after the first step come once in a job.
    before, seconds = spent(monitor), train(steps)
    own = [b - a for a, b in zip(before, spent(monitor), strict=True)]
    monitor.detach()
    costs = [torch.zeros(3) for _ in range(2)]
    torch.distributed.all_gather(costs, torch.tensor([*own, seconds]))
    return max(costs, key=lambda cost: float(cost[:2].sum())).tolist()


class Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


def steps(optimizer: Idle, count: int) -> None:
    for _ in range(count):
        optimizer.step()


def whole_check(rank: int) -> None:
    """Times the hooks in a check of GPT-2 small under Adam. Rank 1 stands by, as the replica."""
    logging.disable()
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        lists = [tensor_lists.filled(tensor_lists.gpt2_small(), dtype) for _ in range(4)]
        model = torch.nn.ParameterList(lists[0])
        optimizer = Idle(model.parameters(), {})
        for parameter, gradient, first, second in zip(model, *lists[1:], strict=True):
            parameter.grad = gradient
            optimizer.state[parameter] = {"step": torch.ones(()), "first": first, "second": second}
        monitor = ddpwatch.attach(model, optimizer, 2, port=None)
        monitor.flush()
        assert monitor.reports[0].compared_tensors == len(model)
        if rank == 0:
            tensors = [tensor for each in lists for tensor in each]
            calls = {READ_LOOP: ReadLoop().over(tensors), "check": partial(steps, optimizer, 2)}
            nbytes = tensor_lists.total_bytes(tensors)
            limit, ours = (nbytes / s / 1e9 for s in fastest_seconds(calls, 15, budget=5).values())
            spent(monitor)
            name = str(dtype).removeprefix("torch.")
            rows.append([name, f"{limit:.3g}", f"{ours:.3g}", f"{ours / limit:.2f}"])
        torch.distributed.barrier()
        monitor.detach()
    if rank == 0:
        print_table("A whole check under Adam, GB/s", ["", READ_LOOP, "Check", "Ratio"], rows)


def gpt2(rank: int, tokens: int, every: int) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    logging.disable()
    config = GPT2Config()
    model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def train(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            batch = torch.randint(config.vocab_size, (1, tokens))
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        return time.perf_counter() - began

    rows = []
    for interval, only, count in ((every, False, every), (1, False, 5), (1, True, 5)):
        monitor = ddpwatch.attach(model, optimizer, interval, port=0, parameters_only=only)
        hooks, background, seconds = cost_of_training(monitor, train, count)
        setting = f"`every={interval}{', parameters_only=True' * only}`"
        per_check = [f"{cost * 1e3 * interval / count:.0f}" for cost in (hooks, background)]
        share = f"{(hooks + background) / seconds:.3%}"
        rows.append([setting, f"{seconds / count:.2f}", *per_check, share])
    if rank == 0:
        header = ["", "Step, s", "Hooks, ms per check", "Background, ms per check", "Share"]
        print_table(f"GPT-2 small, AdamW, {tokens} tokens per rank and step", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="0 leaves out the training")
    parser.add_argument("--every", type=int, default=100)
    arguments = parser.parse_args()
    isolate()
    on_two_ranks(whole_check)
    if arguments.tokens:
        on_two_ranks(gpt2, arguments.tokens, arguments.every)
