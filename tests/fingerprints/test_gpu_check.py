"""How benchmarks/gpu_check.py orders and judges its steps."""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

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
        ("print('begun, right | skipped: no graph |')", "skipped"),
        ("print('begun, right | passed | skipped: no graph |')", "passed, 2 skipped"),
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


def test_the_steps_share_one_limit_in_their_order(gpu_check, monkeypatch):
    now, given = [0.0], {}
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def hang(step, seconds):
        given[step.name] = seconds
        now[0] += seconds
        return "passed" if step.name == "build" else "FAILED", ""

    results = list(gpu_check.run_all(steps := gpu_check.steps(False), hang, gpu_check.SECONDS, 1))
    assert [step for step, *_ in results] == steps
    assert list(given)[:2] == ["build", "compute"]
    assert sum(given.values()) == gpu_check.SECONDS < 600
    assert all("no time was left" in outcome for _, outcome, *_ in results[len(given) :])


def test_nothing_runs_without_a_build(gpu_check):
    results = gpu_check.run_all(gpu_check.steps(False), lambda *_: ("FAILED", ""), 60, 4)
    assert {outcome for _, outcome, *_ in list(results)[1:]} == {"NOT RUN: there is no build"}


def test_a_table_is_quoted_without_the_log_between_its_rows(gpu_check):
    output = "\n### Title\n\n| a |\nrank 0 begins\n\n# a comment\n| b |\n"
    assert gpu_check.tables_in(output) == ["\n### Title\n", "| a |", "| b |"]
