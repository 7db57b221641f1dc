"""Attaches a monitor to each optimizer as training begins.

The first step is the earliest moment at which replicas must agree. Until then the script may yet
wrap the model or load a checkpoint.
"""

import gc
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpwatch import fingerprints
from ddpwatch.compat import internals, stacks
from ddpwatch.compat.method_hooks import HookedMethod, before_init
from ddpwatch.compat.optimizers import OptimizerView, held_by
from ddpwatch.compat.world import current_world, has_process_group
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.log import log
from ddpwatch.core.text import listed, printable
from ddpwatch.core.warnings import JobWarning, WarningCode
from ddpwatch.launch import BY_HAND, models
from ddpwatch.monitor import Monitor
from ddpwatch.runtime import hooks
from ddpwatch.runtime.attach_spec import AttachSpec
from ddpwatch.sampling.probe import MidStep

_MAX_AT_ONCE = 16
"""A script with more has one for each parameter, and each monitor costs threads and a socket."""
_MAX_SEARCHES = 64
"""A search walks the whole heap, which a script that makes an optimizer per batch would feel."""


@dataclass
class _OptimizerInfo:
    """What is known of one optimizer, which it does not keep alive."""

    collectives: int | None = None
    """The number of collectives that had run when it was made."""
    stepped: bool = False
    monitor: Callable[[], Monitor | None] | None = None


class Attacher:
    """Sees every optimizer's steps through a global hook, and attaches at the first."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self.obstacle: str | None = None
        """Why the last optimizer that stepped got no monitor."""
        self._diagnostics = diagnostics
        self._records: MutableMapping[Optimizer, _OptimizerInfo] = weakref.WeakKeyDictionary()
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._searches = 0
        self._active = True
        # Never removed, since torch may be iterating over its hooks.
        before = internals.outside_graph(self._before_step, self._on_traced)
        register_optimizer_step_pre_hook(before)
        self._before_library_step = lambda optimizer: before(optimizer, (), {})
        for module, name in stacks.optimizer_classes():
            before_init(module, name, self._note_library_optimizer)

    def note(self, optimizer: Optimizer) -> None:
        """Records a new optimizer. All ranks make them in one order, even if one skips a step."""
        self._records.setdefault(optimizer, _OptimizerInfo(_collectives_so_far()))

    def _note_library_optimizer(self, optimizer: Any) -> None:
        """Hooks a training library's own optimizer, which runs none of torch's global hooks."""
        with self._diagnostics.guard(Stage.LAYOUT, "cannot follow the script's optimizer"):
            if self._active:
                self.note(optimizer)
                HookedMethod.of(optimizer, "step").on_entry = self._before_library_step

    def withdraw(self) -> None:
        self._active = False
        for record in list(self._records.values()):
            _detach(record)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        try:
            # A copy of an optimizer was never initialised, and so has no record.
            if not self._active or self._records.setdefault(optimizer, _OptimizerInfo()).stepped:
                return
            if not has_process_group():
                self.obstacle = "there was no process group when the optimizer stepped"
            elif fingerprints.capturing():
                self.obstacle = f"steps that are replayed from a CUDA graph run no hooks; {BY_HAND}"
            elif not hooks.is_dry_run():
                closure = args[1] if len(args) > 1 else kwargs.get("closure")
                self._first_step(optimizer, closure=callable(closure))
        except Exception as error:
            what = f"cannot attach to {type(optimizer).__name__}"
            self._diagnostics.fault(Stage.LAYOUT, error, what)

    def _on_traced(self) -> None:
        self.obstacle = f"{hooks.COMPILED}; {BY_HAND}"

    def _first_step(self, optimizer: Optimizer, *, closure: bool) -> None:
        record = self._records[optimizer]
        record.stepped = True
        if hooks.is_nested(optimizer) or id(optimizer) in self._inner_optimizer_ids():
            _detach(record)
        elif driver := hooks.unhookable_driver(optimizer):
            _detach(record)
            self._decline(f"{driver} does not run torch.optim's step hooks; {BY_HAND}")
        elif record.monitor is None:
            self._search(optimizer, closure=closure)

    def _search(self, stepping: Optimizer, *, closure: bool) -> None:
        """Attaches to all optimizers that are ready, since ranks pair monitors by their order."""
        self._searches += 1
        gc.collect()  # Ranks hold different garbage, and must come to the same choice.
        inside = self._inner_optimizer_ids()
        made = (e for e in self._records if "param_groups" in vars(e) or stacks.adapter_of(e))
        alive = {each: held_by(each) for each in made if id(each) not in inside}
        if len(alive) > _MAX_AT_ONCE or self._searches > _MAX_SEARCHES:
            self._active = False
            count = max(len(alive), self._searches)
            return self._decline(f"{count} optimizers are too many to follow; {BY_HAND}")
        heap = models.LiveModels()
        for each, held in alive.items():
            record = self._records[each]
            if each is not stepping and (record.stepped or record.monitor):
                continue
            others = {p for other, theirs in alive.items() if other is not each for p in theirs}
            choice = heap.choose(held, others)
            if each is stepping and not choice and (unread := OptimizerView({"": each}).obstacles):
                text = f"{printable(unread[0], 400)}; call ddpwatch.attach in the script"
                self._decline(str(JobWarning(WarningCode.NOT_FULLY_CHECKED, text)))
            elif each is stepping and choice is None:
                self._decline(
                    f"no torch.nn.Module holds the parameters of {type(each).__name__}; if it "
                    f"trains copies of a model's, {BY_HAND}"
                )
            # A wrapped model is ready, unless optimizers share it and only one may be in use.
            elif choice and (each is stepping or (choice.wrapped and others.isdisjoint(held))):
                mid_step = MidStep(record.collectives, not closure, first=self._searches == 1)
                monitor = _attach(choice, heap.outermost(each), mid_step)
                # The optimizer owns it: from here, a model that holds both would never be freed.
                vars(each)["_ddpwatch_monitor"], record.monitor = monitor, weakref.ref(monitor)
                self._watched.add(choice.model)
        trained = {key for held in alive.values() for key in held}
        if (left := heap.untrained(trained, self._watched)) and current_world().rank == 0:
            self._diagnostics.once(
                "untrained",
                f"run: no optimizer trains {listed(left)}, so those weights are NOT CHECKED. If "
                "they must be equal on all ranks, as a teacher's must, pass them to "
                "ddpwatch.attach in the script",
            )

    def _inner_optimizer_ids(self) -> set[int]:
        """Returns the ids of the optimizers that a training library's own optimizer steps."""
        adapters = filter(None, map(stacks.adapter_of, list(self._records)))
        return {id(inner) for adapter in adapters for inner in adapter.contents()}

    def _decline(self, reason: str) -> None:
        self.obstacle = reason
        if current_world().rank == 0:
            self._diagnostics.once(reason, f"run: {reason}")


def _collectives_so_far() -> int | None:
    return internals.sequence_number(internals.default_group()) if has_process_group() else None


def _attach(choice: models.ModelChoice, optimizer: Any, mid_step: MidStep) -> Monitor:
    if current_world().rank == 0:
        log.info("ddpwatch: run: found %s, trained by %s", choice.title, type(optimizer).__name__)
    arguments = {"model": choice.model, "optimizer": optimizer}
    return Monitor(AttachSpec.from_arguments(arguments, choice.excluded, mid_step))


def _detach(record: _OptimizerInfo) -> None:
    if record.monitor and (monitor := record.monitor()):
        monitor.detach()
