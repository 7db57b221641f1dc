"""One rank's errands: posts its samples, and does what the coordinator's messages say."""

import time
from typing import Protocol

from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.ranks import includes
from ddpwatch.core.report import Report
from ddpwatch.exchange.messages import (
    Activity,
    CoordinatorMessage,
    DetailRequest,
    ErrorCount,
    PositionMessage,
)
from ddpwatch.exchange.pending import PendingCheck, PendingChecks
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker_endpoint import WorkerEndpoint
from ddpwatch.sampling.record_builder import RecordBuilder
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.results import Verdict

_WINDOW = 128
"""Posts without a word from the coordinator, after which a rank stops filling the store."""
_POSTS_PER_TURN = 32


class Recipient(Protocol):
    def publish(self, verdict: Verdict, *, raising: bool) -> Verdict:
        """On rank 0, before any rank hears of it."""

    def on_verdict(self, verdict: Verdict, *, committed: bool) -> None: ...
    def recall(self, first_divergence: Report) -> None: ...
    def cut_off(self, reason: str) -> None: ...
    def unanswered(self, step: int, reason: str) -> None: ...


class Worker:
    def __init__(
        self,
        rank: int,
        endpoint: WorkerEndpoint,
        pending: PendingChecks,
        builder: RecordBuilder,
        counter: StepCounter,
        timing: Timing,
        recipient: Recipient,
        diagnostics: Diagnostics,
    ) -> None:
        self.auto_ignored: frozenset[str] = frozenset()
        self.activity = Activity.ACTIVE
        """Set by the training thread."""
        self.dismissed = False
        """The coordinator has closed."""
        self._rank, self._endpoint, self._pending, self._builder = rank, endpoint, pending, builder
        self._counter, self._timing, self._recipient = counter, timing, recipient
        self._diagnostics = diagnostics
        self._unheard_posts = 0
        self._told = Activity.ACTIVE
        self._position_requests = False
        self._requests = 0
        self._reported = dict.fromkeys(Stage, 0)

    @property
    def joined(self) -> bool:
        return self._endpoint.joined

    @property
    def listens(self) -> bool:
        return self._timing.listens(self._endpoint.info)

    @property
    def has_knocked(self) -> bool:
        return self._endpoint.requests > 0

    def send(self) -> bool:
        """Posts the samples whose fingerprints have arrived. Returns whether there were any."""
        if self.dismissed or not (self.joined or self._endpoint.join(time.monotonic())):
            return False
        posted = 0
        for check in self._unposted()[:_POSTS_PER_TURN]:
            if self._unheard_posts >= _WINDOW or not self._post(check):
                break
            posted += 1
        if self._position_requests or self.activity is not self._told:
            self._tell_position()
        if self._rank:
            self._tell_troubles()
        return posted > 0

    def listen(self) -> bool:
        """Returns whether there was news."""
        heard, self._requests = False, 0
        for message in self._endpoint.messages() if self.joined and not self.dismissed else ():
            heard, self._requests = True, len(message.requests)
            self._obey(message)
        if heard:
            self._unheard_posts = sum(bool(check.records) for check in self._pending.awaited())
        return heard

    @property
    def quiet(self) -> bool:
        """Whether nothing is expected. Under "raise", steps wait for a joined rank's answer."""
        info = self._endpoint.info
        return not (self._pending.awaited() or (self._timing.raises and info and info.joined))

    def pause(self, idle: float) -> float:
        """Until it should listen again."""
        if self.quiet:
            return self._timing.quiet_pause(idle)
        return max(self._timing.pause(idle), self._timing.pause_for_details(self._requests))

    def may_give_up(self, check: PendingCheck) -> bool:
        gated = check.waiting and check.records and not check.extended
        return not gated or self._endpoint.give_up(check.snapshot.step)

    def leave(self) -> None:
        if self.joined and self._told is not Activity.EXITED:
            self._told = Activity.EXITED
            self._endpoint.tell(PositionMessage(self._rank, Activity.EXITED))

    def _unposted(self) -> list[PendingCheck]:
        return [check for check in self._pending.checks() if check.records is None]

    def _post(self, check: PendingCheck) -> bool:
        try:
            if not all(part.done() for part in check.snapshot.parts()):
                return False
            records = self._builder.read(check.snapshot, self.auto_ignored)
        except Exception as error:
            self._diagnostics.fault(Stage.FINGERPRINT, error)
            self._pending.settle(check.snapshot.step)
            return True
        waiting = check.waiting and not check.expired
        self._endpoint.post(
            records.info, records.summary, after_gap=check.after_gap, waiting=waiting
        )
        check.records, self._told = records, Activity.ACTIVE
        self._unheard_posts += 1
        return True

    def _tell_position(self) -> None:
        activity, position = self.activity, self._counter.position()
        # In this order: a check that was made before the position was read is in the backlog.
        if self._unposted():
            return
        self._endpoint.tell(PositionMessage(self._rank, activity, *position or ()))
        self._told, self._position_requests = activity, False

    def _tell_troubles(self) -> None:
        for stage, errors in tuple(self._diagnostics.errors.items()):
            if errors > self._reported[stage] and self._unheard_posts < _WINDOW:
                self._endpoint.tell(ErrorCount(self._rank, stage, errors - self._reported[stage]))
                self._reported[stage] = errors
                self._unheard_posts += 1

    def _obey(self, message: CoordinatorMessage) -> None:
        rank = self._rank
        if message.auto_ignored:
            self.auto_ignored = self.auto_ignored.union(message.auto_ignored)
        if includes(message.unknown, rank):
            self._endpoint.forget_profile()
        if includes(message.position_requests, rank):
            self._position_requests = True
        for order in message.schedule_updates:
            if includes(order.ranks, rank) and order.stride is not None:
                self._counter.schedule.realign(order.stride)
            if includes(order.ranks, rank) and order.offset is not None:
                self._counter.schedule.rebase(order.offset)
        if message.first_divergence:
            self._recipient.recall(message.first_divergence)
        if message.verdict:
            self._recipient.on_verdict(message.verdict, committed=message.committed)
        for settled in message.settled:
            if includes(settled.ranks, rank):
                self._pending.settle(settled.step)
        for request in message.requests:
            if request.rank == rank:
                self._answer(request)
        if message.closing:
            self.dismissed = True
            self.leave()

    def _answer(self, request: DetailRequest) -> None:
        check, detail = self._pending.get(request.step), None
        with self._diagnostics.guard(Stage.FINGERPRINT):
            detail = check.records.detail(request.key) if check and check.records else None
        self._endpoint.answer(request, detail)
