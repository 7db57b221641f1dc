"""Chooses each device's kernel: the fastest that passes a known-answer test."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from ddpwatch import _native
from ddpwatch.core import environment
from ddpwatch.core.log import log
from ddpwatch.core.text import first_line
from ddpwatch.fingerprints import cpu, cuda, planner, reference, staged
from ddpwatch.fingerprints.spans import FORMAT_OF_DTYPE, Batch, Kernel, Pending, Spans

_CPU = torch.device("cpu")
_CPU_NAMES = ("avx512", "avx2", "portable")
_STAGING_COST = (
    "each check copies the weights, gradients and optimizer state to the host while training "
    "waits, for roughly 1 s per 8 GB"
)
_FROZEN_HASH = 0x4C65427CFDA43585
"""The first sample's hash. It shows that the reference, which judges the rest, is right."""
_SAMPLE_DTYPES = (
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


@dataclass
class _Choice:
    """The kernel that is used on one device."""

    kernel: Kernel
    untested: tuple[Kernel, ...] = ()
    """Faster kernels whose test ended in an error, which may not come again."""
    uses: int = 0


_chosen: dict[torch.device, _Choice] = {}


@dataclass(frozen=True)
class KernelStatus:
    """One line of `ddpwatch info`."""

    name: str
    built: bool
    usable: bool
    """Whether this machine can run it."""
    passed: bool | None
    """The known-answer test's outcome, or None if it could not run."""
    detail: str


def kernel_for(device: torch.device) -> Kernel:
    """Returns the device's kernel. The first call tests it, and so waits for that device."""
    if device not in _chosen:
        _chosen[device] = _choose(device)
    elif (choice := _chosen[device]).untested:
        choice.uses += 1
        if choice.uses.bit_count() == 1:  # At powers of two, since some errors last.
            _test_again(choice, device)
    return _chosen[device].kernel


@functools.cache
def rows_kernel_for(device: torch.device) -> Kernel | None:
    """Returns a kernel for spans with rows, or None if they must be copied to the CPU first."""
    for kernel in (kernel_for(device), *(cpu.KERNELS.values() if device == _CPU else ())):
        if kernel.name == staged.NAME:
            continue
        if (failure := _test_on(_read_rows, kernel, device)) is None:
            return kernel
        log.warning(
            f"ddpwatch: the {kernel.name} kernel cannot read shards on {device}: {failure.reason}. "
            "Falling back to a slower way, which gives the same hashes."
        )
    return reference.KERNEL if device == _CPU else None


@functools.cache
def reads_strides(kernel: Kernel, device: torch.device) -> bool:
    """Whether it can read permuted tensors where they lie. The first call waits for the device."""
    if kernel.takes_strides and (failure := _test_on(_read_permuted, kernel, device)):
        log.warning(
            f"ddpwatch: the {kernel.name} kernel cannot read non-contiguous tensors on {device}: "
            f"{failure.reason}. Falling back to copies, which give the same hashes."
        )
        return False
    return kernel.takes_strides


def prepare(devices: Iterable[torch.device]) -> str:
    """Tests and warms up the devices' kernels. Returns their names, such as "cuda + avx512"."""
    cuda.refuse_capture()
    real = {_with_index(torch.device(device)) for device in devices} - {torch.device("meta")}
    ordered = sorted(real or {_CPU}, key=lambda device: (device == _CPU, str(device)))
    return " + ".join(dict.fromkeys(kernel_for(device).name for device in ordered))


def self_test() -> list[KernelStatus]:
    """Runs the known-answer test on every kernel that this machine can run."""
    statuses = [_cuda_status()]
    for name in _CPU_NAMES:
        if name in cpu.KERNELS:
            statuses.append(_status(cpu.KERNELS[name], _CPU, "CPU"))
        else:
            built = name in _native.cpu_kernels()
            statuses.append(KernelStatus(name, built, False, None, "not on this processor"))
    device = _with_index(torch.device("cuda")) if torch.cuda.is_available() else _CPU
    copying = staged.through(next(iter(cpu.KERNELS.values())))
    return [
        *statuses,
        _status(copying, device, f"copies to the host; tested from {device}"),
        _status(reference.KERNEL, _CPU, "plain torch"),
    ]


def _with_index(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return _CPU if device.type == "cpu" else device


def _forced() -> str | None:
    if (forced := environment.text("KERNEL").lower()) in ("", *environment.OFF):
        return None
    choices = [*cpu.KERNELS, staged.NAME, reference.KERNEL.name]
    if forced not in choices:
        raise ValueError(
            f"DDPWATCH_KERNEL is {forced!r}, but this machine has: {', '.join(choices)}"
        )
    return forced


def _choose(device: torch.device) -> _Choice:
    forced = _forced()
    if forced == reference.KERNEL.name:
        return _Choice(reference.KERNEL)
    if forced == staged.NAME:
        return _Choice(staged.through(_choose_for_cpu(cpu.KERNELS.values()).kernel))
    if device.type == "cpu":
        return _choose_for_cpu([cpu.KERNELS[forced]] if forced else cpu.KERNELS.values())
    obstacle = cuda.obstacle() if device.type == "cuda" else "it is not an NVIDIA GPU"
    failure = Failure(obstacle) if obstacle else _test_with_retry(cuda.KERNEL, device)
    if failure is None:
        return _Choice(cuda.KERNEL)
    advice = "" if obstacle else f"{cuda.advice(transient=failure.transient)}. "
    log.warning(
        f"ddpwatch: the cuda kernel cannot be used on {device}: {failure.reason}. Falling back to "
        f"the staged kernel, which gives the same hashes, but {_STAGING_COST}. {advice}"
        "To pay less, raise every= or set parameters_only=True."
    )
    return _Choice(staged.through(kernel_for(_CPU)), (cuda.KERNEL,) * failure.transient)


def _choose_for_cpu(candidates: Iterable[Kernel]) -> _Choice:
    untested: tuple[Kernel, ...] = ()
    for kernel, fallback in itertools.pairwise([*candidates, reference.KERNEL]):
        if (failure := _test_with_retry(kernel, _CPU)) is None:
            return _Choice(kernel, untested)
        untested += (kernel,) * failure.transient
        log.warning(
            f"ddpwatch: the {kernel.name} kernel cannot be used on cpu: {failure.reason}. Falling "
            f"back to the {fallback.name} kernel, which gives the same hashes but is slower."
        )
    return _Choice(reference.KERNEL, untested)


def _test_with_retry(kernel: Kernel, device: torch.device) -> Failure | None:
    """Runs the known-answer test, and once more if it ended in an error and not a wrong answer."""
    failure = _known_answer_test(kernel, device)
    return _known_answer_test(kernel, device) if failure and failure.transient else failure


def _test_again(choice: _Choice, device: torch.device) -> None:
    untested: tuple[Kernel, ...] = ()
    for kernel in choice.untested:
        if (failure := _known_answer_test(kernel, device)) is None:
            log.info(f"ddpwatch: the {kernel.name} kernel now works on {device}, and is in use")
            choice.kernel = kernel
            break
        untested += (kernel,) * failure.transient
    choice.untested = untested


def _status(kernel: Kernel, device: torch.device, detail: str) -> KernelStatus:
    failure = _known_answer_test(kernel, device)
    return KernelStatus(kernel.name, True, True, not failure, failure.reason if failure else detail)


def _cuda_status() -> KernelStatus:
    build = _native.CUDA_BUILD
    problem = cuda.obstacle() or (None if torch.cuda.is_available() else "there is no GPU")
    if problem:
        detail = f"{build}; {problem}" if build else problem
        return KernelStatus(cuda.KERNEL.name, build is not None, False, None, detail)
    device = _with_index(torch.device("cuda"))
    return _status(cuda.KERNEL, device, f"{build}; on {torch.cuda.get_device_name(device)}")


# The known-answer test: whether a kernel computes, on this device, what the specification says.


def _samples(device: torch.device) -> list[torch.Tensor]:
    """Returns tensors that reach the kernels' main loops.

    They are small, so that torch starts no threads before a fork.
    """
    values = (torch.arange(9001, device="cpu") * 7919 % 509 - 254).float() / 64
    extreme = values[:2100].clone()
    extreme[:1024], extreme[2000] = torch.finfo(torch.float32).min, math.inf
    whole = [values.to(dtype).to(device) for dtype in _SAMPLE_DTYPES]
    views = [whole[0][1:1500], whole[1][3:2500], whole[0][:0], whole[3].view(torch.uint8)]
    return [*whole, *views, extreme.to(device)]


def _read_samples(kernel: Kernel, device: torch.device) -> tuple[Batch, Batch]:
    """Returns the samples' fingerprints and their checksums."""
    samples = _samples(device)
    fingerprints = planner.read(samples, lambda _: kernel)
    checksums = planner.read(samples, lambda _: kernel, checksums=True)
    return fingerprints.result(), checksums.result()


@functools.cache
def _expected() -> tuple[Batch, Batch]:
    return _read_samples(reference.KERNEL, torch.device("cpu"))


def _known_answer_test(kernel: Kernel, device: torch.device) -> Failure | None:
    """Returns what is wrong with the kernel, or None. It waits for the device."""
    try:
        fingerprints, checksums = _read_samples(kernel, device)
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


def _test_on(
    read: Callable[[Kernel, torch.device], Batch], kernel: Kernel, device: torch.device
) -> Failure | None:
    """Runs a known-answer test of a kind of span that only some jobs need."""
    try:
        found = read(kernel, device)
    except (RuntimeError, TimeoutError, MemoryError) as error:
        return Failure(first_line(error) or type(error).__name__, transient=True)
    return _wrong_sample(found, read(reference.KERNEL, _CPU))


def _read_permuted(kernel: Kernel, device: torch.device) -> Batch:
    whole = _samples(device)[: len(_SAMPLE_DTYPES)]
    permuted = [each[1:].view(-1, 3, 25).permute(0, 2, 1) for each in whole]
    return planner.read(permuted, lambda _: kernel).result()


def _read_rows(kernel: Kernel, device: torch.device) -> Batch:
    spans = Spans(device)
    for position, sample in enumerate(_samples(device)[: len(_SAMPLE_DTYPES)]):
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
