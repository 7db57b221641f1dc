"""Finds the wrapper or pipeline stage around a model that was handed over bare.

Trainers give their callbacks the bare model, and a module has no pointer to its parent. So this
searches the heap, which is slow, and is done only where the model itself does not tell.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances
from ddpwatch.layout.adapters import adapter_for, adapter_types
from ddpwatch.layout.tensors import TensorRef


@dataclass(frozen=True)
class Enclosure:
    """What is around a model."""

    root: nn.Module
    """The outermost wrapper, or the model itself."""
    prefix: str = ""
    """The model's path within `root`."""
    pipelined: bool = False


def parameters_are_hidden(model: nn.Module) -> bool:
    """Whether the model can be read only through a wrapper around it."""
    return not adapter_for(type(model)) and any(a.hides_parameters(model) for a in adapter_types())


def needs_search(model: nn.Module, refs: Sequence[TensorRef]) -> bool:
    if not any(isinstance(ref.tensor, internals.dtensor_class()) for ref in refs):
        return not any(wrapper.active for ref in refs for wrapper in ref.wrappers)
    if any(wrapper.encloses for ref in refs for wrapper in ref.wrappers):
        return False
    # The meshes give the layout, unless the other parameters show signs of a wrapper. The
    # graph of a forward pass gives the same sign as a reducer, which only costs a search.
    plain = (r.tensor for r in refs if type(r.tensor) is nn.Parameter and r.tensor.requires_grad)
    return parameters_are_hidden(model) or any(map(internals.may_be_reduced, plain))


def search(model: nn.Module) -> Enclosure:
    stage = internals.pipeline_stage_class()
    wrappers = (internals.loaded_class(*a.wrapper_class) for a in adapter_types() if a.encloses)
    found = instances(*stage, *(each for loaded in wrappers for each in loaded))
    submodules = (getattr(each, "submod", None) for each in found if isinstance(each, stage))
    pipelined = any(_path(submodule, model) is not None for submodule in submodules)
    around = [(path, each) for each in found if (path := _path(each, model))]
    if not around:
        return Enclosure(model, pipelined=pipelined)
    path, wrapper = max(reversed(around), key=lambda pair: pair[0].count("."))
    return Enclosure(wrapper, f"{path}.", pipelined)


def _path(outer: object, model: nn.Module) -> str | None:
    if not isinstance(outer, nn.Module) or not hasattr(outer, "_modules"):
        return None
    return next((path for path, module in outer.named_modules() if module is model), None)
