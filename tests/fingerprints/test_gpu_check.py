"""How benchmarks/gpu_check.py judges its gpu_check."""

import importlib
import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu_check")


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("print('begun, right')", "passed"),
        ("print('begun, right'); exit(int(os.environ['RANK']))", "FAILED"),
        ("print('begun')", "FAILED: its output is not the expected one"),
        # The ranks share a log, and an unbuffered print writes its newline separately.
        (r"os.write(1, b'3 skipped\n')", "NOT RUN: 3 skipped"),
        (r"os.write(2, b'Duplicate GPU detected\n'); exit(1)", "NOT RUN: Duplicate GPU detected"),
    ],
)
def test_outcomes(gpu_check, tmp_path, code, outcome):
    command = [sys.executable, "-c", f"import os; {code}"]
    step = gpu_check.Step("a step", command, 60, started="begun", expected="right", ranks=2)
    assert gpu_check.run(step, tmp_path, dict(os.environ), 60, gpus=1)[0] == outcome


def test_a_missing_program_is_not_run(gpu_check, tmp_path):
    step = gpu_check.Step("a step", ["no-such-program"], 60, started="")
    assert gpu_check.run(step, tmp_path, {}, 60, gpus=1)[0] == "NOT RUN: no-such-program is missing"


def test_ranks_that_share_a_gpu_get_hosts_of_their_own(gpu_check):
    shared, apart = (gpu_check.rank_variables(2, gpus) for gpus in (1, 2))
    assert len({rank["NCCL_HOSTID"] for rank in shared}) == 2
    assert [rank["LOCAL_RANK"] for rank in shared + apart] == ["0", "0", "0", "1"]
    assert not any("NCCL_HOSTID" in rank for rank in apart)


def test_the_limits_fit_into_ten_minutes(gpu_check):
    assert sum(step.seconds for step in gpu_check.steps(False)) <= 560
