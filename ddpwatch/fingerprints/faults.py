"""Tells a GPU that has failed from one that is busy. Only a CUDA call can, so most block."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator

import torch

from ddpwatch.core.text import first_line

_POLL_SECONDS = 0.005


class DeviceError(RuntimeError):
    """The GPU failed, and will deliver nothing more. Its cause is torch's own error."""


def capturing() -> bool:
    """Whether the current CUDA stream is being captured into a graph. Never initialises CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _as_device_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(
            f"ddpwatch: the GPU has failed, so its tensors cannot be read: {first_line(error)}. "
            "CUDA reports a fault late; rerun with CUDA_LAUNCH_BLOCKING=1 to see where it began"
        ) from error


def wait_for(stream: torch.cuda.Stream) -> None:
    with _as_device_error():
        stream.synchronize()


def wait_for_devices(devices: Iterable[torch.device]) -> None:
    """Waits for their current streams only: another may wait for a peer, as in a pipeline."""
    for device in devices if torch.cuda.is_initialized() else ():
        with _as_device_error():  # After a fault, even the question about a capture raises.
            if device.type == "cuda" and not capturing():
                torch.cuda.current_stream(device).synchronize()


@contextlib.contextmanager
def raise_if_gpu_failed(devices: Iterable[torch.device]) -> Iterator[None]:
    """Raises DeviceError, in place of any other outcome, if one of the devices has failed.

    After a fault every CUDA call fails, which could pass for an unreadable tensor or a bug.
    """
    try:
        yield
    except DeviceError:
        raise
    except Exception:
        wait_for_devices(devices)
        raise
    wait_for_devices(devices)


def are_idle(devices: Iterable[torch.device], seconds: float) -> bool:
    """Whether their current streams finish within this time. A stream may wait for a dead peer."""
    deadline = time.monotonic() + seconds
    for device in (each for each in devices if each.type == "cuda"):
        while not torch.cuda.current_stream(device).query():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
    return True
