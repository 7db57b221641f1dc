"""Sparse and quantized tensors, which are several plain tensors each."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ddpwatch.core.sums import SPARSE, Sums
from ddpwatch.fingerprints import reference
from ddpwatch.fingerprints.formats import DTYPE_OF_FORMAT, FORMAT_OF_DTYPE


def quantized_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The stored integers, and what turns them into values."""
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scaling = [tensor.q_scale(), tensor.q_zero_point()]
        return tensor.int_repr(), [torch.tensor(scaling, dtype=torch.float64, device="cpu")]
    return tensor.int_repr(), [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]


def coalesced(tensor: torch.Tensor) -> torch.Tensor:
    """One form for every sparse layout, and for every order of entries."""
    return (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()


def sparse_sketch(tensor: torch.Tensor) -> Iterator[Sums]:
    """The dense tensor's sketch, from a coalesced one's entries, so that patterns may differ."""
    yield Sums(flags=SPARSE)
    values, indices = tensor.values(), tensor.indices()
    if not values.numel():
        return
    dtype = DTYPE_OF_FORMAT[FORMAT_OF_DTYPE[values.dtype]]
    flat = values.resolve_conj().resolve_neg().contiguous().view(-1).view(dtype)
    entry_size = len(flat) // len(values)
    for begin in range(0, len(flat), reference.CHUNK_VALUES):
        chunk = flat[begin : begin + reference.CHUNK_VALUES]
        stored = torch.arange(begin, begin + len(chunk), device=flat.device)
        entry, dense_index = stored // entry_size, torch.zeros_like(stored)
        for size, coordinates in zip(tensor.shape, indices, strict=False):
            dense_index = dense_index * size + coordinates[entry]
        yield reference.sketch_values(chunk, dense_index * entry_size + stored % entry_size)
