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
from ddpwatch.core.text import describe_error, printable


class UnknownStackError(Exception):
    """A library is used in a way that ddpwatch cannot follow. The message says which."""


UNEXPECTED = (UnknownStackError, AttributeError, LookupError, TypeError, ValueError)
"""The errors that reading a library's private state raises once the library has changed it."""


@dataclass(frozen=True)
class Stack:
    """A library whose private state ddpwatch reads, whatever its version."""

    title: str
    module: str
    oldest_tested: tuple[int, int]
    newest_tested: tuple[int, int]

    @property
    def version(self) -> str:
        found = getattr(sys.modules.get(self.module), "__version__", None)
        return printable(str(found), 40) if found else "of an unknown version"

    @property
    def is_tested(self) -> bool:
        """Whether this version was tested. If not, an odd first reading is blamed on it."""
        release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        return self.oldest_tested <= release <= self.newest_tested

    def explain(self, error: Exception) -> str:
        """Names the library, its version, and what could not be read."""
        if isinstance(error, UnknownStackError):
            return f"{error} ({self.title} {self.version})"
        return f"{self.title} {self.version} is not as expected ({describe_error(error)})"

    def class_of(self, value: object) -> str | None:
        """Returns the name of the library's own class, also for an instance of a subclass."""
        own = (k for k in type(value).__mro__ if k.__module__.startswith(f"{self.module}."))
        return next((kind.__name__ for kind in own), None)


TORCH = Stack("torch", "torch", oldest_tested=(2, 11), newest_tested=(2, 16))


@dataclass(frozen=True)
class Master:
    """A tensor that an optimizer updates, and then copies into the model's parameters."""

    tensor: Tensor
    """The whole tensor, or this rank's partition of it."""
    parameters: Sequence[Tensor]
    """The parameters that it stands for: several, if it is flat."""
    group: dict[str, Any]
    weights: Callable[[], Sequence[Tensor]] | None
    """Returns the model's elements that it is copied into, end to end. None if they are shards."""
    gradient: Callable[[], Tensor] | None = None
    """Returns a partition's gradient. It is set only if the partition has replicas."""


@dataclass(frozen=True)
class Partitioning:
    """Parameters of which each of several ranks updates one part."""

    parameters: Sequence[Tensor]
    groups: Sequence[dict[str, Any]]
    """Their parameter groups, which the owners list in the same order."""
    owners: dist.ProcessGroup


class OptimizerAdapter:
    """The reader of one library's optimizer. Make a new one for each use."""

    stack: ClassVar[Stack]
    optimizer_classes: ClassVar[Sequence[tuple[str, str]]]
    """Each class's module and name. ddpwatch imports none: a job that uses one has done that."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def contents(self) -> Iterable[Any]:
        """Returns the optimizers that it steps, at any depth."""
        return filter(None, [vars(self.optimizer).get("optimizer")])

    def parameters(self) -> Iterable[Tensor] | None:
        """Returns the parameters that it trains, if its groups do not list them during a step."""
        return None

    def gathers_late(self) -> bool:
        """Whether `step()` leaves the weights unequal until the next forward pass."""
        return False

    def may_partition(self) -> bool:
        """Returns False only if each rank is known to update all its weights and gather none."""
        return True

    # The methods above work on every version. Those below may raise any of `UNEXPECTED`.

    def torch_optimizers(self) -> Iterable[Any]:
        """Returns the torch optimizers that hold its parameter groups and its state."""
        return [self.optimizer.optimizer]

    def masters(self) -> Iterable[Master]:
        raise NotImplementedError

    def partitionings(self) -> Iterable[Partitioning]:
        raise NotImplementedError

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns a parameter group's entries, as they are to be compared."""
        return group

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Returns the averaged gradient of an unpartitioned parameter, as `step()` begins."""
        return parameter.grad

    def hidden_masters(self) -> str | None:
        """Returns the setting, if any, under which the next step does not start from `masters`."""
        return None


def adapter_of(optimizer: object) -> OptimizerAdapter | None:
    for adapter, kind in _loaded():
        if issubclass(type(optimizer), kind):
            return adapter(optimizer)
    return None


def live_adapters() -> list[OptimizerAdapter]:
    """Searches the heap for the training libraries' optimizers that are not inside another."""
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
