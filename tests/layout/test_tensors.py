"""The tensor enumerator, and when the heap is searched."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import ddpwatch
from ddpwatch.layout import tensors
from ddpwatch.layout.overrides import matches
from ddpwatch.layout.tensors import distinct, tensor_refs
from tests.jobs.parts import require_fully_shard
from tests.ranks import run_ranks
from tests.training import DDP, network, sgd, train


def names(model):
    return [tensor.names for tensor in distinct(tensor_refs(model))]


def linear():
    return nn.Linear(2, 2, bias=False)


def test_a_tied_weight_or_shared_module_counts_once_under_all_its_names():
    model = nn.ModuleDict({"a": (shared := linear()), "b": shared, "c": linear(), "d": linear()})
    model.c.weight = shared.weight
    assert names(model) == [("a.weight", "b.weight", "c.weight"), ("d.weight",)]


def test_modules_that_hold_each_other_are_listed_once():
    model = nn.Sequential(linear())
    model[0].parent = model
    assert names(model) == [("0.weight",)]


def test_a_module_that_is_called_module_keeps_its_name_where_it_is_needed():
    model = linear()
    model.module = linear()
    assert names(model) == [("weight",), ("module.weight",)]


def _tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2,))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(output_layouts=Replicate())})


WRAPPERS = {
    "none": lambda model: model,
    "ddp": DDP,
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "fully_shard": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
    "tensor parallel": _tensor_parallel,
}


def _place_shards(rank, wrappers):
    """Returns, for each wrapper and tensor, this rank's elements and whether they are in place."""
    found = {wrapper: {} for wrapper in wrappers}
    for wrapper in wrappers:
        model = network(width=7)
        whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        for ref in distinct(tensor_refs(WRAPPERS[wrapper](model))):
            shard, full = ref.locate(), whole[ref.names[0]]
            local = getattr(ref.data, "_local_tensor", ref.data)
            in_place = torch.equal(shard.cut(full, shard.all_of(full.shape)), local)
            found[wrapper][ref.names[0]] = shard.size, in_place
    return found


@pytest.fixture(scope="module")
def placed():
    wrappers = list(WRAPPERS)
    try:
        require_fully_shard()
    except pytest.skip.Exception:
        wrappers.remove("fully_shard")
    return [rank.value for rank in run_ranks(_place_shards, 2, wrappers)]


@pytest.mark.parametrize(
    ("wrapper", "copies"), [("ddp", 2), ("fsdp1", 1), ("fully_shard", 1), ("tensor parallel", 1)]
)
def test_each_shard_knows_its_place_in_its_tensor(placed, wrapper, copies):
    if wrapper == "fully_shard":
        require_fully_shard()
    first, second = (rank[wrapper] for rank in placed)
    assert first.keys() == second.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert all(in_place for _, in_place in (*first.values(), *second.values()))
    assert first["0.weight"][0] + second["0.weight"][0] == copies * 7 * 6


def _searches(rank):
    counts = {}
    for name, wrap in WRAPPERS.items():
        model = wrap(network())
        with mock.patch.object(tensors, "instances", wraps=tensors.instances) as search:
            monitor = ddpwatch.attach(model, optimizer := sgd(model))
            train(model, optimizer, 2, stream=0)
        monitor.detach()
        counts[name] = search.call_count
    return counts


def test_the_heap_is_searched_only_for_a_model_that_tells_nothing():
    require_fully_shard()
    assert run_ranks(_searches, 2)[0].value == dict.fromkeys(WRAPPERS, 0) | {"none": 2}


def _dropped_wrapper(rank):
    gc.disable()
    model = network()
    wrapper = DDP(model)
    while_alive = tensors.search_enclosure(model).root is wrapper
    vars(wrapper)["cycle"] = wrapper
    del wrapper
    return while_alive, tensors.search_enclosure(model).root is model


def test_a_wrapper_that_is_garbage_is_not_found():
    assert run_ranks(_dropped_wrapper, 2)[0].value == (True, True)


def test_a_pattern_that_reaches_a_shared_module_by_a_later_path_does_not_match_it():
    model = nn.ModuleDict({"student": (shared := linear()), "teacher": shared})
    (tensor,) = distinct(tensor_refs(model))
    assert matches(tensor.paths, "student.*") and not matches(tensor.paths, "teacher.*")


class Expert(nn.Linear):
    def forward(self, x):
        self.mean += x.mean()
        return super().forward(x) * self.scale.to_local()


def _wrapped_after_attach(rank):
    model = Expert(6, 2)
    model.register_buffer("mean", torch.zeros(()))
    model.scale = nn.Parameter(
        distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    )
    monitor = ddpwatch.attach(model, optimizer := sgd(model, foreach=False), every=1)
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["scale", ".scale"])
    train(DDP(model), optimizer, 3)
    monitor.flush()
    return [report.status for report in monitor.reports]


def test_ddp_around_a_model_with_dtensors_is_found_even_if_it_comes_after_attach():
    assert run_ranks(_wrapped_after_attach, 2)[0].value == ["in_sync"] * 4


def _stage_with_replicate(rank):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stages", "replicas"))
    torch.manual_seed(rank)
    model = nn.Sequential(linear().requires_grad_(False), linear())
    replicate(model[1], device_mesh=mesh["replicas"])
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), group=mesh["stages"].get_group())
    return ddpwatch.check(stage.submod).status


def test_a_replicate_that_has_not_run_does_not_hide_the_pipeline_stage():
    assert run_ranks(_stage_with_replicate, 2)[0].value == "nothing_to_compare"
