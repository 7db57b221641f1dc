"""Runs the shell loop and the scripts of docs/recovery.md as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

from ddpwatch.cli import main
from tests import network
from tests.ranks import ROOT, environment

PAGE = (ROOT / "docs" / "recovery.md").read_text()
(LOOP,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
TRAINER, OWN_LOOP, ASYNCHRONOUS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

_TORCHRUN = """torchrun() {
    echo "${!#}" >> launches
    command torchrun --master-addr 127.0.0.1 --master-port %d "$@"
}
"""


def run_loop(folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with network.private():
        return subprocess.run(
            ["bash", "-c", _TORCHRUN % network.free_port() + LOOP],
            cwd=folder,
            env=environment(PATH=path, HF_HUB_OFFLINE=1, ACCELERATE_USE_CPU=1),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=5 * network.PATIENCE,
        )


def requeued(folder, script, job, *, disturbed):
    """Returns the checkpoint that each launch was given, and the whole log."""
    folder.mkdir()
    (folder / "train.py").write_text(script)
    (folder / "my_job.py").write_text(f"from tests.recovery.{job} import *")
    if disturbed:
        (folder / "disturbed").touch()
    done = run_loop(folder)
    print(done.stdout)
    assert done.returncode == 0
    return (folder / "launches").read_text().splitlines(), done.stdout


def assert_recovers(folder, script, job, name):
    """The job meets a fault in step 5, a kill as it saves step 8, and a damaged step 10."""
    launches, log = requeued(folder / "disturbed", script, job, disturbed=True)
    assert launches == ["", f"out/{name}-4", f"out/{name}-6", f"out/{name}-8"]
    assert f"passed over out/{name}-8: it has no manifest" in log
    assert f"passed over out/{name}-10: " in log
    assert log.count("every rank holds") == 3 and "training goes on" not in log
    assert requeued(folder / "calm", script, job, disturbed=False)[0] == [""]
    ends = (str(folder / run / "out" / f"{name}-12") for run in ("disturbed", "calm"))
    assert main(["diff", *ends, "--all"]) == 0
    return log
