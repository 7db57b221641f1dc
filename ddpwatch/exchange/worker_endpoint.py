"""A worker's end of the store."""

from collections.abc import Iterator
from dataclasses import replace

from ddpwatch.core import codec
from ddpwatch.core.context import MonitorContext
from ddpwatch.core.diagnostics import Stage
from ddpwatch.core.ending import RankEnding
from ddpwatch.core.records import CheckSummary, RankInfo
from ddpwatch.exchange import commit, keys, wire
from ddpwatch.exchange.messages import (
    MALFORMED,
    CoordinatorMessage,
    DetailMessage,
    DetailRequest,
    DigestMessage,
    EndingMessage,
    RankInfoMessage,
    WorkerMessage,
)
from ddpwatch.transport.rendezvous import RendezvousGuest
from ddpwatch.transport.store import StoreClient

_MAX_ATTEMPTS = 8


class WorkerEndpoint:
    """Registers by the rendezvous, writes one rank's messages and reads the coordinator's."""

    def __init__(self, context: MonitorContext, store: StoreClient, ordinal: int) -> None:
        self.registered = False
        self.register_attempts = 0
        self.info: RankInfo | None = None
        """The last that was sent."""
        self.own_details: dict[DetailRequest, bytearray] | None = None
        """On rank 0, where the coordinator takes them from. They may be large."""
        self._store, self._rank, self._diagnostics = store, context.world.rank, context.diagnostics
        self._guest = RendezvousGuest(store, keys.lobby(ordinal, self._rank), self._rank)
        self._keys = keys.RunKeys("")
        self._next_request = 0.0
        self._version = 0
        self._number = 0
        self._seen = b""

    def register(self, now: float) -> bool:
        """Asks for the key prefix, or looks for the answer. Returns whether it has come."""
        if self.register_attempts and (prefix := self._guest.take_reply()):
            self._keys, self.registered = keys.RunKeys(prefix), True
        elif self.register_attempts < _MAX_ATTEMPTS and now >= self._next_request:
            # The coordinator of an earlier process group may have taken the last request.
            self._guest.ask()
            self._next_request = now + 2.0**self.register_attempts
            self.register_attempts += 1
        return self.registered

    def send_digests(
        self, info: RankInfo, summary: CheckSummary, *, after_gap: bool, waiting: bool
    ) -> None:
        version, frames = self._version, b""
        if info != self.info:
            version = (version + 1) % wire.VERSIONS
            frames = wire.frame(RankInfoMessage(self._rank, version, info))
        frames += wire.frame(DigestMessage(self._rank, version, summary, after_gap, waiting))
        self._store.append(self._keys.inbox(self._rank), frames)
        self.info, self._version = info, version

    def send(self, message: WorkerMessage) -> None:
        self._store.append(self._keys.inbox(self._rank), wire.frame(message))

    def send_detail(self, request: DetailRequest, detail: bytearray | None) -> None:
        key = self._keys.detail(self._rank, request.step, request.key)
        parts = 0
        if detail and self.own_details is not None:
            self.own_details[request] = detail
        elif detail:
            parts = self._store.put_parts(key, detail)
        self.send(DetailMessage(self._rank, request.step, request.key, parts))

    def send_ending(self, ending: RankEnding) -> None:
        key, records = self._keys.ending(self._rank), ending.records
        parts = self._store.put_parts(key, codec.encode(records)) if records else 0
        self.send(EndingMessage(replace(ending, records=None), parts))

    def try_abort(self, step: int) -> bool:
        """Whether this rank may go on without the verdict on its check."""
        return commit.abort(self._store, self._keys.commit, step)

    def receive(self) -> Iterator[CoordinatorMessage]:
        """Those that are new, in order. One store call if there is at most one."""
        data = self._store.peek(self._keys.latest)
        if data == self._seen:
            return
        latest = self._decode(data)
        if latest is not None and latest.number > self._number:
            first = max(self._number + 1, latest.number - keys.KEPT_MESSAGES + 1)
            missed = first > self._number + 1
            for number in range(first, latest.number):
                message = self._decode(self._store.peek(self._keys.message(number)))
                self._number = number
                if message is not None and message.number == number:
                    yield message
                else:
                    missed = True
            if missed and (recap := self._decode(self._store.peek(self._keys.recap))):
                yield recap
            self._number = latest.number
            yield latest
        self._seen = data

    def _decode(self, data: bytes) -> CoordinatorMessage | None:
        try:
            return codec.decode(CoordinatorMessage, data) if data else None
        except ValueError as error:
            self._diagnostics.fault(Stage.EXCHANGE, error, MALFORMED)
            return None
