"""The coordinator's end of the store."""

import dataclasses
from collections import deque
from collections.abc import Iterator

from ddpwatch.core import codec
from ddpwatch.core.context import MonitorContext
from ddpwatch.core.detail import Detail
from ddpwatch.core.diagnostics import Stage
from ddpwatch.core.ending import EndingRecords, RankEnding
from ddpwatch.core.report import Status
from ddpwatch.exchange import commit, keys, wire
from ddpwatch.exchange.coordinator.coordinator import Input
from ddpwatch.exchange.coordinator.details import ReceivedDetail
from ddpwatch.exchange.messages import (
    MALFORMED,
    Activity,
    CoordinatorMessage,
    DetailMessage,
    DetailRequest,
    EndingMessage,
    PositionMessage,
)
from ddpwatch.transport.rendezvous import RendezvousHost
from ddpwatch.transport.store import StoreClient


class CoordinatorEndpoint:
    """Hosts the rendezvous, reads the workers' messages and writes the coordinator's."""

    def __init__(self, context: MonitorContext, store: StoreClient, ordinal: int) -> None:
        self._store, self._ordinal, self._diagnostics = store, ordinal, context.diagnostics
        self._host = RendezvousHost(store, random_bytes=4)
        self._keys = keys.RunKeys(self._host.prefix)
        self._ranks = range(context.world.size)
        size = keys.RANKS_PER_INBOX
        self._inboxes = self._unregistered = [
            self._ranks[r : r + size] for r in self._ranks[::size]
        ]
        self.own_details: dict[DetailRequest, bytearray] = {}
        self._registered: set[int] = set()
        self._exited = {0}
        self._number = 0
        self._unsent: deque[tuple[int, bytes]] = deque(maxlen=keys.KEPT_MESSAGES)
        self._recap = self._stored_recap = CoordinatorMessage()

    @property
    def all_exited(self) -> bool:
        """Whether every other rank that registered has said that it polls no more."""
        return self._registered <= self._exited

    def register_workers(self) -> bool:
        """Answers their rendezvous requests. Returns whether there were any."""
        self._unregistered = [
            ranks for ranks in self._unregistered if not self._registered.issuperset(ranks)
        ]
        # A rank that has registered and asks again means the coordinator of a later process group.
        lobbies = (keys.lobby(self._ordinal, ranks[0]) for ranks in self._unregistered)
        return sum(self._host.answer(lobby, skipped=self._registered) for lobby in lobbies) > 0

    def receive(self) -> Iterator[Input]:
        for ranks in self._inboxes:
            for message in wire.unframe(self._store.drain(self._keys.inbox(ranks[0]))):
                if isinstance(message, ValueError):
                    self._diagnostics.fault(Stage.EXCHANGE, message, MALFORMED)
                elif message.rank not in self._ranks:
                    self._diagnostics.fault(Stage.EXCHANGE, ValueError("no such rank"), MALFORMED)
                elif isinstance(message, DetailMessage):
                    yield self._read_detail(message)
                elif isinstance(message, EndingMessage):
                    yield self._read_ending(message)
                else:
                    self._registered.add(message.rank)
                    if isinstance(message, PositionMessage) and message.activity is Activity.EXITED:
                        self._exited.add(message.rank)
                    yield message

    def commit(self, steps: range) -> bool:
        return commit.commit(self._store, self._keys.commit, steps[0], steps[-1])

    def send(self, message: CoordinatorMessage) -> None:
        """Queues it for `write_queued`, so that it is not lost while the store is down."""
        self._number += 1
        numbered = dataclasses.replace(message, number=self._number)
        self._unsent.append((self._number, codec.encode(numbered)))
        if message.auto_ignored:
            self._recap = dataclasses.replace(self._recap, auto_ignored=message.auto_ignored)
        if message.verdict and (report := message.verdict.report).status is Status.DIVERGED:
            first = self._recap.first_divergence
            if first is None or report.step < first.step:
                self._recap = dataclasses.replace(self._recap, first_divergence=report)

    def write_queued(self) -> bool:
        """Returns whether there was anything to write."""
        if not self._unsent:
            return False
        if self._recap is not self._stored_recap:
            self._store.put(self._keys.recap, codec.encode(self._recap))
            self._stored_recap = self._recap
        for number, data in self._unsent:
            self._store.put(self._keys.message(number), data)
        self._store.put(self._keys.latest, self._unsent[-1][1])
        self._unsent.clear()
        return True

    def clear(self) -> None:
        """Leaves only the closing message. Call when no rank will read the others."""
        for number in range(min(self._number + 1, keys.KEPT_MESSAGES)):
            self._store.delete(self._keys.message(number))
        for key in (self._keys.recap, self._keys.commit):
            self._store.delete(key)

    def _read_ending(self, message: EndingMessage) -> RankEnding:
        records = None
        try:
            if data := self._store.take_parts(self._keys.ending(message.rank), message.parts):
                records = codec.decode(EndingRecords, bytes(data))
        except ValueError as error:
            self._diagnostics.fault(Stage.EXCHANGE, error, MALFORMED)
        return dataclasses.replace(message.ending, records=records)

    def _read_detail(self, message: DetailMessage) -> ReceivedDetail:
        request, detail = DetailRequest(message.rank, message.step, message.key), None
        key = self._keys.detail(message.rank, message.step, message.key)
        try:
            own = self.own_details.pop(request, None)
            if own or message.parts:
                detail = Detail(own or self._store.take_parts(key, message.parts))
        except ValueError as error:
            self._diagnostics.fault(Stage.EXCHANGE, error, MALFORMED)
        return ReceivedDetail(request, detail)
