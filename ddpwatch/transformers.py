"""A callback for Hugging Face's Trainer. See docs/trainers.md."""

import contextlib
import copy
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import MethodWrapper
from ddpwatch.monitor import Monitor
from ddpwatch.outputs.trainer_log import TEXT_KEY, Logger, Loggers, as_markdown, is_a, wandb_logger
from ddpwatch.trainers import TrainerSession

__all__ = ["DDPWatchCallback"]

_COMPANIONS = ("ref_model", "reward_model", "reward_funcs", "teacher_model", "teacher_models")
"""The attributes in which TRL's trainers keep the other models that their loss depends on."""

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

    List it after any callback that sets `control.should_save`. Unless `manifests` is False, it
    writes a manifest into each checkpoint's folder, and verifies it on resume. Unless `loggers` is
    False, it sends a few metrics to those that `report_to` names.
    """

    def __init__(
        self, *, manifests: bool = True, loggers: bool = True, **attach_options: Any
    ) -> None:
        self._session = TrainerSession(attach_options, manifests, loggers)
        self._checked_step: int | None = None

    @property
    def monitors(self) -> list[Monitor]:
        """The monitor of the present or last training, in a list as for Lightning."""
        return self._session.monitors

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, call = kwargs["model"], _trainer_variables(state)
        trainer = call.get("self")
        companions = _companions_of(trainer, model)
        wrapped, loggers = getattr(trainer, "model_wrapped", None), None
        if trainer:
            loggers = _loggers_of(trainer.callback_handler, args, state, control, model)
        optimizers = [kwargs["optimizer"]]
        self._session.start(model, optimizers, state.global_step, companions, wrapped, loggers)
        if trainer and self._session.active:
            _EndHook.of(trainer.callback_handler, "on_train_end").handler = trainer.callback_handler
        self._checked_step = None
        if isinstance(resumed := call.get("resume_from_checkpoint"), str | os.PathLike):
            with self._stop_on_error():
                self._session.verify_resume(os.fspath(resumed))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.stepped(state.global_step)
        if control.should_save:
            self._check(args, state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            self._check(args, state)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Whether this is the best model so far is decided after the callbacks have run.
        if control.should_save or args.save_strategy == "best":
            self._check(args, state)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # If a later callback asked for the checkpoint, no check has run yet.
        self._check(args, state)
        if guard := self._session.guard:
            with self._stop_on_error():
                guard.finish(_folder(args, state), {}, optimizer=not args.save_only_model)
        else:
            self._session.forget(_folder(args, state))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._check_last(args, state)
        self._session.stop()

    def _check_last(self, args: Any, state: Any) -> None:
        if args.load_best_model_at_end:
            self._checked_step = None
        self._check(args, state, saving=False)  # For the `save_model()` that usually follows.
        self._session.close_log()

    def _check(self, args: Any, state: Any, *, saving: bool = True) -> None:
        # Once for each step: rank 0 may still be writing when the others come to the next event.
        if self._checked_step != state.global_step:
            self._checked_step = state.global_step
            with self._stop_on_error():
                self._session.check(state.global_step)
            if saving and (guard := self._session.guard):
                guard.begin(_folder(args, state))

    @contextlib.contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._session.stop()  # The Trainer tells no callback of an exception.
            raise


class _EndHook(MethodWrapper):
    """Checks before any callback's `on_train_end`, in which the loggers close."""

    handler: Any

    def call(self, args: Any, state: Any, *more: Any, **kwargs: Any) -> Any:
        callbacks = self.handler.callbacks if self.active else ()
        self.remove()
        for each in callbacks:
            if isinstance(each, DDPWatchCallback):
                each._check_last(args, state)
        return self.original()(args, state, *more, **kwargs)


def _folder(args: Any, state: Any) -> str:
    """Returns the folder of this step's checkpoint. Each trial of a search has its own."""
    call = _trainer_variables(state)
    run = call["self"]._get_output_dir(call["trial"]) if call.get("trial") else args.output_dir
    return os.path.join(run, f"checkpoint-{state.global_step}")


def _trainer_variables(state: Any) -> dict[str, Any]:
    """Returns the variables of the trainer's calling method. A callback gets only its state."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        if "callback_handler" in attributes and attributes.get("state") is state:
            return dict(frame.f_locals)
    return {}


def _loggers_of(handler: Any, args: Any, state: Any, control: Any, model: nn.Module) -> Loggers:
    """Returns the callbacks that `report_to` can name.

    `Trainer.log` would also add to `log_history`, print, and cancel this step's log of the loss.
    """

    def logger(callback: Any, integration: Any) -> Logger:
        def log(logs: Mapping[str, object], step: int) -> None:
            at_step = copy.copy(state)
            at_step.global_step = step
            # Only rank 0 is here, and a subclass's `on_log` may start a collective.
            integration.on_log(callback, args, at_step, control, model=model, logs=logs)

        name = type(callback).__name__
        if is_a(callback, "TensorBoardCallback"):
            return Logger(name, log, lambda text, step: log({TEXT_KEY: as_markdown(text)}, step))
        if is_a(callback, "WandbCallback"):
            return wandb_logger(lambda: callback._wandb.run, "train/", "train/global_step")
        if is_a(callback, "DVCLiveCallback"):  # Its `on_log` would shift the script's steps.
            return Logger(
                name, lambda logs, _: [callback.live.log_metric(*e) for e in logs.items()]
            )
        return Logger(name, log)

    each = [logger(e, base) for e in handler.callbacks if (base := _integration_of(e))]
    return Loggers(each, lambda: state.global_step)


def _integration_of(callback: object) -> type | None:
    bases = type(callback).__mro__
    return next((e for e in bases if e.__module__.startswith("transformers.integrations.")), None)


def _companions_of(trainer: object, model: nn.Module) -> dict[str, nn.Module]:
    """Returns the trainer's other models, each named by its attribute and its place in that."""
    seen, found = {id(module) for _, module in internals.named_modules(model)}, {}
    for name, module in _companion_modules(getattr(trainer, "__dict__", {})):
        if id(module) not in seen and name not in internals.registries(model)[2]:
            seen.add(id(module))
            found[name] = module
    return found


def _companion_modules(attributes: Mapping[str, object]) -> Iterator[tuple[str, nn.Module]]:
    for name in _COMPANIONS:
        value = attributes.get(name)
        items = enumerate(value) if isinstance(value, list | tuple) else [("", value)]
        for key, each in value.items() if isinstance(value, Mapping) else items:
            if isinstance(each, nn.Module):  # A reward may also be a plain function.
                yield f"{name}_{key}".removesuffix("_").replace(".", "_"), each
