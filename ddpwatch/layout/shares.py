"""Divides a model among its optimizers' monitors, so that each tensor has one to explain it."""

import fnmatch
import glob
from collections.abc import Iterator, Sequence, Set
from typing import Any

from ddpwatch.core.text import bare_name
from ddpwatch.layout.tensors import TensorRef


def held_by(optimizer: Any) -> dict[int, int]:
    """The position of each of the optimizer's parameters, by its id."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return {id(parameter): position for position, parameter in enumerate(parameters)}


def patterns(found: Sequence[TensorRef], unwatched: Set[int]) -> tuple[str, ...]:
    """For `ignore=`: globs that match the tensors with these ids, and no others.

    They are few and wide, since each is tried on every name.
    """
    paths = [(path, id(tensor) in unwatched) for path, _, tensor, *_ in found]
    kept = [name for path, out in paths if not out for name in {path, bare_name(path)}]
    fits: dict[str, bool] = {}

    def spares_the_rest(pattern: str) -> bool:
        if pattern not in fits:
            fits[pattern] = not any(fnmatch.fnmatchcase(name, pattern) for name in kept)
        return fits[pattern]

    chosen = (next(filter(spares_the_rest, _globs(path)), None) for path, out in paths if out)
    return tuple(dict.fromkeys(filter(None, chosen)))


def _globs(path: str) -> Iterator[str]:
    """Those that match the path, widest first."""
    exact = glob.escape(path).split(".")
    for parts in (["*" if part.isdigit() else part for part in exact], exact):
        yield from (".".join([*parts[:length], "*"]) for length in range(1, len(parts)))
        yield ".".join(parts)
