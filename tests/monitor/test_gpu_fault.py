"""After a GPU fault, blocking calls raise CUDA's error. A kernel that never answers plays the GPU.

The `fault` step of benchmarks/gpu_check.py does the same with a real fault.
"""

import copy
from types import SimpleNamespace

import pytest
import torch

import ddpwatch
from ddpwatch.fingerprints import backends, faults
from ddpwatch.fingerprints.spans import Kernel, Queued
from tests.ranks import run_ranks
from tests.training import train, wrapped

FAULT = "CUDA error: an illegal memory access was encountered"


def _fail():
    raise RuntimeError(f"{FAULT}\nSearch for `cudaErrorIllegalAddress'")


FAILED_STREAM = SimpleNamespace(synchronize=_fail)


def _after_a_fault(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1)
    train(model, optimizer, 2)
    saved = copy.deepcopy(model.module.state_dict())
    if rank == 1:
        silent = Queued(lambda: None, lambda: faults.wait_for(FAILED_STREAM))
        backends._chosen[torch.device("cpu")].kernel = Kernel("cuda", lambda spans: silent)
    outcomes = []
    for call in (
        monitor.check,
        monitor.assert_synced,
        lambda: ddpwatch.check(model),
        lambda: ddpwatch.verify(model, saved),
    ):
        try:
            outcomes.append(call().status)
        except ddpwatch.DivergenceError as error:
            outcomes.append(error.report.status)
        except RuntimeError as error:
            outcomes.append((str(error), str(error.__cause__)))
    return outcomes


def test_the_failed_rank_raises_and_the_others_get_a_verdict():
    healthy, failed = (rank.value for rank in run_ranks(_after_a_fault, 2))
    assert healthy == ["inconclusive"] * 4
    assert len(failed) == 4
    assert all(FAULT in message and cause.startswith(FAULT) for message, cause in failed)


@pytest.fixture
def healthy_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=int))
    return torch.device("cuda", 0)


@pytest.mark.parametrize("outcome", [lambda: None, _fail, lambda: 1 / 0])
@pytest.mark.parametrize(
    "failing", [("current_stream", lambda _: FAILED_STREAM), ("is_current_stream_capturing", _fail)]
)
def test_a_failed_gpu_outweighs_whatever_a_read_gave(monkeypatch, healthy_gpu, failing, outcome):
    monkeypatch.setattr(torch.cuda, *failing)
    with pytest.raises(faults.DeviceError, match=FAULT), faults.raise_if_gpu_failed([healthy_gpu]):
        outcome()


def test_an_error_on_a_healthy_gpu_stays_what_it_is(healthy_gpu):
    with pytest.raises(KeyError), faults.raise_if_gpu_failed([healthy_gpu]):
        raise KeyError
