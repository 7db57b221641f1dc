"""Decides what is copied within each replica set, and from which rank."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddpwatch.compat import subclasses
from ddpwatch.compat.world import World
from ddpwatch.core import codec
from ddpwatch.core.ranks import Ranks
from ddpwatch.core.report import Kind
from ddpwatch.layout import Survey
from ddpwatch.repair.nested_values import is_copyable, ship
from ddpwatch.sampling.selection import Part, Selection
from ddpwatch.sampling.snapshot import NOT_HYPERPARAMETERS
from ddpwatch.transport.broadcast import Relay
from ddpwatch.transport.collectives import open_channel
from ddpwatch.verdict.analyzer import Bench


@dataclass(frozen=True)
class _Exemptions:
    """What earlier checks found to be rank-local. Only rank 0 knows."""

    weights: tuple[str, ...]
    settings: tuple[str, ...]


@dataclass(frozen=True)
class _Sets:
    ranks: tuple[Ranks, ...]


def resync(world: World, source: int, survey: Survey, optimizer: Any, bench: Bench) -> None:
    devices = list(dict.fromkeys(tensor.device for tensor in survey.tensors))
    channel = open_channel(world, None, devices)
    settings = (name for kind, name in bench.by_design() if kind is not Kind.GRADIENT)
    exempt = _Exemptions(tuple(bench.excused), tuple(settings))
    exempt = codec.decode(_Exemptions, channel.broadcast(codec.encode(exempt), 0))
    parts = Selection(survey.layout, frozenset(exempt.weights)).parts
    sets = _Sets(tuple(part.membership.ranks for part in parts))
    sets = codec.decode(_Sets, channel.broadcast(codec.encode(sets), source))
    # One axis after the other, so that a tensor in two sets ends with the source's values.
    parts.sort(key=lambda part: (_pattern(part.membership.ranks), part.membership.ranks))
    local = frozenset(exempt.settings)
    with torch.no_grad():
        for part in parts:
            ranks = part.membership.ranks
            relay = Relay(world.rank, ranks, _donor(ranks, source, sets), devices)
            _copy_weights(relay, part, survey)
            _copy_state(relay, part, survey, optimizer, local)
            _copy_hyperparameters(relay, part, survey, optimizer, local)


def _pattern(ranks: Ranks) -> list[int]:
    return [rank - ranks[0] for rank in ranks]


def _donor(ranks: Ranks, source: int, of_source: _Sets) -> int:
    """In a set without the source, the rank that has the source's place in its own set."""
    if source in ranks:
        return source
    alike = (own for own in of_source.ranks if _pattern(own) == _pattern(ranks))
    return next((ranks[own.index(source)] for own in alike), ranks[0])


def _copy_weights(relay: Relay, part: Part, survey: Survey) -> None:
    tensors = zip(part.keys, (survey.tensors[position] for position in part.positions), strict=True)
    _overwrite(relay, dict(tensors))


def _overwrite(relay: Relay, tensors: dict[str, Tensor]) -> None:
    """Copies into the tensors that this rank has; for a wrapper subclass, into those inside it."""
    stored = {
        f"{key}/{path}": data
        for key, tensor in tensors.items()
        for path, data in (subclasses.inner_tensors(tensor) or {"": tensor}).items()
    }
    ship(relay, {key: data for key, data in stored.items() if is_copyable(data)}, lambda _: None)


def _copy_state(
    relay: Relay, part: Part, survey: Survey, optimizer: Any, local: frozenset[str]
) -> None:
    trained: dict[str, tuple[str, Tensor]] = {}
    slots = set(part.slots)
    for key, position in zip(part.keys, part.positions, strict=True):
        entry = survey.layout.entries[position]
        if entry.slot in slots:  # FSDP's flat parameter stands for many entries.
            slots.remove(entry.slot)
            trained[key] = entry.name, survey.parameters[entry.slot]
    own = {
        key: _shared(_state_of(optimizer, parameter), f"{name}.", local)
        for key, (name, parameter) in trained.items()
    }
    theirs = ship(relay, own, lambda key: trained[key][1] if key in trained else None)
    wrappers = {  # Such as torchao's 8-bit moments. A rank that lacks one cannot be given it.
        f"{key}/{field}": value
        for key, (name, parameter) in trained.items()
        for field, value in _state_of(optimizer, parameter).items()
        if isinstance(value, Tensor) and subclasses.inner_tensors(value)
        if f"{name}.{field}" not in local
    }
    _overwrite(relay, wrappers)
    held = [{key for key, state in states.items() if state} for states in (own, theirs)]
    if relay.sending or (all(held) and held[0].isdisjoint(held[1])):
        return  # Each of the two keeps the state of other parameters: it is sharded.
    for key in own.keys() & theirs.keys():
        if own[key] or theirs[key]:
            _replace(optimizer.state, trained[key][1], own[key], theirs[key])


def _state_of(optimizer: Any, parameter: Tensor) -> dict[Any, Any]:
    state = optimizer.state.get(parameter)
    return state if isinstance(state, dict) else {}


def _copy_hyperparameters(
    relay: Relay, part: Part, survey: Survey, optimizer: Any, local: frozenset[str]
) -> None:
    held = {id(survey.parameters[slot]) for slot in part.slots}
    groups = {
        f"param_groups[{number}].": group
        for number, group in enumerate(optimizer.param_groups if held else ())
        if held.intersection(map(id, group["params"]))
    }
    own = {prefix: _shared(group, prefix, local) for prefix, group in groups.items()}
    theirs = ship(relay, own, lambda key: groups[key]["params"][0] if key in groups else None)
    for prefix in () if relay.sending else own.keys() & theirs.keys():
        groups[prefix].update(theirs[prefix])


def _shared(values: dict[Any, Any], prefix: str, local: frozenset[str]) -> dict[str, Any]:
    """The values that replicas have in common and that can be sent."""
    return {
        key: value
        for key, value in values.items()
        if isinstance(key, str) and key not in NOT_HYPERPARAMETERS and is_copyable(value)
        if not _is_local(prefix + key, value, local)
    }


def _is_local(name: str, value: object, local: frozenset[str]) -> bool:
    nested = isinstance(value, dict | list | tuple)
    return name in local or (nested and any(each.startswith(f"{name}.") for each in local))


def _replace(states: Any, parameter: Tensor, own: dict[str, Any], theirs: dict[str, Any]) -> None:
    state = states.setdefault(parameter, {})
    for key in own.keys() - theirs.keys():
        del state[key]
    state.update(theirs)
    if not state:
        del states[parameter]
