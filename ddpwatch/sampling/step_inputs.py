"""A snapshot's inputs by slot and by position, once their checksums have arrived."""

import array
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ddpwatch.core.detail import TOKEN, NamedValue
from ddpwatch.core.hyperparameters import matters
from ddpwatch.core.sums import RECORD_BYTES
from ddpwatch.sampling.selection import token
from ddpwatch.sampling.snapshot import Inputs, Values

_SCALAR_NAMES = ("lr", "step")
_MAX_TEXT = 80


class Column:
    """A checksum for each slot or position. Dicts would take ten times the memory."""

    def __init__(self, size: int) -> None:
        self.values = array.array("Q", bytes(8 * size))
        self.seen = bytearray(size)

    def fill(self, places: Iterable[int], values: Iterable[int]) -> None:
        for place, value in zip(places, values, strict=False):
            self.values[place], self.seen[place] = value, 1


class GradientColumn(Column):
    """The checksum is 0 where a slot was looked at and had no gradient."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.non_zero = bytearray(size)
        self.sums: dict[int, bytes] = {}
        """Of those that were measured."""


class StateTable:
    """The optimizers' state, by slot."""

    def __init__(self, size: int) -> None:
        self.names: list[tuple[str, ...] | None] = [None] * size
        """None where it was not read."""
        self.tokens = [b""] * size
        """Packed, as a detail's row holds them."""
        self.hidden: set[int] = set()
        self.texts: dict[int, str] = {}
        """By token."""


class StepInputs:
    """The tables are made when asked for, and not kept: a check may wait long for its verdict."""

    def __init__(self, parts: Sequence[Inputs], entries: int) -> None:
        self._parts = parts
        self._size = entries + 1  # The last place stays empty, for entries without a slot.

    @functools.cached_property
    def hyperparameters(self) -> tuple[NamedValue, ...]:
        return tuple(
            NamedValue(f"{part.groups[group]}.{name}", value, text)
            for part in self._parts
            for group, name, value, text in named_values(part.hyperparameters)
        )

    def settings_of(self, slots: Iterable[int]) -> tuple[NamedValue, ...]:
        """Those that may change the update of these slots. Other tensors' may differ by design."""
        wanted, prefixes = set(slots), list[str]()
        for part in self._parts:
            pairs = zip(part.slots, part.slot_groups, strict=True)
            groups = {group for slot, group in pairs if slot in wanted and group >= 0}
            prefixes += (f"{part.groups[group]}." for group in groups)
        own = tuple(prefixes)
        return tuple(n for n in self.hyperparameters if n.name.startswith(own) and matters(n))

    def is_learning(self) -> bool:
        """Whether an optimizer stepped, with a learning rate that is not known to be 0."""
        rates = {named.name: named.text for named in self.hyperparameters}
        groups = (group for part in self._parts if part.gradients for group in part.updating_groups)
        return any(rates.get(f"{group}.lr") not in ("0", "0.0") for group in groups)

    def entering(self) -> Column:
        """By position. Of a weight that two optimizers saw, the later reading."""
        column = Column(self._size)
        for read in (part.entering for part in self._parts if part.entering):
            column.fill(read.positions, read.tensors.result().values)
        return column

    def gradients(self) -> GradientColumn:
        column = GradientColumn(self._size)
        for read in (part.gradients for part in self._parts if part.gradients):
            found, batch = read.tensors.result(), read.fingerprints.result()
            column.fill(read.slots, itertools.repeat(0))
            column.fill(read.present, found.values)
            column.fill(read.measured, batch.hashes)
            for slot in itertools.compress(read.present, found.non_zero):
                column.non_zero[slot] = 1
            for index, slot in enumerate(read.measured):
                if fingerprint := batch[index]:
                    start = index * RECORD_BYTES
                    column.sums[slot] = batch.records[start : start + RECORD_BYTES]
                    column.non_zero[slot] = fingerprint.norm() > 0
        return column

    def state_sums(self) -> Sequence[int]:
        """By slot, the sum of its state's tokens."""
        sums = Column(self._size).values
        for state in (part.state for part in self._parts if part.state):
            tensors = zip(state.owners, state.tensors.result().values, strict=True)
            scalars = ((slot, token(name + text)) for slot, name, text in state.scalars)
            for slot, value in itertools.chain(tensors, scalars):
                sums[slot] = (sums[slot] + value) % 2**64
        return sums

    def state(self) -> StateTable:
        table, shared = StateTable(self._size), dict[tuple[str, ...], tuple[str, ...]]()
        for part in self._parts:
            if part.state is None:
                continue
            for slot in part.slots:
                table.names[slot], table.tokens[slot] = (), b""
            table.hidden.update(part.slots if part.hides_state else part.state.paged)
            for slot, name, value, text in named_values(part.state):
                names = (*(table.names[slot] or ()), name)
                table.names[slot] = shared.setdefault(names, names)
                table.tokens[slot] += TOKEN.pack(value)
                if text:
                    table.texts[value] = text
        return table


def named_values(values: Values) -> Iterator[tuple[int, str, int, str]]:
    """The owner, name, token and text of each."""
    found = values.tensors.result()
    for owner, name, value in zip(values.owners, values.names, found.values, strict=True):
        size = found.sizes.get(value) if name in _SCALAR_NAMES else None
        yield owner, str(name), value, "" if size is None else f"{size:.7g}"
    for owner, name, text in values.scalars:
        yield owner, name, token(text), text[:_MAX_TEXT]
