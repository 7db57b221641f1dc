"""Finds the parameter groups and the state of optimizers, also inside containers."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpwatch.compat.internals import loaded_class, named_tensors
from ddpwatch.compat.stacks import UNEXPECTED, Master, OptimizerAdapter, adapter_of, live_adapters

_MAX_DEPTH = 4
_MAX_WRAPPERS = 8
_TRANSPARENT = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")

SCALARS = (bool, int, float, str, type(None))

_Keys = tuple[Any, ...]
Named = Mapping[str, Any]
"""Optimizers, by the prefix of their groups' names: "" for one, "optimizers[0]." in a list."""


def unwrapped(optimizer: Any) -> Any:
    """Returns the optimizer inside accelerate's, Lightning's and torchft's wrappers, not ZeRO's."""
    for _ in range(_MAX_WRAPPERS):
        packages = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
        if "torchft" in packages and "optim" in vars(optimizer):
            optimizer = optimizer.optim
        elif not packages.isdisjoint(_TRANSPARENT):
            optimizer = getattr(optimizer, "optimizer", optimizer)
    return optimizer


def parameters_of(optimizer: Any) -> Iterator[Tensor]:
    """Yields the parameters in the order in which a torch optimizer's state dict numbers them."""
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def held_by(optimizer: Any) -> dict[int, int]:
    """Returns the position of each parameter that the optimizer trains, by its id."""
    if adapter := adapter_of(optimizer):
        parameters = adapter.parameters() or OptimizerView({"": optimizer}).trained()
    else:
        parameters = parameters_of(optimizer)
    return {id(parameter): position for position, parameter in enumerate(parameters)}


def trainers_of(model: nn.Module) -> list[OptimizerAdapter]:
    """Returns the training libraries' own optimizers that train this model, or that may."""
    if not (found := live_adapters()):
        return []
    own = {id(tensor) for _, tensor in named_tensors(model)}
    held = ((each, held_by(each.optimizer)) for each in found)
    return [each for each, ids in held if not own.isdisjoint(ids) or (not ids and len(found) == 1)]


def inner_optimizers(optimizer: object, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields the optimizers in its attributes, also in lists and dicts, each with its path."""
    if adapter := adapter_of(optimizer):
        yield from (("optimizer.", inner) for inner in adapter.contents())
        return
    for name, value in getattr(optimizer, "__dict__", {}).items() if depth < _MAX_DEPTH else ():
        for path, inner in _optimizers_in(name, value):
            yield f"{path}.", inner
            yield from ((f"{path}.{p}", each) for p, each in inner_optimizers(inner, depth + 1))


def _optimizers_in(name: str, value: object) -> Iterator[tuple[str, Optimizer]]:
    if isinstance(value, Optimizer):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, Optimizer):
                return
            yield f"{name}[{key}]", item


def state_leaves(
    value: object, mappings: Any = Mapping, outer: tuple[int, ...] = ()
) -> Iterator[tuple[_Keys, Any]]:
    """Yields what an optimizer's nested state holds, each with the keys that lead to it.

    A sequence of plain scalars, such as `betas`, is one leaf, and so is a mapping that is no
    instance of `mappings`. `outer` has the ids of the containers around `value`, since state may
    hold itself.
    """
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping) and isinstance(value, mappings):
        items = value.items()
    elif isinstance(value, list | tuple) and any(type(item) not in SCALARS for item in value):
        items = enumerate(value)
    else:
        yield (), value
        return
    if id(value) not in outer:
        for key, item in items:
            for keys, leaf in state_leaves(item, mappings, (*outer, id(value))):
                yield (key, *keys), leaf


class OptimizerView:
    """Several optimizers, and those inside them, seen as one. Make a new view for each use."""

    def __init__(self, optimizers: Named) -> None:
        self.groups: dict[str, dict[str, Any]] = {}
        """The parameter groups by name, such as "optimizers[1].param_groups[0]"."""
        self.places: dict[str, tuple[Any, int]] = {}
        """The torch optimizer that holds each group, and the group's index there."""
        self.updating_groups: list[str] = []
        """The groups whose learning rate counts. A container's own groups are not among them."""
        self.hides_state = False
        """An inner optimizer holds a partition or copies, whose state differs by design."""
        self.masters: dict[int, Master] = {}
        """The master weights, by the id of their tensor."""
        self.owners: dict[int, dist.ProcessGroup] = {}
        """The ranks that each update a part of a parameter, by the parameter's id."""
        self.partitioned_groups: dict[str, dist.ProcessGroup] = {}
        """The ranks that each update a part of a parameter group, by the group's name."""
        self.obstacles: list[str] = []
        """Why some of the optimizers could not be read."""
        self.hides_updates = False
        """An unreadable optimizer may gather the weights, which then agree whatever ranks did."""
        self._held: dict[str, Sequence[Tensor]] = {}
        """Each group's tensors, with the parameters that its master weights stand for."""
        self._listed: dict[str, None] = {}
        """The groups that hold each tensor once, without those inside a container."""
        self._partitioned: list[Tensor] = []
        self._adapters: dict[str, OptimizerAdapter] = {}
        """The adapter of each group that belongs to a training library's optimizer."""
        self._names: dict[int, str] = {}
        self._optimizers: list[Any] = []
        for prefix, optimizer in optimizers.items():
            if (adapter := adapter_of(optimizer)) is None:
                self._add(prefix, optimizer)
                continue
            try:
                self._add_adapted(prefix, adapter)
            except UNEXPECTED as error:
                self.obstacles.append(adapter.stack.explain(error))
                self.hides_updates |= adapter.may_partition()

    def __bool__(self) -> bool:
        return bool(self.groups)

    def parameters(self) -> Iterator[tuple[str, int, Tensor]]:
        """Yields each parameter and master weight, after its group's name and its index there."""
        for name in self._listed:
            for index, parameter in enumerate(self._held[name]):
                yield name, index, parameter
        # Only the ranks that hold a part of a partitioned parameter know its group.
        yield from (("partitioned", n, each) for n, each in enumerate(self._partitioned))

    def tensors(self) -> list[Tensor]:
        """Returns the tensors that `parameters` yields, without a step in Python for each."""
        return [*itertools.chain(*map(self._held.__getitem__, self._listed)), *self._partitioned]

    def trained(self) -> Iterator[Tensor]:
        """Yields the model's own parameters, without the master weights."""
        return (each for each in self.tensors() if id(each) not in self.masters)

    def held_in(self, group: str) -> Sequence[Tensor]:
        return self._held[group]

    def settings(self) -> Iterator[Mapping[str, Any]]:
        """Yields, for each of `groups`, the entries that replicas should have in common."""
        for name, group in self.groups.items():
            yield self._adapters[name].settings(group) if name in self._adapters else group

    def updating_group_of(self) -> dict[int, int]:
        """Maps a parameter's id to the position in `groups` of the group that updates it."""
        updating = set(self.updating_groups)
        numbered = ((n, name) for n, name in enumerate(self.groups) if name in updating)
        return {id(parameter): n for n, name in numbered for parameter in self._held[name]}

    def is_whole_copy(self, master: Master) -> bool:
        """Whether it is all of one parameter, whose gradient and state it then shares."""
        return len(master.parameters) == 1 and id(master.parameters[0]) not in self.owners

    def gradients(self, tensors: Iterable[Tensor]) -> list[Tensor | None]:
        """Returns the gradients that replicas should have in common as a step begins."""
        if not self._adapters:
            return [tensor.grad for tensor in tensors]
        adapters = {id(p): a for name, a in self._adapters.items() for p in self._held[name]}
        return [self._gradient(tensor, adapters.get(id(tensor))) for tensor in tensors]

    def states(self) -> dict[int, Any]:
        """Returns each parameter's state by its id, since hashing a tensor calls into Python."""
        found: dict[int, Any] = {}
        for optimizer in self._optimizers:
            own = {id(parameter): values for parameter, values in optimizer.state.items()}
            for key in own.keys() & found.keys():
                if isinstance(found[key], dict) and isinstance(own[key], dict):
                    own[key] = found[key] | own[key]
            found |= own
        return found

    def holders(self) -> list[tuple[dict[Any, Any], Set[int]]]:
        """Returns each optimizer's `state`, with the ids of its unpartitioned parameters."""
        return [
            (each.state, held_by(each).keys() - self.owners.keys()) for each in self._optimizers
        ]

    def _gradient(self, tensor: Tensor, adapter: OptimizerAdapter | None) -> Tensor | None:
        if id(tensor) in self.owners:
            return None
        if master := self.masters.get(id(tensor)):
            if not self.is_whole_copy(master):
                return master.gradient() if master.gradient else None
            tensor = master.parameters[0]
        return adapter.gradient(tensor) if adapter else tensor.grad

    def _add(self, prefix: str, optimizer: Any) -> None:
        inner = {prefix + path: each for path, each in inner_optimizers(optimizer)}
        inner = {path: each for path, each in inner.items() if hasattr(each, "param_groups")}
        zero = loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
        whole = not inner or held_by(optimizer).keys() == set().union(*map(held_by, inner.values()))
        if isinstance(optimizer, zero) or not whole:
            inner, self.hides_state = {}, True
        for path, each in {prefix: optimizer, **inner}.items():
            if all(each.state is not known.state for known in self._optimizers):
                self._optimizers.append(each)
            for number, group in enumerate(each.param_groups):
                name = self._names.setdefault(id(group), f"{path}param_groups[{number}]")
                self.groups[name], self._held[name] = group, group["params"]
                self.places[name] = each, number
                if each is optimizer:
                    self._listed[name] = None
                if each is not optimizer or not inner:
                    self.updating_groups.append(name)

    def _add_adapted(self, prefix: str, adapter: OptimizerAdapter) -> None:
        """Adds a library's optimizer. It reads first, so that an error changes nothing."""
        inner, masters = list(adapter.torch_optimizers()), list(adapter.masters())
        partitionings = list(adapter.partitionings())
        groups = [group for each in inner for group in each.param_groups]
        names = {id(group): f"{prefix}param_groups[{n}]" for n, group in enumerate(groups)}
        owners = {id(p): each.owners for each in partitionings for p in each.parameters}
        divided = [each for each in partitionings if each.owners.size() > 1]
        partitioned = {id(p): p for each in divided for p in each.parameters}
        by_name = {names[id(group)]: each.owners for each in divided for group in each.groups}
        held = {id(group): {id(p): p for p in group["params"]} for group in groups}
        for master in masters:
            held[id(master.group)].update((id(p), p) for p in (master.tensor, *master.parameters))

        for group in groups:
            name, own = names[id(group)], held[id(group)].items()
            self.groups[name], self._adapters[name] = group, adapter
            self._held[name] = [tensor for key, tensor in own if key not in partitioned]
        for each in inner:
            self.places.update((names[id(g)], (each, n)) for n, g in enumerate(each.param_groups))
        self._optimizers += inner
        self._listed |= dict.fromkeys(names.values())
        self._partitioned += partitioned.values()
        self.updating_groups += names.values()
        self.masters.update((id(master.tensor), master) for master in masters)
        self.owners.update(owners)
        self.partitioned_groups.update(by_name)
        self.hides_state |= bool(owners) or not all(map(self.is_whole_copy, masters))
