"""Checkpoints whose names are not the model's, where no loader says how they correspond."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import ddpwatch
from ddpwatch import LocalShard, Status
from tests.manifests.test_one_process import trained
from tests.ranks import run_ranks
from tests.verification.models import Net, agreed, assert_holds, nudged
from tests.verification.test_one_process import text
from tests.verification.test_sharded import fsdp2


@pytest.fixture(params=[dict, ddpwatch.manifest], ids=["state dict", "manifest"])
def form(request):
    return request.param


def renamed(state, **words):
    return {".".join(words.get(w, w) for w in k.split(".")): v.clone() for k, v in state.items()}


def norms(random=True):
    torch.manual_seed(0)
    model = nn.ModuleDict({"fc": nn.Linear(8, 3), "norms": nn.Sequential()})
    model.norms.extend([nn.LayerNorm(8), nn.LayerNorm(8)])
    for parameter in model.norms.parameters() if random else ():
        nn.init.normal_(parameter)
    return model


def old_names(model):
    state = renamed(model.norms.state_dict(prefix="norms."), weight="gamma", bias="beta")
    return state | renamed(model.fc.state_dict(prefix="fc."))


def test_a_right_load_is_paired_by_its_values(form):
    saved = form(renamed(Net().state_dict(), block="mlp"))
    assert_holds(report := ddpwatch.verify(Net(), saved, strict=True))
    assert report.coverage == 1
    assert_holds(ddpwatch.verify(nn.ModuleDict({"backbone": Net()}), saved, strict=True))


def test_values_are_paired_after_the_cast_of_the_load():
    saved = renamed(Net().state_dict(), block="mlp")
    assert_holds(ddpwatch.verify(Net().bfloat16(), saved, strict=True))


def test_a_pairing_that_the_names_do_not_confirm_is_said(form):
    report = ddpwatch.verify(norms(), form(old_names(norms())), strict=True)
    assert (report.status, report.coverage) == (Status.IN_SYNC, 1)
    assert "paired by their values" in text(report)


def test_tensors_that_the_load_lost_do_not_pass_beside_a_large_spare_one():
    saved = old_names(norms()) | {"other_head.weight": torch.ones(50, 8)}
    report = ddpwatch.verify(norms(random=False), saved)
    assert report.status is Status.INCONCLUSIVE
    assert "left over, such as norms.0.gamma, with other values" in text(report)
    assert ddpwatch.verify(norms(random=False), saved, strict=True).status is Status.DIVERGED
    assert ddpwatch.verify(norms(random=False), saved, ignore="norms.*").status is Status.IN_SYNC


def test_layers_in_the_wrong_order_and_one_tensor_loaded_twice_do_not_pass(form):
    saved, swapped, twice = form(old_names(norms())), norms(), norms()
    swapped.norms = nn.Sequential(*reversed(swapped.norms))
    twice.norms[0].bias.data.copy_(twice.norms[0].weight)
    assert Status.IN_SYNC not in {ddpwatch.verify(m, saved).status for m in (swapped, twice)}


def test_layers_may_have_been_numbered_otherwise(form):
    saved = form(renamed(norms().state_dict(), norms="ln", **{"0": "1", "1": "2"}))
    assert ddpwatch.verify(norms(), saved, strict=True).status is Status.IN_SYNC


def test_every_piece_of_a_tensor_must_hold_the_same_key(form):
    a, b = torch.randn(2, 4, 3)
    for second, passes in ((a, True), (b, False)):
        pieces = {"w": [LocalShard(a[:2], 0, (4, 3)), LocalShard(second[2:], 2, (4, 3))]}
        report = ddpwatch.verify(pieces, form({"a": a.clone(), "b": b.clone()}), ignore="b")
        assert (report.status is Status.IN_SYNC) == passes


def test_optimizer_state_follows_its_parameter():
    model, optimizer = trained()
    saved = ddpwatch.manifest({"old": model}, optimizer)
    assert_holds(report := ddpwatch.verify(model, saved, optimizer=optimizer))
    assert report.optimizer_compared


def job(rank):
    line, seen = init_device_mesh("cpu", (2,)), {}
    saved = renamed(Net().state_dict(), block="mlp", gate="router")
    spoiled = Net()
    spoiled.load_state_dict(nudged(Net().state_dict(), "gate.weight", (0, 3)))
    for name, source in (("file", saved), ("manifest", ddpwatch.manifest(saved))):
        seen[name] = ddpwatch.verify(fsdp2(Net(), line), source, strict=True)
        seen[name, "one replica"] = ddpwatch.verify(spoiled if rank else Net(), source).status
    # Rank 1 has an empty shard of the gate, which equals anything.
    seen["one shard"] = ddpwatch.verify(fsdp2(spoiled, line), saved).status
    return seen


def test_shards_and_replicas():
    seen = agreed(run_ranks(job, 2))
    assert_holds(seen["file"])
    assert_holds(seen["manifest"])
    assert seen["file", "one replica"] is seen["one shard"] is Status.INCONCLUSIVE
    assert seen["manifest", "one replica"] is Status.DIVERGED
