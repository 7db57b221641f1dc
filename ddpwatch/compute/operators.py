"""Repeats a share of the job's own operators, from kernels at the dispatcher's BackendSelect key.

That key lies below autograd, autocast and DTensor, so the job's result is the one that it would
have had. The kernels are registered only for checked steps, since each call through them costs
time. A `TorchDispatchMode` would change bits even while idle, and break compilation.
"""

import functools
import os
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ddpwatch import fingerprints
from ddpwatch.compat import dispatcher, internals
from ddpwatch.compute.repeats import Repeats, Run, isolated
from ddpwatch.core.computations import Computation
from ddpwatch.core.text import dtype_name
from ddpwatch.fingerprints.reading import PendingChecksums, start_checksums

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm")
_OPERATORS = (
    *_PRODUCTS,
    *(f"{name}.out" for name in _PRODUCTS),  # Inductor calls these.
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "convolution",
    "native_layer_norm",
    "_log_softmax",
)
"""Each was seen to repeat its first output on a GPU. Attention's backward pass was not."""
_UNREPEATABLE = ("dropout_p", "transposed")
"""Arguments that make an operator random, or let it sum with atomics."""
_MOST_RUNS = 1024
"""For one check. A job may evaluate for hours before the checked step ends."""


class Window:
    """A monitor's request to repeat a share of the operators, and the runs since its last check."""

    def __init__(self) -> None:
        self.share, self.thread = 0.0, threading.get_ident()
        self.repeats, self.runs = Repeats(), 0

    def restart(self) -> None:
        """Call once a check has taken `repeats`."""
        self.repeats, self.runs = Repeats(self.repeats.dropped), 0


class _Kernels:
    """The process's one set of kernels, which all monitors share."""

    def __init__(self) -> None:
        self.windows: list[Window] = []
        self._library: torch.library.Library | None = None
        self._must_stay = False
        """Removing a kernel while another thread calls its operator can crash the process."""
        self._kept_alive: deque[object] = deque(maxlen=256)
        """A thread that nobody has seen yet may be waiting for the GIL inside one of these."""
        self._inside, self._chance = threading.local(), random.Random(0)
        os.register_at_fork(after_in_child=self.windows.clear)

    def open(self, window: Window) -> None:
        if self._library is None:
            self._library, registered = dispatcher.register(_OPERATORS, self._make_kernel)
            self._kept_alive.append(registered)
            self._must_stay |= registered is None
        window.thread = threading.get_ident()
        if window not in self.windows:
            self.windows.append(window)

    def close(self, window: Window) -> None:
        if window in self.windows:
            self.windows.remove(window)
        in_use = self.windows or self._must_stay or threading.get_ident() != window.thread
        if self._library and not in_use:
            dispatcher.unregister(self._library)
            self._library = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves this thread's operators alone, since they are ddpwatch's own."""
        before, self._inside.paused = getattr(self._inside, "paused", False), True
        try:
            yield
        finally:
            self._inside.paused = before

    def _make_kernel(self, operator: dispatcher.Operator) -> Callable[..., Any]:
        unrepeatable = [at for at, name in enumerate(operator.arguments) if name in _UNREPEATABLE]

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            window = self._window(dispatcher.dense_device_type(keys))
            if window and not any(args[at] for at in unrepeatable if at < len(args)):
                call = functools.partial(operator.call, keys, *args, **kwargs)
                with self.paused():
                    return _twice(window, operator.name, call, args, kwargs.get("out"))
            return operator.call(keys, *args, **kwargs)

        return kernel

    def _window(self, device_type: str | None) -> Window | None:
        """Returns the window for which this call is to be repeated, if any."""
        if not (windows := self.windows[:]):
            return None
        window = self._chance.choice(windows)
        # On a GPU, autograd's own thread runs the backward pass while the training thread waits.
        if threading.get_ident() != window.thread and not dispatcher.in_autograd_thread():
            self._must_stay = True
            return None
        if not device_type or window.runs >= _MOST_RUNS or self._chance.random() >= window.share:
            return None
        unusual = getattr(self._inside, "paused", False) or internals.is_compiling()
        return None if unusual or fingerprints.capturing() else window


def _twice(
    window: Window, name: str, call: Callable[[], Any], args: tuple[Any, ...], out: Tensor | None
) -> Any:
    """Returns the second result. The first is freed before it, so the peak memory is the same."""
    operands = [each for each in args if isinstance(each, Tensor)]
    repeats, dtype = window.repeats, dtype_name(operands[0].dtype)
    accumulates = out is not None and _address(out) in map(_address, operands)
    if accumulates or Computation(name, dtype, ()).name in repeats.dropped:
        return call()
    window.runs += 1
    call = repeats.watching_flags(operands[0].device.type, call)
    result = call()  # An error in it is the job's own.
    try:
        run, first = _read(name, dtype, result)
    except Exception as error:
        repeats.note_error(Computation(name, dtype, ()), error)
        return result
    del result
    result = call()
    try:
        repeats.note(run, first, _read(name, dtype, result)[1])
    except Exception as error:
        repeats.note_error(run.computation, error)
    return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _read(name: str, dtype: str, result: Any) -> tuple[Run, PendingChecksums]:
    with isolated():
        output = result if isinstance(result, Tensor) else result[0]
        run = Run(Computation(name, dtype, tuple(output.shape)), str(output.device))
        return run, start_checksums([output])


KERNELS = _Kernels()
