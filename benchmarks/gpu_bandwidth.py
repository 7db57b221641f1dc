"""Times the CUDA kernel and the staged fallback beside torch.sum on one flat buffer."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from common import tensor_lists
from common.harness import fastest_seconds, print_table
from common.tensor_lists import Shape, filled, total_bytes

from ddpwatch import fingerprints
from ddpwatch.fingerprints import backends, planner, staged

ROUNDS = 7
STAGED_BYTES = 1 << 30
STALL_CYCLES = 200_000_000  # about 0.1 s, which outlasts the queueing of any call here

LLAMA, GPT2, RESNET = "7B model, bf16", "GPT-2 small, bf16", "ResNet-50, fp32, channels_last"
TARGETS = {LLAMA: 0.9, GPT2: 0.8}
"""The shares of torch.sum's speed to reach on a GPU."""
CASES = {
    LLAMA: (tensor_lists.llama_7b(), torch.bfloat16),
    "7B model, fp8": (tensor_lists.llama_7b(), torch.float8_e4m3fn),
    "7B model, int8": (tensor_lists.llama_7b(), torch.int8),
    "7B model, uint8": (tensor_lists.llama_7b(), torch.uint8),
    "GPT-2 small, fp32": (tensor_lists.gpt2_small(), torch.float32),
    GPT2: (tensor_lists.gpt2_small(), torch.bfloat16),
    RESNET: (tensor_lists.resnet50(), torch.float32),
}


def seconds(call: Callable[[], object], device: str) -> tuple[float, float]:
    """The time that the call takes on the device and on the host."""
    if device == "cuda":
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # As in training, the host runs ahead, so the GPU does not sit idle while it plans.
        torch.cuda._sleep(STALL_CYCLES)
        first.record()
    began = time.perf_counter()
    call()
    on_host = time.perf_counter() - began
    if device != "cuda":
        return on_host, on_host
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1e3, on_host


def fitting(shapes: list[Shape], dtype: torch.dtype, device: str) -> list[Shape]:
    """As many as leave room for a flat copy, and for torch.hash_tensor's temporaries."""
    room = torch.cuda.mem_get_info()[0] // 3 if device == "cuda" else 200 << 20
    kept = []
    for shape in shapes:
        if (nbytes := torch.Size(shape).numel() * dtype.itemsize) <= room:
            room -= nbytes
            kept.append(shape)
    return kept


def staged_speed(flat: torch.Tensor) -> float:
    """On the host's clock, since the host waits for it. With one thread, as under torchrun."""
    part = flat[: STAGED_BYTES // flat.itemsize]
    kernel = staged.through(backends.kernel_for(torch.device("cpu")))
    read = partial(planner.read, [part], lambda _: kernel)
    return part.nbytes / fastest_seconds({"staged": read}, rounds=3)["staged"] / 1e9


def measure(name: str, device: str) -> list[str]:
    shapes, dtype = CASES[name]
    tensors = filled(fitting(shapes, dtype, device), dtype, device)
    # torch sums no float8 and is slow to sum integers, so it is given their bytes as bfloat16.
    summable = [t.view(-1).view(torch.bfloat16) if t.itemsize == 1 else t.view(-1) for t in tensors]
    flat = torch.cat(summable)
    if name == RESNET:
        last = torch.channels_last
        tensors = [t.contiguous(memory_format=last) if t.dim() == 4 else t for t in tensors]
    calls: list[Callable[[], object]] = [
        partial(fingerprints.start, tensors),
        partial(fingerprints.start, tensors, checksums=True),
        flat.sum,
    ]
    if hasattr(torch, "hash_tensor"):
        calls.append(lambda: [torch.hash_tensor(tensor) for tensor in summable])
    rounds = [[seconds(call, device) for call in calls] for _ in range(1 + ROUNDS)][1:]

    nbytes = total_bytes(tensors)
    by_call = zip(*rounds, strict=True)
    speeds = [nbytes / statistics.median(s for s, _ in times) / 1e9 for times in by_call]
    host = statistics.median(times[0][1] for times in rounds) / len(tensors) * 1e6
    ratio = speeds[0] / speeds[2]
    missed = device == "cuda" and ratio < TARGETS.get(name, 0)
    return [
        name + " (in part)" * (len(tensors) < len(shapes)),
        f"{nbytes / 1e9:.2f}",
        *(f"{speed:.0f}" for speed in speeds),
        *["absent"] * (4 - len(speeds)),
        f"{staged_speed(flat.view(dtype)):.1f}",
        f"{ratio:.2f}" + (f" (missed {TARGETS[name]})" if missed else ""),
        f"{host:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", choices=["cuda", "cpu"])
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print("Timing")
    torch.set_num_threads(1)
    kernel = fingerprints.prepare([torch.device(device)])
    if device == "cuda" and kernel != "cuda":
        sys.exit("the CUDA kernel is not in use; `ddpwatch info` says why")
    rows = []
    for name in CASES:
        rows.append(measure(name, device))
        torch.cuda.empty_cache()
    speeds = ["Fingerprint", "Checksum", "torch.sum", "torch.hash_tensor", "Staged"]
    header = ["Tensors", "GB", *speeds, "Fingerprint / torch.sum", "Host µs per tensor"]
    print_table(f"The {kernel} kernel, GB/s, median of {ROUNDS} rounds", header, rows)


if __name__ == "__main__":
    main()
