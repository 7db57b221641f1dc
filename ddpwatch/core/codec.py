"""Frozen dataclasses to and from JSON values, checked against their annotations.

Reports on disk and messages from peers both come through here, so nothing is ever unpickled and
a value of the wrong type is refused. msgspec or pydantic would add a compiled dependency.
"""

import base64
import dataclasses
import enum
import functools
import json
import math
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from ddpwatch.core.ranks import MAX_RANKS, Ranks, from_runs, ranks_of, to_runs

T = TypeVar("T")
_Convert = Callable[[Any], Any]
_Codec = tuple[_Convert, _Convert]

_MAX_INFLATED = 1 << 30


def dump(value: object, *, compact: bool = False) -> Any:
    """With `compact`, sets of ranks become runs, and fields at their default are left out."""
    kind: Any = type(value)
    return _codec(kind, compact)[0](value)


def load(kind: type[T], data: object, *, compact: bool = False) -> T:
    """Raises ValueError where `data` does not fit. Unknown keys are passed over."""
    annotation: Any = kind
    try:
        return typing.cast(T, _codec(annotation, compact)[1](data))
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error


def encode(record: object) -> bytes:
    return zlib.compress(json.dumps(dump(record, compact=True)).encode(), 1)


def decode(kind: type[T], data: bytes) -> T:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(data, _MAX_INFLATED)
        if not inflater.eof:
            raise ValueError("the record is cut short")
        return load(kind, json.loads(text), compact=True)
    except (zlib.error, RecursionError) as error:
        raise ValueError(str(error)) from error


def _expect(kind: type) -> _Convert:
    def checked(value: Any) -> Any:
        if type(value) is not kind:
            raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
        return value

    return checked


_list, _dict, _int, _str = map(_expect, (list, dict, int, str))


def _float(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"expected a finite number, found {value!r:.40}")
    return float(value)


def _ranks(value: Any) -> Ranks:
    ranks = ranks_of(map(_int, _list(value)))
    if ranks and not 0 <= ranks[0] <= ranks[-1] < MAX_RANKS:
        raise ValueError("a rank is out of range")
    return ranks


@functools.cache
def _codec(kind: Any, compact: bool) -> _Codec:
    if kind is Ranks:
        if compact:
            return to_runs, lambda data: from_runs(tuple(tuple(map(_int, r)) for r in _list(data)))
        return list, _ranks
    if kind in (int, str, bool):
        return kind, _expect(kind)
    if kind is bytes:
        return lambda v: base64.b64encode(v).decode(), lambda d: base64.b64decode(_str(d))
    if kind is float:
        return float, _float
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):  # Only `X | None` occurs.
        write, read = _codec(arguments[0], compact)
        return lambda v: v if v is None else write(v), lambda d: d if d is None else read(d)
    if origin is tuple:  # Only `tuple[X, ...]` occurs.
        write, read = _codec(arguments[0], compact)
        return lambda v: list(map(write, v)), lambda d: tuple(map(read, _list(d)))
    if typing.is_typeddict(kind):
        return _dict_codec(kind, compact)
    if issubclass(kind, enum.Enum):
        return lambda member: member.value, kind
    return _record_codec(kind, compact)


def _dict_codec(kind: Any, compact: bool) -> _Codec:
    codecs = {name: _codec(hint, compact) for name, hint in typing.get_type_hints(kind).items()}
    return (
        lambda value: {name: write(value[name]) for name, (write, _) in codecs.items()},
        lambda data: {name: read(_dict(data).get(name)) for name, (_, read) in codecs.items()},
    )


def _record_codec(kind: Any, compact: bool) -> _Codec:
    hints = typing.get_type_hints(kind)
    fields = [(f.name, *_codec(hints[f.name], compact)) for f in dataclasses.fields(kind)]
    omitted = {
        f.name: f.default if compact else dataclasses.MISSING for f in dataclasses.fields(kind)
    }

    def write_record(record: Any) -> Any:
        values = ((name, write, getattr(record, name)) for name, write, _ in fields)
        return {name: write(value) for name, write, value in values if value != omitted[name]}

    def read_record(data: Any) -> Any:
        _dict(data)
        return kind(**{name: read(data[name]) for name, _, read in fields if name in data})

    return write_record, read_record
