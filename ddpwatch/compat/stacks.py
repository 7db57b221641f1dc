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
"""What reading a library's private state raises once the library has changed it."""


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
        """If not, a surprise in the first reading is taken for a change in the library."""
        release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        return self.oldest_tested <= release <= self.newest_tested

    def explain(self, error: Exception) -> str:
        """Names the library, its version, and what could not be read."""
        if isinstance(error, UnknownStackError):
            return f"{error} ({self.title} {self.version})"
        return f"{self.title} {self.version} is not as expected ({describe_error(error)})"

    def class_of(self, value: object) -> str | None:
        """The name of the library's own class, also for an instance of a script's subclass."""
        own = (k for k in type(value).__mro__ if k.__module__.startswith(f"{self.module}."))
        return next((kind.__name__ for kind in own), None)


TORCH = Stack("torch", "torch", oldest_tested=(2, 11), newest_tested=(2, 16))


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
        """The optimizers that it steps, at any depth."""
        return filter(None, [vars(self.optimizer).get("optimizer")])

    def parameters(self) -> Iterable[Tensor] | None:
        """The model's own that it trains, if its groups do not tell in the middle of a step."""
        return None

    def gathers_late(self) -> bool:
        """Whether `step()` leaves the weights unequal until the next forward pass."""
        return False

    def may_partition(self) -> bool:
        """False only if each rank is known to update all of its weights, and to gather none."""
        return True

    def hides_steps(self) -> str | None:
        """Why later steps will not run the hook on `step`, if so."""
        return None

    # The methods above work on every version. Those below may raise any of `UNEXPECTED`.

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
