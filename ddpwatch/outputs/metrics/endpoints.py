"""What the monitors of one process share: their numbers and their servers."""

import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry

from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.outputs.metrics.registry import registry_of
from ddpwatch.outputs.metrics.scrapes import ScrapeTracker, incident_state_of
from ddpwatch.outputs.metrics.server import Server
from ddpwatch.outputs.state import ReadState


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


def leave(monitor: ExportedMonitor) -> None:
    with _lock:
        _monitors.remove(monitor)
        if monitor.endpoint and monitor.endpoint not in _endpoints():
            monitor.endpoint.server.close()


def _forget_in_child() -> None:
    """A DataLoader worker would otherwise keep the port after the job has died."""
    global _lock
    _lock = threading.RLock()
    for endpoint in set(_endpoints()):
        endpoint.server.disown()
    _monitors.clear()


os.register_at_fork(after_in_child=_forget_in_child)
