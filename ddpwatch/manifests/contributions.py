"""Reads this rank's pieces at their places in the whole tensors. It starts no collective."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ddpwatch.fingerprints.pieces import Piece, read_pieces
from ddpwatch.fingerprints.plain import UnreadableError, plain_tensors
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import UnknownShardError
from ddpwatch.manifests.assembly import Contribution, Hyperparameter, PieceSums


class ToRead(NamedTuple):
    """A tensor to read, and the names to give it."""

    tensor: ModelTensor
    names: tuple[str, ...]
    dtype: torch.dtype | None
    """The dtype to cast to, if the tensor is floating-point."""


def contributions(requests: Sequence[ToRead]) -> list[Contribution]:
    """Reads all pieces in one batch, and returns one contribution for each name."""
    planned = list(map(_plan, requests))
    sums = iter(read_pieces([piece for _, pieces in planned for piece in pieces]))
    found = []
    for request, (contribution, pieces) in zip(requests, planned, strict=True):
        read = tuple(
            PieceSums(piece.box.offset, piece.box.size, part.record, part.edges)
            for piece, part in zip(pieces, sums, strict=False)
        )
        settings = tuple(Hyperparameter(*each) for each in request.tensor.hyperparameters.items())
        found += [
            contribution(name, pieces=read, hyperparameters=settings) for name in request.names
        ]
    return found


def _plan(request: ToRead) -> tuple[Callable[..., Contribution], list[Piece]]:
    """Returns a partly filled-in `Contribution`, and the pieces to read for it."""
    tensor, names, cast = request
    if isinstance(shard := tensor.shard, UnknownShardError):
        return partial(Contribution, unreadable=str(shard)), []
    try:
        (data,) = plain_tensors(tensor.data) if shard.size else (tensor.data,)
    except UnreadableError as error:
        return partial(Contribution, unreadable=str(error)), []
    dtype = cast if cast and data.is_floating_point() else data.dtype
    dtype_name, tie = str(dtype).removeprefix("torch."), names[0] * (len(names) > 1)
    contribution = partial(
        Contribution, shape=shard.whole, dtype=dtype_name, tie=tie, trained=tensor.trained
    )
    if data.is_quantized:  # As it comes from a checkpoint.
        data = data.dequantize()
        dtype = data.dtype
    elif data.layout is not torch.strided:
        if tuple(data.shape) != shard.whole:
            return partial(Contribution, unreadable="it is both sparse and sharded"), []
        data = data.to(dtype)
    boxes = () if tensor.overwritten else shard.boxes(data)
    return contribution, [Piece(values, box, shard.whole, dtype) for box, values in boxes]
