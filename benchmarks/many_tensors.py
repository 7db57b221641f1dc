"""What a model of very many tensors costs in memory and in background CPU time, under Adam."""

import argparse
import logging
import tempfile
from pathlib import Path

from common.harness import isolate, mebibytes, on_two_ranks, print_table

import ddpwatch

FAULTS = ("none", "one element", "every tensor")


def train(rank: int, tensors: int, fault: str, watched: bool, results: Path) -> None:
    """Checks at attach and after each of three steps. The fault comes before the second."""
    import torch
    import torch.distributed as dist

    logging.getLogger("ddpwatch").setLevel(logging.CRITICAL)
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(tensors // 2)))
    layers.forward = lambda x: torch.stack([layer(x) for layer in layers])
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters())

    def step(forward: torch.nn.Module) -> None:
        optimizer.zero_grad()
        forward(torch.randn(2, 8)).square().mean().backward()
        optimizer.step()

    step(model)
    options = {"every": 1, "timeout": 600, "port": None, "report_dir": None}
    monitor = ddpwatch.attach(model, optimizer, **options) if watched else None
    for number in (1, 2, 3):
        if monitor:
            monitor.flush()
        if (fault, number, rank) == ("one element", 2, 1):
            layers[7].weight.data[3, 5] += 1
        step(layers if fault == "every tensor" and number > 1 else model)
    seconds = 0.0
    if monitor:
        monitor.flush()
        metrics = monitor.metrics()
        assert metrics["ddpwatch/checks_total/diverged"] == 2 * (fault != "none")
        seconds = metrics["ddpwatch/background_cpu_seconds_total"]
    (results / str(rank)).write_text(f"{mebibytes('VmHWM')} {seconds}")
    dist.barrier()


def measure(tensors: int, fault: str, watched: bool) -> list[list[float]]:
    """Each rank's peak memory and background CPU time."""
    with tempfile.TemporaryDirectory() as folder:
        on_two_ranks(train, tensors, fault, watched, Path(folder))
        return [list(map(float, Path(folder, rank).read_text().split())) for rank in "01"]


def row(tensors: int, fault: str) -> list[str]:
    plain, watched = (measure(tensors, fault, each) for each in (False, True))
    added = (f"{after[0] - before[0]:.0f}" for before, after in zip(plain, watched, strict=True))
    return [fault, *added, *(f"{seconds:.1f}" for _, seconds in watched)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=60_000)
    parser.add_argument("--fault", choices=FAULTS, action="append")
    arguments = parser.parse_args()
    isolate()
    header = ["Fault", "MiB, rank 0", "MiB, rank 1", "CPU s, rank 0", "CPU s, rank 1"]
    rows = (row(arguments.tensors, fault) for fault in arguments.fault or FAULTS)
    print_table(f"{arguments.tensors:,} tensors, four checks", header, rows)
