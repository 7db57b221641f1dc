"""The two ways to fingerprint tensors: queued, and blocking."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from ddpwatch.core.fingerprint import Fingerprint
from ddpwatch.fingerprints import backends, cuda, faults, planner
from ddpwatch.fingerprints.spans import Pending


def start(tensors: Sequence[torch.Tensor], *, checksums: bool = False) -> Pending:
    """Reads CPU tensors now, and queues the read of CUDA tensors on their current stream.

    The tensors may be changed or freed as soon as this returns. As after any torch operation,
    another stream that writes to one, or that allocated it, must first wait for this stream.

    With `checksums`, all but scalars get a checksum, which is faster and tells only equality.
    """
    cuda.refuse_capture()
    return planner.read(tensors, backends.kernel_for, checksums=checksums)


def fingerprint(tensors: Iterable[torch.Tensor]) -> list[Fingerprint]:
    """Returns a fingerprint for each tensor; for a DTensor, that of its local tensor.

    Raises ValueError if one cannot be read, such as a tensor on the meta device.
    """
    if isinstance(tensors, torch.Tensor):
        raise TypeError("fingerprint() takes a list of tensors: call fingerprint([tensor])")
    if isinstance(tensors, Mapping | str) or not isinstance(tensors, Iterable):
        raise TypeError(
            f"fingerprint() takes a list of tensors, not a {type(tensors).__name__}: "
            "pass model.parameters() or state_dict.values(), for example"
        )
    tensors = list(tensors)
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"item {position} is a {type(tensor).__name__}, not a tensor")
    with faults.blaming({tensor.device for tensor in tensors}):
        batch = start(tensors).result()
    for position, reason in batch.unreadable.items():
        raise ValueError(f"tensor {position} cannot be fingerprinted: {reason}")
    return [found for found in batch if found is not None]
