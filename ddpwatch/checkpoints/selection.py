"""Tells the model's weights from what was saved beside them, and gives each tensor its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

from ddpwatch.checkpoints.stored import KeyedTensor, StoredTensor
from ddpwatch.core.text import bare_name, state_name

# Where a file has several of these keys, the first is the model.
_MODEL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "module",
    "net",
    "network",
    "weights",
    "params",
)
_TRAINING_WORDS = re.compile(
    r"optimi[sz]er|(^|_)(optims?|opt|(lr)?schedulers?|scaler|rng|random|callbacks|loops)(_|\d|$)"
    r"|^(hyper_parameters|hparams|args|config|cfg|data_?loader|train(er|ing)?_state)$",
    re.IGNORECASE,
)
_OPTIMIZER_STATE_KEYS = frozenset({"exp_avg", "momentum_buffer", "square_avg"})
_AVERAGE_WORDS = re.compile(r"(^|_)(ema|swa)(_|$)", re.IGNORECASE)

_STATE = re.compile(r"(.*?)(?:^|\.)state\.(.+)\.([^.]+)")
_OPTIMIZER = re.compile(r"optim|(^|[._])opt([._\d]|$)", re.IGNORECASE)

Positions = Sequence[Sequence[str | None]]
"""The names of each optimizer's parameters, in the order of its groups."""


@dataclass(frozen=True)
class OtherTensors:
    """The tensors under one key beside the model."""

    key: str
    entries: tuple[KeyedTensor, ...]
    is_model: bool


@dataclass(frozen=True)
class Selection:
    """The tensors of a checkpoint that are compared, and those that are left out."""

    key: str
    tensors: dict[str, StoredTensor]
    beside: tuple[OtherTensors, ...]


def select_model(entries: Sequence[KeyedTensor]) -> Selection:
    """Selects the model's weights, wherever in the checkpoint they are nested."""
    root = _model_root(entries, ())
    inside = [entry for entry in entries if entry.path[: len(root)] == root and _is_weight(entry)]
    # A file with nothing but training state is there to be compared as such.
    chosen = _without_training_state(inside, len(root)) or inside
    tensors = _by_unique_name([(".".join(entry.path[len(root) :]), entry) for entry in chosen])
    return Selection(".".join(root), tensors, _beside(entries, chosen, root))


def select_key(entries: Sequence[KeyedTensor], key: str) -> Selection:
    """Selects what lies under `key`, which is a nested key or the start of dotted names."""
    prefix = f"{key}."
    chosen = [
        (name.removeprefix(prefix), entry)
        for entry in entries
        for name in [entry.dotted if entry.dotted.startswith(prefix) else bare_name(entry.dotted)]
        if (name.startswith(prefix) or name == key) and _is_weight(entry)
    ]
    return Selection(key, _by_unique_name(chosen), ())


def select_all(entries: Sequence[KeyedTensor]) -> Selection:
    """Selects every tensor. The model's are named as `select_model` names them."""
    root = _model_root(entries, ())
    chosen = [entry for entry in entries if entry.tensor]
    tensors = _by_unique_name([(_name_from(root, entry), entry) for entry in chosen])
    return Selection("", tensors, _beside(entries, chosen, root))


def with_models(selection: Selection, keys: Container[str]) -> Selection:
    """Adds the further models under these keys, such as an EMA copy. Names keep the key."""
    tensors = dict(selection.tensors)
    extra = [(e.dotted, e) for g in selection.beside if g.key in keys for e in g.entries]
    for name, tensor in _by_unique_name(extra).items():
        while name in tensors:
            name += "#2"
        tensors[name] = tensor
    rest = tuple(group for group in selection.beside if group.key not in keys)
    return Selection(selection.key, tensors, rest)


def without(selection: Selection, names: Container[str], key: str) -> Selection:
    """Moves these tensors beside the model, under `key`, unless no other tensor would be left."""
    kept = {name: tensor for name, tensor in selection.tensors.items() if name not in names}
    left = tuple(KeyedTensor((n,), t) for n, t in selection.tensors.items() if n in names)
    if not left or not kept:
        return selection
    return Selection(selection.key, kept, (*selection.beside, OtherTensors(key, left, False)))


def further_models(selection: Selection) -> set[str]:
    return {group.key for group in selection.beside if group.is_model}


def with_models_among(selection: Selection, names: Collection[str]) -> Selection:
    """Adds the further models that another side has among its own `names`, as in "ema.weight"."""

    def begins(key: str, among: Collection[str]) -> bool:
        return any(name.startswith(f"{key}.") for name in among)

    keys = (key for key in further_models(selection) if not begins(key, selection.tensors))
    return with_models(selection, {key for key in keys if begins(key, names)})


def _by_unique_name(entries: Sequence[tuple[str, KeyedTensor]]) -> dict[str, StoredTensor]:
    """Drops the wrappers from each name, unless two tensors would then have the same one."""
    claims = Counter(bare_name(name) for name, _ in entries)
    repeats: Counter[str] = Counter()
    tensors: dict[str, StoredTensor] = {}
    for name, entry in entries:
        unique = base = (name if claims[bare_name(name)] > 1 else bare_name(name)) or "<tensor>"
        while unique in tensors:
            repeats[base] += 1
            unique = f"{base}#{repeats[base] + 1}"
        if entry.tensor:
            tensors[unique] = entry.tensor
    return tensors


def _is_weight(entry: KeyedTensor) -> bool:
    return entry.tensor is not None and entry.persistent


def _name_from(root: tuple[str, ...], entry: KeyedTensor) -> str:
    return ".".join(entry.path[len(root) :] if entry.path[: len(root)] == root else entry.path)


def _model_root(entries: Sequence[KeyedTensor], root: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the keys that lead to the model, which lies at `root` or below it."""
    depth = len(root)
    below = [entry for entry in entries if entry.path[:depth] == root and _is_weight(entry)]
    nested = {e.path[depth] for e in _without_training_state(below, depth) if e.path[depth + 1 :]}
    for key in _MODEL_KEYS:
        if key in nested:
            return _model_root(below, (*root, key))
    flat = any(_has_weight_name(entry.path) for entry in below if not entry.path[depth + 1 :])
    if len(nested) == 1 and not flat:  # One envelope, as in {"app": {"model": ..., "optim": ...}}.
        envelope = (*root, *nested)
        if (inner := _model_root(below, envelope)) != envelope:
            return inner
        if envelope[-1].isdigit() and any(not e.path[-1].isdigit() for e in below):
            return envelope  # As in (state_dict, epoch).
    return root


def _without_training_state(entries: Sequence[KeyedTensor], depth: int) -> list[KeyedTensor]:
    """Drops optimizers, schedulers and the like.

    A flat state dict stays whole, since a layer may be called `scaler`, and a buffer `rng_state`.
    """
    nested = [entry.path[depth:] for entry in entries if entry.path[depth + 1 :]]
    keys = {path[0] for path in nested if _is_optimizer_state(path[1:])}
    if nested:
        tops = {entry.path[depth] for entry in entries if entry.path[depth:]}
        learned = {path[0] for path in nested if _has_weight_name(path) and "state" not in path}
        keys |= {key for key in tops - learned if "." not in key and _TRAINING_WORDS.search(key)}
    return [entry for entry in entries if keys.isdisjoint(entry.path[depth : depth + 1])]


def _is_optimizer_state(path: tuple[str, ...]) -> bool:
    """Recognises an optimizer's state dict, or a list of them, whatever key it was saved under."""
    keys = [key for key in path if not key.isdigit()]
    return keys[:1] == ["state"] and keys[-1] in _OPTIMIZER_STATE_KEYS


def _has_weight_name(path: tuple[str, ...]) -> bool:
    return bool(path) and path[-1].rpartition(".")[2] in ("weight", "bias")


def _beside(
    entries: Sequence[KeyedTensor], chosen: Sequence[KeyedTensor], root: tuple[str, ...]
) -> tuple[OtherTensors, ...]:
    """Groups the entries that were not chosen by the key at which they leave the model's path."""
    taken = set(map(id, chosen))
    members: dict[tuple[str, ...], list[KeyedTensor]] = defaultdict(list)
    for entry in entries:
        if id(entry) not in taken:
            shared = next(n for n in range(len(root), -1, -1) if entry.path[:n] == root[:n])
            members[entry.path[: shared + 1]].append(entry)
    names = {bare_name(_name_from(root, entry)) for entry in chosen}
    return tuple(
        OtherTensors(".".join(keys), tuple(group), _is_model(group, len(keys), names))
        for keys, group in members.items()
    )


def _is_model(group: Sequence[KeyedTensor], depth: int, model_names: set[str]) -> bool:
    if not all(map(_is_weight, group)) or not _without_training_state(group, depth - 1):
        return False
    return any(
        _has_weight_name(entry.path)
        or bare_name(".".join(entry.path[depth:])) in model_names
        or (entry.path[depth:] and _AVERAGE_WORDS.search(entry.path[depth - 1]))
        for entry in group
    )


def state_beside(
    selection: Selection, positions: Positions = (), more: Sequence[KeyedTensor] = ()
) -> dict[str, StoredTensor]:
    """Returns the optimizer state that was saved beside the model, named after its parameters.

    `optimizer.state_dict()` only numbers the parameters. Such state needs `positions`.
    """
    optimizers: dict[str, dict[tuple[str, str], StoredTensor]] = defaultdict(dict)
    for entry in (*(e for g in selection.beside if not g.is_model for e in g.entries), *more):
        if entry.tensor and (found := _STATE.fullmatch(entry.dotted)):
            optimizers[found[1]][bare_name(found[2]), found[3]] = entry.tensor
    real = (
        state
        for key, state in optimizers.items()
        if _OPTIMIZER.search(key) or any(name in _OPTIMIZER_STATE_KEYS for _, name in state)
    )
    named = {}
    for number, state in enumerate(real):
        order = dict(enumerate(positions[number])) if number < len(positions) else {}
        numbered = {p for p, _ in state if p.isdecimal() and p not in selection.tensors}
        if any(int(parameter) not in order for parameter in numbered):
            order = {}  # It is the state of another optimizer.
        for (parameter, state_key), tensor in state.items():
            if name := order.get(int(parameter)) if parameter in numbered else parameter:
                named[state_name(name, state_key)] = tensor
    return named


def has_numbered_state(selection: Selection) -> bool:
    """Tells whether the selection leaves out optimizer state that numbers its parameters."""
    found = (
        _STATE.fullmatch(entry.dotted) for group in selection.beside for entry in group.entries
    )
    return any(each[2].isdecimal() for each in found if each)


def with_saved_state(
    selection: Selection, more: Sequence[KeyedTensor], positions: Positions = ()
) -> Selection:
    """Adds the optimizer's state, named as in a manifest. `more` is that in files of its own."""
    if more:
        beside = (*selection.beside, OtherTensors("optimizer", tuple(more), False))
        selection = Selection(selection.key, selection.tensors, beside)
    state = state_beside(selection, positions)
    taken = set(map(id, state.values()))
    rest = (g for g in selection.beside if not any(id(e.tensor) in taken for e in g.entries))
    return Selection(selection.key, selection.tensors | state, tuple(rest))
