"""Builds ddpwatch and checks it on a GPU: offline, in under 10 minutes, in a temporary folder.

The most important steps come first. Exits 0 only if every step passed or was skipped.
benchmarks/README.md lists the steps and what they need.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from common.harness import enter_private_network, print_table

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
REHEARSAL_SLOWDOWN = 4
MOST_AT_ONCE = 4
BUILD = "build"
PASSED, SKIPPED = "passed", "skipped"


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
    alone: bool = False
    """No other step may run beside it, since it measures time or later steps need its result."""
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
            own |= {"GROUP_RANK": str(rank)}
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
    if outcome == PASSED and (skipped := output.count(f"| {SKIPPED}: ")):
        return f"{PASSED}, {skipped} {SKIPPED}" if f"| {PASSED} |" in output else SKIPPED, output
    return outcome, output


def run_all(
    steps: list[Step], run_one: Callable[[Step, float], tuple[str, str]], seconds: float, width: int
) -> Iterator[tuple[Step, str, str, float]]:
    """Runs `width` steps at a time, in order. Yields each with its outcome, output and seconds."""
    deadline, obstacle = time.monotonic() + seconds, ""

    def timed(step: Step) -> tuple[Step, str, str, float]:
        began = time.monotonic()
        if obstacle or began >= deadline:
            return step, f"NOT RUN: {obstacle or 'no time was left; name it after --only'}", "", 0
        return step, *run_one(step, min(step.seconds, deadline - began)), time.monotonic() - began

    for alone, neighbours in itertools.groupby(steps, key=lambda step: step.alone):
        with ThreadPoolExecutor(1 if alone else width) as pool:
            for result in pool.map(timed, neighbours):
                if result[0].name == BUILD and result[1] != PASSED:
                    obstacle = "there is no build"
                yield result


def python(*arguments: str) -> list[str]:
    return [sys.executable, *arguments]


def pytest(name: str, seconds: float, *arguments: str) -> Step:
    """A run in which every test was skipped has not started."""
    command = python("-m", "pytest", "-v", "-rs", *arguments)
    return Step(name, command, seconds, started=r"::.* (PASSED|FAILED|ERROR)")


def on_ranks(name: str, seconds: float, script: str, *arguments: str, ranks: int = 2) -> Step:
    command = python(f"benchmarks/{script}.py", *arguments)
    return Step(name, command, seconds, "The ranks are connected", ranks=ranks, quoted=True)


def gpu_test_files() -> list[str]:
    """Lists the files with GPU tests. The other files need packages that may be missing."""
    marked = (path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    others = (str(path.relative_to(ROOT)) for path in marked if path.parent.name != "fingerprints")
    return ["tests/fingerprints", *others]


def sanitized(tool: str, rehearse: bool) -> Step:
    cases = f"agrees_with_the_reference and {'portable' if rehearse else 'cuda'}"
    step = pytest(tool, 60, "tests/fingerprints/test_kernels.py", "-k", cases)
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
    """Lists the steps, the most important first. Each has a limit for the case that it hangs."""
    device, nccl = ("cpu", "gloo") if rehearse else ("cuda", "nccl")
    cases = ["-k", "portable and not emulation", "-m", "not extended"]
    build = python("setup.py", "build_ext", "--inplace")
    bandwidth = python("benchmarks/gpu_bandwidth.py", device)
    training = on_ranks("training", 70, "gpu_training", device)
    compute_cost = python("benchmarks/compute_cost.py", device, *["--rehearse"] * rehearse)
    selftest = python("-m", "ddpwatch", "selftest", "--seconds=5", f"--device={device}")
    # Any file that exists makes the example flip its bit at once.
    example = python("examples/finetune_gpt2.py", "--tiny", "--steps=10", "--flip-file=setup.py")
    found = r"(?s)with the \w+ kernel" if rehearse else r"(?s)with the cuda kernel"
    found += r".*DIVERGED.*c_fc\.weight.*element \[3, 5\]"
    launched = python("-m", "ddpwatch", "run", "benchmarks/parts/unwatched_script.py", device, nccl)

    def job(name: str, seconds: float, *more: str, table: str = "", ranks: int = 2) -> Step:
        return on_ranks(name, seconds, "gpu_jobs", table or name, device, nccl, *more, ranks=ranks)

    return [
        Step(BUILD, build, 180, started="CUDA compiler identification", alone=True),
        job("compute", 90, ranks=3),
        Step("selftest", selftest, 60, started="Testing", expected=": passed"),
        job("graphs", 90),
        job("compiled", 150),
        pytest("tests", 120, *(cases if rehearse else ["-m", "gpu"]), *gpu_test_files()),
        on_ranks("endings", 180, "gpu_endings", device, nccl),
        job("nccl", 60, table="collectives"),
        job("three-ranks", 60, ranks=3),
        job("recovery", 60),
        on_ranks("streams", 40, "gpu_jobs", "streams", device, "gloo"),
        Step("bandwidth", bandwidth, 60, started="Timing", quoted=True, alone=True),
        replace(training, alone=True),
        Step("compute-cost", compute_cost, 70, started="Timing", quoted=True, alone=True),
        job("layouts", 120),
        job("trainers", 120),
        job("deepspeed", 150),
        job("megatron", 90),
        *(job(f"catalogue-{n}", 180, table="catalogue", ranks=n) for n in (2, 3, 4)),
        job("nccl-device-id", 60, "--device-id", table="collectives"),
        on_ranks("fault", 40, "gpu_jobs", "fault", device, "gloo"),
        job("nccl-fault", 40, "--device-id", table="fault"),
        Step("run", launched, 40, "ddpwatch: watching", "(?s)DIVERGED.*hyperparameters", ranks=2),
        Step("example", example, 50, started="ddpwatch: watching", ranks=2, expected=found),
        Step("machine-code", python("benchmarks/sass.py"), 50, started="Compiling", quoted=True),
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
        "DDPWATCH_SCRAPE_WAIT": "0",
        "CUDAARCHS": f"{major}{minor}-real",
        "PIP_NO_INDEX": "1",
        "HF_HUB_OFFLINE": "1",
        # Each connection to the store asks DNS. This bounds the wait without a private network.
        "RES_OPTIONS": "timeout:1 attempts:1",
        **({"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"} if rehearse else {}),
    }


def parse_arguments() -> argparse.Namespace:
    names = [step.name for step in steps(rehearse=True)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="go through the steps on the CPU")
    parser.add_argument("--log", metavar="FILE", default=os.devnull, help="keep all output here")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for all steps")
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


def tables_in(output: str) -> list[str]:
    """Returns the Markdown tables with their titles, without the log lines between their rows."""
    lines = re.findall(r"^(?:### .*|\| .* \|)$", output, re.MULTILINE)
    return [f"\n{line}\n" if line.startswith("#") else line for line in lines]


def main() -> int:
    arguments = parse_arguments()
    enter_private_network()
    chosen = [step for step in steps(arguments.rehearse) if step.name in (BUILD, *arguments.only)]
    gpus = 0 if arguments.rehearse else torch.cuda.device_count()
    slowdown, rows, quotes = REHEARSAL_SLOWDOWN if arguments.rehearse else 1, [], []
    chosen = [replace(step, seconds=step.seconds * slowdown) for step in chosen]
    width = max(1, min(len(os.sched_getaffinity(0)) // 3, MOST_AT_ONCE))
    with tempfile.TemporaryDirectory() as name, open(arguments.log, "w") as log:
        copy_checkout(folder := Path(name))
        variables = environment(folder, arguments.rehearse)
        for step, outcome, output, seconds in run_all(
            chosen,
            lambda step, seconds: run(step, folder, variables, seconds, gpus),
            arguments.seconds * slowdown,
            width,
        ):
            rows.append([step.name, outcome, f"{seconds:.0f}"])
            print(f"=== {step.name}: {outcome}\n{output}", file=log, flush=True)
            print(f"{step.name}: {outcome}", flush=True)
            if not outcome.startswith((PASSED, SKIPPED)):
                print(*output.splitlines()[-30:], sep="\n", flush=True)
            if step.quoted:
                quotes += tables_in(output)
    where = (
        torch.cuda.get_device_name() if gpus else "a CPU rehearsal, which shows nothing of a GPU"
    )
    print(*quotes, sep="\n")
    print_table(f"torch {torch.__version__}, {where}", ["Step", "Outcome", "Seconds"], rows)
    return 0 if all(outcome.startswith((PASSED, SKIPPED)) for _, outcome, _ in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
