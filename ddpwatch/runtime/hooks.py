"""Calls back as an optimizer's step begins and ends. No module is hooked.

Module hooks recompile under `torch.compile` and break `torch.save(model)`.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, ValuesView
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import HookedMethod
from ddpwatch.compat.optimizers import held_by, inner_optimizers, unwrapped
from ddpwatch.compat.stacks import adapter_of, live_adapters

_NEAREST_FRAMES = 16
_ENGINES = {"deepspeed": "DeepSpeed's optimizer", "megatron": "Megatron's optimizer"}
OWN_STEP = "attach with optimizer=None and call monitor.step() after each update"
COMPILED = "a step that is compiled with fullgraph=True runs no hooks"


class Listener(Protocol):
    """What the hooks call as a step begins and ends."""

    def before(self, number: int | None, /, *, closure: bool, inputs: bool = True) -> None: ...
    def after(self, *, comparable: bool = True) -> None: ...
    def note_unseen_steps(self, why: str) -> None: ...


def hookable(optimizer: Any) -> Optimizer:
    """Returns the object to hook. Raises TypeError, with advice, if hooks would never run."""
    found = unwrapped(optimizer)
    if (
        adapter_of(found)
        or averages(found)
        or (internals.runs_step_hooks(found) and internals.wraps_step(found))
    ):
        return found  # type: ignore[no-any-return]
    name = type(found).__name__
    if callable(getattr(found, "step", None)):
        inner = "pass the optimizers inside it as a list, if it only steps them; or else "
        way_out = inner * any(inner_optimizers(found)) + OWN_STEP
        raise TypeError(f"ddpwatch: {name} does not run torch.optim's step hooks; {way_out}")
    raise TypeError(
        f"ddpwatch: optimizer must be a torch.optim.Optimizer, a list of them or None, not {name}"
    )


def all_hookable(given: object) -> tuple[Optimizer, ...]:
    """Takes None, one optimizer, or a list or a dict of them, and returns each once."""
    several = given.values() if isinstance(given, Mapping) else given
    if not isinstance(several, list | tuple | ValuesView):
        several = [] if given is None else [given]
    elif not several:
        raise ValueError(f"ddpwatch: optimizer is an empty {type(given).__name__}")
    # Inside a training library's optimizer, a step leaves the update half done.
    outer = {id(inner): each.optimizer for each in live_adapters() for inner in each.contents()}
    found = {id(each): each for each in (outer.get(id(o), o) for o in map(hookable, several))}
    inside = {id(inner) for each in found.values() for _, inner in inner_optimizers(each)}
    return tuple(each for key, each in found.items() if key not in inside)


def install(optimizer: Any, number: int, listener: Listener) -> Callable[[], None]:
    """Returns the function that removes the hooks. It keeps no argument alive."""
    if averages(optimizer):
        begin = functools.partial(listener.before, number, closure=False, inputs=False)
        return follow_averager(optimizer.averager, begin, listener.after)
    if adapter_of(optimizer):
        before = torch.compiler.disable(lambda: listener.before(number, closure=False))
        return HookedMethod.of(optimizer, "step").add(
            before, torch.compiler.disable(listener.after)
        )
    hooks = _StepHooks(number, listener)
    handles = [
        optimizer.register_step_pre_hook(internals.outside_graph(hooks.before, hooks.on_traced)),
        optimizer.register_step_post_hook(internals.outside_graph(hooks.after, hooks.on_traced)),
    ]
    installed = weakref.ref(hooks)
    return lambda: alive.remove(handles) if (alive := installed()) else None


class _StepHooks:
    """A subclass that calls `super().step()` fires the hooks twice; only the outer pair counts."""

    def __init__(self, number: int, listener: Listener) -> None:
        self._number = number
        self._listener: Listener | None = listener
        self._depth = 0
        self._stepping = False

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A step that raised never ended, so the count alone cannot tell that this one is nested.
        self._depth = _steps_on_the_stack(optimizer) if self._depth else 1
        if self._depth == 1 and not optimizer.state and is_dry_run():
            self._depth = 0
        elif self._depth == 1 and self._listener:
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            self._stepping = True
            self._listener.before(self._number, closure=callable(closure))

    def after(self, _optimizer: object, _args: object, _kwargs: object) -> None:
        if self._depth:
            self._depth -= 1
            if not self._depth and self._listener:
                try:
                    self._listener.after()
                finally:
                    self._stepping = False

    def on_traced(self) -> None:
        if self._listener:
            self._listener.note_unseen_steps(
                f"{COMPILED}, so it is NOT CHECKED. To check it, {OWN_STEP}"
            )

    def remove(self, handles: list[Any]) -> None:
        self._listener = None
        # torch iterates over its hooks as it calls them, and a callback may detach within one.
        if not self._stepping:
            for handle in handles:
                handle.remove()


def averages(optimizer: object) -> bool:
    """Whether it calls an averager of its own at the end of each step."""
    return isinstance(optimizer, averaging_optimizers())


def follow_averager(
    averager: Any, before: Callable[[], None], after: Callable[..., None]
) -> Callable[[], None]:
    """Makes each of its calls a step. Returns the function that undoes that."""
    held, comparable = weakref.ref(averager), False

    def look() -> None:
        nonlocal comparable
        comparable = _averages_everyone(held())

    def tell() -> None:
        before()
        after(comparable=comparable)

    hooks = map(torch.compiler.disable, (look, tell))
    return HookedMethod.of(averager, "average_parameters").add(*hooks)


def averaging_optimizers() -> tuple[type, ...]:
    return internals.loaded_class("torch.distributed.optim", "PostLocalSGDOptimizer")


def _averages_everyone(averager: Any) -> bool:
    """Whether the coming call averages over all ranks. False for an unknown averager."""
    step, warmup = getattr(averager, "step", 0), getattr(averager, "warmup_steps", 0)
    if periods := getattr(averager, "period_process_group_dict", None):
        return bool(step >= warmup and step % max(periods) == 0)
    period = getattr(averager, "period", 0)
    return bool(period and step >= warmup and (step - warmup) % period == 0)


# Reading from the call stack who is stepping an optimizer


def is_dry_run() -> bool:
    """Whether this step only makes room for state, into which a checkpoint is yet to be loaded.

    Distributed checkpointing makes such a step on an optimizer that has no state, perhaps on one
    rank alone. Plain SGD never has state, so this must be quick.
    """
    frame: FrameType | None = sys._getframe()
    for _ in range(_NEAREST_FRAMES):
        if frame is None or internals.is_state_initialiser(frame):
            return frame is not None
        frame = frame.f_back
    return False


def _steps_on_the_stack(optimizer: Optimizer) -> int:
    return max(sum(internals.is_step_frame(frame, optimizer) for frame in _frames()), 1)


def is_nested(optimizer: Optimizer) -> bool:
    """Whether it works for another, as within ZeRO, and so leaves the replicas unequal."""
    return any(
        owner is not optimizer and internals.is_step_frame(frame, owner)
        for frame, owner in _methods("wrapper")
        if isinstance(owner, Optimizer)
    )


def unhookable_driver(optimizer: Optimizer) -> str | None:
    """Returns the name of a caller whose update is not over when this optimizer's is."""
    for _, owner in _methods("step"):
        if owner is optimizer:
            continue
        has_groups = isinstance(getattr(owner, "param_groups", None), list)
        if has_groups and (engine := _ENGINES.get(type(owner).__module__.partition(".")[0])):
            return engine
        if has_groups and held_by(owner) != held_by(optimizer):
            return type(owner).__name__
    return None


def unwatched_stack_optimizer() -> Any:
    """Returns the outermost caller that is a training library's optimizer, if none is hooked."""
    owners = [owner for _, owner in _methods("step") if adapter_of(owner)]
    hooked = any(HookedMethod.is_hooked(owner, "step") for owner in owners)
    return owners[-1] if owners and not hooked else None


def outermost(optimizer: Optimizer) -> Any:
    """Under `PostLocalSGDOptimizer`, replicas agree only after it has averaged them."""
    return next((owner for _, owner in _methods("step") if averages(owner)), optimizer)


def _methods(name: str) -> Iterator[tuple[FrameType, object]]:
    for frame in _frames():
        if frame.f_code.co_name == name and "self" in frame.f_locals:
            yield frame, frame.f_locals["self"]


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
