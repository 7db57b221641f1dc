"""Pairs a checkpoint's tensors with the names of another side, for both `verify` and `diff`.

The other side is a model or a second checkpoint. Wrappers such as `module.` are already gone from
the names of both. What remains to be undone is a trainer's prefix, PEFT's names for an adapter, and
the separate experts that Transformers saves.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddpwatch.checkpoints.checkpoint import Checkpoint
from ddpwatch.checkpoints.errors import prefix_errors
from ddpwatch.checkpoints.selection import with_models_among
from ddpwatch.checkpoints.stored import Chunk, Spec, StoredTensor, from_chunks
from ddpwatch.core.boxes import Box
from ddpwatch.core.text import owner_of, with_owner

# Why a checkpoint lacks a tensor of the other side. Only the first is a difference in `diff`.
ABSENT = "not in the checkpoint"
LEFT_OUT = "left out of the manifest"
BASE_MODEL = "not part of the saved adapter"

# Attributes under which training code holds the network. Any other prefix may mean another model.
_HOLDERS = frozenset({"model", "_model", "net", "network", "_forward_module", "_original_module"})
_MAX_PREFIX_DEPTH = 3
_MAX_PREFIXES = 32

_PEFT_PREFIX = "base_model.model."
_PEFT_PROMPT = "prompt_embeddings"

_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(\w+)\.weight")
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
    "up_proj": (("up_proj",),),
}
"""The names that files may give the parts of one expert, for each fused tensor of a model."""
_RENAMED_BLOCKS = ((".block_sparse_moe.", ".mlp."), (".block_sparse_moe.gate.", ".mlp.router."))


@dataclass(frozen=True)
class FusedExperts:
    """One tensor that holds all experts of a layer, and the place of each saved part in it."""

    spec: Spec
    parts: dict[str, Box]


@dataclass(frozen=True)
class Pairing:
    """A checkpoint, and how its tensors correspond to those of the other side.

    Here a *key* is what the checkpoint calls a tensor, and a *name* what the other side does.
    """

    checkpoint: Checkpoint
    key_prefix: str = ""
    name_prefix: str = ""
    """A trainer's prefix, such as `model.`. At most one side has one."""
    unfused: Mapping[str, FusedExperts] = field(default_factory=dict)
    """The experts that the other side has fused, and whose fingerprints cannot be joined."""
    unclaimed: frozenset[str] = frozenset()
    """Keys that are names too, and that no name takes by way of the prefix."""

    def key_of(self, name: str) -> str | None:
        key = self._keys.get(without_prefix(name, self.name_prefix))
        return name if key is None and name in self.unclaimed else key

    def as_key(self, name: str) -> str:
        """Returns what the checkpoint calls the tensor, or would call it."""
        short = without_prefix(name, self.name_prefix)
        return self.key_of(name) or _with_prefix(short, self.key_prefix)

    def as_name(self, key: str) -> str:
        """Returns what the other side would call the checkpoint's tensor."""
        return _with_prefix(without_prefix(key, self.key_prefix), self.name_prefix)

    def why_absent(self, name: str) -> str:
        """Returns ABSENT, LEFT_OUT or BASE_MODEL for a name that has no key."""
        short, adapter = without_prefix(name, self.name_prefix), self.checkpoint.adapter
        if short in self._ignored or owner_of(short) in self._ignored:
            return LEFT_OUT
        return BASE_MODEL if adapter and adapter not in short.split(".") else ABSENT

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        return {without_prefix(key, self.key_prefix): key for key in self.checkpoint.names}

    @functools.cached_property
    def _ignored(self) -> set[str]:
        return {without_prefix(key, self.key_prefix) for key in self.checkpoint.contents.ignored}


def pair_names(checkpoint: Checkpoint, names: Collection[str]) -> Pairing:
    """Renames and joins the checkpoint's tensors so that they correspond to `names`."""
    checkpoint = checkpoint.with_selection(with_models_among(checkpoint.selection, names))
    key_prefix = trainer_prefix(checkpoint.names, names)
    name_prefix = "" if key_prefix else trainer_prefix(names, checkpoint.names)
    wanted = dict.fromkeys(map(Pairing(checkpoint, key_prefix, name_prefix).as_key, names))

    saved = checkpoint.selection.tensors
    adapter, adapter_keys = _saved_adapter(saved, wanted, checkpoint.label)
    tensors: dict[str, StoredTensor] = {}
    for key, tensor in saved.items():
        new = adapter_keys.get(key, key) if adapter else _with_block_name(key, wanted)
        tensors[key if new in saved else new] = tensor

    with prefix_errors(checkpoint.label):
        experts = _experts_to_fuse(tensors, wanted)
        if not checkpoint.is_manifest:
            tensors, experts = _with_fused(tensors, experts), {}
    checkpoint = replace(checkpoint.with_tensors(tensors), adapter=adapter or checkpoint.adapter)
    unclaimed = frozenset(name for name in names if name in tensors and name not in wanted)
    return Pairing(checkpoint, key_prefix, name_prefix, experts, unclaimed)


# A trainer's prefix


def trainer_prefix(names: Collection[str], wanted: Collection[str]) -> str:
    """Returns the prefix, such as Lightning's `model.`, without which more `names` are wanted.

    It is "" if there is none, or if dropping it would give two tensors one name.
    """
    have, want = set(names), set(wanted)
    best, most = "", len(have & want)
    for prefix in _matching_prefixes(have, want):
        if _HOLDERS.issuperset(prefix.split(".")[:-1]):
            renamed = {without_prefix(name, prefix) for name in have}
            if len(renamed) == len(have) and len(renamed & want) > most:
                best, most = prefix, len(renamed & want)
    return best


def likely_key(names: Collection[str], wanted: Collection[str]) -> str:
    """Returns the key under which most `names` would match, to suggest to the user, or ""."""
    return next(iter(_matching_prefixes(names, set(wanted))), "").removesuffix(".")


def without_prefix(name: str, prefix: str) -> str:
    """Removes the prefix from a weight's name, or from the parameter in that of optimizer state."""
    if prefix and (owner := owner_of(name)).startswith(prefix):
        return with_owner(name, owner.removeprefix(prefix))
    return name


def _with_prefix(name: str, prefix: str) -> str:
    return with_owner(name, prefix + owner_of(name)) if prefix else name


def _matching_prefixes(names: Collection[str], wanted: set[str]) -> list[str]:
    """Lists the prefixes without which some of `names` are wanted, the most frequent first."""
    matches: Counter[str] = Counter()
    for name in names:
        parts = name.split(".", _MAX_PREFIX_DEPTH)
        for depth in range(1, len(parts)):
            if ".".join(parts[depth:]) in wanted:
                matches[".".join(parts[:depth]) + "."] += 1
    return sorted(matches, key=lambda prefix: (-matches[prefix], prefix))[:_MAX_PREFIXES]


# PEFT saves an adapter without the adapter's name, which the model's own names include.


def is_adapter(keys: Collection[str]) -> bool:
    return all(map(_is_adapter_key, keys))


def _is_adapter_key(key: str) -> bool:
    return key.startswith(_PEFT_PREFIX) or key == _PEFT_PROMPT


def _saved_adapter(
    saved: Collection[str], wanted: Collection[str], label: str
) -> tuple[str | None, dict[str, str]]:
    """Returns the name of the adapter that was saved, if any, and the wanted name of each key."""
    keys = {key.removeprefix(_PEFT_PREFIX): key for key in saved if _is_adapter_key(key)}
    if not keys:
        return None, {}
    # Transformers' own `add_adapter` puts no prefix on the model.
    inner = {name: name.partition(_PEFT_PREFIX)[2] or name for name in wanted}
    same = {keys.pop(short): name for name, short in inner.items() if short in keys}
    adapters: dict[str, dict[str, str]] = defaultdict(dict)
    for name, short in inner.items():
        for adapter, key in _adapter_keys(short.split(".")):
            if key in keys:
                adapters[adapter][keys[key]] = name
    # PEFT saves each adapter but the default one into a folder of the adapter's name.
    folder = (Path(label).parent if Path(label).is_file() else Path(label)).name
    only = next(iter(adapters)) if len(adapters) == 1 else ""
    chosen = next((name for name in (folder, "default", only) if name in adapters), None)
    return chosen, {} if chosen is None else same | adapters[chosen]


def _adapter_keys(parts: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each part that may be an adapter's name, with the key that PEFT would then save."""
    if parts[0] == "prompt_encoder" and parts[2:] == ["embedding", "weight"]:
        yield parts[1], _PEFT_PROMPT
    elif "modules_to_save" in parts[:-2]:
        at = parts.index("modules_to_save")
        yield parts[at + 1], ".".join(parts[:at] + parts[at + 2 :])
    elif parts[-3:-2] == ["lora_magnitude_vector"]:
        yield parts[-2], ".".join(parts[:-2])
    elif len(parts) > 2 and parts[-2] not in ("base_layer", "original_module"):
        yield parts[-2], ".".join(parts[:-2] + parts[-1:])
        yield parts[-1], ".".join(parts[:-1])


# Transformers 5 keeps a layer's experts in one tensor, and saves a tensor for each expert.


def _with_block_name(key: str, wanted: Collection[str]) -> str:
    """Renames the block of experts, which Mixtral and its like save under an older name."""
    renamed = (key.replace(old, new) for old, new in _RENAMED_BLOCKS if old in key)
    return key if key in wanted else next((each for each in renamed if each in wanted), key)


def _experts_to_fuse(
    saved: Mapping[str, StoredTensor], wanted: Collection[str]
) -> dict[str, FusedExperts]:
    """Finds the wanted tensors that the checkpoint has split into experts."""
    blocks: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for key in saved:
        if key not in wanted and (split := _EXPERT.fullmatch(key)):
            blocks[split[1]][int(split[2]), split[3]] = key
    found = {}
    for block, by_part in blocks.items():
        experts = range(len({expert for expert, _ in by_part}))
        for fused, alternatives in _EXPERT_PARTS.items():
            name = _with_block_name(f"{block}.{fused}", wanted)
            for parts in alternatives if name in wanted and name not in saved else ():
                keys = [by_part.get((expert, part), "") for expert in experts for part in parts]
                if all(keys) and (stacked := _stacked(saved, keys, len(parts))):
                    found[name] = stacked
    return found


def _stacked(saved: Mapping[str, StoredTensor], keys: list[str], each: int) -> FusedExperts | None:
    """Stacks equal matrices, `each` of them to an expert. Returns None for any other tensors."""
    spec, *others = {saved[key].spec for key in keys}
    if others or len(spec.shape) != 2:
        return None
    rows, columns = spec.shape
    boxes = (Box((n // each, n % each * rows, 0), (1, rows, columns)) for n in range(len(keys)))
    whole = Spec(spec.dtype, (len(keys) // each, each * rows, columns))
    return FusedExperts(whole, dict(zip(keys, boxes, strict=True)))


def _with_fused(
    saved: Mapping[str, StoredTensor], experts: Mapping[str, FusedExperts]
) -> dict[str, StoredTensor]:
    parts = {key for fused in experts.values() for key in fused.parts}
    tensors = {key: tensor for key, tensor in saved.items() if key not in parts}
    for name, fused in experts.items():
        chunks = [Chunk.of(box, saved[key]) for key, box in fused.parts.items()]
        tensors[name] = from_chunks(fused.spec, chunks)
    return tensors
