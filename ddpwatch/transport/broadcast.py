"""Sends bytes or tensors from one rank of a group to the rest."""

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch.core.ranks import Ranks

_CHUNK = 64 << 20


def as_tensor(data: bytes, size: int, device: torch.device) -> Tensor:
    padded = bytearray(data.ljust(max(size, 1), b"\0"))
    return torch.frombuffer(padded, dtype=torch.uint8).to(device)


def as_bytes(tensor: Tensor) -> bytes:
    buffer = bytearray(tensor.numel())
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(tensor)
    return bytes(buffer)


class GroupBroadcast:
    """Sends bytes and tensors from `source` to the other `ranks`, all of which make each call.

    Without a process group of exactly these ranks it uses `send` and `recv`.
    """

    def __init__(
        self,
        rank: int,
        ranks: Ranks,
        source: int,
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.sending = rank == source
        self._rank, self._ranks, self._source = rank, ranks, source
        self._device, self._group = device, group

    def data(self, data: bytes) -> bytes:
        size = torch.tensor([len(data)], device=self._device)
        self._send(size)
        tensor = as_tensor(data if self.sending else b"", int(size), self._device)
        self._send(tensor)
        return as_bytes(tensor)[: int(size)]

    def tensor(self, tensor: Tensor) -> None:
        """In place, and as bytes, since backends do not take every dtype."""
        target = tensor.detach()
        dense = target.resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        for start in range(0, len(flat), _CHUNK):
            chunk = flat[start : start + _CHUNK]
            staged = chunk.to(self._device)
            self._send(staged)
            if staged is not chunk and not self.sending:
                chunk.copy_(staged)
        if dense is not target and not self.sending:
            for axis, stride in enumerate(target.stride()):
                if stride == 0 and target.numel():  # It was expanded along this axis.
                    target, dense = target.narrow(axis, 0, 1), dense.narrow(axis, 0, 1)
            target.copy_(dense)

    def _send(self, tensor: Tensor) -> None:
        if self._group is not None:
            dist.broadcast(tensor, self._source, self._group)
            return
        order = [self._source, *(rank for rank in self._ranks if rank != self._source)]
        place = order.index(self._rank)  # Down a binary tree.
        if place:
            dist.recv(tensor, order[(place - 1) // 2])
        for child in order[2 * place + 1 : 2 * place + 3]:
            dist.send(tensor, child)
