"""Which way the bytes of a blocking call take, and the way over the store."""

import datetime
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch import Status, fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.world import current_world
from ddpwatch.transport import collectives
from tests.ranks import run_ranks
from tests.verification.models import NAMES, Net, wrong_ranks

CPU = torch.device("cpu")
LARGE = 9 << 20  # More than a TCPStore takes at once.


def gpu(index):
    return torch.device("cuda", index)


def backends(config):
    return mock.patch.object(dist, "get_backend_config", return_value=config)


def way(devices):
    transport = collectives.open_transport(current_world(), None, devices)
    return str(getattr(transport, "_device", "store"))


def ways(rank):
    """The groups are gloo's, so that only the choice is real."""
    with backends("cpu:gloo,cuda:nccl"):
        yield "with gloo", way([gpu(rank)] if rank else [CPU])
    uuid = mock.patch("torch.cuda.get_device_properties", lambda d: SimpleNamespace(uuid=d.index))
    with backends("cuda:nccl"), uuid:
        yield "own GPUs", way([CPU, gpu(rank)])
        yield "one on the CPU", way([CPU] if rank == 1 else [gpu(rank)])
        yield "two on one GPU", way([gpu(rank // 2)])
        with mock.patch.dict(os.environ, NCCL_HOSTID=str(rank)):
            yield "one GPU as several hosts", way([gpu(0)])
        fault = fingerprints.DeviceError() if rank == 1 else None
        with mock.patch.object(fingerprints, "wait_for_devices", side_effect=fault):
            yield "one GPU has failed", way([gpu(rank)])


def over_the_store(rank):
    store, pair = internals.default_store(), dist.new_group([1, 2])
    no_collective = mock.patch.multiple(dist, all_gather=None, broadcast=None)
    with backends("cuda:nccl"), no_collective:
        yield "check", ddpwatch.check(Net(seed=int(rank == 1)))
        yield "verify", ddpwatch.verify(Net(seed=int(rank == 1)), Net().state_dict())
        yield "pair", ddpwatch.check(Net(), group=pair) if rank else None
        monitor = ddpwatch.attach(Net(), report_dir=None)
        yield "monitor", monitor.assert_synced()
        monitor.detach()
        transport = collectives.open_transport(current_world(), None, [CPU])
        sent = bytes([rank]) * (LARGE if rank == 2 else rank)
        yield "gathered", [(len(data), set(data)) for data in transport.gather(sent)]
        yield "broadcast", transport.broadcast(sent, 2) == bytes([2]) * LARGE

    def count_keys():
        dist.barrier()
        count = store.num_keys()
        dist.barrier()
        return count

    before = count_keys()
    with backends("cuda:nccl"):
        ddpwatch.check({"input": torch.tensor(rank)})
    yield "keys left", count_keys() - before
    if rank == 0:
        store.set_timeout(datetime.timedelta(seconds=0.2))
        with backends("cuda:nccl"), pytest.raises(TimeoutError) as caught:
            ddpwatch.check(Net())
        yield "alone", str(caught.value)


def job(rank):
    return dict(ways(rank)) | dict(over_the_store(rank))


@pytest.fixture(scope="module")
def ranks():
    return [rank.value for rank in run_ranks(job, 3)]


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ("with gloo", ["cpu"] * 3),
        ("own GPUs", ["cuda:0", "cuda:1", "cuda:2"]),
        ("one on the CPU", ["store"] * 3),
        ("two on one GPU", ["store"] * 3),
        ("one GPU as several hosts", ["cuda:0"] * 3),
        ("one GPU has failed", ["store"] * 3),
    ],
)
def test_all_ranks_take_the_same_way(ranks, scene, expected):
    assert [seen[scene] for seen in ranks] == expected


def test_a_bound_group_uses_its_own_device():
    group = SimpleNamespace(bound_device_id=gpu(3))
    with backends("cuda:nccl"):
        assert collectives.device_for(group, [gpu(0)]) == gpu(3)


def test_a_cpu_model_in_a_job_with_only_nccl_is_compared_over_the_store(ranks):
    for seen in ranks:
        assert {f.name: f.cohorts for f in seen["check"].findings} == dict.fromkeys(
            NAMES, ((0, 2), (1,))
        )
        assert wrong_ranks(seen["verify"]) == {name: [1] for name in NAMES}
        assert seen["monitor"].status is Status.IN_SYNC
    assert (ranks[2]["pair"].status, ranks[2]["pair"].ranks) == (Status.IN_SYNC, (1, 2))


def test_the_store_carries_any_size_and_keeps_nothing(ranks):
    assert ranks[0]["gathered"] == [(0, set()), (1, {1}), (LARGE, {2})]
    assert all(seen["broadcast"] for seen in ranks)
    assert ranks[0]["keys left"] == 0


def test_a_call_on_one_rank_alone_says_so(ranks):
    assert "every rank must make this call" in ranks[0]["alone"]
