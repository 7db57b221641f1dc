"""Notices a new optimizer that takes over the watched parameters, as in a new phase of training."""

import enum
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances
from ddpwatch.compat.optimizers import OptimizerView, held_by, inner_optimizers, parameters_of
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.core.log import log
from ddpwatch.core.text import printable
from ddpwatch.runtime import drivers
from ddpwatch.runtime.optimizers import WatchedOptimizers
from ddpwatch.sampling.sampler import Sampler

_UNSHARED_STEPS = 100
"""After these, an optimizer of other parameters is a successor, and not a GAN's second one."""
_MAX_SEARCHES = 64
_AFTER_THE_END = (
    "ddpwatch: the monitor stopped when its optimizer was freed, and the steps of %s are NOT "
    "CHECKED. To follow a new optimizer, keep the monitor that attach() returns. For a new model, "
    "call attach() again"
)
_HANDED_OVER = "_ddpwatch_followers"


class _Relation(enum.Enum):
    """What another optimizer has in common with the watched ones."""

    NONE = enum.auto()
    """It works within or around another, or within backward."""
    OTHER_MODEL = enum.auto()
    COPY = enum.auto()
    """Most of its parameters have the shapes of the model's."""
    SAME_MODEL = enum.auto()
    SAME_PARAMETERS = enum.auto()
    INSIDE = enum.auto()
    """A watched one holds it, and the script steps it directly, as with the two halves of SAM."""


class Unfollowed(NamedTuple):
    """An optimizer whose steps are not checked, and has made them while no watched one did."""

    name: str
    trains_the_model: bool
    """Or a copy of it."""
    lasting: bool
    """So many steps are no probe or evaluation."""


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
_latest: "weakref.ref[Follower] | None" = None
"""On rank 0, the last monitor's, until that is detached. If it is freed, no step is checked."""


def subscribe(follower: Follower) -> None:
    """It lasts as long as the follower lives."""
    global _followers
    _install_global_hook()
    _followers = (*(each for each in _followers if each()), weakref.ref(follower))


def warn_if_freed(follower: Follower | None) -> None:
    """Has a line logged if an optimizer steps after this follower has been freed."""
    global _latest
    _latest = weakref.ref(follower) if follower else None


@functools.cache
def _install_global_hook() -> None:
    """It is never removed: torch may be iterating over its hooks, and would compile steps anew."""
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():  # Another optimizer's compiled step must stay one graph.
        return
    followers = [follower for each in _followers if (follower := each())]
    if _latest and not (followers or _latest()):
        warn_if_freed(None)
        log.warning(_AFTER_THE_END, printable(type(optimizer).__name__))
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
        self._unwatched_steps: Counter[int] = Counter()
        """By the id of an optimizer, since a watched one last stepped."""
        self._reducer_states: list[object] | None = None
        """At the last step of a related optimizer."""
        self._stood_in_for: Collection[int] = ()
        """The numbers of the watched ones with its parameters."""
        self._side_by_side = False
        self._taken_over_at = -1
        self._searches = 0
        self._new_engine: str | None = None
        """The class of a training library's optimizer that has taken over, with a new wrapper."""

    def on_watched_step(self, number: int | None) -> None:
        if self._unwatched_steps or self._reducer_states:
            related = (each for each, r in self._relations.items() if r is _Relation.SAME_MODEL)
            self._side_by_side |= any(id(each) in self._unwatched_steps for each in related)
            self._unwatched_steps.clear()
            # One of several may have been replaced, while the others step on.
            if number is None or number in self._stood_in_for or not self._stood_in_for:
                self._reducer_states = None

    def is_related(self, optimizer: Optimizer, sampler: Sampler) -> bool:
        if optimizer not in self._relations:
            self._relations[optimizer] = self._relation(optimizer, sampler)
        unrelated = (_Relation.NONE, _Relation.OTHER_MODEL, _Relation.COPY)
        return self._relations[optimizer] not in unrelated

    def unfollowed(self, optimizer: Optimizer) -> Unfollowed | None:
        """Call as an optimizer begins a step that is not related, and has no monitor."""
        if (relation := self._relations[optimizer]) is _Relation.NONE:
            name, self._new_engine = self._new_engine, None
            return Unfollowed(name, trains_the_model=True, lasting=True) if name else None
        self._unwatched_steps[id(optimizer)] += 1
        if (steps := self._unwatched_steps[id(optimizer)]) == 1:  # It may take turns with ours.
            return None
        if relation is _Relation.OTHER_MODEL and steps != _UNSHARED_STEPS:  # It is logged once.
            return None
        name = type(optimizer).__name__
        return Unfollowed(name, relation is _Relation.COPY, lasting=steps >= _UNSHARED_STEPS)

    def takeover(self, optimizer: Optimizer, sampler: Sampler) -> Takeover | None:
        """Call as a related optimizer begins a step. None if it is not to be followed yet."""
        if not optimizer.state and drivers.is_dry_run():
            return None
        counter, missed = sampler.counter, self._unwatched_steps[id(optimizer)]
        # A list of optimizers is replaced one by one, within a step or just after it has ended.
        ahead = self._taken_over_at - counter.steps
        beside = ahead == 1 or (ahead == 0 and not counter.backward.ran)
        relation = self._relations[optimizer]
        if not beside and self._optimizers.numbered() and relation is not _Relation.INSIDE:
            self._unwatched_steps[id(optimizer)] += 1
            self._stood_in_for = self._optimizers.sharing(held_by(optimizer))
            if relation is _Relation.SAME_PARAMETERS:
                due = counter.backward.ran or self._reducer_states is not None
            else:
                due = missed + 1 >= _UNSHARED_STEPS and not self._side_by_side
            first = self._reducer_states is None
            if not (due and self._keeps_replicas_equal(sampler)):
                for number in self._stood_in_for:
                    sampler.note_stand_in(self._optimizers.name(number))
                    if first and self._reducer_states:
                        self._optimizers.excuse(number)
                return None
        self._unwatched_steps.clear()
        self._reducer_states = None
        self._taken_over_at = self._taken_over_at if beside else counter.steps + missed + 1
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
                self._new_engine = type(outer).__name__
            return _Relation.NONE
        for outer in self._optimizers.numbered().values():
            if any(optimizer is inner for _, inner in inner_optimizers(outer)):
                # Only with torch's own hooks does the stack show whether the outer one is stepping.
                plain = internals.runs_step_hooks(outer) and not adapter_of(outer)
                whole = plain and not OptimizerView({"": outer}).hides_state
                return _Relation.INSIDE if whole else _Relation.NONE
        if self._optimizers.sharing(held):
            return _Relation.SAME_PARAMETERS
        if sampler.tracker.holds_any(held):
            return _Relation.SAME_MODEL
        trainable = (ref.tensor for each, ref in sampler.tracker.parameters() if each.trainable)
        own = Counter(each.shape for each in {id(each): each for each in trainable}.values())
        theirs = Counter(each.shape for each in parameters_of(optimizer) if each.requires_grad)
        alike = 2 * (own & theirs).total() > max(own.total(), theirs.total())
        return _Relation.COPY if alike else _Relation.OTHER_MODEL

    def _ends_an_update(self, optimizer: Optimizer) -> bool:
        """False for one that works within or around another, or within backward."""
        return not (
            any(self._optimizers.holds(inner) for _, inner in inner_optimizers(optimizer))
            or internals.in_backward()
            or any(map(internals.steps_in_backward, parameters_of(optimizer)))
            or drivers.is_nested(optimizer)
            or drivers.unhookable_driver(optimizer)
        )
