"""Parses a pickle into plain data. No name in it is imported, looked up or called.

torch's weights_only loader is as safe, but rejects a whole file for one class that it does not
know, and cannot parse the protocol in which a distributed checkpoint writes its `.metadata`.
"""

import pickle
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any

from ddpwatch.checkpoints.errors import Unusable

STORAGE = "<storage>"


@dataclass(eq=False, repr=False, slots=True)
class InertObject:
    """A record of a class, a function or a call, and of the arguments and state it was given."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    elements: list[Any] = field(default_factory=list)

    def __call__(self, *args: Any) -> "InertObject":
        return InertObject(self.name, args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    @property
    def attributes(self) -> dict[Any, Any]:
        """The instance's `__dict__` and slots, or nothing if its state has another form."""
        halves = self.state if isinstance(self.state, tuple) else (self.state,)
        if len(halves) > 2 or not all(half is None or isinstance(half, dict) for half in halves):
            return {}
        return {key: value for half in halves if half for key, value in half.items()}


def sizes(value: Any) -> tuple[int, ...]:
    """Returns a tuple, or the record of a torch.Size, as a tuple."""
    return tuple(value.args[0] if isinstance(value, InertObject) else value)


@dataclass(frozen=True)
class Parsed:
    """A pickle's value, as plain data."""

    value: Any
    storages: tuple[InertObject, ...]


def parse_pickle(stream: IO[bytes]) -> Parsed:
    """Reads one pickle, and leaves the stream just after it."""
    parser = _Parser(stream)
    try:
        return Parsed(parser.load(), tuple(parser.storages))
    except (EOFError, struct.error, IndexError, KeyError, ValueError, pickle.PickleError) as error:
        cause = "damaged: its pickle is not valid" if stream.read(1) else "truncated in its pickle"
        raise Unusable(cause) from error


# This extends the Python unpickler, since the C one creates instances only of real classes, and
# sizes its memo by a number that it takes from the file.
class _Parser(pickle._Unpickler):
    """An unpickler that imports and calls nothing."""

    stack: list[Any]

    def __init__(self, stream: IO[bytes]) -> None:
        # latin-1 accepts any byte string that Python 2 wrote.
        super().__init__(stream, encoding="latin-1")
        self.storages: list[InertObject] = []

    def find_class(self, module: str, name: str) -> InertObject:
        return InertObject(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        # The inherited method would hand out real objects from copyreg's cache.
        self.stack.append(InertObject(f"<extension {code}>"))

    def persistent_load(self, pid: Any) -> Any:
        kind, *details = pid
        if kind == "module":  # The old format keeps a module's source text beside its class.
            return details[0]
        self.storages.append(InertObject(STORAGE, tuple(details)))
        return self.storages[-1]

    def _instantiate_record(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = InertObject(self.stack[-1].name, tuple(args))

    def _instantiate_record_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._instantiate_record()
        self.stack[-1].pairs.extend(keywords.items())

    dispatch: Any = pickle._Unpickler.dispatch | {  # type: ignore[misc]
        pickle.REDUCE[0]: _instantiate_record,
        pickle.NEWOBJ[0]: _instantiate_record,
        pickle.NEWOBJ_EX[0]: _instantiate_record_with_keywords,
    }
