"""The test computation: seeded products, attention, a norm and an update, each run twice."""

import functools
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ddpwatch.compat import internals
from ddpwatch.compat.world import uuid_of
from ddpwatch.compute import likeness
from ddpwatch.compute.repeats import Repeats, Run
from ddpwatch.compute.updates import UPDATE
from ddpwatch.core.computations import Computation, DeviceTest
from ddpwatch.core.text import dtype_name, token

DEVICE_TYPES = ("cpu", "cuda")
_PRODUCTS, _SHAPES = ("addmm", "mm"), 3
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ALIGNMENT = 256
_HEAD_SIZE = 64
_SMALLEST = 64
_EXPONENTS = {torch.float32: (-24, 8), torch.bfloat16: (-24, 8), torch.float16: (-10, 2)}
"""Operands are scaled by a power of two in this range, since some faults need certain values."""


class _Limits(NamedTuple):
    """The largest sizes of a case."""

    columns: int
    inner: int
    rows: int
    attention: tuple[int, int]
    """Its heads and tokens."""


_GPU = _Limits(2048, 1024, 1 << 15, (32, 1024))
"""A GPU needs a large grid to use each of its multiprocessors."""
_CPU = _Limits(1024, 512, 32, (1, 32))
_RESULT_SIZE, _OPERAND_SIZE = 3 << 20, 3 << 19
"""In elements. They keep the test within 26 MiB, since cuBLAS's workspace may add 33 more."""

_Draw = Callable[..., Tensor]
"""Returns random values of the shape that its arguments give."""


class Cases:
    """One device's test computation. Its cases are fixed, so that each kernel loads only once."""

    def __init__(
        self,
        device: torch.device,
        weights: Iterable[Sequence[int]],
        dtypes: Collection[torch.dtype],
    ) -> None:
        """Takes the whole shapes and the dtypes of the job's weights."""
        self.device, self._generator = device, torch.Generator(device)
        self._cases = tuple(_choose(device, weights, dtypes))
        self._pool_size = max(map(_largest_operand, self._cases)) + 4 * _ALIGNMENT
        self._described: tuple[object, DeviceTest] | None = None

    def run(self, seeds: Iterable[int], repeats: Repeats) -> None:
        """Runs each case twice for each seed. Call it within `isolated`."""
        tuned = _PRODUCTS if likeness.tunes_products(self.device) else ()
        cases = [(at, case) for at, case in enumerate(self._cases) if case.operator not in tuned]
        for seed in seeds:
            try:
                pool = torch.empty(self._pool_size, dtype=torch.float32, device=self.device)
            except torch.OutOfMemoryError:
                return
            pool.uniform_(-1, 1, generator=self._generator.manual_seed(seed))
            chance = random.Random(seed)
            for place, case in cases:
                dtype = getattr(torch, case.dtype)
                scale = 2.0 ** chance.randint(*_EXPONENTS[dtype])
                prepare = _OPERATORS[case.operator]
                operands = functools.partial(prepare, _drawing(pool, dtype), scale, *case.shape)
                repeats.run_twice(Run(case, str(self.device), place), operands)
            del pool, operands

    def describe(self, flags: object) -> DeviceTest:
        """`flags` are those of `likeness`, under which it has run."""
        if not self._described or self._described[0] != flags:
            key = token(repr((self._cases, likeness.model(self.device), flags)))
            test = DeviceTest(str(self.device), uuid_of(self.device), self._cases, key)
            self._described = flags, test
        return self._described[1]


def _choose(
    device: torch.device, weights: Iterable[Sequence[int]], dtypes: Collection[torch.dtype]
) -> Iterator[Computation]:
    """Takes the most frequent shapes, which all stages of a pipeline have in common."""
    limits, used = _CPU, [each for each in _FLOATS if each in dtypes or each is torch.float32]
    attention = used[-1:]
    if device.type != "cpu":  # Autocast cannot be seen from an optimizer's hook.
        recent = torch.cuda.get_device_capability(device) >= (8, 0)
        limits, used = _GPU, [each for each in _FLOATS if recent or each is not torch.bfloat16]
        attention = [torch.bfloat16] * recent
    counts = Counter(
        (_within(math.prod(shape[1:]), limits.inner), _within(shape[0], limits.columns))
        for shape in weights
        if len(shape) > 1
    )
    ranked = sorted(counts, key=lambda shape: (counts[shape], shape), reverse=True)
    repeated = [each for each in ranked if counts[each] > 1] or ranked
    shapes = sorted(repeated[:_SHAPES], reverse=True) or [(_SMALLEST, _SMALLEST)]
    for place, operator in enumerate(sorted(_PRODUCTS * _SHAPES)):
        inner, columns = shapes[(place + (operator == "mm")) % len(shapes)]
        rows = min(limits.rows, _RESULT_SIZE // columns // 8 * 8)
        inner = min(inner, _OPERAND_SIZE // rows // 8 * 8)
        yield Computation(operator, dtype_name(used[place % len(used)]), (rows, inner, columns))
    for dtype in attention:
        yield Computation("attention", dtype_name(dtype), (*limits.attention, _HEAD_SIZE))
    yield Computation("layer_norm", "float32", (rows, inner))
    yield Computation(UPDATE, "float32", (rows * inner // 4,))


def _within(size: int, limit: int) -> int:
    return min(max(size, _SMALLEST), limit)


def _largest_operand(case: Computation) -> int:
    if case.operator in _PRODUCTS:
        rows, inner, columns = case.shape
        return max(rows, columns) * inner
    return math.prod(case.shape)


def _drawing(pool: Tensor, dtype: torch.dtype) -> _Draw:
    """Drawing is slow on a CPU, so operands are overlapping parts of one pool of random values."""
    starts = itertools.count(0, _ALIGNMENT)

    def draw(*shape: int) -> Tensor:
        start = next(starts)
        return pool[start : start + math.prod(shape)].view(shape).to(dtype)

    return draw


def _addmm(draw: _Draw, scale: float, rows: int, inner: int, columns: int) -> Callable[[], Tensor]:
    """As in a linear layer's forward pass."""
    inputs, weight, bias = draw(rows, inner) * scale, draw(columns, inner), draw(columns) * scale
    return functools.partial(torch.addmm, bias, inputs, weight.t())


def _mm(draw: _Draw, scale: float, rows: int, inner: int, columns: int) -> Callable[[], Tensor]:
    """As in its backward pass."""
    return functools.partial(torch.mm, (draw(inner, rows) * scale).t(), draw(inner, columns))


def _attention(draw: _Draw, scale: float, *shape: int) -> Callable[[], Tensor]:
    query, key, value = draw(1, *shape), draw(1, *shape), draw(1, *shape) * scale
    return functools.partial(internals.flash_attention, query, key, value)


def _layer_norm(draw: _Draw, scale: float, rows: int, width: int) -> Callable[[], Tensor]:
    inputs, weight, bias = draw(rows, width), draw(width) * scale, draw(width) * scale
    return functools.partial(torch.layer_norm, inputs, (width,), weight, bias)


def _update(draw: _Draw, scale: float, *shape: int) -> Callable[[], Tensor]:
    """Adam's arithmetic. The update is as large as the weights, so they hide few of its bits."""
    weights, gradient, moment = draw(*shape), draw(*shape) * scale, draw(*shape) * scale
    squares = moment.square() + gradient.square()
    return lambda: weights.addcdiv(moment.lerp(gradient, 0.1), squares.sqrt())


_OPERATORS: dict[str, Callable[..., Callable[[], Tensor]]] = {
    "addmm": _addmm,
    "mm": _mm,
    "attention": _attention,
    "layer_norm": _layer_norm,
    UPDATE: _update,
}
