"""What `resync` can do for tensors whose shards have no replica."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.core import hyperparameters
from ddpwatch.core.ranks import ReplicaGroup
from ddpwatch.core.text import listed
from ddpwatch.layout import Layout, LiveTensors
from ddpwatch.repair.nested_values import broadcast_values, is_copyable
from ddpwatch.transport.broadcast import GroupBroadcast

_PARTITIONED = (
    "resync() cannot repair the optimizer's partitioned state: no other rank has a copy. It has "
    "copied the weights, into the master weights too, and the hyperparameters"
)


def beyond_repair(layout: Layout) -> str | None:
    if not (names := [each.tensor.name for each in layout.lone_shards if not each.tensor.master]):
        return _PARTITIONED if layout.partitioned_groups else None
    freed = " and freed the gathered copies" * any(s.gatherers for s in layout.lone_shards)
    return (
        f"resync() cannot repair the shards of {listed(names)}, or their optimizer state: no other "
        f"rank has a copy. It has copied their hyperparameters{freed}. To undo updates that went "
        "wrong, restart from a checkpoint"
    )


def copy_settings(
    broadcast: GroupBroadcast, holders: ReplicaGroup, live: LiveTensors, optimizers: OptimizerView
) -> None:
    """Only those known to enter the update, since any other may be this rank's own."""
    groups = dict(_groups_by_tensor(holders, live, optimizers))
    own = {
        name: {key: value for key, value in group.items() if _is_shared(key, value)}
        for name, (group, _) in groups.items()
    }
    theirs = broadcast_values(broadcast, own, {name: like for name, (_, like) in groups.items()})
    for name in () if broadcast.sending else own.keys() & theirs.keys():
        groups[name][0].update(theirs[name])


def _groups_by_tensor(
    holders: ReplicaGroup, live: LiveTensors, optimizers: OptimizerView
) -> Iterator[tuple[str, tuple[dict[str, Any], Tensor]]]:
    """Each under the name of one of its tensors, since ranks may number them differently."""
    pairs = zip(live.layout.shards, live.shard_parameters, strict=True)
    names = {id(held): shard.tensor.name for shard, held in pairs if shard.holders == holders}
    for name in optimizers.updating_groups:
        group, tensors = optimizers.groups[name], optimizers.held_in(name)
        if live.layout.partitioned_groups.get(name) == holders:
            yield name, (group, tensors[0] if tensors else next(optimizers.trained()))
        elif held := [names[id(each)] for each in tensors if id(each) in names]:
            yield min(held), (group, tensors[0])


def _is_shared(key: object, value: object) -> bool:
    """Copying a count of steps would only hide that a shard has missed one."""
    known = isinstance(key, str) and hyperparameters.changes_update(key)
    return known and key != "step" and is_copyable(value)
