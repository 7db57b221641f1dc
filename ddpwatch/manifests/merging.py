"""Lists a PEFT model's tensors as `merge_and_unload()` would leave them, without changing it."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import nn

from ddpwatch.compat import internals
from ddpwatch.core.text import bare_name, printable
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.optimizer_state import WithState
from ddpwatch.layout.shards import ShardSpec

_PREFIX, _BASE = "base_model.model.", "base_layer."
_MERGE_FIRST = "Make the manifest between merge_adapter() and unmerge_adapter()"


def as_merged(model: object, held: WithState) -> Iterator[Sequence[ModelTensor]]:
    """Yields the tensors in batches, so that only one layer's merged weights exist at a time."""
    if held.positions:
        raise ValueError(
            "ddpwatch: merged=True describes the weights alone; leave out the optimizer"
        )
    tuned = _modules(model, "peft.tuners.tuners_utils", "BaseTunerLayer")
    copied = _modules(model, "peft.utils.other", "ModulesToSaveWrapper")
    if not tuned:
        raise ValueError("ddpwatch: merged=True needs a model with PEFT layers, such as LoRA's")
    if _modules(model, "peft.utils.other", "TrainableTokensWrapper"):
        raise ValueError(
            "ddpwatch: merged=True does not support trainable_token_indices. Make the manifest of "
            "the tensors that you send"
        )
    # In each of PEFT's layers, one module stays. It takes the layer's place.
    stays = {path: _BASE * len(_nest(each)) for path, each in tuned.items()}
    stays |= {path: _saved_copy(each) for path, each in copied.items()}
    to_merge: dict[str, list[tuple[str, ModelTensor]]] = {}
    unchanged = []
    for tensor in held.tensors:
        places = [place for name in tensor.names if (place := _place(name, stays))]
        names = tuple((path + rest).replace(_PREFIX, "", 1) for path, rest in places)
        pending = [(path, rest) for path, rest in places if _is_unmerged(tuned.get(path))]
        if len(pending) > 1:
            raise ValueError(
                f"ddpwatch: {printable(names[0])} is tied, and has several adapters. {_MERGE_FIRST}"
            )
        if pending:
            to_merge.setdefault(pending[0][0], []).append(
                (pending[0][1], replace(tensor, names=names))
            )
        elif names:
            unchanged.append(replace(tensor, names=names))
    yield unchanged
    for path, tensors in to_merge.items():
        yield list(_merged(tuned[path], tensors))


def _modules(model: object, module: str, name: str) -> dict[str, Any]:
    """Returns the modules of one class, by their paths with the final dot."""
    kind = internals.loaded_class(module, name)
    found = internals.named_modules(model) if isinstance(model, nn.Module) else ()
    return {bare_name(f"{path}."): each for path, each in found if isinstance(each, kind)}


def _saved_copy(wrapper: Any) -> str:
    active = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    return f"modules_to_save.{active[0]}." if active else "original_module."


def _nest(layer: Any) -> list[Any]:
    """Lists a layer and those within it. PEFT wraps a module once for each targeted parameter."""
    return [layer, *_nest(layer.base_layer)] if hasattr(layer, "merged_adapters") else []


def _is_unmerged(layer: Any) -> bool:
    return any(not set(each.active_adapters) <= set(each.merged_adapters) for each in _nest(layer))


def _place(name: str, stays: dict[str, str]) -> tuple[str, str] | None:
    """Splits a name into the path of its layer and the rest. Returns None if merging drops it."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if (path := ".".join(parts[:depth]) + ".") in stays:
            rest = name.removeprefix(path)
            if not rest.startswith(stays[path]):
                return None
            return path, rest.removeprefix(stays[path])
    return "", name


def _merged(layer: Any, tensors: Sequence[tuple[str, ModelTensor]]) -> Iterator[ModelTensor]:
    """Has PEFT merge a copy of the layer, so that the bits are those of its own merge."""
    for _, tensor in tensors:
        whole = isinstance(tensor.shard, ShardSpec) and tensor.shard.box == tensor.shard.whole
        if not (
            whole and tensor.data.shape == tensor.held_as[0].shape
        ) and not internals.mesh_placement(tensor.held_as[0]):
            name = printable(tensor.names[0])
            raise ValueError(f"ddpwatch: this rank holds only a part of {name}. {_MERGE_FIRST}")
    copy = _with_own_tensors(layer)
    for each in _nest(copy):
        each.merge()
    merged = dict(internals.named_tensors(copy.get_base_layer()))
    for name, tensor in tensors:
        data = merged[name].detach()
        yield replace(tensor, data=data, shard=ShardSpec.all_of(data.shape))


def _with_own_tensors(module: nn.Module) -> Any:
    """Copies a module with whole parameters. `deepcopy` would copy FSDP's state with its hooks."""
    copy = object.__new__(type(module))
    vars(copy).update(
        (key, value.copy() if isinstance(value, dict | list) else value)
        for key, value in vars(module).items()
    )
    tables: Any = internals.registries(copy)
    parameters, _, children = tables
    parameters.update({n: _whole_copy(p) for n, p in parameters.items() if p is not None})
    children.update({n: _with_own_tensors(m) for n, m in children.items() if m is not None})
    return copy


def _whole_copy(parameter: Any) -> Any:
    if internals.mesh_placement(parameter):
        return nn.Parameter(parameter.full_tensor().clone(), requires_grad=False)
    return deepcopy(parameter)
