"""Ends a monitor's background work before the process or its process group does."""

import atexit
import multiprocessing.util
import os
import weakref
from collections.abc import Callable

from ddpwatch.compat import internals
from ddpwatch.compat.world import World

_BEFORE_QUEUES_CLOSE = 100


class Lifetime:
    def __init__(self, world: World, end: Callable[[], None]) -> None:
        self._pid = os.getpid()
        self._end: Callable[[], None] | None = end
        atexit.register(self.end)
        # A forked multiprocessing worker, as a rank may be, leaves without running atexit.
        self._at_worker_exit = multiprocessing.util.Finalize(
            None, self.end, exitpriority=_BEFORE_QUEUES_CLOSE
        )
        self._at_destroy = None
        if world.initialized:
            self._at_destroy = weakref.finalize(internals.default_store(), self.end)
            self._at_destroy.atexit = False

    def is_ours(self) -> bool:
        """False in a forked child, which has neither the thread nor the right to the store."""
        return os.getpid() == self._pid

    def end(self) -> None:
        if (end := self._end) and self.is_ours():
            end()
            self.forget()

    def forget(self) -> None:
        """The work is over. Lets go of all that the hooks hold."""
        self._end = None
        atexit.unregister(self.end)
        self._at_worker_exit.cancel()
        if self._at_destroy:
            self._at_destroy.detach()
