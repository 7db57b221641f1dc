"""One monitor's metrics, from attach to exit."""

import dataclasses
import errno
import os
import threading
import time
from collections.abc import Callable

from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.options import Options
from ddpwatch.core.text import printable
from ddpwatch.outputs.metrics import endpoints, targets
from ddpwatch.outputs.metrics.publisher import ROUTINE_SECONDS, URGENT_SECONDS, Publisher
from ddpwatch.outputs.metrics.scrapes import News, news_of
from ddpwatch.outputs.state import State

UNHEARD_SECONDS = 1.5
"""The wait for a first scrape on loopback, where most users have no Prometheus."""
CLOSE_SECONDS = 1.7


class Exporter:
    """No method raises: faults go to the journal. In a forked child, every method does nothing."""

    def __init__(self, options: Options, read: Callable[[], State], journal: Journal) -> None:
        self.url: str | None = None
        self._read = read
        self._journal = journal
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._news: News = (0, False)
        self._publishers: list[Publisher] = []
        self._member = endpoints.enrol(self._state, journal)
        if options.port is not None:
            self._serve(options.address, options.port)
        labels = {"run": targets.run_name(), **self._member.labels}
        for make, where in (
            (targets.pushgateway, options.pushgateway),
            (targets.textfile, options.textfile),
        ):
            if where is not None:
                with journal.guard(Stage.OUTPUT, f"cannot start the {make.__name__} output"):
                    self._publishers.append(Publisher(make(where, labels), self._state, journal))

    def describe(self) -> str:
        """The tail of the line that is logged at attach."""
        places = [publisher.target.description for publisher in self._publishers]
        if endpoint := self._member.endpoint:
            hint = ' (loopback only; address="0.0.0.0" opens it)' * endpoint.server.loopback
            places.insert(0, f"at {endpoint.server.url}{hint}")
        if not places:
            return "no metrics served"
        label = f' with monitor="{self._member.number}"' if self._member.labels else ""
        return f"metrics{label} {', '.join(places)}"

    def changed(self) -> None:
        """Call after every verdict. Never blocks."""
        if not self._publishers or not self._live():
            return
        with self._journal.guard(Stage.OUTPUT):
            news = news_of(self._read())
            pause = ROUTINE_SECONDS if news == self._news else URGENT_SECONDS
            self._news = news
            for publisher in self._publishers:
                publisher.request(pause)

    def deliver(self, seconds: float) -> None:
        """Gives the present state at most `seconds` to get out, before a raise ends the job."""
        if not self._live():
            return
        with self._journal.guard(Stage.OUTPUT):
            start = time.monotonic()
            deadline = start + seconds
            news = news_of(self._read())
            attempts = [(publisher, publisher.request(0.0)) for publisher in self._publishers]
            push_deadline = min(deadline, start + targets.PUSH_TIMEOUT)
            stored = [publisher.wait(attempt, push_deadline) for publisher, attempt in attempts]
            endpoint, audience = self._member.endpoint, self._member.audience
            if endpoint is None or (any(stored) and not audience.known()):
                return
            if endpoint.server.loopback and not audience.known():
                audience.wait(news, min(deadline, start + UNHEARD_SECONDS))
            elif not audience.wait(news, deadline) and seconds > 0:
                self._journal.once(
                    "unscraped",
                    f"nobody scraped {self.url} within {seconds:g} s, so no alert may fire; "
                    "raise scrape_wait= above the scrape interval, or set pushgateway=",
                )

    def close(self) -> None:
        """Sends the last state and leaves the endpoint, within two seconds."""
        if not self._live() or not self._closing.acquire(blocking=False):
            return
        deadline = time.monotonic() + CLOSE_SECONDS
        with self._journal.guard(Stage.OUTPUT):
            try:
                for publisher in self._publishers:
                    publisher.request_last()
                for publisher in self._publishers:
                    publisher.join(deadline)
                if self._member.audience.known() and (state := self._read()).incidents:
                    self._member.audience.wait(news_of(state), deadline)
            finally:
                self.url = None
                endpoints.leave(self._member)

    def _live(self) -> bool:
        return os.getpid() == self._pid and not self._closing.locked()

    def _state(self) -> State:
        state = self._read()
        return dataclasses.replace(state, running=False) if self._closing.locked() else state

    def _serve(self, address: str, port: int) -> None:
        try:
            endpoints.serve(self._member, address, port)
        except Exception as error:
            taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            fix = (
                "the port is in use; choose another with port= or DDPWATCH_PORT"
                if taken
                else "address= must be an address of this host, and port= one that you may bind"
            )
            what = f"cannot serve metrics on {printable(address)} port {port}: {fix}"
            self._journal.fault(Stage.OUTPUT, error, what)
        if self._member.endpoint:
            self.url = self._member.endpoint.server.url
