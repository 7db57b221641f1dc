"""What the monitors of one process share: their numbers and their servers."""

import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry

from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.outputs.metrics.registry import registry_of
from ddpwatch.outputs.metrics.scrapes import Audience, news_of
from ddpwatch.outputs.metrics.server import Server
from ddpwatch.outputs.state import State


@dataclass(eq=False)
class Member:
    number: int
    read: Callable[[], State]
    journal: Journal
    audience: Audience = field(default_factory=Audience)
    endpoint: "Endpoint | None" = None

    @property
    def labels(self) -> dict[str, str]:
        return {"monitor": str(self.number)} if self.number > 1 else {}


class Endpoint:
    def __init__(self, address: str, port: int) -> None:
        self.address = address
        self.server = Server(address, port, self._scrape, self._stalled)

    def _served(self) -> list[Member]:
        return [member for member in _members.copy() if member.endpoint is self]

    def _stalled(self, client: str) -> None:
        # Not counted as an error: it is the client's fault, and a port scan must page nobody.
        for member in self._served()[:1]:
            member.journal.once(
                "stalled scraper",
                f"a client at {client} stalled on {self.server.url} and was cut off; "
                "other scrapes and training go on",
            )

    def _scrape(self, prometheus: bool) -> tuple[CollectorRegistry, Callable[[], None]]:
        members = self._served()
        try:
            states = [(member, member.read()) for member in members]
            registry = registry_of([(member.labels, state) for member, state in states])
        except Exception as error:
            for member in members:
                member.journal.fault(Stage.OUTPUT, error, "could not answer a scrape")
            raise
        for member in members:
            member.audience.arrived(prometheus)

        def received() -> None:
            for member, state in states:
                member.audience.received(prometheus, news_of(state))

        return registry, received


_lock = threading.RLock()
_members: list[Member] = []


def _endpoints() -> list[Endpoint]:
    return [member.endpoint for member in _members if member.endpoint]


def enrol(read: Callable[[], State], journal: Journal) -> Member:
    with _lock:
        taken = {member.number for member in _members}
        member = Member(next(n for n in itertools.count(1) if n not in taken), read, journal)
        _members.append(member)
        return member


def serve(member: Member, address: str, port: int) -> None:
    """Joins this process's server on that address and port, or starts it. Port 0 is any."""
    with _lock:
        for endpoint in _endpoints():
            if endpoint.address == address and port in (0, endpoint.server.port):
                member.endpoint = endpoint
                return
        member.endpoint = Endpoint(address, port)


def leave(member: Member) -> None:
    with _lock:
        _members.remove(member)
        if member.endpoint and member.endpoint not in _endpoints():
            member.endpoint.server.close()


def _forget_in_child() -> None:
    """A DataLoader worker would otherwise keep the port after the job has died."""
    global _lock
    _lock = threading.RLock()
    for endpoint in set(_endpoints()):
        endpoint.server.disown()
    _members.clear()


os.register_at_fork(after_in_child=_forget_in_child)
