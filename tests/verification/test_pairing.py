"""`verify` and `ddpwatch diff` pair the same names."""

import contextlib
import io
import json

import pytest
import torch

import ddpwatch
from ddpwatch import Status
from ddpwatch.cli import main
from tests.checkpoints.samples import prefixed
from tests.manifests.test_one_process import trained
from tests.verification.models import nudged, wrong_ranks

A, B, C, D = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))
PLAIN = {"fc.weight": A, "head.weight": B}
SPLIT = {"norm.weight": C, "mlp.experts.0.down_proj.weight": A, "mlp.experts.1.down_proj.weight": B}
FUSED = {"norm.weight": C, "mlp.experts.down_proj": torch.stack([A, B])}
MIXTRAL = {
    "norm.weight": C,
    "l.block_sparse_moe.gate.weight": D,
    "l.block_sparse_moe.experts.0.w2.weight": A,
    "l.block_sparse_moe.experts.1.w2.weight": B,
}
MIXTRAL_MODEL = {
    "norm.weight": C,
    "l.mlp.gate.weight": D,
    "l.mlp.experts.down_proj": torch.stack([A, B]),
}
LORA = {"base_model.model.fc.lora_A.default.weight": A}
PEFT_MODEL = LORA | {"base_model.model.fc.base_layer.weight": B}

CASES = {
    "wrappers": (PLAIN, prefixed("_orig_mod.module.", PLAIN)),
    "a prefix in the file": (PLAIN, prefixed("model.", PLAIN)),
    "a prefix in the model": (prefixed("net.", PLAIN), PLAIN),
    "a prefix on some names": (PLAIN | {"loss.w": C}, prefixed("model.", PLAIN) | {"loss.w": C}),
    "experts": (FUSED, SPLIT),
    "experts, and a prefix in the file": (FUSED, prefixed("model.", SPLIT)),
    "experts, and a prefix in the model": (prefixed("model.", FUSED), SPLIT),
    "renamed experts, and a prefix": (prefixed("model.", MIXTRAL_MODEL), MIXTRAL),
    "an adapter": (PEFT_MODEL, {"base_model.model.fc.lora_A.weight": A}),
    "a tie in the file": (PLAIN, PLAIN | {"embed.weight": B}),
    "a second model": (
        PLAIN | prefixed("ema.", {"fc.weight": C}),
        {"model": PLAIN, "ema": {"fc.weight": C}},
    ),
}
"""Each is a model's tensors, and a checkpoint with the same values."""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diff(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["diff", "--json", *arguments])
    (comparison,) = json.loads(output.getvalue())["comparisons"]
    return comparison


def differing(model, saved):
    """Returns the names on which both commands agree, with `diff` run in both directions."""
    torch.save(model, "model.pt")
    report = ddpwatch.verify(model, saved)
    assert report.status is not Status.INCONCLUSIVE and not report.warnings, report
    for paths, side in ((("model.pt", saved), "prefix_a"), ((saved, "model.pt"), "prefix_b")):
        found = diff(*paths)
        assert found["tensors"] == report.compared_tensors
        names = {name.removeprefix(found[side]) for name in wrong_ranks(report)}
        assert {each["name"] for each in found["differences"]} == names
    return set(wrong_ranks(report))


@pytest.mark.parametrize("case", CASES)
def test_both_commands_pair_the_same_tensors(case):
    model, saved = CASES[case]
    torch.save(saved, "saved.pt")
    assert differing(model, "saved.pt") == set()
    for name in LORA if model is PEFT_MODEL else model:
        assert differing(nudged(model, name, 0), "saved.pt") == {name}


@pytest.mark.parametrize(("in_manifest", "in_model"), [("model.", ""), ("", "model.")])
def test_what_a_manifest_ignores_is_known_across_a_prefix(in_manifest, in_model):
    ddpwatch.manifest(prefixed(in_manifest, PLAIN), ignore="*head.*").save("manifest.json")
    assert differing(prefixed(in_model, PLAIN | {"head.weight": C}), "manifest.json") == set()


def test_optimizer_state_is_paired_across_a_prefix():
    model, optimizer = trained()
    ddpwatch.manifest({"model": model}, optimizer).save("prefixed.json")
    ddpwatch.manifest(model, optimizer).save("plain.json")
    assert ddpwatch.verify(model, "prefixed.json", optimizer=optimizer).status is Status.IN_SYNC
    assert diff("--all", "plain.json", "prefixed.json")["differences"] == []

    optimizer.state[model.head.weight]["exp_avg"][0] += 1
    ddpwatch.manifest(model, optimizer).save("plain.json")
    report = ddpwatch.verify(model, "prefixed.json", optimizer=optimizer)
    (found,) = diff("--all", "plain.json", "prefixed.json")["differences"]
    assert [found["name"]] == list(wrong_ranks(report)) == ["optimizer.state.head.weight.exp_avg"]


def test_a_saved_tensor_does_not_stand_in_for_one_whose_name_begins_with_the_prefix():
    """The file's `model.fc.weight` is the model's `fc.weight`, and not its `model.fc.weight`."""
    model = PLAIN | {"model.fc.weight": A.clone()}
    torch.save(model, "model.pt")
    torch.save(prefixed("model.", PLAIN), "saved.pt")
    report = ddpwatch.verify(model, "saved.pt", strict=True)
    assert [(f.name, f.values) for f in report.findings] == [
        ("model.fc.weight", ("missing from the checkpoint",))
    ]
    (found,) = diff("model.pt", "saved.pt")["differences"]
    assert (found["name"], found["kind"]) == ("model.fc.weight", "only_in_a")


@pytest.mark.parametrize("saved", [D, D[:2]], ids=["values", "shape"])
def test_a_name_that_has_the_files_prefix_anyway_is_paired_as_it_is(saved):
    model, file = PLAIN | {"model.w": C}, prefixed("model.", PLAIN | {"w": saved})
    report = ddpwatch.verify(model, file)
    assert (report.status, [each.name for each in report.findings]) == ("diverged", ["model.w"])
