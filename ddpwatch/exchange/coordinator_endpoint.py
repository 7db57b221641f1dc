"""The coordinator's end of the store: it reads the workers' messages and writes its own."""

import dataclasses
import secrets
from collections import deque
from collections.abc import Iterator

from ddpwatch.core import codec
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.records import Detail
from ddpwatch.exchange import commit, keys, wire
from ddpwatch.exchange.coordinator.membership import Membership
from ddpwatch.exchange.keys import RunKeys
from ddpwatch.exchange.messages import CoordinatorMessage, DetailMessage, JoinRequest, WorkerMessage
from ddpwatch.exchange.worker_endpoint import MALFORMED
from ddpwatch.transport.store import StoreClient


class CoordinatorEndpoint:
    def __init__(
        self, store: StoreClient, ordinal: int, membership: Membership, diagnostics: Diagnostics
    ) -> None:
        self._store, self._ordinal, self._membership = store, ordinal, membership
        self._diagnostics = diagnostics
        self._keys = RunKeys(secrets.token_hex(4))
        self._firsts = range(0, len(membership.states), keys.RANKS_PER_INBOX)
        self._lobbies = list(self._firsts)
        self._number = 0
        self._unsent: deque[tuple[int, bytes]] = deque(maxlen=keys.KEPT_MESSAGES)
        self._standing: CoordinatorMessage | None = None

    def admit(self) -> bool:
        """Answers knocks until every rank has been heard from. Returns whether there were any."""
        states, any_knock = self._membership.states, False
        self._lobbies = [
            first
            for first in self._lobbies
            if not all(state.present for state in states[first : first + keys.RANKS_PER_INBOX])
        ]
        for first in self._lobbies:
            for request in self._drain(keys.lobby(self._ordinal, first)):
                # A rank that is in already knocks for a later process group's judge.
                if isinstance(request, JoinRequest) and not states[request.rank].present:
                    self._store.put(keys.reply(request.nonce), self._keys.run.encode())
                    any_knock = True
        return any_knock

    def messages(self) -> Iterator[WorkerMessage]:
        for first in self._firsts:
            yield from self._drain(self._keys.inbox(first))

    def detail(self, sent: DetailMessage) -> Detail | None:
        key = self._keys.detail(sent.rank, sent.step, sent.key)
        try:
            data = self._store.take_parts(key, sent.parts)
            return codec.decode(Detail, data) if sent.parts else None
        except ValueError as error:
            self._diagnostics.fault(Stage.EXCHANGE, error, MALFORMED)
            return None

    def commit(self, first_step: int, last_step: int) -> bool:
        return commit.commit(self._store, self._keys.gate, first_step, last_step)

    def announce(self, message: CoordinatorMessage) -> None:
        self._number += 1
        numbered = dataclasses.replace(message, number=self._number)
        self._unsent.append((self._number, codec.encode(numbered)))

    def stand(self, message: CoordinatorMessage) -> None:
        self._standing = message

    def send(self) -> bool:
        """Returns whether there was anything to send."""
        if self._standing:
            self._store.put(self._keys.standing, codec.encode(self._standing))
            self._standing = None
        if not self._unsent:
            return False
        for number, data in self._unsent:
            self._store.put(self._keys.message(number), data)
        self._store.put(self._keys.latest, self._unsent[-1][1])
        self._unsent.clear()
        return True

    def clear(self) -> None:
        """Leaves only the closing message. Call when no rank will read the others."""
        for number in range(min(self._number + 1, keys.KEPT_MESSAGES)):
            self._store.delete(self._keys.message(number))
        for key in (self._keys.standing, self._keys.gate):
            self._store.delete(key)

    def _drain(self, key: str) -> Iterator[WorkerMessage]:
        for message in wire.unframe(self._store.drain(key)):
            if isinstance(message, ValueError):
                self._diagnostics.fault(Stage.EXCHANGE, message, MALFORMED)
            elif 0 <= message.rank < len(self._membership.states):
                yield message
            else:
                self._diagnostics.fault(Stage.EXCHANGE, ValueError("no such rank"), MALFORMED)
