"""Seeded random tensors, and ways to cut them."""

import math

import torch

from ddpwatch.fingerprints import backends, pieces
from tests.fingerprints.samples import assert_same, by_reference, normal

DTYPES = [
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64),
    *(torch.int8, torch.uint8, torch.int64, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
]


def using(kernel, monkeypatch):
    monkeypatch.setattr(backends, "kernel_for", lambda _: kernel)
    monkeypatch.setattr(backends, "rows_kernel_for", lambda _: kernel)


def random_tensor(rng):
    shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 4))]
    shape[rng.choice([0, -1, -1])] *= rng.choice([1, 8, 33, 256] if shape[1:] else [1, 3001])
    values = normal(math.prod(shape)) * 20
    if rng.random() < 0.1:
        values[rng.randrange(len(values))] = math.inf
    return values.view(shape).to(rng.choice(DTYPES))


def random_cut(rng, box, depth=3):
    """Along any axis, as tensor parallelism cuts, or through the flat elements, as FSDP1 does."""
    if not depth or box.numel == 1 or rng.random() < 0.15:
        return [box]
    if rng.random() < 0.25:
        at = rng.randrange(1, box.numel)
        return [*box.window(0, at), *box.window(at, box.numel)]
    axis = rng.choice([axis for axis, size in enumerate(box.size) if size > 1])
    offset, size = box.offset[axis], box.size[axis]
    at = rng.randrange(1, size)
    halves = box.along(axis, offset, at), box.along(axis, offset + at, size - at)
    return [part for half in halves for part in random_cut(rng, half, depth - 1)]


def joined(held):
    return pieces.join(pieces.read_pieces(held))


def assert_adds_up(tensor, cut, rng, device="cpu"):
    on_device = tensor.to(device)
    views = [on_device[box.slices] for box in cut]
    views = [view.contiguous() if rng.random() < 0.7 else view for view in views]
    shape = tuple(tensor.shape)
    held = [pieces.Piece(v, box, shape, tensor.dtype) for v, box in zip(views, cut, strict=True)]
    assert_same([joined(held)], by_reference(tensor))
