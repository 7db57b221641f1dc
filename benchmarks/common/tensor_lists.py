"""The parameter shapes of real models, filled with random numbers."""

from __future__ import annotations

import torch

Shape = tuple[int, ...]


def gpt2_small() -> list[Shape]:
    width = 768
    norm: list[Shape] = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    attention = norm + linear(width, 3 * width) + linear(width, width)
    mlp = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + mlp) * 12, *norm]


def resnet50() -> list[Shape]:
    def convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # with its batch norm

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def llama_7b() -> list[Shape]:
    width, hidden, vocabulary = 4096, 11008, 32000
    attention: list[Shape] = [(width, width)] * 4
    mlp: list[Shape] = [(hidden, width), (hidden, width), (width, hidden)]
    layer = [*attention, *mlp, (width,), (width,)]
    return [(vocabulary, width), *layer * 32, (width,), (vocabulary, width)]


def tiny(count: int = 10_000) -> list[Shape]:
    return [(16 + 7 * index % 241,) for index in range(count)]


def filled(shapes: list[Shape], dtype: torch.dtype, device: str = "cpu") -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)

    def uniform(shape: Shape, kind: torch.dtype, low: float, high: float) -> torch.Tensor:
        empty = torch.empty(shape, dtype=kind, device=device)
        return empty.uniform_(low, high, generator=generator)

    if dtype.itemsize > 1:
        return [uniform(shape, dtype, -0.05, 0.05) for shape in shapes]
    # Quantized weights are scaled to fill their range.
    low = -127 if dtype.is_signed else 0
    return [uniform(shape, torch.float32, low, low + 254).to(dtype) for shape in shapes]


def total_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
