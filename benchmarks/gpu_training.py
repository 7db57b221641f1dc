"""Times a GPT-2 training step without a monitor, with one, and with the staged fallback.

gpu_check.py starts it on two ranks. Only the first trains, so that it has the GPU to itself. The
second is the replica that makes the monitor read.
"""

from __future__ import annotations

import argparse
import logging
import os
from functools import partial

import torch
import torch.distributed as dist
from common.gpu_ranks import connect
from common.harness import fastest_seconds, print_table
from transformers import GPT2Config, GPT2LMHeadModel

import ddpwatch
from ddpwatch.fingerprints import backends, staged

STEPS = 4
PLAIN, IDLE = "No monitor", "A monitor, between checks"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    device = connect(parser.parse_args().device, "gloo")
    on_gpu = device.type == "cuda"
    logging.disable()
    torch.manual_seed(0)
    config = GPT2Config() if on_gpu else GPT2Config(n_embd=48, n_layer=2)
    model = GPT2LMHeadModel(config).to(device)
    batch = torch.randint(config.vocab_size, (8, 1024) if on_gpu else (1, 16), device=device)
    plain, idle, checked = (torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for _ in "abc")
    monitors = [
        ddpwatch.attach(model, optimizer, every, port=None, report_dir=None)
        for optimizer, every in ((idle, 10**9), (checked, 2))
    ]
    for monitor in monitors:
        monitor.flush()
        assert monitor.reports[0].compared_tensors == len(list(model.parameters()))

    def train(optimizer: torch.optim.Optimizer) -> None:
        for _ in range(STEPS):
            model.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
        next(model.parameters()).sum().item()  # Waits for the last step and its check.

    if dist.get_rank() == 0:
        print("Timing")
        best = partial(fastest_seconds, rounds=6, budget=3)
        kernel = f"A check, {backends.prepare([device])} kernel"
        calls = {PLAIN: plain, IDLE: idle, kernel: checked}
        seconds = best({name: partial(train, optimizer) for name, optimizer in calls.items()})
        os.environ["DDPWATCH_KERNEL"] = staged.NAME
        backends._chosen.clear()
        seconds |= best({f"A check, {backends.prepare([device])} kernel": partial(train, checked)})
        for monitor in monitors:
            lost = {k: n for k, n in monitor.metrics().items() if "errors" in k or "dropped" in k}
            assert not any(lost.values()), lost
        step, rows = seconds[PLAIN] / STEPS, []
        for name, total in seconds.items():
            checks = name not in (PLAIN, IDLE)
            extra = (total / STEPS - step) * (2 if checks else 1)
            share = extra / step / (100 if checks else 1)
            rows.append([name, f"{(step + extra) * 1e3:.1f}", f"{share:.3%}"])
        size = "GPT-2 small" if on_gpu else "A tiny GPT-2"
        header = ["", "Step, ms", "Share of the step time at every=100"]
        print_table(f"{size}, AdamW, {batch.numel():,} tokens per step", header, rows)
    dist.barrier()
    for monitor in monitors:
        monitor.detach()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
