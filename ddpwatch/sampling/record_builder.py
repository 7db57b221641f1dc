"""Makes the records of a snapshot whose fingerprints have arrived. This needs no torch call."""

import array
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ddpwatch.core.records import (
    CheckSummary,
    Detail,
    Digest,
    NamedValue,
    RankInfo,
    Reducer,
    WeightRecord,
)
from ddpwatch.core.report import Kind
from ddpwatch.core.text import listed, printable
from ddpwatch.fingerprints.plain import LAZY
from ddpwatch.layout import Replication
from ddpwatch.sampling.selection import ComparedTensors, GroupTensors, token
from ddpwatch.sampling.snapshot import Snapshot, Values

_MAX_NON_FINITE = 8
_MAX_WARNINGS = 8
_MASK = 2**64 - 1


class RecordBuilder:
    """Reads one rank's snapshots, and keeps what does not change between them."""

    def __init__(self, host: str, every: int) -> None:
        self._host, self._every = host, every
        self._compared: ComparedTensors | None = None

    def read(self, snapshot: Snapshot, auto_ignored: frozenset[str]) -> "CheckRecords":
        last = self._compared
        if not last or last.layout is not snapshot.layout or last.auto_ignored != auto_ignored:
            last = self._compared = ComparedTensors(snapshot.layout, auto_ignored)
        return CheckRecords(snapshot, last, self._host, self._every)


class CheckRecords:
    """What one rank has to say about one check: its info, its digests and their details."""

    def __init__(
        self, snapshot: Snapshot, compared: ComparedTensors, host: str, every: int
    ) -> None:
        self._snapshot, self._compared = snapshot, compared
        self._weights = snapshot.weights.result()
        entries = snapshot.layout.entries
        # Masks and running minima in buffers hold infinities on purpose.
        broken = [entries[p] for p in self._weights.non_finite if entries[p].kind is Kind.PARAMETER]
        self.info = RankInfo(
            host,
            every,
            snapshot.joined,
            tuple(part.group_info for part in compared.parts),
            *compared.coverage(self._weights.unreadable),
            len(broken),
            tuple(entry.name for entry in broken[:_MAX_NON_FINITE]),
            (*self._unreadable(), *snapshot.layout.warnings)[:_MAX_WARNINGS],
        )
        digests = tuple(map(self._digest, compared.parts))
        self.summary = CheckSummary(
            snapshot.step, snapshot.label, digests, snapshot.offset, snapshot.regular
        )

    def detail(self, key: int) -> Detail:
        """Everything about the replica group with this key."""
        part = next(part for part in self._compared.parts if part.group_info.key == key)
        inputs, state = self._snapshot.inputs, defaultdict(list)
        for slot, named in _named_values(inputs.state):
            state[slot].append(named)
        weights = tuple(
            self._weight(position, link, name, state)
            for position, link, name in zip(part.positions, part.links, part.keys, strict=True)
        )
        return Detail(weights, self._hyperparameters, inputs.closure, self._reducers())

    def _unreadable(self) -> Iterator[str]:
        """A warning for each reason why parameters that should be compared cannot be read."""
        names = defaultdict(list)
        for position, reason in self._weights.unreadable.items():
            entry = self._snapshot.layout.entries[position]
            wanted = entry.kind is Kind.PARAMETER and position in self._compared.positions
            if wanted and (self._snapshot.step or reason != LAZY):  # The first step fills those.
                names[reason].append(entry.name)
        for reason, unread in names.items():
            yield (
                f"cannot read {listed(unread)}: {printable(reason)}. These parameters are NOT "
                "COMPARED; if that is fine, name them in ignore="
            )

    def _digest(self, part: GroupTensors) -> Digest:
        hashes, gradients, state = self._weights.hashes, self._gradients, self._state_sums
        optimizer = [sum(named.token for named in self._hyperparameters) & _MASK]
        optimizer += [state.get(slot, 0) & _MASK for slot in part.slots] if state else []
        return Digest(
            part.parameters_token,
            _fold([part.buffers_token, *map(hashes.__getitem__, part.positions)]),
            _fold([gradients.get(slot, 0) for slot in part.slots])
            if self._has_gradient(part)
            else 0,
            _fold(optimizer, 4),
        )

    def _has_gradient(self, part: GroupTensors) -> bool:
        """Whether any of the group's gradients is not zero."""
        if (gradients := self._snapshot.inputs.gradients) is None:
            return False
        batch, slots = gradients.tensors.result(), set(part.slots)
        return any(batch.non_zero(i) for i, slot in enumerate(gradients.present) if slot in slots)

    @functools.cached_property
    def _gradients(self) -> dict[int, int]:
        if (gradients := self._snapshot.inputs.gradients) is None:
            return {}
        hashes = dict.fromkeys(gradients.slots, 0)
        hashes.update(zip(gradients.present, gradients.tensors.result().hashes, strict=True))
        return hashes

    @functools.cached_property
    def _state_sums(self) -> dict[int, int]:
        sums: dict[int, int] = defaultdict(int)
        if state := self._snapshot.inputs.state:
            for slot, value in zip(state.owners, state.tensors.result().hashes, strict=True):
                sums[slot] += value
            for slot, name, text in state.scalars:
                sums[slot] += token(name + text)
        return sums

    @functools.cached_property
    def _hyperparameters(self) -> tuple[NamedValue, ...]:
        return tuple(
            NamedValue(f"param_groups[{group}].{named.name}", token(f"{group}{named}"), named.text)
            for group, named in _named_values(self._snapshot.inputs.hyperparameters)
        )

    def _weight(
        self, position: int, link: Replication, key: str, state: dict[int, list[NamedValue]]
    ) -> WeightRecord:
        entry, inputs = self._snapshot.layout.entries[position], self._snapshot.inputs
        found, slot = self._weights[position], entry.slot
        return WeightRecord(
            key,
            entry.name,
            entry.kind,
            entry.shape,
            entry.dtype,
            link.sync,
            hash=None if found is None else found.hash,
            fingerprint=b"" if found is None else found.to_bytes(),
            inferred=link.inferred,
            persistent=entry.persistent,
            trained=slot is not None,
            entering=inputs.entering.result().hashes[position] if inputs.entering else None,
            gradient=None if slot is None else self._gradients.get(slot),
            state=None if slot is None or inputs.state is None else tuple(state[slot]),
            reducer=link.reducer,
            packing=entry.packing,
        )

    def _reducers(self) -> tuple[Reducer, ...]:
        reducers, gradients = self._snapshot.layout.reducers, self._snapshot.inputs.gradients
        ran = gradients.reduced if gradients else [None] * len(reducers)
        return tuple(replace(r, ran=each) for r, each in zip(reducers, ran, strict=True))


def _fold(hashes: list[int], size: int = 8) -> int:
    return token(array.array("Q", hashes).tobytes(), size)


def _named_values(values: Values | None) -> Iterator[tuple[int, NamedValue]]:
    if values is None:
        return
    batch = values.tensors.result()
    for index, (owner, name) in enumerate(zip(values.owners, values.names, strict=True)):
        # The norm of a scalar is its size: a tensor's `lr` or `step`, read without waiting for it.
        scalar = batch[index] if name in ("lr", "step") else None
        text = f"{scalar.norm():.7g}" if scalar and scalar.nbytes <= 8 else ""
        yield owner, NamedValue(str(name), batch.hashes[index], text)
    for owner, name, text in values.scalars:
        yield owner, NamedValue(name, token(text), text[:80])
