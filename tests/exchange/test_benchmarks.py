"""The scale and soak benchmarks, at a small size."""

import os

import pytest

from tests.ranks import run_benchmark

pytestmark = [pytest.mark.extended, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]


def _rows(script, *arguments):
    output = run_benchmark(script, *arguments)
    rows = [line.strip("| ").split(" | ") for line in output.splitlines()]
    return [row for row in rows if row[0][:1].isdigit()]


def test_a_healthy_check_costs_each_rank_a_few_bytes():
    healthy, odd, different = _rows("scale.py", "--ranks=4096", "--tensors=20")
    assert int(healthy[1]) < 512
    assert max(int(row[-1]) for row in (healthy, odd, different)) <= 104


def test_so_does_one_under_fully_shard():
    (healthy,) = _rows("scale.py", "--ranks=1024", "--sharded")
    assert int(healthy[1]) < 256


def test_threads_descriptors_and_keys_stay_flat():
    rows = _rows("soak.py", "--checks=2500")
    assert rows[1][2:5] == rows[4][2:5]
