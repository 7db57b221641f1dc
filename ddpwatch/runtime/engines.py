"""Follows the steps of a training library's engine, such as DeepSpeed's or Megatron's."""

import logging
import weakref
from collections.abc import Callable

from ddpwatch.compat.method_hooks import HookedMethod
from ddpwatch.core.context import Stage
from ddpwatch.layout.tracker import LayoutTracker
from ddpwatch.runtime.stepper import Stepper, StepSource

_BY_HAND = (
    "with monitor.step(), a wrong learning rate or a fault in master weights may go unseen. Pass "
    "attach() DeepSpeed's or Megatron's optimizer to compare those too"
)
_PENDING = (
    "with overlap_param_gather, the weights are not final at monitor.step(), so NOTHING IS "
    "CHECKED. Pass the optimizer to attach()"
)


class Engines(StepSource):
    """Holds the policy back until an engine's whole step is over."""

    def __init__(self, stepper: Stepper, tracker: LayoutTracker) -> None:
        self._undo: list[Callable[[], None]] = []
        held = weakref.ref(stepper)

        def hold_policy(holds: bool) -> None:
            """An error from within an engine's step would leave it half done."""
            if (alive := held()) and alive.sampler:
                alive.holds_policy = holds
                if not holds:
                    alive.apply_policy()

        for engine in tracker.engines if stepper.optimizers.named() else ():
            if engine.whole_step:
                with stepper.diagnostics.guard(Stage.LAYOUT, "cannot follow the engine's steps"):
                    method = HookedMethod.of(engine.wrapper, engine.whole_step)
                    self._undo.append(
                        method.add(lambda: hold_policy(True), lambda: hold_policy(False))
                    )

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()


def count_manual_step(stepper: Stepper) -> None:
    """Counts a call of `monitor.step()`, unless a replay or an engine's hooks count that step."""
    if stepper.counted_replay:
        stepper.counted_replay = False
        return
    pending = False
    if (sampler := stepper.sampler) and sampler.tracker.engines:
        if stepper.optimizers.named() and not stepper.misses_replays:
            return
        pending = sampler.tracker.gather_pending()
        if not (pending or stepper.misses_replays) and stepper.reporter.exporter:
            stepper.diagnostics.once("by hand", _BY_HAND, logging.INFO)
    stepper.step()
    if pending:
        stepper.note_unseen_steps(_PENDING)
