"""What `optimizer=` requires of the source, and the hyperparameters in a manifest."""

import copy
import json

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim.lr_scheduler import LambdaLR

import ddpwatch
from ddpwatch import Cause, CheckpointError, Kind, Manifest, Status
from tests.manifests.test_one_process import trained
from tests.manifests.test_recipes import NEW_SCHEDULE
from tests.ranks import run_ranks
from tests.verification.models import TOKENS, Net, agreed, assert_holds
from tests.verification.test_one_process import text


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", [copy.deepcopy, ddpwatch.manifest])
def test_a_source_without_optimizer_state_does_not_pass(form, strict):
    model, _ = trained()
    source, never_restored = form(model.state_dict()), torch.optim.Adam(model.parameters())
    report = ddpwatch.verify(model, source, optimizer=never_restored, strict=strict)
    assert report.status is Status.INCONCLUSIVE and "NO OPTIMIZER STATE" in text(report)


def test_each_optimizer_needs_its_own_state():
    model, _ = trained()
    first, second = (torch.optim.Adam(part.parameters()) for part in (model.block, model.head))
    first.step()
    report = ddpwatch.verify(model, ddpwatch.manifest(model, first), optimizer=[first, second])
    assert report.status is Status.INCONCLUSIVE and "to compare for head.weight." in text(report)


def test_an_optimizer_that_had_no_state_to_save_passes():
    model = Net()
    adam, sgd = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters())
    assert_holds(report := ddpwatch.verify(model, ddpwatch.manifest(model, adam), optimizer=adam))
    assert report.optimizer_compared
    saved = copy.deepcopy({"model": model.state_dict(), "optimizer": sgd.state_dict()})
    assert_holds(ddpwatch.verify(model, saved, optimizer=sgd, strict=True))


def warm_up(optimizer):
    return LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4))


def test_a_schedule_that_starts_again_is_named(tmp_path):
    model, optimizer = trained()
    ddpwatch.manifest(model, optimizer).save(path := tmp_path / "m.json")
    assert Manifest.load(path).hyperparameters("head.weight")["betas.1"] == 0.999
    warm_up(optimizer)
    report = ddpwatch.verify(model, path, optimizer=optimizer)
    assert (report.status, report.warning_codes) == (Status.IN_SYNC, ("hyperparameters_differ",))
    assert "lr was 0.001 and is now 0.00025 in the group of embed.weight" in text(report)
    report = ddpwatch.verify(model, path, optimizer=optimizer, strict=True)
    assert (report.status, report.cause) == (Status.DIVERGED, Cause.HYPERPARAMETERS)
    assert [(f.kind, f.name) for f in report.findings] == [(Kind.HYPERPARAMETER, "optimizer.lr")]
    assert "the optimizer DIFFERS" in text(report)
    assert_holds(ddpwatch.verify(model, path, optimizer=optimizer, strict=True, ignore=["*lr"]))


def test_the_message_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer = trained()
    ddpwatch.manifest(model, optimizer).save(path := "step-100/manifest.json")
    LambdaLR(optimizer, lambda step: (step + 1) / 100)
    assert f"{ddpwatch.verify(model, path, optimizer=optimizer)}\n" == NEW_SCHEDULE


def test_hyperparameters_go_by_parameter_and_not_by_group_or_implementation():
    model = Net()
    parameters = list(model.parameters())
    saved = ddpwatch.manifest(model, torch.optim.Adam(parameters))
    groups = [{"params": parameters[3:]}, {"params": parameters[:3]}]
    optimizer = torch.optim.Adam(groups, lr=torch.tensor(1e-3), fused=True)
    assert_holds(ddpwatch.verify(model, saved, optimizer=optimizer))
    optimizer.param_groups[0] |= {"betas": (0.9, 0.95), "weight_decay": 0.1}
    (warning,) = ddpwatch.verify(model, saved, optimizer=optimizer).warnings
    assert "betas.1 was 0.999 and is now 0.95" in warning and "weight_decay was 0 " in warning


def test_a_manifest_without_hyperparameters_verifies_and_damaged_ones_are_refused():
    model, optimizer = trained()
    data = json.loads(json.dumps(ddpwatch.manifest(model, optimizer).to_dict()))
    for row in data["tensors"].values():
        row.pop("hyperparameters", None)
    assert_holds(ddpwatch.verify(model, data, optimizer=optimizer))
    data["tensors"]["gate.bias"]["hyperparameters"] = {"lr": "high"}
    with pytest.raises(CheckpointError, match=r"gate\.bias: its hyperparameters are not numbers"):
        Manifest.from_dict(data)


def job(rank):
    """ZeRO's inner optimizer gets the scheduler's learning rate only at the next step."""
    model = Net()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-3)
    scheduler = warm_up(optimizer)
    model(TOKENS).sum().backward()
    optimizer.step()
    scheduler.step()
    saved = ddpwatch.manifest(model, optimizer)
    optimizer.param_groups[0]["lr"] *= 1 + rank
    return saved.hyperparameters("head.weight"), ddpwatch.verify(model, saved, optimizer=optimizer)


def test_the_rank_whose_learning_rate_changed_is_named():
    recorded, report = agreed(run_ranks(job, 2))
    assert recorded["lr"] == 0.0005
    assert "lr was 0.0005 and is now 0.001" in text(report) and "(on rank 1)" in text(report)
