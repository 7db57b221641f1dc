"""A CUDA graph for the CPU. Its capture changes no value, and its replay runs no hook.

A replay makes its passes on a twin of the model, over a process group of its own, so that no
counter of the real model or its group moves. It steps with the settings of the capture.
"""

import contextlib
import inspect
import threading
from unittest import mock

import torch

_capturing = {}
"""The thread that captures each graph."""


class Graph:
    """Stands for `torch.cuda.CUDAGraph`. The test says what a replay does."""

    def __init__(self, *work):
        self.work = list(work)

    def capture_begin(self, *arguments, **options):
        _capturing[self] = threading.get_ident()

    def capture_end(self):
        del _capturing[self]

    def replay(self):
        for call in self.work:
            call()


def installed(graph=Graph):
    def capturing():
        return threading.get_ident() in _capturing.values()

    return mock.patch.multiple(
        torch.cuda, CUDAGraph=graph, is_initialized=capturing, is_current_stream_capturing=capturing
    )


def local(tensor):
    """`.data` moves no version counter, and nor does a replay."""
    return getattr(tensor, "_local_tensor", tensor).data


@contextlib.contextmanager
def capture(graph, *optimizers):
    """Runs the block, and takes back what it has done to the optimizers' weights and state."""
    held = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    held += (t for each in optimizers for state in each.state.values() for t in state.values())
    before = [local(tensor).clone() for tensor in held]
    graph.capture_begin(None, capture_error_mode="global")
    try:
        yield
    finally:
        graph.capture_end()
    for tensor, values in zip(held, before, strict=True):
        local(tensor).copy_(values)


def passes(model, twin, loss_of):
    """Call it after the capture. The replay fills the gradients that the capture has made."""
    gradients = [local(each.grad) for each in model.parameters()]

    def replay():
        twin.zero_grad()
        for own, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            local(theirs).copy_(local(own))
        loss_of(twin).backward()
        for gradient, theirs in zip(gradients, twin.parameters(), strict=True):
            gradient.copy_(local(theirs.grad))

    return replay


def update(optimizer):
    """Call it while the parameters have the gradients that the capture has made."""
    groups = [dict(group) for group in optimizer.param_groups]
    gradients = {p: p.grad for group in groups for p in group["params"]}
    step = inspect.unwrap(type(optimizer).step, stop=lambda each: not hasattr(each, "hooked"))

    def replay():
        present = {parameter: parameter.grad for parameter in gradients}
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        with mock.patch.object(optimizer, "param_groups", groups):
            step(optimizer)
        for parameter, gradient in present.items():
            parameter.grad = gradient

    return replay
