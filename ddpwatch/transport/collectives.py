"""Bytes between the ranks of a group, for calls that all of them make at one place."""

import os
from collections.abc import Iterable
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.core.context import World
from ddpwatch.core.ranks import Ranks, ranks_of
from ddpwatch.transport.broadcast import GroupBroadcast, as_bytes, as_tensor
from ddpwatch.transport.rendezvous import agree_on_prefix
from ddpwatch.transport.store import StoreClient

_CPU = torch.device("cpu")


class CollectiveTransport(Protocol):
    """A gather and a broadcast of bytes."""

    rank: int
    """This one's, in the whole job."""
    root: int
    ranks: Ranks

    def gather(self, data: bytes, to: int | None = None) -> list[bytes]:
        """What each rank gave, on the rank `to` at least. By default, that is the root."""

    def broadcast(self, data: bytes, source: int) -> bytes: ...


def open_transport(
    world: World, group: dist.ProcessGroup | None, devices: Iterable[torch.device]
) -> CollectiveTransport:
    """`devices` are those of this rank's tensors. They may differ in kind from rank to rank.

    Ranks that took different ways would wait for each other, so none chooses by itself.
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


def device_for(group: dist.ProcessGroup, devices: Iterable[torch.device]) -> torch.device | None:
    """Never the current CUDA device: many scripts do not set it, and NCCL would hang."""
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
    """For a job of one process."""

    rank = root = 0
    ranks = ranks_of([0])

    def gather(self, data: bytes, to: int | None = None) -> list[bytes]:
        return [data]

    def broadcast(self, data: bytes, source: int) -> bytes:
        return data


class _OverGroup:
    """By the process group's own collectives."""

    def __init__(self, world: World, group: dist.ProcessGroup, device: torch.device) -> None:
        self.ranks = ranks_of(dist.get_process_group_ranks(group))
        self.rank, self.root = world.rank, self.ranks[0]
        self._group, self._device = group, device

    def gather(self, data: bytes, to: int | None = None) -> list[bytes]:
        sizes = self._all_gather(torch.tensor([len(data)], device=self._device)).flatten().tolist()
        rows = self._all_gather(as_tensor(data, max(sizes), self._device))
        if to not in (None, self.rank):
            return []
        return [as_bytes(row)[:size] for row, size in zip(rows.cpu(), sizes, strict=True)]

    def broadcast(self, data: bytes, source: int) -> bytes:
        broadcast = GroupBroadcast(self.rank, self.ranks, source, self._device, self._group)
        return broadcast.data(data)

    def _all_gather(self, tensor: Tensor) -> Tensor:
        rows = tensor.new_empty(self._group.size(), len(tensor))
        dist.all_gather(list(rows), tensor, self._group)
        return rows


class _OverStore:
    """With only NCCL, unless each rank has its tensors on a working GPU of its own."""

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
