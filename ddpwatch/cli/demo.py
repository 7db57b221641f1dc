"""Train on three CPU ranks, plant a fault, and show what ddpwatch says."""

import argparse
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ddpwatch.cli import fail, hide_numpy_warning
from ddpwatch.cli.report import report
from ddpwatch.core.options import DEFAULT_PORT, validated

_RANKS = 3
_FORKS = sys.platform == "linux"
_SLOW_IMPORTS = ("ddpwatch.monitor", "torch._dynamo")
"""Where it is safe to fork, the ranks share these, which take longer than the training."""
_STEPS, _ONSET, _SAVE_EVERY = 12, 8, 3
_FAULTS = {
    "bypass": f"From step {_ONSET} on, the script calls model.module(x) instead of model(x).",
    "bit-flip": f"In step {_ONSET}, one bit of one weight flips on rank 2.",
    "scheduler": f"Before step {_ONSET}, only rank 0 lowers its learning rate.",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fault", choices=list(_FAULTS), default="bypass", help="default: bypass")
    parser.add_argument(
        "--output",
        type=lambda text: Path(text).expanduser(),
        metavar="FOLDER",
        help="save checkpoints and reports there, and end by drawing FOLDER/report.html",
    )
    parser.add_argument("--serve", action="store_true", help="keep serving metrics until Ctrl-C")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    try:
        port = validated("port", arguments.port) if arguments.serve else None
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    if (output := arguments.output) is None:
        return _launch(arguments.fault, port, None)
    try:
        (output / "checkpoints").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return fail("demo", f"cannot write to {output}: {error.strerror}")
    return _launch(arguments.fault, port, output) or report(
        output / "reports", output / "report.html"
    )


def _launch(fault: str, port: int | None, output: Path | None) -> int:
    context: Any = multiprocessing.get_context("fork" if _FORKS else "spawn")
    _set_environment()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(rank, f"{folder}/store", fault, port, output))
            for rank in range(_RANKS)
        ]
        try:
            for module in _SLOW_IMPORTS if _FORKS else ():
                importlib.import_module(module)
            for process in ranks:
                process.start()
            while not any(p.exitcode for p in ranks) and any(p.is_alive() for p in ranks):
                multiprocessing.connection.wait([p.sentinel for p in ranks if p.is_alive()], 1)
            return int(any(process.exitcode for process in ranks))
        except KeyboardInterrupt:
            return 130 if port is None else 0
        finally:
            for process in ranks:
                if process.is_alive():
                    process.terminate()
                    process.join()


def _set_environment() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A forked rank cannot use its parent's CUDA state.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    for name in [name for name in os.environ if name.startswith("DDPWATCH_")]:
        if name not in ("DDPWATCH_ADDRESS", "DDPWATCH_KERNEL"):  # They are meant for real jobs.
            del os.environ[name]


def _rank(rank: int, store: str, fault: str, port: int | None, output: Path | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    hide_numpy_warning()
    sys.exit(_train(rank, store, fault, port, output))


def _train(rank: int, store: str, fault: str, port: int | None, output: Path | None) -> int:
    """Runs one rank of the job, and returns its exit code."""
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel

    from ddpwatch.monitor import attach

    torch.set_num_threads(1)
    file_store = dist.FileStore(store, _RANKS)
    dist.init_process_group("gloo", store=file_store, rank=rank, world_size=_RANKS)
    if rank == 0:
        print(f"Training on {_RANKS} CPU ranks. {_FAULTS[fault]}\n", flush=True)

    torch.manual_seed(rank)
    network = nn.Sequential()
    network.add_module("body", nn.Linear(32, 64))
    network.add_module("activation", nn.GELU())
    network.add_module("head", nn.Linear(64, 8))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    reports = output and output / "reports"
    monitor = attach(model, optimizer, every=1, port=port, report_dir=reports, start_step=0)

    for step in range(1, _STEPS + 1):
        inputs = torch.randn(16, 32)
        forward = network if fault == "bypass" and step >= _ONSET else model
        optimizer.zero_grad()
        nn.functional.mse_loss(forward(inputs), inputs[:, :8].sin()).backward()
        if (fault, step, rank) == ("bit-flip", _ONSET, 2):
            network.get_parameter("head.weight").data.view(torch.int32)[3, 5] ^= 1 << 20
        if (fault, step, rank) == ("scheduler", _ONSET, 0):
            optimizer.param_groups[0]["lr"] /= 10
        optimizer.step()
        if output and step % _SAVE_EVERY == 0:
            with monitor.checkpoint(path := output / "checkpoints" / f"step-{step}.pt"):
                if rank == 0:
                    torch.save(
                        {"model": network.state_dict(), "optimizer": optimizer.state_dict()}, path
                    )
    monitor.flush()

    if rank == 0 and port is not None:
        if monitor.metrics_url is None:
            return 1
        print(f"\nServing {monitor.metrics_url} until Ctrl-C.", flush=True)
        while (parent := multiprocessing.parent_process()) and parent.is_alive():
            time.sleep(0.5)
    dist.destroy_process_group()
    return int(monitor.first_divergence is None)
