"""The background thread, and the few calls by which the training thread deals with it."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from ddpwatch.compat.world import World
from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.options import Options
from ddpwatch.core.text import first_line, printable
from ddpwatch.exchange.coordinator.coordinator import Judge
from ddpwatch.exchange.messages import Presence
from ddpwatch.exchange.pending import Backlog, Check
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker import Courier, Recipient
from ddpwatch.exchange.worker_endpoint import Member
from ddpwatch.sampling.record_builder import Reader
from ddpwatch.sampling.schedule import Progress
from ddpwatch.sampling.snapshot import Sample
from ddpwatch.transport.connection import Connection
from ddpwatch.transport.store import Mailbox, Unreachable
from ddpwatch.verdict.analyzer import Bench
from ddpwatch.verdict.results import Ruling

# Seconds after `stop`, at which rank 0 waits for no more posts, and every rank for no verdict.
_HURRY, _CLOSE = 2.0, 3.0
_PAUSE_AT_EXIT = 0.05
_SLACK = 0.5
"""The training thread keeps time too, since a frozen store blocks the other one for good."""
_LONGEST_RETRY = 30.0


class Exchange:
    def __init__(
        self,
        world: World,
        options: Options,
        progress: Progress,
        bench: Bench,
        recipient: Recipient,
        journal: Journal,
    ) -> None:
        self._rank, self._recipient, self._journal = world.rank, recipient, journal
        self._timing = timing = Timing(options.timeout, world.size, options.raises)
        self._delivery = options.scrape_wait + 2 * timing.longest_pause + timing.margin
        self._backlog = Backlog(options.timeout)
        self._connection = Connection(world)
        self._mailbox = mailbox = Mailbox(self._connection.open)
        ordinal = self._connection.ordinal
        member = Member(mailbox, ordinal, world.rank, journal)
        reader = Reader(world.host, options.every)
        self._courier = Courier(
            world.rank, member, self._backlog, reader, progress, timing, recipient, journal
        )
        self._active = now = time.monotonic()
        self._judge = None
        if world.rank == 0:
            self._judge = Judge(mailbox, ordinal, timing, bench, journal, self._proclaim, now)
        # Unlike an Event, this may be signalled by a finalizer that interrupts its own thread.
        self._wake: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._stopped: float | None = None
        self._next_poll = self._next_attempt = self._retry = 0.0
        self._in_store = False
        self._thread: threading.Thread | None = None

    @property
    def excused(self) -> frozenset[str]:
        return self._courier.excused

    def start(self, afterwards: Callable[[], None]) -> None:
        """`afterwards` is the last thing that the thread does."""
        thread = threading.Thread(target=self._run, args=[afterwards], name="ddpwatch", daemon=True)
        thread.start()
        self._thread = thread

    def submit(self, sample: Sample, *, waiting: bool = False) -> None:
        self._expire(time.monotonic() - _SLACK, self._is_awaited_no_more)
        if not self._backlog.add(sample, waiting=waiting):
            self._journal.dropped_checks += 1
            self._journal.once(
                "dropped",
                f"rank {self._rank} drops checks, since earlier ones still await their verdict; "
                "if all ranks are at work, raise every=",
            )
        self._wake.put(None)

    def await_verdict(self, step: int) -> None:
        if check := self._backlog.get(step):
            self._backlog.wait(check, lambda: check.deadline + _SLACK)
            self._backlog.expire(check, self._unanswered)

    def flush(self) -> None:
        deadline = time.monotonic() + self._timing.timeout
        self._courier.presence = Presence.RESTING
        self._wake.put(None)
        for check in self._backlog.awaited():
            self._backlog.wait(check, lambda: deadline)
            self._backlog.expire(check, self._unanswered)
        polled = threading.Event()  # For verdicts on checks that this rank had no part in.
        self._wake.put(polled)
        polled.wait(min(deadline - time.monotonic(), 1.0))

    def resume(self) -> None:
        """Call at each step."""
        if self._courier.presence is Presence.RESTING:
            self._courier.presence = Presence.ACTIVE
            self._wake.put(None)

    def stop(self) -> None:
        """The thread finishes the last checks and ends. This does not wait for it."""
        self._stopped = self._stopped or time.monotonic()
        self._courier.presence = Presence.RESTING
        self._wake.put(None)

    def join(self) -> None:
        """A thread that leaves a store call while the interpreter shuts down aborts it."""
        self.stop()
        if self._stopped and self._thread and self._thread is not threading.current_thread():
            deadline = self._stopped + _CLOSE + self._timing.for_goodbyes + _SLACK
            self._thread.join(deadline - time.monotonic())
            self._expire(math.inf, self._is_awaited_no_more)
        self._connection.release()

    def _run(self, afterwards: Callable[[], None]) -> None:
        try:
            polled: list[threading.Event] = []
            while not self._is_done():
                self._attempt(lambda: self._turn(poll=bool(polled)))  # noqa: B023
                self._expire(time.monotonic(), self._is_awaited_no_more)
                for event in polled:
                    event.set()
                self._journal.background_seconds = time.thread_time()
                polled = self._sleep()
            self._expire(math.inf, self._is_awaited_no_more)
            self._attempt(self._take_leave)
        finally:
            self._mailbox.disconnect()
            self._connection.release()
            afterwards()

    def _turn(self, *, poll: bool) -> None:
        courier = self._courier
        active, now = courier.send(), time.monotonic()
        if active or (self._next_poll == math.inf and self._backlog.awaited()):
            # No verdict can be there yet, and in a large job each poll counts.
            self._next_poll = min(self._next_poll, now + self._timing.shortest_pause)
        if self._judge:
            hurry = self._stopped is not None and now - self._stopped > _HURRY
            if self._judge.work(now, hurry=hurry):
                active = poll = True
        if poll or now >= self._next_poll:
            active |= courier.listen()
            expecting = self._backlog.awaited() or (courier.listens and not self._judge)
            pause = courier.pause(0 if active else now - self._active)
            self._next_poll = now + pause if expecting else math.inf
        if active:
            self._active = time.monotonic()
        self._expire(math.inf if courier.dismissed else time.monotonic(), self._may_give_up)

    def _sleep(self) -> list[threading.Event]:
        now = time.monotonic()
        timing, idle = self._timing, now - self._active
        if self._courier.quiet and (self._judge is None or self._judge.idle):
            pause = timing.quiet_pause(idle)
        else:
            pause = timing.judges_pause(idle) if self._judge else timing.pause(idle)
        if self._stopped:
            pause = min(pause, _PAUSE_AT_EXIT)
        for moment in (self._next_poll, self._backlog.next_deadline()):
            pause = min(pause, moment - now) if now < moment else pause
        signals = []
        with contextlib.suppress(queue.Empty):
            signals.append(self._wake.get(timeout=pause))
            self._active = time.monotonic()
            while True:
                signals.append(self._wake.get_nowait())
        return [signal for signal in signals if signal]

    def _attempt(self, errand: Callable[[], None]) -> None:
        if time.monotonic() < self._next_attempt:
            return
        try:
            self._in_store = True
            errand()
            self._retry = 0.0
        except Unreachable as error:
            self._retry = min(2 * self._retry or 0.5, _LONGEST_RETRY)
            self._next_attempt = time.monotonic() + self._retry
            if self._backlog.awaited() and not self._stopped:
                self._journal.count(Stage.EXCHANGE)
                self._recipient.cut_off(printable(first_line(error)))
        except Exception as error:
            self._journal.fault(Stage.EXCHANGE, error)
        finally:
            self._in_store = False

    def _is_done(self) -> bool:
        if self._stopped is None:
            return False
        settled = not self._backlog.awaited() and (self._judge is None or self._judge.idle)
        return settled or bool(self._retry) or time.monotonic() - self._stopped > _CLOSE

    def _take_leave(self) -> None:
        if self._judge is None:
            self._courier.send()
            self._courier.leave()
            return
        # Ranks that polled a store whose host has exited would print C++ traces.
        self._judge.close()
        deadline = time.monotonic() + self._timing.for_goodbyes
        while not self._judge.deserted and time.monotonic() < deadline:
            time.sleep(0.005)
            self._judge.note_goodbyes(time.monotonic())
        if self._judge.deserted:
            self._judge.clear()

    def _proclaim(self, ruling: Ruling, committed: bool) -> Ruling:
        for check in self._backlog.awaited() if committed else ():
            self._backlog.extend(check, self._delivery)
        raising = self._timing.raises and ruling.report.step > 0
        return self._recipient.proclaim(ruling, raising=raising)

    def _expire(self, now: float, allowed: Callable[[Check], bool]) -> None:
        for check in self._backlog.overdue(now):
            if allowed(check):
                self._backlog.expire(check, self._unanswered)

    def _may_give_up(self, check: Check) -> bool:
        if self._courier.dismissed or self._courier.may_give_up(check):
            return True
        self._backlog.extend(check, self._delivery)
        return False

    def _is_awaited_no_more(self, check: Check) -> bool:
        """Without asking the gate, for which there must have been the time."""
        return self._stopped is not None or time.monotonic() - check.deadline >= _SLACK

    def _unanswered(self, step: int) -> None:
        check = self._backlog.get(step)
        if self._courier.has_knocked and not (self._courier.joined or self._judge):
            reason = "rank 0 has not called attach(), which every rank must"
        elif self._retry:
            reason = "the job's store cannot be reached"
        elif self._courier.dismissed:
            reason = "rank 0, which judges, has detached or exited"
        elif check and not all(part.done() for part in check.sample.parts()):
            reason = "the GPU has not delivered the fingerprints"
        elif self._judge or (self._in_store and self._thread is not threading.current_thread()):
            reason = "the job's store, or another rank, does not answer"
        else:
            reason = "rank 0, which judges, does not answer"
        self._recipient.unanswered(step, reason)
