"""Transformers 5 keeps a layer's experts in one tensor, and saves a tensor for each expert."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ddpwatch.checkpoints.stored import Spec, StoredTensor
from ddpwatch.core.boxes import Box

_SPLIT = re.compile(r"(.*\bexperts)\.(\d+)\.(\w+)\.weight")
_FUSED = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
    "up_proj": (("up_proj",),),
}
"""By the model's name, the file's names for the parts that follow each other in one expert."""
_RENAMED = (
    (".block_sparse_moe.", ".mlp."),
    (".block_sparse_moe.gate.", ".mlp.router."),
)


@dataclass(frozen=True)
class FusedExperts:
    """Where the file's tensors lie in one tensor of the model."""

    spec: Spec
    parts: dict[str, Box]


def as_in_model(name: str, own: Collection[str]) -> str:
    """Mixtral and its kin also save the block, and so its router, under an older name."""
    renamed = (name.replace(old, new) for old, new in _RENAMED if old in name)
    return name if name in own else next((each for each in renamed if each in own), name)


def fused_experts(
    saved: Mapping[str, StoredTensor], own: Collection[str]
) -> dict[str, FusedExperts]:
    """By the model's name, for each of its tensors that the file has split."""
    blocks: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for name in saved:
        if name not in own and (split := _SPLIT.fullmatch(name)):
            blocks[split[1]][int(split[2]), split[3]] = name
    found = {}
    for block, names in blocks.items():
        experts = range(len({expert for expert, _ in names}))
        for fused, spellings in _FUSED.items():
            if (name := as_in_model(f"{block}.{fused}", own)) in own and name not in saved:
                for parts in spellings:
                    keys = [names.get((e, part), "") for e in experts for part in parts]
                    if all(keys) and (plan := _stacked(saved, keys, len(parts))):
                        found[name] = plan
    return found


def _stacked(saved: Mapping[str, StoredTensor], keys: list[str], each: int) -> FusedExperts | None:
    spec, *others = {saved[key].spec for key in keys}
    if others or len(spec.shape) != 2:
        return None
    rows, columns = spec.shape
    boxes = (Box((n // each, n % each * rows, 0), (1, rows, columns)) for n in range(len(keys)))
    whole = Spec(spec.dtype, (len(keys) // each, each * rows, columns))
    return FusedExperts(whole, dict(zip(keys, boxes, strict=True)))
