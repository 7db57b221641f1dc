"""One rank's errands: posts its samples, and does what the judge's bulletins say."""

import time
from typing import Protocol

from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.ranks import includes
from ddpwatch.core.report import Report
from ddpwatch.exchange.messages import Bulletin, Position, Presence, Request, Trouble
from ddpwatch.exchange.pending import Backlog, Check
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker_endpoint import Member
from ddpwatch.sampling.record_builder import Reader
from ddpwatch.sampling.schedule import Progress
from ddpwatch.verdict.results import Ruling

_WINDOW = 128
"""Posts without a word from the judge, after which a rank stops filling the store."""
_POSTS_PER_TURN = 32


class Recipient(Protocol):
    def proclaim(self, ruling: Ruling, *, raising: bool) -> Ruling:
        """On rank 0, before any rank hears of it."""

    def hear(self, ruling: Ruling, *, committed: bool) -> None: ...
    def recall(self, first_divergence: Report) -> None: ...
    def cut_off(self, reason: str) -> None: ...
    def unanswered(self, step: int, reason: str) -> None: ...


class Courier:
    def __init__(
        self,
        rank: int,
        member: Member,
        backlog: Backlog,
        reader: Reader,
        progress: Progress,
        timing: Timing,
        recipient: Recipient,
        journal: Journal,
    ) -> None:
        self.excused: frozenset[str] = frozenset()
        self.presence = Presence.ACTIVE
        """Set by the training thread."""
        self.dismissed = False
        """The judge has closed."""
        self._rank, self._member, self._backlog, self._reader = rank, member, backlog, reader
        self._progress, self._timing, self._recipient = progress, timing, recipient
        self._journal = journal
        self._unheard_posts = 0
        self._told = Presence.ACTIVE
        self._called = False
        self._requests = 0
        self._reported = dict.fromkeys(Stage, 0)

    @property
    def joined(self) -> bool:
        return self._member.joined

    @property
    def listens(self) -> bool:
        return self._timing.listens(self._member.profile)

    @property
    def has_knocked(self) -> bool:
        return self._member.knocks > 0

    def send(self) -> bool:
        """Posts the samples whose fingerprints have arrived. Returns whether there were any."""
        if self.dismissed or not (self.joined or self._member.join(time.monotonic())):
            return False
        posted = 0
        for check in self._unposted()[:_POSTS_PER_TURN]:
            if self._unheard_posts >= _WINDOW or not self._post(check):
                break
            posted += 1
        if self._called or self.presence is not self._told:
            self._tell_position()
        if self._rank:
            self._tell_troubles()
        return posted > 0

    def listen(self) -> bool:
        """Returns whether there was news."""
        heard, self._requests = False, 0
        for bulletin in self._member.bulletins() if self.joined and not self.dismissed else ():
            heard, self._requests = True, len(bulletin.requests)
            self._obey(bulletin)
        if heard:
            self._unheard_posts = sum(bool(check.reading) for check in self._backlog.awaited())
        return heard

    @property
    def quiet(self) -> bool:
        """Whether nothing is expected. Under "raise", steps wait for a joined rank's answer."""
        profile = self._member.profile
        return not (self._backlog.awaited() or (self._timing.raises and profile and profile.joined))

    def pause(self, idle: float) -> float:
        """Until it should listen again."""
        if self.quiet:
            return self._timing.quiet_pause(idle)
        return max(self._timing.pause(idle), self._timing.pause_for_details(self._requests))

    def may_give_up(self, check: Check) -> bool:
        gated = check.waiting and check.reading and not check.extended
        return not gated or self._member.give_up(check.sample.step)

    def leave(self) -> None:
        if self.joined and self._told is not Presence.GONE:
            self._told = Presence.GONE
            self._member.tell(Position(self._rank, Presence.GONE))

    def _unposted(self) -> list[Check]:
        return [check for check in self._backlog.checks() if check.reading is None]

    def _post(self, check: Check) -> bool:
        try:
            if not all(part.done() for part in check.sample.parts()):
                return False
            reading = self._reader.read(check.sample, self.excused)
        except Exception as error:
            self._journal.fault(Stage.FINGERPRINT, error)
            self._backlog.settle(check.sample.step)
            return True
        waiting = check.waiting and not check.expired
        self._member.post(
            reading.profile, reading.summary, after_gap=check.after_gap, waiting=waiting
        )
        check.reading, self._told = reading, Presence.ACTIVE
        self._unheard_posts += 1
        return True

    def _tell_position(self) -> None:
        presence, position = self.presence, self._progress.position()
        # In this order: a check that was made before the position was read is in the backlog.
        if self._unposted():
            return
        self._member.tell(Position(self._rank, presence, *position or ()))
        self._told, self._called = presence, False

    def _tell_troubles(self) -> None:
        for stage, errors in tuple(self._journal.errors.items()):
            if errors > self._reported[stage] and self._unheard_posts < _WINDOW:
                self._member.tell(Trouble(self._rank, stage, errors - self._reported[stage]))
                self._reported[stage] = errors
                self._unheard_posts += 1

    def _obey(self, bulletin: Bulletin) -> None:
        rank = self._rank
        if bulletin.excused:
            self.excused = self.excused.union(bulletin.excused)
        if includes(bulletin.unknown, rank):
            self._member.forget_profile()
        if includes(bulletin.called, rank):
            self._called = True
        for order in bulletin.orders:
            if includes(order.ranks, rank) and order.stride is not None:
                self._progress.schedule.realign(order.stride)
            if includes(order.ranks, rank) and order.offset is not None:
                self._progress.schedule.rebase(order.offset)
        if bulletin.first_divergence:
            self._recipient.recall(bulletin.first_divergence)
        if bulletin.ruling:
            self._recipient.hear(bulletin.ruling, committed=bulletin.committed)
        for settled in bulletin.settled:
            if includes(settled.ranks, rank):
                self._backlog.settle(settled.step)
        for request in bulletin.requests:
            if request.rank == rank:
                self._answer(request)
        if bulletin.closing:
            self.dismissed = True
            self.leave()

    def _answer(self, request: Request) -> None:
        check, detail = self._backlog.get(request.step), None
        with self._journal.guard(Stage.FINGERPRINT):
            detail = check.reading.detail(request.key) if check and check.reading else None
        self._member.answer(request, detail)
