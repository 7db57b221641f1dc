"""Folders in which each of four real ranks has saved its own shards with torch.save."""

import os
import shutil

import pytest
import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

import ddpwatch
from ddpwatch.checkpoints import open_checkpoint
from tests.checkpoints.samples import assert_holds
from tests.fsdp import jobs
from tests.jobs.parts import require_fully_shard
from tests.manifests.test_layouts import LAYOUTS, network
from tests.ranks import run_ranks

SHARDED = ["fully_shard", "HSDP", "FSDP and TP"]
pytestmark = pytest.mark.usefixtures("tiny_blocks")


def save(state, folder, rank):
    os.makedirs(folder, exist_ok=True)
    torch.save(state, f"{folder}/model_world_size_4_rank_{rank}.pt")
    torch.save({"lr": torch.ones(1)}, f"{folder}/optim_world_size_4_rank_{rank}.pt")


def job(rank):
    for name in SHARDED:
        save(LAYOUTS[name](network()).state_dict(), name, rank)
    model = jobs.fsdp2(network(), mesh=jobs.mesh(2, 2))
    model.stem.weight.to_local().data += rank == 3
    save({"model": model.state_dict(), "rng": torch.tensor(rank)}, "diverged", rank)
    spec = ChunkShardingSpec(dim=1, placements=[f"rank:{n}/cpu" for n in range(4)])
    old = sharded_tensor.zeros(spec, 3, 5)
    for shard in old.local_shards():
        shard.tensor.copy_(torch.arange(15.0).view(3, 5)[:, 2 * rank : 2 * rank + 2])
    save({"w": old}, "old", rank)
    return ddpwatch.manifest({"w": old})["w"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    require_fully_shard()
    folder = tmp_path_factory.mktemp("ranks")
    return folder, run_ranks(job, 4, folder=folder)[0].value


@pytest.mark.parametrize("layout", SHARDED)
def test_the_shards_are_put_together(saved, diff, layout):
    assert_holds(saved[0] / layout, network().state_dict())
    assert diff(saved[0] / layout, network().state_dict()).code == 0
    assert ddpwatch.verify(network(), saved[0] / layout, strict=True).status == "in_sync"


def test_sharded_tensors(saved):
    whole = torch.arange(15.0).view(3, 5)
    assert_holds(saved[0] / "old", {"w": whole})
    assert saved[1] == ddpwatch.fingerprint([whole])[0]


def test_replicas_that_disagree_are_trouble(saved, diff):
    words = "stem.weight: its replicas disagree: model_world_size_4_rank_1.pt and"
    assert words in diff(saved[0] / "diverged", network().state_dict()).trouble
    assert torch.equal(
        open_checkpoint(saved[0] / "diverged")["stem.bias"].load(), network().stem.bias
    )


@pytest.mark.parametrize("layout", ["fully_shard", "FSDP and TP"])
@pytest.mark.parametrize("rank", [0, 2, 3])
def test_a_missing_file_is_not_filled_in(saved, diff, layout, rank):
    shutil.copytree(saved[0] / layout, "copy")
    os.remove(f"copy/model_world_size_4_rank_{rank}.pt")
    trouble = diff("copy", "copy").trouble
    assert "is a rank's file missing?" in trouble or "its saved chunks hold" in trouble
