"""Describes all that decides the last bits of a device's results, so that only like ones meet."""

import functools
import operator
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_CPU_VARIABLE = re.compile(r"MKL|(ONE)?DNNL?_|OPENBLAS|ATEN_|OMP_DYNAMIC")
_GPU_VARIABLE = re.compile(
    r"(?!.*LOG)(CUBLAS|CUDA_MPS_ACTIVE|NVIDIA_TF32|TORCH_.*(TF32|BLAS)|DISABLE_ADDMM|(HIP|ROC)BLAS)"
)
_LIBRARY = re.compile(r"/\S*/lib(?:cuda|cublas|cublasLt|hipblaslt|rocblas)\.so\S*")
_PROCESSOR = re.compile(r"^(?:model|cpu family|cache size|flags|Features|CPU part).*", re.MULTILINE)

_FLAGS = (
    "are_deterministic_algorithms_enabled",
    # torch 2.9 warns at a call of the older one.
    "backends.fp32_precision"
    if hasattr(torch.backends, "fp32_precision")
    else "get_float32_matmul_precision",
)
_CPU_FLAGS = (
    *_FLAGS,
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.mkldnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "_C._get_cpu_allow_fp16_reduced_precision_reduction",
)
_GPU_FLAGS = (
    *_FLAGS,
    "backends.cuda.matmul.fp32_precision",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "_C._get_cublas_allow_fp16_reduced_precision_reduction",
    "_C._get_cublas_allow_bf16_reduced_precision_reduction",
    "backends.cuda.cublas_workspace_size",
    "backends.cuda.cublaslt_workspace_size",
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.conv.fp32_precision",
    "nn.attention.current_flash_attention_impl",
    "_C._get_blas_preferred_backend",
    "_C._get_sm_carveout_experimental",
)


def shared_flags(device: str) -> tuple[object, ...]:
    """Returns the settings that any thread may change for the whole process."""
    return tuple(map(_read, _CPU_FLAGS if device.startswith("cpu") else _GPU_FLAGS))


def flags(device: torch.device) -> tuple[object, ...]:
    """Returns the settings that a script may change at any time."""
    if device.type != "cpu":
        return shared_flags(device.type)
    flushes_denormals = sys.float_info.min / 2 == 0
    return flushes_denormals, torch.__config__.parallel_info(), *shared_flags(device.type)


def tunes_products(device: torch.device) -> bool:
    """Whether TunableOp picks each product's kernel by timing it, and so waits for the GPU."""
    return device.type != "cpu" and bool(_read("cuda.tunable.is_enabled"))


@functools.cache
def model(device: torch.device) -> str:
    """Returns the device's model and the libraries' versions. Call it after a first product."""
    if device.type == "cpu":
        lines = sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
        return repr((lines, torch.__config__.show(), _software(_CPU_VARIABLE)))
    gpu = torch.cuda.get_device_properties(device)
    # The driver's version is in its file's name, and cuBLAS's shows in its size.
    paths = set(_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace")))
    files = sorted((p.name, p.exists() and p.stat().st_size) for p in map(Path, paths))
    hardware = gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count
    return repr((hardware, files, torch.version.cuda, _software(_GPU_VARIABLE)))


def _software(wanted: re.Pattern[str]) -> object:
    variables = sorted(pair for pair in os.environ.items() if wanted.match(pair[0]))
    return str(torch.__version__), torch.version.git_version, variables


@functools.cache
def _getter(path: str) -> Callable[[Any], Any]:
    return operator.attrgetter(path)


def _read(path: str) -> object:
    """Not every torch has each flag, and some raise once the old and the new API were mixed."""
    try:
        value = _getter(path)(torch)
        return value() if callable(value) else value
    except (AttributeError, RuntimeError):
        return None
