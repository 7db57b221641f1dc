"""A callback for PyTorch Lightning. See docs/trainers.md."""

import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

from ddpwatch.compat.method_hooks import MethodWrapper
from ddpwatch.core.log import log
from ddpwatch.core.report import DivergenceError
from ddpwatch.monitor import Monitor
from ddpwatch.outputs.trainer_log import TEXT_KEY, Logger, Loggers, as_markdown, is_a, wandb_logger
from ddpwatch.trainers import TrainerSession

__all__ = ["DDPWatchCallback"]

_HAS_MANIFEST = "ddpwatch_manifest"
"""A key of the checkpoint. Without it, a manifest beside it is that of an overwritten file."""


def _callback_base() -> type:
    """Returns a base class for both of Lightning's packages. Each accepts only its own."""
    bases, failure = [], None
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            bases.append(importlib.import_module(name).Callback)
        except Exception as error:  # The one that the job does not use may be broken.
            failure = failure or error
    if not bases:
        hint = "ddpwatch.lightning needs Lightning: pip install 'ddpwatch[lightning]'"
        raise ImportError(hint) from failure
    return type("Callback", tuple(dict.fromkeys(bases)), {})


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = _callback_base()


class DDPWatchCallback(_Callback):
    """Watches each `Trainer.fit`, and checks before each checkpoint. Takes `attach`'s options.

    Unless `manifests` is False, it writes a manifest beside each one, and verifies it on resume.
    Unless `loggers` is False, it sends a few metrics to the trainer's.
    """

    def __init__(
        self, *, manifests: bool = True, loggers: bool = True, **attach_options: Any
    ) -> None:
        self._session = TrainerSession(attach_options, manifests, loggers)
        self._sanity_checked = self._resumes_with_manifest = False

    @property
    def monitors(self) -> list[Monitor]:
        """The monitors of the present or last fit, one for each optimizer."""
        return self._session.monitors

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _remove_hook(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._resumes_with_manifest = _HAS_MANIFEST in checkpoint

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        # The weights are restored by now, and no forward pass has yet filled a rank's caches.
        self._start(trainer)
        self._sanity_checked = True

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not (self._sanity_checked and self._session.active):
            self._start(trainer)
        self._sanity_checked = False

    def on_before_optimizer_step(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._session.note_step(trainer.global_step)  # It counts the steps of all optimizers.

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._session.stepped(trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._session.check(trainer.global_step)  # For whatever the script saves after the fit.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        hook = _SaveHook.find(trainer.strategy, "save_checkpoint")
        if hook and isinstance(exception, DivergenceError):
            hook.refusing = True
        elif hook:
            hook.remove()
        self._session.stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _remove_hook(trainer)
        self._session.stop()

    def _start(self, trainer: Any) -> None:
        model, loggers = trainer.strategy.model, _loggers_of(trainer)
        self._session.start(model, trainer.optimizers, trainer.global_step, loggers=loggers)
        _remove_hook(trainer)
        if self._session.active:
            hook = _SaveHook.of(trainer.strategy, "save_checkpoint")
            hook.trainer, hook.session = trainer, self._session
        has_manifest, self._resumes_with_manifest = self._resumes_with_manifest, False
        if resumed := trainer.ckpt_path:
            self._session.verify_resume(str(resumed), has_manifest=has_manifest)


class _SaveHook(MethodWrapper):
    """Checks within `Strategy.save_checkpoint`, since weights alone are saved without any hook."""

    trainer: Any
    session: TrainerSession
    refusing = False
    """It drops what callbacks save as an exception passes, until the trainer clears its stage."""

    def call(self, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        save = functools.partial(self.original(), checkpoint, filepath, *args, **kwargs)
        if not self.active:
            return save()
        if self.refusing and self.trainer.state.stage is not None:
            if self.trainer.is_global_zero:
                log.warning("ddpwatch: not writing %s, since the job has a fault", filepath)
            return None
        # SLURM's checkpoint is saved by a signal handler, wherever in its step each rank is.
        if os.path.basename(filepath).startswith("hpc_ckpt_"):
            return save()
        self.session.check(self.trainer.global_step)
        if (guard := self.session.guard) is None:
            return save()
        # Some strategies take the optimizers out of the dict as they save them.
        with_optimizer, checkpoint[_HAS_MANIFEST] = "optimizer_states" in checkpoint, True
        with guard.saving(os.fspath(filepath), optimizer=with_optimizer, beside=True):
            return save()


def _loggers_of(trainer: Any) -> Loggers:
    """Lightning logs by batches, while `global_step` counts the steps of every optimizer."""
    each = list(map(_logger, trainer.loggers))
    return Loggers(each, lambda: trainer.fit_loop.epoch_loop._batches_that_stepped)


def _logger(logger: Any) -> Logger:
    def metrics(values: dict[str, float], step: int) -> None:
        logger.log_metrics(metrics=values, step=step)
        logger.save()

    def text(message: str, step: int) -> None:
        logger.experiment.add_text(TEXT_KEY, as_markdown(message), step)

    if is_a(logger, "WandbLogger"):
        return wandb_logger(lambda: logger.experiment, "", "trainer/global_step")
    return Logger(
        type(logger).__name__, metrics, text if is_a(logger, "TensorBoardLogger") else None
    )


def _remove_hook(trainer: Any) -> None:
    if hook := _SaveHook.find(trainer.strategy, "save_checkpoint"):
        hook.remove()
