"""Turns a model's tensors and its optimizer's parameters into a layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.core.context import World
from ddpwatch.core.records import Packing, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.core.text import listed, printable
from ddpwatch.layout.adapter import Adapter, Excluded
from ddpwatch.layout.entries import Layout, Replication, SkippedTensor, TensorInfo
from ddpwatch.layout.overrides import LayoutOverrides, replicas_of_group
from ddpwatch.layout.resolver import GroupResolver, Resolution
from ddpwatch.layout.tensors import NamedTensor, TensorRef, distinct, shape_of

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class Plan:
    """A layout, and how to read it from the model for as long as that does not change."""

    layout: Layout
    sources: list[int]
    """Where each entry is among the model's TensorRefs, followed by the optimizer's parameters."""
    slots: list[int]
    """Where each slot is among the optimizer's parameters."""
    distributed: bool
    """Some of the tensors are DTensors."""
    reducers: list[Adapter]
    """One for each of the layout's."""
    gradient_group: Callable[[], dist.ProcessGroup | None]


class LayoutPlanner:
    """Decides which tensors are compared, and among which ranks."""

    def __init__(self, world: World, overrides: LayoutOverrides) -> None:
        self._world, self._overrides = world, overrides
        self._last_seen: dict[int, tuple[str, tuple[Adapter, ...]]] = {}

    def plan(
        self,
        refs: Sequence[TensorRef],
        param_groups: Sequence[Mapping[str, Any]] | None,
        pipelined: bool,
    ) -> Plan:
        held = list(self._held(param_groups or ()))
        position_of = {id(ref.tensor): position for position, ref in enumerate(held)}
        source_of = {ref: source for source, ref in enumerate([*refs, *held])}
        in_model = {id(ref.tensor) for ref in refs}
        outside = [ref for ref in held if id(ref.tensor) not in in_model]
        # Such an optimizer trains master copies or partitions, whose replicas are unknown.
        trains_copies = bool(held) and len(outside) == len(held) and not self._last_seen
        tensors = distinct(refs if trains_copies else [*refs, *outside])
        first_refs = [tensor.ref for tensor in tensors]
        resolver = GroupResolver(first_refs, self._world, self._overrides.group, pipelined)

        entries, skipped, sources, unmanaged = [], [], [], []
        slots: dict[int, int] = {}
        self._last_seen = {}
        for tensor in tensors:
            ref, name = tensor.ref, tensor.names[0]
            data, position = internals.local_tensor(ref.data), position_of.get(id(ref.tensor))
            nbytes, packing = _storage_of(data)
            if position is not None and id(ref.tensor) in resolver.holders:
                self._last_seen[id(ref.tensor)] = (ref.path, ref.wrappers)
            found = self._resolve(tensor, resolver, trained=position is not None)
            if isinstance(found, Excluded):
                skipped.append(SkippedTensor(name, nbytes, found.reason))
                continue
            slot = None if position is None else slots.setdefault(position, len(slots))
            shape, dtype = tuple(shape_of(data)), str(data.dtype).removeprefix("torch.")
            entries.append(
                TensorInfo(
                    name, ref.kind, shape, dtype, nbytes, found, tensor.persistent, slot, packing
                )
            )
            sources.append(source_of[ref])
            if (position is not None or param_groups is None) and _is_unmanaged(ref, found):
                unmanaged.append(name)

        group = resolver.gradient_group()
        within = set(replicas_of_group(group).ranks) if group else set()
        replica_groups = {each.replicas for entry in entries for each in entry.replications}
        layout = Layout(
            tuple(entries),
            tuple(skipped),
            frozenset(replicas for replicas in replica_groups if within.issuperset(replicas.ranks)),
            tuple(wrapper.reducer for wrapper in resolver.reducers),
            tuple(self._warnings(tensors, unmanaged, trains_copies)),
        )
        distributed = any(isinstance(ref.data, internals.dtensor_class()) for ref in first_refs)
        reducers, weak_group = list(resolver.reducers), internals.weak_group(group)
        return Plan(layout, sources, list(slots), distributed, reducers, weak_group)

    def _held(self, param_groups: Sequence[Mapping[str, Any]]) -> Iterator[TensorRef]:
        """The optimizer's parameters, named for the case that the model does not hold them."""
        for number, group in enumerate(param_groups):
            for index, tensor in enumerate(group["params"]):
                # Tensor parallelism under DDP unregisters parameters in its first forward pass.
                unnamed = (f"param_groups[{number}].params[{index}]", ())
                path, wrappers = self._last_seen.get(id(tensor), unnamed)
                yield TensorRef(path, Kind.PARAMETER, tensor, tensor, None, wrappers)

    def _resolve(
        self, tensor: NamedTensor, resolver: GroupResolver, *, trained: bool
    ) -> Resolution:
        ref, overrides = tensor.ref, self._overrides
        excluded = overrides.excludes(tensor.names[0], persistent=tensor.persistent)
        if excluded or any(map(tensor.matches, overrides.ignore)):
            return Excluded("matched by ignore=")
        if ref.kind is Kind.BUFFER and ref.attribute in _RUNNING_STATISTICS:
            return Excluded("running statistics")
        found = resolver.resolve(ref, trained=trained)
        declared = next((r for pattern, r in overrides.replicas if tensor.matches(pattern)), None)
        if declared is None or (isinstance(found, Excluded) and found.final):
            return found
        if len(declared.ranks) == 1:
            return Excluded("declared rank-local")
        return (Replication(declared, SyncMechanism.USER),)

    def _warnings(
        self, tensors: Sequence[NamedTensor], unmanaged: Sequence[str], trains_copies: bool
    ) -> Iterator[str]:
        if trains_copies:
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
                if not any(tensor.matches(pattern) for tensor in tensors):
                    yield f'"{printable(pattern)}" in {argument}= matches no tensor'


def _storage_of(tensor: Tensor) -> tuple[int, Packing | None]:
    """The bytes that it holds and, for a wrapper subclass, how."""
    if nn.parameter.is_lazy(tensor):
        return 0, None
    if not (inner := list(subclasses.inner_tensors(tensor).values())):
        return tensor.numel() * tensor.element_size(), None
    itemsize = inner[0].element_size() if inner[0].shape == tensor.shape else 0
    packing = Packing(itemsize, encoded=not subclasses.holds_values(inner[0], tensor))
    return sum(part.numel() * part.element_size() for part in inner), packing


def _is_unmanaged(ref: TensorRef, replications: Sequence[Replication]) -> bool:
    """Whether it is a trainable parameter whose gradient nothing averages."""
    tensor = ref.tensor
    if ref.kind is Kind.BUFFER or not tensor.requires_grad:
        return False
    if isinstance(tensor, internals.dtensor_class()):
        return False
    # One optimizer may also train a second model, which has a wrapper of its own.
    unmanaged = replications[0].sync is SyncMechanism.UNMANAGED
    return unmanaged and (ref.module is not None or not internals.may_be_reduced(tensor))
