"""Measures the time that ddpwatch takes on the training thread, and compares it with a commit's.

The tensors are so small, and the optimizer does so little, that nearly all the time is ddpwatch's.
Each version runs on two gloo ranks of its own. They take short turns, so that a change in the
machine's speed slows both alike, and the median counts.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Semaphore
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common.harness import isolate, on_two_ranks, print_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_pre_hooks

import ddpwatch
from ddpwatch import fingerprints

ROOT = Path(__file__).resolve().parents[1]
NEVER = 10**9
ROUNDS, BURST, TENSORS = 60, 20, 2000
Times = dict[str, float]


class Idle(torch.optim.AdamW):
    """AdamW's settings and state, without its time."""

    def step(self, closure: Any = None) -> Any:
        return None


class Job:
    """Only three layers take part in a pass, among them all that ddpwatch hooks."""

    def __init__(self, tensors: int, groups: int = 1) -> None:
        layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(tensors // 2))
        self.model = DistributedDataParallel(layers)
        self._used = torch.nn.Sequential(layers[0], layers[len(layers) // 2], layers[-1])
        parameters = list(layers.parameters())
        self.optimizer = Idle([{"params": parameters[at::groups]} for at in range(groups)])
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
            moments = {name: torch.ones_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.ones(()), **moments}
        self._batch = torch.randn(4, 4)

    def steps(self, count: int = BURST) -> None:
        for _ in range(count):
            self._used(self._batch).sum().backward()
            self.optimizer.step()

    @contextlib.contextmanager
    def unhooked(self) -> Iterator[None]:
        """Takes out all hooks. A second job without any would lie elsewhere in memory."""
        tables = [each._post_accumulate_grad_hooks for each in self._used.parameters()]
        tables += (
            self.optimizer._optimizer_step_pre_hooks,
            self.optimizer._optimizer_step_post_hooks,
        )
        with contextlib.ExitStack() as stack:
            for table in filter(None, [_global_optimizer_pre_hooks, *tables]):
                stack.enter_context(mock.patch.dict(table, clear=True))
            yield


@dataclass(frozen=True)
class Turns:
    """Lets one version work at a time. Each must take the same number of turns."""

    own: Semaphore
    next: Semaphore

    def median(
        self, measure: Callable[[], float], *, on_all_ranks: bool = False, rounds: int = ROUNDS
    ) -> float:
        """Only rank 0's result counts. Rank 1 is there so that the tensors have replicas."""
        results = []
        for _ in range(rounds):
            if torch.distributed.get_rank() == 0:
                if not self.own.acquire(timeout=300):
                    raise TimeoutError("the other version has stopped")
                results.append(measure())
                self.next.release()
            elif on_all_ranks:
                measure()
        torch.distributed.barrier()
        return statistics.median(results or [0])


def seconds(call: Callable[[], object], warm_up: Callable[[], object] | None = None) -> float:
    (warm_up or call)()
    began = time.thread_time()
    call()
    return time.thread_time() - began


def unchecked_step(
    turns: Turns, *, tensors: int = 100, groups: int = 1, history: bool = True
) -> float:
    job = Job(tensors, groups)
    monitor = ddpwatch.attach(job.model, job.optimizer, NEVER, port=None, history=history)
    job.steps(2100)  # The history's memory has then been touched.
    monitor.flush()

    def added() -> float:
        with job.unhooked():
            without = seconds(job.steps)
        return seconds(job.steps) - without

    median = turns.median(added, rounds=5 * ROUNDS)
    monitor.detach()
    return median / BURST


def check(turns: Turns, *, parameters_only: bool = False) -> float:
    """Under Adam, a check reads five tensors for each parameter."""
    job = Job(TENSORS)
    monitor = ddpwatch.attach(
        job.model, job.optimizer, 2, port=None, parameters_only=parameters_only
    )

    def unchecked() -> None:
        job.optimizer.step()
        monitor.flush()

    median = turns.median(partial(seconds, job.optimizer.step, unchecked), on_all_ranks=True)
    monitor.detach()
    assert {(each.status, each.coverage) for each in monitor.reports} == {("in_sync", 1)}
    return median / (TENSORS * (1 if parameters_only else 5))


def readings(turns: Turns) -> Times:
    plain = [torch.nn.Parameter(torch.ones(2, 2, 3, 3)) for _ in range(TENSORS)]
    permuted = [each.detach().contiguous(memory_format=torch.channels_last) for each in plain]

    def read(tensors: list[Any]) -> float:
        return seconds(partial(fingerprints.start, tensors)) / TENSORS

    return {
        "Starting fingerprints, per tensor": turns.median(lambda: read(plain)),
        "What channels_last adds to that": turns.median(lambda: read(permuted) - read(plain)),
    }


def manifest(turns: Turns) -> float:
    """Each tensor has 64 x 64 elements, and each rank holds half of its rows."""
    mesh, half = init_device_mesh("cpu", (2,)), partial(torch.ones, 32, 64)
    tensors = {f"w{n}": DTensor.from_local(half(), mesh, [Shard(0)]) for n in range(TENSORS)}
    once = partial(seconds, partial(ddpwatch.manifest, tensors), torch.distributed.barrier)
    return turns.median(once, on_all_ranks=True, rounds=ROUNDS // 6) / TENSORS


def measure(rank: int, turns: Turns, file: Path) -> None:
    logging.disable()
    times = {
        "A step without a check, with its backward pass": unchecked_step(turns),
        "The same with 10,000 parameters": unchecked_step(turns, tensors=10_000),
        "The same with 100 parameter groups": unchecked_step(turns, groups=100),
        "The same with `history=False`": unchecked_step(turns, history=False),
        "A check under Adam, per tensor read": check(turns),
        "A check with `parameters_only`, per tensor": check(turns, parameters_only=True),
        **readings(turns),
        "A manifest, per small tensor": manifest(turns),
    }
    if rank == 0:
        file.write_text(json.dumps(times))


def measure_version(folder: str, turns: Turns, file: Path) -> None:
    isolate()
    sys.path.insert(0, folder)  # The ranks take it over.
    on_two_ranks(measure, turns, file)


def build(commit: str, folder: str) -> str:
    files = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], input=files.stdout, cwd=folder, check=True)
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    environment = os.environ | {"DDPWATCH_CUDA": "0"}
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return folder


def times_of(versions: list[str], folder: str) -> list[Times]:
    context = multiprocessing.get_context("spawn")
    own = [context.Semaphore(at == 0) for at in range(len(versions))]
    files = [Path(folder, f"times-{at}.json") for at in range(len(versions))]
    jobs = zip(versions, map(Turns, own, own[1:] + own[:1]), files, strict=True)
    processes = [context.Process(target=measure_version, args=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [json.loads(file.read_text()) for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="needs git and a C++ compiler")
    commit = parser.parse_args().against
    with tempfile.TemporaryDirectory() as folder:
        ours, *others = times_of([str(ROOT), *([build(commit, folder)] if commit else [])], folder)
    rows = [[work, f"{seconds * 1e6:.3g}"] for work, seconds in ours.items()]
    for theirs in others:
        for row in rows:
            row += f"{theirs[row[0]] * 1e6:.3g}", f"{ours[row[0]] / theirs[row[0]]:.2f}"
    print_table("Host time, µs", ["", "This checkout", *[commit, "Ratio"] * len(others)], rows)


if __name__ == "__main__":
    main()
