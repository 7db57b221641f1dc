"""The devices that a model is on."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn


def devices_of(subject: object) -> list[torch.device]:
    """Of a module's or a mapping's tensors. It takes anything, since a bad argument must too."""
    values: Iterable[object] = subject.values() if isinstance(subject, Mapping) else ()
    if isinstance(subject, nn.Module):
        values = (*subject.parameters(), *subject.buffers())
    return list(dict.fromkeys(value.device for value in values if isinstance(value, Tensor)))
