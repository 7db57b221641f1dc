"""Finds the optimizer state that was saved beside a model, and names it after its parameters."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ddpwatch.checkpoints.selection import OPTIMIZER_SLOTS, ModelSelection
from ddpwatch.checkpoints.stored import KeyedTensor, StoredTensor
from ddpwatch.core.state_names import state_name
from ddpwatch.core.text import bare_name

_STATE = re.compile(r"(.*?)(?:^|\.)state\.(.+)\.([^.]+)")
_OPTIMIZER = re.compile(r"optim|(^|[._])opt([._\d]|$)", re.IGNORECASE)

Positions = Sequence[Sequence[str | None]]
"""For each optimizer, the names of its parameters in the order of its groups."""


def state_beside(
    selection: ModelSelection, positions: Positions = (), more: Sequence[KeyedTensor] = ()
) -> dict[str, StoredTensor]:
    """`optimizer.state_dict()` numbers the parameters. Such state needs `positions`."""
    optimizers: dict[str, dict[tuple[str, str], StoredTensor]] = defaultdict(dict)
    for entry in (*(e for g in selection.beside if not g.is_model for e in g.entries), *more):
        if entry.tensor and (found := _STATE.fullmatch(entry.dotted)):
            optimizers[found[1]][bare_name(found[2]), found[3]] = entry.tensor
    real = (
        state
        for key, state in optimizers.items()
        if _OPTIMIZER.search(key) or any(slot in OPTIMIZER_SLOTS for _, slot in state)
    )
    named = {}
    for number, state in enumerate(real):
        order = dict(enumerate(positions[number])) if number < len(positions) else {}
        numbered = {p for p, _ in state if p.isdecimal() and p not in selection.tensors}
        if any(int(parameter) not in order for parameter in numbered):
            order = {}  # It is the state of another optimizer.
        for (parameter, slot), tensor in state.items():
            if name := order.get(int(parameter)) if parameter in numbered else parameter:
                named[state_name(name, slot)] = tensor
    return named


def has_numbered_state(selection: ModelSelection) -> bool:
    """Among what the selection leaves out."""
    found = (
        _STATE.fullmatch(entry.dotted) for group in selection.beside for entry in group.entries
    )
    return any(each[2].isdecimal() for each in found if each)


def with_saved_state(selection: ModelSelection) -> ModelSelection:
    """The model and its optimizer's state, as a manifest names them."""
    state = state_beside(selection)
    taken = set(map(id, state.values()))
    rest = (g for g in selection.beside if not any(id(e.tensor) in taken for e in g.entries))
    return ModelSelection(selection.key, selection.tensors | state, tuple(rest))
