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

_VARIABLE = re.compile(
    r"CUBLAS|CUDA_MPS_ACTIVE|NVIDIA_TF32|TORCH_.*(TF32|BLAS)|DISABLE_ADDMM|(HIP|ROC)BLAS"
    r"|MKL|(ONE)?DNNL?_|OPENBLAS|ATEN_|OMP_DYNAMIC"
)
_LIBRARY = re.compile(r"/\S*/lib(?:cuda|cublas|cublasLt|hipblaslt|rocblas)\.so\S*")
_PROCESSOR = re.compile(r"^(?:model|cpu family|cache size|flags|Features|CPU part).*", re.MULTILINE)

_FLAGS = (
    "get_float32_matmul_precision",
    "are_deterministic_algorithms_enabled",
    "backends.fp32_precision",
)
_CPU_FLAGS = (
    *_FLAGS,
    "__config__.parallel_info",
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
    "_C._get_blas_preferred_backend",
    "_C._get_sm_carveout_experimental",
)
_TUNING = "cuda.tunable.is_enabled"


def flags(device: torch.device) -> tuple[object, ...]:
    """Returns the settings that a script may change at any time."""
    if device.type == "cpu":
        flushes_denormals = sys.float_info.min / 2 == 0
        return flushes_denormals, *map(_read, _CPU_FLAGS)
    # TunableOp picks kernels by timing them, so that no device is like another.
    return _read(_TUNING) and torch.cuda.get_device_properties(device).uuid, *map(_read, _GPU_FLAGS)


@functools.cache
def model(device: torch.device) -> str:
    """Returns the device's model and the libraries' versions. Call it after a first product."""
    variables = sorted(pair for pair in os.environ.items() if _VARIABLE.match(pair[0]))
    if device.type == "cpu":
        hardware: object = sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
    else:
        gpu = torch.cuda.get_device_properties(device)
        # The driver's version is in its file's name, and cuBLAS's shows in its size.
        paths = set(_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace")))
        files = sorted((p.name, p.exists() and p.stat().st_size) for p in map(Path, paths))
        hardware = gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, files
    return repr((hardware, torch.__version__, torch.__config__.show(), variables))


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
