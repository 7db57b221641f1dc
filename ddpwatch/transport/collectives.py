"""Bytes between the ranks of a group, for calls that all of them make at one place."""

import os
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.world import World
from ddpwatch.core.ranks import Ranks, ranks_of
from ddpwatch.exchange import keys, wire
from ddpwatch.exchange.messages import JoinRequest
from ddpwatch.transport.store import StoreClient

_CPU = torch.device("cpu")
_POLL_SECONDS = 0.005


class CollectiveTransport(Protocol):
    rank: int
    """This one's, in the whole job."""
    root: int
    ranks: Ranks

    def gather(self, data: bytes) -> list[bytes]:
        """What each rank gave, on the root at least."""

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


def devices_of(subject: object) -> list[torch.device]:
    """Of a module's or a mapping's tensors. It takes anything, since a bad argument must too."""
    values: Iterable[object] = subject.values() if isinstance(subject, Mapping) else ()
    if isinstance(subject, nn.Module):
        values = (*subject.parameters(), *subject.buffers())
    return list(dict.fromkeys(value.device for value in values if isinstance(value, Tensor)))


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


def as_tensor(data: bytes, size: int, device: torch.device) -> Tensor:
    padded = bytearray(data.ljust(max(size, 1), b"\0"))
    return torch.frombuffer(padded, dtype=torch.uint8).to(device)


def as_bytes(tensor: Tensor) -> bytes:
    buffer = bytearray(tensor.numel())
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(tensor)
    return bytes(buffer)


class _SingleRank:
    rank = root = 0
    ranks = ranks_of([0])

    def gather(self, data: bytes) -> list[bytes]:
        return [data]

    def broadcast(self, data: bytes, source: int) -> bytes:
        return data


class _OverGroup:
    def __init__(self, world: World, group: dist.ProcessGroup, device: torch.device) -> None:
        self.ranks = ranks_of(dist.get_process_group_ranks(group))
        self.rank, self.root = world.rank, self.ranks[0]
        self._group, self._device = group, device

    def gather(self, data: bytes) -> list[bytes]:
        sizes = self._all_gather(torch.tensor([len(data)], device=self._device)).flatten().tolist()
        rows = self._all_gather(as_tensor(data, max(sizes), self._device)).cpu()
        return [as_bytes(row)[:size] for row, size in zip(rows, sizes, strict=True)]

    def broadcast(self, data: bytes, source: int) -> bytes:
        size = torch.tensor([len(data)], device=self._device)
        dist.broadcast(size, source, self._group)
        tensor = as_tensor(data if self.rank == source else b"", int(size), self._device)
        dist.broadcast(tensor, source, self._group)
        return as_bytes(tensor)[: int(size)]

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
        lobby = f"dw/meet/{group.group_name}/{self.root}"
        self._prefix = self._host(lobby) if self.rank == self.root else self._visit(lobby)

    def gather(self, data: bytes) -> list[bytes]:
        self._calls += 1
        self._put(self.rank, data)
        return [self._get(rank, 1) for rank in self.ranks] if self.rank == self.root else []

    def broadcast(self, data: bytes, source: int) -> bytes:
        self._calls += 1
        if self.rank == source:
            self._put(source, data)
        return self._get(source, len(self.ranks))

    def _host(self, lobby: str) -> str:
        """Keys outlive a restart, so each call gets a fresh prefix, in reply to a fresh nonce."""
        prefix = f"dw/{secrets.token_hex(8)}"
        patience = self._store.timeout  # type: ignore[attr-defined]
        deadline = time.monotonic() + patience.total_seconds()
        while self._store.add(prefix, 0) < len(self.ranks) - 1:
            if time.monotonic() > deadline:
                raise TimeoutError("ddpwatch: every rank must make this call, and some have not")
            for request in wire.unframe(self._client.drain(lobby)):
                if isinstance(request, JoinRequest):
                    self._client.put(keys.reply(request.nonce), prefix.encode())
            time.sleep(_POLL_SECONDS)
        self._client.delete(prefix)
        return prefix

    def _visit(self, lobby: str) -> str:
        nonce = secrets.randbits(64)
        self._client.append(lobby, wire.frame(JoinRequest(self.rank, nonce)))
        prefix = self._store.get(keys.reply(nonce)).decode()
        self._client.delete(keys.reply(nonce))
        self._store.add(prefix, 1)
        return prefix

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
