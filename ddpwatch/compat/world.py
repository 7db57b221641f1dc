"""This process's place in the job."""

import socket
from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    host: str
    initialized: bool = True


def current_world() -> World:
    if dist.is_available() and dist.is_initialized():
        return World(dist.get_rank(), dist.get_world_size(), socket.gethostname())
    return World(0, 1, socket.gethostname(), initialized=False)
