"""The judge's end of the store: it lets ranks in, takes their notices and puts up bulletins."""

import dataclasses
import secrets
from collections import deque
from collections.abc import Iterator

from ddpwatch.core import codec
from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.records import Detail
from ddpwatch.exchange import commit, keys, wire
from ddpwatch.exchange.coordinator.membership import Roster
from ddpwatch.exchange.keys import RunKeys
from ddpwatch.exchange.messages import Bulletin, Knock, Notice, Sent
from ddpwatch.exchange.worker_endpoint import MALFORMED
from ddpwatch.transport.store import Mailbox


class Board:
    def __init__(self, mailbox: Mailbox, ordinal: int, roster: Roster, journal: Journal) -> None:
        self._mailbox, self._ordinal, self._roster = mailbox, ordinal, roster
        self._journal = journal
        self._keys = RunKeys(secrets.token_hex(4))
        self._firsts = range(0, len(roster.seats), keys.RANKS_PER_INBOX)
        self._lobbies = list(self._firsts)
        self._number = 0
        self._unsent: deque[tuple[int, bytes]] = deque(maxlen=keys.KEPT_BULLETINS)
        self._standing: Bulletin | None = None

    def admit(self) -> bool:
        """Answers knocks until every rank has been heard from. Returns whether there were any."""
        seats, any_knock = self._roster.seats, False
        self._lobbies = [
            first
            for first in self._lobbies
            if not all(seat.present for seat in seats[first : first + keys.RANKS_PER_INBOX])
        ]
        for first in self._lobbies:
            for knock in self._drain(keys.lobby(self._ordinal, first)):
                # A rank that is in already knocks for a later process group's judge.
                if isinstance(knock, Knock) and not seats[knock.rank].present:
                    self._mailbox.put(keys.reply(knock.nonce), self._keys.run.encode())
                    any_knock = True
        return any_knock

    def notices(self) -> Iterator[Notice]:
        for first in self._firsts:
            yield from self._drain(self._keys.inbox(first))

    def detail(self, sent: Sent) -> Detail | None:
        key = self._keys.detail(sent.rank, sent.step, sent.key)
        try:
            data = self._mailbox.take_parts(key, sent.parts)
            return codec.decode(Detail, data) if sent.parts else None
        except ValueError as error:
            self._journal.fault(Stage.EXCHANGE, error, MALFORMED)
            return None

    def commit(self, first_step: int, last_step: int) -> bool:
        return commit.commit(self._mailbox, self._keys.gate, first_step, last_step)

    def announce(self, bulletin: Bulletin) -> None:
        self._number += 1
        numbered = dataclasses.replace(bulletin, number=self._number)
        self._unsent.append((self._number, codec.encode(numbered)))

    def stand(self, bulletin: Bulletin) -> None:
        self._standing = bulletin

    def send(self) -> bool:
        """Returns whether there was anything to send."""
        if self._standing:
            self._mailbox.put(self._keys.standing, codec.encode(self._standing))
            self._standing = None
        if not self._unsent:
            return False
        for number, data in self._unsent:
            self._mailbox.put(self._keys.bulletin(number), data)
        self._mailbox.put(self._keys.latest, self._unsent[-1][1])
        self._unsent.clear()
        return True

    def clear(self) -> None:
        """Leaves only the closing bulletin. Call when no rank will read the others."""
        for number in range(min(self._number + 1, keys.KEPT_BULLETINS)):
            self._mailbox.delete(self._keys.bulletin(number))
        for key in (self._keys.standing, self._keys.gate):
            self._mailbox.delete(key)

    def _drain(self, key: str) -> Iterator[Notice]:
        for notice in wire.unframe(self._mailbox.drain(key)):
            if isinstance(notice, ValueError):
                self._journal.fault(Stage.EXCHANGE, notice, MALFORMED)
            elif 0 <= notice.rank < len(self._roster.seats):
                yield notice
            else:
                self._journal.fault(Stage.EXCHANGE, ValueError("no such rank"), MALFORMED)
