"""Chooses the few parameters and hyperparameters that are read at every step."""

import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import OptimizerView, inner_optimizers
from ddpwatch.compat.stacks import OptimizerAdapter, adapter_of
from ddpwatch.core.hyperparameters import changes_update
from ddpwatch.core.step_history import (
    MAX_OPTIMIZERS,
    MAX_SENTINELS,
    MAX_SETTINGS,
    Anchor,
    HistoryHeader,
    Sentinel,
    SentinelLink,
    Setting,
)
from ddpwatch.fingerprints.samples import can_sample
from ddpwatch.layout import LiveTensors, TensorInfo
from ddpwatch.layout.planner import Plan
from ddpwatch.layout.tensors import TensorRef

_WITH_STATE = 3
_SHARDS = 1

T = TypeVar("T")
Parameters = Sequence[tuple[TensorInfo, TensorRef]]


class SettingSource(NamedTuple):
    """Where a hyperparameter is. Loading a state_dict replaces the groups, so none is held."""

    position: int
    group: int
    key: str
    item: int | None


@dataclass
class Holder:
    """One torch optimizer, and what is read from it. The numbers are sentinels' positions."""

    optimizer: "weakref.ref[Any]"
    settings: list[SettingSource] = field(default_factory=list)
    with_state: list[int] = field(default_factory=list)


@dataclass
class OptimizerPlan:
    """What is read around the step of one watched optimizer."""

    bit: int
    optimizer: "weakref.ref[Any]"
    adapter: type[OptimizerAdapter] | None
    sentinels: list[int] = field(default_factory=list)
    with_gradient: list[int] = field(default_factory=list)
    holders: dict[int, Holder] = field(default_factory=dict)
    """The optimizer itself or those inside it, by their ids."""
    partitions: list["weakref.ref[Any]"] = field(default_factory=list)
    """Inner optimizers that hold the state of this rank's part, as in ZeroRedundancyOptimizer."""


@dataclass(frozen=True)
class HistoryPlan:
    """A header, and where its values come from."""

    header: HistoryHeader
    tensors: list[Tensor]
    """By sentinel, the parameter. A view of it would keep `swap_tensors` from working."""
    optimizers: dict[str, OptimizerPlan]
    """The plan of each optimizer, by its name."""


@dataclass(frozen=True)
class _Group:
    """A parameter group whose settings enter an update."""

    name: str
    plan: OptimizerPlan
    holder: Holder
    index: int
    settings: Mapping[str, Any]


class HistoryPlanner:
    """Makes the same choice on ranks that hold the same model."""

    def __init__(self, plan: Plan, live: LiveTensors, optimizers: Mapping[str, Any]) -> None:
        self._plan, self._live = plan, live
        self._optimizers: dict[str, OptimizerPlan] = {}
        self._groups: dict[str, _Group] = {}
        self._group_of: dict[int, _Group] = {}
        """The group that updates each parameter, by the parameter's id."""
        self._shared: set[int] = set()
        self._partitioned: set[int] = set()
        self._opaque = len(optimizers) > MAX_OPTIMIZERS
        for name in sorted(optimizers)[:MAX_OPTIMIZERS]:  # A successor has the same name.
            self._add(name, optimizers[name])

    def plan(self, parameters: Parameters) -> HistoryPlan:
        chosen = self._choose(parameters)
        tensors = [ref.tensor for _, ref in chosen]
        sentinels = [self._sentinel(at, info, ref) for at, (info, ref) in enumerate(chosen)]
        trained = [at for at, each in enumerate(sentinels) if each.optimizer is not None]
        for at in _spread(trained, _WITH_STATE):
            if group := self._group_of.get(id(tensors[at])):
                group.holder.with_state.append(at)
                sentinels[at] = replace(sentinels[at], has_state=True)
        settings = self._settings()
        header = HistoryHeader(tuple(sentinels), settings, self._opaque, len(self._plan.reducers))
        return HistoryPlan(header, tensors, self._optimizers)

    def _add(self, name: str, optimizer: Any) -> None:
        view, adapter = OptimizerView({name: optimizer}), adapter_of(optimizer)
        plan = OptimizerPlan(
            len(self._optimizers), weakref.ref(optimizer), type(adapter) if adapter else None
        )
        self._optimizers[name] = plan
        self._opaque |= view.hides_state or adapter is not None
        self._partitioned.update(view.owners)
        if view.hides_state and not adapter:
            plan.partitions += (weakref.ref(inner) for _, inner in inner_optimizers(optimizer))
        settings = dict(zip(view.groups, view.settings(), strict=True))
        for group_name in view.updating_groups:
            inner, index = view.places[group_name]
            holder = plan.holders.setdefault(id(inner), Holder(weakref.ref(inner)))
            group = _Group(group_name, plan, holder, index, settings[group_name])
            self._groups[group_name] = group
            for key in map(id, view.held_in(group_name)):
                if self._group_of.setdefault(key, group).plan is not plan:
                    self._shared.add(key)

    def _choose(self, parameters: Parameters) -> Parameters:
        """Picks sentinels from each parameter group, kind of replica and depth of the model."""
        classes: dict[Hashable, dict[int, tuple[TensorInfo, TensorRef]]] = {}
        shards = []
        # FSDP1's flat parameter may also hold tensors that are not compared.
        flat_is_compared = not any(each.trainable for each in self._live.layout.skipped_tensors)
        for info, ref in parameters:
            key = id(ref.tensor)
            if not info.nbytes or key in self._shared or not can_sample(ref.tensor):
                continue
            if not info.replications:
                shards += [(info, ref)] * (info.trainable and ref.owned is None)
            elif flat_is_compared or internals.local_tensor(ref.tensor).nbytes == info.nbytes:
                group = self._group_of.get(key)
                kind = group and group.name, info.replications, info.trainable
                classes.setdefault(kind, {}).setdefault(key, (info, ref))
        shards = _spread(shards, _SHARDS)
        room = MAX_SENTINELS - len(shards)
        # A step touches few of an embedding's rows, so its sample would show a fault late.
        members = [
            [each for each in found.values() if not is_embedding(each[1])] or [*found.values()]
            for found in _spread(list(classes.values()), room)
        ]
        chosen: list[tuple[TensorInfo, TensorRef]] = []
        for done, each in enumerate(sorted(members, key=len)):
            chosen += _spread(each, (room - len(chosen)) // (len(members) - done))
        return chosen + shards

    def _sentinel(self, at: int, info: TensorInfo, ref: TensorRef) -> Sentinel:
        group, plan = self._group_of.get(id(ref.tensor)), self._plan
        if owner := group.plan if group else next(iter(self._optimizers.values()), None):
            owner.sentinels.append(at)
        if trained := bool(group and info.replications and id(ref.tensor) not in self._partitioned):
            assert owner
            owner.with_gradient.append(at)
        links = []
        for each in info.replications:
            link = SentinelLink(
                each.replicas.key, each.alias or info.name, each.sync, each.inferred
            )
            if each.reducer is not None:
                wrapper = plan.reducers[each.reducer]
                counted = wrapper.gradient_group() is plan.gradient_group()
                link = replace(link, reducer=wrapper.reducer, counted=counted)
            links.append(link)
        return Sentinel(info.name, tuple(links), owner.bit if owner and trained else None)

    def _settings(self) -> tuple[Setting, ...]:
        """Where there is no room for all, the learning rates come first."""
        anchors = self._anchors()
        groups = sorted(anchors, key=lambda name: min(anchors[name].values()))
        found = [(self._groups[n], *key) for n in groups for key in _keys(self._groups[n].settings)]
        found.sort(key=lambda each: (each[1] != "lr", not changes_update(each[1]), each[1]))
        self._opaque |= len(found) > MAX_SETTINGS
        settings: list[Setting] = []
        for group, key, item in found[:MAX_SETTINGS]:
            group.holder.settings.append(SettingSource(len(settings), group.index, key, item))
            name = f"{group.name}.{key}" + f".{item}" * (item is not None)
            own = tuple(itertools.starmap(Anchor, anchors[group.name].items()))
            settings.append(Setting(name, own, group.plan.bit))
        return tuple(settings)

    def _anchors(self) -> dict[str, dict[int, str]]:
        """Returns the first tensor's name for each parameter group and group of ranks."""
        anchors: dict[str, dict[int, str]] = {}
        for group, key, name in self._updated():
            if group:
                own = anchors.setdefault(group.name, {})
                own[key] = min(own.get(key, name), name)
        return anchors

    def _updated(self) -> Iterator[tuple[_Group | None, int, str]]:
        live, layout = self._live, self._live.layout
        for entry in layout.entries:
            if entry.optimizer_index is not None and not entry.master:
                group = self._group_of.get(id(live.parameters[entry.optimizer_index]))
                yield from (
                    (group, e.replicas.key, e.alias or entry.name) for e in entry.replications
                )
        for shard, parameter in zip(layout.shards, live.shard_parameters, strict=True):
            if not shard.tensor.master:
                yield self._group_of.get(id(parameter)), shard.holders.key, shard.tensor.name
        for name, owners in layout.partitioned_groups.items():
            yield self._groups.get(name), owners.key, name


def is_embedding(ref: TensorRef) -> bool:
    return hasattr(ref.owned.module if ref.owned else ref.module, "num_embeddings")


def _keys(settings: Mapping[str, Any]) -> Iterable[tuple[str, int | None]]:
    """Yields the keys that `hyperparameters.matters` would accept, except the step count."""
    for key, value in settings.items():
        known = isinstance(key, str) and key != "step" and changes_update(key)
        if known and isinstance(value, tuple | list):
            yield from ((key, item) for item in range(len(value)))
        elif known or (isinstance(key, str) and key != "step" and isinstance(value, float)):
            yield key, None


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Picks `count` items at even distances, from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[place * (len(items) - 1) // max(count - 1, 1)] for place in range(count)]
