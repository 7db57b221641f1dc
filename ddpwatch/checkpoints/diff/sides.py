"""Opens the checkpoints to compare, and decides which of their tensors take part."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from ddpwatch.checkpoints.checkpoint import Checkpoint, read_source
from ddpwatch.checkpoints.errors import CheckpointError, blaming
from ddpwatch.checkpoints.formats import Contents, Format
from ddpwatch.checkpoints.optimizer_state import with_saved_state
from ddpwatch.checkpoints.selection import (
    ModelSelection,
    OtherTensors,
    named,
    select_all,
    select_key,
    select_model,
)
from ddpwatch.checkpoints.spelling import respell
from ddpwatch.checkpoints.stored import KeyedTensor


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
        selections = [with_saved_state(select_model(contents.entries)) for _, contents in sources]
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
    shared = set.intersection(*({g.key for g in s.beside if g.is_model} for s in selections))
    widened = []
    for selection in selections:
        tensors = dict(selection.tensors)
        extra = [(e.dotted, e) for g in selection.beside if g.key in shared for e in g.entries]
        for name, tensor in named(extra).items():
            while name in tensors:
                name += "#2"
            tensors[name] = tensor
        rest = tuple(group for group in selection.beside if group.key not in shared)
        widened.append(ModelSelection(selection.key, tensors, rest))
    return widened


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
