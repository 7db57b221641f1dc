"""Whole processes, from launch to interpreter shutdown."""

from pathlib import Path

import pytest

from tests import network
from tests.ranks import start_python, torchrun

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
