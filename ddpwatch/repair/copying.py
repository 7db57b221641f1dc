"""Decides what is copied within each replica group, and from which rank."""

from collections.abc import Container, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddpwatch.compat import internals, subclasses
from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.core import codec
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Ranks
from ddpwatch.layout import LiveTensors
from ddpwatch.layout.units import Unit
from ddpwatch.repair.masters import update_masters
from ddpwatch.repair.nested_values import broadcast_values, is_copyable
from ddpwatch.repair.shards import copy_settings
from ddpwatch.sampling.selection import ComparedTensors, GroupTensors
from ddpwatch.sampling.snapshot import NOT_HYPERPARAMETERS
from ddpwatch.transport.broadcast import GroupBroadcast
from ddpwatch.transport.collectives import device_for, open_transport
from ddpwatch.verdict.results import RankLocal


@dataclass(frozen=True)
class _SourceGroups:
    """The replica groups and shard groups of the source rank."""

    ranks: tuple[Ranks, ...]


def resync(
    world: World,
    source: int,
    live: LiveTensors,
    optimizers: OptimizerView,
    rank_local: RankLocal,
    units: Sequence[Unit],
) -> None:
    for unit in units:  # Its copy would be stale once the shards are overwritten.
        unit.release()
    devices = [each.device for each in (*live.tensors, *live.lone_shards)]
    devices = list(dict.fromkeys([*devices, *(unit.device for unit in units)]))
    transport = open_transport(world, None, devices)
    exempt = codec.decode(RankLocal, transport.broadcast(codec.encode(rank_local), 0))
    parts = ComparedTensors(live.layout, frozenset(exempt.weights)).parts
    holders = [
        *(shard.holders for shard in live.layout.shards),
        *live.layout.partitioned_groups.values(),
    ]
    holders = list(dict.fromkeys(holders))
    groups = _SourceGroups(
        (*(part.group_info.ranks for part in parts), *(h.ranks for h in holders))
    )
    groups = codec.decode(_SourceGroups, transport.broadcast(codec.encode(groups), source))
    # One axis after the other, so that a tensor in two groups ends with the source's values.
    parts.sort(key=lambda part: (_pattern(part.group_info.ranks), part.group_info.ranks))
    local = frozenset(exempt.settings)
    with torch.no_grad():
        for part in parts:
            ranks = part.group_info.ranks
            broadcast = _broadcast(world, ranks, _source_within(ranks, source, groups), devices)
            weights = (live.tensors[position] for position in part.positions)
            _overwrite(broadcast, dict(zip(part.keys, weights, strict=True)))
            for states, held in optimizers.holders():
                _copy_state(broadcast, _trained(part, live, held), states, local)
            _copy_hyperparameters(broadcast, part, live, optimizers, local)
        for group in sorted(holders, key=lambda group: (_pattern(group.ranks), group.ranks)):
            sender = _source_within(group.ranks, source, groups)
            copy_settings(_broadcast(world, group.ranks, sender, devices), group, live, optimizers)
        update_masters(optimizers)


def _broadcast(
    world: World, ranks: Ranks, source: int, devices: list[torch.device]
) -> GroupBroadcast:
    # Making a group would take every rank of the job, and outlast the repair.
    group = internals.existing_group(ranks)
    if (device := device_for(group or internals.default_group(), devices)) is None:
        raise RuntimeError("ddpwatch: resync() needs the model on a device that the group serves")
    return GroupBroadcast(world.rank, ranks, source, device, group)


def _pattern(ranks: Ranks) -> list[int]:
    return [rank - ranks[0] for rank in ranks]


def _source_within(ranks: Ranks, source: int, of_source: _SourceGroups) -> int:
    """In a group without the source, the rank that has the source's place in its own group."""
    if source in ranks:
        return source
    alike = (own for own in of_source.ranks if _pattern(own) == _pattern(ranks))
    return next((ranks[own.index(source)] for own in alike), ranks[0])


def _overwrite(broadcast: GroupBroadcast, tensors: dict[str, Tensor]) -> None:
    """Copies into the tensors that this rank has; for a wrapper subclass, into those inside it."""
    stored = {
        f"{key}/{path}": data
        for key, tensor in tensors.items()
        for path, data in (subclasses.inner_tensors(tensor) or {"": tensor}).items()
    }
    broadcast_values(
        broadcast, {key: data for key, data in stored.items() if is_copyable(data)}, {}
    )


def _trained(
    part: GroupTensors, live: LiveTensors, held: Container[int]
) -> dict[str, tuple[str, Tensor]]:
    """By key, the name and the parameter of the group's tensors that one optimizer holds."""
    trained: dict[str, tuple[str, Tensor]] = {}
    slots = {slot for slot in part.slots if id(live.parameters[slot]) in held}
    for key, position in zip(part.keys, part.positions, strict=True):
        entry = live.layout.entries[position]
        if entry.slot in slots:  # FSDP's flat parameter stands for many entries.
            slots.remove(entry.slot)
            trained[key] = entry.name, live.parameters[entry.slot]
    return trained


def _copy_state(
    broadcast: GroupBroadcast,
    trained: dict[str, tuple[str, Tensor]],
    states: dict[Any, Any],
    local: Set[str],
) -> None:
    own = {
        key: _shared(_state_of(states, parameter), f"{name}.", local)
        for key, (name, parameter) in trained.items()
    }
    theirs = broadcast_values(broadcast, own, {key: held for key, (_, held) in trained.items()})
    wrappers = {  # Such as torchao's 8-bit moments. A rank that lacks one cannot be given it.
        f"{key}/{field}": value
        for key, (name, parameter) in trained.items()
        for field, value in _state_of(states, parameter).items()
        if isinstance(value, Tensor) and subclasses.inner_tensors(value)
        if f"{name}.{field}" not in local
    }
    _overwrite(broadcast, wrappers)
    held = [{key for key, state in side.items() if state} for side in (own, theirs)]
    if broadcast.sending or (all(held) and held[0].isdisjoint(held[1])):
        return  # Each of the two keeps the state of other parameters: it is sharded.
    for key in own.keys() & theirs.keys():
        if own[key] or theirs[key]:
            _replace(states, trained[key][1], own[key], theirs[key])


def _state_of(states: dict[Any, Any], parameter: Tensor) -> dict[Any, Any]:
    state = states.get(parameter)
    return state if isinstance(state, dict) else {}


def _copy_hyperparameters(
    broadcast: GroupBroadcast,
    part: GroupTensors,
    live: LiveTensors,
    optimizers: OptimizerView,
    local: Set[str],
) -> None:
    held = {id(live.parameters[slot]) for slot in part.slots}
    groups = {
        f"{name}.": group
        for name, group in optimizers.groups.items()
        if held.intersection(map(id, optimizers.held_in(name)))
    }
    own = {prefix: _shared(group, prefix, local) for prefix, group in groups.items()}
    like = {prefix: optimizers.held_in(prefix[:-1])[0] for prefix in groups}
    theirs = broadcast_values(broadcast, own, like)
    for prefix in () if broadcast.sending else own.keys() & theirs.keys():
        groups[prefix].update(theirs[prefix])


def _shared(values: dict[Any, Any], prefix: str, local: Set[str]) -> dict[str, Any]:
    """The values that replicas have in common and that can be sent."""
    return {
        key: value
        for key, value in values.items()
        if isinstance(key, str) and key not in NOT_HYPERPARAMETERS and is_copyable(value)
        if not _is_local(prefix + key, value, local)
    }


def _is_local(name: str, value: object, local: Set[str]) -> bool:
    nested = isinstance(value, dict | list | tuple)
    return name in local or (nested and any(each.startswith(f"{name}.") for each in local))


def _replace(states: Any, parameter: Tensor, own: dict[str, Any], theirs: dict[str, Any]) -> None:
    state = states.setdefault(parameter, {})
    for key in own.keys() - theirs.keys():
        del state[key]
    state.update(theirs)
    if not state:
        del states[parameter]
