"""An output that fails costs a real job one line, and changes neither its weights nor its exit."""

import contextlib
import os
import re
import signal
import socket

from tests.metrics.jobs import SCRIPT
from tests.network import AS_PROMETHEUS, Samples, can_bind, free_port, scrape, until


def complaints(job) -> list[str]:
    """What ddpwatch has logged, less the first and the closing line."""
    lines = re.findall("ddpwatch: (.*)", job.output)
    [greeting] = [line for line in lines if re.search("metrics (at|pushed|written|served)", line)]
    return [line for line in lines if line is not greeting and " went unchecked" not in line]


def faults_at(port: int) -> float:
    return scrape(f"http://127.0.0.1:{port}/metrics").value("errors_total", stage="output")


def steps_at(port: int) -> float:
    return scrape(f"http://127.0.0.1:{port}/metrics", AS_PROMETHEUS).value("steps_total")


def test_port_in_use(launch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        job = launch(port=port, textfile="job.prom")
        job.finishes_unharmed()
    [line] = complaints(job)
    assert line.startswith(f"cannot serve metrics on 127.0.0.1 port {port}: the port is in use")
    last = Samples((tmp_path / "job.prom").read_text())
    assert (last.value("errors_total", stage="output"), last.value("running")) == (1, 0)


def test_pushgateway_down(launch):
    port = free_port()
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        gateway = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        job = launch(port=port, pushgateway=gateway)
        job.until(lambda: faults_at(port), "the fault to be counted")
        job.finishes_unharmed()
    [line] = complaints(job)
    assert line.startswith(f"cannot push metrics to {gateway}, and will keep trying")


def test_unwritable_textfile(launch, tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    port, path = free_port(), tmp_path / "file" / "job.prom"
    job = launch(port=port, textfile=path)
    job.until(lambda: faults_at(port), "the fault to be counted")
    job.finishes_unharmed()
    [line] = complaints(job)
    assert line.startswith(f"cannot write metrics to {path}, and will keep trying")


def test_stalled_scraper(launch):
    port = free_port()
    job = launch(port=port)
    job.until(lambda: steps_at(port), "the first step")
    with contextlib.ExitStack() as stalled:
        for request in [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n"] * 10:
            stalled.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(request)
        before = steps_at(port)
        job.until(lambda: steps_at(port) > before + 5, "more steps")
        job.finishes_unharmed()
    [line] = complaints(job)
    assert line.startswith(f"a client at 127.0.0.1 stalled on http://127.0.0.1:{port}/metrics")


def test_forked_dataloader_workers(launch):
    port = free_port()
    job = launch(SCRIPT, "--workers=2", port=port)
    job.until(lambda: steps_at(port) > 25, "two sets of workers to come and go")
    job.finishes_unharmed()
    assert complaints(job) == []


def test_forked_dataloader_workers_do_not_keep_a_killed_jobs_port(launch):
    port = free_port()
    job = launch(SCRIPT, "--workers=2", port=port)
    job.until(lambda: steps_at(port), "the first step")
    job.tell("hold")
    held = job.until(lambda: re.search(r"rank 0 holds workers (\d+) (\d+)\n", job.output), "pids")
    for worker in held.groups():
        os.kill(int(worker), signal.SIGSTOP)  # Else they would soon follow their parent.
    assert not can_bind(port)
    job.processes[0].kill()
    assert until(lambda: can_bind(port), "the port")
