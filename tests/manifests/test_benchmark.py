import pytest

from tests.ranks import run_benchmark


@pytest.mark.extended
def test_the_benchmark_prints_its_three_tables():
    assert run_benchmark("manifest_speed.py", "--side=64", "--rounds=1").count("\n### ") == 3
