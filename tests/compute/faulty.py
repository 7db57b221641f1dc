"""Runs ranks whose CPU can be told to compute wrongly. benchmarks/wrong_devices.py uses it too."""

import ctypes
import importlib
import math
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.ranks import ROOT, environment, run_ranks

KINDS = (None, "products", "values", "roots")
"""One product in so many has a wrong element, at random. Or one value in so many comes out wrong
from every product, always alike. Or one call of the square root in so many has a wrong element."""


def plant(kind=None, one_in=1, *, bit=0, below=math.inf, seed=0):
    """Replaces this rank's fault. Only results smaller than `below` go wrong."""
    arguments = ctypes.c_uint64(one_in), bit, ctypes.c_float(below), ctypes.c_uint64(seed)
    ctypes.CDLL(None).plant_fault(KINDS.index(kind), *arguments)


def wrong_results():
    """Since `plant`."""
    return ctypes.CDLL(None).wrong_results()


def launch(module, *calls):
    """Each call is a function's name, a number of ranks and more arguments. Returns their values.

    A preloaded library needs a new interpreter, so all calls share one.
    """
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "faulty_cpu.so"), Path(__file__).with_name("faulty_cpu.cpp")
        flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library, "-ldl"], check=True)
        (exchange := Path(folder, "calls")).write_bytes(pickle.dumps((module, calls)))
        code = f"from tests.compute.faulty import _serve; _serve({str(exchange)!r})"
        variables = environment(LD_PRELOAD=library, PYTHONPATH=f"{ROOT}:{ROOT / 'benchmarks'}")
        done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return [list(map(pickle.loads, ranks)) for ranks in pickle.loads(exchange.read_bytes())]


def _serve(exchange):
    """It leaves the results pickled, since reading them would import torch once more."""
    module, calls = pickle.loads(Path(exchange).read_bytes())
    runs = (run_ranks(_call, world, module, name, more) for name, world, *more in calls)
    Path(exchange).write_bytes(pickle.dumps([[rank.value for rank in ranks] for ranks in runs]))


def _call(rank, module, name, arguments):
    return pickle.dumps(getattr(importlib.import_module(module), name)(rank, *arguments))
