"""Finds the model that an optimizer trains, among all the modules in the process.

The choice must not depend on what only some ranks hold, such as rank 0's moving average. So it is
the smallest module with the optimizer's parameters, or the DDP or FSDP wrapper around that.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name, listed
from ddpwatch.layout.adapter import Excluded
from ddpwatch.layout.adapters import adapter_for
from ddpwatch.layout.overrides import OF_ANOTHER_OPTIMIZER, Exclusions
from ddpwatch.layout.tensors import TensorRef, first_visits, names_of, tensor_refs

_UNTRAINED = Excluded("neither trained nor wrapped, so ddpwatch run leaves it out")


@dataclass(frozen=True)
class ModelChoice:
    """The module to watch for one optimizer, and the tensors in it to leave out."""

    model: nn.Module
    title: str
    wrapped: bool
    excluded: Exclusions


@dataclass(frozen=True)
class _Candidate:
    """A module that holds some of the optimizer's parameters."""

    module: nn.Module
    found: list[TensorRef]
    positions: frozenset[int]
    """The positions in the optimizer of the parameters that it holds."""

    def score(self) -> tuple[int, int, int]:
        return (
            len(self.positions),
            _wrapped(self.found),
            -sum(1 for _ in internals.named_modules(self.module)),
        )


class LiveModels:
    """The models that are alive now. It must not outlive the search."""

    def __init__(self) -> None:
        averaging = internals.loaded_class("torch.distributed.optim", "PostLocalSGDOptimizer")
        wanted = instances(nn.Module, *averaging)
        self._averaging: list[Any] = [each for each in wanted if isinstance(each, averaging)]
        modules = [each for each in wanted if isinstance(each, nn.Module) and _is_initialised(each)]
        inner = {id(child) for module in modules for child in internals.children(module)}
        roots = [module for module in modules if id(module) not in inner]
        # Modules that hold each other have no root.
        reached = {id(module) for root in roots for _, module in internals.named_modules(root)}
        for module in modules:
            if id(module) not in reached:
                roots.append(module)
                reached.update(id(each) for _, each in internals.named_modules(module))
        self._roots = [(root, tensor_refs(root)) for root in roots]

    def outermost(self, optimizer: Optimizer) -> Any:
        """Returns the `PostLocalSGDOptimizer` around it, if any: replicas agree only after that."""
        return next((each for each in self._averaging if each.optim is optimizer), optimizer)

    def untrained(self, trained: Set[int], watched: Iterable[nn.Module]) -> list[str]:
        """Returns the titles of the largest modules that are neither trained nor watched."""
        known = {id(ref.tensor) for model in watched for ref in tensor_refs(model)}.union(trained)
        titles, seen, pending = [], set(), [root for root, _ in self._roots]
        while pending:
            if id(module := pending.pop()) not in seen:
                seen.add(id(module))
                own = {id(r.tensor) for r in tensor_refs(module) if r.kind is Kind.PARAMETER}
                if own and own.isdisjoint(known):
                    titles.append(_title(module))
                elif own - known:
                    pending += internals.children(module)
        return sorted(set(titles))

    def choose(self, held: dict[int, int], others: Set[int]) -> ModelChoice | None:
        """Returns the model of one optimizer, or None if no module holds its parameters.

        `held` is what `held_by` returns for it, and `others` are the ids in other optimizers.
        """
        candidates = [
            part
            for root, found in self._roots
            if any(id(ref.tensor) in held for ref in found)
            for part in _parts(root, found, held)
        ]
        parts: list[_Candidate] = []
        for part in sorted(candidates, key=_Candidate.score, reverse=True):
            if part.positions.difference(*(each.positions for each in parts)):
                parts.append(part)
        if not parts:
            return None
        parts.sort(key=lambda part: min(part.positions))
        model = parts[0].module if len(parts) == 1 else _combine(parts)
        found = tensor_refs(model)
        untrained = {child for part in parts for child in _untrained_branches(part.module, held)}
        branches = {
            bare_name(f"{path}.") for path, m in internals.named_modules(model) if m in untrained
        }
        ids = {id(ref.tensor) for child in untrained for ref in tensor_refs(child)}
        return ModelChoice(
            model,
            listed([_title(part.module) for part in parts]),
            all(_wrapped(part.found) for part in parts),
            dict.fromkeys(names_of(found, ids - held.keys()) | branches, _UNTRAINED)
            | dict.fromkeys(names_of(found, others - held.keys()), OF_ANOTHER_OPTIMIZER),
        )


def _is_initialised(module: nn.Module) -> bool:
    """Returns False if its constructor failed, or is still running in another thread."""
    try:
        internals.registries(module)
    except (AttributeError, KeyError, RecursionError):
        return False
    return True


def _wrapped(found: list[TensorRef]) -> bool:
    return any(wrapper.active for ref in found for wrapper in ref.wrappers)


def _parts(module: nn.Module, found: list[TensorRef], held: dict[int, int]) -> Iterator[_Candidate]:
    """Yields the modules on the way down to the smallest one, or to the first wrapper."""
    positions = frozenset(held[id(ref.tensor)] for ref in found if id(ref.tensor) in held)
    passed = set()
    while id(module) not in passed:
        passed.add(id(module))
        yield _Candidate(module, found, positions)
        branches = {r.path.partition(".")[0] for r in first_visits(found) if id(r.tensor) in held}
        child = internals.registries(module)[2].get(branches.pop())
        if branches or child is None or adapter_for(type(module)):
            return
        module, found = child, tensor_refs(child)


def _untrained_branches(module: nn.Module, held: dict[int, int]) -> Iterator[nn.Module]:
    """Yields the untrained children outside a wrapper, which may rightly differ between ranks."""
    for child in () if adapter_for(type(module)) else internals.children(module):
        found = tensor_refs(child)
        ids = [id(ref.tensor) for ref in found]
        if held.keys().isdisjoint(ids) and any(ref.kind is Kind.PARAMETER for ref in found):
            yield child


def _combine(parts: list[_Candidate]) -> nn.Module:
    """Puts the modules into one, each named after its class, as reports will show them."""
    names = [type(_unwrapped(part.module)).__name__ for part in parts]
    counts = Counter(names)
    return nn.ModuleDict(
        {
            name if counts[name] == 1 else f"{name}_{number}": part.module
            for number, (name, part) in enumerate(zip(names, parts, strict=True))
        }
    )


def _unwrapped(module: nn.Module) -> nn.Module:
    wrapper = adapter_for(type(module))
    inner = module.module if wrapper and wrapper.encloses else module
    return inner if isinstance(inner, nn.Module) else module


def _title(module: nn.Module) -> str:
    name, bare = type(module).__name__, _unwrapped(module)
    return name if bare is module else f"{name}({type(bare).__name__})"
