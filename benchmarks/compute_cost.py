"""Measures what the compute checks add to a checked step of GPT-2 small, on a CPU or a GPU.

Each timing waits for the device before and after it, so it counts the host's and the device's time.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
from common.harness import print_table
from transformers import GPT2Config, GPT2LMHeadModel

import ddpwatch
from ddpwatch.core.computations import AS_USUAL, Orders
from ddpwatch.core.options import Options
from ddpwatch.sampling.probe import CheckRequest
from ddpwatch.sampling.probes.compute import ComputeProbe

TARGETS = {"basic": 0.0005, "full": 0.002}
MOST_MEMORY = 64 << 20


def main(device: torch.device, tokens: int, pairs: int, layers: int) -> bool:
    """Returns whether the targets were met."""
    logging.disable()
    on_gpu, config = device.type == "cuda", GPT2Config(n_layer=layers)
    model = GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    batch = torch.randint(config.vocab_size, (-(-tokens // 1024), min(tokens, 1024)), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()

    def seconds(call: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - began

    # The monitor is unhooked below, so that the probe's own work is timed alone.
    monitor = ddpwatch.attach(model, optimizer, port=None, compute_checks="full")
    step()
    monitor.flush()
    sampler = monitor._stepper.sampler
    assert sampler
    (probe,) = (each for each in sampler.probes if isinstance(each, ComputeProbe))
    request, counts = CheckRequest(sampler.live(), (), between_steps=False, last=False), []
    monitor._stepper.close(in_training=True)

    def check() -> None:
        result, readings = probe.take(request), SimpleNamespace(step=1)
        result.add_to(readings)
        assert not readings.mismatches
        counts.append(readings.computed.checked)

    def repeating() -> None:
        probe.begin_step(checked=True)
        step()
        probe.begin_step(checked=False)
        check()

    rows, met, memory = [], True, "not measured"
    if on_gpu:
        torch._C._cuda_clearCublasWorkspaces()  # So that they count, as on a new stream.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        check()
        peak = torch.cuda.max_memory_allocated() - before
        met, memory = peak <= MOST_MEMORY, f"{peak / 2**20:.0f} MiB"
    for orders, rounds in ((AS_USUAL, pairs), (Orders(look_harder=True), 3)):
        sampler.counter.compute_orders = orders
        added = {"basic": [seconds(check) for _ in range(20)]}
        runs = {"basic": counts[-1]}
        times = [(seconds(step), seconds(repeating)) for _ in range(rounds)]
        added["full"], runs["full"] = [b - a for a, b in times], statistics.mean(counts[-rounds:])
        plain = statistics.median(a for a, _ in times)
        for level, each in added.items():
            mean, error = statistics.mean(each), statistics.stdev(each) / len(each) ** 0.5
            share = mean / plain / Options.every
            met &= orders.look_harder or share < TARGETS[level]
            name = f'`"{level}"`{", looking harder" * orders.look_harder}'
            cost = f"{1e3 * mean:.1f} ± {1e3 * error:.1f}"
            rows.append([name, f"{1e3 * plain:.0f}", f"{runs[level]:.0f}", cost, f"{share:.4%}"])
    header = ["", "Step, ms", "Computations per check", "Added per check, ms", "Share"]
    print_table(f"GPT-2 small, {tokens} tokens, on {device}. Peak memory: {memory}", header, rows)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rehearse", action="store_true", help="one layer, and no targets")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("Timing the compute checks", flush=True)
    sizes = (8192, 100, 12) if arguments.device == "cuda" else (256, 40, 12)
    passed = main(torch.device(arguments.device), *((8, 2, 1) if arguments.rehearse else sizes))
    raise SystemExit(0 if passed or arguments.rehearse else "a target was missed")
