"""Follows CUDA graphs. A replay runs no Python, so its capture must tell what it does.

A graph that holds an optimizer's step makes that step at each replay. One that holds a backward
pass or a collective hides those from the hooks and from the host's counters.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import wrap_on_import
from ddpwatch.compat.optimizers import OptimizerView
from ddpwatch.core.context import Stage
from ddpwatch.runtime.stepper import Stepper

_followers: "list[weakref.ref[Graphs]]" = []
"""Oldest first, which is the same order on every rank."""
_harmless: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The graphs that hide nothing, such as the many that `mode="reduce-overhead"` makes."""


@dataclass
class _CapturedStep:
    """One call of an optimizer's `step` within a graph, or of `monitor.step()`."""

    number: int | None
    settings: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)
    """Each parameter group, and a copy. The graph goes on with these numbers and these tensors."""
    has_gradients: Callable[[], bool] = lambda: False
    """Whether `.grad` still is what the graph gives the optimizer, and nothing has cleared it."""


@dataclass
class _Contents:
    """What a graph holds. The defaults are for one whose capture was not seen."""

    has_backward: bool = True
    has_collectives: bool = True
    reductions: int = 0
    """The collectives on the group that reduces the gradients."""
    steps: list[_CapturedStep] = field(default_factory=list)


class Graphs:
    """Hears of every graph's capture and replays. The stepper holds it."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._counter = weakref.ref(stepper), stepper.counter
        self._guard = functools.partial(
            stepper.diagnostics.guard, Stage.LAYOUT, "cannot follow a CUDA graph"
        )
        self._known: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._capture: _Contents | None = None
        self._until_capture_ends, self._thread = contextlib.ExitStack(), threading.get_ident()
        _wrap_methods(torch.cuda.CUDAGraph)
        _followers[:] = [*(each for each in _followers if each()), weakref.ref(self)]

    @property
    def stepper(self) -> Stepper | None:
        """None once the monitor has stopped."""
        return stepper if (stepper := self._stepper()) and stepper.sampler else None

    def note_captured_step(self, number: int | None) -> bool:
        """Returns False if this is no capture of a `torch.cuda.CUDAGraph` since attach."""
        if self._capture is None or (stepper := self.stepper) is None:
            return False
        step = _CapturedStep(number)
        if number is not None:
            view = OptimizerView({"": stepper.optimizers.numbered()[number]})
            step.settings = [(group, _settings(group)) for group in view.groups.values()]
            step.has_gradients = _follow_gradient(view)
        self._capture.steps.append(step)
        return True

    def begin_capture(self, graph: object) -> None:
        """Training goes on during another thread's capture, so the counts would not tell of it."""
        self._known.pop(graph, None)
        if threading.get_ident() == self._thread or internals.in_backward():
            with self._guard():
                self._until_capture_ends.enter_context(self._capturing(graph))

    def end_capture(self, graph: object) -> bool:
        """Returns whether this monitor needs to hear of the graph's replays."""
        if (found := self._known.get(graph)) is self._capture:
            self._capture = None
            with self._guard():
                self._until_capture_ends.close()
        return not found or found.has_backward or found.has_collectives or bool(found.steps)

    def replay(self, graph: object, run: Callable[[], object]) -> object:
        """Only the replay itself and the user's own policy raise from here."""
        counter, stepper, steps = self._counter, self.stepper, []
        with self._guard():
            contents = self._known.get(graph) or _Contents()
            counter.passes_replayed |= contents.has_backward or contents.has_collectives
            counter.collectives_counter.add(contents.reductions)
            if contents.has_backward and stepper and stepper.sampler and stepper.sampler.trained:
                counter.backward.count_replay(id(graph), stepper.sampler.trained[-1])
            steps = contents.steps
        return _replay_steps(stepper, steps, run) if steps and stepper else run()

    @contextlib.contextmanager
    def _capturing(self, graph: object) -> Iterator[None]:
        """A capture runs nothing, so its passes and its collectives count only in its replays."""
        collectives = self._counter.collectives_counter
        reductions, on_all_groups = collectives.started(), internals.collectives_on_all_groups()
        contents = self._capture = self._known[graph] = _Contents()
        with collectives.paused(), self._counter.backward.paused() as has_run:
            yield
            contents.has_backward, contents.reductions = (
                has_run(),
                collectives.started() - reductions,
            )
            contents.has_collectives = internals.collectives_on_all_groups() != on_all_groups


def _replay_steps(
    stepper: Stepper, steps: list[_CapturedStep], run: Callable[[], object]
) -> object:
    """A replay is like a step with a closure: its gradients exist only afterwards.

    What goes into an update can be read only if it is the graph's only one.
    """
    whole = len(steps) == 1 and steps[0].has_gradients()
    held, stepper.holds_policy = stepper.holds_policy, True
    passes_replayed = stepper.counter.passes_replayed
    try:
        if steps[0].number is not None:  # The replay is about to change the weights that it reads.
            stepper.send_deferred(waiting=stepper.policy.waits)
        result = None if whole else run()
        for step in steps:
            stepper.counter.passes_replayed = passes_replayed
            with _as_captured(step):
                stepper.before(step.number, closure=True, settings_only=not whole)
                result = run() if whole else result
                stepper.after()
    finally:
        stepper.holds_policy = held
    stepper.counted_replay = steps[-1].number is not None
    if not held:
        stepper.apply_policy()
    return result


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


@contextlib.contextmanager
def _as_captured(step: _CapturedStep) -> Iterator[None]:
    """Shows the probes the settings that are in effect, and not those assigned since."""
    assigned = [
        (g, k, g[k]) for g, old in step.settings for k in old if g.get(k, old[k]) is not old[k]
    ]
    for group, old in step.settings if assigned else ():
        group.update((key, old[key]) for key in old.keys() & group.keys())
    try:
        yield
    finally:
        for group, key, value in assigned:
            group[key] = value


def _follow_gradient(optimizer: OptimizerView) -> Callable[[], bool]:
    """A replay changes no version counter, so any change was made by Python, as by `zero_grad`."""
    parameter = next((each for each in optimizer.tensors() if each.grad is not None), None)
    if parameter is None or parameter.grad is None:
        return lambda: False
    gradient, version = parameter.grad, internals.version_of(parameter.grad)
    return lambda: parameter.grad is gradient and internals.version_of(gradient) == version


@functools.cache
def _wrap_methods(_: type) -> None:
    """Wraps the class once and for good, since graphs have no hooks and may exist already."""
    disable: Any = torch.compiler.disable
    followed = disable(_replay)

    def replay(original: Callable[..., object], graph: object) -> object:
        return original(graph) if graph in _harmless else followed(original, graph)

    wrap_on_import("torch.cuda", "CUDAGraph.capture_begin", disable(_begin))
    for name in ("capture_end", "capture_end_pre"):  # Either may end it. The second is new.
        wrap_on_import("torch.cuda", f"CUDAGraph.{name}", disable(_end))
    wrap_on_import("torch.cuda", "CUDAGraph.replay", replay)


def _running() -> list[Graphs]:
    return [follower for each in _followers if (follower := each()) and follower.stepper]


def _begin(original: Callable[..., object], graph: object, /, *args: Any, **kwargs: Any) -> object:
    result = original(graph, *args, **kwargs)
    _harmless.discard(graph)
    for follower in _running():
        follower.begin_capture(graph)
    return result


def _end(original: Callable[..., object], graph: object, /, *args: Any, **kwargs: Any) -> object:
    if {follower.end_capture(graph) for follower in _running()} == {False}:
        _harmless.add(graph)
    return original(graph, *args, **kwargs)


def _replay(original: Callable[..., object], graph: object) -> object:
    run: Callable[[], object] = functools.partial(original, graph)
    for follower in _running():
        run = functools.partial(follower.replay, graph, run)
    return run()
