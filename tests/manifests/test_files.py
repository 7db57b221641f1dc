"""A manifest on disk, the command that writes one, and `diff` with one."""

import json
import os
import random

import pytest
import torch

import ddpwatch
from ddpwatch import CheckpointError, Manifest
from ddpwatch.cli import main
from tests.checkpoints import samples
from tests.checkpoints.conftest import Result
from tests.manifests.test_one_process import trained
from tests.ranks import ROOT
from tests.verification.models import Net, assert_holds, nudged


@pytest.fixture
def command(capsys, diff):
    def run(*arguments):
        capsys.readouterr()
        return Result(main(["manifest", *map(str, arguments)]), *capsys.readouterr())

    return run


@pytest.fixture
def saved(tmp_path):
    ddpwatch.manifest(Net(tied=True), ignore=["shift"]).save(tmp_path / "m.json")
    return tmp_path / "m.json"


def test_it_comes_back_whole(saved):
    made, loaded = ddpwatch.manifest(Net(tied=True), ignore=["shift"]), Manifest.load(saved)
    assert loaded == made and loaded.to_dict() == made.to_dict() == json.loads(saved.read_text())
    assert saved.stat().st_size < 600 * len(made) and os.listdir(saved.parent) == ["m.json"]
    assert ddpwatch.verify(Net(tied=True), loaded).checkpoint == str(saved)
    assert_holds(ddpwatch.verify(Net(tied=True), made.to_dict()))


def test_a_file_of_format_1_still_verifies():
    path = ROOT / "tests" / "manifests" / "format-1.json"
    weight = torch.arange(12.0).view(3, 4)
    tensors = {"embed.weight": weight, "count": torch.tensor(7), "näme\n": weight.bfloat16().T}
    assert_holds(ddpwatch.verify(tensors, path))
    assert (len(Manifest.load(path)), Manifest.load(path).ignored) == (4, ("cache",))


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ddpwatch.manifest(Net(seed=1)).save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == ["m.json"]


def test_save_replaces_only_a_manifest(saved, tmp_path):
    made = ddpwatch.manifest(Net(seed=1))
    torch.save({"model": Net().state_dict(), "manifest": saved.read_text()}, tmp_path / "model.pt")
    samples.save_safetensors({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"note": "see the ddpwatch manifest"}')
    (tmp_path / "link").symlink_to("model.pt")
    for name in ("model.pt", "model.safetensors", "config.json", "link"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(FileExistsError, match=f"is not overwritten.*{name}"):
            made.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    for old in (saved.read_text(), saved.read_text()[:100], ""):
        saved.write_text(old)
        made.save(saved)
        assert Manifest.load(saved) == made


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(saved, diff, encoding):
    again = json.dumps(json.loads(saved.read_text()) | {"note": 1}, indent=4, sort_keys=True)
    (copy := saved.with_name("copy.txt")).write_text(f"\n{again}\n\n", encoding, newline="\r\n")
    assert Manifest.load(copy) == Manifest.load(saved) and diff(saved, copy).code == 0


def row(**changes):
    return lambda data: data["tensors"]["gate.bias"].update(changes)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data.update(format=2), "format 2; upgrade ddpwatch"),
        (lambda data: data.update(format="1"), "its format is no version number"),
        (lambda data: data.pop("kind"), "not a ddpwatch manifest"),
        (lambda data: data.pop("tensors"), "lists no tensors"),
        (lambda data: data.update(tensors={}), "lists no tensors"),
        (lambda data: data.update(tensors=[1]), "lists no tensors"),
        (lambda data: data.update(ignored="shift"), "no list of names"),
        (lambda data: data["tensors"].update({"a\nb": None}), "a\\nb: it has no shape"),
        (lambda data: data["tensors"].pop("embed.weight"), "is not what it is tied to"),
        (row(shape=[2]), "gate.bias: its fingerprint is of a tensor with another shape"),
        (row(shape=[-1]), "shape is not valid"),
        (row(shape=[1] * 60_000), "60,000 dimensions"),
        (row(shape="1"), "expected list"),
        (row(dtype="load"), "no dtype load"),
        (row(hash="0" * 16), "its hash is not that of its fingerprint"),
        (row(fingerprint="AAAA"), "298 bytes, not 3"),
        (row(fingerprint="é"), "ASCII"),
    ],
)
def test_a_malformed_manifest_gets_one_line(saved, diff, damage, words):
    damage(data := json.loads(saved.read_text()))
    saved.write_text(json.dumps(data))
    assert words in diff(saved, saved).trouble
    for read in (Manifest.load, lambda path: ddpwatch.verify(Net(), path)):
        with pytest.raises(CheckpointError) as caught:
            read(saved)
        assert words in str(caught.value) and str(caught.value).startswith(f"{saved}: ")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b'{"kind": "ddpwatch manifest", "form', "truncated or invalid JSON"),
        (b"[1]", "not a ddpwatch manifest"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"a": 1, "a": 2}', "one name twice"),
        (b"PK\x03\x04\x80\xff", "`ddpwatch manifest` makes one"),
    ],
    ids=range(6),
)
def test_what_is_no_manifest(tmp_path, content, words):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=words):
        Manifest.load(tmp_path / "m.json")


def test_no_damaged_byte_gets_past_as_another_error(saved):
    rng, whole = random.Random(0), saved.read_bytes()
    refused = 0
    for _ in range(300):
        at = rng.randrange(len(whole))
        saved.write_bytes(whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :])
        try:
            Manifest.load(saved)
        except CheckpointError as error:
            refused += 1
            assert "does not know" not in str(error)
    assert refused > 150


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors", "distributed", "tuple"])
def test_the_command_gives_what_the_call_does(command, diff, tmp_path, form):
    model, optimizer = trained()
    state, path = model.state_dict(), tmp_path / "saved"
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(dict(state), path)
    elif form == "distributed":
        samples.save_distributed({"model": state}, path)
    else:
        whole = (state, optimizer.state_dict(), 3) if form == "tuple" else {"model": state}
        torch.save(whole, path, _use_new_zipfile_serialization=form != "legacy")
    assert Manifest.from_dict(command(path).json) == ddpwatch.manifest(model)
    assert command(path, "--dtype", "BF16", "-o", "new/m.json") == Result(0, "", "")
    assert Manifest.load("new/m.json") == ddpwatch.manifest(model.bfloat16())
    assert command(path, "-o", "new/m.json").code == diff("new/m.json", path).code == 0


def test_the_command_says_what_it_cannot_do(command, saved):
    model, optimizer = trained()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    assert "absent.pt: No such file" in command("absent.pt").trouble
    assert "only numbers them" in command("a.pt", "--optimizer").trouble
    assert "not a floating-point dtype" in command("a.pt", "--dtype", "int8").trouble
    assert "no tensors under the key ema" in command("a.pt", "--key", "ema").trouble
    assert "no values to cast" in command(saved, "--dtype", "half").trouble
    assert "not a file" in command("a.pt", "-o", ".").trouble
    torch.save({"manifest": {"kind": "ddpwatch manifest"}}, "b.pt")
    for other in ("a.pt", "b.pt"):
        assert "is not overwritten" in command("a.pt", "-o", other).trouble
    assert list(command("a.pt", "--key", "model.gate").json["tensors"]) == ["bias", "weight"]


def test_a_second_model(command, diff):
    models = {"model": Net(), "ema": Net(1)}
    state = {key: model.state_dict() for key, model in models.items()}
    torch.save(state, "both.pt")
    ddpwatch.manifest(models).save("both.json")
    assert_holds(ddpwatch.verify(models, "both.pt", strict=True))
    assert "left out ema; see --key" in command("both.pt").err
    state["ema"] = nudged(state["ema"], "gate.bias", 0)
    for options in ([], ["--all"]):
        assert diff("both.json", "both.pt", *options).code == 0
        assert list(diff("both.json", state, "--json", *options).differences) == ["ema.gate.bias"]
    assert [finding.name for finding in ddpwatch.verify(models, state).findings] == [
        "ema.gate.bias"
    ]


def test_optimizer_state_is_never_passed_over_in_silence(diff):
    model, optimizer = trained()
    with pytest.raises(TypeError, match="optim is an optimizer; pass it as optimizer="):
        ddpwatch.manifest({"model": model, "optim": optimizer})
    fresh = torch.optim.Adam(model.parameters())
    report = ddpwatch.verify(model, ddpwatch.manifest(model), optimizer=fresh)
    assert report.optimizer_compared is False and "optimizer was not compared" in str(report)
    ddpwatch.manifest(model, optimizer).save("m.json")
    assert ddpwatch.verify(model, "m.json", optimizer=fresh).optimizer_compared
    numbered = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert diff("m.json", numbered).code == 0
    assert "the same 33 tensors" in diff("m.json", numbered, "--all").out
    numbered["optimizer"]["state"][2]["exp_avg"].view(-1)[1] += 1
    assert "differ in 1 of 33" in diff("m.json", numbered, "--all").out
    without_numbers = ddpwatch.Manifest.load("m.json").to_dict() | {"optimizers": []}
    ddpwatch.Manifest.from_dict(without_numbers).save("m.json")
    assert "only numbers its optimizer's state" in diff("m.json", numbered, "--all").trouble


def test_diff_takes_a_manifest_on_either_side(saved, diff):
    state = Net(tied=True).state_dict()
    result = diff(saved, state, saved)
    assert result.code == 0 and "what a manifest ignores (1 tensor)" in result.out
    changed = nudged(nudged(state, "block.0.weight", (5, 2)), "block.2.bias", slice(None))
    ddpwatch.manifest(changed).save("changed.json")
    for sides in ((saved, changed), (changed, saved), (saved, "changed.json")):
        found = diff(*sides, "--json").differences
        assert {name: (d["first_index"], d["differing_elements"]) for name, d in found.items()} == {
            "block.0.weight": ([5, 2], 1),
            "block.2.bias": (None, None),
        }
        assert found["block.0.weight"]["distance"] == pytest.approx(1, rel=1e-3)
        assert "are estimates" in diff(*sides).out
    assert diff(state, "changed.json", changed, "--json").json["cohorts"] == [[0], [1, 2]]


def test_diff_tells_a_cast_and_an_omitted_tie_from_a_manifest(saved, diff):
    state = dict(Net(tied=True).state_dict())
    ddpwatch.manifest(state, dtype=torch.bfloat16).save("cast.json")
    assert all(found["cast"] for found in diff(state, "cast.json", "--json").differences.values())
    del state["head.weight"]
    assert diff(saved, state).code == 0
    del state["gate.bias"]
    assert list(diff(saved, state, "--json").differences) == ["gate.bias"]


def test_diff_compares_a_manifests_optimizer_state_only_with_all(diff):
    model, optimizer = trained()
    ddpwatch.manifest(model, optimizer).save("a.json")
    optimizer.state[model.head.weight]["exp_avg"] += 1
    ddpwatch.manifest(model, optimizer).save("b.json")
    result = diff("a.json", "b.json")
    assert result.code == 0 and "not compared: optimizer (24 tensors)" in result.out
    found = diff("a.json", "b.json", "--all", "--json").differences
    assert list(found) == ["optimizer.state.head.weight.exp_avg"]
