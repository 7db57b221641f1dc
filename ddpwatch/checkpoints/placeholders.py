"""Recognises the empty tensors that ZeRO-3 and FSDP leave in place of parameters."""

from dataclasses import replace

from ddpwatch.checkpoints.stored import KeyedTensor, Strided, Unreadable

_PLACEHOLDER = Unreadable(
    "is an empty placeholder, as ZeRO-3 leaves for a partitioned parameter; name the folder "
    "that save_checkpoint wrote, or gather the weights before saving them"
)


def without_placeholders(entries: list[KeyedTensor]) -> list[KeyedTensor]:
    """Makes them unreadable. One empty bias or buffer is no placeholder: real layers have those."""
    empty = {id(e): e for e in entries if isinstance(e.tensor, Strided) and e.tensor.shape == (0,)}
    weights = any(entry.dotted.endswith("weight") for entry in empty.values())
    if not weights and not len(empty) == len(entries) > 1:
        return entries
    return [replace(e, tensor=_PLACEHOLDER) if id(e) in empty else e for e in entries]
