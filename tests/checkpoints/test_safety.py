"""No code from a file runs. Each payload would only create a folder in the test's own directory."""

import copyreg
import io
import os
import pickle
import sys

import pytest
import torch

from ddpwatch.checkpoints import CheckpointError, containers, open_checkpoint
from ddpwatch.checkpoints.inert_pickle import InertObject, parse_pickle
from tests.checkpoints import samples
from tests.checkpoints.samples import assert_holds, weights


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("write", [samples.save_zip, samples.save_legacy])
def test_a_call_beside_the_weights_is_not_made(write, tmp_path):
    marker = tmp_path / "ran"
    path = write({"model": weights(), "extra": Payload(marker)}, tmp_path / "saved")
    assert_holds(path, weights())
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists(), "the payload must be live, or this test proves nothing"


def test_a_call_in_a_distributed_checkpoint_is_not_made(tmp_path):
    marker = tmp_path / "ran"
    folder = samples.save_distributed(
        {"model": weights(), "x": Payload(marker)}, tmp_path / "saved"
    )
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = Payload(marker)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_holds(folder, weights())
    assert not marker.exists()
    pickle.loads((folder / ".metadata").read_bytes())
    assert marker.exists()


def test_a_module_that_the_file_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "user_settings.py").write_text("class Settings:\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save(
        {"model": weights(), "x": __import__("user_settings").Settings()}, tmp_path / "saved"
    )
    del sys.modules["user_settings"]
    assert_holds(tmp_path / "saved", weights())
    assert "user_settings" not in sys.modules


@pytest.mark.parametrize(
    "program",
    [
        b"cos\nmkdir\n(Vran\ntR.",  # REDUCE
        b"(Vran\nios\nmkdir\n.",  # INST
        b"(cos\nmkdir\nVran\no.",  # OBJ
        b"\x80\x04\x8c\x02os\x8c\x05mkdir\x93Vran\n\x85R.",  # STACK_GLOBAL
        b"\x80\x02\x82\xf0Vran\n\x85R.",  # EXT1
    ],
)
def test_every_opcode_that_calls_makes_only_a_record(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copyreg.add_extension("os", "mkdir", 0xF0)
    try:
        pickle.loads(program)
        os.rmdir("ran")
        record = parse_pickle(io.BytesIO(program)).value
    finally:
        copyreg.remove_extension("os", "mkdir", 0xF0)
    assert isinstance(record, InertObject)
    assert record.args == ("ran",)
    assert not os.path.exists("ran")


def test_containers_that_share_their_children_end_quickly(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "_MAX_TENSORS", 1000)
    barren, fertile = [[]], [torch.ones(1)]
    for _ in range(60):
        barren, fertile = [barren, barren], [fertile, fertile]
    assert_holds(samples.save_zip({"model": weights(), "x": barren}, tmp_path / "a"), weights())
    with pytest.raises(CheckpointError, match="more than 1,000 tensors"):
        open_checkpoint(samples.save_zip(fertile, tmp_path / "b"))


def test_sparse_indices_out_of_range_are_refused(diff):
    bad = torch.sparse_coo_tensor([[10**9]], [1.0], (4,), check_invariants=False)
    assert "model_0.pt: w: damaged" in diff({"w": bad}, {"w": torch.ones(4)}).trouble


def test_a_name_cannot_forge_a_line_or_drive_the_terminal(diff):
    name = "w\nsame: \x1b[2J"
    a, b = {name: torch.ones(2)}, {name: torch.zeros(2)}
    assert r"w\nsame: \x1b[2J" in diff(a, b).out
    assert list(diff(a, b, "--json").differences) == [name]
    assert "\x1b" not in diff(a, {"other": torch.ones(2)}).trouble
