"""Builds ddpwatch and checks it on a GPU: offline, in under 10 minutes, in a temporary folder.

Exits 0 only if every step passed. benchmarks/README.md lists the steps and what they need.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from common.harness import enter_private_network, print_table

ROOT = Path(__file__).resolve().parents[1]
REHEARSAL_SLOWDOWN = 4
BUILD = "build"
PASSED = "passed"


@dataclass(frozen=True)
class Step:
    """A command that runs as one process or as several ranks, and what its output must hold."""

    name: str
    command: list[str]
    seconds: float
    started: str
    """A pattern. If the output lacks it, the step never got to what it checks."""
    expected: str = ""
    """A pattern that the output must hold for the step to pass."""
    ranks: int = 1
    quoted: bool = False
    """Whether the tables in its output are results."""
    variables: dict[str, str] = field(default_factory=dict)


def rank_variables(ranks: int, gpus: int) -> list[dict[str, str]]:
    """Returns what torchrun would set. If GPUs are too few, each rank gets a host of its own."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    common = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
    }
    each = []
    for rank in range(ranks):
        own = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}
        if gpus < ranks:  # NCCL refuses two ranks on one GPU only if their hosts match too.
            own = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"rank-{rank}"}
        each.append(common | own | {"RANK": str(rank)})
    return each


def _stop(process: subprocess.Popen[bytes]) -> None:
    """On SIGABRT, Python's fault handler first prints where each thread stands."""
    for request in (signal.SIGABRT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(0.5)


def _wait(processes: list[subprocess.Popen[bytes]], seconds: float) -> str:
    deadline = time.monotonic() + seconds
    try:
        codes = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
    except subprocess.TimeoutExpired:
        return f"FAILED: stopped after {seconds:.0f} s"
    return "FAILED" if any(codes) else PASSED


def run(
    step: Step, folder: Path, variables: dict[str, str], seconds: float, gpus: int
) -> tuple[str, str]:
    """Returns the outcome and the output."""
    with tempfile.TemporaryFile("a+", errors="replace") as log, contextlib.ExitStack() as running:
        processes = []
        for own in rank_variables(step.ranks, gpus):
            try:
                process = subprocess.Popen(
                    step.command,
                    cwd=folder,
                    env=variables | step.variables | own | {"PYTHONFAULTHANDLER": "1"},
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except FileNotFoundError:
                return f"NOT RUN: {step.command[0]} is missing", ""
            running.callback(_stop, process)
            processes.append(process)
        outcome = _wait(processes, seconds)
        running.close()
        log.seek(0)
        output = log.read()
    if not re.search(step.started, output):
        last = output.strip().rpartition("\n")[2][:120].replace("|", "/")
        return f"NOT RUN: {outcome.partition(': ')[2] or last or 'it printed nothing'}", output
    if outcome == PASSED and not re.search(step.expected, output):
        return "FAILED: its output is not the expected one", output
    return outcome, output


def python(*arguments: str) -> list[str]:
    return [sys.executable, *arguments]


def pytest(name: str, seconds: float, *arguments: str) -> Step:
    """A run in which every test was skipped has not started."""
    command = python("-m", "pytest", "-v", "-rs", *arguments)
    return Step(name, command, seconds, started=r"::.* (PASSED|FAILED|ERROR)")


def job(name: str, seconds: float, *arguments: str) -> Step:
    command = python("benchmarks/gpu_jobs.py", *arguments)
    return Step(name, command, seconds, started="The ranks are connected", ranks=2, quoted=True)


def gpu_test_files() -> list[str]:
    """Lists the files with GPU tests. The other files need packages that may be missing."""
    marked = (path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    others = (str(path.relative_to(ROOT)) for path in marked if path.parent.name != "fingerprints")
    return ["tests/fingerprints", *others]


def sanitized(tool: str, rehearse: bool) -> Step:
    cases = f"agrees_with_the_reference and {'portable' if rehearse else 'cuda'}"
    step = pytest(tool, 30, "tests/fingerprints/test_kernels.py", "-k", cases)
    if rehearse:
        return step
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    sanitizer += ["--launch-timeout", "0"]  # torch takes a while to make its first CUDA call
    # torch makes CUDA calls that it expects to fail, and those would count as errors.
    sanitizer += ["--report-api-errors", "no", "--kernel-name", "kns=ddpwatch"]
    # Inside torch's cached blocks of memory, an overrun would go unseen.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return replace(
        step, command=[*sanitizer, *step.command], variables=uncached, expected="SUMMARY: 0 "
    )


def steps(rehearse: bool) -> list[Step]:
    """Lists the steps. Their limits add up to 560 s, so all run even if one of them hangs."""
    device, nccl = ("cpu", "gloo") if rehearse else ("cuda", "nccl")
    cases = ["-k", "portable and not emulation", "-m", "not extended"]
    build = python("setup.py", "build_ext", "--inplace")
    bandwidth = python("benchmarks/gpu_bandwidth.py", device)
    training = python("benchmarks/gpu_training.py", device)
    # Any file that exists makes the example flip its bit at once.
    example = python("examples/finetune_gpt2.py", "--tiny", "--steps=10", "--flip-file=setup.py")
    found = r"(?s)with the \w+ kernel" if rehearse else r"(?s)with the cuda kernel"
    found += r".*DIVERGED.*c_fc\.weight.*element \[3, 5\]"
    return [
        Step(BUILD, build, 110, started="CUDA compiler identification"),
        pytest("tests", 70, *(cases if rehearse else ["-m", "gpu"]), *gpu_test_files()),
        job("nccl", 40, "collectives", device, nccl),
        job("nccl-device-id", 40, "collectives", device, nccl, "--device-id"),
        job("streams", 25, "streams", device, "gloo"),
        job("fault", 25, "fault", device, "gloo"),
        job("nccl-fault", 20, "fault", device, nccl, "--device-id"),
        Step("bandwidth", bandwidth, 45, started="Timing", quoted=True),
        Step("training", training, 40, started="Timing", ranks=2, quoted=True),
        Step("example", example, 30, started="ddpwatch: watching", ranks=2, expected=found),
        Step("machine-code", python("benchmarks/sass.py"), 25, started="Compiling", quoted=True),
        *(sanitized(tool, rehearse) for tool in ("memcheck", "racecheck", "synccheck")),
    ]


def copy_checkout(folder: Path) -> None:
    built = shutil.ignore_patterns("*.so", "__pycache__", "node_modules")
    for name in ("benchmarks", "csrc", "ddpwatch", "docs", "examples", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    for name in ("setup.py", "CMakeLists.txt"):
        shutil.copy(ROOT / name, folder)
    # In place of pyproject.toml, which needs a newer setuptools than the machine may have.
    (folder / "pytest.ini").write_text("[pytest]\nmarkers =\n  gpu\n  extended\n")


def environment(folder: Path, rehearse: bool) -> dict[str, str]:
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("DDPWATCH_")}
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    major, minor = (9, 0) if rehearse else torch.cuda.get_device_capability()
    return inherited | {
        "PATH": f"{os.environ['PATH']}:{toolkit}",
        "PYTHONPATH": ":".join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "DDPWATCH_CUDA": "1",
        "DDPWATCH_PORT": "none",
        "CUDAARCHS": f"{major}{minor}-real",
        "PIP_NO_INDEX": "1",
        "HF_HUB_OFFLINE": "1",
        # Each connection to the store asks DNS. This bounds the wait without a private network.
        "RES_OPTIONS": "timeout:1 attempts:1",
        **({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {}),
    }


def parse_arguments() -> argparse.Namespace:
    names = [step.name for step in steps(rehearse=True)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="go through the steps on the CPU")
    parser.add_argument("--log", metavar="FILE", default=os.devnull, help="keep all output here")
    parser.add_argument(
        "--only",
        metavar="STEP",
        nargs="+",
        action="extend",
        help=f"the build and these steps, of: {', '.join(names[1:])}",
    )
    arguments = parser.parse_args()
    arguments.only = ",".join(arguments.only or names).replace(",", " ").split()
    if unknown := [name for name in arguments.only if name not in names]:
        parser.error(f"there is no step {unknown[0]!r}; the steps are: {', '.join(names)}")
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse goes through the steps on the CPU")
    if not Path(arguments.log).parent.is_dir():
        parser.error(f"there is no folder for {arguments.log}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    enter_private_network()
    chosen = [step for step in steps(arguments.rehearse) if step.name in (BUILD, *arguments.only)]
    gpus = 0 if arguments.rehearse else torch.cuda.device_count()
    rows, quotes, spare = [], [], 0.0
    with tempfile.TemporaryDirectory() as name, open(arguments.log, "w") as log:
        copy_checkout(folder := Path(name))
        variables = environment(folder, arguments.rehearse)
        for step in chosen:
            began, share = time.monotonic(), step.seconds * (1 if gpus else REHEARSAL_SLOWDOWN)
            outcome, output = "NOT RUN: there is no build", ""
            if not rows or rows[0][1] == PASSED:
                outcome, output = run(step, folder, variables, share + min(spare, share), gpus)
            spare += share - (seconds := time.monotonic() - began)
            rows.append([step.name, outcome, f"{seconds:.0f}"])
            print(f"=== {step.name}: {outcome}\n{output}", file=log, flush=True)
            print(f"{step.name}: {outcome}", flush=True)
            if outcome != PASSED:
                print(*output.splitlines()[-30:], sep="\n", flush=True)
            elif step.quoted:
                quotes += [line for line in output.splitlines() if line[:1] in ("", "#", "|")]
    where = (
        torch.cuda.get_device_name() if gpus else "a CPU rehearsal, which shows nothing of a GPU"
    )
    print(*quotes, sep="\n")
    print_table(f"torch {torch.__version__}, {where}", ["Step", "Outcome", "Seconds"], rows)
    return 0 if all(outcome == PASSED for _, outcome, _ in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
