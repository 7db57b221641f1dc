"""Where a Megatron chunk's layers, experts and tensor-parallel parts lie in the whole model."""

import sys
from typing import Any

from torch import Tensor, nn

from ddpwatch.compat.internals import loaded_class, registries
from ddpwatch.layout.adapter import ModelParallelism
from ddpwatch.layout.shards import AxisCut

PARALLEL_LAYERS = "megatron.core.tensor_parallel.layers"
_EXPERTS = "megatron.core.transformer.moe.experts"
_AXES = {"VocabParallelEmbedding": 0, "ColumnParallelLinear": 0, "RowParallelLinear": 1}
"""These layers mark a matrix only as they give it initial values."""


def is_duplicated(module: Any) -> bool:
    """Before megatron-core 0.21, such a layer of Transformer Engine is falsely marked as split."""
    kinds = loaded_class("megatron.core.extensions.transformer_engine", "TELinear")
    return type(module) in kinds and getattr(module, "parallel_mode", "") is None


def note_module(path: str, module: Any, found: ModelParallelism) -> None:
    if path.rpartition(".")[2].isdigit() and isinstance(vars(module).get("layer_number"), int):
        if any(kind.__module__.startswith("megatron.") for kind in type(module).__mro__):
            found.renamed[path] = str(module.layer_number - 1)
    elif isinstance(module, loaded_class(_EXPERTS, "SequentialMLP")):
        _note_experts(module, [f"{path}.local_experts."], found)
    elif isinstance(module, loaded_class(_EXPERTS, "TEGroupedMLP")):
        stems = [f"{path}.linear_fc{n}.{name}" for n in (1, 2) for name in ("weight", "bias")]
        _note_experts(module, stems, found)
    for name, tensor in registries(module)[0].items():
        if tensor is not None and (cut := _cut(path, module, tensor)):
            found.cuts[id(tensor)] = cut
        if getattr(tensor, "shared_embedding", False) and getattr(tensor, "shared", False):
            original = path.replace("output_layer", "embedding.word_embeddings")
            found.copies[f"{path}.{name}"] = f"{original}.{name}"


def _note_experts(module: Any, stems: list[str], found: ModelParallelism) -> None:
    first = module.ep_group.rank() * module.num_local_experts
    for stem in stems:
        for n in range(module.num_local_experts):
            found.renamed[f"{stem}{n}"] = f"{stem.rpartition('.')[2]}{first + n}"


def _cut(path: str, module: nn.Module, tensor: Tensor) -> AxisCut | None:
    if is_duplicated(module) and ".experts." not in path:
        return None
    axis = getattr(tensor, "partition_dim", -1)
    if axis < 0 or not getattr(tensor, "tensor_model_parallel", False):
        kinds = [name for name in _AXES if isinstance(module, loaded_class(PARALLEL_LAYERS, name))]
        if not kinds or tensor.dim() < 2:
            return None
        axis = _AXES[kinds[0]]
    if (group := vars(module).get("tp_group")) is None:
        kind = "expert_tensor" if ".experts." in path else "tensor_model"
        getter = getattr(sys.modules["megatron.core.parallel_state"], f"get_{kind}_parallel_group")
        group = getter(check_initialized=False)
    # Each rank has its part of the gate, followed by its part of the up projection.
    config = vars(module).get("config")
    gated = path.endswith("linear_fc1") and getattr(config, "gated_linear_unit", False)
    stripes = 2 if gated else getattr(tensor, "partition_stride", 1)
    return AxisCut(axis, stripes, group.size(), group.rank()) if group else None
