"""One job across two network namespaces, each with its own host name."""

import contextlib
import os
import secrets
import shutil
import subprocess

import pytest

from tests.network import PATIENCE
from tests.ranks import start_python

JOB = """
import ctypes, os, socket, sys, torch.distributed as dist, ddpwatch
from tests import network
from tests.training import flip, train, wrapped
network.enter(os.open(f"/var/run/netns/{sys.argv[1]}", os.O_RDONLY))
if ctypes.CDLL(None).unshare(0x04000000):  # CLONE_NEWUTS: a host name of its own.
    sys.exit("cannot make a UTS namespace")
socket.sethostname(sys.argv[2])
dist.init_process_group("gloo")
model, optimizer = wrapped()
monitor = ddpwatch.attach(model, optimizer, every=2, port=9437, address="0.0.0.0")
train(model, optimizer, 5)
if dist.get_rank():
    flip(model.module[0].weight, (1, 2))
train(model, optimizer, 1)
monitor.flush()
if dist.get_rank():
    metrics = network.scrape("http://192.0.2.1:9437/metrics")
    print(f"seen: {monitor.first_divergence.step} {metrics.value('diverged')}\\n", end="")
dist.barrier()
"""


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"ddpwatch-{secrets.token_hex(4)}" for _ in range(2)]
    with contextlib.ExitStack() as cleanup:
        if os.geteuid() or not shutil.which("ip"):
            pytest.skip("needs root and iproute2")
        try:
            for name in names:
                _ip("netns", "add", name)
                cleanup.callback(_ip, "netns", "delete", name)
        except subprocess.CalledProcessError:
            pytest.skip("may not make network namespaces")
        _ip(
            "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1]
        )
        for number, name in enumerate(names, 1):
            _ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                _ip("-n", name, "link", "set", link, "up")
        yield names


def test_report_names_both_hosts_and_metrics_cross_the_wire(hosts, tmp_path):
    job = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": 29500, "WORLD_SIZE": 2}
    script, ranks = tmp_path / "job.py", []
    script.write_text(JOB)
    logs = [tmp_path / name for name in ("east", "west")]
    for rank, (host, log) in enumerate(zip(hosts, logs, strict=True)):
        variables = job | {"RANK": rank, "GLOO_SOCKET_IFNAME": "wire"}
        ranks.append(start_python(script, host, log.name, folder=tmp_path, log=log, **variables))
    for rank in ranks:
        rank.join(PATIENCE)
        rank.kill()
    east, west = (log.read_text() for log in logs)
    assert [rank.exitcode for rank in ranks] == [0, 0], east + west
    assert "rank 1 (west) against rank 0 (east)" in east
    assert "seen: 6 1.0\n" in west
