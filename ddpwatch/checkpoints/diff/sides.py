"""Opens the checkpoints to compare, and decides which of their tensors take part."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch.checkpoints.checkpoint import Checkpoint, read_source
from ddpwatch.checkpoints.errors import CheckpointError
from ddpwatch.checkpoints.formats import Contents
from ddpwatch.checkpoints.selection import (
    ModelSelection,
    named,
    select_all,
    select_key,
    select_model,
)


@dataclass(frozen=True)
class DiffScope:
    """By default, the models. `keys` has one key for all checkpoints, or one for each."""

    everything: bool = False
    keys: tuple[str, ...] = ()


def open_sides(paths: Sequence[str], scope: DiffScope) -> list[Checkpoint]:
    sources = [read_source(path) for path in paths]
    if scope.keys:
        selections = _select_keys(sources, scope.keys)
    elif scope.everything:
        selections = [select_all(contents.entries) for _, contents in sources]
    else:
        selections = _with_companions([select_model(contents.entries) for _, contents in sources])
    return [
        Checkpoint(label, contents.format, selection)
        for (label, contents), selection in zip(sources, selections, strict=True)
    ]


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


def _select_keys(
    sources: list[tuple[str, Contents]], keys: tuple[str, ...]
) -> list[ModelSelection]:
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
            raise CheckpointError(
                f"{label}: no tensors under the key {key} (it has {known}); "
                "give --key once for each checkpoint, with '' for its model"
            )
        selections.append(selection)
    return selections
