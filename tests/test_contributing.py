"""The examples of CONTRIBUTING.md, applied to a copy of the package and run on real ranks."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests import network
from tests.ranks import ROOT, environment

JOBS = """
import json, multiprocessing, sys
import torch, torch.distributed as dist, ddpwatch

class Rounding(torch.optim.Optimizer):
    def __init__(self, model, noise):
        super().__init__(model.parameters(), {})
        self.noise = noise

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad + self.noise()

def job(dtype, noise):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8, dtype=dtype)
    optimizer = Rounding(model, noise)
    monitor = ddpwatch.attach(model, optimizer, every=1, port=None, report_dir=None)
    model(torch.ones(8, dtype=dtype)).sum().backward()
    optimizer.step()
    monitor.flush()
    monitor.detach()
    return monitor.first_divergence.to_dict()

def main(rank):
    dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
    reports = [job(torch.bfloat16, lambda: 0.01 * rank)]
    torch.set_float32_matmul_precision("medium" if rank else "highest")
    reports.append(job(torch.float32, lambda: 0.01 * len(torch.get_float32_matmul_precision())))
    if rank == 0:
        print(json.dumps(reports), flush=True)

other = multiprocessing.get_context("fork").Process(target=main, args=[1])
other.start()
main(0)
other.join()
"""


def example(heading):
    """Returns the lines of the section's diff, by the path of their file."""
    section = (ROOT / "CONTRIBUTING.md").read_text().partition(f"## {heading}\n")[2]
    diff = re.search(r"```diff\n(.*?)```", section, re.DOTALL)[1]
    parts = (part.splitlines(keepends=True) for part in re.split("^--- ", diff, flags=re.M)[1:])
    return {path.strip(): lines for path, *lines in parts}


def apply(changes, folder):
    """Lines without context go to the end of their file."""
    for name, lines in changes.items():
        path = folder / name
        text = path.read_text() if path.exists() else ""
        old = "".join(line[1:] for line in lines if line[0] == " ")
        new = "".join(line[1:] for line in lines)
        assert not old or text.count(old) == 1
        path.write_text(text.replace(old, new) if old else text + new)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "ddpwatch", folder / "ddpwatch")
    for heading in ("Adding a cause", "Adding a reading"):
        apply(example(heading), folder)
    with network.private():
        command = [sys.executable, "-c", JOBS, folder / "store"]
        done = subprocess.run(
            command, cwd=folder, env=environment(), stdout=subprocess.PIPE, timeout=network.PATIENCE
        )
    assert done.returncode == 0
    return json.loads(done.stdout.splitlines()[-1])


def test_a_new_cause_changes_two_files(reports):
    assert len(example("Adding a cause")) == 2
    assert (reports[0]["step"], reports[0]["cause"]) == (1, "stochastic_rounding")


def test_a_new_reading_changes_three_files(reports):
    assert len(example("Adding a reading")) == 3
    assert (reports[1]["step"], reports[1]["cause"]) == (1, "hyperparameters")
    (found,) = (each for each in reports[1]["findings"] if each["name"] == "matmul_precision")
    assert (found["values"], found["cohorts"]) == (["'highest'", "'medium'"], [[0], [1]])
