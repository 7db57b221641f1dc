"""The faults that planted_faults.py plants, each with the step and the cause to be reported."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@dataclass
class Training:
    """What a fault may change."""

    model: DistributedDataParallel
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    chance: random.Random
    """It gives the same numbers on every rank."""
    checkpoint: dict[str, Any] = field(default_factory=dict)
    """From early in the job."""

    def save(self) -> None:
        states = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        self.checkpoint = copy.deepcopy(states)


Loss = Callable[[nn.Module], torch.Tensor]


def backward(training: Training, loss: Loss) -> None:
    loss(training.model).backward()


def step(training: Training) -> None:
    training.optimizer.step()


@dataclass(frozen=True)
class Fault:
    """It replaces the backward pass on all ranks, or the optimizer's step on one."""

    name: str
    cause: str
    step: Callable[[Training], object] = step
    backward: Callable[[Training, Loss], None] = backward
    steps: int = 1
    delay: int = 0
    """1 if it follows the update, so that the next step is the first bad one."""


def _with_setting(key: str, change: Callable[[Any], Any], groups: slice = slice(None)) -> Any:
    def changed_step(training: Training) -> None:
        chosen = training.optimizer.param_groups[groups]
        before = [group[key] for group in chosen]
        for group in chosen:
            group[key] = change(group[key])
        step(training)
        for group, value in zip(chosen, before, strict=True):
            group[key] = value

    return changed_step


def _before(change: Callable[[Training], object]) -> Callable[[Training], object]:
    return lambda training: (torch.no_grad()(change)(training), step(training))


def _after(change: Callable[[Training], object]) -> Callable[[Training], object]:
    return lambda training: (step(training), torch.no_grad()(change)(training))


def _each(change: Callable[[torch.Tensor], object]) -> Callable[[Training], object]:
    return lambda training: list(map(change, training.model.parameters()))


def _bypass(training: Training, loss: Loss) -> None:
    loss(training.model.module).backward()


def _no_sync(training: Training, loss: Loss) -> None:
    with training.model.no_sync():
        backward(training, loss)


def _second_loss(training: Training, loss: Loss) -> None:
    backward(training, loss)
    _bypass(training, loss)


def _autograd_grad(training: Training, loss: Loss) -> None:
    parameters = list(training.model.parameters())
    with training.model.no_sync():
        gradients = torch.autograd.grad(loss(training.model), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _clip_norm(training: Training) -> None:
    nn.utils.clip_grad_norm_(training.model.parameters(), 1e-2)


def _clip_value(training: Training) -> None:
    nn.utils.clip_grad_value_(training.model.parameters(), 1e-3)


def _load_state(training: Training) -> None:
    """Only the moments and the counts: the settings stay."""
    present = training.optimizer.state_dict()
    training.optimizer.load_state_dict(
        present | {"state": training.checkpoint["optimizer"]["state"]}
    )


def _zero_momentum(training: Training) -> None:
    for state in training.optimizer.state.values():
        state["exp_avg"].zero_()


def _noisy_update(training: Training) -> None:
    """As an optimizer does that rounds with a generator of its own."""

    def add_noise(*_: object) -> None:
        torch.no_grad()(_each(lambda p: p.add_(torch.randn_like(p), alpha=1e-5)))(training)

    handle = training.optimizer.register_step_post_hook(add_noise)
    training.optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    step(training)
    handle.remove()


def _any_matrix(training: Training) -> torch.Tensor:
    return training.chance.choice([p for p in training.model.parameters() if p.dim() == 2])


def _flip(training: Training) -> None:
    words = _any_matrix(training).view(-1).view(torch.int32)
    words[training.chance.randrange(len(words))] ^= 1 << 20


def _reset_layer(training: Training) -> None:
    layers = [each for each in training.model.modules() if isinstance(each, nn.Linear)]
    training.chance.choice(layers).reset_parameters()


def _faults(cause: str, delay: int = 0, **by_name: Any) -> list[Fault]:
    return [
        Fault(name.replace("_", " "), cause, each, delay=delay) for name, each in by_name.items()
    ]


FAULTS = [
    Fault(
        "learning rate, ten steps", "hyperparameters", _with_setting("lr", (0.5).__mul__), steps=10
    ),
    *_faults(
        "hyperparameters",
        learning_rate_of_one_group=_with_setting("lr", (2.0).__mul__, slice(1, 2)),
        weight_decay=_with_setting("weight_decay", (0.1).__add__),
        betas=_with_setting("betas", lambda betas: (0.8, betas[1])),
        scheduler_stepped_twice=_before(lambda training: training.scheduler.step()),
    ),
    Fault("wrapper bypassed", "gradients_not_reduced", backward=_bypass),
    Fault("no_sync() not left", "gradients_not_reduced", backward=_no_sync),
    Fault("second loss past the wrapper", "gradients_not_reduced", backward=_second_loss),
    Fault("autograd.grad", "gradients_not_reduced", backward=_autograd_grad),
    *_faults(
        "gradients_modified",
        clipped_by_norm=_before(_clip_norm),
        clipped_by_value=_before(_clip_value),
        gradient_noise=_before(_each(lambda p: p.grad.add_(torch.randn_like(p), alpha=1e-4))),
        gradients_dropped=_before(lambda training: training.optimizer.zero_grad()),
    ),
    *_faults(
        "written_outside_step",
        delay=1,
        weights_loaded=_after(lambda t: t.model.load_state_dict(t.checkpoint["model"])),
        weights_rounded_to_bf16=_after(_each(lambda p: p.copy_(p.bfloat16()))),
        weights_pruned=_after(_each(lambda p: p.mul_(p.abs() > 0.05))),
        any_one_layer_reset=_after(_reset_layer),
    ),
    *_faults("single_element", delay=1, any_one_bit_flipped=_after(_flip)),
    *_faults(
        "optimizer_state",
        state_cleared=_before(lambda training: training.optimizer.state.clear()),
        older_state_loaded=_before(_load_state),
        momentum_zeroed=_before(_zero_momentum),
    ),
    Fault("one step skipped", "skipped_step", lambda training: None),
    Fault("five steps skipped", "skipped_step", lambda training: None, steps=5),
    Fault("one step made twice", "skipped_step", _after(step), delay=1),
    Fault("noise in one update", "optimizer_update", _noisy_update),
]
