"""An HTTP server that a client cannot block or exhaust, and that a forked child lets go of.

prometheus_client's own has no timeout, no limit on threads, and asks DNS for its name at start.
"""

import contextlib
import ipaddress
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

MAX_CONNECTIONS = 16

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
        """In a forked child: closes its copies, without the shutdown that would hit the parent."""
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
        """A client's broken connection is not worth a traceback in the job's log."""
