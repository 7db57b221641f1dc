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
    """Adds the device that computes with the subject. A GPU's UUID is written as nvidia-smi's."""
    found = [device for device in devices_of(subject) if device.type not in ("cpu", "meta")]
    if not found and torch.cuda.is_initialized():  # The weights are offloaded to the host.
        found = [torch.device("cuda", torch.cuda.current_device())]
    if not found:
        return world
    if found[0].type != "cuda":
        return replace(world, device=str(found[0]))
    uuid = torch.cuda.get_device_properties(found[0]).uuid
    return replace(world, device=str(found[0]), uuid=f"GPU-{uuid}")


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
