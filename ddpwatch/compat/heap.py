"""Finds live objects by their class. The time grows with the heap and with the subclasses."""

import gc
import weakref
from collections.abc import Iterable, Mapping
from itertools import chain, compress, starmap
from typing import Any


def instances(*bases: type) -> list[Any]:
    """Returns the live instances. It tests types, since `isinstance` would wake lazy proxies."""
    found = [weakref.ref(each) for each in _of_exact_types(with_subclasses(bases))]
    if found:  # Some may be garbage that awaits collection, and which those are differs by rank.
        gc.collect()
    return [alive for ref in found if (alive := ref()) is not None]


def with_subclasses(bases: Iterable[type]) -> dict[int, type]:
    """Returns the classes and all their subclasses by id, since a class may be unhashable."""
    kinds: dict[int, type] = {}
    pending = list(bases)
    while pending:
        if id(kind := pending.pop()) not in kinds:
            kinds[id(kind)] = kind
            pending += type.__subclasses__(kind)
    return kinds


def _of_exact_types(kinds: Mapping[int, type]) -> list[Any]:
    """Returns the objects whose type is in `kinds`, from among the referrers of those types.

    A tuple that another thread is still filling may refer to one too. That thread gets a
    SystemError if it finishes the tuple while a list here holds it. Python switches threads at
    calls and in loops, so neither may come between filling the list and filtering it.
    """
    found: list[Any] = []
    referrers = chain.from_iterable(starmap(gc.get_referrers, [kinds.values()]))  # noqa: TID251
    wanted = compress(found, map(kinds.__contains__, map(id, map(type, found))))
    found[:] = referrers
    found[:] = wanted
    return found
