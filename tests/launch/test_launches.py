"""Whole launches, as docs/getting-started.md gives them."""

import json
import os
import re

import pytest

from tests import network, ranks
from tests.launch.test_script import assert_alike, python

SCRIPT = """
import gc, os, sys
assert "torch" not in sys.modules
gc.disable()  # Collections would take a third of the imports' time.
import torch
import torch.distributed as dist
from tests import training
gc.freeze()

def main(rank, world):
    dist.init_process_group("gloo", rank=rank, world_size=world)
    model, optimizer = training.wrapped()
    training.train(model, optimizer, 3)
    training.train(model.module, optimizer, range(3, 12))
    print("trained to the end")
    dist.barrier()
    dist.destroy_process_group()
"""
UNDER_TORCHRUN = f"""{SCRIPT}
assert sys.argv[1:] == ["--lr", "0.1"]
main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
"""
SPAWNING = f"""{SCRIPT}
if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (2,), nprocs=2, start_method=sys.argv[1])
"""


def only_report(folder):
    (path,) = (folder / "ddpwatch-reports").glob("*.json")
    report = json.loads(path.read_text())
    return report["step"], report["cause"]


def test_the_documented_command_stops_a_faulty_job(tmp_path):
    page = (ranks.ROOT / "docs/getting-started.md").read_text()
    (command,) = re.findall(r"^torchrun --nproc-per-node 8 (.*raise.*)$", page, re.MULTILINE)
    (tmp_path / "train.py").write_text(UNDER_TORCHRUN)
    launch = ranks.torchrun(*command.split(), folder=tmp_path)
    assert launch.returncode == 1
    assert "run: found DistributedDataParallel(Sequential), trained by SGD" in launch.stdout
    assert "DivergenceError" in launch.stdout
    assert "trained to the end" not in launch.stdout
    assert "ddpwatch/launch" not in launch.stdout
    assert only_report(tmp_path) == (10, "gradients_not_reduced")


@pytest.mark.extended
def test_an_error_in_an_optimizers_constructor_has_its_usual_traceback(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.optim.SGD([], lr=0.1)\n")
    assert "empty parameter list" in assert_alike("train.py", folder=tmp_path).stderr


def new_python(command, variables):
    launch = python(*command, **variables)
    return launch.returncode, launch.stderr


def preloaded_python(command, variables):
    log = variables["folder"] / "log"
    process = ranks.start_python(*command, log=log, **variables)
    try:
        process.join(3 * network.PATIENCE)
        return process.exitcode, log.read_text()
    finally:
        process.kill()


@pytest.mark.parametrize(
    "method",
    ["spawn", *(pytest.param(m, marks=pytest.mark.extended) for m in ("fork", "forkserver"))],
)
def test_processes_that_the_script_starts_are_watched(tmp_path, method):
    (tmp_path / "train.py").write_text(SPAWNING.replace('assert "torch" not in sys.modules', ""))
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": network.free_port()}
    variables |= {"folder": tmp_path, "TMPDIR": tmp_path}
    command = "-m", "ddpwatch", "run", "--every", "1", "train.py", method
    # A parent that has imported torch already will do, where its children start afresh.
    with network.private():
        code, output = (preloaded_python if method == "spawn" else new_python)(command, variables)
    assert code == 0, output
    assert only_report(tmp_path) == (4, "gradients_not_reduced")
    assert "never attached" not in output
    assert [name for name in os.listdir(tmp_path) if "ddpwatch" in name] == ["ddpwatch-reports"]
