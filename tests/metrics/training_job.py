"""A small DDP job, steered by files in its folder: `flip` damages rank 1, `stop` ends the job.

From `skip` on, rank 1 makes no step. At the end the job trains again without ddpwatch, and says
whether the weights came out the same.
"""

import argparse
import itertools
import multiprocessing
import time
from pathlib import Path

import torch
import torch.distributed as dist

import ddpwatch
from tests.training import flip, wrapped


def build():
    torch.manual_seed(0)
    return wrapped()


def batches(workers: int):
    """With workers, each epoch forks new ones."""
    data = torch.randn(40, 6, generator=torch.Generator().manual_seed(dist.get_rank()))
    context = "fork" if workers else None
    loader = torch.utils.data.DataLoader(
        data, batch_size=4, num_workers=workers, multiprocessing_context=context
    )
    while True:
        yield from loader


def train(model, optimizer, batch, skip=False) -> None:
    optimizer.zero_grad()
    (model(batch) - batch[:, :2].cos()).square().mean().backward()
    if not skip:
        optimizer.step()


def everyone_sees(file: str) -> bool:
    seen = torch.tensor(int(Path(file).exists()))
    dist.broadcast(seen, 0)
    return bool(seen)


def resume_from_a_damaged_file(model, monitor) -> None:
    for path in ("first.pt", "second.pt"):
        with monitor.checkpoint(path):
            if dist.get_rank() == 0:
                torch.save(model.state_dict(), path)
    while not everyone_sees("load"):
        time.sleep(0.02)
    flip((state := torch.load("second.pt"))["module.0.weight"], (3, 5))
    model.load_state_dict(state)
    monitor.verify_resume("second.pt")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--resume", action="store_true")
    workers = (arguments := parser.parse_args()).workers
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    model, optimizer = build()
    monitor = ddpwatch.attach(model, optimizer, every=2)
    if arguments.resume:
        resume_from_a_damaged_file(model, monitor)
    flipped = False
    for step, batch in enumerate(batches(workers), 1):
        train(model, optimizer, batch, skip=rank == 1 and Path("skip").exists())
        if rank == 1 and not flipped and Path("flip").exists():
            flip(model.module[0].weight, (3, 5))
            flipped = True
        if workers and everyone_sees("hold"):
            pids = " ".join(str(worker.pid) for worker in multiprocessing.active_children())
            print(f"rank {rank} holds workers {pids}\n", end="")
            time.sleep(600)
        if step >= 6 and everyone_sees("stop"):
            break
        time.sleep(0.02)
    monitor.flush()

    plain, optimizer = build()
    for batch in itertools.islice(batches(0), step):
        train(plain, optimizer, batch, skip=True)
        for parameter in plain.parameters():  # An optimizer's steps would be reported as unchecked.
            parameter.data.add_(parameter.grad, alpha=-optimizer.defaults["lr"])
    same = all(map(torch.equal, model.parameters(), plain.parameters()))
    statuses = sorted({str(report.status) for report in monitor.reports})
    print(f"rank {rank}: same weights {same}, checks {statuses}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
