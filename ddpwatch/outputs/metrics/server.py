"""Serves the metrics of a process's monitors over HTTP, and notes what scrapers have seen.

A client cannot block or exhaust this server, and a forked child lets go of its port.
prometheus_client's own has no timeout, no limit on threads, and asks DNS for its name at start.
"""

import contextlib
import ipaddress
import itertools
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.outputs.metrics.catalogue import registry_of
from ddpwatch.outputs.state import MonitorState, ReadState

MAX_CONNECTIONS = 16
_FORGET_SECONDS = 600.0

IncidentState = tuple[int, bool]
Scrape = Callable[[bool], tuple[CollectorRegistry, Callable[[], None]]]
"""Takes whether the client is a Prometheus; gives the metrics and what to call once it has them."""


class _Handler(MetricsHandler):
    """Answers one scrape."""

    server: "Server"
    timeout = 10.0

    def do_GET(self) -> None:
        if self.path.partition("?")[0].rstrip("/") not in ("", "/metrics"):
            self.send_error(404, "ddpwatch serves /metrics")
            return
        prometheus = "X-Prometheus-Scrape-Timeout-Seconds" in self.headers
        try:
            self.registry, received = self.server.scrape(prometheus)
        except Exception:  # Already logged. An empty 200 would pass for health.
            self.send_error(500, "ddpwatch could not read its state; see the job's log")
            return
        super().do_GET()
        # The write only filled a buffer. A client that has read it all hangs up; one that
        # gave up resets the connection, and a stalled one times out.
        self.connection.shutdown(socket.SHUT_WR)
        if not self.connection.recv(1) and self.connection in self.server.connections:
            received()

    def log_error(self, format: str, *args: Any) -> None:
        # The base class catches timeouts, and tells of them only here.
        if args and isinstance(args[0], TimeoutError):
            self.server.stalled(self.client_address[0])


class Server(socketserver.ThreadingTCPServer):
    """Serves /metrics to a bounded number of clients."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64
    timeout = 1.0

    def __init__(
        self, address: str, port: int, scrape: Scrape, stalled: Callable[[str], None]
    ) -> None:
        """`stalled` is told the address of each client that is cut off."""
        found = socket.getaddrinfo(address.strip("[]"), port, type=socket.SOCK_STREAM)
        # "localhost" may have both families, and scrape configs mostly name 127.0.0.1.
        self.address_family, *_, where = min(found, key=lambda info: info[0] != socket.AF_INET)
        self.scrape = scrape
        self.stalled = stalled
        self.connections: dict[socket.socket, str] = {}
        self._open = True
        super().__init__(where, _Handler)  # type: ignore[arg-type]
        host, self.port = self.socket.getsockname()[:2]
        bound = ipaddress.ip_address(host)
        self.loopback = bound.is_loopback
        if bound.is_unspecified:
            host = socket.gethostname()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/metrics"
        self._thread = threading.Thread(target=self._serve, name="ddpwatch-http", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self.socket.close()
            raise

    def close(self) -> None:
        self._open = False
        # On Linux this wakes the thread, and frees the port even if a child still holds it.
        for each in (self.socket, *self.connections.copy()):
            self._drop(each)
        self._thread.join(0.1)
        self.socket.close()

    def disown(self) -> None:
        """Closes a forked child's sockets, without the shutdown that would hit the parent."""
        for each in (self.socket, *self.connections):
            with contextlib.suppress(OSError):
                os.close(each.detach())

    def _serve(self) -> None:
        while self._open:
            with contextlib.suppress(OSError, ValueError):  # Closed by another thread.
                self.handle_request()

    def _drop(self, connection: socket.socket) -> None:
        self.connections.pop(connection, None)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            if self._open:  # Out of descriptors, say; spinning would take the GIL from training.
                time.sleep(0.2)
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        # The oldest makes room, so that stalled clients cannot lock Prometheus out.
        for connection, client in list(self.connections.copy().items())[: 1 - MAX_CONNECTIONS]:
            self._drop(connection)
            self.stalled(client)
        self.connections[request] = client_address[0]
        try:
            super().process_request(request, client_address)
        except RuntimeError:  # Python 3.12 starts no thread at exit, when the last scrape comes.
            self.process_request_thread(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self.connections.pop(request, None)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Does nothing: a client's broken connection is not worth a traceback in the job's log."""


def incident_state_of(state: MonitorState) -> IncidentState:
    """Returns a value that changes when an incident opens or closes, which is urgent to export."""
    return state.faults, bool(state.incident or state.non_finite or state.failed_resume)


class ScrapeTracker:
    """Tracks what scrapers have seen. Once a Prometheus has come, a probe or curl is ignored."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._visits: dict[bool, float] = {}
        self._told: dict[bool, IncidentState] = {}

    def arrived(self, prometheus: bool) -> None:
        with self._changed:
            self._visits[prometheus] = time.monotonic()

    def received(self, prometheus: bool, scraped: IncidentState) -> None:
        with self._changed:
            self._told[prometheus] = scraped
            self._changed.notify_all()

    def was_scraped(self) -> bool:
        with self._changed:
            return self._recent(True) or self._recent(False)

    def wait(self, wanted: IncidentState, deadline: float) -> bool:
        """Returns whether a scraper had `wanted`, or a later one, by `deadline`."""

        def delivered() -> bool:
            told = self._told.get(self._recent(True))
            return told is not None and (told == wanted or told[0] >= max(wanted[0], 1))

        with self._changed:
            return self._changed.wait_for(delivered, deadline - time.monotonic())

    def _recent(self, prometheus: bool) -> bool:
        visit = self._visits.get(prometheus)
        return visit is not None and time.monotonic() - visit < _FORGET_SECONDS


@dataclass(eq=False)
class ExportedMonitor:
    """A monitor whose metrics this process exports."""

    number: int
    read: ReadState
    diagnostics: Diagnostics
    scrapes: ScrapeTracker = field(default_factory=ScrapeTracker)
    endpoint: "Endpoint | None" = None

    @property
    def labels(self) -> dict[str, str]:
        return {"monitor": str(self.number)} if self.number > 1 else {}


class Endpoint:
    """One HTTP server, which several monitors may share."""

    def __init__(self, address: str, port: int) -> None:
        self.address = address
        self.server = Server(address, port, self._scrape, self._stalled)

    def _served(self) -> list[ExportedMonitor]:
        return [monitor for monitor in _monitors.copy() if monitor.endpoint is self]

    def _stalled(self, client: str) -> None:
        # Not counted as an error: it is the client's fault, and a port scan must page nobody.
        for monitor in self._served()[:1]:
            monitor.diagnostics.once(
                "stalled scraper",
                f"a client at {client} stalled on {self.server.url} and was cut off; "
                "other scrapes and training go on",
            )

    def _scrape(self, prometheus: bool) -> tuple[CollectorRegistry, Callable[[], None]]:
        monitors = self._served()
        try:
            states = [(monitor, monitor.read()) for monitor in monitors]
            registry = registry_of([(monitor.labels, state) for monitor, state in states])
        except Exception as error:
            for monitor in monitors:
                monitor.diagnostics.fault(Stage.OUTPUT, error, "could not answer a scrape")
            raise
        for monitor in monitors:
            monitor.scrapes.arrived(prometheus)

        def received() -> None:
            for monitor, state in states:
                monitor.scrapes.received(prometheus, incident_state_of(state))

        return registry, received


_lock = threading.RLock()
_monitors: list[ExportedMonitor] = []


def _endpoints() -> list[Endpoint]:
    return [monitor.endpoint for monitor in _monitors if monitor.endpoint]


def register(read: ReadState, diagnostics: Diagnostics) -> ExportedMonitor:
    with _lock:
        taken = {monitor.number for monitor in _monitors}
        number = next(n for n in itertools.count(1) if n not in taken)
        _monitors.append(monitor := ExportedMonitor(number, read, diagnostics))
        return monitor


def serve(monitor: ExportedMonitor, address: str, port: int) -> None:
    """Joins this process's server on that address and port, or starts it. Port 0 is any."""
    with _lock:
        for endpoint in _endpoints():
            if endpoint.address == address and port in (0, endpoint.server.port):
                monitor.endpoint = endpoint
                return
        monitor.endpoint = Endpoint(address, port)


def unregister(monitor: ExportedMonitor) -> None:
    with _lock:
        _monitors.remove(monitor)
        if monitor.endpoint and monitor.endpoint not in _endpoints():
            monitor.endpoint.server.close()


def _forget_in_child() -> None:
    """Lets go of the port, which a DataLoader worker would keep after the job has died."""
    global _lock
    _lock = threading.RLock()
    for endpoint in set(_endpoints()):
        endpoint.server.disown()
    _monitors.clear()


os.register_at_fork(after_in_child=_forget_in_child)
