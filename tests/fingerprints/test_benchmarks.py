"""The benchmarks measure what they say they do."""

import importlib
import math
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ddpwatch import _native

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def run(script, *arguments):
    command = [sys.executable, FOLDER / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if "is missing" in done.stdout + done.stderr:
        pytest.skip("needs nvcc and nvdisasm")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("model", "tensors", "parameters"),
    [
        ("gpt2_small", 148, 124_439_808),
        ("resnet50", 161, 25_557_032),
        ("llama_7b", 291, 6_738_415_616),
    ],
)
def test_the_tensor_lists_have_the_models_sizes(benchmark_module, model, tensors, parameters):
    shapes = getattr(benchmark_module("common.tensor_lists"), model)()
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, parameters)


def test_the_read_loop_reads_every_word(benchmark_module):
    tensors = [torch.arange(length) for length in (1, 33, 300_001)]
    read = benchmark_module("common.read_loop").ReadLoop().over(tensors)
    assert read() == sum(t.sum() for t in tensors)


def test_every_planted_fault_is_a_change_and_ddpwatch_sees_it(benchmark_module):
    methods = benchmark_module("parts.compared_methods")
    for method in (methods.KERNELS[0], methods.CHECKSUM):
        assert not any(methods.misses(method.notices).values())
    sample = torch.ones(5)
    assert not any(
        m.notices(sample, sample.clone()) for m in methods.KERNELS + methods.ALTERNATIVES
    )


@pytest.mark.skipif(not _native.CUDA_BUILD, reason="built without nvcc")
def test_the_machine_code_is_within_its_limits():
    output = run("sass.py")
    assert "0 bytes of stack and spills" in output and "| float8_e4m3fn | 8 | 0 | 0 |" in output


@pytest.mark.extended
def test_the_comparison_runs(tmp_path):
    output = run("compare.py", "--rounds", "1", "--plot", tmp_path / "speeds.png")
    assert "| broadcast and compare |" in output and "### Faults missed" in output
    assert (tmp_path / "speeds.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.extended
@pytest.mark.skipif(not _native.CUDA_BUILD, reason="built without nvcc")
def test_the_gpu_check_rehearses():
    output = run("gpu_check.py", "--rehearse")
    assert "| raise_and_resync | passed |" in output and "| A check, staged kernel |" in output


@pytest.mark.extended
@pytest.mark.skipif(platform.machine() != "x86_64", reason="counts x86-64 instructions")
def test_the_instruction_counts_find_every_loop():
    rows = dict(re.findall(r"\| (\w+) \| ([\d.]+) \|", run("cpu_instructions.py")))
    assert len(rows) == 6 and 0 < 2 * float(rows["checksum"]) < float(rows["float32"])
