"""Counts the steps until a CPU that computes wrongly is confirmed, for each kind and rate of fault.

Rank 1's fault is planted below torch, by tests/compute/faulty_cpu.cpp. To save time, a check runs
at every second step here, and each counts as the 100 steps of the default interval.
"""

from __future__ import annotations

import argparse
import logging
import math
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist
from common.harness import print_table
from torch import nn

import ddpwatch
from ddpwatch.core.options import Options
from tests.compute.faulty import launch, plant

MOST_CHECKS = 300
WIDTH = 64
FAULTS = {
    "One product in 10, at random": ("products", 10, math.inf),
    "One product in 100": ("products", 100, math.inf),
    "One product in 1,000": ("products", 1000, math.inf),
    "One product in 10, but only results below 1e-6": ("products", 10, 1e-6),
    "One value in 1,000, the same each time": ("values", 1000, math.inf),
    "One value in 100,000": ("values", 100_000, math.inf),
    "One square root in 10, at random": ("roots", 10, math.inf),
    "One square root in 100": ("roots", 100, math.inf),
}
SET_UPS = [("basic", 2), ("basic", 4), ("full", 4)]


def checks_until_found(rank: int, level: str, fault: str, seed: int) -> int | None:
    """The model has 48 linear layers, as GPT-2 small has. Each rank trains its own copy."""
    logging.disable()
    torch.manual_seed(seed)
    model = nn.Sequential(*(m for _ in range(48) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    options = {"ignore": "*", "report_dir": None, "port": None, "history": False}
    monitor = ddpwatch.attach(model, optimizer, 2, compute_checks=level, **options)
    kind, one_in, below = FAULTS[fault]
    try:
        for check in range(MOST_CHECKS + 1):
            if check == 1:  # Right after a check, which is the worst time.
                plant(kind if rank == 1 else None, one_in, bit=12, below=below, seed=seed)
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.randn(8, WIDTH)).square().mean().backward()
                optimizer.step()
            monitor.flush()
            dist.all_reduce(found := torch.tensor(len(monitor.reports[-1].wrong_computations)))
            if found:
                assert {each.rank for each in monitor.reports[-1].wrong_computations} <= {1}
                return check
        return None
    finally:
        plant()
        dist.barrier()
        monitor.detach()


def described(checks: list[int | None]) -> str:
    steps = sorted(math.inf if each is None else each * Options.every for each in checks)
    texts = [f"{each:,}" if each < math.inf else "not found" for each in steps]
    median = texts[steps.index(statistics.median_high(steps))]
    return median if texts[0] == texts[-1] else f"{median} ({texts[0]} to {texts[-1]})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds, rows = range(parser.parse_args().seeds), []
    for fault in FAULTS:
        cells = []
        for level, ranks in SET_UPS:
            calls = (("checks_until_found", ranks, level, fault, seed) for seed in seeds)
            cells.append(described([each[0] for each in launch("wrong_devices", *calls)]))
        rows.append([fault, *cells])
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Fault", *(f'`"{level}"`, {ranks} ranks' for level, ranks in SET_UPS)]
    limit = f"{MOST_CHECKS * Options.every:,}"
    print_table(f"Steps until confirmed: the median and the range, up to {limit}", header, rows)
