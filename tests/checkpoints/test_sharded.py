"""What two real ranks save of sharded tensors."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ddpwatch.checkpoints import CheckpointError, open_checkpoint
from tests.checkpoints.samples import assert_holds

SHAPES = {"rows": (5, 4), "columns": (4, 5), "one_row": (1, 3), "copy": (2, 2), "old": (6, 2)}
SHARDED = {"rows": "DTensor", "partial": "DTensor", "old": "ShardedTensor"}
pytestmark = pytest.mark.usefixtures("tiny_blocks")


@pytest.fixture(scope="module")
def whole():
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.save(whole, folder / "whole.pt")
    command = [sys.executable, "-m", "tests.checkpoints.sharded_job", folder]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2]) for rank in "01"]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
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
