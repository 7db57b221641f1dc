"""The benchmarks of the step history, at a small size."""

import os
import re

import pytest

from tests.ranks import run_benchmark

pytestmark = [pytest.mark.extended, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]


def test_most_planted_faults_are_dated_and_none_wrongly():
    output = run_benchmark("planted_faults.py", "--trials=1", "--every=20", "--seed=1")
    assert int(re.search(r"(\d+)% get the exact step", output)[1]) >= 85


def test_the_history_takes_under_8_mib_and_adds_nothing_to_a_healthy_check():
    output = run_benchmark("history_cost.py")
    peaks = re.findall(r"^\| [\d,]+ \| [\d.]+ \| ([\d.]+) \|$", output, re.MULTILINE)
    assert len(peaks) == 3 and max(map(float, peaks)) < 8
    off, on = re.findall(r"^\| `history=\w+` \| (\d+) \|", output, re.MULTILINE)
    assert off == on


def test_host_time_compares_with_a_commit():
    output = run_benchmark("host_time.py", "--against", "HEAD")
    assert len(re.findall(r"^\| [^|]+( \| -?[\d.]+){3} \|$", output, re.MULTILINE)) == 9
