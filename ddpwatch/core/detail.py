"""The per-tensor records behind a digest. They are sent only if digests differ.

A model may have tens of thousands of tensors, so the records stay packed until one is looked at.
"""

import functools
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ddpwatch.core import codec
from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.core.records import Packing, Reducer, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.core.step_history import StepHistory
from ddpwatch.core.sums import RECORD_BYTES, Sums

_TRAILER = struct.Struct("<QI")
"""The length and the checksum of the rows. The header stands between the two."""
_ROW = struct.Struct("<I3Q")
"""The form's number, the hash, and the checksums of the entering weight and of the gradient.

Then come the weight's Sums, the gradient's if the form says so, and a token for each state entry.
"""
TOKEN = struct.Struct("<Q")


@dataclass(frozen=True)
class NamedValue:
    """A hyperparameter, or an entry of the optimizer's state."""

    name: str
    token: int
    """Equal where the values are."""
    text: str = ""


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
    """Its wrapper's position in `DetailHeader.reducers`."""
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
class ShardSettings:
    """How one rank updates its shards of these tensors."""

    tensors: tuple[str, ...]
    hyperparameters: tuple[NamedValue, ...]
    step: NamedValue | None = None
    """The optimizer's own count for them."""
    replicated: bool = False


@dataclass(frozen=True)
class DetailHeader:
    """All of a detail but its rows."""

    keys: tuple[str, ...]
    """What pairs each tensor with its replicas: its name, unless they were declared."""
    names: tuple[str, ...]
    """Empty if they are the keys."""
    forms: tuple[WeightForm, ...]
    texts: tuple[NamedValue, ...] = ()
    """For those tokens of the state whose value a few characters can say."""
    hyperparameters: tuple[NamedValue, ...] = ()
    reducers: tuple[Reducer, ...] = ()
    closure: bool = False
    collectives: int = 0
    """Those that the optimizer started within the step."""
    settings: tuple[NamedValue, ...] = ()
    """Those of the hyperparameters that `Digest.settings` stands for."""
    shards: tuple[ShardSettings, ...] = ()
    """In a shard group, whose rows are the gathered copies."""
    history: StepHistory | None = None
    """If it was asked for."""


def pack_row(form: int, hashes: tuple[int, int, int], sums: bytes, state: bytes) -> bytes:
    return _ROW.pack(form, *hashes) + sums + state


def pack_detail(header: DetailHeader, rows: Iterable[bytes], size: int) -> bytearray:
    """`size` is that of all rows. They may take many megabytes, so they are never copied."""
    encoded = codec.encode(header)
    data, end = bytearray(size + len(encoded) + _TRAILER.size), 0
    for row in rows:
        start, end = end, end + len(row)
        data[start:end] = row
    data[size:] = encoded + _TRAILER.pack(size, zlib.crc32(memoryview(data)[:size]))
    return data


class Detail:
    """One rank's records of one replica group's tensors."""

    def __init__(self, data: bytes | bytearray) -> None:
        """`data` is as from `pack_detail`. Raises ValueError where it does not fit."""
        try:
            size, checksum = _TRAILER.unpack(data[-_TRAILER.size :])
            self.rows = memoryview(data)[:size]
            if zlib.crc32(self.rows) != checksum:
                raise ValueError("a record's checksum is wrong")
            self.header = codec.decode(DetailHeader, bytes(data[size : -_TRAILER.size]))
            if sum(weight.form.row_bytes for weight in self) != size:
                raise ValueError("a detail's rows do not fit its header")
        except (struct.error, IndexError) as error:
            raise ValueError("a record is cut short") from error
        self._texts = {named.token: named.text for named in self.header.texts}

    def __iter__(self) -> Iterator["WeightRecord"]:
        header, start = self.header, 0
        sizes = [form.row_bytes for form in header.forms]
        for key, name in zip(header.keys, header.names or header.keys, strict=True):
            number, weight_hash, _, _ = _ROW.unpack_from(self.rows, start)
            yield WeightRecord(key, name, header.forms[number], weight_hash, self, start)
            start += sizes[number]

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
    """Of its row."""

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.from_sums(self.hash, self.sums(0))

    def checksums(self) -> tuple[int | None, int | None]:
        """Of the entering weight, and of the gradient. The latter is 0 if it had none."""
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
        """The weight's, or with 1 the gradient's."""
        return Sums.unpack(self.detail.rows[self.start + _ROW.size :], index)
