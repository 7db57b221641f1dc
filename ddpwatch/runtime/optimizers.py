"""The optimizers of one monitor. Each steps once in a training step, which the last one ends."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddpwatch.compat.optimizers import held_by


@dataclass(eq=False)
class _Member:
    """One watched optimizer."""

    optimizer: "weakref.ref[Any]"
    name: str
    """The prefix of its groups' names. A successor inherits it, so that ranks still agree on it."""
    held: frozenset[int] = frozenset()
    """Its parameters' ids if it is one of several, to identify its successor once it is freed."""
    ordered: bool = False
    """It has stepped, so its place among the others is known."""
    active: bool = True
    """It is expected to step in each training step."""
    replaced: bool = False
    excused: bool = False
    """Another has made its last step, and may be about to replace it. So it is still expected."""


class Turn(NamedTuple):
    """What one optimizer's step means for the count of training steps."""

    ends_step: bool
    ends_missed_step: bool = False
    """The last training step ended unnoticed, since an optimizer that was expected left it out."""
    late: bool = False
    """It belongs to a training step that has been counted already."""


class WatchedOptimizers:
    """Learns the order in which they step. It keeps none of them alive."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._members: dict[int, _Member] = {}
        """The optimizers by number, in stepping order. Those that have not stepped come last."""
        self._stepped: set[int] = set()
        """The optimizers that have stepped in the present training step."""
        self._returned: int | None = None
        """The last to step, if it had not been expected to."""
        self._numbers = itertools.count()
        for place, optimizer in enumerate(optimizers):
            several = len(optimizers) > 1
            held = frozenset(held_by(optimizer) if several else ())
            member = _Member(weakref.ref(optimizer), f"optimizers[{place}]." * several, held)
            self._members[next(self._numbers)] = member

    def numbered(self) -> dict[int, Any]:
        """Returns the optimizers that are alive and were not replaced, in a fixed order."""
        members = sorted(self._members.items())
        alive = ((number, member.optimizer()) for number, member in members if not member.replaced)
        return {number: optimizer for number, optimizer in alive if optimizer is not None}

    def named(self) -> dict[str, Any]:
        return {self.name(number): optimizer for number, optimizer in self.numbered().items()}

    def name(self, number: int) -> str:
        return self._members[number].name

    def is_single(self) -> bool:
        return len(self._members) == 1

    def holds(self, optimizer: object) -> bool:
        return any(member.optimizer() is optimizer for member in self._members.values())

    def sharing(self, held: Collection[int]) -> list[int]:
        """Returns the numbers of those that hold any of these parameters, or did until freed."""
        alive = self.numbered()
        members = ((n, member) for n, member in self._members.items() if not member.replaced)
        own = ((n, held_by(alive[n]).keys() if n in alive else each.held) for n, each in members)
        return [number for number, ids in own if not ids.isdisjoint(held)]

    def take_over(self, optimizer: Any, *, beside: bool = False) -> int:
        """Adds one that is about to step, in place of those with its parameters."""
        held, number = frozenset(held_by(optimizer)), next(self._numbers)
        current = [n for n, member in self._members.items() if not member.replaced]
        replaced = self.sharing(held) or ([] if beside else current)
        name = self.name(min(replaced)) if replaced else self._free_name()
        new = _Member(weakref.ref(optimizer), name, held, ordered=True, active=not beside)
        members = [*self._members.items(), (number, new)]
        if replaced and len(replaced) < len(current):  # The others keep their order around it.
            last = self._members[replaced[-1]]
            new.ordered, new.active = last.ordered, last.active
            members.insert(list(self._members).index(replaced[-1]), members.pop())
        for each in replaced:
            self._members[each].active, self._members[each].replaced = False, True
        self._members = {n: m for n, m in members if m.optimizer() is not None or not m.replaced}
        self._stepped &= self._members.keys() - set(replaced)
        return number

    def excuse(self, number: int) -> None:
        self._members[number].excused = True

    def turn(self, number: int) -> Turn:
        """Call as this optimizer begins its step."""
        members, member = self._members, self._members[number]
        if len(members) == 1:
            return ENDS_STEP
        if member.replaced and member.name in self.named():
            member.name = self._free_name()
        if member.replaced or not member.ordered:
            self._place(number)
        returned, self._returned = self._returned, None
        if not member.active:  # The step that it belongs to has probably been counted.
            member.active, member.replaced, self._returned = True, False, number
            return Turn(ends_step=False, late=True)
        if missed := number in self._stepped or number == returned:
            for other in members.keys() - self._stepped - {number}:
                members[other].active &= members[other].excused
                members[other].excused = False
            self._stepped.clear()
        self._stepped.add(number)
        if last := number == next(each for each in reversed(members) if members[each].active):
            self._stepped.clear()
        return Turn(last, missed)

    def _free_name(self) -> str:
        """Returns the name of an optimizer that was replaced or freed, or else a new name."""
        earlier = (member.name for _, member in sorted(self._members.items()))
        fresh, taken = (f"optimizers[{place}]." for place in itertools.count(1)), self.named()
        return next(name for name in itertools.chain(earlier, fresh) if name not in taken)

    def _place(self, number: int) -> None:
        """Puts it after all that have stepped."""
        member = self._members.pop(number)
        member.ordered = True
        later = {key: each for key, each in self._members.items() if not each.ordered}
        for key in later:
            del self._members[key]
        self._members.update({number: member} | later)


ENDS_STEP = Turn(ends_step=True)
