"""Does the coordinator's I/O on rank 0."""

import contextlib
import functools
import threading
import time
from collections import deque
from dataclasses import replace

from ddpwatch.core.context import MonitorContext
from ddpwatch.exchange.coordinator.coordinator import Coordinator, Input
from ddpwatch.exchange.endpoints import CoordinatorEndpoint
from ddpwatch.exchange.messages import Command, CoordinatorMessage, ErrorCount, Fault, Publish
from ddpwatch.exchange.queues import Outputs
from ddpwatch.exchange.timing import Timing
from ddpwatch.exchange.worker import Worker
from ddpwatch.transport.store import StoreUnreachable
from ddpwatch.verdict.analyzer import Analyzer

_EXIT_POLL_SECONDS = 0.005


class CoordinatorDriver:
    """Gives the coordinator the messages from the store, and carries out its commands."""

    def __init__(
        self,
        context: MonitorContext,
        endpoint: CoordinatorEndpoint,
        analyzer: Analyzer,
        outputs: Outputs,
        worker: Worker,
    ) -> None:
        self._coordinator = Coordinator(Timing.of(context), analyzer, context.clock())
        self._endpoint, self._outputs, self._worker = endpoint, outputs, worker
        self._diagnostics, self._clock = context.diagnostics, context.clock
        self._received: list[Input] = []
        self._last_poll = context.clock()
        self._held: deque[tuple[CoordinatorMessage, threading.Event | None]] = deque()
        """Unsent messages that end checks. One with an event is held until that is set."""

    @property
    def idle(self) -> bool:
        return self._coordinator.idle and not self._held

    def poll(self, now: float, *, closing: bool = False) -> bool:
        """Returns whether anything happened."""
        active = self._endpoint.register_workers()
        self._received += self._endpoint.receive()  # Keeps those read before the store failed.
        received, self._received = self._received, []
        unread_for, self._last_poll = now - self._last_poll, now
        if received or not self._coordinator.idle:  # Most polls of a long job skip this.
            process = functools.partial(
                self._coordinator.process, received, now, unread_for=unread_for, closing=closing
            )
            for command in self._diagnostics.verdict_thread.call(process):
                self._execute(command)
        self._send_ready(everything=closing)
        return self._endpoint.write_queued() or active or bool(received)

    def close(self, timeout: float) -> None:
        """Waits for the workers to stop polling: a store whose host has exited prints traces."""
        self._send_ready(everything=True)
        self._endpoint.send(CoordinatorMessage(closing=True))
        self._endpoint.write_queued()
        self._worker.send_last_check(finished=True)
        deadline = time.monotonic() + timeout
        self._received += self._endpoint.receive()
        while not self._endpoint.all_exited and time.monotonic() < deadline:
            time.sleep(_EXIT_POLL_SECONDS)
            self._received += self._endpoint.receive()
        self._compare_last_checks()
        if self._endpoint.all_exited:
            self._endpoint.clear()

    def _compare_last_checks(self) -> None:
        end = functools.partial(self._coordinator.end, self._received, self._clock())
        for command in self._diagnostics.verdict_thread.call(end):
            if isinstance(command, Publish):
                self._worker.queues.events.put(self._outputs.publish(command.verdict))
            else:
                self._execute(command)

    def _execute(self, command: Command) -> None:
        match command:
            case CoordinatorMessage() if command.finished:
                # A late rank must not go on before it has heard a verdict that is held.
                self._held.append((command, None))
            case CoordinatorMessage():
                self._endpoint.send(command)
            case Publish():
                self._publish(command)
            case Fault(stage, error, what):
                self._diagnostics.fault(stage, error, what)
            case ErrorCount(_, stage, errors):
                self._diagnostics.count(stage, errors)

    def _publish(self, command: Publish) -> None:
        committed = False
        with contextlib.suppress(StoreUnreachable):  # The verdict must not be lost with the store.
            if command.verdict.new_incident:  # Writing its report may take a while.
                self._send_ready(everything=False)
                self._endpoint.write_queued()
            if command.commit_steps and (committed := self._endpoint.commit(command.commit_steps)):
                # A slow report file must not make rank 0 alone miss the verdict.
                self._worker.extend_deadlines(self._clock())
        verdict = self._outputs.publish(replace(command.verdict, committed=committed))
        # The ranks raise as soon as they have it, and the metrics end with the job.
        alerted = self._outputs.deliver_alert(self._worker.queues.wake) if committed else None
        message = CoordinatorMessage(verdict=verdict, finished=command.finished)
        self._held.append((message, alerted))

    def _send_ready(self, *, everything: bool) -> None:
        while self._held:
            message, alerted = self._held[0]
            if alerted and not (alerted.is_set() or everything):
                return
            self._held.popleft()
            self._endpoint.send(message)
