"""Runs the code of docs/checkpoints.md on two ranks."""

import contextlib
import io
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ddpwatch
from tests.ranks import ROOT, run_ranks
from tests.verification.models import TOKENS, Net, agreed

PAGE = (ROOT / "docs" / "checkpoints.md").read_text()
RECIPES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SAVE, CHECK, LOAD_ON_ONE, LOAD_ON_ALL, FSDP, PRETRAINED = RECIPES
(OUTPUT,) = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)


def script(rank, *, bypass=False, seed=0, x=TOKENS):
    """The names that the page takes for granted."""

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            (model.module if bypass else model)(TOKENS + rank).square().mean().backward()
            optimizer.step()

    model = DistributedDataParallel(Net())
    return {
        "ddpwatch": ddpwatch,
        "torch": torch,
        "dist": dist,
        "DistributedDataParallel": DistributedDataParallel,
        "fully_shard": fully_shard,
        "mesh": init_device_mesh("cpu", (2,)),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        "train": train,
        "build_model": lambda: Net(seed),
        "plain_state_dict": Net().state_dict(),
        "x": x,
    }


def job(rank):
    seen, names = {}, script(rank, bypass=True)
    with pytest.raises(ddpwatch.DivergenceError) as caught:
        exec(SAVE, names)
    names["monitor"].detach()
    with pytest.raises(ddpwatch.CheckpointError):
        ddpwatch.verify(Net(), "model.pt")
    seen["unsafe"] = caught.value.report.status

    names = script(rank)
    exec(SAVE + CHECK, names)
    names["optimizer"].param_groups[0]["lr"] += rank
    with pytest.raises(AssertionError) as caught:
        exec(CHECK, names)
    seen["optimizer"] = str(caught.value)
    names["monitor"].detach()
    with contextlib.redirect_stderr(io.StringIO()) as logged:
        exec(LOAD_ON_ONE, names)
    seen["printed"] = f"{names['report']}\n"
    assert logged.getvalue() == (seen["printed"] if rank == 0 else "")
    exec(LOAD_ON_ALL, names)
    seen["loaded"] = names["report"].status

    faults = {"none": {}, "seeds": {"seed": rank}, "x": {"x": TOKENS + rank}, "other": {"seed": 1}}
    for fault, options in faults.items():
        exec(FSDP, names := script(rank, **options))
        statuses = {key: names[key].status for key in ("weights", "inputs", "shards")}
        seen[fault] = {key: status for key, status in statuses.items() if status != "in_sync"}
    return seen


@pytest.fixture(scope="module")
def seen():
    return agreed(run_ranks(job, 2))


def test_diverged_replicas_are_not_saved(seen):
    assert seen["unsafe"] == "diverged"
    assert "param_groups[0].lr" in seen["optimizer"]


def test_the_page_shows_what_a_load_on_one_rank_prints(seen):
    assert seen["printed"] == OUTPUT
    assert seen["loaded"] == "in_sync"


@pytest.mark.parametrize(
    ("fault", "diverged"),
    [("none", []), ("seeds", ["weights", "shards"]), ("x", ["inputs"]), ("other", ["shards"])],
)
def test_each_cause_of_another_output_shows_in_its_own_check(seen, fault, diverged):
    assert seen[fault] == dict.fromkeys(diverged, "diverged")
