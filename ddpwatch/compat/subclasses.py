"""Looks inside tensor subclasses that wrap other tensors, such as torchao's float8 weights."""

from torch import Tensor

from ddpwatch.compat import internals

_PLAIN_DISPATCH = Tensor.__torch_dispatch__

_attribute_names: dict[tuple[type, tuple[str, ...]], list[str]] = {}
"""What `__tensor_flatten__` listed, by class and by the attributes that held a tensor then."""


def dispatches(tensor: Tensor) -> bool:
    """Returns whether its class runs torch's operations, so that its own memory means nothing."""
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """Returns a wrapper's innermost tensors by dotted attribute path, and none for other tensors.

    A DTensor counts as its local tensor. A wrapper whose `__tensor_flatten__` fails has none.
    """
    tensor = internals.completed(internals.local_tensor(tensor))
    if not (dispatches(tensor) and hasattr(tensor, "__tensor_flatten__")) or tensor.is_nested:
        return {}
    found: dict[str, Tensor] = {}
    for name in _names(tensor):
        if isinstance(held := getattr(tensor, name, None), Tensor):
            held = internals.completed(internals.local_tensor(held))
            deeper = inner_tensors(held)
            found |= {f"{name}.{path}": leaf for path, leaf in deeper.items()} or {name: held}
    return found


def holds_values(inner: Tensor, wrapper: Tensor) -> bool:
    """Returns whether the inner tensor has the wrapper's dtype and shape, unlike packed codes."""
    return inner.dtype == wrapper.dtype and inner.shape == wrapper.shape


def without_wrapper(tensor: Tensor) -> Tensor:
    """Returns the inner tensor of a wrapper that holds only its values, or else the tensor."""
    inner = list(inner_tensors(tensor).values())
    return inner[0] if len(inner) == 1 and holds_values(inner[0], tensor) else tensor


def _names(wrapper: Tensor) -> list[str]:
    """Returns what `__tensor_flatten__` lists. It is cached, since torchao's waits for the GPU."""
    attributes = (*vars(wrapper), *getattr(wrapper, "__slots__", ()))
    held = tuple(name for name in attributes if isinstance(getattr(wrapper, name, None), Tensor))
    if (key := (type(wrapper), held)) not in _attribute_names:
        try:
            _attribute_names[key] = list(wrapper.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        except Exception:  # It is the user's code, and one such tensor must not cost the check.
            return []
    return _attribute_names[key]
