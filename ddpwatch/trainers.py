"""What the callbacks for Lightning and Hugging Face's Trainer share: the monitors of a fit."""

import difflib
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ddpwatch.compat.optimizers import held_by, trainers_of, unwrapped
from ddpwatch.compat.world import current_world
from ddpwatch.core import environment
from ddpwatch.core.context import Diagnostics, Stage, World
from ddpwatch.core.options import Options, resolve
from ddpwatch.core.text import listed
from ddpwatch.guard import SaveGuard
from ddpwatch.layout import checked_group, declarations
from ddpwatch.layout.overrides import OF_ANOTHER_OPTIMIZER, Exclusions
from ddpwatch.layout.tensors import names_of, tensor_refs
from ddpwatch.monitor import DisabledMonitor, Monitor, attach
from ddpwatch.outputs.trainer_log import Loggers, TrainerLog
from ddpwatch.runtime import hooks
from ddpwatch.runtime.attach_spec import AttachSpec
from ddpwatch.transport.collectives import open_transport
from ddpwatch.transport.roll_call import SaveBarrier


@dataclass
class _Fit:
    """What lasts from the start of one fit to its end."""

    options: Options
    diagnostics: Diagnostics
    barrier: SaveBarrier
    hooked: bool
    steps: int
    """The trainer's count, when it was last seen."""
    guard: SaveGuard
    log: TrainerLog | None
    all_saving: bool = False
    """Every rank came to the last check."""


class TrainerSession:
    """Attaches when a fit starts, checks before each checkpoint, and detaches at the end."""

    def __init__(
        self, arguments: Mapping[str, Any], manifests: bool = True, loggers: bool = True
    ) -> None:
        """Raises for bad options now, before a job has queued for its GPUs."""
        self.monitors: list[Monitor] = []
        """The monitors of the present or last fit, one for each optimizer."""
        self._arguments = dict(arguments) if environment.disabled() else _validated(arguments)
        for name, value in (("manifests", manifests), ("loggers", loggers)):
            if not isinstance(value, bool):
                raise TypeError(f"ddpwatch: {name} must be True or False; got {value!r:.80}")
        self._manifests, self._loggers = manifests, loggers
        self._fit: _Fit | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the options, since the processes that a trainer spawns attach anew."""
        return TrainerSession, (self._arguments, self._manifests, self._loggers)

    @property
    def active(self) -> bool:
        return self._fit is not None

    def start(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        step: int,
        companions: Mapping[str, nn.Module] | None = None,
        wrapped: nn.Module | None = None,
        loggers: Loggers | None = None,
    ) -> None:
        """Attaches. Every rank must call it. `step` is the trainer's own count, here and below.

        `companions` are models that the trainer uses and does not train. `wrapped` is the model
        inside its wrappers, where the trainer has given it bare.
        """
        if self._fit:  # An exception has ended that fit, and its loggers may serve this one now.
            self._fit.log = None
        self.stop()
        if environment.disabled():
            self.monitors = [DisabledMonitor()]
            return
        world, options = current_world(), resolve(self._arguments)
        diagnostics = Diagnostics(world.rank)
        try:
            hookable = [hooks.hookable(optimizer) for optimizer in optimizers]
        except TypeError:
            # A trainer may have a wrapper of its own around Megatron's optimizer, as NeMo does.
            hookable = [each.optimizer for each in trainers_of(model)]
            names = " and ".join(type(unwrapped(each)).__name__ for each in optimizers)
            text = (
                f"{names} cannot be hooked, so the callback calls monitor.step() after each "
                "update. Without the gradients, a divergence may have an unknown cause"
            )
            if world.rank == 0 and not hookable:
                diagnostics.once("unhooked", text, logging.INFO)
        barrier = SaveBarrier(open_transport(world, None, ()), options.timeout)
        arguments = self._arguments | {"model": model}
        if options.start_step is None:
            arguments["start_step"] = step
        self.monitors = [
            Monitor(
                AttachSpec.from_arguments(
                    arguments | {"optimizer": optimizer}, others, companions=companions
                )
            )
            for optimizer, others in _split_by_optimizer(model, hookable)
        ]
        whole = model if wrapped is None else wrapped
        guard = SaveGuard([each._calls for each in self.monitors], whole, hookable or optimizers)
        log = self._log_to(loggers) if self._loggers and loggers and world.rank == 0 else None
        self._fit = _Fit(options, diagnostics, barrier, bool(hookable), step, guard, log)
        if companions and world.rank == 0:
            names = listed(list(companions), limit=8)
            diagnostics.once("companions", f"also watching the trainer's {names}", logging.INFO)

    def stepped(self, step: int) -> None:
        if (fit := self._fit) and not fit.hooked and step != fit.steps:
            fit.steps = step
            self.monitors[0].step()
        self.note_step(step)
        if fit and fit.log:
            fit.log.send()

    def check(self, step: int) -> None:
        """Checks weights that are about to be saved. Under "raise", all ranks raise together."""
        if (fit := self._fit) is None:
            return
        self.note_step(step)
        fit.all_saving = False
        with fit.diagnostics.guard(Stage.EXCHANGE, "cannot check the weights before saving"):
            fit.all_saving = fit.barrier.all_arrive(step)
        if not fit.all_saving:
            return fit.diagnostics.once(
                "alone",
                f"the weights at the trainer's step {step} are saved unchecked: not every rank "
                f"came to save them within timeout={fit.options.timeout:g}",
            )
        if fit.guard.check():
            with fit.diagnostics.guard(Stage.EXCHANGE):
                fit.barrier.clean_up()
        if fit.log:
            fit.log.send()

    @property
    def guard(self) -> SaveGuard | None:
        """The fit's guard, if manifests are wanted and all ranks came to the last check."""
        return self._fit.guard if self._manifests and self._fit and self._fit.all_saving else None

    def forget(self, checkpoint: str) -> None:
        """Call after a save that had no guard, since an older manifest would not describe it."""
        if self._fit:
            self._fit.guard.forget(checkpoint)

    def verify_resume(self, checkpoint: str, *, has_manifest: bool = True) -> None:
        """Every rank must call it."""
        if self._fit and self._manifests:
            self._fit.guard.verify_resume(checkpoint, has_manifest=has_manifest)

    def stop(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.guard.delete_orphans()
        for monitor in self.monitors if fit else ():
            monitor.detach()
        if fit and fit.log:
            fit.log.close()

    def close_log(self) -> None:
        """For a trainer that closes its loggers before it calls `stop`."""
        if self._fit and self._fit.log:
            self._fit.log.close()

    def note_step(self, step: int) -> None:
        """Tells the monitors the trainer's count, which their reports then follow."""
        if self._fit and self._fit.options.start_step is None:
            for monitor in self.monitors:
                monitor._note_trainer_step(step)

    def _log_to(self, loggers: Loggers) -> TrainerLog:
        calls = [each._calls for each in self.monitors]
        log = TrainerLog(loggers, [each.reporter for each in calls], calls[0].context.diagnostics)
        for each in calls:
            each.stepper.before_raise = log.before_raise
        return log


def _validated(arguments: Mapping[str, Any]) -> dict[str, Any]:
    known = [*list(inspect.signature(attach).parameters)[2:], "manifests", "loggers"]
    for name in arguments.keys() - known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}=?" if close else f"it takes {', '.join(known)}"
        raise TypeError(f"ddpwatch: DDPWatchCallback has no option {name}=; {hint}")
    options = resolve(arguments)
    checked_group(arguments.get("group"))
    declarations(arguments.get("replicas"), World(0, 1, "", initialized=False))
    # Validation has used up an iterator.
    return {name: options.ignore if name == "ignore" else v for name, v in arguments.items()}


def _split_by_optimizer(
    model: nn.Module, optimizers: Sequence[Any]
) -> Iterator[tuple[Any, Exclusions]]:
    """Yields each optimizer, with the names of the parameters that only the others train."""
    if len(optimizers) < 2:
        yield next(iter(optimizers), None), {}
        return
    found, held = tensor_refs(model), [held_by(each).keys() for each in optimizers]
    for optimizer, own in zip(optimizers, held, strict=True):
        names = names_of(found, set[int]().union(*held) - own)
        yield optimizer, dict.fromkeys(names, OF_ANOTHER_OPTIMIZER)
