"""A thread that owns some state. Other threads change that state by giving it calls to run."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")
_Task = tuple[futures.Future[Any], Callable[[], Any]]


class TaskThread:
    """Runs calls one at a time, in order. Before `start` and after `stop`, the caller runs them.

    A ThreadPoolExecutor refuses calls at interpreter exit, which is when the last check ends.
    """

    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = False

    def start(self, name: str) -> None:
        thread = threading.Thread(target=self._serve, name=name, daemon=True)
        thread.start()
        self._thread = thread

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def submit(self, call: Callable[[], T]) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        thread = self._thread
        if thread is None or self.is_current() or not thread.is_alive():
            _run(future, call)
            if isinstance(interrupt := future.exception(), KeyboardInterrupt):
                raise interrupt
        else:
            self._tasks.put((future, call))
            if self._stopped:  # The thread may have looked at its queue for the last time.
                self._run_queued()
        return future

    def call(self, call: Callable[[], T]) -> T:
        return self.submit(call).result()

    def catch_up(self, seconds: float) -> None:
        """Waits, for so long at most, until the calls that were submitted have run."""
        futures.wait([self.submit(lambda: None)], seconds)

    def stop(self, seconds: float) -> None:
        """Ends the thread after the calls that were submitted, and waits so long for that."""
        self.submit(lambda: setattr(self, "_stopped", True))
        if self._thread and not self.is_current():
            self._thread.join(seconds)

    def _serve(self) -> None:
        while not self._stopped:
            _run(*self._tasks.get())
            self.cpu_seconds = time.thread_time()
        self._run_queued()

    def _run_queued(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                _run(*self._tasks.get_nowait())


def _run(future: futures.Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:  # A log handler may call sys.exit, and someone awaits this.
        future.set_exception(error)
