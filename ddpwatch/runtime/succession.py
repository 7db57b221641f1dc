"""Notices a new optimizer that takes over the watched parameters, as in a new phase of training."""

import enum
import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances
from ddpwatch.compat.optimizers import held_by, inner_optimizers
from ddpwatch.runtime import drivers
from ddpwatch.runtime.optimizers import WatchedOptimizers
from ddpwatch.sampling.sampler import Sampler

_UNSHARED_STEPS = 100
"""After these, an optimizer of other parameters is a successor, and not a GAN's second one."""
_MAX_SEARCHES = 64
_HANDED_OVER = "_ddpwatch_followers"


class _Relation(enum.Enum):
    """What another optimizer has in common with the watched ones."""

    NONE = enum.auto()
    SAME_MODEL = enum.auto()
    SAME_PARAMETERS = enum.auto()


class Takeover(NamedTuple):
    """An optimizer that is to be followed from this step on."""

    optimizer: Any
    missed_steps: int
    beside: bool
    """It joins the one that took over in this training step, and does not replace it."""


class Follower(Protocol):
    """What is told of the steps of optimizers that it does not watch."""

    optimizers: WatchedOptimizers
    end: Callable[[], None]

    def on_other_step(self, optimizer: Optimizer, *, watched: bool) -> None: ...


_followers: "tuple[weakref.ref[Follower], ...]" = ()


def subscribe(follower: Follower) -> None:
    """It lasts as long as the follower lives."""
    global _followers
    _install_global_hook()
    _followers = (*(each for each in _followers if each()), weakref.ref(follower))


@functools.cache
def _install_global_hook() -> None:
    """It is never removed: torch may be iterating over its hooks, and would compile steps anew."""
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():  # Another optimizer's compiled step must stay one graph.
        return
    followers = [follower for each in _followers if (follower := each())]
    others = [follower for follower in followers if not follower.optimizers.holds(optimizer)]
    for follower in others:
        follower.on_other_step(optimizer, watched=len(others) < len(followers))


def release(optimizer: object) -> None:
    """It is getting a monitor of its own, so those that were handed over to it end."""
    for follower in vars(optimizer).pop(_HANDED_OVER, ()):
        if not follower.optimizers.named():
            follower.end()


class Succession:
    """Tells a successor from an optimizer that works beside the watched ones, or within them."""

    def __init__(self, optimizers: WatchedOptimizers) -> None:
        self._optimizers = optimizers
        self._relations: MutableMapping[Optimizer, _Relation] = weakref.WeakKeyDictionary()
        self._unwatched_steps = 0
        """By related optimizers, since a watched one last stepped."""
        self._reducer_states: list[object] | None = None
        """At the last of those."""
        self._side_by_side = False
        self._taken_over_at = -1
        self._searches = 0
        self.unfollowed: str | None = None
        """The class of a training library's optimizer that has taken over, with a new wrapper."""

    def on_watched_step(self) -> None:
        if self._unwatched_steps:
            self._side_by_side, self._unwatched_steps, self._reducer_states = True, 0, None

    def is_related(self, optimizer: Optimizer, sampler: Sampler) -> bool:
        if optimizer not in self._relations:
            self._relations[optimizer] = self._relation(optimizer, sampler)
        return self._relations[optimizer] is not _Relation.NONE

    def takeover(self, optimizer: Optimizer, sampler: Sampler) -> Takeover | None:
        """Call as a related optimizer begins a step. None if it is not to be followed yet."""
        if not optimizer.state and drivers.is_dry_run():
            return None
        counter, missed = sampler.counter, self._unwatched_steps
        # A list of optimizers is replaced one by one, with no backward pass in between.
        beside = counter.steps == self._taken_over_at and not counter.backward.ran
        if not beside and self._optimizers.numbered():
            self._unwatched_steps += 1
            if self._relations[optimizer] is _Relation.SAME_PARAMETERS:
                due = counter.backward.ran
            else:
                due = self._unwatched_steps >= _UNSHARED_STEPS and not self._side_by_side
            if not (due and self._keeps_replicas_equal(sampler)):
                return None
        self._unwatched_steps, self._reducer_states = 0, None
        self._taken_over_at = counter.steps + missed + (not beside)
        self._relations.clear()
        return Takeover(drivers.outermost(optimizer), missed, beside)

    def _keeps_replicas_equal(self, sampler: Sampler) -> bool:
        """Local steps, as in DiLoCo or a probe that is undone, leave them unequal on purpose."""
        if (plan := sampler.tracker.plan) is None or plan.layout.synchronised_by_hand:
            return False
        after_step, now = sampler.reducer_states()
        before, self._reducer_states = self._reducer_states or after_step, now
        return not now or None in now or before not in (None, now)

    def hand_over(self, holder: Follower, sampler: Sampler) -> None:
        """The last watched optimizer is being freed. Those that may follow keep `holder` alive."""
        self._searches += 1
        for each in instances(Optimizer) if self._searches <= _MAX_SEARCHES else ():
            if vars(each).get("param_groups") and sampler.tracker.holds_any(held_by(each)):
                vars(each).setdefault(_HANDED_OVER, []).append(holder)

    def _relation(self, optimizer: Optimizer, sampler: Sampler) -> _Relation:
        held = held_by(optimizer)
        if not self._ends_an_update(optimizer):
            outer = drivers.unwatched_stack_optimizer()
            if outer and sampler.tracker.holds_any(held_by(outer)):
                self.unfollowed = type(outer).__name__
            return _Relation.NONE
        if self._optimizers.sharing(held):
            return _Relation.SAME_PARAMETERS
        return _Relation.SAME_MODEL if sampler.tracker.holds_any(held) else _Relation.NONE

    def _ends_an_update(self, optimizer: Optimizer) -> bool:
        """False for one that works within or around another, or within backward."""
        watched = self._optimizers.numbered().values()
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        return not (
            any(optimizer is inner for each in watched for _, inner in inner_optimizers(each))
            or any(self._optimizers.holds(inner) for _, inner in inner_optimizers(optimizer))
            or internals.in_backward()
            or any(map(internals.steps_in_backward, parameters))
            or drivers.is_nested(optimizer)
            or drivers.unhookable_driver(optimizer)
        )
