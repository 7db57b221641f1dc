"""Notices a new optimizer that takes over the watched parameters, as in a new phase of training."""

import enum
import functools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, MutableMapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances
from ddpwatch.compat.optimizers import OptimizerView, held_by, inner_optimizers, parameters_of
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.core.context import Stage
from ddpwatch.core.log import log
from ddpwatch.core.text import printable
from ddpwatch.runtime import hooks
from ddpwatch.runtime.stepper import Stepper, StepSource
from ddpwatch.sampling.sampler import Sampler

_UNSHARED_STEPS = 100
"""After these, an optimizer of other parameters is a successor, and not a GAN's second one."""
_MAX_SEARCHES = 64
_AFTER_THE_END = (
    "ddpwatch: the monitor stopped when its optimizer was freed, and the steps of %s are NOT "
    "CHECKED. To follow a new optimizer, keep the monitor that attach() returns. For a new model, "
    "call attach() again"
)
_UNFOLLOWED = (
    "a new {} trains {}, and its steps are NOT CHECKED. Call attach() again, with it and that "
    "model's present wrapper"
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


_followers: "tuple[weakref.ref[Succession], ...]" = ()
_latest: "weakref.ref[Succession] | None" = None
"""On rank 0, the latest monitor's. If it is freed without a detach, the next step logs a line."""
_watched_by_all: Callable[[], Optimizer | None] = type(None)
"""An optimizer whose steps are news to no follower. Most jobs have only this one."""


def _warn_if_freed(follower: "Succession | None") -> None:
    """Has a line logged if an optimizer steps after this follower has been freed."""
    global _latest
    _latest = weakref.ref(follower) if follower else None


@functools.cache
def _install_global_hook() -> None:
    """It is never removed: torch may be iterating over its hooks, and would compile steps anew."""
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    global _watched_by_all
    # Another optimizer's compiled step must stay one graph.
    if is_dynamo_compiling() or optimizer is _watched_by_all() or torch.compiler.is_compiling():
        return
    followers = [follower for each in _followers if (follower := each())]
    if _latest and not (followers or _latest()):
        _warn_if_freed(None)
        log.warning(_AFTER_THE_END, printable(type(optimizer).__name__))
    others = [follower for follower in followers if not follower.optimizers.holds(optimizer)]
    if followers and not others:
        _watched_by_all = weakref.ref(optimizer)
    for follower in others:
        follower.on_other_step(optimizer, watched=len(others) < len(followers))


def before_attach(optimizers: Iterable[object]) -> None:
    """These are getting a monitor of their own, so monitors that were handed over to them end."""
    _warn_if_freed(None)
    for optimizer in optimizers:
        for stepper, end in vars(optimizer).pop(_HANDED_OVER, ()):
            if not stepper.optimizers.named():
                end()


class Succession(StepSource):
    """Tells a successor from an optimizer that works beside the watched ones, or within them."""

    def __init__(self, stepper: Stepper, monitor: object, end: Callable[[], None]) -> None:
        """It hears of every optimizer's steps for as long as it lives. `end` stops the monitor."""
        global _followers, _watched_by_all
        self.optimizers, self._diagnostics = stepper.optimizers, stepper.diagnostics
        self._stepper, self._monitor, self._end = weakref.ref(stepper), weakref.ref(monitor), end
        self._relations: MutableMapping[Optimizer, _Relation] = weakref.WeakKeyDictionary()
        self._unwatched_steps: Counter[int] = Counter()
        """The steps of each other optimizer since a watched one last stepped, by its id."""
        self._reducer_states: list[object] | None = None
        """The reducers' states at the last step of a related optimizer."""
        self._stood_in_for: Collection[int] = ()
        """The numbers of the watched optimizers that share that one's parameters."""
        self._side_by_side = False
        self._taken_over_at = -1
        self._searches = 0
        self._new_engine: str | None = None
        """The class of a training library's optimizer that has taken over, with a new wrapper."""
        _install_global_hook()
        _watched_by_all = type(None)
        _followers = (*(each for each in _followers if each()), weakref.ref(self))
        _warn_if_freed(self if stepper.reporter.logs_the_job else None)
        for optimizer in self.optimizers.named().values():
            self._hand_over_when_freed(optimizer)

    def claims(self, stepper: Stepper, number: int | None) -> bool:
        """It claims none. A watched step only shows that no other optimizer has taken over."""
        if self._unwatched_steps or self._reducer_states:
            related = (each for each, r in self._relations.items() if r is _Relation.SAME_MODEL)
            self._side_by_side |= any(id(each) in self._unwatched_steps for each in related)
            self._unwatched_steps.clear()
            # One of several may have been replaced, while the others step on.
            if number is None or number in self._stood_in_for or not self._stood_in_for:
                self._reducer_states = None
        return False

    def close(self) -> None:
        _warn_if_freed(None)

    def on_other_step(self, optimizer: Optimizer, *, watched: bool) -> None:
        """`watched` says that another monitor watches this optimizer."""
        if not ((stepper := self._stepper()) and (sampler := stepper.sampler)):
            return
        with self._diagnostics.guard(Stage.LAYOUT, "cannot follow a new optimizer"):
            sampler.counter.ordinary_until = 0  # `claims` must hear of the next watched step.
            related = self._is_related(optimizer, sampler)
            if watched:
                if related:
                    sampler.counter.backward.reset()
            elif related:
                self._consider_takeover(optimizer, stepper, sampler)
            else:
                self._warn_of_unfollowed(optimizer, stepper)

    def _is_related(self, optimizer: Optimizer, sampler: Sampler) -> bool:
        if optimizer not in self._relations:
            self._relations[optimizer] = self._relation(optimizer, sampler)
        unrelated = (_Relation.NONE, _Relation.OTHER_MODEL, _Relation.COPY)
        return self._relations[optimizer] not in unrelated

    def _warn_of_unfollowed(self, optimizer: Optimizer, stepper: Stepper) -> None:
        """Call as an optimizer begins a step that is not related, and has no monitor."""
        ours = "the model or a copy of it"
        if (relation := self._relations[optimizer]) is _Relation.NONE:
            if engine := self._new_engine:
                self._new_engine = None
                stepper.note_unseen_steps(_UNFOLLOWED.format(printable(engine), ours))
            return
        self._unwatched_steps[id(optimizer)] += 1
        # After one step, it may only be taking turns with ours. After many, it is no evaluation.
        steps = self._unwatched_steps[id(optimizer)]
        if relation is _Relation.COPY and steps > 1:
            text = _UNFOLLOWED.format(printable(type(optimizer).__name__), ours)
            stepper.note_unseen_steps(text, certain=steps >= _UNSHARED_STEPS)
        elif steps == _UNSHARED_STEPS and stepper.reporter.logs_the_job:
            text = _UNFOLLOWED.format(printable(type(optimizer).__name__), "another model")
            self._diagnostics.once("another model", text)

    def _consider_takeover(self, optimizer: Optimizer, stepper: Stepper, sampler: Sampler) -> None:
        """Call as a related optimizer begins a step. It is followed once it proves a successor."""
        if not optimizer.state and hooks.is_dry_run():
            return
        counter, missed = sampler.counter, self._unwatched_steps[id(optimizer)]
        # A list of optimizers is replaced one by one, within a step or just after it has ended.
        ahead = self._taken_over_at - counter.steps
        beside = ahead == 1 or (ahead == 0 and not counter.backward.ran)
        relation = self._relations[optimizer]
        if not beside and self.optimizers.numbered() and relation is not _Relation.INSIDE:
            self._unwatched_steps[id(optimizer)] += 1
            self._stood_in_for = self.optimizers.sharing(held_by(optimizer))
            if relation is _Relation.SAME_PARAMETERS:
                due = counter.backward.ran or self._reducer_states is not None
            else:
                due = missed + 1 >= _UNSHARED_STEPS and not self._side_by_side
            first = self._reducer_states is None
            if not (due and self._keeps_replicas_equal(sampler)):
                for number in self._stood_in_for:
                    for probe in sampler.probes:
                        probe.on_stand_in(self.optimizers.name(number))
                    if first and self._reducer_states:
                        self.optimizers.excuse(number)
                return
        self._unwatched_steps.clear()
        self._reducer_states = None
        self._taken_over_at = self._taken_over_at if beside else counter.steps + missed + 1
        self._relations.clear()
        for _ in range(missed):
            sampler.count_missed_step()
        self._follow(hooks.outermost(optimizer), stepper, sampler, beside=beside)

    def _follow(self, optimizer: Any, stepper: Stepper, sampler: Sampler, *, beside: bool) -> None:
        """With `beside`, it joins the one that took over in this step, and does not replace it."""
        number = self.optimizers.take_over(optimizer, beside=beside)
        stepper.hook(number, optimizer)
        self._hand_over_when_freed(optimizer)
        live = sampler.live()
        for probe in sampler.probes:
            probe.on_new_optimizer(self.optimizers.name(number), live)
        if stepper.reporter.exporter:
            text = f"following a new optimizer, {type(optimizer).__name__}"
            self._diagnostics.once(text, text, logging.INFO)

    def _keeps_replicas_equal(self, sampler: Sampler) -> bool:
        """Local steps, as in DiLoCo or a probe that is undone, leave them unequal on purpose."""
        if (plan := sampler.tracker.plan) is None or plan.layout.synchronised_by_hand:
            return False
        after_step, now = sampler.inputs.reducers_after_step, sampler.inputs.reducer_states()
        before, self._reducer_states = self._reducer_states or after_step, now
        return not now or None in now or before not in (None, now)

    def _hand_over_when_freed(self, optimizer: Any) -> None:
        hand_over = weakref.WeakMethod(self._hand_over)
        weakref.finalize(optimizer, lambda: (call := hand_over()) and call()).atexit = False

    def _hand_over(self) -> None:
        """Lets possible successors keep the stepper alive, once no optimizer or script does."""
        stepper = self._stepper()
        if not (stepper and stepper.sampler) or self._monitor() or self.optimizers.named():
            return
        self._searches += 1
        with self._diagnostics.guard(Stage.LAYOUT, "cannot follow a new optimizer"):
            for each in instances(Optimizer) if self._searches <= _MAX_SEARCHES else ():
                held = vars(each).get("param_groups") and held_by(each)
                if held and stepper.sampler.tracker.holds_any(held):
                    vars(each).setdefault(_HANDED_OVER, []).append((stepper, self._end))

    def _relation(self, optimizer: Optimizer, sampler: Sampler) -> _Relation:
        held = held_by(optimizer)
        if not self._ends_an_update(optimizer):
            outer = hooks.unwatched_stack_optimizer()
            if outer and sampler.tracker.holds_any(held_by(outer)):
                self._new_engine = type(outer).__name__
            return _Relation.NONE
        for outer in self.optimizers.numbered().values():
            if any(optimizer is inner for _, inner in inner_optimizers(outer)):
                # Only with torch's own hooks does the stack show whether the outer one is stepping.
                plain = internals.runs_step_hooks(outer) and not adapter_of(outer)
                whole = plain and not OptimizerView({"": outer}).hides_state
                return _Relation.INSIDE if whole else _Relation.NONE
        if self.optimizers.sharing(held):
            return _Relation.SAME_PARAMETERS
        if sampler.tracker.holds_any(held):
            return _Relation.SAME_MODEL
        trainable = (ref.tensor for each, ref in sampler.tracker.parameters() if each.trainable)
        own = Counter(each.shape for each in {id(each): each for each in trainable}.values())
        theirs = Counter(each.shape for each in parameters_of(optimizer) if each.requires_grad)
        alike = 2 * (own & theirs).total() > max(own.total(), theirs.total())
        return _Relation.COPY if alike else _Relation.OTHER_MODEL

    def _ends_an_update(self, optimizer: Optimizer) -> bool:
        """Returns False for an optimizer that works within or around another, or in backward."""
        return not (
            any(self.optimizers.holds(inner) for _, inner in inner_optimizers(optimizer))
            or internals.in_backward()
            or any(map(internals.steps_in_backward, parameters_of(optimizer)))
            or hooks.is_nested(optimizer)
            or hooks.unhookable_driver(optimizer)
        )
