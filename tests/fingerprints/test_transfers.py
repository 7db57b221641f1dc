"""The Python side of a CUDA launch, with the test playing the GPU."""

import array
import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from ddpwatch import _native
from ddpwatch.fingerprints import cuda, fingerprint, planner, prepare, start
from ddpwatch.fingerprints.cuda import Pool
from tests.fingerprints.samples import assert_same, normal

STREAM = 0x5EED

needs_cuda_build = pytest.mark.skipif(not _native.CUDA_BUILD, reason="built without nvcc")


def unpinned(nbytes):
    return torch.full([nbytes], 0xFF, dtype=torch.uint8)


def deliver(address, offset, data):
    ctypes.memmove(address + offset, data, len(data))
    ctypes.memset(address, 1, 1)


def test_a_buffer_is_reused_only_after_its_results_arrived():
    pool = Pool(unpinned)
    first, second = pool.lend(range(64, 68)), pool.lend(range(64, 68))
    assert abs(first.address - second.address) >= 68
    assert first.poll() is None

    deliver(first.address, 64, b"1111")
    third = pool.lend(range(64, 68))
    assert third.address == first.address and third.poll() is None
    deliver(third.address, 64, b"3333")
    assert (first.poll(), second.poll(), third.poll()) == (b"1111", None, b"3333")


def test_results_that_nobody_asks_for_do_not_pile_up():
    slabs = []
    pool = Pool(lambda nbytes: slabs.append(nbytes) or unpinned(nbytes))
    for _ in range(1000):
        deliver(pool.lend(range(64, 100_000)).address, 64, b"")
    assert len(slabs) == 1


def test_a_buffer_larger_than_a_slab():
    transfer, data = Pool(unpinned).lend(range(64, 5_000_064)), b"ab" * 2_500_000
    deliver(transfer.address, 64, data)
    assert transfer.poll() == data


def test_results_can_be_collected_while_more_memory_is_pinned():
    earlier = []

    def pin(nbytes):
        for transfer in earlier:
            assert other_thread.submit(transfer.poll).result(timeout=10) is None
        return unpinned(nbytes)

    pool = Pool(pin)
    with ThreadPoolExecutor(1) as other_thread:
        earlier.append(pool.lend(range(64, 68)))
        pool.lend(range(64, 5_000_064))


@pytest.fixture
def without_a_device(monkeypatch):
    monkeypatch.setattr(cuda, "pool", Pool(unpinned))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=STREAM))


@needs_cuda_build
def test_a_list_is_one_launch_that_nobody_waits_for(without_a_device, monkeypatch):
    launches = []
    monkeypatch.setattr(_native, "cuda_launch", lambda *arguments: launches.append(arguments))
    tensors = [normal(3000), normal(5, dtype=torch.bfloat16), torch.empty(0), torch.arange(9)]
    pending = planner.read(tensors, lambda _: cuda.KERNEL)

    ((table, _, stream, pinned, *_),) = launches
    assert stream == STREAM and not pending.done()
    with pytest.raises(TimeoutError, match="did not deliver"):
        pending.result(timeout=0)
    records = _native.cpu_read("portable", table, 1)
    deliver(pinned, _native.cuda_results_offset(len(tensors)), records)
    assert pending.done()
    assert_same(pending.result(timeout=0), fingerprint(tensors))


@needs_cuda_build
def test_the_real_runtime_reports_a_missing_device():
    with pytest.raises(RuntimeError, match=r"CUDA [\d.]+ could not select the device: \w"):
        _native.cuda_launch(array.array("Q"), 9999, 0, 0, 0)


def test_nothing_is_read_during_a_graph_capture(monkeypatch):
    monkeypatch.setattr(cuda, "capturing", lambda: True)
    for call in (start, prepare):
        with pytest.raises(RuntimeError, match="CUDA graph is being captured"):
            call([])
