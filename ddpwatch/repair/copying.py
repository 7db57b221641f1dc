"""`resync`: decides what is copied within each group of ranks, and from which rank."""

import functools
import numbers
from collections.abc import Callable, Container, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddpwatch import fingerprints
from ddpwatch.compat import internals, subclasses
from ddpwatch.compat.optimizers import Named, OptimizerView, trainers_of
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.compat.world import devices_of
from ddpwatch.core import codec, hyperparameters
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Group, Ranks, format_ranks, group_ranks
from ddpwatch.core.text import listed, printable
from ddpwatch.layout import Layout, LiveTensors
from ddpwatch.layout.adapter import Unit
from ddpwatch.repair.nested_values import Values, broadcast_values, is_copyable
from ddpwatch.sampling.inputs import NOT_HYPERPARAMETERS
from ddpwatch.sampling.selection import ComparedTensors, GroupTensors
from ddpwatch.transport.collectives import CollectiveTransport, GroupBroadcast, device_for
from ddpwatch.transport.together import Gathered, RankFailedError, together
from ddpwatch.verdict.results import RankLocal

_CHUNK = 1 << 24
_PARTITIONED = (
    "resync() cannot repair the optimizer's partitioned state: no other rank has a copy. It has "
    "copied the weights, into the master weights too, and the hyperparameters"
)


class TrainingState(NamedTuple):
    """What one rank holds, and `resync` may overwrite."""

    live: LiveTensors
    optimizers: OptimizerView
    units: Sequence[Unit]


@dataclass(frozen=True)
class _Plan:
    """What all ranks must know before they copy. Each rank sends the part that it knows."""

    source: int
    source_groups: tuple[Ranks, ...] = ()
    """The replica groups and shard groups of the source rank."""
    rank_local: RankLocal | None = None


def copy_from(
    source: int,
    world: World,
    transport: CollectiveTransport,
    model: object,
    prepare: Callable[[], TrainingState],
    rank_local: Callable[[], RankLocal],
) -> Layout:
    """A collective. Makes the replicas equal to rank `source`, and returns this rank's layout.

    Nothing is changed unless `prepare` succeeds on every rank. Rank 0 then calls `rank_local` to
    learn what is not to be copied. If a rank fails, it raises its own error, and the others a
    RuntimeError that names it.
    """
    devices = devices_of(model)
    repair: _Repair

    def propose() -> bytes:
        nonlocal repair
        fingerprints.wait_for_devices(devices)
        repair = _Repair(world, prepare())  # First, since `prepare` may finish a collective.
        _check_source(source, world)
        groups = tuple(repair.routes) if world.rank == source else ()
        return codec.encode(_Plan(int(source), groups))

    def agree(gathered: Gathered) -> bytes:
        plans = {rank: codec.decode(_Plan, data) for rank, data in gathered.results.items()}
        sources = group_ranks((rank, plan.source) for rank, plan in plans.items())
        if len(sources) > 1:
            given = ", ".join(f"{each} on {format_ranks(ranks)}" for each, ranks in sources.items())
            raise ValueError(f"every rank must pass the same source; got {given}")
        return codec.encode(_Plan(int(source), plans[source].source_groups, rank_local()))

    try:
        plan = codec.decode(_Plan, together(transport, propose, agree))
    except RankFailedError as error:
        raise RuntimeError(f"ddpwatch: resync() changed nothing: {error}") from error
    with torch.no_grad():
        errors = repair.copy(plan)

    def finish() -> bytes:
        with torch.no_grad():
            _update_masters(repair.optimizers)
        if errors:
            raise errors[0]
        return b""

    try:
        together(transport, finish, lambda _: b"")
    except RankFailedError as error:
        raise RuntimeError(
            f"ddpwatch: resync() could not finish, so the replicas may still differ: {error}"
        ) from error
    return repair.live.layout


def optimizers_of(model: object, watched: Named) -> OptimizerView:
    """Returns the optimizers to repair. Raises RuntimeError if master weights are out of reach."""
    found = trainers_of(model) if not watched and isinstance(model, nn.Module) else []
    watched = {"": found[0].optimizer} if found else watched
    view = OptimizerView(watched)
    obstacles = view.obstacles + ["several optimizers train the model"] * (len(found) > 1)
    for adapter in () if obstacles else filter(None, map(adapter_of, watched.values())):
        if setting := adapter.hidden_masters():
            obstacles.append(f"it does not support {setting}")
    if obstacles:
        raise RuntimeError(
            "ddpwatch: resync() cannot reach the optimizer's master weights: "
            f"{printable(obstacles[0])}. The next step would undo a repair, so nothing was "
            "changed. Restart from a checkpoint"
        )
    return view


def beyond_repair(layout: Layout) -> str | None:
    """Returns a warning about the shards that have no replica to copy from, if there are any."""
    if not (names := [each.tensor.name for each in layout.lone_shards if not each.tensor.master]):
        return _PARTITIONED if layout.partitioned_groups else None
    freed = " and freed the gathered copies" * any(s.gatherers for s in layout.lone_shards)
    return (
        f"resync() cannot repair the shards of {listed(names)}, or their optimizer state: no other "
        f"rank has a copy. It has copied their hyperparameters{freed}. To undo updates that went "
        "wrong, restart from a checkpoint"
    )


def _check_source(source: object, world: World) -> None:
    if isinstance(source, bool) or not isinstance(source, numbers.Integral):
        raise TypeError(f"ddpwatch: source must be a global rank; got {source!r:.80}")
    if not 0 <= int(source) < world.size:
        last = world.size - 1
        raise ValueError(f"ddpwatch: source must be a rank from 0 to {last}; got {source}")


class _Route(NamedTuple):
    """The device and the process group, if there is one, over which some ranks broadcast."""

    device: torch.device
    group: "torch.distributed.ProcessGroup | None"


class _Repair:
    """One rank's part in the copying. Making one changes nothing and starts no collective."""

    def __init__(self, world: World, state: TrainingState) -> None:
        self._rank = world.rank
        self.live, self.optimizers, self._units = live, optimizers, units = state
        self._states = optimizers.holders()
        layout = live.layout
        shard_groups = [*(s.holders for s in layout.shards), *layout.partitioned_groups.values()]
        self._shard_groups = list(dict.fromkeys(shard_groups))
        devices = [each.device for each in (*live.tensors, *live.lone_shards)]
        devices = list(dict.fromkeys([*devices, *(unit.device for unit in units)]))
        groups = (*layout.replica_groups, *self._shard_groups)
        self.routes = {group.ranks: _route(group.ranks, devices) for group in groups}

    def copy(self, plan: _Plan) -> list[Exception]:
        """Makes every broadcast, whatever fails in between, and returns this rank's errors."""
        errors = []
        try:
            for unit in self._units:  # Its copy would be stale once the shards are overwritten.
                unit.release()
        except Exception as error:
            errors.append(error)
        for ranks, collect in self._copies(plan):
            source = _source_within(ranks, plan)
            broadcast = GroupBroadcast(self._rank, ranks, source, *self.routes[ranks])
            if failure := broadcast_values(broadcast, collect):
                errors.append(failure)
        return errors

    def _copies(self, plan: _Plan) -> Iterator[tuple[Ranks, Callable[[], Values]]]:
        """Yields the ranks of each broadcast, and a function that collects its values."""
        live, optimizers, exempt = self.live, self.optimizers, plan.rank_local
        assert exempt is not None
        local = frozenset(exempt.settings)

        @functools.cache
        def parts() -> dict[Group, GroupTensors]:
            compared = ComparedTensors(live.layout, frozenset(exempt.weights))
            return dict(zip(live.layout.replica_groups, compared.parts, strict=True))

        def collector(
            group: Group, values_of: Callable[..., Values], *more: object
        ) -> tuple[Ranks, Callable[[], Values]]:
            return group.ranks, lambda: values_of(parts()[group], live, *more)

        # One axis after the other, so that a tensor in two groups ends with the source's values.
        for group in sorted(live.layout.replica_groups, key=_by_axis):
            yield collector(group, _weights)
            for states, held in self._states:
                yield collector(group, _wrapped_state, states, held, local)
                yield collector(group, _plain_state, states, held, local)
            yield collector(group, _hyperparameters, optimizers, local)
        for group in sorted(self._shard_groups, key=_by_axis):
            yield group.ranks, functools.partial(_shard_hyperparameters, group, live, optimizers)


def _route(ranks: Ranks, devices: list[torch.device]) -> _Route:
    # Making a group would take every rank of the job, and outlast the repair.
    group = internals.existing_group(ranks)
    if (device := device_for(group or internals.default_group(), devices)) is None:
        raise RuntimeError("ddpwatch: resync() needs the model on a device that the group serves")
    return _Route(device, group)


def _by_axis(group: Group) -> tuple[list[int], Ranks]:
    return _pattern(group.ranks), group.ranks


def _pattern(ranks: Ranks) -> list[int]:
    """Returns the ranks' offsets from the first. They are equal in all groups of one mesh axis."""
    return [rank - ranks[0] for rank in ranks]


def _source_within(ranks: Ranks, plan: _Plan) -> int:
    """Returns the source or, in a group without it, the rank in the corresponding position."""
    if plan.source in ranks:
        return plan.source
    alike = (own for own in plan.source_groups if _pattern(own) == _pattern(ranks))
    return next((ranks[own.index(plan.source)] for own in alike), ranks[0])


def _weights(part: GroupTensors, live: LiveTensors) -> Values:
    weights = (live.tensors[position] for position in part.positions)
    return _in_place(dict(zip(part.keys, weights, strict=True)))


def _in_place(tensors: dict[str, Tensor]) -> Values:
    """Returns the tensors to overwrite. A wrapper subclass stands for the tensors inside it."""
    stored = {
        f"{key}/{path}": data
        for key, tensor in tensors.items()
        for path, data in (subclasses.inner_tensors(tensor) or {"": tensor}).items()
    }
    return Values({key: data for key, data in stored.items() if is_copyable(data)}, {})


def _trained(
    part: GroupTensors, live: LiveTensors, held: Container[int]
) -> dict[str, tuple[str, Tensor]]:
    """Returns the name and the parameter, by key, of the group's tensors in one optimizer."""
    trained: dict[str, tuple[str, Tensor]] = {}
    indices = {index for index in part.indices if id(live.parameters[index]) in held}
    for key, position in zip(part.keys, part.positions, strict=True):
        entry = live.layout.entries[position]
        if entry.optimizer_index in indices:  # FSDP's flat parameter stands for many entries.
            indices.remove(entry.optimizer_index)
            trained[key] = entry.name, live.parameters[entry.optimizer_index]
    return trained


def _wrapped_state(
    part: GroupTensors, live: LiveTensors, states: dict[Any, Any], held: Set[int], local: Set[str]
) -> Values:
    """Returns state such as torchao's 8-bit moments. A rank that lacks it cannot be given it."""
    wrappers = {
        f"{key}/{field}": value
        for key, (name, parameter) in _trained(part, live, held).items()
        for field, value in _state_of(states, parameter).items()
        if isinstance(value, Tensor) and subclasses.inner_tensors(value)
        if f"{name}.{field}" not in local
    }
    return _in_place(wrappers)


def _plain_state(
    part: GroupTensors, live: LiveTensors, states: dict[Any, Any], held: Set[int], local: Set[str]
) -> Values:
    trained = _trained(part, live, held)
    own = {
        key: _shared(_state_of(states, parameter), f"{name}.", local)
        for key, (name, parameter) in trained.items()
    }

    def store(theirs: dict[str, Any]) -> None:
        here, there = ({key for key, state in side.items() if state} for side in (own, theirs))
        if here and there and here.isdisjoint(there):
            return  # Each of the two keeps the state of other parameters: it is sharded.
        for key in own.keys() & theirs.keys():
            if own[key] or theirs[key]:
                _replace_state(states, trained[key][1], own[key], theirs[key])

    return Values(own, {key: parameter for key, (_, parameter) in trained.items()}, store)


def _state_of(states: dict[Any, Any], parameter: Tensor) -> dict[Any, Any]:
    state = states.get(parameter)
    return state if isinstance(state, dict) else {}


def _replace_state(
    states: Any, parameter: Tensor, own: dict[str, Any], theirs: dict[str, Any]
) -> None:
    state = states.setdefault(parameter, {})
    for key in own.keys() - theirs.keys():
        del state[key]
    state.update(theirs)
    if not state:
        del states[parameter]


def _hyperparameters(
    part: GroupTensors, live: LiveTensors, optimizers: OptimizerView, local: Set[str]
) -> Values:
    held = {id(live.parameters[index]) for index in part.indices}
    groups = {
        f"{name}.": group
        for name, group in optimizers.groups.items()
        if held.intersection(map(id, optimizers.held_in(name)))
    }
    own = {prefix: _shared(group, prefix, local) for prefix, group in groups.items()}
    like = {prefix: optimizers.held_in(prefix[:-1])[0] for prefix in groups}
    return Values(own, like, functools.partial(_update_groups, groups))


def _shard_hyperparameters(holders: Group, live: LiveTensors, optimizers: OptimizerView) -> Values:
    """Returns only the settings known to enter the update, since any other may be rank-local."""
    found = dict(_groups_by_tensor(holders, live, optimizers))
    groups = {name: group for name, (group, _) in found.items()}
    own = {
        name: {key: value for key, value in group.items() if _enters_update(key, value)}
        for name, group in groups.items()
    }
    like = {name: parameter for name, (_, parameter) in found.items()}
    return Values(own, like, functools.partial(_update_groups, groups))


def _update_groups(groups: dict[str, dict[str, Any]], theirs: dict[str, Any]) -> None:
    for name in groups.keys() & theirs.keys():
        groups[name].update(theirs[name])


def _groups_by_tensor(
    holders: Group, live: LiveTensors, optimizers: OptimizerView
) -> Iterator[tuple[str, tuple[dict[str, Any], Tensor]]]:
    """Yields parameter groups under a tensor's name, since ranks may number them differently."""
    pairs = zip(live.layout.shards, live.shard_parameters, strict=True)
    names = {id(held): shard.tensor.name for shard, held in pairs if shard.holders == holders}
    for name in optimizers.updating_groups:
        group, tensors = optimizers.groups[name], optimizers.held_in(name)
        if live.layout.partitioned_groups.get(name) == holders:
            yield name, (group, tensors[0] if tensors else next(optimizers.trained()))
        elif held := [names[id(each)] for each in tensors if id(each) in names]:
            yield min(held), (group, tensors[0])


def _enters_update(key: object, value: object) -> bool:
    known = isinstance(key, str) and hyperparameters.changes_update(key)
    # Copying a count of steps would only hide that a shard has missed one.
    return known and key != "step" and is_copyable(value)


def _shared(values: dict[Any, Any], prefix: str, local: Set[str]) -> dict[str, Any]:
    """Returns the values that replicas have in common and that can be sent."""
    return {
        key: value
        for key, value in values.items()
        if isinstance(key, str) and key not in NOT_HYPERPARAMETERS and is_copyable(value)
        if not _is_local(prefix + key, value, local)
    }


def _is_local(name: str, value: object, local: Set[str]) -> bool:
    nested = isinstance(value, dict | list | tuple)
    return name in local or (nested and any(each.startswith(f"{name}.") for each in local))


def _update_masters(optimizers: OptimizerView) -> None:
    """Copies the weights into the master weights, or the next step would undo the repair.

    An element that still rounds to its weight is left alone, and so keeps its low bits.
    """
    for master in optimizers.masters.values():
        if master.weights and master.tensor.numel():
            pieces = [
                chunk for each in master.weights() for chunk in each.reshape(-1).split(_CHUNK)
            ]
            parts = master.tensor.detach().view(-1).split([piece.numel() for piece in pieces])
            for part, piece in zip(parts, pieces, strict=True):
                new = piece.to(part.device)
                part.copy_(torch.where(part.to(new.dtype) == new, part, new))
