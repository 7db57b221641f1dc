"""The records behind a digest. They are sent only if digests differ.

A model may have tens of thousands of tensors, so the records stay packed until one is looked at.
"""

import functools
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core import codec
from ddpwatch.core.fingerprint import RECORD_BYTES, Fingerprint, Sums
from ddpwatch.core.hyperparameters import NamedValue
from ddpwatch.core.records import Channel, Packing, Reducer, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.core.step_history import StepHistory

_TRAILER = struct.Struct("<QI")
"""The length and the checksum of the rows. The header stands between the two."""
_ROW = struct.Struct("<I3Q")
"""The form's number, the hash, and the checksums of the entering weight and of the gradient.

Then come the weight's Sums, the gradient's if the form says so, and a token for each state entry.
"""
TOKEN = struct.Struct("<Q")

_MIN_REPRESENTATIVES, _MAX_REPRESENTATIVES = 3, 32
_TENSOR_BUDGET = 32_000


def most_representatives(tensors: int) -> int:
    """Returns how many ranks of a group with so many tensors may send a detail for one check."""
    affordable = max(_MIN_REPRESENTATIVES, _TENSOR_BUDGET // max(tensors, 1))
    return min(_MAX_REPRESENTATIVES, affordable)


@dataclass(frozen=True)
class WeightForm:
    """What many tensors have in common: how they are held, and which of their inputs were read."""

    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    sync: SyncMechanism
    inferred: bool = False
    persistent: bool = True
    trained: bool = False
    reducer: int | None = None
    """Its wrapper's position in `TensorTable.reducers`."""
    packing: Packing | None = None
    covered_bytes: int = 0
    """What the coverage loses if this group does not compare it."""
    readable: bool = True
    has_entering: bool = False
    has_gradient: bool = False
    measured_gradient: bool = False
    """The gradient has a fingerprint, and so a distance from other ranks' gradients."""
    state: tuple[str, ...] | None = None
    """The names of its entries in the optimizer's state. None if that was not read."""
    hidden_state: bool = False
    """The optimizer keeps more state for it, which cannot be read."""

    @functools.cached_property
    def row_bytes(self) -> int:
        sums = RECORD_BYTES * (1 + self.measured_gradient)
        return _ROW.size + sums + TOKEN.size * len(self.state or ())


@dataclass(frozen=True)
class ChannelValues:
    """The named values behind a channel's hash, such as hyperparameters."""

    channel: Channel
    values: tuple[NamedValue, ...]
    tensors: tuple[str, ...] = ()
    """The shards that they apply to, if they do not apply to the whole group."""
    step: NamedValue | None = None
    """The optimizer's own step count for those shards."""
    replicated: bool = False
    """Those shards have replicas too."""


@dataclass(frozen=True)
class TensorTable:
    """Says what a detail's rows stand for: replicas with their inputs, or gathered copies."""

    keys: tuple[str, ...] = ()
    """What matches each tensor across ranks: its name, or its place in `replicas=`."""
    names: tuple[str, ...] = ()
    """Empty if they are the keys."""
    forms: tuple[WeightForm, ...] = ()
    texts: tuple[NamedValue, ...] = ()
    """The values of the state's tokens, where a few characters can give them."""
    reducers: tuple[Reducer, ...] = ()
    closure: bool = False
    collectives: int = 0
    """How many collectives the optimizer started within the step."""


class TensorRows(NamedTuple):
    """A table and its rows, which are made one by one as they are packed."""

    table: TensorTable = TensorTable()
    rows: Iterable[bytes] = ()
    nbytes: int = 0


@dataclass(frozen=True)
class DetailHeader:
    """All of a detail but its rows."""

    table: TensorTable = TensorTable()
    values: tuple[ChannelValues, ...] = ()
    history: StepHistory | None = None
    """None unless the coordinator asked for it."""


def pack_row(form: int, hashes: tuple[int, int, int], sums: bytes, state: bytes) -> bytes:
    return _ROW.pack(form, *hashes) + sums + state


def pack_detail(
    tensors: TensorRows, values: Iterable[ChannelValues] = (), history: StepHistory | None = None
) -> bytearray:
    """The rows may take many megabytes, so they are never copied."""
    encoded, size = (
        codec.encode(DetailHeader(tensors.table, tuple(values), history)),
        tensors.nbytes,
    )
    data, end = bytearray(size + len(encoded) + _TRAILER.size), 0
    for row in tensors.rows:
        start, end = end, end + len(row)
        data[start:end] = row
    data[size:] = encoded + _TRAILER.pack(size, zlib.crc32(memoryview(data)[:size]))
    return data


class Detail:
    """The tensors, values and step history behind one rank's digest of one group."""

    def __init__(self, data: bytes | bytearray) -> None:
        """`data` is as from `pack_detail`. Raises ValueError where it does not fit."""
        try:
            size, checksum = _TRAILER.unpack(data[-_TRAILER.size :])
            self.rows = memoryview(data)[:size]
            if zlib.crc32(self.rows) != checksum:
                raise ValueError("a record's checksum is wrong")
            self._header = codec.decode(DetailHeader, bytes(data[size : -_TRAILER.size]))
            self.table, self.history = self._header.table, self._header.history
            if sum(weight.form.row_bytes for weight in self) != size:
                raise ValueError("a detail's rows do not fit its header")
        except (struct.error, IndexError) as error:
            raise ValueError("a record is cut short") from error
        self._texts = {named.token: named.text for named in self.table.texts}

    def __iter__(self) -> Iterator["WeightRecord"]:
        table, start = self.table, 0
        sizes = [form.row_bytes for form in table.forms]
        for key, name in zip(table.keys, table.names or table.keys, strict=True):
            number, weight_hash, _, _ = _ROW.unpack_from(self.rows, start)
            yield WeightRecord(key, name, table.forms[number], weight_hash, self, start)
            start += sizes[number]

    def values(self, channel: Channel) -> list[ChannelValues]:
        return [each for each in self._header.values if each.channel is channel]

    def text_of(self, token: int) -> str:
        return self._texts.get(token, "")


@dataclass(slots=True, eq=False)
class WeightRecord:
    """A parameter or buffer, with what went into its last update. None means not sampled."""

    key: str
    name: str
    form: WeightForm
    hash: int
    detail: Detail
    start: int
    """Where its row begins."""

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.from_sums(self.hash, self.sums(0))

    def checksums(self) -> tuple[int | None, int | None]:
        """Returns those of the weight before the update and of the gradient (0 if it was None)."""
        _, _, entering, gradient = _ROW.unpack_from(self.detail.rows, self.start)
        form = self.form
        return entering if form.has_entering else None, gradient if form.has_gradient else None

    def gradient_fingerprint(self) -> Fingerprint | None:
        if not self.form.measured_gradient:
            return None
        return Fingerprint.from_sums(self.checksums()[1] or 0, self.sums(1))

    @property
    def state(self) -> dict[str, int] | None:
        """The token of each entry."""
        if (names := self.form.state) is None:
            return None
        end = self.start + self.form.row_bytes
        tokens = self.detail.rows[end - TOKEN.size * len(names) : end].cast("Q")
        return dict(zip(names, tokens, strict=True))

    def sums(self, index: int = 0) -> Sums:
        """Returns the weight's sums, or the gradient's if `index` is 1."""
        return Sums.unpack(self.detail.rows[self.start + _ROW.size :], index)
