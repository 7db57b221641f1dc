"""Packs contributions and whole tensors for the other ranks: each form once, and the sums raw."""

import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ddpwatch.core import codec
from ddpwatch.manifests.assembly import Contribution, HeldForm, WholeForm, WholeTensor

_LENGTHS = struct.Struct("<2Q")
Row = TypeVar("Row", Contribution, WholeTensor)


@dataclass(frozen=True)
class _Header:
    """The columns of a table whose rows are a name, a tie, a form and some byte strings."""

    names: tuple[str, ...]
    ties: tuple[str, ...]
    forms: tuple[int, ...]
    """Each row's position in `held` or `whole`."""
    counts: tuple[int, ...]
    """The number of each row's byte strings."""
    lengths: tuple[int, ...]
    held: tuple[HeldForm, ...]
    whole: tuple[WholeForm, ...]


def pack(rows: Sequence[Row]) -> bytes:
    """Returns one table. Tables may be concatenated."""
    if not rows:
        return b""
    names, ties, forms, data = zip(*rows, strict=True)
    numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
    strings = list(itertools.chain.from_iterable(data))
    header = _Header(
        names,
        ties,
        tuple(map(numbers.__getitem__, forms)),
        tuple(map(len, data)),
        tuple(map(len, strings)),
        tuple(form for form in numbers if isinstance(form, HeldForm)),
        tuple(form for form in numbers if isinstance(form, WholeForm)),
    )
    # Sums hardly compress. Level 0 only adds a checksum.
    head, body = codec.encode(header), zlib.compress(b"".join(strings), 0)
    return _LENGTHS.pack(len(head), len(body)) + head + body


def unpack(kind: type[Row], tables: bytes) -> list[Row]:
    """Returns the rows of all the tables. Raises ValueError if one is damaged."""
    rows: list[Row] = []
    end = 0
    try:
        while end < len(tables):
            lengths = _LENGTHS.unpack_from(tables, end)
            start, middle, end = itertools.accumulate(lengths, initial=end + _LENGTHS.size)
            header = codec.decode(_Header, tables[start:middle])
            known: Sequence[Any] = header.held if kind is Contribution else header.whole
            strings = tuple(_split(zlib.decompress(tables[middle:end]), header.lengths))
            forms, data = map(known.__getitem__, header.forms), _split(strings, header.counts)
            rows += map(kind._make, zip(header.names, header.ties, forms, data, strict=True))
    except (struct.error, zlib.error, IndexError) as error:
        raise ValueError(f"a table of sums is damaged: {error}") from error
    return rows


def _split(items: Sequence[Any], lengths: Iterable[int]) -> Iterator[Any]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return (items[start:end] for start, end in bounds)
