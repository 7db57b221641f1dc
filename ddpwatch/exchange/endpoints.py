"""The two ends of the store, a worker's and the coordinator's, and the keys between them."""

import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ddpwatch.core import codec
from ddpwatch.core.context import MonitorContext, Stage
from ddpwatch.core.detail import Detail
from ddpwatch.core.last_check import LastCheck, LastDetails
from ddpwatch.core.records import CheckSummary, RankInfo
from ddpwatch.core.report import Status, announces_device
from ddpwatch.exchange.coordinator.coordinator import Input
from ddpwatch.exchange.coordinator.details import ReceivedDetail
from ddpwatch.exchange.messages import (
    MALFORMED,
    VERSIONS,
    Activity,
    CoordinatorMessage,
    DetailMessage,
    DetailRequest,
    DigestMessage,
    LastCheckMessage,
    PositionMessage,
    RankInfoMessage,
    WorkerMessage,
    frame,
    unframe,
)
from ddpwatch.transport.store import RendezvousGuest, RendezvousHost, StoreClient

RANKS_PER_INBOX = 256
"""Keeps each value far below the size at which a TCPStore drops the connection."""
KEPT_MESSAGES = 256

_STEPS = struct.Struct("<qq")
_SWAP_ATTEMPTS = 8
_MAX_ATTEMPTS = 8


def lobby(ordinal: int, rank: int) -> str:
    """Returns the key of the rendezvous. `ordinal` tells apart the monitors of one job."""
    return f"dw/lobby/{ordinal}/{rank // RANKS_PER_INBOX}"


@dataclass(frozen=True)
class RunKeys:
    """The keys of one monitor. They are short, since every rank sends one at each poll."""

    prefix: str

    def inbox(self, rank: int) -> str:
        return f"{self.prefix}/i{rank // RANKS_PER_INBOX}"

    def detail(self, rank: int, step: int, key: int) -> str:
        return f"{self.prefix}/d{rank}/{step}/{key:x}"

    def last_details(self, rank: int) -> str:
        return f"{self.prefix}/h{rank}"

    def message(self, number: int) -> str:
        return f"{self.prefix}/b{number % KEPT_MESSAGES}"

    @property
    def latest(self) -> str:
        return f"{self.prefix}/l"

    @property
    def recap(self) -> str:
        return f"{self.prefix}/s"

    @property
    def commit(self) -> str:
        return f"{self.prefix}/g"


def commit(store: StoreClient, key: str, first_step: int, last_step: int) -> bool:
    """Commits the ranks to raising. Returns False if one has already gone on from these steps.

    One key decides this, so that a timeout cannot split the ranks. It holds the last step at which
    a rank gave up waiting, and the last one that was committed. Whoever comes first wins.
    """
    for _ in range(_SWAP_ATTEMPTS):
        seen, aborted, committed = _read_commit(store, key)
        if aborted >= first_step:
            return False
        value = _STEPS.pack(aborted, max(committed, last_step))
        if store.swap(key, seen, value) == value:
            return True
    return False


def abort(store: StoreClient, key: str, step: int) -> bool:
    """Gives up waiting. Returns False if the coordinator was first, with a verdict to come."""
    for _ in range(_SWAP_ATTEMPTS):
        seen, aborted, committed = _read_commit(store, key)
        if committed >= step:
            return False
        value = _STEPS.pack(step, committed)
        if aborted >= step or store.swap(key, seen, value) == value:
            break
    return True


def _read_commit(store: StoreClient, key: str) -> tuple[bytes, int, int]:
    seen = store.peek(key)
    aborted, committed = _STEPS.unpack(seen) if len(seen) == _STEPS.size else (0, 0)
    return seen, aborted, committed


class WorkerEndpoint:
    """Registers by the rendezvous, writes one rank's messages and reads the coordinator's."""

    def __init__(self, context: MonitorContext, store: StoreClient, ordinal: int) -> None:
        self.registered = False
        self.register_attempts = 0
        self.info: RankInfo | None = None
        """The info that was sent last."""
        self.own_details: dict[DetailRequest, bytearray] | None = None
        """Rank 0's details, which may be large, go to the coordinator through this."""
        self._store, self._rank, self._diagnostics = store, context.world.rank, context.diagnostics
        self._guest = RendezvousGuest(store, lobby(ordinal, self._rank), self._rank)
        self._keys = RunKeys("")
        self._next_request = 0.0
        self._version = 0
        self._number = 0
        self._seen = b""

    def register(self, now: float) -> bool:
        """Asks for the key prefix, or looks for the answer. Returns whether it has come."""
        if self.register_attempts and (prefix := self._guest.take_reply()):
            self._keys, self.registered = RunKeys(prefix), True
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
            version = (version + 1) % VERSIONS
            frames = frame(RankInfoMessage(self._rank, version, info))
        frames += frame(DigestMessage(self._rank, version, summary, after_gap, waiting))
        self._store.append(self._keys.inbox(self._rank), frames)
        self.info, self._version = info, version

    def send(self, message: WorkerMessage) -> None:
        self._store.append(self._keys.inbox(self._rank), frame(message))

    def send_detail(self, request: DetailRequest, detail: bytearray | None) -> None:
        key = self._keys.detail(self._rank, request.step, request.key)
        parts = 0
        if detail and self.own_details is not None:
            self.own_details[request] = detail
        elif detail:
            parts = self._store.put_parts(key, detail)
        self.send(DetailMessage(self._rank, request.step, request.key, parts))

    def send_last_check(self, last: LastCheck) -> None:
        key = self._keys.last_details(self._rank)
        parts = self._store.put_parts(key, codec.encode(last.details)) if last.details else 0
        self.send(LastCheckMessage(replace(last, details=None), parts))

    def try_abort(self, step: int) -> bool:
        """Whether this rank may go on without the verdict on its check."""
        return abort(self._store, self._keys.commit, step)

    def receive(self) -> Iterator[CoordinatorMessage]:
        """Yields the new messages in order. It makes one store call if there is at most one."""
        data = self._store.peek(self._keys.latest)
        if data == self._seen:
            return
        latest = self._decode(data)
        if latest is not None and latest.number > self._number:
            first = max(self._number + 1, latest.number - KEPT_MESSAGES + 1)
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


class CoordinatorEndpoint:
    """Hosts the rendezvous, reads the workers' messages and writes the coordinator's."""

    def __init__(self, context: MonitorContext, store: StoreClient, ordinal: int) -> None:
        self._store, self._ordinal, self._diagnostics = store, ordinal, context.diagnostics
        self._host = RendezvousHost(store, random_bytes=4)
        self._keys = RunKeys(self._host.prefix)
        self._ranks = range(context.world.size)
        size = RANKS_PER_INBOX
        self._inboxes = self._unregistered = [
            self._ranks[r : r + size] for r in self._ranks[::size]
        ]
        self.own_details: dict[DetailRequest, bytearray] = {}
        self._registered: set[int] = set()
        self._exited = {0}
        self._number = 0
        self._unsent: deque[tuple[int, bytes]] = deque(maxlen=KEPT_MESSAGES)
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
        # A registered rank that asks again is looking for a later process group's coordinator.
        lobbies = (lobby(self._ordinal, ranks[0]) for ranks in self._unregistered)
        return sum(self._host.answer(lobby, skipped=self._registered) for lobby in lobbies) > 0

    def receive(self) -> Iterator[Input]:
        for ranks in self._inboxes:
            for message in unframe(self._store.drain(self._keys.inbox(ranks[0]))):
                if isinstance(message, ValueError):
                    self._diagnostics.fault(Stage.EXCHANGE, message, MALFORMED)
                elif message.rank not in self._ranks:
                    self._diagnostics.fault(Stage.EXCHANGE, ValueError("no such rank"), MALFORMED)
                elif isinstance(message, DetailMessage):
                    yield self._read_detail(message)
                elif isinstance(message, LastCheckMessage):
                    yield self._read_last_check(message)
                else:
                    self._registered.add(message.rank)
                    if isinstance(message, PositionMessage) and message.activity is Activity.EXITED:
                        self._exited.add(message.rank)
                    yield message

    def commit(self, steps: range) -> bool:
        return commit(self._store, self._keys.commit, steps[0], steps[-1])

    def send(self, message: CoordinatorMessage) -> None:
        """Queues it for `write_queued`, so that it is not lost while the store is down."""
        self._number += 1
        numbered = replace(message, number=self._number)
        self._unsent.append((self._number, codec.encode(numbered)))
        if message.auto_ignored:
            self._recap = replace(self._recap, auto_ignored=message.auto_ignored)
        if message.verdict and (report := message.verdict.report).status is Status.DIVERGED:
            first = self._recap.first_divergence
            if not announces_device(report) and (first is None or report.step < first.step):
                self._recap = replace(self._recap, first_divergence=report)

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
        for number in range(min(self._number + 1, KEPT_MESSAGES)):
            self._store.delete(self._keys.message(number))
        for key in (self._keys.recap, self._keys.commit):
            self._store.delete(key)

    def _read_last_check(self, message: LastCheckMessage) -> LastCheck:
        details = None
        try:
            if data := self._store.take_parts(self._keys.last_details(message.rank), message.parts):
                details = codec.decode(LastDetails, bytes(data))
        except ValueError as error:
            self._diagnostics.fault(Stage.EXCHANGE, error, MALFORMED)
        return replace(message.check, details=details)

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
