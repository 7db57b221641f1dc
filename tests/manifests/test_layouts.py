"""One model under every layout, on four real ranks, against the same model in one process."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import ddpwatch
from ddpwatch import LocalShard
from ddpwatch.core.boxes import Box
from ddpwatch.manifests import collective
from tests.fingerprints.cuts import random_cut, random_tensor
from tests.fsdp import jobs
from tests.jobs.parts import require_fully_shard
from tests.ranks import run_ranks
from tests.verification.models import assert_holds, wrong_ranks
from tests.verification.test_one_process import text


def network():
    torch.manual_seed(0)
    return jobs.Net()


def stage(rank):
    model = network()
    own = ["stem", "blocks.0", "blocks.1", "head"][rank]
    for name in ("stem", "head"):
        setattr(model, name, getattr(model, name) if name == own else None)
    kept = {name: block for name, block in model.blocks.named_children() if f"blocks.{name}" == own}
    model.blocks = nn.ModuleDict(kept)
    return model


def eager(graph, _):
    """Naming torch's own backend would make each rank import all of its backends."""
    return graph.forward


LAYOUTS = {
    "plain": lambda model: model,
    "DDP": DistributedDataParallel,
    "compiled": lambda model: torch.compile(DistributedDataParallel(model), backend=eager),
    "FSDP1": jobs.fsdp1,
    "FSDP1, original parameters": lambda model: jobs.fsdp1(model, use_orig_params=True),
    "FSDP1, no shards": lambda model: jobs.fsdp1(model, "NO_SHARD", use_orig_params=True),
    "FSDP1, hybrid": lambda model: jobs.fsdp1(model, "HYBRID_SHARD", device_mesh=jobs.mesh(2, 2)),
    "fully_shard": jobs.fsdp2,
    "HSDP": lambda model: jobs.fsdp2(model, mesh=jobs.mesh(2, 2)),
    "TP": jobs.with_tensor_parallelism,
    "FSDP and TP": lambda model: jobs.fsdp2(
        jobs.with_tensor_parallelism(model), mesh=jobs.mesh(2, 2)["outer"]
    ),
    "pipeline": lambda _: stage(dist.get_rank()),
}


def stepped(model, kind=None):
    """Each gradient is its weight, so that every layout makes the same update, bit for bit."""
    options = {"lr": 0.5, "momentum": 0.5, "foreach": False}
    parameters = list(model.parameters())
    optimizer = kind(parameters, torch.optim.SGD, **options) if kind else None
    optimizer = optimizer or torch.optim.SGD(parameters, **options)
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return model, optimizer


def refusal(*arguments, **options):
    with pytest.raises((ValueError, TypeError)) as caught:
        ddpwatch.manifest(*arguments, **options)
    return str(caught.value)


def layouts(rank, whole):
    found = {}
    for name, wrap in LAYOUTS.items():
        model, optimizer = stepped(wrap(network()))
        report = ddpwatch.verify(model, whole, optimizer=optimizer)
        found[name] = ddpwatch.manifest(model, optimizer) == whole, report
    model, optimizer = stepped(DistributedDataParallel(network()), ZeroRedundancyOptimizer)
    report = ddpwatch.verify(model, whole, optimizer=optimizer)
    return found | {"ZeRO optimizer": (ddpwatch.manifest(model, optimizer) == whole, report)}


def other_forms(rank):
    pair = dist.new_group([1, 3])
    sharded, old = jobs.fsdp2(network()), jobs.fsdp1(network())
    found = {"state dict": ddpwatch.manifest(get_model_state_dict(sharded))}
    found["inside FSDP1"] = ddpwatch.manifest(old.module)
    jobs.evaluate(sharded), jobs.evaluate(old)
    found |= {"gathered": ddpwatch.manifest(sharded), "gathered 1": ddpwatch.manifest(old)}
    if rank % 2:
        found["group"] = ddpwatch.manifest(jobs.fsdp1(network(), process_group=pair), group=pair)
    with mock.patch.object(collective, "round_bytes", return_value=1000):
        found["many rounds"] = ddpwatch.manifest(sharded)
    return {name: dict(each) for name, each in found.items()}


def channels_last():
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 5, (2, 3))
    sharded = jobs.fsdp1(copy.deepcopy(plain).to(memory_format=torch.channels_last))
    same = ddpwatch.manifest(sharded) == ddpwatch.manifest(plain)
    state = plain.state_dict()
    state["weight"][4, 1, 0, 2] += 1
    return same, [finding.index for finding in ddpwatch.verify(sharded, state).findings]


def random_cuts(rank):
    rng, pieces, wholes = random.Random(0), {}, {}
    torch.manual_seed(0)
    for name in map(str, range(40)):
        whole = wholes[name] = random_tensor(rng)
        owned = [(box, rng.sample(range(4), 2)) for box in random_cut(rng, Box.all_of(whole.shape))]
        own = (box for box, ranks in owned if rank in ranks)
        pieces[name] = [LocalShard(whole[box.slices], box.offset, whole.shape) for box in own]
    expected = dict(zip(wholes, ddpwatch.fingerprint(wholes.values()), strict=True))
    return dict(ddpwatch.manifest(pieces)) == expected


def refusals(rank):
    ones, found = torch.ones(2, 3), {}
    found["experts"] = refusal({"same": ones, "expert.weight": ones * (rank == 2)})
    found["overlap"] = refusal({"w": LocalShard(ones, rank, (5, 3))})
    found["gap"] = refusal({"w": LocalShard(ones, 3 * rank, (12, 3))})
    found["shapes"] = refusal({"w": ones[: 1 + rank % 2]})
    found["partial"] = refusal({"w": DTensor.from_local(ones, jobs.mesh(), [Partial()])})
    model, optimizer = stepped(network())
    if rank == 1:
        optimizer.state.clear()
    found["state"] = refusal(model, optimizer)
    return found


def faults(rank, whole):
    found = {}
    model, optimizer = stepped(jobs.fsdp2(network(), mesh=jobs.mesh(2, 2)))
    if rank == 3:
        model.stem.weight.to_local().data[1, 2] += 1
    found["element"] = ddpwatch.verify(model, whole)
    found["replica"] = refusal(model)
    model, optimizer = stepped(jobs.fsdp1(network()))
    if rank == 2:
        optimizer.state.clear()
    found["state"] = ddpwatch.verify(model, whole, optimizer=optimizer)
    model, _ = stepped(stage(rank))
    found["stage"] = ddpwatch.verify({} if rank == 3 else model, whole)
    found["idle"] = ddpwatch.verify({} if rank else stepped(network())[0], whole)
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    saved = ddpwatch.manifest({"w": distribute_tensor(rows, jobs.mesh(), [Shard(0)])})
    found["order"] = ddpwatch.verify(
        {"w": LocalShard(rows.chunk(4)[rank ^ 1], 2 * rank, (8, 4))}, saved
    )
    with pytest.raises(ddpwatch.CheckpointError) as caught:
        ddpwatch.verify({"w": rows}, saved if rank else {"w": rows})
    found["mixed"] = str(caught.value)
    return found


def running_statistics(rank):
    model = DistributedDataParallel(nn.BatchNorm1d(3))
    model(torch.arange(12.0).view(4, 3) * (rank + 1)).sum().backward()
    saved = ddpwatch.manifest(model)
    first = saved["running_mean"] == ddpwatch.fingerprint([model.module.running_mean])[0]
    return first == (rank == 0), ddpwatch.verify(model, saved)


def job(rank, whole):
    whole = ddpwatch.Manifest.from_dict(whole)
    return {
        "layouts": layouts(rank, whole),
        "channels last": channels_last(),
        "random": random_cuts(rank),
        "refusals": refusals(rank),
        "faults": faults(rank, whole),
        "statistics": running_statistics(rank),
    }, (other_forms(rank), refusal(None if rank == 2 else network()))


@pytest.fixture(scope="module")
def ranks():
    require_fully_shard()
    return run_ranks(job, 4, ddpwatch.manifest(*stepped(network())).to_dict())


@pytest.fixture(scope="module")
def seen(ranks):
    assert all(rank.value[0] == ranks[0].value[0] for rank in ranks)
    return ranks[0].value[0]


@pytest.mark.parametrize("layout", [*LAYOUTS, "ZeRO optimizer"])
def test_every_layout_gives_the_manifest_of_one_process(seen, layout):
    same, report = seen["layouts"][layout]
    assert same and report.coverage == 1
    assert_holds(report)


def test_other_forms_of_the_sharded_model(ranks):
    forms = ranks[1].value[1][0]
    assert list(forms.values()) == [dict(ddpwatch.manifest(network()))] * 6


def test_fsdp1_keeps_a_channels_last_weight_in_the_order_of_its_memory(seen):
    assert seen["channels last"] == (True, [(4, 1, 0, 2)])


def test_random_pieces_with_replicas_on_random_ranks(seen):
    assert seen["random"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (
            "experts",
            "1 tensor. expert.weight: its replicas disagree: ranks 0, 1, 3 against rank 2",
        ),
        ("overlap", "w: its pieces overlap: [0:2, 0:3] on rank 0 and [1:3, 0:3] on rank 1"),
        ("gap", "w: its pieces leave a gap: they hold 24 of 36 elements"),
        ("shapes", "w: it is float32 [1, 3] on ranks 0, 2, but float32 [2, 3] on ranks 1, 3"),
        ("partial", "w: its placement is P"),
        ("state", "momentum_buffer: it is on ranks 0, 2, 3, but not on rank 1"),
    ],
)
def test_every_rank_refuses_what_is_not_one_tensor(seen, case, words):
    assert words in seen["refusals"][case]


def test_a_bad_argument_on_one_rank_leaves_no_other_waiting(ranks):
    errors = [rank.value[1][1] for rank in ranks]
    assert all("not NoneType" in error for error in errors)
    assert ["(on rank 2)" in error for error in errors] == [True, True, False, True]


def test_one_element_is_found_on_its_rank(seen):
    (finding,) = seen["faults"]["element"].findings
    assert (finding.name, finding.index, finding.cohorts) == ("stem.weight", (6, 2), ((3,),))
    assert "stem.weight: its replicas disagree in [5:10, 0:6]" in seen["faults"]["replica"]


def test_only_the_rank_without_optimizer_state_is_named(seen):
    report = seen["faults"]["state"]
    assert report.cause == "optimizer_state"
    assert set(map(tuple, wrong_ranks(report).values())) == {(2,)}


def test_a_rank_may_hold_nothing_if_the_others_hold_everything(seen):
    assert_holds(seen["faults"]["idle"])
    assert set(wrong_ranks(seen["faults"]["stage"])) == {"head.weight", "head.bias"}


def test_shards_on_the_wrong_ranks_are_reordered_values(seen):
    assert "in another order, in w" in text(seen["faults"]["order"])


def test_all_ranks_need_a_manifest_or_none(seen):
    assert "got a manifest; give all ranks one" in seen["faults"]["mixed"]


def test_buffers_that_ddp_broadcasts_are_those_of_its_first_rank(seen):
    from_first, report = seen["statistics"]
    assert from_first
    assert_holds(report)
