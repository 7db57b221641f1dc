"""Opens the checkpoints to compare, and decides which of their tensors take part."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from ddpwatch.checkpoints.checkpoint import Checkpoint, read_source
from ddpwatch.checkpoints.errors import CheckpointError, blaming
from ddpwatch.checkpoints.formats import Contents, Format
from ddpwatch.checkpoints.optimizer_state import has_numbered_state, with_saved_state
from ddpwatch.checkpoints.selection import (
    ModelSelection,
    OtherTensors,
    further_models,
    models_among,
    select_all,
    select_key,
    select_model,
    with_models,
)
from ddpwatch.checkpoints.spelling import respell
from ddpwatch.checkpoints.stored import KeyedTensor
from ddpwatch.core.state_names import is_state
from ddpwatch.core.text import printable


@dataclass(frozen=True)
class DiffScope:
    """By default, the models. `keys` has one key for all checkpoints, or one for each."""

    everything: bool = False
    keys: tuple[str, ...] = ()


def open_sides(paths: Sequence[str], scope: DiffScope) -> list[Checkpoint]:
    sources = [read_source(path) for path in paths]
    if scope.keys:
        selections = select_keys(sources, scope.keys)
    elif scope.everything and any(c.format is Format.MANIFEST for _, c in sources):
        selections = _as_in_manifests(sources)
    elif scope.everything:
        selections = [select_all(contents.entries) for _, contents in sources]
    else:
        selections = _with_companions([select_model(contents.entries) for _, contents in sources])
    selections = _alike([label for label, _ in sources], selections)
    ignored = {name for _, contents in sources for name in contents.ignored}
    return [
        Checkpoint(label, contents.format, _without(selection, ignored, "what a manifest ignores"))
        for (label, contents), selection in zip(sources, selections, strict=True)
    ]


def _alike(labels: list[str], selections: list[ModelSelection]) -> list[ModelSelection]:
    """Names each as the others do, and leaves out the base model beside a PEFT adapter."""
    adapters = []
    for position, label in enumerate(labels):
        own = selections[position]
        others = {name for other in selections if other is not own for name in other.tensors}
        with blaming(label):
            found = respell(own.tensors, others - own.tensors.keys(), label)
        if found.split:
            raise CheckpointError(
                f"{label}: a manifest of separate experts cannot be compared with the fused "
                f"{printable(next(iter(found.split)))}; name the checkpoint that it was made from"
            )
        selections[position] = replace(own, tensors=found.tensors)
        adapters += [(found.adapter, found.tensors)] if found.adapter else []
    for adapter, saved in adapters[:1]:
        names = {name for each in selections for name in each.tensors} - saved.keys()
        base = set(filter(adapter.leaves_out, names))
        selections = [_without(each, base, "the adapter's base model") for each in selections]
    return selections


def _without(selection: ModelSelection, names: Set[str], key: str) -> ModelSelection:
    kept = {name: tensor for name, tensor in selection.tensors.items() if name not in names}
    left = tuple(KeyedTensor((n,), t) for n, t in selection.tensors.items() if n in names)
    if not left or not kept:
        return selection
    return ModelSelection(selection.key, kept, (*selection.beside, OtherTensors(key, left, False)))


def _with_companions(selections: list[ModelSelection]) -> list[ModelSelection]:
    """Adds the further models, such as an EMA copy, that every checkpoint holds."""
    shared = set.intersection(*map(further_models, selections))
    names = {name for selection in selections for name in selection.tensors}
    return [with_models(each, shared | models_among(each, names)) for each in selections]


def _as_in_manifests(sources: list[tuple[str, Contents]]) -> list[ModelSelection]:
    """Every model, and optimizer state under the names of its parameters."""
    models = (select_model(contents.entries) for _, contents in sources)
    selections = [with_saved_state(with_models(each, further_models(each))) for each in models]
    if any(is_state(name) for each in selections for name in each.tensors):
        for (label, _), selection in zip(sources, selections, strict=True):
            if has_numbered_state(selection):
                raise CheckpointError(
                    f"{label}: it only numbers its optimizer's state, which a manifest names. "
                    "Leave out --all, or load it and call ddpwatch.verify(..., optimizer=)"
                )
    return selections


def select_keys(sources: list[tuple[str, Contents]], keys: tuple[str, ...]) -> list[ModelSelection]:
    if len(keys) not in (1, len(sources)):
        raise CheckpointError(
            f"give --key once, or once for each of the {len(sources)} checkpoints"
        )
    selections = []
    each = keys * len(sources) if len(keys) == 1 else keys
    for (label, contents), key in zip(sources, each, strict=True):
        key = key.removesuffix(".")
        selection = select_key(contents.entries, key) if key else select_model(contents.entries)
        if not selection.tensors:
            tops = list(dict.fromkeys(entry.dotted.partition(".")[0] for entry in contents.entries))
            known = ", ".join(tops[:6]) + (", ..." if len(tops) > 6 else "")
            hint = "; give --key once for each checkpoint, with '' for its model" * (len(each) > 1)
            raise CheckpointError(f"{label}: no tensors under the key {key} (it has {known}){hint}")
        selections.append(selection)
    return selections
