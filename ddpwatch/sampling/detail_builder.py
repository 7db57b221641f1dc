"""Packs one replica group's per-tensor records, when the coordinator asks for them."""

from dataclasses import replace
from typing import Any

from ddpwatch.core.detail import DetailHeader, NamedValue, WeightForm, pack_detail, pack_row
from ddpwatch.core.records import Reducer
from ddpwatch.core.step_history import StepHistory
from ddpwatch.sampling.selection import GroupTensors
from ddpwatch.sampling.snapshot import Snapshot
from ddpwatch.sampling.step_inputs import StepInputs


def build_detail(
    snapshot: Snapshot, part: GroupTensors, inputs: StepInputs, history: StepHistory | None
) -> bytearray:
    entries, weights = snapshot.layout.entries, snapshot.weights.result()
    entering, gradients, state = inputs.entering(), inputs.gradients(), inputs.state()
    slots = [-1 if (slot := entries[at].slot) is None else slot for at in part.positions]
    forms: dict[tuple[Any, ...], int] = {}
    numbers = []
    for position, slot, link in zip(part.positions, slots, part.links, strict=True):
        entry = entries[position]
        form = (  # The fields of a WeightForm, which takes ten times as long to make.
            entry.kind,
            entry.shape,
            entry.dtype,
            link.sync,
            link.inferred,
            entry.persistent,
            slot >= 0,
            link.reducer,
            entry.packing,
            entry.whole_bytes if len(entry.replications) == 1 else 0,
            position not in weights.unreadable,
            entering.seen[position] == 1,
            gradients.seen[slot] == 1,
            slot in gradients.sums,
            state.names[slot],
            slot in state.hidden,
        )
        numbers.append(forms.setdefault(form, len(forms)))
    names = [entries[position].name for position in part.positions]
    header = DetailHeader(
        tuple(part.keys),
        () if names == part.keys else tuple(names),
        tuple(WeightForm(*form) for form in forms),
        tuple(NamedValue("", *pair) for pair in state.texts.items()),
        inputs.hyperparameters,
        _reducers(snapshot),
        any(each.closure for each in snapshot.inputs),
        sum(each.collectives for each in snapshot.inputs),
        inputs.settings_of(part.slots),
        history=history,
    )
    rows = (
        pack_row(
            number,
            (weights.hashes[position], entering.values[position], gradients.values[slot]),
            weights.record(position) + gradients.sums.get(slot, b""),
            state.tokens[slot],
        )
        for position, slot, number in zip(part.positions, slots, numbers, strict=True)
    )
    return pack_detail(header, rows, sum(header.forms[number].row_bytes for number in numbers))


def _reducers(snapshot: Snapshot) -> tuple[Reducer, ...]:
    reducers = snapshot.layout.reducers
    read = [each.gradients.reduced for each in snapshot.inputs if each.gradients]
    ran = read[-1] if read else [None] * len(reducers)
    return tuple(replace(r, ran=each) for r, each in zip(reducers, ran, strict=True))
