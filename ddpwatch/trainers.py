"""What the callbacks for Lightning and Hugging Face's Trainer share: monitors and manifests."""

import difflib
import inspect
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ddpwatch.checkpoints import CheckpointError, Manifest
from ddpwatch.checkpoints.manifest import as_text, parse_manifest
from ddpwatch.compat.optimizers import held_by, trainers_of, unwrapped
from ddpwatch.compat.world import current_world, devices_of
from ddpwatch.core import environment
from ddpwatch.core.context import Diagnostics, Stage, World
from ddpwatch.core.options import Options, resolve
from ddpwatch.core.report import DivergenceError, Report, Status, headline
from ddpwatch.core.text import is_state, listed, printable
from ddpwatch.layout import checked_group, declarations
from ddpwatch.layout.overrides import OF_ANOTHER_OPTIMIZER, Exclusions
from ddpwatch.layout.tensors import names_of, tensor_refs
from ddpwatch.manifests.collective import as_manifest, fingerprint_wholes, problems
from ddpwatch.monitor import DisabledMonitor, Monitor, attach
from ddpwatch.runtime import hooks
from ddpwatch.runtime.attach_spec import AttachSpec
from ddpwatch.transport.collectives import open_transport
from ddpwatch.transport.roll_call import SaveBarrier
from ddpwatch.transport.together import together
from ddpwatch.verification import verify


class ManifestFiles:
    """Writes a manifest beside each checkpoint of a fit, and verifies the one that it resumes from.

    Rank 0 does the reading and writing, and no fault stops the fit.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        ignore: Sequence[str],
        diagnostics: Diagnostics,
    ) -> None:
        self._model, self._optimizers, self._ignore = model, list(optimizers), ignore
        self._diagnostics, self._is_rank_0 = diagnostics, current_world().rank == 0
        self._checkpoints: dict[str, str] = {}
        """Maps the path of each manifest to the checkpoint that it is to be deleted with."""

    def write(self, path: str, checkpoint: str, *, with_optimizer: bool) -> None:
        """Every rank must call it. A tensor that `manifest` would refuse is left out and named."""
        with self._diagnostics.guard(Stage.OUTPUT, "cannot write a checkpoint's manifest"):
            optimizers = self._optimizers if with_optimizer else None
            try:
                wholes = fingerprint_wholes(self._model, optimizers, None, self._ignore, None)
            finally:
                if self._is_rank_0:  # An overwritten checkpoint's manifest must not stay.
                    Path(path).unlink(missing_ok=True)
            if not self._is_rank_0:
                return
            if "://" in path:
                raise ValueError(f"{checkpoint} is not a local path")
            if broken := [whole for whole in wholes.values() if whole.problem]:
                self._diagnostics.once("manifest", f"the manifests leave out {problems(broken)}")
            as_manifest(wholes).save(path)
            self._keep_with(path, checkpoint)

    def verify(self, path: str | None, checkpoint: str) -> Report | None:
        """Every rank must call it. `path` is None if there is known to be no manifest."""
        with self._diagnostics.guard(Stage.EXCHANGE, "cannot verify the resumed weights"):
            transport = open_transport(current_world(), None, devices_of(self._model))
            text = together(transport, bytes, lambda _: self._read(path, checkpoint), senders=())
            if not text:
                return None
            saved = parse_manifest(json.loads(text), path or checkpoint)
            recorded = any(is_state(name) or saved.hyperparameters(name) for name in saved)
            optimizers = self._optimizers if recorded else None
            report = verify(self._model, saved, optimizer=optimizers, ignore=self._ignore)
            if self._is_rank_0 and report.status is Status.IN_SYNC and not report.warnings:
                self._diagnostics.once("resumed", headline(report), logging.INFO)
            return report
        return None

    def delete_orphans(self) -> None:
        """Deletes the manifests of checkpoints that the trainer has deleted."""
        for path, checkpoint in list(self._checkpoints.items()):
            if not os.path.lexists(checkpoint):
                del self._checkpoints[path]
                with self._diagnostics.guard(Stage.OUTPUT, "cannot delete an old manifest"):
                    Path(path).unlink(missing_ok=True)

    def _read(self, path: str | None, checkpoint: str) -> bytes:
        reason = "it was saved without a manifest"
        try:
            if path is not None:
                saved = Manifest.load(path)
                self._keep_with(path, checkpoint)
                return as_text(saved).encode()
        except CheckpointError as error:
            reason = str(error)
        text = f"the resume from {printable(checkpoint, 1000)} is NOT VERIFIED: {reason}"
        self._diagnostics.once("resumed", text)
        return b""

    def _keep_with(self, path: str, checkpoint: str) -> None:
        self.delete_orphans()
        if os.path.exists(checkpoint):  # One that is saved in the background may not be there yet.
            self._checkpoints[path] = checkpoint


@dataclass
class _Fit:
    """What lasts from the start of one fit to its end."""

    options: Options
    diagnostics: Diagnostics
    barrier: SaveBarrier
    hooked: bool
    steps: int
    """The trainer's count, when it was last seen."""
    callback_error: Exception | None = None
    """The last error that the user's own `on_divergence` raised."""
    manifests: ManifestFiles | None = None
    all_saving: bool = False
    """Every rank came to the last check."""


class TrainerSession:
    """Attaches when a fit starts, checks before each checkpoint, and detaches at the end."""

    def __init__(self, arguments: Mapping[str, Any], manifests: bool = False) -> None:
        """Raises for bad options now, before a job has queued for its GPUs."""
        self.monitors: list[Monitor] = []
        """The monitors of the present or last fit, one for each optimizer."""
        self._arguments = dict(arguments) if environment.disabled() else _validated(arguments)
        if not isinstance(manifests, bool):
            raise TypeError(f"ddpwatch: manifests must be True or False; got {manifests!r:.80}")
        self._manifests = manifests
        self._fit: _Fit | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the options, since the processes that a trainer spawns attach anew."""
        return TrainerSession, (self._arguments, self._manifests)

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
    ) -> None:
        """Attaches. Every rank must call it. `step` is the trainer's own count, here and below.

        `companions` are models that the trainer uses and does not train. `wrapped` is the model
        inside its wrappers, where the trainer has given it bare.
        """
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
        barrier = SaveBarrier(world, options.timeout)
        self._fit = fit = _Fit(options, diagnostics, barrier, bool(hookable), step)
        if self._manifests:
            whole = model if wrapped is None else wrapped
            fit.manifests = ManifestFiles(
                whole, hookable or optimizers, options.ignore, diagnostics
            )
        arguments = self._arguments | {"model": model}
        if options.start_step is None:
            arguments["start_step"] = step
        if callable(options.on_divergence):
            arguments["on_divergence"] = _noting_errors(options.on_divergence, fit)
        self.monitors = [
            Monitor(
                AttachSpec.from_arguments(
                    arguments | {"optimizer": optimizer}, others, companions=companions
                )
            )
            for optimizer, others in _split_by_optimizer(model, hookable)
        ]
        if companions and world.rank == 0:
            names = listed(list(companions), limit=8)
            diagnostics.once("companions", f"also watching the trainer's {names}", logging.INFO)

    def stepped(self, step: int) -> None:
        if (fit := self._fit) and not fit.hooked and step != fit.steps:
            fit.steps = step
            self.monitors[0].step()
        self.note_step(step)

    def check(self, step: int) -> None:
        """Checks weights that are about to be saved. Under "raise", all ranks raise together."""
        if (fit := self._fit) is None:
            return
        self.note_step(step)
        fit.all_saving = False
        try:
            if fit.barrier.all_arrive(step):
                fit.all_saving = True
                for monitor in self.monitors:
                    _check(monitor, raises=fit.options.raises)
                fit.barrier.clean_up()
            else:
                fit.diagnostics.once(
                    "alone",
                    f"the weights at the trainer's step {step} are saved unchecked: not every "
                    f"rank came to save them within timeout={fit.options.timeout:g}",
                )
        except Exception as error:
            if isinstance(error, DivergenceError) or error is fit.callback_error:
                raise
            fit.diagnostics.fault(Stage.EXCHANGE, error, "cannot check the weights before saving")

    @property
    def manifests(self) -> ManifestFiles | None:
        """The fit's manifests, if they are asked for and all ranks came to the last check."""
        return self._fit.manifests if self._fit and self._fit.all_saving else None

    def verify_resume(self, path: str | None, checkpoint: str) -> None:
        """Treats a difference from the manifest as a divergence. Every rank must call it."""
        if (fit := self._fit) is None or fit.manifests is None:
            return
        report = fit.manifests.verify(path, checkpoint)
        if report and report.status is Status.DIVERGED:
            if fit.options.raises:
                raise DivergenceError(report)
            if callable(fit.options.on_divergence):
                fit.options.on_divergence(report)

    def stop(self) -> None:
        fit, self._fit = self._fit, None
        if fit and fit.manifests:
            fit.manifests.delete_orphans()
        for monitor in self.monitors if fit else ():
            monitor.detach()

    def note_step(self, step: int) -> None:
        """Tells the monitors the trainer's count, which their reports then follow."""
        if self._fit and self._fit.options.start_step is None:
            for monitor in self.monitors:
                monitor._note_trainer_step(step)


def _validated(arguments: Mapping[str, Any]) -> dict[str, Any]:
    known = [*list(inspect.signature(attach).parameters)[2:], "manifests"]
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


def _check(monitor: Monitor, *, raises: bool) -> None:
    if not raises:
        monitor.check()
        return
    try:
        monitor.assert_synced()
    except DivergenceError as error:
        # An inconclusive check is logged, and no reason to lose a checkpoint.
        if error.report.status is Status.DIVERGED:
            raise


def _noting_errors(callback: Callable[[Report], object], fit: _Fit) -> Callable[[Report], object]:
    def call(report: Report) -> object:
        try:
            return callback(report)
        except Exception as error:
            fit.callback_error = error
            raise

    return call
