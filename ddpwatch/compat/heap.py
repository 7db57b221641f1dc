"""Finds live objects by their class. The time grows with the heap and with the subclasses."""

import gc
import weakref
from typing import Any


def instances(*bases: type) -> list[Any]:
    """By type alone, since `isinstance` would wake lazy modules and proxies.

    An instance refers to its class. `gc.get_objects()` would be quicker, but its list also holds
    tuples that other threads are still filling, and makes those threads fail.
    """
    kinds: dict[int, type] = {}
    pending = list(bases)
    while pending:
        if id(kind := pending.pop()) not in kinds:
            kinds[id(kind)] = kind
            pending += type.__subclasses__(kind)
    found = [weakref.ref(o) for o in gc.get_referrers(*kinds.values()) if id(type(o)) in kinds]
    if found:  # Some may be garbage that awaits collection, and which those are differs by rank.
        gc.collect()
    return [alive for ref in found if (alive := ref()) is not None]
