"""Sends tensors from one rank of a replica group to the rest."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.core.ranks import Ranks
from ddpwatch.transport.collectives import as_bytes, as_tensor, device_for

_CHUNK = 64 << 20


class GroupBroadcast:
    def __init__(
        self, rank: int, ranks: Ranks, source: int, devices: Iterable[torch.device]
    ) -> None:
        self.sending = rank == source
        self._rank, self._source = rank, source
        self._order = [source, *(other for other in ranks if other != source)]
        # Making a group would take every rank of the job, and outlast the repair.
        self._group = internals.existing_group(ranks)
        device = device_for(self._group or internals.default_group(), devices)
        if device is None:
            raise RuntimeError(
                "ddpwatch: resync() needs the model on a device that the group serves"
            )
        self._device = device

    def data(self, data: bytes) -> bytes:
        size = torch.tensor([len(data)], device=self._device)
        self._mesh_placement(size)
        tensor = as_tensor(data if self.sending else b"", int(size), self._device)
        self._mesh_placement(tensor)
        return as_bytes(tensor)[: int(size)]

    def tensor(self, tensor: Tensor) -> None:
        """In place, and as bytes, since backends do not take every dtype."""
        target = tensor.detach()
        dense = target.resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        for start in range(0, len(flat), _CHUNK):
            chunk = flat[start : start + _CHUNK]
            staged = chunk.to(self._device)
            self._mesh_placement(staged)
            if staged is not chunk and not self.sending:
                chunk.copy_(staged)
        if dense is not target and not self.sending:
            for axis, stride in enumerate(target.stride()):
                if stride == 0 and target.numel():  # It was expanded along this axis.
                    target, dense = target.narrow(axis, 0, 1), dense.narrow(axis, 0, 1)
            target.copy_(dense)

    def _mesh_placement(self, tensor: Tensor) -> None:
        if self._group is not None:
            dist.broadcast(tensor, self._source, self._group)
            return
        place = self._order.index(self._rank)  # Down a binary tree.
        if place:
            dist.recv(tensor, self._order[(place - 1) // 2])
        for child in self._order[2 * place + 1 : 2 * place + 3]:
            dist.send(tensor, child)
