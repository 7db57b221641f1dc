"""A short test that a kernel computes, on this device, what the specification says."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch

from ddpwatch.core.text import first_line
from ddpwatch.fingerprints import planner, reference
from ddpwatch.fingerprints.batch import Batch, Pending
from ddpwatch.fingerprints.formats import FORMAT_OF_DTYPE
from ddpwatch.fingerprints.spans import Kernel, Spans

_FROZEN_HASH = 0x4C65427CFDA43585
"""Of the first sample. It shows that the reference, which judges the rest, is itself right."""
_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int8,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)


@dataclass(frozen=True)
class Failure:
    """Why a kernel did not pass its self-test."""

    reason: str
    transient: bool = False
    """The test ended in an error, such as a lack of memory, and not in a wrong answer."""


def _samples(device: torch.device) -> list[torch.Tensor]:
    """Reaches the kernels' main loops. Small, so that torch starts no threads before a fork."""
    values = (torch.arange(9001, device="cpu") * 7919 % 509 - 254).float() / 64
    extreme = values[:2100].clone()
    extreme[:1024], extreme[2000] = torch.finfo(torch.float32).min, math.inf
    whole = [values.to(dtype).to(device) for dtype in _DTYPES]
    views = [whole[0][1:1500], whole[1][3:2500], whole[0][:0], whole[3].view(torch.uint8)]
    return [*whole, *views, extreme.to(device)]


def _read(kernel: Kernel, device: torch.device) -> tuple[Batch, Batch]:
    """The samples' fingerprints and their checksums."""
    samples = _samples(device)
    fingerprints = planner.read(samples, lambda _: kernel)
    checksums = planner.read(samples, lambda _: kernel, checksums=True)
    return fingerprints.result(), checksums.result()


@functools.cache
def _expected() -> tuple[Batch, Batch]:
    return _read(reference.KERNEL, torch.device("cpu"))


def failure(kernel: Kernel, device: torch.device) -> Failure | None:
    """What is wrong with the kernel, or None. Waits for the device."""
    try:
        fingerprints, checksums = _read(kernel, device)
    except (RuntimeError, TimeoutError, MemoryError) as error:
        return Failure(first_line(error) or type(error).__name__, transient=True)
    if (first := fingerprints.hashes[0]) != _FROZEN_HASH:
        return Failure(f"the known answer is {_FROZEN_HASH:#018x}, but it gave {first:#018x}")
    right_fingerprints, right_checksums = _expected()
    if wrong := _wrong_sample(fingerprints, right_fingerprints):
        return wrong
    if checksums.hashes != right_checksums.hashes:
        return Failure("its checksums are wrong")
    return None


def failure_on_rows(kernel: Kernel, device: torch.device) -> Failure | None:
    """The same for spans with rows, which only manifests need."""
    try:
        found = _read_rows(kernel, device)
    except (RuntimeError, TimeoutError, MemoryError) as error:
        return Failure(first_line(error) or type(error).__name__, transient=True)
    return _wrong_sample(found, _read_rows(reference.KERNEL, torch.device("cpu")))


def _read_rows(kernel: Kernel, device: torch.device) -> Batch:
    spans = Spans(device)
    for position, sample in enumerate(_samples(device)[: len(_DTYPES)]):
        size = sample.itemsize
        spans.add(position, sample[: 3 * 1501], 7 * size, FORMAT_OF_DTYPE[sample.dtype])
        spans.rows += 1501 * size, 4003 * size
    return Pending(len(spans.positions), [(spans.positions, kernel.read(spans))], {}).result()


def _wrong_sample(fingerprints: Batch, expected: Batch) -> Failure | None:
    for position, (found, right) in enumerate(zip(fingerprints, expected, strict=True)):
        if found is None or right is None or found != right:
            return Failure(f"its hash or locator is wrong for sample {position}")
        if not math.dist(found.sketch, right.sketch) <= 1e-5 * math.hypot(*right.sketch):
            return Failure(f"its sketch is wrong for sample {position}")
    return None
