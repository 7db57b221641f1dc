"""A c10d store, through operations that never wait for a key."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_ABSENT = b"?"
_LONGEST_VALUE = 4 << 20
"""A TCPStore drops a connection that sends it more than 8 MiB at once."""
_PART = 1 << 20
"""The size of one part of a large value. The client and the store each copy it several times."""
_MAX_PARTS = 1024
_DRAIN_ATTEMPTS = 3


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
