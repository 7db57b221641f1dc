"""Real jobs on three ranks. Each leaves its record and reports in a folder of its name."""

import contextlib
import socket
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ddpwatch
from tests import training
from tests.jobs.parts import line


def run(name, steps, fault=None, *, resume=None, start=0, sharded=False, stream=None, **options):
    """Checks every 10 steps and saves every 20. `fault` is called before each update."""
    torch.manual_seed(0)
    network = training.network()
    if loads := resume and name != "unloaded":
        network.load_state_dict((state := torch.load(resume))["model"])
    model = fully_shard(network, mesh=line()) if sharded else training.DDP(network)
    optimizer = training.adam(model)
    if loads:
        optimizer.load_state_dict(state["optimizer"])
    options = {"every": 10, "report_dir": name, "start_step": start, "scrape_wait": 0} | options
    monitor = ddpwatch.attach(model, optimizer, **options)
    if resume:
        monitor.verify_resume(resume)
    Path(f"{name}-out").mkdir(exist_ok=True)
    for step in range(start + 1, steps + 1):
        training.backward(model, optimizer, step, stream)
        if fault:
            fault(step, network, optimizer)
        optimizer.step()
        monitor.flush()
        if step % 20 == 0 and not sharded:
            with monitor.checkpoint(path := f"{name}-out/step-{step}.pt"):
                if dist.get_rank() == 0:
                    state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state, path)
    monitor.detach()
    dist.barrier()


def slower_on_rank_1(step, network, optimizer):
    if (step, dist.get_rank()) == (35, 1):
        optimizer.param_groups[0]["lr"] /= 2


def flip_on_rank_2(step, network, optimizer):
    if (step, dist.get_rank()) == (30, 2):
        training.flip(network[0].weight, (1, 3))


def overflow(step, network, optimizer):
    if step == 25:
        network[2].bias.grad[0] = torch.nan


def crash():
    monitor = ddpwatch.attach(
        model := training.DDP(training.network()),
        optimizer := training.adam(model),
        report_dir="crashed",
    )
    with contextlib.suppress(MemoryError):
        try:
            training.train(model, optimizer, 5)
            raise MemoryError("a secret")
        finally:
            monitor.detach()


def all_of_them(rank):
    socket.gethostname = lambda: f"node-{'abc'[rank]}"
    run("healthy", 45)
    crash()
    run("sharded", 25, sharded=True)
    run("nan", 40, overflow)
    run("repaired", 45, flip_on_rank_2, on_divergence="repair")
    run("same-batch", 20, stream=0)
    run("ignored", 20, ignore=["*"])
    for name in ("diverged", "restarted", "misled", "careless"):
        run(name, 60 if name in ("diverged", "restarted") else 40, slower_on_rank_1)
    run("restarted", 80, resume="restarted-out/step-20.pt", start=20)
    run("misled", 50, resume="misled-out/step-40.pt", start=40)
    run("unloaded", 20)
    run("unloaded", 30, resume="unloaded-out/step-20.pt", start=20)
    run("careless", 50, start=40)
