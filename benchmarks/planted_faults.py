"""Plants each kind of fault at random steps between two checks, and counts the right reports.

Three gloo ranks train a model of 107 tensors under DDP, with AdamW, two parameter groups and a
scheduler. The loss is all-reduced in every tenth step, as for a log.
"""

from __future__ import annotations

import argparse
import logging
import random
import sys
from collections import Counter

import torch
import torch.distributed as dist
from common.harness import isolate, on_ranks, print_table
from parts.fault_kinds import FAULTS, Fault, Training
from parts.fault_kinds import backward as healthy_backward
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpwatch

RANKS, WORDS, WIDTH, BLOCKS = 3, 64, 32, 26
OUTCOMES = RIGHT, CAUSE_ONLY, STEP_ONLY, NEITHER, WRONG = (
    "Step and cause",
    "Cause only",
    "Step only",
    "Neither",
    "Wrong",
)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.linear(self.norm(x)).tanh()


def new_training(seed: int) -> Training:
    torch.manual_seed(seed)
    blocks = (Block() for _ in range(BLOCKS))
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
    decayed, rest = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    groups = [{"params": decayed}, {"params": rest, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    return Training(DistributedDataParallel(model), optimizer, scheduler, random.Random(seed))


def trial(fault: Fault, seed: int, every: int) -> str:
    training, rank = new_training(seed), dist.get_rank()
    first = training.chance.randrange(every + 1, 2 * every - fault.steps)
    victim = training.chance.randrange(RANKS)
    monitor = ddpwatch.attach(training.model, training.optimizer, every, port=None, report_dir=None)
    torch.manual_seed(seed + 1 + rank)
    # After a skipped step, the ranks' checks may take a while to meet.
    for step in range(1, 2 * every + (every if fault.cause == "skipped_step" else 0) + 1):
        words, faulty = torch.randint(WORDS, (8,)), first <= step < first + fault.steps

        def loss(model: nn.Module, words: torch.Tensor = words) -> torch.Tensor:
            return nn.functional.cross_entropy(model(words), (3 * words + 1) % WORDS)

        training.optimizer.zero_grad()
        (fault.backward if faulty else healthy_backward)(training, loss)
        if step % 10 == 0:
            dist.all_reduce(torch.ones(1))
        fault.step(training) if faulty and rank == victim else training.optimizer.step()
        training.scheduler.step()
        if step == every // 2:
            training.save()
    monitor.flush()
    dist.barrier()
    monitor.detach()
    dist.barrier()
    return judge(monitor.first_divergence, first + fault.delay, fault.cause)


def judge(report: ddpwatch.Report | None, step: int, cause: str) -> str:
    if not report or report.first_bad_step not in (None, step):
        return WRONG
    if report.cause == cause:
        return RIGHT if report.first_bad_step else CAUSE_ONLY
    if report.cause == "unknown":
        return STEP_ONLY if report.first_bad_step else NEITHER
    return WRONG


def measure(rank: int, trials: int, seed: int, every: int) -> None:
    logging.getLogger("ddpwatch").disabled = True
    rows, total, seeds = [], Counter[str](), random.Random(seed)
    for fault in FAULTS:
        counts = Counter(trial(fault, seeds.randrange(2**31), every) for _ in range(trials))
        rows.append([fault.name, f"`{fault.cause}`", *(str(counts[o] or "") for o in OUTCOMES)])
        total += counts
    if rank == 0:
        rows.append(["all", "", *(str(total[outcome]) for outcome in OUTCOMES)])
        print_table(f"{len(FAULTS)} kinds of fault", ["Fault", "Cause", *OUTCOMES], rows)
        print(f"\n{total[RIGHT] / total.total():.0%} get the exact step and the right cause")
        if total[WRONG]:
            sys.exit("a report was wrong or missing")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=100)
    arguments = parser.parse_args()
    isolate()
    on_ranks(RANKS, measure, arguments.trials, arguments.seed, arguments.every)
