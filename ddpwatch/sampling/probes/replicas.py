"""Reads the tensors that have replicas, with what went into their last update."""

import array
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import TOKEN, ChannelValues, TensorRows, TensorTable, WeightForm, pack_row
from ddpwatch.core.fingerprint import RECORD_BYTES
from ddpwatch.core.hyperparameters import NamedValue
from ddpwatch.core.records import Channel, Reducer
from ddpwatch.core.report import Kind
from ddpwatch.core.text import listed, printable, token
from ddpwatch.core.warnings import JobWarning
from ddpwatch.fingerprints.plain import LAZY
from ddpwatch.fingerprints.reading import PendingFingerprints, start_fingerprints
from ddpwatch.layout.entries import Layout
from ddpwatch.sampling.inputs import Inputs, named_values
from ddpwatch.sampling.probe import (
    CheckReadings,
    CheckRequest,
    Probe,
    ProbeResult,
    Reading,
    values_hash,
)
from ddpwatch.sampling.selection import GroupTensors, fold


class ReplicaProbe(Probe):
    """Fingerprints every parameter and buffer that another rank holds too."""

    follows_steps = False

    def take(self, request: CheckRequest) -> ProbeResult:
        live = request.live
        return _ReplicaResult(live.layout, start_fingerprints(live.tensors), request.inputs)


class _ReplicaResult(ProbeResult):
    """Gives the readings for each replica group, and the rows of its details."""

    def __init__(
        self, layout: Layout, weights: PendingFingerprints, inputs: Sequence[Inputs]
    ) -> None:
        self._layout, self._weights, self._inputs = layout, weights, inputs
        self._tables = _InputTables(inputs, len(layout.entries))

    def done(self) -> bool:
        return self._weights.done()

    def add_to(self, check: CheckReadings) -> None:
        weights, tables = self._weights.result(), self._tables
        check.replicas = weights
        check.non_finite += (
            (self._layout.entries[p], weights.hashes[p]) for p in weights.non_finite
        )
        check.warnings += self._warn_of_unreadable(check)
        gradients, state, settings = tables.gradients(), tables.state_sums(), tables.all_settings
        check.non_zero_gradient = gradients.is_non_zero
        exact_settings = sum(token(f"{each.name}{each.token}") for each in settings) % 2**64
        for part in check.compared.parts:
            reading = functools.partial(Reading, part.info.group)
            hashes = [part.buffers_token, *map(weights.hashes.__getitem__, part.positions)]
            optimizer = fold([exact_settings, *map(state.__getitem__, part.indices)])
            own = tables.settings_of(part.indices)
            check.readings += [
                reading(Channel.TENSORS, part.parameters_token),
                reading(Channel.WEIGHTS, fold(hashes), tensors=functools.partial(self._rows, part)),
                reading(Channel.OPTIMIZER, optimizer, [ChannelValues(Channel.OPTIMIZER, settings)]),
                reading(Channel.SETTINGS, values_hash(own), [ChannelValues(Channel.SETTINGS, own)]),
            ]
            if any(map(gradients.non_zero.__getitem__, part.indices)):
                checksums = map(gradients.values.__getitem__, part.indices)
                check.readings.append(reading(Channel.GRADIENTS, fold(checksums)))

    def _warn_of_unreadable(self, check: CheckReadings) -> Iterator[JobWarning]:
        """Yields a warning for each reason why parameters that should be compared were not read."""
        names = defaultdict(list)
        for position, reason in check.replicas.unreadable.items():
            entry = self._layout.entries[position]
            wanted = entry.kind is Kind.PARAMETER and position not in check.compared.rank_local
            if wanted and (check.step or reason != LAZY):  # The first step fills those.
                names[reason].append(entry.name)
        for reason, unread in names.items():
            yield JobWarning(
                "unreadable",
                f"cannot read {listed(unread)}: {printable(reason)}. These parameters are NOT "
                "COMPARED; if that is fine, name them in ignore=",
            )

    def _rows(self, part: GroupTensors) -> TensorRows:
        entries, weights, tables = self._layout.entries, self._weights.result(), self._tables
        entering, gradients, state = tables.entering(), tables.gradients(), tables.state()
        indices = [
            -1 if (index := entries[at].optimizer_index) is None else index for at in part.positions
        ]
        forms: dict[tuple[Any, ...], int] = {}
        numbers = []
        for position, index, link in zip(part.positions, indices, part.links, strict=True):
            entry = entries[position]
            form = (  # The fields of a WeightForm, which takes ten times as long to make.
                entry.kind,
                entry.shape,
                entry.dtype,
                link.sync,
                link.inferred,
                entry.persistent,
                index >= 0,
                link.reducer,
                entry.packing,
                entry.whole_bytes if len(entry.replications) == 1 else 0,
                position not in weights.unreadable,
                entering.seen[position] == 1,
                gradients.seen[index] == 1,
                index in gradients.sums,
                state.names[index],
                index in state.hidden,
            )
            numbers.append(forms.setdefault(form, len(forms)))
        names = [entries[position].name for position in part.positions]
        table = TensorTable(
            tuple(part.keys),
            () if names == part.keys else tuple(names),
            tuple(WeightForm(*form) for form in forms),
            tuple(NamedValue("", *pair) for pair in state.texts.items()),
            self._reducers(),
            any(each.closure for each in self._inputs),
            sum(each.collectives for each in self._inputs),
        )
        rows = (
            pack_row(
                number,
                (weights.hashes[position], entering.values[position], gradients.values[index]),
                weights.record(position) + gradients.sums.get(index, b""),
                state.tokens[index],
            )
            for position, index, number in zip(part.positions, indices, numbers, strict=True)
        )
        return TensorRows(table, rows, sum(table.forms[number].row_bytes for number in numbers))

    def _reducers(self) -> tuple[Reducer, ...]:
        reducers = self._layout.reducers
        read = [each.gradients.reduced for each in self._inputs if each.gradients]
        ran = read[-1] if read else [None] * len(reducers)
        return tuple(replace(r, ran=each) for r, each in zip(reducers, ran, strict=True))


class _Column:
    """A checksum for each index or position. Dicts would take ten times the memory."""

    def __init__(self, size: int) -> None:
        self.values = array.array("Q", bytes(8 * size))
        self.seen = bytearray(size)

    def fill(self, places: Iterable[int], values: Iterable[int]) -> None:
        for place, value in zip(places, values, strict=False):
            self.values[place], self.seen[place] = value, 1


class _GradientColumn(_Column):
    """The checksum is 0 for a parameter that was looked at and had no gradient."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.non_zero = bytearray(size)
        self.sums: dict[int, bytes] = {}
        """The fingerprints' sums, for the gradients that were measured."""

    def is_non_zero(self, index: int) -> bool | None:
        return bool(self.non_zero[index]) if self.values[index] else None


class _StateTable:
    """The optimizers' state, by index."""

    def __init__(self, size: int) -> None:
        self.names: list[tuple[str, ...] | None] = [None] * size
        """None where it was not read."""
        self.tokens = [b""] * size
        """Packed, as a detail's row holds them."""
        self.hidden: set[int] = set()
        self.texts: dict[int, str] = {}
        """The values of tokens, where a few characters can give them."""


class _InputTables:
    """Arranges a step's inputs by tensor. It keeps no table, since a check may wait for long."""

    def __init__(self, parts: Sequence[Inputs], entries: int) -> None:
        self._parts = parts
        self._size = entries + 1  # Index -1 stays empty, for tensors that no optimizer holds.

    @functools.cached_property
    def all_settings(self) -> tuple[NamedValue, ...]:
        return tuple(
            NamedValue(f"{part.groups[group]}.{name}", value, text)
            for part in self._parts
            for group, name, value, text in named_values(part.hyperparameters)
        )

    def settings_of(self, indices: Iterable[int]) -> tuple[NamedValue, ...]:
        """Returns the hyperparameters that may change the update of these parameters."""
        wanted, prefixes = set(indices), list[str]()
        for part in self._parts:
            pairs = zip(part.indices, part.group_numbers, strict=True)
            groups = {group for index, group in pairs if index in wanted and group >= 0}
            prefixes += (f"{part.groups[group]}." for group in groups)
        own = tuple(prefixes)
        return tuple(
            n for n in self.all_settings if n.name.startswith(own) and hyperparameters.matters(n)
        )

    def entering(self) -> _Column:
        """Returns a column by position. Where two optimizers read a weight, the later counts."""
        column = _Column(self._size)
        for read in (part.entering for part in self._parts if part.entering):
            column.fill(read.positions, read.tensors.result().values)
        return column

    def gradients(self) -> _GradientColumn:
        column = _GradientColumn(self._size)
        for read in (part.gradients for part in self._parts if part.gradients):
            found, batch = read.tensors.result(), read.fingerprints.result()
            column.fill(read.indices, itertools.repeat(0))
            column.fill(read.present, found.values)
            column.fill(read.measured, batch.hashes)
            for index in itertools.compress(read.present, found.non_zero):
                column.non_zero[index] = 1
            for at, index in enumerate(read.measured):
                if fingerprint := batch[at]:
                    start = at * RECORD_BYTES
                    column.sums[index] = batch.records[start : start + RECORD_BYTES]
                    column.non_zero[index] = fingerprint.norm() > 0
        return column

    def state_sums(self) -> Sequence[int]:
        """Returns, for each parameter, the sum of its state's tokens."""
        sums = _Column(self._size).values
        for state in (part.state for part in self._parts if part.state):
            tensors = zip(state.owners, state.tensors.result().values, strict=True)
            scalars = ((index, token(name + text)) for index, name, text in state.scalars)
            for index, value in itertools.chain(tensors, scalars):
                sums[index] = (sums[index] + value) % 2**64
        return sums

    def state(self) -> _StateTable:
        table, shared = _StateTable(self._size), dict[tuple[str, ...], tuple[str, ...]]()
        for part in self._parts:
            if part.state is None:
                continue
            for index in part.indices:
                table.names[index], table.tokens[index] = (), b""
            table.hidden.update(part.indices if part.hides_state else part.state.paged)
            for index, name, value, text in named_values(part.state):
                names = (*(table.names[index] or ()), name)
                table.names[index] = shared.setdefault(names, names)
                table.tokens[index] += TOKEN.pack(value)
                if text:
                    table.texts[value] = text
        return table
