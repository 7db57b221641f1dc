"""The ways to check replicas that compare.py sets side by side, and the faults they must see."""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import os
import random
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
import xxhash
from common.tensor_lists import Shape, filled

from ddpwatch.fingerprints import cpu, planner, reference, staged
from ddpwatch.fingerprints.spans import Kernel

BROADCAST = "broadcast and compare"
HASH_TENSOR = "torch.hash_tensor"
SHA1 = "SHA-1 of a float32 copy"
TRIALS = 20

_PEER = 1
_ROWS, _COLUMNS = 64, 768

Tensors = list[torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Digest:
    """A method that reduces tensors to a value that ranks can compare."""

    name: str
    of: Callable[[Tensors], object]

    def notices(self, original: torch.Tensor, changed: torch.Tensor) -> bool:
        return self.of([original]) != self.of([changed])


def ddpwatch_name(kernel: str) -> str:
    return f"ddpwatch {kernel}"


def _fingerprints(kernel: Kernel, tensors: Tensors, *, checksums: bool = False) -> object:
    """Reads as a check does: fingerprints for weights, checksums for gradients and state."""
    return planner.read(tensors, lambda _: kernel, checksums=checksums).result().hashes


def _hash_tensor(tensors: Tensors) -> object:
    return torch.stack([torch.hash_tensor(tensor) for tensor in tensors]).tolist()


def _foreach_norm(tensors: Tensors) -> object:
    return torch.stack(torch._foreach_norm(tensors)).tolist()


def _xxh3(tensors: Tensors) -> object:
    def digests(share: Tensors) -> list[int]:
        return [xxhash.xxh3_64(t.view(torch.uint8).numpy().data).intdigest() for t in share]

    threads = torch.get_num_threads()
    if threads == 1:
        return digests(tensors)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(digests, (tensors[first::threads] for first in range(threads))))


def _sha1(tensors: Tensors) -> object:
    """Hashes one tensor after another, as Megatron-LM does to check its replicas."""
    return [hashlib.sha1(tensor.cpu().float().numpy().data).digest() for tensor in tensors]


KERNELS = [Digest(ddpwatch_name(k.name), partial(_fingerprints, k)) for k in cpu.KERNELS.values()]
_FASTEST = next(iter(cpu.KERNELS.values()))
CHECKSUM = Digest(ddpwatch_name("checksum"), partial(_fingerprints, _FASTEST, checksums=True))
STAGED = Digest(ddpwatch_name(staged.NAME), partial(_fingerprints, staged.through(_FASTEST)))
REFERENCE = Digest(ddpwatch_name("reference"), partial(_fingerprints, reference.KERNEL))
ALTERNATIVES = [
    *([Digest(HASH_TENSOR, _hash_tensor)] if hasattr(torch, "hash_tensor") else []),
    Digest("torch._foreach_norm", _foreach_norm),
    Digest("XXH3", _xxh3),
    Digest(SHA1, _sha1),
]


def broadcast_notices(original: torch.Tensor, changed: torch.Tensor) -> bool:
    return not torch.equal(original, changed)


def _join(store: str, rank: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)


def _serve(store: str, orders: Connection) -> None:
    torch.set_num_threads(1)
    _join(store, _PEER)
    tensors: list[torch.Tensor] = []
    while (order := orders.recv()) != "stop":
        if order == "broadcast":
            for tensor in tensors:
                dist.broadcast(tensor, _PEER)
        else:
            tensors = filled(*order)
            orders.send("ready")
    dist.destroy_process_group()


class Peer:
    """The usual hand-written check: a peer broadcasts its weights, and this rank compares them."""

    def __init__(self, orders: Connection) -> None:
        self._orders = orders

    def over(self, tensors: list[torch.Tensor]) -> Callable[[], None]:
        """Has the peer make the same tensors, which must have come from `filled`."""
        shapes: list[Shape] = [tuple(tensor.shape) for tensor in tensors]
        self._orders.send((shapes, tensors[0].dtype))
        self._orders.recv()
        # Reused, so that the method is not charged for page faults.
        scratch = tensors[0].new_empty(max(tensor.numel() for tensor in tensors))
        copies = [scratch[: tensor.numel()].view(tensor.shape) for tensor in tensors]

        def check() -> None:
            self._orders.send("broadcast")
            for tensor, copy in zip(tensors, copies, strict=True):
                dist.broadcast(copy, _PEER)
                if broadcast_notices(tensor, copy):
                    raise RuntimeError("the peer's tensors differ from this rank's")

        return check


@contextlib.contextmanager
def broadcasting_peer() -> Iterator[Peer]:
    """Starts a second rank on loopback, which is faster than any network between hosts."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        process = context.Process(target=_serve, args=(store, theirs), daemon=True)
        process.start()
        theirs.close()
        _join(store, 0)
        yield Peer(ours)
        ours.send("stop")
        dist.destroy_process_group()
        process.join()


def _places(chance: random.Random, count: int) -> list[int]:
    return chance.sample(range(_ROWS * _COLUMNS), count)


def _flipped(weight: torch.Tensor, places: list[int], bit: int) -> Pair:
    changed = weight.clone()
    changed.view(-1).view(torch.int32 if weight.itemsize == 4 else torch.int64)[places] ^= 1 << bit
    return weight, changed


def _swapped(weight: torch.Tensor, chance: random.Random) -> Pair:
    changed, places = weight.clone(), _places(chance, 2)
    changed.view(-1)[places] = weight.view(-1)[places[::-1]]
    return weight, changed


def _zero_sign(weight: torch.Tensor, chance: random.Random) -> Pair:
    original, changed, places = weight.clone(), weight.clone(), _places(chance, 1)
    original.view(-1)[places], changed.view(-1)[places] = 0.0, -0.0
    return original, changed


FAULTS: dict[str, Callable[[torch.Tensor, random.Random], Pair]] = {
    "exponent bit": lambda w, chance: _flipped(w, _places(chance, 1), 30),
    "lowest bit": lambda w, chance: _flipped(w, _places(chance, 1), 0),
    "same bit twice": lambda w, chance: _flipped(w, _places(chance, 2), chance.randrange(23)),
    "two swapped": _swapped,
    "rows permuted": lambda w, chance: (w, w[chance.sample(range(_ROWS), _ROWS)]),
    "negated": lambda w, _: (w, -w),
    "constant for zeros": lambda w, chance: (
        w.new_zeros(w.shape),
        w.new_full(w.shape, chance.random()),
    ),
    "sign of a zero": _zero_sign,
    "lowest float64 bit": lambda w, chance: _flipped(w.double(), _places(chance, 1), 0),
}


def misses(notices: Callable[[torch.Tensor, torch.Tensor], bool]) -> dict[str, int]:
    """Counts, for each fault, the trials in which a method took different tensors to be equal."""
    missed = dict.fromkeys(FAULTS, 0)
    for seed in range(TRIALS):
        weight = torch.randn(_ROWS, _COLUMNS, generator=torch.Generator().manual_seed(seed)) / 50
        for name, plant in FAULTS.items():
            missed[name] += not notices(*plant(weight, random.Random(seed)))
    return missed
