"""Turns a model's tensors and its optimizer's parameters and master weights into a layout."""

import functools
import math
import re
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals, subclasses
from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.compat.stacks import Master
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Group, shard_group_of
from ddpwatch.core.records import Packing, SyncMechanism
from ddpwatch.core.report import MASTER, Kind
from ddpwatch.core.text import bare_name, dtype_name, listed, printable
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.layout.adapter import Adapter, Excluded
from ddpwatch.layout.entries import Layout, Replication, ShardInfo, TensorInfo
from ddpwatch.layout.overrides import LayoutOverrides, matches, replicas_of_group
from ddpwatch.layout.resolver import NO_REPLICA, GroupResolver, Resolution
from ddpwatch.layout.shard_planner import PlannedUnit, ShardPlanner
from ddpwatch.layout.tensors import TensorRef, distinct, shape_of
from ddpwatch.layout.ties import Tie, broken_ties

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_BATCH_NORM = re.compile(r"(?i:batch_?(re)?norm|instance_?norm|evonorm)|BN(\dd)?$")
_ROUTER_COUNTS = ("tokens_per_expert", "local_tokens_per_expert")
"""In torchtitan's and Megatron's MoE layers, each rank counts the tokens of its own batches."""


@dataclass(frozen=True)
class Plan:
    """A layout, and how to read it from the model for as long as that does not change."""

    layout: Layout
    sources: Sequence[int]
    """Where each entry is among the model's TensorRefs, followed by the optimizer's parameters."""
    parameter_sources: Sequence[int]
    """Where the parameter with each optimizer index is among the optimizer's parameters."""
    distributed: bool
    """Some of the tensors are DTensors."""
    reducers: list[Adapter]
    """The adapter of each of the layout's reducers."""
    gradient_group: Callable[[], dist.ProcessGroup | None]
    shard_sources: Sequence[int]
    """Where each of the layout's shards is, counted as in `sources`."""
    units: list[PlannedUnit]


class LayoutPlanner:
    """Decides which tensors are compared, and among which ranks."""

    def __init__(self, world: World, overrides: LayoutOverrides) -> None:
        self._world, self._overrides = world, overrides
        self._last_seen: dict[int, tuple[str, tuple[Adapter, ...]]] = {}
        self._held_copies: dict[int, str] = {}
        """The names of the gathered copies that an optimizer holds, by id. FSDP forgets some."""

    def plan(
        self,
        refs: Sequence[TensorRef],
        optimizers: OptimizerView,
        pipelined: bool,
        ties: Sequence[Tie],
    ) -> Plan:
        position_of = {id(p): position for position, p in enumerate(optimizers.tensors())}
        wrappers = dict.fromkeys(w for ref in refs for w in ref.wrappers if w.active)
        shards, masters = ShardPlanner(wrappers), MasterPlanner(optimizers, position_of)
        self._find_held_copies(refs, shards, position_of)
        outside = self._outside(refs, optimizers)
        # Such an optimizer trains master copies or partitions, whose replicas are unknown.
        trained = len(position_of) - len(optimizers.masters)
        trains_copies = 0 < len(outside) == trained and not self._last_seen
        tensors = distinct(refs if trains_copies else [*refs, *outside])
        resolver = GroupResolver(tensors, self._world, self._overrides.group, pipelined)

        source_of = {ref: source for source, ref in enumerate(refs)}
        source_of.update((ref, len(refs) + position_of[id(ref.tensor)]) for ref in outside)
        entries: list[TensorInfo] = []
        skipped, sources, unmanaged = [], [], []
        shard_sources = array("q")
        indices: dict[int, int] = {}  # Optimizer indices, by position in the optimizers.
        shared: dict[Any, Any] = {}
        self._last_seen = {}
        for ref in tensors:
            position = masters.updated_at(ref.tensor)
            companion = self._overrides.is_companion(ref.path)
            if position is not None and id(ref.tensor) in resolver.holders:
                self._last_seen[id(ref.tensor)] = (ref.path, ref.wrappers)
            found = self._resolve(ref, resolver, trained=position is not None)
            masters.note(ref, found)
            hidden = optimizers.hides_updates and position is None
            if isinstance(found, Excluded):
                info = _info(ref, (), None, shared, frozen=companion, hidden=hidden)
                if found is NO_REPLICA and shards.add(ref, info, resolver.holders_of_shards(ref)):
                    shard_sources.append(source_of[ref])
                else:
                    gap = info.skipped(found.reason)
                    skipped.append(replace(gap, wanted=False) if found.chosen else gap)
                continue
            index = None if position is None else indices.setdefault(position, len(indices))
            masters.note_entry(len(entries), ref)
            entries.append(_info(ref, found, index, shared, frozen=companion, hidden=hidden))
            sources.append(source_of[ref])
            if shards.add(ref, entries[-1], resolver.holders_of_shards(ref)):
                shard_sources.append(source_of[ref])
            may_be_trained = position is not None or not (optimizers or companion)
            if may_be_trained and _is_unmanaged(ref, found):
                unmanaged.append(ref)
        for info, position, owners in masters.plan():
            if info.replications:
                entries.append(
                    replace(info, optimizer_index=indices.setdefault(position, len(indices)))
                )
                sources.append(len(refs) + position)
            elif owners:
                shards.shards.append(ShardInfo(info, owners, None, "", stepped_everywhere=False))
                shard_sources.append(len(refs) + position)

        group = resolver.gradient_group()
        within = set(replicas_of_group(group).ranks) if group else set()
        lockstep = None if group else resolver.tensor_parallel_group()
        replica_groups = {each.replicas for entry in entries for each in entry.replications}
        by_collectives = [each for each in replica_groups if within.issuperset(each.ranks)]
        # Ranks that gather together run the same passes, and so reduce gradients equally often.
        by_collectives += (planned.group for planned in shards.units if group)
        partitioned = masters.partitioned_groups()
        sharded = (*partitioned.values(), *shards.unwatched)
        by_collectives += (each for each in sharded if within.issuperset(each.ranks))
        unread = [*masters.unread(), *shards.unread(), *self._overrides.unread]
        wanted = (ref for ref in tensors if not self._is_ignored(ref))
        layout = Layout(
            tuple(entries),
            tuple(skipped),
            frozenset(by_collectives),
            tuple(wrapper.reducer for wrapper in resolver.reducers),
            (
                *_not_fully_checked(wrappers, unread),
                *shards.warnings(self._held_copies),
                *broken_ties(ties, ((r.names, r.memory, r.data) for r in wanted)),
                *_about_unmanaged(unmanaged, outside, entries),
                *self._warnings(tensors, trains_copies),
                *self._unused_group(entries),
            ),
            tuple(shards.shards),
            partitioned,
            masters.regathered,
            lockstep=frozenset(replicas_of_group(lockstep).ranks if lockstep else ()),
            outside=tuple(bare_name(ref.path) for ref in outside if not ref.wrappers),
        )
        distributed = any(isinstance(ref.data, internals.dtensor_class()) for ref in tensors)
        reducers, weak_group = list(resolver.reducers), internals.weak_group(group or lockstep)
        return Plan(
            layout,
            array("q", sources),
            array("q", indices),
            distributed,
            reducers,
            weak_group,
            shard_sources,
            shards.units,
        )

    def _find_held_copies(
        self, refs: Sequence[TensorRef], shards: ShardPlanner, held: Container[int]
    ) -> None:
        copies = {key: copy for copy, key in shards.copies().items() if copy in held}
        found = {copies[r.key]: bare_name(r.path) for r in refs if copies and r.key in copies}
        self._held_copies = {c: n for c, n in (self._held_copies | found).items() if c in held}

    def _outside(self, refs: Sequence[TensorRef], optimizers: OptimizerView) -> list[TensorRef]:
        """Returns the optimizers' parameters that the model does not hold."""
        known = {id(ref.tensor) for ref in refs}.union(self._held_copies, optimizers.masters)
        outside = []
        for group, index, tensor in optimizers.parameters():
            if id(tensor) not in known:
                known.add(id(tensor))
                # Tensor parallelism under DDP unregisters parameters in its first forward pass.
                path, wrappers = self._last_seen.get(id(tensor), (f"{group}.params[{index}]", ()))
                outside.append(TensorRef(path, Kind.PARAMETER, tensor, tensor, None, wrappers))
        return outside

    def _is_ignored(self, ref: TensorRef) -> bool:
        return any(matches(ref.paths, pattern) for pattern in self._overrides.ignore)

    def _resolve(self, ref: TensorRef, resolver: GroupResolver, *, trained: bool) -> Resolution:
        overrides = self._overrides
        if self._is_ignored(ref):
            return Excluded("matched by ignore=", chosen=True)
        if excluded := overrides.exclusion(ref.names[0], persistent=ref.persistent):
            return excluded
        if ref.is_placeholder:
            return Excluded("partitioned by ZeRO-3")
        if ref.kind is Kind.BUFFER and ref.attribute in _RUNNING_STATISTICS and _is_batch_norm(ref):
            return Excluded("running statistics")
        if ref.attribute in _ROUTER_COUNTS and not ref.persistent:
            return Excluded("running statistics")
        found = resolver.resolve(ref, trained=trained, whole=overrides.is_companion(ref.path))
        declared = next((r for glob, r in overrides.replicas if matches(ref.paths, glob)), None)
        if declared is None or (isinstance(found, Excluded) and found.final):
            return found
        if len(declared.ranks) == 1:
            return Excluded("declared rank-local", chosen=True)
        return (Replication(declared, SyncMechanism.USER),)

    def _warnings(self, tensors: Sequence[TensorRef], trains_copies: bool) -> Iterator[JobWarning]:
        if trains_copies:
            yield JobWarning(
                "copies",
                "the optimizer holds none of the model's parameters. Build it after wrapping or "
                "sharding the model. Under DeepSpeed, pass engine and engine.optimizer. If another "
                "optimizer trains copies of them, attach with optimizer=None and call "
                "monitor.step() after each update",
            )
        patterns = {"ignore": self._overrides.ignore, "replicas": dict(self._overrides.replicas)}
        for argument, given in patterns.items():
            for pattern in given:
                if not any(matches(ref.paths, pattern) for ref in tensors):
                    text = f'"{printable(pattern)}" in {argument}= matches no tensor'
                    yield JobWarning(text, text)

    def _unused_group(self, entries: Sequence[TensorInfo]) -> Iterator[JobWarning]:
        if (group := self._overrides.group) is None:
            return
        wanted = set(replicas_of_group(group).ranks)
        replications = {link for entry in entries for link in entry.replications}
        groups = [
            link.replicas.ranks for link in replications if link.sync is SyncMechanism.WRAPPER
        ]
        if (
            groups
            and len(groups) == len(replications)
            and all(wanted > set(each) for each in groups)
        ):
            yield JobWarning(
                "group",
                "group= has no effect, since the model's wrapper gives smaller replica groups, "
                'which are NOT COMPARED with each other. To do that, pass replicas={"*": group}',
            )


def _about_unmanaged(
    unmanaged: Sequence[TensorRef], outside: Sequence[TensorRef], entries: Sequence[TensorInfo]
) -> Iterator[JobWarning]:
    """`outside` are the optimizers' parameters that the model does not hold."""
    strays = set(outside).intersection(unmanaged)
    if names := [ref.names[0] for ref in unmanaged if ref not in strays]:
        yield JobWarning(
            "unmanaged",
            f"nothing averages the gradients of {listed(names)}: the model's DDP or FSDP wrapper "
            "does not know these trainable parameters. Add, replace and unfreeze parameters "
            "before wrapping",
        )
    # If others are in no optimizer, they may have replaced these. The first step tells.
    if strays and not any(each.trainable and each.optimizer_index is None for each in entries):
        yield JobWarning(
            "outside",
            "the optimizer holds tensors that the model does not: "
            f"{listed([ref.names[0] for ref in unmanaged if ref in strays])}. If they have left "
            "the model, build the optimizer last. If they should train, put them into the model "
            "before you wrap it, or else each rank trains its own",
        )


def _not_fully_checked(wrappers: Iterable[Adapter], unread: list[str]) -> Iterator[JobWarning]:
    """Yields one warning for all that cannot be read, since the log has one line for each code."""
    if obstacle := next((each.obstacle for each in wrappers if each.obstacle), None):
        unread = [f"the weights are NOT COMPARED: {obstacle}", *unread]
    if unread:
        yield JobWarning(WarningCode.NOT_FULLY_CHECKED, ". Also, ".join(unread))


def _info(
    ref: TensorRef,
    replications: tuple[Replication, ...],
    optimizer_index: int | None,
    shared: dict[Any, Any],
    *,
    frozen: bool,
    hidden: bool,
) -> TensorInfo:
    """Describes a tensor as plain data.

    `shared` makes equal values one object, since thousands of tensors have the same. `hidden` says
    that an optimizer which cannot be read may update the tensor in parts and gather it.
    """
    trainable = ref.kind is Kind.PARAMETER and ref.tensor.requires_grad and not frozen
    data = internals.local_tensor(ref.data)
    (nbytes, packing), shape = _storage_of(data), tuple(shape_of(data))
    dtype = dtype_name(data.dtype)
    module = ref.owned.module if ref.owned else ref.module
    whole, local = ref.whole_elements(), math.prod(shape)
    whole_bytes = nbytes * whole // local if local else whole * data.dtype.itemsize
    shape, dtype, replications = (shared.setdefault(v, v) for v in (shape, dtype, replications))
    return TensorInfo(
        ref.names[0],
        ref.kind,
        shape,
        dtype,
        whole_bytes if ref.is_placeholder else nbytes,
        replications,
        ref.persistent,
        optimizer_index,
        packing,
        whole_bytes,
        trainable=trainable,
        holds_numbers=not internals.holds_packed_bits(module, ref.attribute),
        covered=not (hidden and trainable),
    )


def _storage_of(tensor: Tensor) -> tuple[int, Packing | None]:
    """Returns the bytes that it holds and, for a wrapper subclass, how they are packed."""
    if nn.parameter.is_lazy(tensor):
        return 0, None
    if not (inner := list(subclasses.inner_tensors(tensor).values())):
        return tensor.numel() * tensor.element_size(), None
    itemsize = inner[0].element_size() if inner[0].shape == tensor.shape else 0
    packing = Packing(itemsize, encoded=not subclasses.holds_values(inner[0], tensor))
    return sum(part.numel() * part.element_size() for part in inner), packing


def _is_batch_norm(ref: TensorRef) -> bool:
    """Whether its layer trains with each batch's statistics, so that running ones may differ."""
    classes = type(ref.owned.module if ref.owned else ref.module).__mro__
    return (
        any(_BATCH_NORM.search(each.__name__) for each in classes)
        and "Frozen" not in classes[0].__name__
    )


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


class MasterPlanner:
    """Finds the replicas of an optimizer's master weights from those of their parameters."""

    def __init__(self, optimizers: OptimizerView, position_of: Mapping[int, int]) -> None:
        """`position_of` gives each of the optimizers' tensors its place, by its id."""
        self._optimizers, self._position_of = optimizers, position_of
        whole = filter(optimizers.is_whole_copy, optimizers.masters.values())
        self._copy_of = {id(master.parameters[0]): id(master.tensor) for master in whole}
        self._found: dict[int, tuple[str, Resolution]] = {}
        self.regathered: dict[Group, list[int]] = {}
        """This becomes `Layout.regathered`."""
        self._shard_group = functools.cache(_shard_group)

    def updated_at(self, parameter: Tensor) -> int | None:
        """Returns the position of the tensor that holds this parameter's gradient and state."""
        return self._position_of.get(self._copy_of.get(id(parameter), id(parameter)))

    def note(self, ref: TensorRef, found: Resolution) -> None:
        if self._optimizers.masters:
            self._found[id(ref.tensor)] = ref.names[0], found

    def note_entry(self, position: int, ref: TensorRef) -> None:
        owners = self._optimizers.owners.get(id(ref.tensor))
        # An embedding with max_norm rescales the rows that it reads, and the step restores them.
        rescaled = ref.module is not None and internals.renormalises(ref.module)
        if owners is not None and owners.size() > 1 and not rescaled:
            self.regathered.setdefault(self._shard_group(owners), []).append(position)

    def plan(self) -> Iterator[tuple[TensorInfo, int, Group | None]]:
        """Yields each master weight to read, its position, and the owners of its partitions."""
        names = {id(group): name for name, group in self._optimizers.groups.items()}
        for key, master in self._optimizers.masters.items():
            members = [self._found.get(id(each)) for each in master.parameters]
            known = [each for each in members if each is not None]
            if not known or not master.tensor.numel():
                continue
            resolutions = [found for _, found in known]
            if all(isinstance(each, Excluded) and each is not NO_REPLICA for each in resolutions):
                continue
            group = self._optimizers.owners.get(id(master.parameters[0]))
            owners = None if group is None else self._shard_group(group)
            replications = (
                _master_replications(master, resolutions, owners)
                if len(known) == len(members)
                else ()
            )
            name = known[0][0] if len(members) == 1 else names[id(master.group)]
            divided = owners if owners and len(owners.ranks) > 1 else None
            yield _master_info(name, master.tensor, replications), self._position_of[key], divided

    def partitioned_groups(self) -> dict[str, Group]:
        named = self._optimizers.partitioned_groups.items()
        return {name: self._shard_group(owners) for name, owners in named}

    def unread(self) -> Iterator[str]:
        """Yields what cannot be read of the optimizers, and why."""
        effect = (
            "Its gather makes the weights equal whatever each rank did, so they do not count as "
            "compared. They are still checked for NaN and Inf"
            if self._optimizers.hides_updates
            else "The weights are still compared"
        )
        for obstacle in dict.fromkeys(self._optimizers.obstacles):
            yield (
                "the optimizer's master weights, learning rates and gradients are NOT COMPARED: "
                f"{obstacle}. {effect}"
            )


def _master_replications(
    master: Master, resolutions: list[Resolution], owners: Group | None
) -> tuple[Replication, ...]:
    """Returns the replica groups that all its parameters have, and that hold the same part."""
    if owners and master.gradient is None:
        return ()
    each = [() if isinstance(found, Excluded) else found for found in resolutions]
    common = (link for link in each[0] if all(link in others for others in each[1:]))
    within = set(owners.ranks if owners else ())
    apart = (link for link in common if len(within.intersection(link.replicas.ranks)) <= 1)
    return tuple(replace(link, alias=link.alias and link.alias + MASTER) for link in apart)


def _master_info(name: str, tensor: Tensor, replications: tuple[Replication, ...]) -> TensorInfo:
    return TensorInfo(
        name + MASTER,
        Kind.PARAMETER,
        tuple(tensor.shape),
        dtype_name(tensor.dtype),
        tensor.numel() * tensor.element_size(),
        replications,
        persistent=True,
        optimizer_index=None,
        packing=None,
        whole_bytes=0,
        trainable=True,
        master=True,
    )


def _shard_group(owners: dist.ProcessGroup) -> Group:
    return shard_group_of(replicas_of_group(owners))
