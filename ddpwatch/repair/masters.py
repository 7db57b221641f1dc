"""Keeps the next step from undoing a repair, where an optimizer has its own copy of the weights."""

import torch
from torch import nn

from ddpwatch.compat.optimizers import Named, OptimizerView, trainers_of
from ddpwatch.compat.stacks import adapter_of
from ddpwatch.compat.world import devices_of
from ddpwatch.core.context import World
from ddpwatch.core.text import printable
from ddpwatch.transport.collectives import open_transport

_CHUNK = 1 << 24


def optimizers_to_repair(world: World, watched: Named, model: object) -> OptimizerView:
    """A collective. Every rank raises RuntimeError if any cannot reach its master weights."""
    found = trainers_of(model) if not watched and isinstance(model, nn.Module) else []
    watched = {"": found[0].optimizer} if found else watched
    view = OptimizerView(watched)
    obstacles = view.obstacles + ["several optimizers train the model"] * (len(found) > 1)
    for adapter in () if obstacles else filter(None, map(adapter_of, watched.values())):
        if setting := adapter.hidden_masters():
            obstacles.append(f"it does not support {setting}")
    transport = open_transport(world, None, devices_of(model))
    reasons = transport.gather("".join(obstacles[:1]).encode())
    if reason := transport.broadcast(max(reasons, default=b""), transport.root):
        raise RuntimeError(
            "ddpwatch: resync() cannot reach the optimizer's master weights: "
            f"{printable(reason.decode(errors='replace'))}. The next step would undo a repair, so "
            "nothing was changed. Restart from a checkpoint"
        )
    return view


def update_masters(optimizers: OptimizerView) -> None:
    """Only the elements that no longer round to their weights, so the rest keep their low bits."""
    for master in optimizers.masters.values():
        if master.weights and master.tensor.numel():
            pieces = [
                chunk for each in master.weights() for chunk in each.reshape(-1).split(_CHUNK)
            ]
            parts = master.tensor.detach().view(-1).split([piece.numel() for piece in pieces])
            for part, piece in zip(parts, pieces, strict=True):
                new = piece.to(part.device)
                part.copy_(torch.where(part.to(new.dtype) == new, part, new))
