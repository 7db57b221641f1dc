"""Whole processes, from launch to interpreter shutdown."""

import ast
import subprocess
import sys

import pytest

from tests import network
from tests.ranks import environment, torchrun


def test_restart_is_not_misled_by_the_keys_of_the_run_before(tmp_path):
    job = torchrun(
        "--max-restarts=1", "-m", "tests.monitor.exiting_job", "restart", folder=tmp_path
    )
    assert job.returncode == 0
    assert job.stdout.count(f"attempt 1: {['in_sync'] * 5}") == 2
    assert job.stdout.count("DIVERGED") == 1


@pytest.mark.parametrize("runs", [4, pytest.param(100, marks=pytest.mark.extended)])
def test_exit_without_detach_never_aborts_and_logs_the_last_check(runs, tmp_path):
    with network.private():
        job = subprocess.run(
            [sys.executable, "-m", "tests.monitor.many_exits", str(runs)],
            cwd=tmp_path,
            env=environment(MASTER_ADDR="127.0.0.1"),
            capture_output=True,
            text=True,
        )
    print(job.stderr)
    expected = [("destroy", 0), ("diverge", 0), ("fail", 7), ("return", 0)]
    assert ast.literal_eval(job.stdout) == [(key, runs // 2) for key in expected]
    assert job.stderr.count("DIVERGED at step 5") == runs // 4
    assert job.stderr.count(" went unchecked") == runs
    assert job.stderr.count("ddpwatch: ") == 2 * runs + runs // 4
    assert "frame #" not in job.stderr and "Traceback" not in job.stderr
