"""Finds the tensors of which this rank holds only a shard, and the units that gather them."""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ddpwatch.compat import internals
from ddpwatch.compat.stacks import UNEXPECTED, Stack
from ddpwatch.core.ranks import Group, shard_group_of
from ddpwatch.core.records import UnitInfo
from ddpwatch.core.report import Kind
from ddpwatch.core.text import listed
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.layout.adapter import Adapter, Unit
from ddpwatch.layout.entries import ShardInfo, TensorInfo
from ddpwatch.layout.overrides import replicas_of_group
from ddpwatch.layout.shards import UnknownShardError
from ddpwatch.layout.tensors import TensorRef


@dataclass(frozen=True)
class PlannedUnit:
    """A unit, and which of its parameters are compared."""

    unit: Unit
    info: UnitInfo
    group: Group
    shards: dict[int, ShardInfo]
    """The shards that are compared, by their positions in the unit."""
    stack: Stack


def gathers_unread(reason: str) -> str:
    return (
        f"the gathered weights are NOT COMPARED: {reason}. The shards are still checked for NaN, "
        "Inf and unequal hyperparameters"
    )


class ShardPlanner:
    """Collects the shards and the units of one plan."""

    def __init__(self, wrappers: Iterable[Adapter]) -> None:
        self.shards: list[ShardInfo] = []
        self._places: dict[Hashable, tuple[PlannedUnit, int]] = {}
        self._units: dict[Hashable, PlannedUnit] = {}
        self._obstacle: str | None = None
        self.unwatched: dict[Group, str] = {}
        """The shard groups whose gathers run no Python, each with the reason."""
        self._shard_group = functools.cache(shard_group_of)
        self._of_group = functools.cache(replicas_of_group)
        for wrapper in (each for each in wrappers if not each.obstacle):
            try:
                for unit in wrapper.units():
                    self._add_unit(wrapper, unit)
            except UNEXPECTED as error:
                self._obstacle = wrapper.stack.explain(error)

    @property
    def units(self) -> list[PlannedUnit]:
        return [planned for planned in self._units.values() if planned.shards]

    def copies(self) -> dict[int, Hashable]:
        """Maps the id of each gathered copy to the key of the shard that it stands for."""
        found = {}
        for planned in self._units.values():
            keys = planned.unit.keys()
            found.update({id(copy): keys[place] for place, copy in planned.unit.copies()})
        return found

    def add(self, ref: TensorRef, tensor: TensorInfo, holders: Group | None) -> bool:
        """Adds the tensor if it is checked as a shard among `holders`, and says whether it is."""
        planned, place = self._places.get(ref.key, (None, 0))
        # If a tensor is never gathered, comparing its shards adds nothing to its replicas.
        if holders is None or (tensor.replications and not planned):
            return False
        if len(holders.ranks) < 2 or tensor.kind is not Kind.PARAMETER:
            return False
        spec = None
        with contextlib.suppress(UnknownShardError, *UNEXPECTED):
            placed = ref.owned or internals.mesh_placement(ref.tensor)
            spec = None if tensor.trainable or tensor.replications or not placed else ref.locate()
        shard = ShardInfo(
            tensor,
            self._shard_group(holders),
            planned.group if planned else None,
            planned.info.path if planned else "",
            stepped_everywhere=ref.owned is None or ref.owned.shared_by_all,
            spec=spec,
            unit_title=planned.unit.title if planned else "",
        )
        self.shards.append(shard)
        if planned:
            planned.shards[place] = shard
        elif ref.wrappers and (reason := ref.wrappers[0].hides_gathers):
            self.unwatched[shard.holders] = reason
        return True

    def warnings(self, held_copies: Mapping[int, str]) -> Iterator[JobWarning]:
        """`held_copies` has the names of the gathered copies that an optimizer holds."""
        for reason in set(self.unwatched.values()):
            yield JobWarning(WarningCode.GRAPH_HIDES_GATHERS, gathers_unread(reason))
        if held_copies:
            yield JobWarning(
                WarningCode.WEIGHTS_NOT_UPDATING,
                f"the optimizer holds FSDP's gathered copies of {listed([*held_copies.values()])}, "
                "and not their shards, so these parameters are NEVER TRAINED. A forward pass has "
                "left them gathered. Build the optimizer before the first forward pass, or call "
                "model.reshard() before you build it",
            )

    def unread(self) -> Iterator[str]:
        """Yields what cannot be read of the gathers, and why."""
        if self._obstacle:
            yield gathers_unread(self._obstacle)

    def _add_unit(self, wrapper: Adapter, unit: Unit) -> None:
        ranks = self._of_group(unit.shard_group())
        if unit.key in self._units or len(ranks.ranks) < 2:  # Modules may share a unit.
            return
        for method in filter(None, (*unit.methods, unit.reduces)):
            getattr(unit.owner, method)  # Raises AttributeError if it has been renamed.
        module = wrapper.wrapper.module if wrapper.encloses else wrapper.wrapper
        info = unit.info(wrapper.path, type(module).__name__)
        planned = PlannedUnit(unit, info, self._shard_group(ranks), {}, wrapper.stack)
        self._places.update((key, (planned, place)) for place, key in enumerate(unit.keys()))
        self._units[unit.key] = planned
