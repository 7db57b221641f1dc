"""Runs the code of docs/manifests.md. Each step is a job of its own."""

import re
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ddpwatch
from ddpwatch.cli import main
from tests.fsdp import jobs
from tests.jobs.parts import require_fully_shard
from tests.ranks import ROOT, run_ranks
from tests.training import inputs
from tests.verification.models import agreed, assert_holds, wrong_ranks

PAGE = (ROOT / "docs" / "manifests.md").read_text()
OPENING, SAVE, RESUME, SEND, RECEIVE, _MERGED = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
NOT_RESTORED, NEW_SCHEDULE, SWAPPED = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
GIVEN = {"ddpwatch": ddpwatch, "torch": torch, "dist": dist, "dcp": dcp}
GIVEN |= {"get_state_dict": get_state_dict, "set_state_dict": set_state_dict}


def follow(recipe, **names):
    exec(recipe, names := GIVEN | names)
    return names


def policy(seed=0):
    torch.manual_seed(seed)
    sizes = {"gate": (6, 10), "up": (6, 10), "down": (10, 6)}
    layers = (
        nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        for _ in range(2)
    )
    model = nn.Module()
    model.embed, model.layers = nn.Embedding(11, 6), nn.Sequential(*layers)
    return model


@torch.no_grad()
def engine(rank, *, swapped=(), stale=()):
    model = policy()
    for number, (layer, old) in enumerate(zip(model.layers, policy(seed=1).layers, strict=True)):
        source = old if number in stale else layer
        halves = [source.pop(name).weight.chunk(2)[rank] for name in ("gate", "up")]
        down = source.down.weight.chunk(2, dim=1)[rank].contiguous()
        layer.clear()
        fused = torch.cat(halves[::-1] if number in swapped else halves)
        for name, weight in (("gate_up", fused), ("down", down)):
            layer[name] = nn.ParameterDict({"weight": nn.Parameter(weight)})
    return model.bfloat16()


def first_job(rank):
    model = jobs.fsdp2()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        model(inputs(step, rank)).square().mean().backward()
        optimizer.step()
    follow(SAVE, model=model, optimizer=optimizer)
    follow(OPENING, model=model, optimizer=optimizer)
    made = ddpwatch.manifest(model)
    if rank == 0:  # No rank may open the file before its writer has called verify.
        time.sleep(0.2)
        made.save("late.json")
    assert ddpwatch.verify(model, "late.json").status == "in_sync"
    return follow(SEND, model=fully_shard(policy(), mesh=jobs.mesh()))["message"]


def resumed_job(rank):
    def resume(recipe):
        torch.manual_seed(1)
        model = jobs.with_tp()
        return follow(recipe, model=model, optimizer=torch.optim.AdamW(model.parameters()))[
            "report"
        ]

    return resume(RESUME), resume(RESUME.replace(', "optimizer": optimizer_state', ""))


def engine_job(rank, message):
    faults = ({}, {"swapped": [1]}, {"stale": [0]})
    return [follow(RECEIVE, engine=engine(rank, **f), message=message)["report"] for f in faults]


def without_numbers(text):
    """Drifts, and so the order of the worst tensors, depend on the random values."""
    return re.sub(r"\S+ +drift \S+|\s+", " ", str(text)).split()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    require_fully_shard()
    folder = tmp_path_factory.mktemp("run")
    return folder, agreed(run_ranks(first_job, 4, folder=folder))


def test_a_resume_with_tensor_parallelism_verifies_only_with_its_moments(trained):
    whole, without = agreed(run_ranks(resumed_job, 4, folder=trained[0]))
    assert_holds(whole)
    assert (without.status, without.cause) == ("diverged", "optimizer_state")
    assert len(without.findings) == 3 * len(list(jobs.Net().parameters()))
    assert without_numbers(without) == without_numbers(NOT_RESTORED)


def test_an_engine_verifies_unless_halves_are_swapped_or_a_layer_is_stale(trained):
    good, swapped, stale = agreed(run_ranks(engine_job, 2, trained[1]))
    assert_holds(good)
    assert set(wrong_ranks(swapped)) == {"layers.1.gate.weight", "layers.1.up.weight"}
    assert set(wrong_ranks(stale)) == {f"layers.0.{n}.weight" for n in ("gate", "up", "down")}
    assert without_numbers(swapped) == without_numbers(SWAPPED)


def test_the_command_gives_the_manifest_that_the_job_made(trained, tmp_path):
    folder, output = trained[0] / "step-100", tmp_path / "manifest.json"
    assert main(["manifest", str(folder), "--optimizer", "-o", str(output)]) == 0
    assert ddpwatch.Manifest.load(output) == ddpwatch.Manifest.load(folder / "manifest.json")
    assert main(["diff", str(folder), str(folder / "manifest.json"), "--all"]) == 0
