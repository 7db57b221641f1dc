"""One key decides whether all ranks raise at a check, so that a timeout cannot split them.

It holds the last step at which a rank gave up waiting, and the last one to which the judge
committed. Whoever comes first for a step wins.
"""

import struct

from ddpwatch.transport.store import Mailbox

_STEPS = struct.Struct("<qq")
_ATTEMPTS = 8


def commit(mailbox: Mailbox, key: str, first_step: int, last_step: int) -> bool:
    """False if a rank has already gone on from a check at these steps."""
    for _ in range(_ATTEMPTS):
        seen, aborted, committed = _read(mailbox, key)
        if aborted >= first_step:
            return False
        value = _STEPS.pack(aborted, max(committed, last_step))
        if mailbox.swap(key, seen, value) == value:
            return True
    return False


def abort(mailbox: Mailbox, key: str, step: int) -> bool:
    """False if the judge was first, and its ruling is on the way."""
    for _ in range(_ATTEMPTS):
        seen, aborted, committed = _read(mailbox, key)
        if committed >= step:
            return False
        value = _STEPS.pack(step, committed)
        if aborted >= step or mailbox.swap(key, seen, value) == value:
            break
    return True


def _read(mailbox: Mailbox, key: str) -> tuple[bytes, int, int]:
    seen = mailbox.peek(key)
    aborted, committed = _STEPS.unpack(seen) if len(seen) == _STEPS.size else (0, 0)
    return seen, aborted, committed
