"""One rank's side of the periodic checks."""

import math
from collections.abc import Callable
from dataclasses import replace

from ddpwatch.core.context import MonitorContext, Stage
from ddpwatch.core.ranks import includes
from ddpwatch.core.report import Report, Status
from ddpwatch.exchange.endpoints import WorkerEndpoint
from ddpwatch.exchange.messages import (
    Activity,
    CoordinatorMessage,
    DetailRequest,
    ErrorCount,
    PositionMessage,
)
from ddpwatch.exchange.queues import (
    CheckEnded,
    DeadlineExtended,
    Outputs,
    PendingCheck,
    PendingChecks,
    Queues,
)
from ddpwatch.exchange.timing import Timing
from ddpwatch.sampling.records import Masks, RecordBuilder, last_check
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.results import Verdict

_MAX_UNANSWERED = 128
"""A rank stops filling the store after this many messages that get no answer."""
_CHECKS_PER_SEND = 32
_EVENTS_WITH_REPEATS = 256


class Worker:
    """Sends this rank's digests, acts on the coordinator's messages, and times checks out."""

    def __init__(
        self,
        context: MonitorContext,
        endpoint: WorkerEndpoint,
        counter: StepCounter,
        outputs: Outputs,
    ) -> None:
        self.endpoint, self.queues, self.pending = endpoint, Queues(), PendingChecks()
        self.masks = Masks()
        self.builder = RecordBuilder(context.world, context.options.every, self.masks)
        self.auto_ignored: frozenset[str] = frozenset()
        self.coordinator_closed = False
        self.leave_by = math.inf
        """Once rank 0 is leaving, this rank has until then to finish too and read its weights."""
        self._rank, self._diagnostics = context.world.rank, context.diagnostics
        self._timing, self._counter, self._outputs = Timing.of(context), counter, outputs
        self._unanswered = 0
        self._sent_activity = Activity.ACTIVE
        self._sent_errors = dict.fromkeys(Stage, 0)
        self._position_requested = False
        self._detail_requests = 0
        self._last_queued: object = None
        self._good_step = 0
        """This rank's step at the last check that found nothing wrong with any rank."""

    @property
    def quiet(self) -> bool:
        """Whether no message is expected. Steps that wait need a joined rank to answer soon."""
        info = self.endpoint.info
        return not (self.pending.awaited() or (self._timing.steps_wait and info and info.joined))

    def pause(self, idle: float) -> float:
        """Returns the seconds until it should call `receive` again."""
        if self.quiet:
            return self._timing.quiet_pause(idle)
        return max(self._timing.pause(idle), self._timing.pause_for_details(self._detail_requests))

    def send(self, now: float, *, stopping: bool = False) -> bool:
        """Sends the checks whose fingerprints have arrived. Returns whether there were any."""
        # Read first: every check from before this position is then in the queue.
        position, flushed = self._counter.position(), self._counter.flushed or stopping
        self._take_new_checks()
        if self.coordinator_closed or not (self.endpoint.registered or self.endpoint.register(now)):
            return False
        sent = 0
        for check in self.pending.unsent()[:_CHECKS_PER_SEND]:
            if self._unanswered >= _MAX_UNANSWERED or not self._send_check(check, now):
                break
            sent += 1
        activity = Activity.FLUSHED if flushed else Activity.ACTIVE
        backward, unseen = self._counter.backward, self._counter.announced()
        # A closure may run hundreds of passes within one step, as under L-BFGS.
        if unseen or (backward.skipping and not self._counter.stepping):
            activity = Activity.STALLED if backward.stalled or unseen else Activity.SKIPPING
        if unsent := self.pending.unsent():
            # Its GPU may be waiting in a collective for the very ranks that wait for this answer.
            position = unsent[0].position_before()
            activity, unseen = Activity.ACTIVE, None
        if self._position_requested or (activity is not self._sent_activity and not unsent):
            message = PositionMessage(self._rank, activity, *position or ())
            self.endpoint.send(replace(message, unseen=unseen))
            self._sent_activity, self._position_requested = activity, False
        if self._rank:
            self._send_error_counts()
        return sent > 0

    def receive(self, now: float) -> bool:
        """Returns whether there were new messages."""
        received, self._detail_requests = False, 0
        if self.endpoint.registered and not self.coordinator_closed:
            for message in self.endpoint.receive():
                received, self._detail_requests = True, len(message.detail_requests)
                self._act_on(message, now)
        if received:
            self._unanswered = sum(bool(check.records) for check in self.pending.awaited())
        return received

    def time_out(self, now: float, reason: Callable[[int], str]) -> None:
        """Gives up the overdue checks, except those at which the ranks are committed to raise."""
        if self.coordinator_closed:
            if now >= self.leave_by:
                self.say_exited(finished=False)
            return self.abandon(math.inf, reason)
        for check in self.pending.overdue(now):
            may_be_committed = check.waiting and check.records and not check.extended
            if self._is_behind_a_pause(check, now):
                check.undelivered = True
                self._postpone(check, now)
            elif may_be_committed and not self.endpoint.try_abort(check.step):
                self._extend(check, now)
            else:
                self._give_up(check, reason(check.step))

    def abandon(self, deadline: float, reason: Callable[[int], str]) -> None:
        """Gives up the checks that were due by `deadline`, without asking the store."""
        self._take_new_checks()
        for check in self.pending.overdue(deadline):
            if not self._is_behind_a_pause(check, deadline):
                self._give_up(check, reason(check.step))

    def extend_deadlines(self, now: float) -> None:
        for check in self.pending.awaited():
            self._extend(check, now)

    def send_last_check(self, *, finished: bool) -> None:
        last, info, final = None, self.endpoint.info, None
        if info and self.endpoint.registered and self._sent_activity is not Activity.EXITED:
            with self._diagnostics.guard(Stage.FINGERPRINT):
                if (snapshot := self.queues.final) and snapshot.done():
                    final = self.builder.read(snapshot, self.auto_ignored)
                last = last_check(self._rank, info, self._counter, self._good_step, final)
        if last:
            self.endpoint.send_last_check(
                last if finished else replace(last, finished=False, unseen=None)
            )

    def say_exited(self, *, finished: bool) -> None:
        self.send_last_check(finished=finished)
        if self.endpoint.registered and self._sent_activity is not Activity.EXITED:
            self._sent_activity = Activity.EXITED
            self.endpoint.send(
                PositionMessage(self._rank, Activity.EXITED, *self._counter.position() or ())
            )

    def _take_new_checks(self) -> None:
        while self.queues.checks:
            self.pending.add(self.queues.checks.popleft())

    def _send_check(self, check: PendingCheck, now: float) -> bool:
        """Returns False if its fingerprints have yet to arrive."""
        submitted = check.submitted
        try:
            if not submitted.snapshot.done():
                check.undelivered = True
                return False
            records = self.builder.read(submitted.snapshot, self.auto_ignored)
        except Exception as error:
            self._diagnostics.fault(Stage.FINGERPRINT, error)
            self._finish(check.step)
            return True
        if check.undelivered and not check.timed_out:  # The coordinator's wait begins only now.
            self._move_deadline(check, now + self._timing.timeout)
        self.endpoint.send_digests(
            records.info, records.summary, after_gap=submitted.after_gap, waiting=check.waiting
        )
        check.records, self._sent_activity = records, Activity.ACTIVE
        self._unanswered += 1
        return True

    def _send_error_counts(self) -> None:
        for stage, errors in tuple(self._diagnostics.errors.items()):
            if errors > self._sent_errors[stage] and self._unanswered < _MAX_UNANSWERED:
                self.endpoint.send(ErrorCount(self._rank, stage, errors - self._sent_errors[stage]))
                self._sent_errors[stage] = errors
                self._unanswered += 1

    def _act_on(self, message: CoordinatorMessage, now: float) -> None:
        rank = self._rank
        if message.auto_ignored:
            self.auto_ignored = self.auto_ignored.union(message.auto_ignored)
        if includes(message.info_requests, rank):
            self.endpoint.info = None
        self._position_requested |= includes(message.position_requests, rank)
        for update in message.schedule_updates:
            if includes(update.ranks, rank):
                self.queues.events.put(update)
        if message.first_divergence:
            self._outputs.on_missed_divergence(message.first_divergence)
        if message.verdict:
            self._outputs.on_verdict(message.verdict)
            self._queue_verdict(message.verdict)
        for finished in message.finished:
            if includes(finished.ranks, rank):
                self._finish(finished.step)
                if message.verdict and _is_good(message.verdict.report):
                    self._good_step = finished.step
        for request in message.detail_requests:
            if request.rank == rank:
                self._send_detail(request)
        for check in self.pending.awaited() if message.paused else ():
            self._postpone(check, now)
        if message.closing:
            self.coordinator_closed, self.leave_by = True, now + self._timing.for_flushed

    def _queue_verdict(self, verdict: Verdict) -> None:
        """A rank that is not stepping takes nothing from the queue, so repeats are left out."""
        report = verdict.report
        state = verdict.incident_open, verdict.compute_orders
        key = (report.fault, report.step > 0, report.unresponsive_ranks, state)
        repeat = key == self._last_queued and not (verdict.new_incident or verdict.committed)
        if not repeat or self.queues.events.qsize() < _EVENTS_WITH_REPEATS:
            self.queues.events.put(verdict)
            self._last_queued = key

    def _send_detail(self, request: DetailRequest) -> None:
        check, detail = self.pending.get(request.step), None
        with self._diagnostics.guard(Stage.FINGERPRINT):
            if check and check.records:
                detail = check.records.detail(request.key, request.history)
        self.endpoint.send_detail(request, detail)

    def _finish(self, step: int) -> None:
        if self.pending.pop(step, None):
            self.queues.events.put(CheckEnded(step))

    def _extend(self, check: PendingCheck, now: float) -> None:
        check.extended = True
        self._move_deadline(check, now + self._timing.for_committed)

    def _is_behind_a_pause(self, check: PendingCheck, now: float) -> bool:
        """A GPU does not get to the fingerprints while an earlier collective waits for a rank."""
        patient = now < check.submitted.deadline - self._timing.timeout + self._timing.for_pauses
        return patient and check.records is None and not check.submitted.snapshot.done()

    def _postpone(self, check: PendingCheck, now: float) -> None:
        """A step waits for one timeout only. The check is still made, and its verdict heard."""
        if check.waiting and not check.extended:
            check.released = True
            self.queues.events.put(CheckEnded(check.step, timed_out=True))
        self._move_deadline(check, max(check.deadline, now + self._timing.timeout))

    def _move_deadline(self, check: PendingCheck, deadline: float) -> None:
        check.deadline = deadline
        self.queues.events.put(DeadlineExtended(check.step, deadline))

    def _give_up(self, check: PendingCheck, reason: str) -> None:
        check.timed_out, self._last_queued = True, None
        self._outputs.on_timeout(check.step, reason)
        self.queues.events.put(CheckEnded(check.step, timed_out=True))


def _is_good(report: Report) -> bool:
    return report.status in (Status.IN_SYNC, Status.NOTHING_TO_COMPARE) and not report.missing_ranks
