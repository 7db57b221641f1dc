"""A callback for Hugging Face's Trainer. See docs/trainers.md."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ddpwatch.monitor import Monitor
from ddpwatch.trainers import TrainerSession
from ddpwatch.trainers.companions import companions_of

__all__ = ["DDPWatchCallback"]

_MANIFEST = "ddpwatch-manifest.json"

if TYPE_CHECKING:
    TrainerCallback = object
else:
    try:
        from transformers import TrainerCallback
    except ImportError as error:
        hint = "ddpwatch.transformers needs Transformers: pip install 'ddpwatch[transformers]'"
        raise ImportError(hint) from error


class DDPWatchCallback(TrainerCallback):
    """Watches each `Trainer.train`, and checks before each checkpoint. Takes `attach`'s options.

    List it after any callback that sets `control.should_save`. With `manifests`, it writes a
    manifest into each checkpoint's folder, and verifies it on resume.
    """

    def __init__(self, *, manifests: bool = False, **attach_options: Any) -> None:
        self._session = TrainerSession(attach_options, manifests)
        self._checked_step: int | None = None

    @property
    def monitors(self) -> list[Monitor]:
        """That of the present or last training, in a list as for Lightning."""
        return self._session.monitors

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, call = kwargs["model"], _call_of_trainer(state)
        trainer = call.get("self")
        companions, wrapped = companions_of(trainer, model), getattr(trainer, "model_wrapped", None)
        self._session.start(model, [kwargs["optimizer"]], state.global_step, companions, wrapped)
        self._checked_step = None
        if isinstance(resumed := call.get("resume_from_checkpoint"), str | os.PathLike):
            with self._stopping():
                self._session.verify_resume(os.path.join(resumed, _MANIFEST), os.fspath(resumed))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.stepped(state.global_step)
        if control.should_save:
            self._check(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            self._check(state)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Whether this is the best model so far is decided after the callbacks have run.
        if control.should_save or args.save_strategy == "best":
            self._check(state)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._check(state)  # If a later callback asked for the checkpoint, no check has run yet.
        if manifests := self._session.manifests:
            call = _call_of_trainer(state)
            run = (
                call["self"]._get_output_dir(call["trial"])
                if call.get("trial")
                else args.output_dir
            )
            folder = os.path.join(run, f"checkpoint-{state.global_step}")
            path = os.path.join(folder, _MANIFEST)
            manifests.write(path, folder, with_optimizer=not args.save_only_model)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end:
            self._checked_step = None
        self._check(state)  # For the `save_model()` that usually follows.
        self._session.stop()

    def _check(self, state: Any) -> None:
        # Once for each step: rank 0 may still be writing when the others come to the next event.
        if self._checked_step != state.global_step:
            self._checked_step = state.global_step
            with self._stopping():
                self._session.check(state.global_step)

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._session.stop()  # The Trainer tells no callback of an exception.
            raise


def _call_of_trainer(state: Any) -> dict[str, Any]:
    """The variables of the trainer's method that is calling. A callback gets only its state."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        if "callback_handler" in attributes and attributes.get("state") is state:
            return dict(frame.f_locals)
    return {}
