"""What two real ranks save of sharded tensors."""

import importlib.util
import inspect
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ddpwatch.checkpoints import CheckpointError, open_checkpoint
from tests.checkpoints.samples import assert_holds
from tests.ranks import run_ranks

SHAPES = {"rows": (5, 4), "columns": (4, 5), "one_row": (1, 3), "copy": (2, 2), "old": (6, 2)}
SHARDED = {"rows": "DTensor", "partial": "DTensor", "old": "ShardedTensor"}
pytestmark = pytest.mark.usefixtures("tiny_blocks")


def job(rank):
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.load("whole.pt")
    placements = {"rows": Shard(0), "columns": Shard(1), "one_row": Shard(0), "copy": Replicate()}
    state = {name: distribute_tensor(whole[name], mesh, [p]) for name, p in placements.items()}
    spec = ChunkShardingSpec(dim=0, placements=["rank:0/cpu", "rank:1/cpu"])
    state["old"] = sharded_tensor.zeros(spec, *whole["old"].shape)
    state["old"].local_shards()[0].tensor.copy_(whole["old"].chunk(2)[rank])
    dcp.save({"model": state, "step": 3}, checkpoint_id="saved")
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        own = {"w": torch.full((2,), float(rank))}
        dcp.save(own, checkpoint_id="per_rank", use_collectives=False)
        if importlib.util.find_spec("safetensors"):
            writer = dcp.HuggingFaceStorageWriter("pieces", save_distributed=True)
            dcp.save({"rows": state["rows"]}, storage_writer=writer)
    state["partial"] = DTensor.from_local(whole["copy"], mesh, [Partial()])
    torch.save(state, f"rank_{rank}.pt")
    if rank == 1:  # Alone, so that a collective would have no partner.
        open_checkpoint("saved")["columns"].load()
        checkpoint, answers = open_checkpoint(state), {}
        for name in checkpoint.names:
            try:
                answers[name] = checkpoint[name].load().tolist()
            except CheckpointError as error:
                answers[name] = str(error)
        Path("live.json").write_text(json.dumps(answers))
    dist.barrier()


@pytest.fixture(scope="module")
def whole():
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.save(whole, folder / "whole.pt")
    run_ranks(job, 2, folder=folder)
    return folder


def test_chunks_are_put_together(folder, whole, diff):
    assert_holds(folder / "saved", whole)
    assert diff(folder / "saved", folder / "whole.pt", folder / "saved" / ".metadata").code == 0


def test_one_ranks_file_is_not_passed_off_as_the_model(folder, whole, diff):
    checkpoint = open_checkpoint(folder / "rank_0.pt")
    assert torch.equal(checkpoint["copy"].load(), whole["copy"])
    for name, kind in SHARDED.items():
        with pytest.raises(CheckpointError, match=rf"{name}: holds only one rank's shard \({kind}"):
            checkpoint[name].load()
    assert "gather a full state dict" in diff(folder / "rank_0.pt", folder / "rank_1.pt").trouble


def test_a_live_sharded_state_dict_starts_no_collective(folder, whole):
    answers = json.loads((folder / "live.json").read_text())
    assert answers["copy"] == whole["copy"].tolist()
    for name, kind in SHARDED.items():
        assert f"one rank's shard ({kind})" in answers[name]


def test_a_missing_rank_is_not_filled_with_zeros(folder, diff):
    copy = Path(shutil.copytree(folder / "saved", "copy"))
    metadata = pickle.loads((copy / ".metadata").read_bytes())
    metadata.state_dict_metadata["model.columns"].chunks.pop()
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "columns: has 20 elements, but its saved chunks hold 12" in diff(copy, copy).trouble
    (copy / "__1_0.distcp").unlink()
    assert "lists __1_0.distcp, which is missing" in diff(copy, copy).trouble


def test_ranks_that_saved_on_their_own_can_be_compared(folder, diff):
    if not (saved := folder / "per_rank").exists():
        pytest.skip("this torch has no use_collectives")
    assert "name one rank's (__0.metadata, __1.metadata)" in diff(saved, saved).trouble
    found = diff(saved / "__0.metadata", saved / "__1.metadata", "--json").differences
    assert found["w"]["max_abs"] == 1


def test_unconsolidated_safetensors_pieces_are_named_as_such(folder, diff):
    if not (saved := folder / "pieces").exists():
        pytest.skip("needs safetensors and a newer torch")
    assert "enable_consolidation" in diff(saved, saved).trouble
