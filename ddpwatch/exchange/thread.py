"""The thread that makes all of a monitor's calls to the store, and what it does as it wakes."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from ddpwatch.core.context import MonitorContext, Stage
from ddpwatch.core.text import first_line, printable
from ddpwatch.exchange.coordinator_driver import CoordinatorDriver
from ddpwatch.exchange.endpoints import CoordinatorEndpoint, WorkerEndpoint
from ddpwatch.exchange.queues import Outputs
from ddpwatch.exchange.timing import GRACE, Timing
from ddpwatch.exchange.worker import Worker
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.transport.store import StoreClient, StoreConnector, StoreUnreachable, next_ordinal
from ddpwatch.verdict.analyzer import Analyzer

# Seconds after `stop` at which rank 0 waits for no more digests, and every rank for no verdict.
_LAST_DIGESTS, LAST_VERDICTS = 2.0, 3.0
_PAUSE_AT_EXIT = 0.05
_LONGEST_RETRY = 30.0


class ExchangeLoop:
    """Runs this rank's worker and, on rank 0, the coordinator's driver. It never raises."""

    def __init__(
        self,
        context: MonitorContext,
        store: StoreClient,
        ordinal: int,
        counter: StepCounter,
        analyzer: Analyzer,
        outputs: Outputs,
    ) -> None:
        self.worker = Worker(context, WorkerEndpoint(context, store, ordinal), counter, outputs)
        self._driver = None
        if context.world.rank == 0:
            endpoint = CoordinatorEndpoint(context, store, ordinal)
            self.worker.endpoint.own_details = endpoint.own_details
            self._driver = CoordinatorDriver(context, endpoint, analyzer, outputs, self.worker)
        self._timing, self._outputs = Timing.of(context), outputs
        self._diagnostics, self._clock = context.diagnostics, context.clock
        self._last_active = self._clock()
        self._next_receive = self._next_attempt = self._retry_pause = 0.0
        self._stopped: float | None = None

    def run_once(self, *, woken: bool, receive: bool = False, stopped: float | None = None) -> None:
        """`receive` reads the store even if that is not due. `stopped` is when the job ended."""
        self._stopped = stopped
        if woken:
            self._last_active = self._clock()
        self._attempt(lambda: self._exchange(receive=receive))
        self.worker.abandon(self._clock() - (0 if stopped else GRACE), self.timeout_reason)

    def pause(self) -> float:
        now, timing = self._clock(), self._timing
        idle = now - self._last_active
        if self.worker.quiet and (self._driver is None or self._driver.idle):
            pause = timing.quiet_pause(idle)
        else:
            pause = timing.coordinator_pause(idle) if self._driver else timing.pause(idle)
        if self._stopped:
            pause = min(pause, _PAUSE_AT_EXIT)
        for moment in (
            self._next_receive,
            self.worker.pending.next_deadline(),
            self.worker.leave_by,
        ):
            pause = min(pause, moment - now) if now < moment else pause
        return pause

    def is_done(self) -> bool:
        if self._stopped is None:
            return False
        idle = not self.worker.pending.awaited() and (self._driver is None or self._driver.idle)
        return idle or bool(self._retry_pause) or self._clock() - self._stopped > LAST_VERDICTS

    def close(self) -> None:
        self.worker.abandon(math.inf, self.timeout_reason)
        self._attempt(self._say_exited)

    def timeout_reason(self, step: int, *, stuck: bool = False) -> str:
        """Only reads, so the training thread may call it when the exchange thread is `stuck`."""
        endpoint, check = self.worker.endpoint, self.worker.pending.get(step)
        if endpoint.register_attempts and not (endpoint.registered or self._driver):
            return "rank 0 has not called attach(), which every rank must"
        if self._retry_pause:
            return "the job's store cannot be reached"
        if self.worker.coordinator_closed:
            return "rank 0, which compares the ranks, has detached or exited"
        if check and not check.submitted.snapshot.done():
            return "the GPU has not delivered the fingerprints"
        if self._driver or stuck:
            return "the job's store, or another rank, does not answer"
        return "rank 0, which compares the ranks, does not answer"

    def _exchange(self, *, receive: bool) -> None:
        worker, timing = self.worker, self._timing
        active = worker.send(self._clock(), stopping=self._stopped is not None)
        now = self._clock()
        if active or (self._next_receive == math.inf and worker.pending.awaited()):
            # No verdict can be there yet, and in a large job each poll counts.
            self._next_receive = min(self._next_receive, now + timing.shortest_pause)
        closing = self._stopped is not None and now - self._stopped > _LAST_DIGESTS
        if self._driver and self._driver.poll(now, closing=closing):
            active = receive = True
        if receive or now >= self._next_receive:
            active |= worker.receive(now)
            listens = self._driver is None and timing.listens(worker.endpoint.info)
            pause = worker.pause(0 if active else now - self._last_active)
            self._next_receive = now + pause if listens or worker.pending.awaited() else math.inf
        if active:
            self._last_active = self._clock()
        worker.time_out(self._clock(), self.timeout_reason)

    def _say_exited(self) -> None:
        if self._driver:
            self._driver.close(self._timing.for_exits)
        else:
            self.worker.send(self._clock(), stopping=True)
            self.worker.say_exited(finished=True)

    def _attempt(self, action: Callable[[], None]) -> None:
        """Runs it, unless the store failed a short while ago."""
        if self._clock() < self._next_attempt:
            return
        try:
            action()
            self._retry_pause = 0.0
        except StoreUnreachable as error:
            self._retry_pause = min(2 * self._retry_pause or 0.5, _LONGEST_RETRY)
            self._next_attempt = self._clock() + self._retry_pause
            if self.worker.pending.awaited() and not self._stopped:
                self._diagnostics.count(Stage.EXCHANGE)
                self._outputs.on_store_lost(printable(first_line(error)))
        except Exception as error:
            self._diagnostics.fault(Stage.EXCHANGE, error)


class ExchangeThread:
    """Runs an ExchangeLoop in the background. A frozen store can block it for good."""

    def __init__(
        self, context: MonitorContext, counter: StepCounter, analyzer: Analyzer, outputs: Outputs
    ) -> None:
        self._connector = connector = StoreConnector(context.world)
        self._store = store = StoreClient(connector.open)
        self.loop = ExchangeLoop(
            context, store, next_ordinal(context.world), counter, analyzer, outputs
        )
        self._timing, self._diagnostics = Timing.of(context), context.diagnostics
        self._thread: threading.Thread | None = None
        self._stopped: float | None = None
        self._busy = False

    def start(self, afterwards: Callable[[], None]) -> None:
        """`afterwards` is the last thing that the thread does."""
        thread = threading.Thread(target=self._run, args=[afterwards], name="ddpwatch", daemon=True)
        thread.start()
        self._thread = thread

    def stop(self) -> None:
        """The thread finishes the last checks and ends. This does not wait for it."""
        self._stopped = self._stopped or time.monotonic()
        self.loop.worker.queues.wake()

    def join(self) -> None:
        """A thread that leaves a store call while the interpreter shuts down aborts it."""
        self.stop()
        if self._stopped and self._thread and self._thread is not threading.current_thread():
            deadline = self._stopped + LAST_VERDICTS + self._timing.for_exits + GRACE
            self._thread.join(deadline - time.monotonic())
        self._connector.release()

    def timeout_reason(self, step: int) -> str:
        """For a check that the training thread gives up before this thread has."""
        return self.loop.timeout_reason(step, stuck=self._busy)

    def _run(self, afterwards: Callable[[], None]) -> None:
        try:
            wakeups: list[threading.Event | None] = []
            while True:
                polled, self._busy = list(filter(None, wakeups)), True
                self.loop.run_once(woken=bool(wakeups), receive=bool(polled), stopped=self._stopped)
                self._diagnostics.exchange_seconds, self._busy = time.thread_time(), False
                for event in polled:
                    event.set()
                if self.loop.is_done():
                    break
                wakeups = self._sleep(self.loop.pause())
            self.loop.close()
        finally:
            self._store.disconnect()
            self._connector.release()
            afterwards()

    def _sleep(self, seconds: float) -> list[threading.Event | None]:
        wakeups, source = [], self.loop.worker.queues.wakeups
        with contextlib.suppress(queue.Empty):
            wakeups.append(source.get(timeout=seconds))
            while True:
                wakeups.append(source.get_nowait())
        return wakeups
