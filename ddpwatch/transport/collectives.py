"""Gathers and broadcasts among the ranks of a group, over the group itself or over the store."""

import os
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Ranks, ranks_of
from ddpwatch.transport.store import StoreClient, agree_on_prefix

_CPU = torch.device("cpu")
_CHUNK = 64 << 20
_own_groups: MutableMapping[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


class CollectiveTransport(Protocol):
    """A gather and a broadcast of bytes."""

    rank: int
    """This process's global rank."""
    root: int
    ranks: Ranks

    def gather(self, data: bytes, to: int | None = None) -> list[bytes]:
        """Returns every rank's bytes on the rank `to`, by default the root. Others may get none."""

    def broadcast(self, data: bytes, source: int) -> bytes:
        """Returns the bytes of rank `source` on every rank."""


def open_transport(
    world: World, group: dist.ProcessGroup | None, devices: Iterable[torch.device]
) -> CollectiveTransport:
    """Returns the transport that suits every rank. It is a collective if the group lacks gloo.

    `devices` are those of this rank's tensors. They may differ in kind from rank to rank, and
    ranks that chose different transports would wait for each other, so none chooses by itself.
    """
    if world.size == 1:
        return _SingleRank()
    group = group or internals.default_group()
    if "cpu" in _backends(group):
        return _OverGroup(world, group, _CPU)
    store, device = _OverStore(world, group), device_for(group, devices)
    # NCCL also refuses two ranks on one GPU, as after a `torch.load` without `map_location`.
    device_names = store.gather(b"" if device is None else _device_name(world, device).encode())
    usable = all(device_names) and len(set(device_names)) == len(device_names)
    if store.broadcast(bytes([usable]), store.root)[0] and device is not None:
        return _OverGroup(world, group, device)
    return store


def own_group() -> dist.ProcessGroup | None:
    """A collective. Returns a gloo group of all ranks, unless the job's default group lacks gloo.

    An asynchronous save makes gloo collectives on the default group from another thread. Ranks
    could make ours and those in different orders.
    """
    if "cpu" not in _backends(default := internals.default_group()):
        return None
    if default not in _own_groups:
        _own_groups[default] = dist.new_group(backend="gloo")
    return _own_groups[default]


def device_for(group: dist.ProcessGroup, devices: Iterable[torch.device]) -> torch.device | None:
    """Returns a device on which the group's collectives work, or None.

    It is never simply the current CUDA device: many scripts do not set that, and NCCL would hang.
    """
    backends = _backends(group)
    for device in (group.bound_device_id, *devices):  # A bound group refuses any other device.
        if device is not None and device != _CPU and backends.get(device.type, "gloo") != "gloo":
            return device
    return _CPU if "cpu" in backends else None


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _device_name(world: World, device: torch.device) -> str:
    """Names a device in the whole job. Under CUDA_VISIBLE_DEVICES, each rank's is `cuda:0`.

    A GPU that has failed gets no name, since its rank could take part in no collective.
    """
    if device.type == "cuda":
        try:
            fingerprints.wait_for_devices([device])
        except fingerprints.DeviceError:
            return ""
        host = os.environ.get("NCCL_HOSTID") or world.host  # As NCCL tells hosts apart.
        return f"{host}/{torch.cuda.get_device_properties(device).uuid}"
    return f"{world.host}/{device}"


class _SingleRank:
    """The transport of a job that has one process."""

    rank = root = 0
    ranks = ranks_of([0])

    def gather(self, data: bytes, to: int | None = None) -> list[bytes]:
        return [data]

    def broadcast(self, data: bytes, source: int) -> bytes:
        return data


class _OverGroup:
    """The transport that uses the process group's own collectives."""

    def __init__(self, world: World, group: dist.ProcessGroup, device: torch.device) -> None:
        self.ranks = ranks_of(dist.get_process_group_ranks(group))
        self.rank, self.root = world.rank, self.ranks[0]
        self._group, self._device = group, device

    def gather(self, data: bytes, to: int | None = None) -> list[bytes]:
        sizes = self._all_gather(torch.tensor([len(data)], device=self._device)).flatten().tolist()
        rows = self._all_gather(_as_tensor(data, max(sizes), self._device))
        if to not in (None, self.rank):
            return []
        return [_as_bytes(row)[:size] for row, size in zip(rows.cpu(), sizes, strict=True)]

    def broadcast(self, data: bytes, source: int) -> bytes:
        broadcast = GroupBroadcast(self.rank, self.ranks, source, self._device, self._group)
        return broadcast.data(data)

    def _all_gather(self, tensor: Tensor) -> Tensor:
        rows = tensor.new_empty(self._group.size(), len(tensor))
        dist.all_gather(list(rows), tensor, self._group)
        return rows


class _OverStore:
    """The transport of a group with only NCCL, if some rank lacks a working GPU of its own."""

    def __init__(self, world: World, group: dist.ProcessGroup) -> None:
        self.ranks = ranks_of(dist.get_process_group_ranks(group))
        self.rank, self.root = world.rank, self.ranks[0]
        self._store = internals.default_store()
        self._client = StoreClient(lambda: self._store)
        self._calls = 0
        self._prefix = agree_on_prefix(self._store, group.group_name, self.rank, self.ranks)

    def gather(self, data: bytes, to: int | None = None) -> list[bytes]:
        self._calls += 1
        self._put(self.rank, data)
        receives = self.rank == (self.root if to is None else to)
        return [self._get(rank, 1) for rank in self.ranks] if receives else []

    def broadcast(self, data: bytes, source: int) -> bytes:
        self._calls += 1
        if self.rank == source:
            self._put(source, data)
        return self._get(source, len(self.ranks))

    def _put(self, rank: int, data: bytes) -> None:
        key = f"{self._prefix}/{self._calls}/{rank}"
        self._client.put(key, b"%d" % self._client.put_parts(key, data))

    def _get(self, rank: int, readers: int) -> bytes:
        key = f"{self._prefix}/{self._calls}/{rank}"
        parts = [f"{key}/{part}" for part in range(int(self._store.get(key)))]
        data = b"".join(map(self._store.get, parts))
        if self._store.add(f"{key}/read", 1) == readers:
            for each in (key, f"{key}/read", *parts):
                self._client.delete(each)
        return data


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
        """Returns the source's bytes."""
        size = torch.tensor([len(data)], device=self._device)
        self._send(size)
        tensor = _as_tensor(data if self.sending else b"", int(size), self._device)
        self._send(tensor)
        return _as_bytes(tensor)[: int(size)]

    def tensor(self, tensor: Tensor) -> None:
        """Overwrites the tensor in place. It goes as bytes, since backends lack some dtypes."""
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

    def discard(self, nbytes: int) -> None:
        """Takes the place of `tensor` on a receiver that has nowhere to put the values."""
        for start in range(0, nbytes, _CHUNK):
            size = min(_CHUNK, nbytes - start)
            self._send(torch.empty(size, dtype=torch.uint8, device=self._device))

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


def _as_tensor(data: bytes, size: int, device: torch.device) -> Tensor:
    padded = bytearray(data.ljust(max(size, 1), b"\0"))
    return torch.frombuffer(padded, dtype=torch.uint8).to(device)


def _as_bytes(tensor: Tensor) -> bytes:
    buffer = bytearray(tensor.numel())
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(tensor)
    return bytes(buffer)
