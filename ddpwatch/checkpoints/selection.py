"""Tells the model's weights from what was saved beside them, and gives them their bare names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

from ddpwatch.checkpoints.stored import KeyedTensor, StoredTensor
from ddpwatch.core.text import bare_name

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
OPTIMIZER_SLOTS = frozenset({"exp_avg", "momentum_buffer", "square_avg"})
_AVERAGE_WORDS = re.compile(r"(^|_)(ema|swa)(_|$)", re.IGNORECASE)


@dataclass(frozen=True)
class OtherTensors:
    """What lies under one key beside the model."""

    key: str
    entries: tuple[KeyedTensor, ...]
    is_model: bool


@dataclass(frozen=True)
class ModelSelection:
    """The tensors of a checkpoint that make up the model, and what was left out."""

    key: str
    tensors: dict[str, StoredTensor]
    beside: tuple[OtherTensors, ...]


def select_model(entries: Sequence[KeyedTensor]) -> ModelSelection:
    root = _model_root(entries, ())
    inside = [entry for entry in entries if entry.path[: len(root)] == root and _is_weight(entry)]
    # A file with nothing but training state is there to be compared as such.
    chosen = _without_training_state(inside, len(root)) or inside
    tensors = named([(".".join(entry.path[len(root) :]), entry) for entry in chosen])
    return ModelSelection(".".join(root), tensors, _beside(entries, chosen, root))


def select_key(entries: Sequence[KeyedTensor], key: str) -> ModelSelection:
    """What lies under `key`, be it a nested key or the start of dotted names."""
    prefix = f"{key}."
    chosen = [
        (name.removeprefix(prefix), entry)
        for entry in entries
        for name in [entry.dotted if entry.dotted.startswith(prefix) else bare_name(entry.dotted)]
        if (name.startswith(prefix) or name == key) and _is_weight(entry)
    ]
    return ModelSelection(key, named(chosen), ())


def select_all(entries: Sequence[KeyedTensor]) -> ModelSelection:
    root = _model_root(entries, ())
    chosen = [entry for entry in entries if entry.tensor]
    tensors = named([(_name_from(root, entry), entry) for entry in chosen])
    return ModelSelection("", tensors, _beside(entries, chosen, root))


def with_models(selection: ModelSelection, keys: Container[str]) -> ModelSelection:
    """Adds the further models under these keys, such as an EMA copy. Names keep the key."""
    tensors = dict(selection.tensors)
    extra = [(e.dotted, e) for g in selection.beside if g.key in keys for e in g.entries]
    for name, tensor in named(extra).items():
        while name in tensors:
            name += "#2"
        tensors[name] = tensor
    rest = tuple(group for group in selection.beside if group.key not in keys)
    return ModelSelection(selection.key, tensors, rest)


def further_models(selection: ModelSelection) -> set[str]:
    return {group.key for group in selection.beside if group.is_model}


def models_among(selection: ModelSelection, names: Collection[str]) -> set[str]:
    """The further models that another side has among its own `names`, as in "ema.weight"."""

    def begins(key: str, among: Collection[str]) -> bool:
        return any(name.startswith(f"{key}.") for name in among)

    keys = further_models(selection)
    return {key for key in keys if begins(key, names) and not begins(key, selection.tensors)}


def named(entries: Sequence[tuple[str, KeyedTensor]]) -> dict[str, StoredTensor]:
    """Names that would become one without their wrappers keep them, so that no tensor is lost."""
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
    """A flat state dict stays whole: a layer may be called `scaler`, and a buffer `rng_state`."""
    nested = [entry.path[depth:] for entry in entries if entry.path[depth + 1 :]]
    keys = {path[0] for path in nested if _is_optimizer_slot(path[1:])}
    if nested:
        tops = {entry.path[depth] for entry in entries if entry.path[depth:]}
        learned = {path[0] for path in nested if _has_weight_name(path) and "state" not in path}
        keys |= {key for key in tops - learned if "." not in key and _TRAINING_WORDS.search(key)}
    return [entry for entry in entries if keys.isdisjoint(entry.path[depth : depth + 1])]


def _is_optimizer_slot(path: tuple[str, ...]) -> bool:
    """Knows an optimizer's state dict, or a list of them, whatever key it was saved under."""
    keys = [key for key in path if not key.isdigit()]
    return keys[:1] == ["state"] and keys[-1] in OPTIMIZER_SLOTS


def _has_weight_name(path: tuple[str, ...]) -> bool:
    return bool(path) and path[-1].rpartition(".")[2] in ("weight", "bias")


def _beside(
    entries: Sequence[KeyedTensor], chosen: Sequence[KeyedTensor], root: tuple[str, ...]
) -> tuple[OtherTensors, ...]:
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
