"""Exports one monitor's metrics, from attach to exit."""

import dataclasses
import errno
import os
import threading
import time
from concurrent.futures import Future

from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.options import Options
from ddpwatch.core.task_thread import TaskThread
from ddpwatch.core.text import printable
from ddpwatch.outputs.metrics import server, targets
from ddpwatch.outputs.metrics.server import IncidentState, incident_state_of
from ddpwatch.outputs.metrics.targets import ROUTINE_SECONDS, URGENT_SECONDS, Publisher
from ddpwatch.outputs.state import MonitorState, ReadState

FIRST_SCRAPE_SECONDS = 1.5
"""The wait for a first scrape on loopback, where most users have no Prometheus."""
CLOSE_SECONDS = 1.7


class Exporter:
    """Serves, pushes and writes the metrics. It never raises, and does nothing after a fork."""

    def __init__(
        self, options: Options, run: str, read: ReadState, diagnostics: Diagnostics
    ) -> None:
        self.url: str | None = None
        self._read = read
        self._diagnostics = diagnostics
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._incident_state: IncidentState = (0, False)
        self._publishers: list[Publisher] = []
        self._monitor = server.register(self._state, diagnostics)
        if options.port is not None and options.address is not None:
            self._serve(options.address, options.port)
        labels = {"run": run, **self._monitor.labels}
        for make, where in (
            (targets.pushgateway, options.pushgateway),
            (targets.textfile, options.textfile),
        ):
            if where is not None:
                with diagnostics.guard(Stage.OUTPUT, f"cannot start the {make.__name__} output"):
                    target = make(where, labels)
                    self._publishers.append(Publisher(target, self._state, diagnostics))

    def describe(self) -> str:
        """Returns where the metrics go, for the line that is logged at attach."""
        places = [publisher.target.description for publisher in self._publishers]
        if endpoint := self._monitor.endpoint:
            hint = ' (loopback only; address="0.0.0.0" opens it)' * endpoint.server.loopback
            places.insert(0, f"at {endpoint.server.url}{hint}")
        if not places:
            return "no metrics served"
        label = f' with monitor="{self._monitor.number}"' if self._monitor.labels else ""
        return f"metrics{label} {', '.join(places)}"

    def changed(self) -> None:
        """Asks for the new state to be sent. Call it after every verdict. It never blocks."""
        if not self._publishers or not self._is_open():
            return
        with self._diagnostics.guard(Stage.OUTPUT):
            incident_state = incident_state_of(self._read())
            pause = ROUTINE_SECONDS if incident_state == self._incident_state else URGENT_SECONDS
            self._incident_state = incident_state
            for publisher in self._publishers:
                publisher.request(pause)

    def start_delivery(self, seconds: float) -> Future[None]:
        """Runs `deliver` on a thread of its own."""
        thread = TaskThread()
        with self._diagnostics.guard(Stage.OUTPUT):
            thread.start("ddpwatch-alert")
        delivery = thread.submit(lambda: self.deliver(seconds))
        thread.stop(0)
        return delivery

    def deliver(self, seconds: float) -> None:
        """Gives the present state at most `seconds` to get out, before a raise ends the job."""
        if not self._is_open():
            return
        with self._diagnostics.guard(Stage.OUTPUT):
            start = time.monotonic()
            deadline = start + seconds
            incident_state = incident_state_of(self._read())
            attempts = [(publisher, publisher.request(0.0)) for publisher in self._publishers]
            push_deadline = min(deadline, start + targets.PUSH_TIMEOUT)
            stored = [publisher.wait(attempt, push_deadline) for publisher, attempt in attempts]
            endpoint, scrapes = self._monitor.endpoint, self._monitor.scrapes
            if endpoint is None or (any(stored) and not scrapes.was_scraped()):
                return
            if endpoint.server.loopback and not scrapes.was_scraped():
                scrapes.wait(incident_state, min(deadline, start + FIRST_SCRAPE_SECONDS))
            elif not scrapes.wait(incident_state, deadline) and seconds > 0:
                self._diagnostics.once(
                    "unscraped",
                    f"nobody scraped {self.url} within {seconds:g} s, so no alert may fire; "
                    "raise scrape_wait= above the scrape interval, or set pushgateway=",
                )

    def close(self) -> None:
        """Sends the last state and leaves the endpoint, within two seconds."""
        if not self._is_open() or not self._closing.acquire(blocking=False):
            return
        deadline = time.monotonic() + CLOSE_SECONDS
        with self._diagnostics.guard(Stage.OUTPUT):
            try:
                for publisher in self._publishers:
                    publisher.request_last()
                for publisher in self._publishers:
                    publisher.join(deadline)
                if self._monitor.scrapes.was_scraped() and (state := self._read()).faults:
                    self._monitor.scrapes.wait(incident_state_of(state), deadline)
            finally:
                self.url = None
                server.unregister(self._monitor)

    def _is_open(self) -> bool:
        return os.getpid() == self._pid and not self._closing.locked()

    def _state(self) -> MonitorState:
        state = self._read()
        return dataclasses.replace(state, running=False) if self._closing.locked() else state

    def _serve(self, address: str, port: int) -> None:
        try:
            server.serve(self._monitor, address, port)
        except Exception as error:
            taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            fix = (
                "the port is in use; choose another with port= or DDPWATCH_PORT"
                if taken
                else "address= must be an address of this host, and port= one that you may bind"
            )
            what = f"cannot serve metrics on {printable(address)} port {port}: {fix}"
            self._diagnostics.fault(Stage.OUTPUT, error, what)
        if self._monitor.endpoint:
            self.url = self._monitor.endpoint.server.url
