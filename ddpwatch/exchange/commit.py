"""One key decides whether all ranks raise at a check, so that a timeout cannot split them.

It holds the last step at which a rank gave up waiting, and the last one to which the coordinator
committed. Whoever comes first for a step wins.
"""

import struct

from ddpwatch.transport.store import StoreClient

_STEPS = struct.Struct("<qq")
_ATTEMPTS = 8


def commit(store: StoreClient, key: str, first_step: int, last_step: int) -> bool:
    """False if a rank has already gone on from a check at these steps."""
    for _ in range(_ATTEMPTS):
        seen, aborted, committed = _read(store, key)
        if aborted >= first_step:
            return False
        value = _STEPS.pack(aborted, max(committed, last_step))
        if store.swap(key, seen, value) == value:
            return True
    return False


def abort(store: StoreClient, key: str, step: int) -> bool:
    """False if the coordinator was first, and its verdict is on the way."""
    for _ in range(_ATTEMPTS):
        seen, aborted, committed = _read(store, key)
        if committed >= step:
            return False
        value = _STEPS.pack(step, committed)
        if aborted >= step or store.swap(key, seen, value) == value:
            break
    return True


def _read(store: StoreClient, key: str) -> tuple[bytes, int, int]:
    seen = store.peek(key)
    aborted, committed = _STEPS.unpack(seen) if len(seen) == _STEPS.size else (0, 0)
    return seen, aborted, committed
