"""Reads this rank's pieces at their places in the whole tensors. It starts no collective."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from ddpwatch.core.text import dtype_name
from ddpwatch.fingerprints.pieces import Piece, read_pieces
from ddpwatch.fingerprints.plain import UnreadableError, plain_tensors
from ddpwatch.layout.model_tensors import ModelTensor
from ddpwatch.layout.shards import UnknownShardError
from ddpwatch.manifests.assembly import Contribution, HeldForm, Hyperparameter


class ToRead(NamedTuple):
    """A tensor to read, and the names to give it."""

    tensor: ModelTensor
    names: tuple[str, ...]
    dtype: torch.dtype | None
    """The dtype to cast to, if the tensor is floating-point."""


def contributions(requests: Sequence[ToRead]) -> list[Contribution]:
    """Reads all pieces in one batch, and returns one contribution for each name."""
    planner = _Planner()
    forms = [planner.add(tensor, cast) for tensor, _, cast in requests]
    sums, found, end = read_pieces(planner.pieces), [], 0
    for (_, names, _), form in zip(requests, forms, strict=True):
        start, end = end, end + len(form.boxes)
        own, tie = sums[start:end], names[0] * (len(names) > 1)
        for name in names:
            found.append(Contribution(name, tie, form, own))
    return found


class _Planner:
    """Collects the pieces to read, and gives like tensors the same form."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._forms: dict[Hashable, HeldForm] = {}

    def add(self, tensor: ModelTensor, cast: torch.dtype | None) -> HeldForm:
        if isinstance(shard := tensor.shard, UnknownShardError):
            return HeldForm(unreadable=str(shard))
        try:
            (data,) = plain_tensors(tensor.data) if shard.size else (tensor.data,)
        except UnreadableError as error:
            return HeldForm(unreadable=str(error))
        named = dtype = cast if cast and data.is_floating_point() else data.dtype
        if data.is_quantized:  # As it comes from a checkpoint.
            data = data.dequantize()
            dtype = data.dtype
        elif data.layout is not torch.strided:
            if tuple(data.shape) != shard.whole:
                return HeldForm(unreadable="it is both sparse and sharded")
            data = data.to(dtype)
        settings = tensor.hyperparameters
        key = shard, named, tensor.trained, tensor.overwritten, *settings.items()
        form = self._forms.get(key)
        # The data of a single box needs no view, unless FSDP1 has flattened it in another order.
        if form and len(form.boxes) == 1 and shard.order is None:
            self.pieces.append(Piece(data, form.boxes[0], shard.whole, dtype))
            return form
        held = [] if tensor.overwritten else list(shard.boxes(data))
        self.pieces += [Piece(values, box, shard.whole, dtype) for box, values in held]
        if form is None:
            form = self._forms[key] = HeldForm(
                shard.whole,
                dtype_name(named),
                tuple(box for box, _ in held),
                tensor.trained,
                tuple(Hyperparameter(*each) for each in settings.items()),
            )
        return form
