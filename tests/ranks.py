"""Real ranks in real processes: forked from a server that has imported torch, or under torchrun."""

import contextlib
import ctypes
import datetime
import functools
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tests import network

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "CUDA_VISIBLE_DEVICES": "",
    "DDPWATCH_PORT": "none",
}
_RUN_SECONDS = 5 * network.PATIENCE
"""One run of the ranks may train a whole table of jobs, on cores that other tests share."""


@dataclass
class Rank:
    value: object
    """What the function returned."""
    output: str
    exit_code: int | None

    @property
    def said(self) -> list[str]:
        """The first line of each of ddpwatch's messages, except for the closing lines."""
        return [line for line in self._lines if line not in self.closing]

    @property
    def closing(self) -> list[str]:
        return [line for line in self._lines if " went unchecked" in line]

    @property
    def _lines(self) -> list[str]:
        return [line for line in self.output.splitlines() if line.startswith("ddpwatch: ")]


@functools.cache
def _context():
    """The server stays in a private network, and so do all ranks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with network.private(), mock.patch.dict(os.environ, environment()):
        multiprocessing.forkserver.ensure_running()
    return context


def _write_output_to(path):
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)


def _main(function, arguments, rank, world, rendezvous, folder):
    import torch
    import torch.distributed as dist

    gc.freeze()  # The test's own imports would slow each search of the heap.
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("DDPWATCH_")]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT, RENDEZVOUS=rendezvous or "")
    _write_output_to(f"output-{rank}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        if rendezvous:
            limit = datetime.timedelta(seconds=network.PATIENCE)
            dist.init_process_group("gloo", rendezvous, limit, world_size=world, rank=rank)
        outcome = function(rank, *arguments), None
    except BaseException:
        outcome = None, traceback.format_exc()
    Path(f"result-{rank}").write_bytes(pickle.dumps(outcome))


def run_ranks(function, world, *arguments, store="tcp", folder=None, lost=()) -> list[Rank]:
    """Calls the module-level `function(rank, *arguments)` in each of `world` gloo ranks.

    `store` is "tcp", "file", or None for no process group. The ranks work in `folder`. Each must
    return and exit cleanly, except for those that are `lost`, which are killed at the end.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(folder or scratch)
        rendezvous = {
            "tcp": f"tcp://127.0.0.1:{network.free_port()}",
            "file": f"file://{scratch}/store",
            None: None,
        }[store]
        processes = [
            _context().Process(
                target=_main, args=(function, arguments, r, world, rendezvous, folder)
            )
            for r in range(world)
        ]
        try:
            for process in processes:
                process.start()
            _wait([(r, p) for r, p in enumerate(processes) if r not in lost], folder)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
        outcomes = [_outcome(folder, rank) for rank in range(world)]
        ranks = [
            Rank(outcomes[rank][0], (folder / f"output-{rank}").read_text(), codes[rank])
            for rank in range(world)
        ]
    for number, rank in enumerate(ranks):
        print(f"--- rank {number}, exit code {rank.exit_code}\n{rank.output}")
    errors = [f"rank {r}: {error}" for r, (_, error) in enumerate(outcomes) if error]
    assert not errors, "\n".join(errors)
    assert all(rank.exit_code == 0 for number, rank in enumerate(ranks) if number not in lost)
    return ranks


def _outcome(folder, rank):
    with contextlib.suppress(FileNotFoundError, EOFError):
        return pickle.loads((folder / f"result-{rank}").read_bytes())
    return None, None


def _wait(processes, folder):
    """Stops at the first failure, since the other ranks may wait for that one."""
    deadline = time.monotonic() + _RUN_SECONDS
    running = {process.sentinel: (rank, process) for rank, process in processes}
    while running and (left := deadline - time.monotonic()) > 0:
        for sentinel in multiprocessing.connection.wait(running, left):
            rank, process = running.pop(sentinel)
            process.join()
            if process.exitcode or _outcome(folder, rank)[1]:
                return


def environment(**more) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("DDPWATCH_")}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | ENVIRONMENT | {"PYTHONPATH": path} | {k: str(v) for k, v in more.items()}


def _python(arguments, folder, variables, log, namespace):
    os.setsid()
    if namespace:
        network.enter(namespace.fileno())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    _write_output_to(log)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True)
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        code = f"import runpy; runpy._run_module_as_main({sys.argv[0]!r})"
    else:
        sys.argv, main.__file__ = arguments, arguments[0]
        code = f"exec(compile({Path(main.__file__).read_text()!r}, __file__, 'exec'))"
    # multiprocessing would end with os._exit, which skips atexit and the interpreter's shutdown.
    failed = ctypes.pythonapi.PyRun_SimpleString(code.encode())
    ctypes.pythonapi.Py_Exit(int(bool(failed)))


def start_python(*arguments, folder, log, **variables) -> multiprocessing.Process:
    """Starts `python -u SCRIPT ...` or `python -u -m MODULE ...`, with torch already imported.

    The process leads a new session, joins the calling thread's network, appends both its streams
    to the file `log`, and ends with a whole interpreter shutdown.
    """
    context, descriptor = _context(), network.current()
    # Of all objects that hold a descriptor, multiprocessing passes on only its own.
    namespace = descriptor and multiprocessing.connection.Connection(descriptor)
    command = list(map(str, arguments)), folder, environment(**variables), log, namespace
    Path(log).touch()
    process = context.Process(target=_python, args=command)
    process.start()
    return process


def torchrun_arguments(world=2) -> list[str]:
    address = ["--master-addr=127.0.0.1", f"--master-port={network.free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={world}", *address]


def torchrun(*command, folder, world=2, **variables) -> subprocess.CompletedProcess:
    """Runs a launch to its end, in a private network. `stdout` holds both streams.

    Only the launcher is forked. Each rank is a new Python, which takes seconds to import torch.
    """
    with tempfile.NamedTemporaryFile("r") as log:
        with network.private():
            arguments = *torchrun_arguments(world), *command
            process = start_python(*arguments, folder=folder, log=log.name, **variables)
        try:
            process.join(3 * network.PATIENCE)
            code = process.exitcode
        finally:
            process.terminate()  # torchrun passes this on to its ranks.
        output = log.read()
    print(output)
    assert code is not None, "the launch did not end"
    return subprocess.CompletedProcess(command, code, output)


def run_benchmark(script, *arguments):
    """Returns what it prints."""
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
