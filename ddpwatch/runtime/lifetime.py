"""Starts a monitor's threads, and ends them before the process or its process group ends."""

import atexit
import math
import multiprocessing.util
import os
import sys
import weakref

from ddpwatch.compat import internals
from ddpwatch.core.context import MonitorContext, Stage
from ddpwatch.exchange.thread import ExchangeThread
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.runtime.stepper import Stepper

_BEFORE_QUEUES_CLOSE = 100
_NO_ERRORS = (StopIteration, GeneratorExit)


class Lifetime:
    """The exit hooks of one monitor. They keep neither the model nor the monitor alive."""

    def __init__(
        self,
        context: MonitorContext,
        exchange: ExchangeThread,
        reporter: Reporter,
        stepper: Stepper,
    ) -> None:
        self._exchange, self._reporter, self._diagnostics = exchange, reporter, context.diagnostics
        self._stepper, self._pid, self._ended = weakref.ref(stepper), os.getpid(), False
        self._earlier_error = id(_current_error())
        assert stepper.sampler
        self._checks = stepper.checks
        atexit.register(self.end)
        # A forked multiprocessing worker, as a rank may be, leaves without running atexit.
        self._at_worker_exit = multiprocessing.util.Finalize(
            None, self.end, exitpriority=_BEFORE_QUEUES_CLOSE
        )
        self._at_destroy = None
        if context.world.initialized:
            self._at_destroy = weakref.finalize(internals.default_store(), self.end)
            self._at_destroy.atexit = False
        for stop in (exchange.stop, stepper.sampler.counter.backward.unwatch):
            weakref.finalize(stepper, stop).atexit = False
        with self._diagnostics.guard(Stage.EXCHANGE, "cannot start the background thread"):
            self._diagnostics.verdict_thread.start("ddpwatch-verdict")
            exchange.start(afterwards=self._close)

    def end(self) -> None:
        # A forked child has neither the threads nor the right to the store.
        if self._ended or os.getpid() != self._pid:
            return
        in_handler = self._diagnostics.verdict_thread.is_current()
        with self._diagnostics.guard(Stage.EXCHANGE):
            if (error := _current_error()) and id(error) != self._earlier_error:
                self._reporter.on_error(type(error).__name__)
            if stepper := self._stepper():
                stepper.close(in_training=in_handler)
            if in_handler:
                # In a log handler. The exchange thread is waiting for it, and will do the rest.
                return self._exchange.stop()
            self._exchange.join()
            self._checks.expire(math.inf)
        self._close()

    def _close(self) -> None:
        self._reporter.close()
        self._ended = True
        atexit.unregister(self.end)
        self._at_worker_exit.cancel()
        if self._at_destroy:
            self._at_destroy.detach()


def _current_error() -> BaseException | None:
    """Returns the exception that is being handled, or that has ended the script."""
    fatal = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # A prompt goes on.
    error = sys.exc_info()[1] or fatal
    orderly = isinstance(error, _NO_ERRORS) or (isinstance(error, SystemExit) and not error.code)
    return None if orderly else error
