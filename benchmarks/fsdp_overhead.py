"""Measures what watching FSDP's gathers costs: per unit on the host, and in GPT-2 training.

In training, the cost is the wall time spent in ddpwatch plus the CPU time of its background
threads, on the rank that spends more.
"""

from __future__ import annotations

import argparse
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from common.harness import fastest_seconds, isolate, on_two_ranks, print_table
from overhead import Idle, cost_of_training
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import ddpwatch

UNITS = 200


def nothing() -> None:
    pass


def sharded_layers(fsdp2: bool) -> tuple[nn.Module, list[Any], str, tuple[Any, Any]]:
    """The model, each unit's object, its method that gathers, and its states in the two passes."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(UNITS)))
    if fsdp2:
        mesh = init_device_mesh("cpu", (2,))
        owners = [fully_shard(m, mesh=mesh)._get_fsdp_state()._fsdp_param_group for m in model]
        fully_shard(model, mesh=mesh)
    else:
        policy, cpu = ModuleWrapPolicy([nn.Linear]), torch.device("cpu")
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)
        owners = [layer._handle for layer in model.module]
    model(torch.ones(1, 4)).sum().backward()
    states = type(owners[0]._training_state)
    passes = states.FORWARD, states.PRE_BACKWARD if fsdp2 else states.BACKWARD_PRE
    return model, owners, "wait_for_unshard" if fsdp2 else "unshard", passes


def host_time(rank: int) -> None:
    """The gathers themselves are taken out, since their jitter is a thousand times this cost."""
    logging.disable()
    rows = []
    for label, fsdp2 in (("`fully_shard`", True), ("FSDP1", False)):
        steps: dict[str, Callable[[], None]] = {}
        for watched in (False, True):
            model, owners, method, passes = sharded_layers(fsdp2)
            optimizer = Idle(model.parameters(), {})
            for owner in owners:
                setattr(owner, method, nothing)
            if watched:
                monitor = ddpwatch.attach(model, optimizer, every=10**9, port=None)
                optimizer.step()
            steps[str(watched)] = partial(step, owners, method, passes, optimizer)
        best = fastest_seconds(steps, 300, budget=20)
        metrics = monitor.metrics()
        assert not any(value for name, value in metrics.items() if "errors" in name)
        rows.append([label, f"{(best['True'] - best['False']) * 1e6 / UNITS:.2f}"])
        dist.barrier()
        monitor.detach()
    if rank == 0:
        print_table("A step without a check", ["", "µs per unit"], rows)


def step(owners: list[Any], method: str, passes: tuple[Any, Any], optimizer: Idle) -> None:
    for state in passes:
        for owner in owners:
            owner._training_state, owner._all_gather_result = state, True
            getattr(owner, method)()
            owner._all_gather_result = None
    optimizer.step()


def gpt2(rank: int, tokens: int, every: int) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    logging.disable()
    config, mesh = GPT2Config(), init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config)
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    torch.manual_seed(rank)

    def train(count: int, evaluating: bool) -> float:
        began = time.perf_counter()
        for _ in range(count):
            batch = torch.randint(config.vocab_size, (1, tokens))
            if evaluating:
                with torch.no_grad():
                    model(batch)
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        return time.perf_counter() - began

    rows = []
    for label, interval, count, evaluating in (
        (f"`every={every}`", every, every, False),
        ("`every=1`", 1, 5, False),
        ("No check, and a forward pass without gradients in each step", 10**9, 5, True),
    ):
        monitor = ddpwatch.attach(model, optimizer, interval, port=0)
        training = partial(train, evaluating=evaluating)
        ours, background, seconds = cost_of_training(monitor, training, count)
        assert monitor.reports[-1].coverage == 1
        per_step = [f"{cost * 1e3 / count:.2f}" for cost in (ours, background)]
        share = f"{(ours + background) / seconds:.3%}"
        rows.append([label, f"{seconds / count:.2f}", *per_step, share])
    if rank == 0:
        header = ["", "Step, s", "Training thread, ms per step", "Background, ms per step", "Share"]
        print_table(f"GPT-2 small under fully_shard, {tokens} tokens per rank", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="0 leaves out the training")
    parser.add_argument("--every", type=int, default=100)
    arguments = parser.parse_args()
    isolate()
    on_two_ranks(host_time)
    if arguments.tokens:
        on_two_ranks(gpt2, arguments.tokens, arguments.every)
