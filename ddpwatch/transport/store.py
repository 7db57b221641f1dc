"""The job's store: a connection of ddpwatch's own, a client, and key prefixes that are new."""

import datetime
import re
import resource
import secrets
import socket
import time
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch.distributed as dist

from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Ranks

_ABSENT = b"?"
_LONGEST_VALUE = 4 << 20
"""A TCPStore drops a connection that sends it more than 8 MiB at once."""
_PART = 1 << 20
"""The size of one part of a large value. The client and the store each copy it several times."""
_MAX_PARTS = 1024
_DRAIN_ATTEMPTS = 3

_SPARE_DESCRIPTORS = 256
_CONNECT_TIMEOUT = datetime.timedelta(seconds=30)
_PROBE_SECONDS = 1.0
_REQUEST = re.compile(rb"<(\d{1,7}):([0-9a-f]{16})>")
_PREFIX = re.compile(rb"dw/[0-9a-f]+")
_POLL_SECONDS = 0.005


class StoreUnreachable(Exception):
    """The store did not answer. The next operation connects again."""


class StoreClient:
    """Reads and writes bytes by key, and connects again after a failure."""

    def __init__(self, connect: Callable[[], dist.Store]) -> None:
        self._connect = connect
        self._store: dist.Store | None = None
        self._taken: dict[str, bytes] = {}

    def peek(self, key: str) -> bytes:
        """Returns the value, or no bytes if there is no such key."""
        value = self.swap(key, _ABSENT, _ABSENT)
        return b"" if value == _ABSENT else value

    def swap(self, key: str, expected: bytes, value: bytes) -> bytes:
        """Sets the key if it holds `expected`, and returns what it then holds."""
        return bytes(self._call("compare_set", key, expected, value))

    def put(self, key: str, value: bytes) -> None:
        self._call("set", key, value)

    def append(self, key: str, value: bytes) -> None:
        self._call("append", key, value)

    def delete(self, key: str) -> None:
        self._call("delete_key", key)

    def drain(self, key: str) -> bytes:
        """Takes what was appended since the last call. A key has one reader."""
        seen = self.peek(key)
        emptied = not seen
        for _ in range(_DRAIN_ATTEMPTS):
            if emptied:
                break
            if len(seen) > _LONGEST_VALUE:
                # It is too long to send back, so a frame that arrives just now is lost.
                self.put(key, b"")
                emptied = True
            elif now := self.swap(key, seen, b""):
                seen = now
            else:
                emptied = True
        fresh = seen.removeprefix(self._taken.pop(key, b""))
        if not emptied:
            self._taken[key] = seen
        return fresh

    def put_parts(self, key: str, value: bytes | bytearray) -> int:
        """Stores a value of any size. Returns the number of its parts."""
        starts = range(0, len(value), _PART)
        for part, start in enumerate(starts):
            self.put(f"{key}/{part}", bytes(memoryview(value)[start : start + _PART]))
        return len(starts)

    def take_parts(self, key: str, parts: int) -> bytearray:
        """Reads and deletes what `put_parts` stored. Raises ValueError for an impossible count."""
        if not 0 <= parts <= _MAX_PARTS:
            raise ValueError(f"a value cannot have {parts} parts")
        found, end = bytearray(parts * _PART), 0  # Growing it would leave holes in the heap.
        for part in range(parts):
            if not (value := self.peek(f"{key}/{part}")):
                break
            start, end = end, end + len(value)
            found[start:end] = value
            self.delete(f"{key}/{part}")
        del found[end:]
        return found

    def disconnect(self) -> None:
        self._store = None

    def _call(self, operation: str, *arguments: object) -> Any:
        try:
            if self._store is None:
                self._store = self._connect()
            return getattr(self._store, operation)(*arguments)
        except (RuntimeError, OSError) as error:
            self._store = None
            raise StoreUnreachable(str(error)) from None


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


class RendezvousHost:
    """The rank that chooses a key prefix that no earlier run has used.

    Keys outlive a restart of the job, so a prefix that a rank merely finds in the store may be old.
    Each guest therefore appends a random number to a well-known key, the lobby, and trusts only
    the host's reply to that number.
    """

    def __init__(self, store: StoreClient, random_bytes: int = 8) -> None:
        self.prefix = f"dw/{secrets.token_hex(random_bytes)}"
        self._store = store

    def answer(self, lobby: str, skipped: Container[int] = ()) -> bool:
        """Replies to new requests, except those of `skipped`. Returns whether there were any."""
        requests = _REQUEST.findall(self._store.drain(lobby))
        nonces = [nonce.decode() for rank, nonce in requests if int(rank) not in skipped]
        for nonce in nonces:
            self._store.put(_reply_key(nonce), self.prefix.encode())
        return bool(nonces)


class RendezvousGuest:
    """A rank that asks for the prefix. No method waits."""

    def __init__(self, store: StoreClient, lobby: str, rank: int) -> None:
        self._store, self._lobby, self._rank = store, lobby, rank
        self._nonce = secrets.token_hex(8)
        self.reply_key = _reply_key(self._nonce)

    def ask(self) -> None:
        self._store.append(self._lobby, f"<{self._rank}:{self._nonce}>".encode())

    def take_reply(self) -> str | None:
        if not _PREFIX.fullmatch(prefix := self._store.peek(self.reply_key)):
            return None
        self._store.delete(self.reply_key)
        return prefix.decode()


def agree_on_prefix(store: dist.Store, name: str, rank: int, ranks: Ranks) -> str:
    """Returns a fresh prefix once all of `ranks` have called this. The lowest is the host.

    A guest may return before the host does, and must hear from it before it calls this again.
    """
    client, lobby = StoreClient(lambda: store), f"dw/meet/{name}/{ranks[0]}"
    if rank != ranks[0]:
        guest = RendezvousGuest(client, lobby, rank)
        guest.ask()
        prefix = store.get(guest.reply_key).decode()
        client.delete(guest.reply_key)
        store.add(prefix, 1)
        return prefix
    host = RendezvousHost(client)
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while store.add(host.prefix, 0) < len(ranks) - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("ddpwatch: every rank must make this call, and some have not")
        host.answer(lobby)
        time.sleep(_POLL_SECONDS)
    client.delete(host.prefix)
    return host.prefix


def _reply_key(nonce: str) -> str:
    return f"dw/reply/{nonce}"
