"""Finds the parameter groups and the state of optimizers, also inside containers."""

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

Named = Mapping[str, Any]
"""Optimizers, by the prefix of their groups' names: "" for one, "optimizers[0]." in a list."""


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's, Lightning's and torchft's wrappers, but not ZeRO's."""
    for _ in range(_MAX_WRAPPERS):
        packages = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
        if "torchft" in packages and "optim" in vars(optimizer):
            optimizer = optimizer.optim
        elif not packages.isdisjoint(_TRANSPARENT):
            optimizer = getattr(optimizer, "optimizer", optimizer)
    return optimizer


def parameters_of(optimizer: Any) -> Iterator[Tensor]:
    """In the order in which a torch optimizer's state dict numbers them."""
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def held_by(optimizer: Any) -> dict[int, int]:
    """The position of each parameter that the optimizer trains, by its id."""
    if adapter := adapter_of(optimizer):
        parameters = adapter.parameters() or OptimizerView({"": optimizer}).trained()
    else:
        parameters = parameters_of(optimizer)
    return {id(parameter): position for position, parameter in enumerate(parameters)}


def trainers_of(model: nn.Module) -> list[OptimizerAdapter]:
    """The training libraries' own optimizers that train this model, or cannot be read to tell."""
    if not (found := live_adapters()):
        return []
    own = {id(tensor) for _, tensor in named_tensors(model)}
    held = ((each, held_by(each.optimizer)) for each in found)
    return [each for each, ids in held if not own.isdisjoint(ids) or (not ids and len(found) == 1)]


def inner_optimizers(optimizer: object, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Those that it holds as attributes, alone or in a list or a dict, each with its path."""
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


class OptimizerView:
    """Several optimizers, and those inside them, as one. It must not outlive its use."""

    def __init__(self, optimizers: Named) -> None:
        self.groups: dict[str, dict[str, Any]] = {}
        """By name, such as "optimizers[1].param_groups[0]"."""
        self.places: dict[str, tuple[Any, int]] = {}
        """By the same names, the torch optimizer that holds the group, and its index there."""
        self.updating_groups: list[str] = []
        """Those whose learning rate counts. A container's own groups are not among them."""
        self.hides_state = False
        """An inner optimizer holds a partition or copies, whose state differs by design."""
        self.masters: dict[int, Master] = {}
        """By the id of its tensor."""
        self.owners: dict[int, dist.ProcessGroup] = {}
        """By the id of a parameter, the ranks that each update a part of it."""
        self.partitioned_groups: dict[str, dist.ProcessGroup] = {}
        """The same, by the name of a parameter group."""
        self.obstacles: list[str] = []
        """Why some of the optimizers could not be read."""
        self.hides_updates = False
        """One of those may gather the weights, which then agree whatever each rank did."""
        self.hidden_steps: list[str] = []
        """Why the steps of some will not be seen."""
        self._held: dict[str, Sequence[Tensor]] = {}
        """By group. Beside master weights, the parameters that they stand for."""
        self._listed: dict[str, None] = {}
        """The groups that hold each tensor once, without those inside a container."""
        self._partitioned: list[Tensor] = []
        self._adapters: dict[str, OptimizerAdapter] = {}
        """By group."""
        self._names: dict[int, str] = {}
        self._optimizers: list[Any] = []
        for prefix, optimizer in optimizers.items():
            if (adapter := adapter_of(optimizer)) is None:
                self._add(prefix, optimizer)
                continue
            self.hidden_steps += filter(None, [adapter.hides_steps()])
            try:
                self._add_adapted(prefix, adapter)
            except UNEXPECTED as error:
                self.obstacles.append(adapter.stack.explain(error))
                self.hides_updates |= adapter.may_partition()

    def __bool__(self) -> bool:
        return bool(self.groups)

    def parameters(self) -> Iterator[tuple[str, int, Tensor]]:
        """Each with the name of its group and its place there. Master weights are among them."""
        for name in self._listed:
            for index, parameter in enumerate(self._held[name]):
                yield name, index, parameter
        # Of a partitioned parameter, only the ranks with a part of it know the group.
        yield from (("partitioned", n, each) for n, each in enumerate(self._partitioned))

    def trained(self) -> Iterator[Tensor]:
        """The model's own parameters."""
        return (each for *_, each in self.parameters() if id(each) not in self.masters)

    def held_in(self, group: str) -> Sequence[Tensor]:
        return self._held[group]

    def settings(self) -> Iterator[Mapping[str, Any]]:
        """For each of `groups`, the entries that replicas should have in common."""
        for name, group in self.groups.items():
            yield self._adapters[name].settings(group) if name in self._adapters else group

    def updating_group_of(self) -> dict[int, int]:
        """By a parameter's id, the position in `groups` of the one whose learning rate counts."""
        updating = set(self.updating_groups)
        numbered = ((n, name) for n, name in enumerate(self.groups) if name in updating)
        return {id(parameter): n for n, name in numbered for parameter in self._held[name]}

    def is_whole_copy(self, master: Master) -> bool:
        """Whether it is all of one parameter, whose gradient and state it then shares."""
        return len(master.parameters) == 1 and id(master.parameters[0]) not in self.owners

    def gradients(self, tensors: Iterable[Tensor]) -> list[Tensor | None]:
        """Those that replicas should have in common as a step begins."""
        if not self._adapters:
            return [tensor.grad for tensor in tensors]
        adapters = {id(p): a for name, a in self._adapters.items() for p in self._held[name]}
        return [self._gradient(tensor, adapters.get(id(tensor))) for tensor in tensors]

    def states(self) -> dict[int, Any]:
        """By id: hashing a tensor is a call into Python, and `state` would add missing keys."""
        found: dict[int, Any] = {}
        for optimizer in self._optimizers:
            for parameter, values in optimizer.state.items():
                other = found.get(id(parameter))
                both = isinstance(other, dict) and isinstance(values, dict)
                found[id(parameter)] = other | values if both else values
        return found

    def holders(self) -> list[tuple[dict[Any, Any], Set[int]]]:
        """Each optimizer's `state`, with the ids of its parameters that are not partitioned."""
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
        """It reads everything first, so that an error leaves the view as it was."""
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
