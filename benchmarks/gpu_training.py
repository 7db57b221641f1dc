"""Times training steps without a monitor, with one, and with a check, for three models.

gpu_check.py starts it on two ranks. Only the first trains, so that it has the GPU to itself. The
second is the replica that makes the monitor read.
"""

from __future__ import annotations

import argparse
import copy
import logging
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from common.gpu_ranks import connect
from common.harness import print_table
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, ResNetConfig, ResNetModel

import ddpwatch

EVERY = 4
"""A round has this many steps, of which the last is checked."""
Training = tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]
"""A model, and the loss of that model or of a copy."""


def mlp(full: bool) -> Training:
    x = torch.randn(256 if full else 8, 256)
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), lambda m: m(x).square().mean()


def resnet(full: bool) -> Training:
    config = ResNetConfig() if full else ResNetConfig(hidden_sizes=[16, 32], depths=[1, 1])
    shape = (32, 3, 224, 224) if full else (2, 3, 32, 32)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    model = ResNetModel(config).to(memory_format=torch.channels_last)
    return model, lambda m: m(x).pooler_output.square().mean()


def gpt2(full: bool) -> Training:
    config = GPT2Config() if full else GPT2Config(n_embd=48, n_layer=2)
    x = torch.randint(config.vocab_size, (8, 1024) if full else (1, 16))
    return GPT2LMHeadModel(config), lambda m: m(x, labels=x, use_cache=False).loss


MODELS = {
    "8-layer MLP": mlp,
    "ResNet-50, channels_last, 32 images": resnet,
    "GPT-2 small, 8,192 tokens": gpt2,
}


def measure(build: Callable[[bool], Training], device: torch.device, rounds: int) -> list[str]:
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    with device:
        model, loss = build(on_gpu)
    # A monitor also hooks the backward pass, so each way of training has a model of its own.
    models = [model, copy.deepcopy(model), copy.deepcopy(model)]
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-6, fused=True) for each in models]
    monitors = [
        ddpwatch.attach(models[n], optimizers[n], every, report_dir=None)
        for n, every in ((1, 10**9), (2, EVERY))
    ]
    for monitor in monitors:
        monitor.flush()
        assert monitor.reports[0].compared_tensors >= len(list(model.parameters()))

    def step(n: int) -> tuple[float, float]:
        """Returns the seconds of the whole step, and those that the host spends in its update."""
        began = time.perf_counter()
        optimizers[n].zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            value = loss(models[n])
        value.backward()
        updating = time.perf_counter()
        optimizers[n].step()
        updated = time.perf_counter()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began, updated - updating

    row = []
    if dist.get_rank() == 0:
        times = [[[step(n) for _ in range(EVERY)][-1] for n in range(3)] for _ in range(1 + rounds)]
        (plain, plain_host), (idle, _), (checked, checked_host) = (
            [1e3 * statistics.median(column) for column in zip(*each, strict=True)]
            for each in zip(*times[1:], strict=True)
        )
        share = (0.99 * idle + 0.01 * checked) / plain - 1
        row = [f"{ms:.2f}" for ms in (plain, idle, checked, checked_host - plain_host)]
        row.append(f"{share:.2%}")
        for monitor in monitors:
            lost = {k: n for k, n in monitor.metrics().items() if "errors" in k or "dropped" in k}
            assert not any(lost.values()), lost
    dist.barrier()
    for monitor in monitors:
        monitor.detach()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    device = connect(arguments.device, "gloo")
    logging.disable()
    rows = [[name, *measure(build, device, arguments.rounds)] for name, build in MODELS.items()]
    if dist.get_rank() == 0:
        size = "bf16 autocast" if device.type == "cuda" else "Tiny versions of the models"
        header = ["Model", "Step, ms", "With a monitor", "With a check"]
        header += ["Host time that a check adds", "Share of the time at every=100"]
        print_table(f"{size}, fused AdamW, median of {arguments.rounds} rounds", header, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
