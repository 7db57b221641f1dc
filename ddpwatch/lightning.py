"""A callback for PyTorch Lightning. See docs/trainers.md."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ddpwatch.core.log import log
from ddpwatch.core.report import DivergenceError
from ddpwatch.monitor import Monitor
from ddpwatch.trainers import TrainerSession

__all__ = ["DDPWatchCallback"]

_HAS_MANIFEST = "ddpwatch_manifest"
"""A key of the checkpoint. Without it, a manifest beside it is that of an overwritten file."""


def _callback_base() -> type:
    """Lightning comes under two names, and each accepts only its own callbacks."""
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

    With `manifests`, it writes a manifest beside each checkpoint, and verifies it on resume.
    """

    def __init__(self, *, manifests: bool = False, **attach_options: Any) -> None:
        self._session = TrainerSession(attach_options, manifests)
        self._sanity_checked = self._resumes_with_manifest = False

    @property
    def monitors(self) -> list[Monitor]:
        """Those of the present or last fit: one for each optimizer."""
        return self._session.monitors

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _SaveGuard.remove(trainer.strategy)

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
        self._session.note(trainer.global_step)  # It counts the steps of all optimizers.

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._session.stepped(trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._session.check(trainer.global_step)  # For whatever the script saves after the fit.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        guard = _SaveGuard.remove(trainer.strategy)
        if guard and isinstance(exception, DivergenceError):
            guard.refuse()
        self._session.stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _SaveGuard.remove(trainer.strategy)
        self._session.stop()

    def _start(self, trainer: Any) -> None:
        self._session.start(trainer.strategy.model, trainer.optimizers, trainer.global_step)
        _SaveGuard.remove(trainer.strategy)
        if self._session.active:
            _SaveGuard(trainer, self._session)
        has_manifest, self._resumes_with_manifest = self._resumes_with_manifest, False
        if resumed := trainer.ckpt_path:
            self._session.verify_resume(_beside(resumed) if has_manifest else None, str(resumed))


def _beside(checkpoint: Any) -> str:
    """`last.ckpt` may be a link to another checkpoint."""
    path = os.fspath(checkpoint).rstrip("/")
    return f"{os.path.realpath(path) if os.path.islink(path) else path}.manifest.json"


class _SaveGuard:
    """Stands in for `Strategy.save_checkpoint`, since weights alone are saved without any hook."""

    def __init__(self, trainer: Any, session: TrainerSession) -> None:
        self._trainer, self._session = trainer, session
        self._save = trainer.strategy.save_checkpoint
        self._shadowed = "save_checkpoint" in vars(trainer.strategy)
        self._refusing = False
        trainer.strategy.save_checkpoint = self

    def __call__(self, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self._refusing and trainer.state.stage is not None:
            if trainer.is_global_zero:
                log.warning("ddpwatch: not writing %s, since the replicas differ", filepath)
            return None
        # SLURM's checkpoint is saved by a signal handler, wherever in its step each rank is.
        if os.path.basename(filepath).startswith("hpc_ckpt_"):
            return self._save(checkpoint, filepath, *args, **kwargs)
        self._session.check(trainer.global_step)
        if (manifests := self._session.manifests) is None:
            return self._save(checkpoint, filepath, *args, **kwargs)
        # Some strategies take the optimizers out of the dict as they save them.
        with_optimizer, checkpoint[_HAS_MANIFEST] = "optimizer_states" in checkpoint, True
        result = self._save(checkpoint, filepath, *args, **kwargs)
        manifests.write(_beside(filepath), os.fspath(filepath), with_optimizer=with_optimizer)
        return result

    def refuse(self) -> None:
        """Drops what callbacks save as the exception passes. Then the trainer clears its stage."""
        self._refusing = True
        self._trainer.strategy.save_checkpoint = self

    @classmethod
    def remove(cls, strategy: Any) -> "_SaveGuard | None":
        if not isinstance(guard := vars(strategy).get("save_checkpoint"), cls):
            return None
        del strategy.save_checkpoint
        if guard._shadowed:
            strategy.save_checkpoint = guard._save
        return guard
