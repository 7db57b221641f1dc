"""One rank's end of the protocol."""

import secrets
from collections.abc import Iterator

from ddpwatch.core import codec
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.records import CheckSummary, Detail, RankInfo
from ddpwatch.exchange import commit, keys, wire
from ddpwatch.exchange.keys import RunKeys
from ddpwatch.exchange.messages import (
    CoordinatorMessage,
    DetailMessage,
    DetailRequest,
    DigestMessage,
    JoinRequest,
    RankInfoMessage,
    WorkerMessage,
)
from ddpwatch.transport.store import StoreClient

MALFORMED = "passing over a malformed record in the store"
_MAX_JOIN_REQUESTS = 8


class WorkerEndpoint:
    def __init__(
        self, store: StoreClient, ordinal: int, rank: int, diagnostics: Diagnostics
    ) -> None:
        self.joined = False
        self._store, self._ordinal, self._rank, self._diagnostics = (
            store,
            ordinal,
            rank,
            diagnostics,
        )
        self._keys = RunKeys("")
        self._nonce = secrets.randbits(64)
        self.requests = 0
        self._next_knock = 0.0
        self.info: RankInfo | None = None
        self._version = 0
        self._number = 0
        self._seen = b""

    def join(self, now: float) -> bool:
        """Asks for the run's id, or looks for the answer."""
        if self.requests and (reply := self._store.peek(keys.reply(self._nonce))).isalnum():
            self._keys, self.joined = RunKeys(reply.decode()), True
            self._store.delete(keys.reply(self._nonce))
        elif self.requests < _MAX_JOIN_REQUESTS and now >= self._next_knock:
            # The coordinator of an earlier process group may have taken the last knock.
            request = wire.frame(JoinRequest(self._rank, self._nonce))
            self._store.append(keys.lobby(self._ordinal, self._rank), request)
            self._next_knock = now + 2.0**self.requests
            self.requests += 1
        return self.joined

    def post(
        self,
        info: RankInfo,
        summary: CheckSummary,
        *,
        after_gap: bool = False,
        waiting: bool = False,
    ) -> None:
        version, frames = self._version, b""
        if info != self.info:
            version = (version + 1) % wire.VERSIONS
            frames = wire.frame(RankInfoMessage(self._rank, version, info))
        frames += wire.frame(DigestMessage(self._rank, version, summary, after_gap, waiting))
        self._store.append(self._keys.inbox(self._rank), frames)
        self.info, self._version = info, version

    def forget_profile(self) -> None:
        self.info = None

    def tell(self, message: WorkerMessage) -> None:
        self._store.append(self._keys.inbox(self._rank), wire.frame(message))

    def answer(self, request: DetailRequest, detail: Detail | None) -> None:
        key = self._keys.detail(self._rank, request.step, request.key)
        parts = self._store.put_parts(key, codec.encode(detail)) if detail else 0
        self.tell(DetailMessage(self._rank, request.step, request.key, parts))

    def give_up(self, step: int) -> bool:
        """Whether this rank may go on without the verdict on its check."""
        return commit.abort(self._store, self._keys.gate, step)

    def messages(self) -> Iterator[CoordinatorMessage]:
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
            if missed and (standing := self._decode(self._store.peek(self._keys.standing))):
                yield standing
            self._number = latest.number
            yield latest
        self._seen = data

    def _decode(self, data: bytes) -> CoordinatorMessage | None:
        try:
            return codec.decode(CoordinatorMessage, data) if data else None
        except ValueError as error:
            self._diagnostics.fault(Stage.EXCHANGE, error, MALFORMED)
            return None
