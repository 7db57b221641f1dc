"""Measures the host time that watching DeepSpeed takes. It needs DeepSpeed."""

from __future__ import annotations

import itertools
import logging
import os
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from common.harness import fastest_seconds, isolate, on_two_ranks, print_table
from torch import nn

import ddpwatch

MODULES = 200
STEPS = 5
HOOKS = ("pre_sub_module_forward_function", "pre_sub_module_backward_function")


def build(stage: int) -> Any:
    import deepspeed.comm.torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile for minutes.
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(MODULES)))
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 4}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine: Any) -> None:
    engine.backward(engine(torch.ones(1, 4, dtype=torch.bfloat16)).sum())
    engine.step()


def check_seconds(stage: int) -> float:
    engine = build(stage)
    monitor = ddpwatch.attach(engine, engine.optimizer, every=1, port=None, report_dir=None)
    spent = []
    for _ in range(STEPS):
        train(engine)
        monitor.flush()
        spent.append(monitor.metrics()["ddpwatch/training_thread_seconds_total"])
    assert monitor.reports[-1].coverage == 1
    dist.barrier()
    monitor.detach()
    return min(later - earlier for earlier, later in itertools.pairwise(spent))


def idle_seconds() -> float:
    """The gathers themselves are taken out, since their jitter is a thousand times this cost."""
    calls, gathering = {}, True
    for watched in (False, True):
        engine = build(3)
        owner = engine.optimizer.parameter_offload
        for name in HOOKS:
            real = getattr(owner, name)
            vars(owner)[name] = lambda module, real=real: gathering and real(module)
        if watched:
            monitor = ddpwatch.attach(engine, engine.optimizer, 10**9, port=None, report_dir=None)
        train(engine)  # The first step is always checked.
        calls[str(watched)] = partial(both_passes, owner, list(engine.module))
    gathering = False
    best = fastest_seconds(calls, 300, budget=20)
    monitor.flush()
    assert monitor.reports[-1].healthy
    dist.barrier()
    monitor.detach()
    return best["True"] - best["False"]


def both_passes(owner: Any, modules: list[nn.Module]) -> None:
    for name in HOOKS:
        for module in modules:
            getattr(owner, name)(module)


def measure(rank: int) -> None:
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    logging.disable()
    rows = [[f"A check, ZeRO-{stage}", check_seconds(stage)] for stage in (0, 2, 3)]
    rows.append(["A step without a check, ZeRO-3", idle_seconds()])
    if rank == 0:
        shown = [[label, f"{seconds * 1e6 / MODULES:.1f}"] for label, seconds in rows]
        print_table(f"{MODULES} small linear layers in bf16", ["", "µs per module"], shown)


if __name__ == "__main__":
    isolate()
    on_two_ranks(measure)
