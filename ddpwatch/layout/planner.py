"""Turns the tensors that a walk found into a layout."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.compat.world import World
from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.records import Packing, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.core.text import bare_name, listed, printable
from ddpwatch.layout.entries import Layout, Replication, SkippedTensor, TensorInfo
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.resolver import REBROADCAST, GroupResolver, Replications
from ddpwatch.layout.tensors import Scope, TensorRef

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class LayoutOverrides:
    """The user's `group=`, `replicas=` and `ignore=`."""

    group: dist.ProcessGroup | None = None
    replicas: tuple[tuple[str, ReplicaGroup], ...] = ()
    ignore: tuple[str, ...] = ()
    excluded: frozenset[str] = frozenset()
    """The exact names of tensors that the launcher or a callback leaves to another monitor."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    sources: list[int]
    """Where each entry is in the list of what the walk found followed by the optimizer's."""
    slots: list[int]
    """Where each slot is among the optimizer's parameters."""
    distributed: bool
    ddps: list[Any]
    gradient_group: Callable[[], dist.ProcessGroup | None]


@dataclass
class _Tensor:
    source: int
    found: TensorRef
    paths: list[str] = field(default_factory=list)

    def matches(self, pattern: str) -> bool:
        names = (name for path in self.paths for name in (path, bare_name(path)))
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    try:
        return tensor.shape
    except RuntimeError:  # It is lazy, or nested.
        return ()


def _storage_of(tensor: Tensor) -> tuple[int, Packing | None]:
    """The bytes that it holds and, for a wrapper subclass, how."""
    if nn.parameter.is_lazy(tensor):
        return 0, None
    if not (inner := list(subclasses.inner_tensors(tensor).values())):
        return tensor.numel() * tensor.element_size(), None
    itemsize = inner[0].element_size() if inner[0].shape == tensor.shape else 0
    packing = Packing(itemsize, encoded=not subclasses.holds_values(inner[0], tensor))
    return sum(part.numel() * part.element_size() for part in inner), packing


class LayoutPlanner:
    def __init__(self, world: World, overrides: LayoutOverrides) -> None:
        self._world, self._overrides = world, overrides
        self._known: dict[Any, set[int] | None] = {}
        self._last_seen: dict[int, tuple[str, Scope]] = {}

    def plan(
        self,
        found: Sequence[TensorRef],
        groups: Sequence[Mapping[str, Any]] | None,
        pipelined: bool,
    ) -> Plan:
        held = [parameter for group in groups or () for parameter in group["params"]]
        position_of = {id(parameter): position for position, parameter in enumerate(held)}
        candidates = self._distinct(found)
        outside = list(self._outside(found, groups or ()))
        holds_no_model_parameter = bool(held) and len(outside) == len(held) and not self._last_seen
        # Such an optimizer trains master copies or partitions, whose replicas are unknown.
        candidates += [] if holds_no_model_parameter else outside
        everything = [candidate.found for candidate in candidates]
        resolver = GroupResolver(
            everything, self._world, self._overrides.group, pipelined, self._known
        )
        self._known = {ddp: self._known[ddp] for ddp in resolver.ddps}

        entries, skipped_tensors, sources, unmanaged = [], [], [], []
        slots: dict[int, int] = {}
        self._last_seen = {}
        for name, candidate in zip(self._names(candidates), candidates, strict=True):
            path, kind, tensor, data, module, scope = candidate.found
            data = internals.local_tensor(data)
            shape = tuple(shape_of(data))
            nbytes, packing = _storage_of(data)
            position, reducer = position_of.get(id(tensor)), resolver.reducer(tensor, scope)
            if position is not None and reducer is not None:
                self._last_seen[id(tensor)] = (path, scope)
            links = self._links(candidate, resolver, position is not None)
            if isinstance(links, str):
                skipped_tensors.append(SkippedTensor(name, nbytes, links))
                continue
            slot = None if position is None else slots.setdefault(position, len(slots))
            persistent = module is None or internals.is_persistent(module, path.rpartition(".")[2])
            dtype = str(data.dtype).removeprefix("torch.")
            entries.append(
                TensorInfo(
                    name, kind, shape, dtype, nbytes, links, persistent, slot, reducer, packing
                )
            )
            sources.append(candidate.source)
            if _is_unmanaged(candidate, links, trained=position is not None or groups is None):
                unmanaged.append(name)

        group = resolver.gradient_group()
        within = set(replicas_of_group(group).ranks) if group else set()
        replica_groups = {link.replicas for entry in entries for link in entry.links}
        by_collectives = frozenset(
            replicas for replicas in replica_groups if within.issuperset(replicas.ranks)
        )
        warnings = tuple(self._warnings(candidates, unmanaged, holds_no_model_parameter))
        return Plan(
            Layout(tuple(entries), tuple(skipped_tensors), by_collectives, warnings),
            sources,
            list(slots),
            any(isinstance(item[3], internals.dtensor_class()) for item in everything),
            resolver.ddps,
            internals.weak_group(group),
        )

    def _distinct(self, found: Sequence[TensorRef]) -> list[_Tensor]:
        """A tied tensor counts once, under its first name, as seen from inside its wrapper."""
        candidates: dict[object, _Tensor] = {}
        for source, item in enumerate(found):
            path, _, tensor, _, module, scope = item
            key = id(tensor) if module is not None else (id(tensor), path)
            candidate = candidates.setdefault(key, _Tensor(source, item))
            candidate.paths.append(path)
            if candidate.found[5] == Scope() != scope:
                candidate.source, candidate.found = source, item
        # Seen bare, a module of an FSDP wrapper shows views of what the wrapper already listed.
        owned = {id(item[2]) for item in found if item[4] is None and item[5].fsdp1 is not None}
        return [candidate for key, candidate in candidates.items() if key not in owned]

    def _outside(
        self, found: Sequence[TensorRef], groups: Sequence[Mapping[str, Any]]
    ) -> Iterator[_Tensor]:
        """The parameters that the optimizer holds and the model does not."""
        inside = {id(item[2]) for item in found}
        source = len(found)
        for number, group in enumerate(groups):
            for index, tensor in enumerate(group["params"]):
                if id(tensor) not in inside:
                    # Tensor parallelism under DDP unregisters parameters in its first forward pass.
                    unnamed = (f"param_groups[{number}].params[{index}]", Scope())
                    path, scope = self._last_seen.get(id(tensor), unnamed)
                    item: TensorRef = (path, Kind.PARAMETER, tensor, tensor, None, scope)
                    yield _Tensor(source, item, [path])
                source += 1

    def _names(self, candidates: Sequence[_Tensor]) -> list[str]:
        """A module of the user's that is called `module` can make two bare names alike."""
        bare = [bare_name(candidate.paths[0]) for candidate in candidates]
        counts = Counter(bare)
        return [n if counts[n] == 1 else c.paths[0] for n, c in zip(bare, candidates, strict=True)]

    def _links(self, candidate: _Tensor, resolver: GroupResolver, trained: bool) -> Replications:
        path, kind, *_ = candidate.found
        if (
            any(map(candidate.matches, self._overrides.ignore))
            or bare_name(path) in self._overrides.excluded
        ):
            return "matched by ignore="
        if kind is Kind.BUFFER and path.rpartition(".")[2] in _RUNNING_STATISTICS:
            return "running statistics"
        links = resolver.links(candidate.found, trained)
        declared = (r for pattern, r in self._overrides.replicas if candidate.matches(pattern))
        if (replicas := next(declared, None)) is None or links == REBROADCAST:
            return links
        return (
            (Replication(replicas, SyncMechanism.USER),)
            if len(replicas.ranks) > 1
            else "declared rank-local"
        )

    def _warnings(
        self,
        candidates: Sequence[_Tensor],
        unmanaged: Sequence[str],
        holds_no_model_parameter: bool,
    ) -> Iterable[str]:
        if holds_no_model_parameter:
            yield (
                "the optimizer holds none of the model's parameters. Build it after wrapping or "
                "sharding the model; if it trains copies of them, attach with optimizer=None and "
                "call monitor.step() after each update"
            )
        if unmanaged:
            yield (
                f"nothing averages the gradients of {listed(unmanaged)}: the model's DDP or FSDP "
                "wrapper does not know these trainable parameters. Add, replace and unfreeze "
                "parameters before wrapping"
            )
        patterns = {"ignore": self._overrides.ignore, "replicas": dict(self._overrides.replicas)}
        for argument, given in patterns.items():
            for pattern in given:
                if not any(candidate.matches(pattern) for candidate in candidates):
                    yield f'"{printable(pattern)}" in {argument}= matches no tensor'


def _is_unmanaged(candidate: _Tensor, links: Sequence[Replication], *, trained: bool) -> bool:
    _, kind, tensor, _, module, _ = candidate.found
    if kind is Kind.BUFFER or not (trained and tensor.requires_grad):
        return False
    if links[0].sync is not SyncMechanism.UNMANAGED or isinstance(
        tensor, internals.dtensor_class()
    ):
        return False
    # One optimizer may also train a second model, which has a wrapper of its own.
    return module is not None or not internals.may_be_reduced(tensor)
