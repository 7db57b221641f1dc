"""Finds the wrapper or pipeline stage around a model that was handed over bare.

Trainers give their callbacks the bare model, and a module has no pointer to its parent.
"""

from dataclasses import dataclass

from torch import nn

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances


@dataclass(frozen=True)
class Enclosure:
    wrapper: nn.Module | None = None
    prefix: str = ""
    """The model's path within `wrapper`."""
    pipelined: bool = False


def enclosure(model: nn.Module) -> Enclosure:
    stage = internals.pipeline_stage_class()
    found = instances(*stage, *internals.enclosing_classes())
    submodules = (getattr(each, "submod", None) for each in found if isinstance(each, stage))
    pipelined = any(_path(submodule, model) is not None for submodule in submodules)
    paths = [(_path(each, model), each) for each in found]
    around = [(path, wrapper) for path, wrapper in paths if path]
    if not around:
        return Enclosure(pipelined=pipelined)
    path, wrapper = max(reversed(around), key=lambda pair: pair[0].count("."))
    return Enclosure(wrapper, f"{path}.", pipelined)


def _path(outer: object, model: nn.Module) -> str | None:
    if not isinstance(outer, nn.Module) or not hasattr(outer, "_modules"):
        return None
    return next((path for path, module in outer.named_modules() if module is model), None)
