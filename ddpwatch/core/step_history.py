"""What a rank records about every step, so that a divergence can be dated afterwards.

A step is one row of 64-bit words, and a word is 0 where nothing was read. A *token* is the hash of
a few elements of a tensor, with the flags of csrc/sample.h. docs/reports.md says how it is used.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ddpwatch.core.hyperparameters import key_of
from ddpwatch.core.records import Reducer, SyncMechanism

MAX_ROWS = 2047
MAX_SENTINELS = 8
MAX_SETTINGS = 16_000
MAX_OPTIMIZERS = 8
BASELINE_ROWS = 128
"""How many steps before the last good check are read to learn what differs by design."""

# The words of a row. A count of collectives is stored as count + 1; 0 means not recorded.
STEP = 0
COLLECTIVES = 1
"""The collectives since attach, on the group that reduces gradients."""
BEFORE_UPDATE = 2
"""The collectives since the last step's update began."""
IN_BACKWARD = 3
"""The collectives that DDP's last backward pass started once it had reached the first layer."""
STEPPED, RESET = 4, 5
"""A bit for each optimizer that stepped, and for each whose state had been cleared or loaded."""
LATE = 6
"""A bit for each optimizer that seldom steps, and did so after the last step had been counted."""
CLOSURE = 7
LAST_LAYERS = range(8, 12)
"""Tokens of two local gradients, in the first and the last backward pass, just before a check."""
CLEARED, HAS_STATE = 12, 13
"""A bit for each optimizer that had lost state since its last step, or else that had any state."""
REPLAYED = 14
"""A CUDA graph made the passes, so the counts of collectives are only those of its capture."""
ENTERING, GRADIENT, LEAVING, STATE = (16 + n * MAX_SENTINELS for n in range(4))
"""Each of these begins a run of tokens, in the order of the sentinels."""
STATE_ENTRIES = 2
FIRST_LAYER = range(56, 88)
"""The first layer's local gradient in each backward pass. The last word serves all later ones."""
SETTINGS = FIRST_LAYER.stop
"""From here to the end of the row, a float64 for each of the header's settings."""

NON_FINITE, NON_ZERO = 2, 4
FLAG_BITS = 3

Row = Sequence[int]


def state_columns(sentinel: int) -> range:
    return range(STATE + STATE_ENTRIES * sentinel, STATE + STATE_ENTRIES * (sentinel + 1))


def setting_value(word: int) -> float:
    """A value of 0 is stored as -0, since a word of 0 means not recorded."""
    return float(struct.unpack("<d", word.to_bytes(8, "little"))[0]) + 0.0


def is_informative(token: int) -> bool:
    """Returns False for samples that are zero or NaN, whose equality proves nothing."""
    return token & (NON_ZERO | NON_FINITE) == NON_ZERO


@dataclass(frozen=True)
class SentinelLink:
    """A sentinel's place in one replica group."""

    group: int
    key: str
    sync: SyncMechanism
    inferred: bool = False
    reducer: Reducer | None = None
    counted: bool = False
    """The rows' counts of collectives include that reducer's."""

    @property
    def exact(self) -> bool:
        """Whether its replicas may differ neither by rounding nor on purpose."""
        return not self.inferred and self.sync is not SyncMechanism.MESH


@dataclass(frozen=True)
class Sentinel:
    """A parameter of which a few elements are read at every step."""

    name: str
    links: tuple[SentinelLink, ...]
    """Empty for a shard, which is read only to find NaN and Inf."""
    optimizer: int | None = None
    """The bit of the optimizer that updates it."""
    has_state: bool = False


@dataclass(frozen=True)
class Anchor:
    """What pairs a parameter group with that of other ranks, which may number it differently."""

    group: int
    """A replica group or a shard group."""
    tensor: str


@dataclass(frozen=True)
class Setting:
    """A hyperparameter that is read at every step."""

    name: str
    anchors: tuple[Anchor, ...]
    optimizer: int = 0


@dataclass(frozen=True)
class HistoryHeader:
    """What the words of the rows stand for."""

    sentinels: tuple[Sentinel, ...] = ()
    settings: tuple[Setting, ...] = ()
    opaque: bool = False
    """The update has inputs that the rows lack, such as master weights."""
    reducers: int = 1
    """How many reducers the model has. IN_BACKWARD counts only the first one's collectives."""

    @property
    def row_words(self) -> int:
        return SETTINGS + len(self.settings)

    def sentinels_in(self, group: int) -> Iterator[tuple[int, Sentinel, SentinelLink]]:
        """Yields one replica group's sentinels, each with its position and its link."""
        for at, sentinel in enumerate(self.sentinels):
            yield from ((at, sentinel, link) for link in sentinel.links if link.group == group)

    def settings_in(self, group: int) -> dict[tuple[str, str], tuple[int, Setting]]:
        """Returns one group's settings and their words, by a key that all of its ranks share."""
        found: dict[tuple[str, str], tuple[int, Setting]] = {}
        for at, setting in enumerate(self.settings):
            for anchor in (each for each in setting.anchors if each.group == group):
                found.setdefault((anchor.tensor, key_of(setting.name)), (SETTINGS + at, setting))
        return found


@dataclass(frozen=True)
class StepHistory:
    """One rank's rows of consecutive steps."""

    header: HistoryHeader
    packed: bytes

    @classmethod
    def of(cls, header: HistoryHeader, rows: Iterable[bytes]) -> "StepHistory":
        compressor = zlib.compressobj(1)
        return cls(header, b"".join([*map(compressor.compress, rows), compressor.flush()]))

    def rows(self) -> list[Row]:
        """Raises ValueError if they are damaged."""
        header, inflater = self.header, zlib.decompressobj()
        width = min(header.row_words, SETTINGS + MAX_SETTINGS)
        try:
            data = inflater.decompress(self.packed, MAX_ROWS * 8 * width + 1)
        except zlib.error as error:
            raise ValueError(str(error)) from error
        too_many = len(header.sentinels) > MAX_SENTINELS or len(header.settings) > MAX_SETTINGS
        bits = [
            *(s.optimizer or 0 for s in header.sentinels),
            *(s.optimizer for s in header.settings),
        ]
        too_many |= any(not 0 <= bit < MAX_OPTIMIZERS for bit in bits)
        if too_many or len(data) % (8 * width) or not inflater.eof:
            raise ValueError("a step history does not fit its format")
        words = memoryview(data).cast("Q")
        return [words[start : start + width] for start in range(0, len(words), width)]
