"""The background thread, and the few calls by which the training thread deals with it."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from ddpwatch.compat.world import World
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.options import Options
from ddpwatch.core.text import first_line, printable
from ddpwatch.exchange.coordinator.coordinator import Coordinator
from ddpwatch.exchange.messages import Activity
from ddpwatch.exchange.pending import PendingCheck, PendingChecks
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker import Recipient, Worker
from ddpwatch.exchange.worker_endpoint import WorkerEndpoint
from ddpwatch.sampling.record_builder import RecordBuilder
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.sampling.snapshot import Snapshot
from ddpwatch.transport.connection import StoreConnector
from ddpwatch.transport.store import StoreClient, StoreUnreachable
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.results import Verdict

# Seconds after `stop`, at which rank 0 waits for no more posts, and every rank for no verdict.
_HURRY, _CLOSE = 2.0, 3.0
_PAUSE_AT_EXIT = 0.05
_SLACK = 0.5
"""The training thread keeps time too, since a frozen store blocks the other one for good."""
_LONGEST_RETRY = 30.0


class ExchangeThread:
    def __init__(
        self,
        world: World,
        options: Options,
        counter: StepCounter,
        analyzer: Analyzer,
        recipient: Recipient,
        diagnostics: Diagnostics,
    ) -> None:
        self._rank, self._recipient, self._diagnostics = world.rank, recipient, diagnostics
        self._timing = timing = Timing(options.timeout, world.size, options.raises)
        self._delivery = options.scrape_wait + 2 * timing.longest_pause + timing.margin
        self._pending = PendingChecks(options.timeout)
        self._connection = StoreConnector(world)
        self._store = store = StoreClient(self._connection.open)
        ordinal = self._connection.ordinal
        endpoint = WorkerEndpoint(store, ordinal, world.rank, diagnostics)
        builder = RecordBuilder(world.host, options.every)
        self._worker = Worker(
            world.rank, endpoint, self._pending, builder, counter, timing, recipient, diagnostics
        )
        self._active = now = time.monotonic()
        self._coordinator = None
        if world.rank == 0:
            self._coordinator = Coordinator(
                store, ordinal, timing, analyzer, diagnostics, self._publish, now
            )
        # Unlike an Event, this may be signalled by a finalizer that interrupts its own thread.
        self._wake: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._stopped: float | None = None
        self._next_poll = self._next_attempt = self._retry = 0.0
        self._in_store = False
        self._thread: threading.Thread | None = None

    @property
    def auto_ignored(self) -> frozenset[str]:
        return self._worker.auto_ignored

    def start(self, afterwards: Callable[[], None]) -> None:
        """`afterwards` is the last thing that the thread does."""
        thread = threading.Thread(target=self._run, args=[afterwards], name="ddpwatch", daemon=True)
        thread.start()
        self._thread = thread

    def submit(self, snapshot: Snapshot, *, waiting: bool = False) -> None:
        self._expire(time.monotonic() - _SLACK, self._is_awaited_no_more)
        if not self._pending.add(snapshot, waiting=waiting):
            self._diagnostics.dropped_checks += 1
            self._diagnostics.once(
                "dropped",
                f"rank {self._rank} drops checks, since earlier ones still await their verdict; "
                "if all ranks are at work, raise every=",
            )
        self._wake.put(None)

    def await_verdict(self, step: int) -> None:
        if check := self._pending.get(step):
            self._pending.wait(check, lambda: check.deadline + _SLACK)
            self._pending.expire(check, self._unanswered)

    def flush(self) -> None:
        deadline = time.monotonic() + self._timing.timeout
        self._worker.activity = Activity.FLUSHED
        self._wake.put(None)
        for check in self._pending.awaited():
            self._pending.wait(check, lambda: deadline)
            self._pending.expire(check, self._unanswered)
        polled = threading.Event()  # For verdicts on checks that this rank had no part in.
        self._wake.put(polled)
        polled.wait(min(deadline - time.monotonic(), 1.0))

    def resume(self) -> None:
        """Call at each step."""
        if self._worker.activity is Activity.FLUSHED:
            self._worker.activity = Activity.ACTIVE
            self._wake.put(None)

    def stop(self) -> None:
        """The thread finishes the last checks and ends. This does not wait for it."""
        self._stopped = self._stopped or time.monotonic()
        self._worker.activity = Activity.FLUSHED
        self._wake.put(None)

    def join(self) -> None:
        """A thread that leaves a store call while the interpreter shuts down aborts it."""
        self.stop()
        if self._stopped and self._thread and self._thread is not threading.current_thread():
            deadline = self._stopped + _CLOSE + self._timing.for_exits + _SLACK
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
                self._diagnostics.background_seconds = time.thread_time()
                polled = self._sleep()
            self._expire(math.inf, self._is_awaited_no_more)
            self._attempt(self._close_session)
        finally:
            self._store.disconnect()
            self._connection.release()
            afterwards()

    def _turn(self, *, poll: bool) -> None:
        worker = self._worker
        active, now = worker.send(), time.monotonic()
        if active or (self._next_poll == math.inf and self._pending.awaited()):
            # No verdict can be there yet, and in a large job each poll counts.
            self._next_poll = min(self._next_poll, now + self._timing.shortest_pause)
        if self._coordinator:
            closing = self._stopped is not None and now - self._stopped > _HURRY
            if self._coordinator.work(now, closing=closing):
                active = poll = True
        if poll or now >= self._next_poll:
            active |= worker.listen()
            expecting = self._pending.awaited() or (worker.listens and not self._coordinator)
            pause = worker.pause(0 if active else now - self._active)
            self._next_poll = now + pause if expecting else math.inf
        if active:
            self._active = time.monotonic()
        self._expire(math.inf if worker.dismissed else time.monotonic(), self._may_give_up)

    def _sleep(self) -> list[threading.Event]:
        now = time.monotonic()
        timing, idle = self._timing, now - self._active
        if self._worker.quiet and (self._coordinator is None or self._coordinator.idle):
            pause = timing.quiet_pause(idle)
        else:
            pause = timing.coordinator_pause(idle) if self._coordinator else timing.pause(idle)
        if self._stopped:
            pause = min(pause, _PAUSE_AT_EXIT)
        for label in (self._next_poll, self._pending.next_deadline()):
            pause = min(pause, label - now) if now < label else pause
        signals = []
        with contextlib.suppress(queue.Empty):
            signals.append(self._wake.get(timeout=pause))
            self._active = time.monotonic()
            while True:
                signals.append(self._wake.get_nowait())
        return [signal for signal in signals if signal]

    def _attempt(self, action: Callable[[], None]) -> None:
        if time.monotonic() < self._next_attempt:
            return
        try:
            self._in_store = True
            action()
            self._retry = 0.0
        except StoreUnreachable as error:
            self._retry = min(2 * self._retry or 0.5, _LONGEST_RETRY)
            self._next_attempt = time.monotonic() + self._retry
            if self._pending.awaited() and not self._stopped:
                self._diagnostics.count(Stage.EXCHANGE)
                self._recipient.cut_off(printable(first_line(error)))
        except Exception as error:
            self._diagnostics.fault(Stage.EXCHANGE, error)
        finally:
            self._in_store = False

    def _is_done(self) -> bool:
        if self._stopped is None:
            return False
        settled = not self._pending.awaited() and (
            self._coordinator is None or self._coordinator.idle
        )
        return settled or bool(self._retry) or time.monotonic() - self._stopped > _CLOSE

    def _close_session(self) -> None:
        if self._coordinator is None:
            self._worker.send()
            self._worker.leave()
            return
        # Ranks that polled a store whose host has exited would print C++ traces.
        self._coordinator.close()
        deadline = time.monotonic() + self._timing.for_exits
        while not self._coordinator.all_exited and time.monotonic() < deadline:
            time.sleep(0.005)
            self._coordinator.note_exits(time.monotonic())
        if self._coordinator.all_exited:
            self._coordinator.clear()

    def _publish(self, verdict: Verdict, committed: bool) -> Verdict:
        for check in self._pending.awaited() if committed else ():
            self._pending.extend(check, self._delivery)
        raising = self._timing.raises and verdict.report.step > 0
        return self._recipient.publish(verdict, raising=raising)

    def _expire(self, now: float, allowed: Callable[[PendingCheck], bool]) -> None:
        for check in self._pending.overdue(now):
            if allowed(check):
                self._pending.expire(check, self._unanswered)

    def _may_give_up(self, check: PendingCheck) -> bool:
        if self._worker.dismissed or self._worker.may_give_up(check):
            return True
        self._pending.extend(check, self._delivery)
        return False

    def _is_awaited_no_more(self, check: PendingCheck) -> bool:
        """Without asking the gate, for which there must have been the time."""
        return self._stopped is not None or time.monotonic() - check.deadline >= _SLACK

    def _unanswered(self, step: int) -> None:
        check = self._pending.get(step)
        if self._worker.has_knocked and not (self._worker.joined or self._coordinator):
            reason = "rank 0 has not called attach(), which every rank must"
        elif self._retry:
            reason = "the job's store cannot be reached"
        elif self._worker.dismissed:
            reason = "rank 0, which judges, has detached or exited"
        elif check and not all(part.done() for part in check.snapshot.parts()):
            reason = "the GPU has not delivered the fingerprints"
        elif self._coordinator or (
            self._in_store and self._thread is not threading.current_thread()
        ):
            reason = "the job's store, or another rank, does not answer"
        else:
            reason = "rank 0, which judges, does not answer"
        self._recipient.unanswered(step, reason)
