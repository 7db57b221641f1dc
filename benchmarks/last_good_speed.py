"""Measures `ddpwatch last-good` against `diff`, and what `monitor.checkpoint` adds to a save.

Needs Linux, the safetensors package, and twice --gib of free disk. It deletes what it writes.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

FORMATS = ("trainer", "distributed")
LAYERS, WIDTH, RUNS = 32, 4096, 7


def write(case: str, folder: Path, total_bytes: int) -> None:
    """Saves a model with Adam's state, which makes three times its size."""
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    from torch.distributed.checkpoint.state_dict import get_state_dict

    import ddpwatch

    warnings.filterwarnings("ignore", "torch.distributed is")
    torch.set_num_threads(1)
    rows = max(1, total_bytes // (3 * LAYERS * WIDTH * 4))
    model = torch.nn.ModuleList(torch.nn.Linear(WIDTH, rows) for _ in range(LAYERS))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    monitor = ddpwatch.attach(model, optimizer, port=None)
    (path := folder / "out" / "step-1").mkdir(parents=True)
    began = time.perf_counter()
    with monitor.checkpoint(path):
        saving = time.perf_counter()
        if case == "trainer":
            save_file(model.state_dict(), path / "model.safetensors")
            torch.save(optimizer.state_dict(), path / "optimizer.pt")
        else:
            weights, state = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)
        saved = time.perf_counter() - saving
    if total_bytes:
        added = time.perf_counter() - began - saved
        print(f"{case}: the save takes {saved:.2f} s, and ddpwatch adds {added:.2f} s", flush=True)
    shutil.copytree(path, folder / "copy")


def run(arguments: list[object]) -> tuple[float, float]:
    """Returns the CPU seconds and the peak resident MiB."""
    command = [sys.executable, "-m", "ddpwatch", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(case: str, total_bytes: int, parent: Path | None) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(name)
        # A child's peak starts from its parent's, so this process must never hold a tensor.
        writer = multiprocessing.Process(target=write, args=(case, folder, total_bytes))
        writer.start()
        writer.join()
        path = folder / "out" / "step-1"
        commands = {
            "last-good": ["last-good", folder / "out"],
            "diff with its manifest": ["diff", path, path / "ddpwatch-manifest.json", "--all"],
            "diff with a copy": ["diff", path, folder / "copy", "--all"],
        }
        # They take turns, so that a slow spell of the machine affects each alike.
        rounds = [{name: run(each) for name, each in commands.items()} for _ in range(RUNS)]
        return {name: min(each[name] for each in rounds) for name in commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4.0, help="size of the checkpoint")
    parser.add_argument("--folder", type=Path, help="where to write it")
    arguments = parser.parse_args()
    floors = measure(FORMATS[0], 0, arguments.folder)
    for case in FORMATS:
        found = measure(case, int(arguments.gib * 2**30), arguments.folder)
        for name, (seconds, peak) in found.items():
            start_up, memory = floors[name]
            speed = arguments.gib / (seconds - start_up)
            print(
                f"  {name:24} {speed:5.2f} GiB/s of one checkpoint, peak {peak - memory:+4.0f} MiB"
            )


if __name__ == "__main__":
    main()
