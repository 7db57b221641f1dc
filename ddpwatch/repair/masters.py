"""Keeps the next step from undoing a repair, where an optimizer has its own copy of the weights."""

import torch
from torch import nn

from ddpwatch.compat.optimizers import Named, OptimizerView, trainers_of
from ddpwatch.compat.stacks import adapter_of

_CHUNK = 1 << 24


def optimizers_to_repair(watched: Named, model: object) -> OptimizerView:
    """Raises RuntimeError, before anything is copied, if master weights are out of reach."""
    if not watched and isinstance(model, nn.Module):
        found = trainers_of(model)
        if len(found) > 1:
            raise _refusal("several optimizers train this model; pass them to attach()")
        watched = {"": found[0].optimizer} if found else {}
    view = OptimizerView(watched)
    if view.obstacles:
        raise _refusal(view.obstacles[0])
    for adapter in filter(None, map(adapter_of, watched.values())):
        if setting := adapter.hidden_masters():
            raise _refusal(f"it does not support {setting}")
    return view


def update_masters(optimizers: OptimizerView) -> None:
    """Only the elements that no longer round to their weights, so the rest keep their low bits."""
    for master in optimizers.masters.values():
        if master.weights and master.tensor.numel():
            own, weights = master.tensor.detach().view(-1), master.weights().view(-1)
            for part, new in zip(own.split(_CHUNK), weights.split(_CHUNK), strict=True):
                new = new.to(part.device)
                part.copy_(torch.where(part.to(new.dtype) == new, part, new))


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"ddpwatch: resync() cannot reach the optimizer's master weights: {reason}. The next step "
        "would undo a repair, so nothing was changed. Restart from a checkpoint"
    )
