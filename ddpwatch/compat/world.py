"""This process's rank, and the devices that its model is on."""

import socket
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch.compat import internals
from ddpwatch.compat.heap import instances
from ddpwatch.core.context import World


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def current_world() -> World:
    if has_process_group():
        return World(dist.get_rank(), dist.get_world_size(), socket.gethostname())
    return World(0, 1, socket.gethostname(), initialized=False)


def with_device(world: World, subject: object) -> World:
    """Adds the device that computes with the subject."""
    device = computing_device(devices_of(subject))
    return replace(world, device=str(device), uuid=uuid_of(device))


def computing_device(devices: Iterable[torch.device]) -> torch.device:
    """Takes the devices of a model's tensors."""
    if found := next((each for each in devices if each.type not in ("cpu", "meta")), None):
        return found
    if internals.has_cuda_context():  # The weights are offloaded to the host.
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def uuid_of(device: torch.device) -> str | None:
    """Returns a GPU's UUID as nvidia-smi writes it."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def members_of(group: dist.ProcessGroup | None) -> Collection[int]:
    return set(dist.get_process_group_ranks(group)) if group else range(current_world().size)


def under_torchft() -> bool:
    """Whether torchft runs this world as one of several that train the same model."""
    manager = internals.loaded_class("torchft.manager", "Manager")
    return bool(manager and instances(*manager))


def devices_of(subject: object) -> list[torch.device]:
    """Returns the devices of a module's or a mapping's tensors, and none for any other object."""
    values: Iterable[object] = subject.values() if isinstance(subject, Mapping) else ()
    if isinstance(subject, nn.Module):
        values = (tensor for _, tensor in internals.named_tensors(subject))
    return list(dict.fromkeys(value.device for value in values if isinstance(value, Tensor)))
