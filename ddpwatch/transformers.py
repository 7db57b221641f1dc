"""A callback for Hugging Face's Trainer. See docs/trainers.md."""

import sys
import traceback
from typing import TYPE_CHECKING, Any

from ddpwatch.monitor import Monitor
from ddpwatch.trainers import TrainerSession
from ddpwatch.trainers.companions import companions_of

__all__ = ["DDPWatchCallback"]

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

    List it after any callback that sets `control.should_save`.
    """

    def __init__(self, **attach_options: Any) -> None:
        self._session = TrainerSession(attach_options)
        self._checked_step: int | None = None

    @property
    def monitors(self) -> list[Monitor]:
        """That of the present or last training, in a list as for Lightning."""
        return self._session.monitors

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = kwargs["model"]
        companions = companions_of(_calling_trainer(state), model)
        self._session.start(model, [kwargs["optimizer"]], state.global_step, companions)
        self._checked_step = None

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

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end:
            self._checked_step = None
        self._check(state)  # For the `save_model()` that usually follows.
        self._session.stop()

    def _check(self, state: Any) -> None:
        # Once for each step: rank 0 may still be writing when the others come to the next event.
        if self._checked_step != state.global_step:
            self._checked_step = state.global_step
            try:
                self._session.check(state.global_step)
            except BaseException:
                self._session.stop()  # The Trainer tells no callback of an exception.
                raise


def _calling_trainer(state: Any) -> object:
    """A callback is given the trainer's state, but not the trainer."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    trainers = (each for each in owners if "callback_handler" in getattr(each, "__dict__", ()))
    return next((each for each in trainers if vars(each).get("state") is state), None)
