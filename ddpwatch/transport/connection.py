"""Reaches the job's store without getting in the job's way."""

import datetime
import resource
import socket
import weakref
from typing import Any

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.core.context import World

_SPARE_DESCRIPTORS = 256
_CONNECT_TIMEOUT = datetime.timedelta(seconds=30)
_PROBE_SECONDS = 1.0

_monitors: "weakref.WeakKeyDictionary[dist.Store, int]" = weakref.WeakKeyDictionary()


def next_ordinal(world: World) -> int:
    """Counts one more monitor, and returns how many this rank had on this process group before."""
    if world.size == 1:
        return 0
    store = internals.default_store()
    _monitors[store] = _monitors.get(store, 0) + 1
    return _monitors[store] - 1


class StoreConnector:
    """Opens a connection of ddpwatch's own to the job's store.

    Make it on the training thread. `open` may block, and belongs on the background one.
    """

    def __init__(self, world: World) -> None:
        store: Any = dist.HashStore()
        monitors = 0
        if world.size > 1:
            store = internals.default_store()
            monitors = _monitors.get(store, 0)
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        # On the store's host this also keeps the server up until the last check is done.
        self._shared: dist.Store | None = store
        self._own = _has_headroom(world.size * (2 + monitors))
        self._opened = False

    def open(self) -> dist.Store:
        store = self._shared
        if store is None:
            raise ConnectionError("the process group was destroyed")
        if not isinstance(store, dist.TCPStore):
            return store
        if self._opened:  # torch would retry a dead host, and print a C++ trace each time.
            socket.create_connection((store.host, store.port), _PROBE_SECONDS).close()
        self._opened = True
        if not self._own:
            return store
        # A client serves one call at a time, and the job may wait on its own for minutes.
        return dist.TCPStore(store.host, store.port, timeout=_CONNECT_TIMEOUT)

    def release(self) -> None:
        self._shared = None


def _has_headroom(connections: int) -> bool:
    """Returns whether the store's host has descriptors to spare, given a limit like ours."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit == resource.RLIM_INFINITY or connections + _SPARE_DESCRIPTORS < limit
