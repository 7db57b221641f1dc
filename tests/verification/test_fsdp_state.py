"""FSDP's own references to a parameter may be older or newer than the module's."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import ShardingStrategy
from torch.nn import Parameter

import ddpwatch
from ddpwatch import Cause, Status
from tests.ranks import run_ranks
from tests.verification.models import TOKENS, Net, agreed, assert_holds, wrong_ranks
from tests.verification.test_sharded import RUNNABLE, fsdp1, fsdp2

pytestmark = pytest.mark.skipif("fully_shard" not in RUNNABLE, reason="needs FSDP2 on a CPU")


def replace_parameters(model, source):
    """As Transformers' loader does, without `load_state_dict` and its hooks."""
    for name, value in source.named_parameters():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, Parameter(value.detach()))
    model.shift = source.shift


def job(rank):
    line, state, seen = init_device_mesh("cpu", (2,)), Net().state_dict(), {}
    with torch.device("meta"):
        model = Net()
    replace_parameters(fsdp2(model, line), fsdp2(Net(), line))
    model.cache = torch.zeros(3)
    seen["loaded"] = ddpwatch.verify(model, state, strict=True)
    seen["manifest"] = ddpwatch.manifest(model) == ddpwatch.manifest(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = ddpwatch.attach(model, optimizer, every=1, report_dir=None)
    model(TOKENS).sum().backward()
    optimizer.step()
    monitor.flush()
    seen["monitor"] = [(r.status, r.coverage, r.warnings) for r in monitor.reports if r.step]
    monitor.detach()

    model = fsdp2(Net(), line)
    model.head.weight = Parameter(model.head.weight.detach() * (torch.nan if rank else 2.0))
    seen["spoiled"] = ddpwatch.verify(model, state)
    seen["check"] = ddpwatch.check(model).non_finite

    sharded = fsdp2(Net(seed=1), line), fsdp1(ShardingStrategy.FULL_SHARD, False, Net(seed=1), 0, 0)
    loaded = fsdp2(Net(), line), fsdp1(ShardingStrategy.FULL_SHARD, False, Net(), 0, 0)
    for number, (model, source) in enumerate(zip(sharded, loaded, strict=True)):
        shards = [parameter.data for parameter in model.parameters()]
        with torch.no_grad():
            model(TOKENS)
        seen["gathered", number] = ddpwatch.verify(model, Net(seed=1).state_dict())
        for shard, value in zip(shards, source.parameters(), strict=True):
            shard.copy_(value.data)
        report = ddpwatch.verify(model, state, ignore="shift")
        model.shift.copy_(source.shift)
        with torch.no_grad():
            seen["stale", number] = report, torch.equal(model(TOKENS), source(TOKENS))
    return seen


@pytest.fixture(scope="module")
def seen():
    return agreed(run_ranks(job, 2))


def test_parameters_that_a_loader_replaced_are_the_ones_that_are_read(seen):
    assert_holds(seen["loaded"])
    assert seen["manifest"]
    assert seen["monitor"] == [(Status.IN_SYNC, 1, ())]
    assert wrong_ranks(seen["spoiled"]) == {"head.weight": [0, 1]}
    assert seen["check"] == ("head.weight",)


@pytest.mark.parametrize("number", [0, 1], ids=["FSDP2", "FSDP1"])
def test_a_load_in_place_that_misses_the_gathered_copy_does_not_pass(seen, number):
    assert_holds(seen["gathered", number])
    report, same_output = seen["stale", number]
    assert not same_output and report.cause is Cause.STALE_GATHERED_WEIGHTS
    assert set(wrong_ranks(report)) == {"embed.weight", "gate.weight", "gate.bias", "head.weight"}
