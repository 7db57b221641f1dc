"""Finds the replicas of an optimizer's master weights from those of their parameters."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.compat.stacks import Master
from ddpwatch.core.ranks import ReplicaGroup, shard_group_of
from ddpwatch.core.report import MASTER, Kind
from ddpwatch.layout.adapter import Excluded
from ddpwatch.layout.entries import Replication, TensorInfo
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.resolver import NO_REPLICA, Resolution
from ddpwatch.layout.tensors import NamedTensor, TensorRef


class MasterPlanner:
    """Collects what one plan finds for the parameters, and then plans their masters."""

    def __init__(self, optimizers: OptimizerView, position_of: Mapping[int, int]) -> None:
        """`position_of` gives each of the optimizers' tensors its place, by its id."""
        self._optimizers, self._position_of = optimizers, position_of
        whole = filter(optimizers.is_whole_copy, optimizers.masters.values())
        self._copy_of = {id(master.parameters[0]): id(master.tensor) for master in whole}
        self._found: dict[int, tuple[str, Resolution]] = {}
        self.regathered: dict[ReplicaGroup, list[int]] = {}
        """As in `Layout`."""
        self._shard_group = functools.cache(_shard_group)

    def updated_at(self, parameter: Tensor) -> int | None:
        """The place of the tensor that holds this parameter's gradient and state."""
        return self._position_of.get(self._copy_of.get(id(parameter), id(parameter)))

    def note(self, tensor: NamedTensor, found: Resolution) -> None:
        if self._optimizers.masters:
            self._found[id(tensor.ref.tensor)] = tensor.names[0], found

    def note_entry(self, position: int, ref: TensorRef) -> None:
        owners = self._optimizers.owners.get(id(ref.tensor))
        # An embedding with max_norm rescales the rows that it reads, and the step restores them.
        rescaled = ref.module is not None and internals.renormalises(ref.module)
        if owners is not None and owners.size() > 1 and not rescaled:
            self.regathered.setdefault(self._shard_group(owners), []).append(position)

    def plan(self) -> Iterator[tuple[TensorInfo, int, ReplicaGroup | None]]:
        """Each master that is read, with its place and the owners of its other partitions."""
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
            links = _links(master, resolutions, owners) if len(known) == len(members) else ()
            name = known[0][0] if len(members) == 1 else names[id(master.group)]
            divided = owners if owners and len(owners.ranks) > 1 else None
            yield _info(name, master.tensor, links), self._position_of[key], divided

    def partitioned_groups(self) -> dict[str, ReplicaGroup]:
        named = self._optimizers.partitioned_groups.items()
        return {name: self._shard_group(owners) for name, owners in named}

    def unread(self) -> Iterator[str]:
        """What cannot be read of the optimizers, and why."""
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
        yield from dict.fromkeys(self._optimizers.hidden_steps)


def _links(
    master: Master, resolutions: list[Resolution], owners: ReplicaGroup | None
) -> tuple[Replication, ...]:
    """The replica groups that all of its parameters have, and that hold the same part of it."""
    if owners and master.gradient is None:
        return ()
    each = [() if isinstance(found, Excluded) else found for found in resolutions]
    common = (link for link in each[0] if all(link in others for others in each[1:]))
    within = set(owners.ranks if owners else ())
    apart = (link for link in common if len(within.intersection(link.replicas.ranks)) <= 1)
    return tuple(replace(link, alias=link.alias and link.alias + MASTER) for link in apart)


def _info(name: str, tensor: Tensor, links: tuple[Replication, ...]) -> TensorInfo:
    return TensorInfo(
        name + MASTER,
        Kind.PARAMETER,
        tuple(tensor.shape),
        str(tensor.dtype).removeprefix("torch."),
        tensor.numel() * tensor.element_size(),
        links,
        persistent=True,
        slot=None,
        packing=None,
        whole_bytes=0,
        trainable=True,
        master=True,
    )


def _shard_group(owners: dist.ProcessGroup) -> ReplicaGroup:
    return shard_group_of(replicas_of_group(owners))
