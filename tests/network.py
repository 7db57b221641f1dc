"""Loopback only: a private network, free ports, HTTP and polling."""

import contextlib
import ctypes
import fcntl
import os
import secrets
import socket
import struct
import sys
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 120.0
"""Never reached by a passing test, however busy the machine."""

AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_given: set[int] = set()


@contextlib.contextmanager
def private():
    """Moves this thread, and so all that it starts, into an empty network, if it may.

    There, TCPStore's reverse look-ups reach no DNS server, and no other test can take a port.
    """
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        # Leave only if the way back is open.
        if libc.setns(home.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNET):
            yield
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            if libc.setns(home.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def current() -> int | None:
    """Opens this thread's network for `enter`. Returns None where there are no namespaces."""
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY) if sys.platform == "linux" else None


def enter(descriptor: int) -> None:
    """Moves this thread into the network that `current` opened, unless it is there already."""
    if os.path.samestat(os.fstat(descriptor), os.stat("/proc/thread-self/ns/net")):
        return
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def can_bind(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def free_port() -> int:
    """Below the ephemeral range, so that no outgoing connection takes it in the meantime."""
    while True:
        port = 12_000 + secrets.randbelow(16_000)
        if port not in _given and can_bind(port):
            _given.add(port)
            return port


def until(condition, what: str):
    """Returns the condition's first true value. A server that is not up yet counts as false."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise AssertionError(f"gave up waiting for {what}")


def fetch(url: str, headers=None, data: bytes | None = None) -> str:
    with _opener.open(urllib.request.Request(url, data, headers or {}), timeout=PATIENCE) as reply:
        return reply.read().decode()


class Samples:
    """Metrics in Prometheus's text format, looked up by name without the prefix."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.all = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def named(self, name: str, **labels: str) -> list:
        return [
            sample
            for sample in self.all
            if sample.name == f"ddpwatch_{name}"
            and all(sample.labels.get(key, "") == value for key, value in labels.items())
        ]

    def value(self, name: str, **labels: str) -> float | None:
        found = self.named(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


def scrape(url: str, headers=None) -> Samples:
    return Samples(fetch(url, headers))
