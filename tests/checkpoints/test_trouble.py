"""Bad input exits with 2 and one line that names the path and the cause."""

import gzip
import io
import json
import os
import pickle
import random
import re
import zipfile

import pytest
import torch

from ddpwatch.checkpoints import CheckpointError, open_checkpoint
from tests.checkpoints import samples
from tests.checkpoints.samples import prefixed, weights

SINGLE_FILES = (samples.save_zip, samples.save_legacy, samples.save_safetensors)
INDEX = "model.safetensors.index.json"


def other_zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "hello")
    return buffer.getvalue()


FOREIGN = {
    "the file is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "error page": b"\n<!DOCTYPE html><html><title>404</title></html>",
    "it starts with 'Entry not found'": b"Entry not found",
    "JSON without a weight_map": b'{"error": "no access"}',
    "invalid JSON": b'{"weight_map": {"a": ',
    "gzip": gzip.compress(b"weights"),
    "GGUF": b"GGUF\x03\x00\x00\x00",
    "zero bytes": bytes(4096),
    "plain pickle": pickle.dumps({"weights": list(range(50))}),
    "it holds notes.txt": other_zip(),
    "neither a torch.save nor a safetensors": random.Random(0).randbytes(999),
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_a_foreign_file(cause, diff, tmp_path):
    (tmp_path / "bad.pt").write_bytes(FOREIGN[cause])
    line = diff(weights(), "bad.pt").trouble
    assert line.startswith("ddpwatch diff: bad.pt: ")
    assert cause in line


@pytest.mark.parametrize("write", SINGLE_FILES)
def test_a_file_cut_anywhere_is_called_truncated(write, tmp_path):
    path = write(weights(), tmp_path / "saved")
    whole = path.read_bytes()
    for length in (*range(1, 30), *range(30, len(whole), 23), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="saved: truncated"):
            open_checkpoint(path)


@pytest.mark.parametrize("write", [*SINGLE_FILES, samples.save_distributed])
def test_random_damage_never_escapes_as_an_exception(write, diff, tmp_path):
    good, bad = write(weights(), tmp_path / "good"), write(weights(), tmp_path / "bad")
    target = bad / ".metadata" if bad.is_dir() else bad
    whole, chance, codes = target.read_bytes(), random.Random(0), set()
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        target.write_bytes(damaged)
        codes.add((result := diff(good, bad)).code)
        assert result.code != 2 or "bad" in result.trouble
    assert 2 in codes


def test_two_archives_in_one_file(diff, tmp_path):
    with open("both.pt", "wb") as file:
        torch.save(weights(1), file)
        torch.save(weights(0), file)
    # Recent releases of zipfile reject it themselves.
    assert re.search("several archives|index .* damaged", diff(weights(0), "both.pt").trouble)


def test_paths_that_lead_to_no_checkpoint(diff, tmp_path):
    os.mkfifo("pipe")
    os.makedirs("runs/step-1")
    assert "absent.pt: No such file" in diff(weights(), "absent.pt").trouble
    assert "not a regular file" in diff(weights(), "pipe").trouble
    assert "path is empty" in diff(weights(), "").trouble
    assert "download the checkpoint" in diff(weights(), "s3://bucket/model.pt").trouble
    assert "name one of its folders (step-1)" in diff(weights(), "runs").trouble
    assert "no weights in it" in diff(weights(), "runs/step-1").trouble
    assert "several checkpoints" in diff(weights(), weights(), ".").trouble


def test_nothing_in_common_is_trouble_not_sameness(diff):
    assert "no tensor in common" in diff({"a.w": torch.ones(1)}, {"b.w": torch.ones(1)}).trouble
    assert "holds no tensors" in diff({"epoch": 1}, {"epoch": 1}).trouble


def test_the_key_that_would_match_is_suggested_and_works(diff):
    a, b = weights(), prefixed("student.", weights())
    assert "try --key '' --key student" in diff(a, b).trouble
    assert diff(a, b, "--key", "", "--key", "student").code == 0


def test_tensors_without_values(diff):
    meta = {"w": torch.empty(2, device="meta")}
    assert "model_0.pt: w: is on the meta device" in diff(meta, meta).trouble
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    assert "freed" in diff({"w": freed}, {"w": freed}).trouble
    for tensor, cause in ((freed, "freed"), (torch.nn.LazyLinear(2).weight, "lazy module")):
        with pytest.raises(CheckpointError, match=f"the state dict: w: .*{cause}"):
            open_checkpoint({"w": tensor})["w"].load()


def test_a_source_of_the_wrong_type():
    with pytest.raises(CheckpointError, match="a path or a state dict, not a Sequential"):
        open_checkpoint(samples.network())


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../outside", "outside its folder"),
        ("{tmp_path}/outside", "outside its folder"),
        ("..\\outside", "outside its folder"),
        ("absent", "lists absent, which is missing"),
        ("model-00002-of-00002.safetensors", "which does not hold it"),
        (INDEX, "not a checkpoint"),
    ],
)
def test_an_index_that_points_astray(shard, cause, diff, tmp_path):
    samples.save_safetensors(weights(), tmp_path / "outside")
    folder = samples.save_sharded(weights(), tmp_path / "saved")
    homes = {"0.weight": shard.format(tmp_path=tmp_path)}
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    assert cause in diff(weights(), folder).trouble


def test_an_incomplete_sharded_folder(diff, tmp_path):
    folder = samples.save_sharded(weights(), tmp_path / "saved")
    os.truncate(shard := folder / "model-00002-of-00002.safetensors", 100)
    assert f"{shard}: truncated" in diff(weights(), folder).trouble
    shard.unlink()
    (folder / INDEX).unlink()
    assert "not the others or their index" in diff(folder, folder).trouble


def test_an_incomplete_distributed_checkpoint(diff, tmp_path):
    folder = samples.save_distributed(weights(), tmp_path / "saved")
    (part,) = folder.glob("*.distcp")
    assert "name its folder" in diff(part, part).trouble
    os.truncate(part, part.stat().st_size - 1)
    assert f"{part}: truncated" in diff(weights(), folder).trouble
    (folder / ".metadata").unlink()
    assert "the save did not finish" in diff(weights(), folder).trouble


def test_a_trainers_other_files_are_not_taken_for_the_weights(diff, tmp_path):
    (folder := tmp_path / "step-5").mkdir()
    torch.save(samples.optimizer_state(), folder / "optimizer.bin")
    assert "no weights in it" in diff(folder, folder).trouble
    torch.save(weights(), folder / "last.pt")
    (folder / "._last.pt").write_bytes(b"\x00\x05\x16\x07")
    assert diff(weights(), folder).code == 0


def test_trouble_is_json_too_when_asked(diff):
    result = diff(weights(), "absent.pt", "--json")
    assert result.code == 2
    error = "absent.pt: No such file or directory"
    assert result.json == {"format": 1, "status": "trouble", "error": error}
