"""Wrapper subclasses, such as torchao's float8 and quantized weights, which hold other tensors."""

from torch import Tensor

from ddpwatch.compat import internals

_PLAIN_DISPATCH = Tensor.__torch_dispatch__

_attribute_names: dict[tuple[type, tuple[str, ...]], list[str]] = {}
"""What `__tensor_flatten__` listed, by class and by the attributes that held a tensor then."""


def dispatches(tensor: Tensor) -> bool:
    """Whether its class runs torch's operations itself, so that its own memory means nothing."""
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The innermost tensors of a wrapper, by dotted attribute path. Empty for any other tensor.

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
    """Whether the inner tensor has the form of the wrapper's values, and not of codes for them."""
    return inner.dtype == wrapper.dtype and inner.shape == wrapper.shape


def without_wrapper(tensor: Tensor) -> Tensor:
    """The inner tensor of a wrapper that holds nothing but its values. Else the tensor itself."""
    inner = list(inner_tensors(tensor).values())
    return inner[0] if len(inner) == 1 and holds_values(inner[0], tensor) else tensor


def _names(wrapper: Tensor) -> list[str]:
    """`__tensor_flatten__` may wait for the GPU, as torchao's does to test its scale."""
    attributes = (*vars(wrapper), *getattr(wrapper, "__slots__", ()))
    held = tuple(name for name in attributes if isinstance(getattr(wrapper, name, None), Tensor))
    if (key := (type(wrapper), held)) not in _attribute_names:
        try:
            _attribute_names[key] = list(wrapper.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        except Exception:  # It is the user's code, and one such tensor must not cost the check.
            return []
    return _attribute_names[key]
