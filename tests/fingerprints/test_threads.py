"""The CPU kernels inside a process that has other things to do."""

import array
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ddpwatch import _native
from ddpwatch.fingerprints import fingerprint
from tests.fingerprints.samples import assert_same, normal


@pytest.fixture(scope="module")
def tensors():
    return [normal(5), normal(3_000_001), *normal(900_000, dtype=torch.bfloat16).split(7001)]


def test_any_number_of_threads_gives_one_answer(tensors):
    torch.set_num_threads(1)
    expected = fingerprint(tensors)
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert_same(fingerprint(tensors), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_uses_as_many_threads_as_torch(tensors, threads):
    torch.set_num_threads(threads)
    fingerprint(tensors)
    counts, finished = [], threading.Event()

    def count():
        while not finished.wait(0.001):
            counts.append(len(set(os.listdir("/proc/self/task")) - before))

    before = set(os.listdir("/proc/self/task"))
    counter = threading.Thread(target=count)
    counter.start()
    fingerprint([tensors[1]] * 400)
    finished.set()
    counter.join()
    assert max(counts) == threads  # the counter is among the new threads, and the caller is not


def test_releases_the_gil(tensors):
    table = array.array("Q", [tensors[1].data_ptr(), tensors[1].nbytes, 0, 1]) * 100
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Python itself will not hand the GIL over
    try:
        other.start()
        go.set()
        _native.cpu_read("portable", table, 1)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_concurrent_callers(tensors):
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(fingerprint, [tensors] * 8):
            assert_same(found, fingerprint(tensors))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_works_in_a_child_forked_during_a_read(tensors):
    torch.set_num_threads(3)
    expected = fingerprint(tensors)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(fingerprint, [tensors[1]] * 200)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: assert_same(fingerprint(tensors), expected), daemon=True
        )
        child.start()
        child.join(120)
    assert child.exitcode == 0
    assert set(reading.result()) == {expected[1]}


def test_python_may_exit_while_a_daemon_thread_reads():
    """The thread calls only the extension, since almost any call of torch's would abort there."""
    script = """
import array, threading
from ddpwatch import _native
values, reading = array.array("f", [1]) * (1 << 22), threading.Event()
table = array.array("Q", [values.buffer_info()[0], 4 * len(values), 0, 1]) * 4
def read():
    while _native.cpu_read("portable", table, 2):
        reading.set()
threading.Thread(target=read, daemon=True).start()
reading.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
