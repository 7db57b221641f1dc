"""The tensor enumerator, and when the heap is searched."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import ddpwatch
from ddpwatch.layout import enclosure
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
    return parallelize_module(model, mesh, {"0": ColwiseParallel(output_layouts=_replicated())})


def _replicated():
    return torch.distributed.tensor.Replicate()


WRAPPERS = {
    "none": lambda model: model,
    "ddp": DDP,
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "fully_shard": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
    "tensor parallel": _tensor_parallel,
}


def _shards_are_in_place(rank, wrapper):
    model = network(width=7)
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    elements = {}
    for tensor in distinct(tensor_refs(WRAPPERS[wrapper](model))):
        shard, full = tensor.ref.locate(), whole[tensor.names[0]]
        local = getattr(tensor.ref.data, "_local_tensor", tensor.ref.data)
        assert torch.equal(shard.cut(full, shard.all_of(full.shape)), local)
        elements[tensor.names[0]] = shard.size
    return elements


@pytest.mark.parametrize(
    ("wrapper", "copies"), [("ddp", 2), ("fsdp1", 1), ("fully_shard", 1), ("tensor parallel", 1)]
)
def test_each_shard_knows_its_place_in_its_tensor(wrapper, copies):
    if wrapper == "fully_shard":
        require_fully_shard()
    first, second = (rank.value for rank in run_ranks(_shards_are_in_place, 2, wrapper))
    assert first.keys() == second.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert first["0.weight"] + second["0.weight"] == copies * 7 * 6


def _searches(rank):
    counts = {}
    for name, wrap in WRAPPERS.items():
        model = wrap(network())
        with mock.patch.object(enclosure, "instances", wraps=enclosure.instances) as search:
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
    while_alive = enclosure.search(model).root is wrapper
    vars(wrapper)["cycle"] = wrapper
    del wrapper
    return while_alive, enclosure.search(model).root is model


def test_a_wrapper_that_is_garbage_is_not_found():
    assert run_ranks(_dropped_wrapper, 2)[0].value == (True, True)
