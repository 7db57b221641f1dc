"""One rank's end of the protocol."""

import secrets
from collections.abc import Iterator

from ddpwatch.core import codec
from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.records import Detail, Profile, Summary
from ddpwatch.exchange import commit, keys, wire
from ddpwatch.exchange.keys import RunKeys
from ddpwatch.exchange.messages import Bulletin, Introduction, Knock, Notice, Post, Request, Sent
from ddpwatch.transport.store import Mailbox

MALFORMED = "passing over a malformed record in the store"
_MAX_KNOCKS = 8


class Member:
    def __init__(self, mailbox: Mailbox, ordinal: int, rank: int, journal: Journal) -> None:
        self.joined = False
        self._mailbox, self._ordinal, self._rank, self._journal = mailbox, ordinal, rank, journal
        self._keys = RunKeys("")
        self._nonce = secrets.randbits(64)
        self.knocks = 0
        self._next_knock = 0.0
        self.profile: Profile | None = None
        self._version = 0
        self._number = 0
        self._seen = b""

    def join(self, now: float) -> bool:
        """Asks for the run's id, or looks for the answer."""
        if self.knocks and (reply := self._mailbox.peek(keys.reply(self._nonce))).isalnum():
            self._keys, self.joined = RunKeys(reply.decode()), True
            self._mailbox.delete(keys.reply(self._nonce))
        elif self.knocks < _MAX_KNOCKS and now >= self._next_knock:
            # The judge of an earlier process group may have taken the last knock.
            knock = wire.frame(Knock(self._rank, self._nonce))
            self._mailbox.append(keys.lobby(self._ordinal, self._rank), knock)
            self._next_knock = now + 2.0**self.knocks
            self.knocks += 1
        return self.joined

    def post(
        self, profile: Profile, summary: Summary, *, after_gap: bool = False, waiting: bool = False
    ) -> None:
        version, frames = self._version, b""
        if profile != self.profile:
            version = (version + 1) % wire.VERSIONS
            frames = wire.frame(Introduction(self._rank, version, profile))
        frames += wire.frame(Post(self._rank, version, summary, after_gap, waiting))
        self._mailbox.append(self._keys.inbox(self._rank), frames)
        self.profile, self._version = profile, version

    def forget_profile(self) -> None:
        self.profile = None

    def tell(self, notice: Notice) -> None:
        self._mailbox.append(self._keys.inbox(self._rank), wire.frame(notice))

    def answer(self, request: Request, detail: Detail | None) -> None:
        key = self._keys.detail(self._rank, request.step, request.key)
        parts = self._mailbox.put_parts(key, codec.encode(detail)) if detail else 0
        self.tell(Sent(self._rank, request.step, request.key, parts))

    def give_up(self, step: int) -> bool:
        """Whether this rank may go on without the verdict on its check."""
        return commit.abort(self._mailbox, self._keys.gate, step)

    def bulletins(self) -> Iterator[Bulletin]:
        """Those that are new, in order. One store call if there is at most one."""
        data = self._mailbox.peek(self._keys.latest)
        if data == self._seen:
            return
        latest = self._decode(data)
        if latest is not None and latest.number > self._number:
            first = max(self._number + 1, latest.number - keys.KEPT_BULLETINS + 1)
            missed = first > self._number + 1
            for number in range(first, latest.number):
                bulletin = self._decode(self._mailbox.peek(self._keys.bulletin(number)))
                self._number = number
                if bulletin is not None and bulletin.number == number:
                    yield bulletin
                else:
                    missed = True
            if missed and (standing := self._decode(self._mailbox.peek(self._keys.standing))):
                yield standing
            self._number = latest.number
            yield latest
        self._seen = data

    def _decode(self, data: bytes) -> Bulletin | None:
        try:
            return codec.decode(Bulletin, data) if data else None
        except ValueError as error:
            self._journal.fault(Stage.EXCHANGE, error, MALFORMED)
            return None
