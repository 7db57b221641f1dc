"""Gives a checkpoint's tensors the names, and the form, that they have in a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ddpwatch.checkpoints.chunked import Chunk, from_chunks
from ddpwatch.checkpoints.experts import FusedExperts, as_in_model, fused_experts
from ddpwatch.checkpoints.manifest import Fingerprinted
from ddpwatch.checkpoints.peft_names import SavedAdapter, saved_adapter
from ddpwatch.checkpoints.stored import StoredTensor


@dataclass(frozen=True)
class Respelled:
    """A checkpoint's weights, after what PEFT or Transformers did on saving is undone."""

    tensors: dict[str, StoredTensor]
    adapter: SavedAdapter | None
    split: dict[str, FusedExperts]
    """A manifest's experts, which stay apart: their fingerprints were made at other places."""


def respell(saved: Mapping[str, StoredTensor], own: Collection[str], label: str) -> Respelled:
    path = Path(label)
    adapter = saved_adapter(saved, own, (path.parent if path.is_file() else path).name)
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in saved.items():
        new = adapter.names.get(name, name) if adapter else as_in_model(name, own)
        tensors[name if new in saved else new] = tensor
    plans = fused_experts(tensors, own)
    if any(isinstance(tensor, Fingerprinted) for tensor in tensors.values()):
        return Respelled(tensors, adapter, plans)
    for name, plan in plans.items():
        chunks = [Chunk.of(box, tensors[key]) for key, box in plan.parts.items()]
        tensors[name] = from_chunks(plan.spec, chunks)
    parts = {key for plan in plans.values() for key in plan.parts}
    return Respelled({n: t for n, t in tensors.items() if n not in parts}, adapter, {})
