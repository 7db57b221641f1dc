"""Whole processes, from launch to interpreter shutdown."""

import os
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch.fingerprints import backends
from ddpwatch.fingerprints.spans import Kernel, Queued
from ddpwatch.sampling.inputs import StepInputs
from tests import network
from tests.fsdp.jobs import evaluate, fsdp2
from tests.jobs.parts import require_fully_shard
from tests.ranks import run_ranks, start_python, torchrun
from tests.training import adam, train, wrapped

JOB = Path(__file__).with_name("exiting_job.py")
EXIT_CODES = {"return": 0, "destroy": 0, "fail": 7, "diverge": 0}


def test_restart_is_not_misled_by_the_keys_of_the_run_before(tmp_path):
    forked = "--start-method=fork", "--run-path"  # So that the ranks need not import torch.
    job = torchrun("--max-restarts=1", *forked, JOB, "restart", folder=tmp_path)
    assert job.returncode == 0
    assert job.stdout.count(f"attempt 1: {['in_sync'] * 5}") == 2
    assert job.stdout.count("DIVERGED") == 1


def exit_codes(ending, folder, log):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": network.free_port(), "WORLD_SIZE": 2}
    with network.private():
        ranks = [start_python(JOB, ending, folder=folder, log=log, RANK=r, **job) for r in (0, 1)]
    for rank in ranks:
        rank.join(network.PATIENCE)
        rank.kill()
    return [rank.exitcode for rank in ranks]


@pytest.mark.parametrize("runs", [4, pytest.param(100, marks=pytest.mark.extended)])
def test_exit_without_detach_never_aborts_and_logs_the_last_check(runs, tmp_path):
    log = tmp_path / "job.log"
    for ending, code in list(EXIT_CODES.items()) * (runs // 4):
        assert exit_codes(ending, tmp_path, log) == [code, code], log.read_text()
    output = log.read_text()
    print(output)
    assert output.count("DIVERGED at step 5") == runs // 4
    assert output.count(" went unchecked") == runs
    assert output.count("ddpwatch: ") == 2 * runs + runs // 4
    assert "frame #" not in output and "Traceback" not in output


def _behind_a_dead_peer(rank):
    """Rank 0 dies with the store, and rank 1's device then waits for it for good.

    Returns the calls of `detach` that could block on such a GPU, as a launch into a full queue can.
    """
    jobs = {"DDP": wrapped(), "FSDP": (sharded := fsdp2(), adam(sharded)), "deferred": wrapped()}
    monitors = {name: ddpwatch.attach(*job, every=1) for name, job in jobs.items()}
    blocking, choice = mock.Mock(), backends._chosen[torch.device("cpu")]
    choice.kernel = Kernel("cuda", lambda spans: Queued(lambda: None, blocking.wait))
    for job in jobs.values():
        train(*job, 2)
    evaluate(sharded)
    monitors["deferred"]._stepper.sampler.deferred = StepInputs()  # As under Megatron's overlap.
    dist.barrier()
    if rank == 0:
        network.until(Path("passed").exists, "rank 1 to pass the barrier")
        os.kill(os.getpid(), signal.SIGKILL)
    Path("passed").touch()
    choice.kernel = Kernel("cuda", blocking.launch)
    with (
        mock.patch("ddpwatch.fingerprints.are_idle", return_value=False),
        mock.patch("ddpwatch.runtime.stepper._LAST_READINGS_SECONDS", 0.01),
        mock.patch("ddpwatch.exchange.thread.LAST_VERDICTS", 0.2),
    ):
        for monitor in monitors.values():
            monitor.detach()
    network.until(lambda: threading.active_count() == 1, "ddpwatch's threads to end")
    return [call[0] for call in blocking.mock_calls]


def test_detach_asks_nothing_of_a_device_that_waits_for_a_dead_peer():
    require_fully_shard()
    assert run_ranks(_behind_a_dead_peer, 2, lost=[0])[1].value == []
