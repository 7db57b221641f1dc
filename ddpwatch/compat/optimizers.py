"""Finds the parameter groups and the state of optimizers, also inside containers."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ddpwatch.compat.internals import held_by, loaded_class

_MAX_DEPTH = 4

Named = Mapping[str, Any]
"""Optimizers, by the prefix of their groups' names: "" for one, "optimizers[0]." in a list."""


def inner_optimizers(optimizer: object, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Those that it holds as attributes, alone or in a list or a dict, each with its path."""
    for name, value in getattr(optimizer, "__dict__", {}).items() if depth < _MAX_DEPTH else ():
        for path, inner in _optimizers_in(name, value):
            yield f"{path}.", inner
            yield from ((f"{path}.{p}", each) for p, each in inner_optimizers(inner, depth + 1))


def _optimizers_in(name: str, value: object) -> Iterator[tuple[str, Optimizer]]:
    if isinstance(value, Optimizer):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, Optimizer):
                return
            yield f"{name}[{key}]", item


class OptimizerView:
    """Several optimizers, and those inside them, as one. It must not outlive its use."""

    def __init__(self, optimizers: Named) -> None:
        self.groups: dict[str, dict[str, Any]] = {}
        """By name, such as "optimizers[1].param_groups[0]"."""
        self.updating_groups: list[str] = []
        """Those whose learning rate counts. A container's own groups are not among them."""
        self.hides_state = False
        """An inner optimizer holds a partition or copies, whose state differs by design."""
        self._parameter_groups: dict[str, dict[str, Any]] = {}
        self._names: dict[int, str] = {}
        self._optimizers: list[Any] = []
        for prefix, optimizer in optimizers.items():
            self._add(prefix, optimizer)

    def __bool__(self) -> bool:
        return bool(self.groups)

    def parameters(self) -> Iterator[tuple[str, int, Tensor]]:
        """Each with the name of its group and its place there."""
        for name, group in self._parameter_groups.items():
            for index, parameter in enumerate(group["params"]):
                yield name, index, parameter

    def updating_group_of(self) -> dict[int, int]:
        """By a parameter's id, the position in `groups` of the one whose learning rate counts."""
        updating = set(self.updating_groups)
        numbered = ((n, g) for n, (name, g) in enumerate(self.groups.items()) if name in updating)
        return {id(parameter): n for n, group in numbered for parameter in group["params"]}

    def states(self) -> dict[int, Any]:
        """By id: hashing a tensor is a call into Python, and `state` would add missing keys."""
        found: dict[int, Any] = {}
        for optimizer in self._optimizers:
            for parameter, values in optimizer.state.items():
                other = found.get(id(parameter))
                both = isinstance(other, dict) and isinstance(values, dict)
                found[id(parameter)] = other | values if both else values
        return found

    def holders(self) -> list[tuple[dict[Any, Any], dict[int, int]]]:
        """Each optimizer's `state`, with the ids of its parameters."""
        return [(each.state, held_by(each)) for each in self._optimizers]

    def _add(self, prefix: str, optimizer: Any) -> None:
        inner = {prefix + path: each for path, each in inner_optimizers(optimizer)}
        inner = {path: each for path, each in inner.items() if hasattr(each, "param_groups")}
        zero = loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
        whole = not inner or held_by(optimizer).keys() == set().union(*map(held_by, inner.values()))
        if isinstance(optimizer, zero) or not whole:
            inner, self.hides_state = {}, True
        for path, each in {prefix: optimizer, **inner}.items():
            if all(each.state is not known.state for known in self._optimizers):
                self._optimizers.append(each)
            for number, group in enumerate(each.param_groups):
                name = self._names.setdefault(id(group), f"{path}param_groups[{number}]")
                self.groups[name] = group
                if each is optimizer:
                    self._parameter_groups[name] = group
                if each is not optimizer or not inner:
                    self.updating_groups.append(name)
