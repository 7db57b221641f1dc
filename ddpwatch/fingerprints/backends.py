"""Chooses each device's kernel: the fastest that passes the known-answer test."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ddpwatch import _native
from ddpwatch.core import environment
from ddpwatch.core.log import log
from ddpwatch.fingerprints import cpu, cuda, known_answer, reference, staged
from ddpwatch.fingerprints.known_answer import Failure
from ddpwatch.fingerprints.spans import Kernel

_CPU = torch.device("cpu")
_CPU_NAMES = ("avx512", "avx2", "portable")
_STAGING_COST = (
    "each check copies the weights, gradients and optimizer state to the host while training "
    "waits, for roughly 1 s per 8 GB"
)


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
    """The first call for a device tests the kernel, and so waits for that device."""
    if device not in _chosen:
        _chosen[device] = _choose(device)
    elif (choice := _chosen[device]).untested:
        choice.uses += 1
        if choice.uses.bit_count() == 1:  # Ever more rarely, since some errors do last.
            _test_again(choice, device)
    return _chosen[device].kernel


@functools.cache
def rows_kernel_for(device: torch.device) -> Kernel | None:
    """For spans with rows. None, which the CPU never gives, if they must be copied to the host."""
    for kernel in (kernel_for(device), *(cpu.KERNELS.values() if device == _CPU else ())):
        if kernel.name == staged.NAME:
            continue
        if (failure := known_answer.failure_on_rows(kernel, device)) is None:
            return kernel
        log.warning(
            f"ddpwatch: the {kernel.name} kernel cannot read shards on {device}: {failure.reason}. "
            "Falling back to a slower way, which gives the same hashes."
        )
    return reference.KERNEL if device == _CPU else None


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
            statuses.append(_tested(cpu.KERNELS[name], _CPU, "CPU"))
        else:
            built = name in _native.cpu_kernels()
            statuses.append(KernelStatus(name, built, False, None, "not on this processor"))
    device = _with_index(torch.device("cuda")) if torch.cuda.is_available() else _CPU
    copying = staged.through(next(iter(cpu.KERNELS.values())))
    return [
        *statuses,
        _tested(copying, device, f"copies to the host; tested from {device}"),
        _tested(reference.KERNEL, _CPU, "plain torch"),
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
    failure = Failure(obstacle) if obstacle else _test(cuda.KERNEL, device)
    if failure is None:
        return _Choice(cuda.KERNEL)
    cure = "" if obstacle else f"{cuda.cure(failure)}. "
    log.warning(
        f"ddpwatch: the cuda kernel cannot be used on {device}: {failure.reason}. Falling back to "
        f"the staged kernel, which gives the same hashes, but {_STAGING_COST}. {cure}"
        "To pay less, raise every= or set parameters_only=True."
    )
    return _Choice(staged.through(kernel_for(_CPU)), (cuda.KERNEL,) * failure.transient)


def _choose_for_cpu(candidates: Iterable[Kernel]) -> _Choice:
    untested: tuple[Kernel, ...] = ()
    for kernel, fallback in itertools.pairwise([*candidates, reference.KERNEL]):
        if (failure := _test(kernel, _CPU)) is None:
            return _Choice(kernel, untested)
        untested += (kernel,) * failure.transient
        log.warning(
            f"ddpwatch: the {kernel.name} kernel cannot be used on cpu: {failure.reason}. Falling "
            f"back to the {fallback.name} kernel, which gives the same hashes but is slower."
        )
    return _Choice(reference.KERNEL, untested)


def _test(kernel: Kernel, device: torch.device) -> Failure | None:
    """An error gets a second try at once. A wrong answer gets none."""
    failure = known_answer.failure(kernel, device)
    return known_answer.failure(kernel, device) if failure and failure.transient else failure


def _test_again(choice: _Choice, device: torch.device) -> None:
    untested: tuple[Kernel, ...] = ()
    for kernel in choice.untested:
        if (failure := known_answer.failure(kernel, device)) is None:
            log.info(f"ddpwatch: the {kernel.name} kernel now works on {device}, and is in use")
            choice.kernel = kernel
            break
        untested += (kernel,) * failure.transient
    choice.untested = untested


def _tested(kernel: Kernel, device: torch.device, detail: str) -> KernelStatus:
    failure = known_answer.failure(kernel, device)
    return KernelStatus(kernel.name, True, True, not failure, failure.reason if failure else detail)


def _cuda_status() -> KernelStatus:
    build = _native.CUDA_BUILD
    problem = cuda.obstacle() or (None if torch.cuda.is_available() else "there is no GPU")
    if problem:
        detail = f"{build}; {problem}" if build else problem
        return KernelStatus(cuda.KERNEL.name, build is not None, False, None, detail)
    device = _with_index(torch.device("cuda"))
    return _tested(cuda.KERNEL, device, f"{build}; on {torch.cuda.get_device_name(device)}")
