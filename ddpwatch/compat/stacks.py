"""What ddpwatch needs to know about a training library's own optimizer, such as ZeRO's.

Such an optimizer runs no torch.optim hooks, and updates master weights in place of the model's.
To support another one, add a subclass of `OptimizerAdapter` to a file in `layout/adapters/`.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat.heap import instances
from ddpwatch.compat.internals import loaded_class
from ddpwatch.core.text import first_line

UNEXPECTED = (AttributeError, LookupError, TypeError, ValueError)
"""What reading a library's private state raises once the library has changed it."""


class UnknownStackError(Exception):
    """A library's private state cannot be read. The message says why."""


@dataclass(frozen=True)
class Stack:
    """A training library, and the releases whose private state ddpwatch can read."""

    title: str
    module: str
    oldest: tuple[int, int]
    newest: tuple[int, int]

    def require_known_version(self) -> None:
        """A wrong reading would be a false alarm."""
        version = str(getattr(sys.modules.get(self.module), "__version__", "of no known version"))
        if not self.oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= self.newest:
            known = " to ".join(".".join(map(str, each)) for each in (self.oldest, self.newest))
            raise UnknownStackError(f"ddpwatch knows {self.title} {known}, and this is {version}")

    def explain(self, error: Exception) -> str:
        if isinstance(error, UnknownStackError):
            return str(error)
        return f"this {self.title} is not as expected ({first_line(error)})"


@dataclass(frozen=True)
class Master:
    """A tensor that an optimizer updates, and then copies into the model's parameters."""

    tensor: Tensor
    """All of it, or this rank's partition."""
    parameters: Sequence[Tensor]
    """Several, if it is flat."""
    group: dict[str, Any]
    weights: Callable[[], Sequence[Tensor]] | None
    """The model's elements that it is copied into, end to end. None if they are shards."""
    gradient: Callable[[], Tensor] | None = None
    """Of a partition, if ranks with the same place among the owners hold the same elements."""


@dataclass(frozen=True)
class Partitioning:
    """Parameters of which each of several ranks updates one part."""

    parameters: Sequence[Tensor]
    groups: Sequence[dict[str, Any]]
    """Their parameter groups, which the owners list in the same order."""
    owners: dist.ProcessGroup


class OptimizerAdapter:
    """One library's optimizer. It is made for each use, and must not outlive that."""

    stack: ClassVar[Stack]
    optimizer_classes: ClassVar[Sequence[tuple[str, str]]]
    """Their modules and names. No module is imported: a job that uses one has done that."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def contents(self) -> Iterable[Any]:
        """The optimizers that it steps, at any depth. This must work on every version."""
        return filter(None, [vars(self.optimizer).get("optimizer")])

    def parameters(self) -> Iterable[Tensor] | None:
        """The model's own that it trains, if its groups do not tell in the middle of a step."""
        return None

    def gathers_late(self) -> bool:
        """Whether `step()` leaves the weights unequal until the next forward pass."""
        return False

    # Called only on a known version

    def torch_optimizers(self) -> Iterable[Any]:
        """Those that hold its parameter groups and its state."""
        return [self.optimizer.optimizer]

    def masters(self) -> Iterable[Master]:
        raise NotImplementedError

    def partitionings(self) -> Iterable[Partitioning]:
        raise NotImplementedError

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        """A parameter group's entries, as they are to be compared."""
        return group

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """The averaged one, as `step()` begins. Not called for a partitioned parameter."""
        return parameter.grad

    def hidden_masters(self) -> str | None:
        """The setting, if any, under which `masters` are not what the next step starts from."""
        return None


def adapter_of(optimizer: object) -> OptimizerAdapter | None:
    for adapter, kind in _loaded():
        if issubclass(type(optimizer), kind):
            return adapter(optimizer)
    return None


def live_adapters() -> list[OptimizerAdapter]:
    """For each such optimizer in the process that is not inside another. It searches the heap."""
    kinds = [kind for _, kind in _loaded()]
    found = list(filter(None, map(adapter_of, instances(*kinds)))) if kinds else []
    inside = {id(inner) for each in found for inner in each.contents()}
    # Lightning's proxy has the class of the optimizer that it stands for, and no contents.
    return [each for each in found if id(each.optimizer) not in inside and any(each.contents())]


def optimizer_classes() -> list[tuple[str, str]]:
    return [
        each for adapter in OptimizerAdapter.__subclasses__() for each in adapter.optimizer_classes
    ]


def _loaded() -> Iterator[tuple[type[OptimizerAdapter], type]]:
    for adapter in OptimizerAdapter.__subclasses__():
        if adapter.stack.module in sys.modules:
            for module, name in adapter.optimizer_classes:
                yield from ((adapter, kind) for kind in loaded_class(module, name))
