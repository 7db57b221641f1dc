"""`Monitor.resync`. The cases that need the same number of ranks share one run of them."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddpwatch
from tests.fsdp.jobs import mesh
from tests.jobs.healthy_replicas import OwnerUpdates
from tests.jobs.parts import require_fully_shard, tensor_parallel
from tests.ranks import run_ranks
from tests.training import DDP, adam, backward, flip, network, sgd, train, weights, wrapped

LAYOUTS = ["ddp", "zero", "owners", "hsdp", "fsdp1", "tensor"]
FULLY_SHARDED = ["hsdp", "tensor"]


def _build(layout):
    torch.manual_seed(0)
    if layout == "hsdp":
        model = fully_shard(network(), mesh=mesh(2, 2))
    elif layout == "fsdp1":
        hybrid, cpu = ShardingStrategy.HYBRID_SHARD, torch.device("cpu")
        model = FullyShardedDataParallel(
            network(), None, hybrid, device_id=cpu, device_mesh=mesh(2, 2)
        )
    elif layout == "tensor":
        model = fully_shard(tensor_parallel(mesh(2, 2)["inner"]), mesh=mesh(2, 2)["outer"])
    else:
        model = network() if layout == "owners" else DDP(network())
    if layout == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    return model, OwnerUpdates(model.parameters(), {}) if layout == "owners" else adam(model)


def _repaired(rank, layout):
    stream = rank // 2 if layout == "tensor" else rank
    model, optimizer = _build(layout)
    train(model, optimizer, 10, stream)
    expected = weights(model)

    model, optimizer = _build(layout)
    monitor = ddpwatch.attach(model, optimizer, every=1, on_divergence="raise")
    train(model, optimizer, 5, stream)
    if rank == 3:
        first = next(model.parameters())
        flip(getattr(first, "_local_tensor", first).data.view(-1), 1)
    statuses = monitor.check().status, monitor.resync(source=0).status
    train(model, optimizer, range(5, 10), stream)
    monitor.detach()
    later = {str(report.status) for report in monitor.reports if report.step > 5}
    return *statuses, *later, weights(model) == expected


def _on_four_ranks(rank, layouts):
    seen = {"overlapping": _overlapping(rank)}
    return seen | {layout: _repaired(rank, layout) for layout in layouts}


@pytest.fixture(scope="module")
def four_ranks():
    try:
        require_fully_shard()
        layouts = LAYOUTS
    except pytest.skip.Exception:
        layouts = [layout for layout in LAYOUTS if layout not in FULLY_SHARDED]
    return [rank.value for rank in run_ranks(_on_four_ranks, 4, layouts)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_ends_as_if_the_bit_had_never_flipped(four_ranks, layout):
    if layout in FULLY_SHARDED:
        require_fully_shard()
    assert [seen[layout] for seen in four_ranks] == [("diverged", "in_sync", "in_sync", True)] * 4


def _caught(rank):
    model, optimizer = wrapped(adam)
    train(model, optimizer, 8)
    expected = weights(model)

    torch.manual_seed(0)
    model, optimizer = wrapped(adam)
    monitor = ddpwatch.attach(model, optimizer, every=1, on_divergence="raise")
    for step in range(8):
        backward(model, optimizer, step)
        if (rank, step) == (0, 3):
            flip(model.module[0].weight, (2, 2))
        try:
            optimizer.step()
        except ddpwatch.DivergenceError as error:
            monitor.resync(max(error.report.findings[0].cohorts, key=len)[0])
    return weights(model) == expected, monitor.first_divergence.step


def test_repair_from_the_majority_after_catching_the_error():
    assert [rank.value for rank in run_ranks(_caught, 3)] == [(True, 4)] * 3


def _everything(rank, source):
    layers = nn.Sequential(nn.BatchNorm1d(6), network(), nn.Linear(2, 2))
    layers.register_buffer("codes", torch.zeros(3, 2).t())
    layers.register_buffer("seen", torch.zeros(2, dtype=torch.bool))
    layers.register_buffer("private", torch.full([2], rank))
    DDP._set_params_and_buffers_to_ignore_for_model(layers, ["2.weight", "2.bias"])
    model = DDP(layers, broadcast_buffers=False)
    layers.register_buffer("mask", torch.full([1, 4], rank).expand(3, 4))
    optimizer = adam(model)
    monitor = ddpwatch.attach(model, optimizer, ignore=["private"])
    if rank == 1:
        train(layers, optimizer, 3)
        optimizer.param_groups[0].update(lr=0.5, betas=(0.1, 0.2))
        layers.codes += 1
        layers.seen[0] = True

    def snapshot():
        state = {str(k): v["exp_avg"].tolist() for k, v in optimizer.state_dict()["state"].items()}
        values = {name: tensor.tolist() for name, tensor in layers.state_dict().items()}
        return values | state | {key: optimizer.param_groups[0][key] for key in ("lr", "betas")}

    before = snapshot()
    report = monitor.resync(source)
    monitor.detach()
    return before, snapshot(), report.findings


def _from_either_source(rank):
    return [_everything(rank, source) for source in (0, 1)]


@pytest.fixture(scope="module")
def two_ranks():
    return [rank.value for rank in run_ranks(_from_either_source, 2)]


@pytest.mark.parametrize("source", [0, 1])
def test_copies_all_that_is_replicated_and_nothing_else(two_ranks, source):
    given, kept, _ = two_ranks[source][source]
    before, after, findings = two_ranks[1 - source][source]
    local = ("0.running", "0.num", "2.", "private", "6", "7")  # The last two are the head's state.
    expected = {key: value for key, value in given.items() if not key.startswith(local)}
    expected |= {key: value for key, value in before.items() if key.startswith(local)}
    assert (kept, after, findings) == (given, expected, ())


def _overlapping(rank):
    model = network()
    model[0].weight.data += rank
    model[2].weight.data += rank
    replicas = {"2.*": [rank % 2, rank % 2 + 2]}  # No process group has just these.
    monitor = ddpwatch.attach(model, sgd(model), replicas=replicas)
    monitor.resync(source=3)
    monitor.detach()
    return model[0].weight.mean().round().item(), model[2].weight.mean().round().item()


def test_a_set_without_the_source_copies_from_the_rank_in_its_place(four_ranks):
    values = [seen["overlapping"] for seen in four_ranks]
    assert values == [(3, 2), (3, 3), (3, 2), (3, 3)]


@pytest.mark.parametrize(("source", "error"), [(1, ValueError), (-1, ValueError), ("0", TypeError)])
def test_source_must_be_a_rank(source, error):
    monitor = ddpwatch.attach(network(), port=None, report_dir=None)
    with pytest.raises(error, match="source must be"):
        monitor.resync(source)
    monitor.detach()
