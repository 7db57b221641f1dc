"""Registers Python kernels for torch's own operators, just above the devices' kernels."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ddpwatch.compat import internals

_KEY = torch._C.DispatchKey
_BELOW = torch._C._dispatch_keyset_full_after(_KEY.BackendSelect)
_DENSE = {_KEY.CPU: "cpu", _KEY.CUDA: "cuda"}


class Operator:
    """One overload of an aten operator."""

    def __init__(self, overload: Any) -> None:
        self.name: str = overload._schema.name
        self.arguments: list[str] = [each.name for each in overload._schema.arguments]
        self._redispatch = overload.redispatch

    def call(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the kernel that would have run. `keys` are those that a kernel is given."""
        return self._redispatch(keys & _BELOW, *args, **kwargs)


def register(
    names: Iterable[str], make_kernel: Callable[[Operator], Callable[..., Any]]
) -> tuple[torch.library.Library, object | None]:
    """Returns their library, and what keeps the kernels alive after it, if this torch can."""
    library, handles = torch.library.Library("aten", "IMPL"), []
    get_kernel = getattr(torch.library, "get_kernel", None)
    for name in names:
        base, _, variant = name.partition(".")
        overload = getattr(getattr(torch.ops.aten, base), variant or "default")
        # Dynamo would compile the kernel's frame when a frame that it has skipped multiplies.
        kernel = torch.compiler.disable(make_kernel(Operator(overload)))
        library.impl(overload, kernel, "BackendSelect", with_keyset=True)
        handles.append(get_kernel and get_kernel(overload, _KEY.BackendSelect))
    return library, handles if get_kernel else None


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def dense_device_type(keys: Any) -> str | None:
    """Returns None if the operands are sparse, nested, quantized, meta or on another device."""
    return _DENSE.get((keys & _BELOW).highestPriorityTypeId())


def in_autograd_thread() -> bool:
    """Whether this is a thread of autograd's engine, and not one that Python has started."""
    foreign = isinstance(threading.current_thread(), threading._DummyThread)
    return foreign and internals.in_backward()
