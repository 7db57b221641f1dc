"""Finds out whether every rank has come to save a checkpoint."""

import secrets
import time

from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.transport.collectives import open_transport

_ALL, _SOME = b"all", b"some"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


class SaveBarrier:
    """A barrier with a timeout, after which all ranks agree on whether everyone arrived.

    A trainer can be made to save on some ranks only. A collective there would hang the job, or be
    paired with another rank's all-reduce, so this uses the store.
    """

    def __init__(self, world: World, timeout: float) -> None:
        """A collective. Keys outlive a restart of the job, so the ranks agree on a fresh prefix."""
        token = open_transport(world, None, ()).broadcast(secrets.token_hex(8).encode(), 0)
        self._prefix = f"dw/save/{token.decode()}"
        self._world, self._timeout = world, timeout
        self._step, self._number = -1, 0

    def all_arrive(self, step: int) -> bool:
        """Waits one timeout at most. Every rank that asks gets the same answer, however late."""
        self._step, self._number = step, self._number + 1 if step == self._step else 0
        if self._world.size == 1:
            return True
        store, (count, answer) = internals.default_store(), self._keys()
        last = store.add(count, 1) == self._world.size
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        # The job's client serves one call at a time, so this polls instead of waiting on it.
        while not (last or store.check([answer])) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return store.compare_set(answer, "", (_ALL if last else _SOME).decode()) == _ALL

    def clean_up(self) -> None:
        """Deletes the keys. Call it after a collective, which shows that all have read them."""
        if self._world.rank == 0 and self._world.size > 1:
            for key in self._keys():
                internals.default_store().delete_key(key)

    def _keys(self) -> tuple[str, str]:
        key = f"{self._prefix}/{self._step}/{self._number}"
        return f"{key}/count", f"{key}/answer"
