"""Lists a model's tensors afresh, with the wrappers around each.

This runs at every check, since storage moves, objects are replaced and layers are added.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.internals import Wrapper
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name

_PARAMETER = Kind.PARAMETER  # An enum's member is slow to look up.


@dataclass(frozen=True)
class Scope:
    """The wrappers around a module."""

    ddp: Any = None
    fsdp1: Any = None
    fsdp2: Any = None
    unbuilt: bool = False
    """A `replicate()` that has yet to make its DDP and broadcast the weights."""
    stand_ins: Mapping[tuple[int, str], Tensor | None] = field(default_factory=dict)
    """What to read in place of a registered parameter; None for nothing."""


TensorRef = tuple[str, Kind, Tensor, Tensor, nn.Module | None, Scope]
"""Path, kind, the object that an optimizer would hold, its data, its module, and the scope.

A plain tuple, since thousands are made per check. The pieces of an FSDP1 unit have no module.
"""


def walk(model: nn.Module, wrapper: nn.Module | None = None, prefix: str = "") -> list[TensorRef]:
    """`wrapper` is one that encloses the model, which lies at `prefix` within it."""
    walker = _Walker()
    walker.visit(model if wrapper is None else wrapper, "", Scope(), 0)
    if wrapper is None:
        return walker.found
    return [
        (path.removeprefix(prefix), kind, tensor, data, module, scope)
        for path, kind, tensor, data, module, scope in walker.found
        if path.startswith(prefix)
    ]


class _Walker:
    def __init__(self) -> None:
        self.found: list[TensorRef] = []
        self._wrappers: dict[type, Wrapper | None] = {}
        # A module that can be reached both bare and through its wrapper is listed both ways.
        self._seen: set[tuple[int, int]] = set()

    def visit(self, module: nn.Module, prefix: str, scope: Scope, around: int) -> None:
        kind = type(module)
        if kind not in self._wrappers:
            self._wrappers[kind] = internals.wrapper_of(kind)
        if wrapper := self._wrappers[kind]:
            scope, around = self._enter(wrapper, module, prefix, scope), id(module)
        parameters, buffers, children = internals.registries(module)
        for name, tensor in parameters.items():
            if scope.stand_ins:
                tensor = scope.stand_ins.get((id(module), name), tensor)
            if tensor is not None:
                self.found.append((prefix + name, _PARAMETER, tensor, tensor, module, scope))
        for name, tensor in buffers.items():
            if tensor is not None:
                self.found.append((prefix + name, Kind.BUFFER, tensor, tensor, module, scope))
        for name, child in children.items():
            if child is not None and (key := (id(child), around)) not in self._seen:
                self._seen.add(key)
                self.visit(child, f"{prefix}{name}.", scope, around)

    def _enter(self, wrapper: Wrapper, module: nn.Module, prefix: str, scope: Scope) -> Scope:
        if wrapper is Wrapper.DDP:
            return replace(scope, ddp=module)
        if wrapper is Wrapper.REPLICATE:
            ddp = internals.ddp_of_replicate(module)
            return replace(scope, ddp=ddp, unbuilt=ddp is None)
        if wrapper is Wrapper.FSDP2:
            shards = internals.fsdp2_shards(module) or {}
            return replace(scope, fsdp2=module, stand_ins={**scope.stand_ins, **shards})
        unit = internals.flat_unit(module)
        hidden = dict.fromkeys(unit.hidden if unit else ())
        scope = replace(scope, fsdp1=module, stand_ins={**scope.stand_ins, **hidden})
        for piece in unit.pieces if unit else ():
            self.found.append(
                (
                    f"{prefix}_fsdp_wrapped_module.{piece.name}",
                    _PARAMETER,
                    piece.owner,
                    piece.data,
                    None,
                    scope,
                )
            )
        return scope


def names_of(found: Iterable[TensorRef], ids: Container[int]) -> frozenset[str]:
    return frozenset(bare_name(item[0]) for item in found if id(item[2]) in ids)
