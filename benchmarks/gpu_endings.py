"""Tells whether ddpwatch is to blame when a rank hangs because rank 0 has left at once.

A sharded job ends with a barrier, after which rank 0 calls `os._exit`. That may cut off NCCL's last
transfer. The job runs several times, with and without a monitor in turns, and rank 1 counts how
often it hangs. gpu_check.py starts this on two ranks.
"""

from __future__ import annotations

import argparse
import faulthandler
import multiprocessing
import os
import sys
import traceback
from collections import Counter

import torch
import torch._dynamo  # The optimizer imports it, and that would take seconds in each run.
import torch.distributed as dist
from common.gpu_ranks import connect
from common.harness import print_table
from parts.gpu_scenarios import Run, eager, with_fsdp2

import ddpwatch

FIRST_PORT = 29600
PATIENCE = 5.0
ENDINGS = {0: "Finished", 1: "Hung", 2: "Raised"}
"""By exit code. Python's fault handler exits with 1."""


def train_and_leave(device_type: str, backend: str, watched: bool, port: int) -> None:
    os.environ["MASTER_PORT"] = str(port)
    monitors = []

    def watch(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if watched:
            monitors.append(ddpwatch.attach(model, optimizer, every=1, report_dir=None))

    try:
        eager(Run(connect(device_type, backend), False, watch), with_fsdp2, steps=3)
        for monitor in monitors:
            monitor.flush()
        dist.barrier()
        for monitor in monitors:
            monitor.detach()
        if dist.get_rank() == 1:
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
        dist.barrier()
    except Exception:
        traceback.print_exc()
        os._exit(2)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("backend", choices=["nccl", "gloo"])
    parser.add_argument("--runs", type=int, default=10, help="with a monitor, and as many without")
    arguments = parser.parse_args()
    counts: dict[bool, Counter[int | None]] = {False: Counter(), True: Counter()}
    for number in range(2 * arguments.runs):
        watched = bool(number % 2)
        given = arguments.device, arguments.backend, watched, FIRST_PORT + number
        # Forking is safe, since this process has made no CUDA call.
        child = multiprocessing.get_context("fork").Process(target=train_and_leave, args=given)
        child.start()
        child.join()
        counts[watched][child.exitcode] += 1
        print(f"rank {os.environ['RANK']}, {watched=}: exit code {child.exitcode}")
    if os.environ["RANK"] == "1":
        names = {False: "Without a monitor", True: "With a monitor"}
        rows = [[names[each], *map(counts[each].__getitem__, ENDINGS)] for each in counts]
        print_table("Rank 1, after rank 0 has left at once", ["Runs", *ENDINGS.values()], rows)
        if counts[True][0] < arguments.runs == counts[False][0]:
            sys.exit("rank 1 failed to finish only with a monitor")
        if not counts[False][0]:
            sys.exit("the job never finished without a monitor, so there is nothing to compare")


if __name__ == "__main__":
    main()
