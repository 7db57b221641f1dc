"""Every compiled kernel against the reference."""

import array
import math

import pytest
import torch

from ddpwatch import _native
from ddpwatch.core.fingerprint import Sums
from ddpwatch.fingerprints import Pending, reference
from ddpwatch.fingerprints.spans import DTYPE_OF_FORMAT, FORMAT_OF_DTYPE, Spans
from tests.fingerprints.samples import SUITES, VECTORISED, assert_same, by_reference, normal

SMALL_FLOATS = [d for d in DTYPE_OF_FORMAT.values() if d.is_floating_point and d.itemsize <= 2]


@pytest.mark.parametrize("suite", SUITES)
def test_agrees_with_the_reference(compiled, suite):
    assert_same(compiled(*suite(compiled.device)), by_reference(*suite()))
    assert compiled.checksums(suite(compiled.device)) == by_reference.checksums(suite())


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_decodes_small_floats_as_torch_does(backend, dtype):
    if dtype.itemsize == 1:
        bits = torch.arange(256).to(torch.uint8)
    else:
        bits = torch.cat([torch.arange(0, 2**16, 256), torch.arange(1, 2**16, 257)]).to(torch.int16)
    values = bits.view(dtype)
    for value, found in zip(values.double().tolist(), backend(*values.split(1)), strict=True):
        assert found.finite == math.isfinite(value)
        assert found.norm() == (abs(value) if found.finite else math.inf)


@pytest.mark.parametrize("dtype", [*VECTORISED, torch.float64], ids=str)
def test_finite_is_exact(backend, dtype):
    mask = torch.full([64, 64], torch.finfo(dtype).min, dtype=dtype).triu(1)
    broken = [mask.clone() for _ in range(3)]
    broken[0][0, 0], broken[1][31, 5], broken[2][63, 63] = math.nan, math.inf, -math.inf
    batch = backend.batch([mask, *broken])
    assert list(batch.non_finite) == [1, 2, 3]
    assert [found.finite for found in batch] == [True, False, False, False]


def test_a_mask_that_overflows_float32_keeps_a_usable_sketch(backend):
    mask = torch.full([256, 256], torch.finfo(torch.float32).min).triu(1)
    (found,) = backend(mask)
    assert 1 / 1.5 < found.norm() / mask.double().norm().item() < 1.5


def test_offsets_past_32_bits(compiled):
    def read(kernel, device):
        spans = Spans(torch.empty(0, device=device).device)
        for position, dtype in enumerate([*VECTORISED, torch.uint8]):
            tensor = normal(5001, dtype=dtype).to(device)
            spans.add(position, tensor, 2**45 - _native.SPAN_ALIGNMENT, FORMAT_OF_DTYPE[dtype])
        spans.add(4, tensor, 2**45 - _native.SPAN_ALIGNMENT, _native.CHECKSUM_REQUEST)
        return Pending(5, [(spans.positions, kernel.read(spans))], {}).result(timeout=60)

    found, expected = read(compiled.kernel, compiled.device), read(reference.KERNEL, "cpu")
    assert_same(found[:4], expected[:4])
    assert found.hashes[4] == expected.hashes[4]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ([1, 2, 3], "four numbers"),
        ([0, 16, 0, 1], "address is null"),
        ([0, 0, 16, 1], "offset is not aligned"),
        ([0, 0, 0, 99], "format is unknown"),
    ],
)
def test_the_extension_refuses_a_malformed_table(table, cause):
    with pytest.raises(ValueError, match=cause):
        _native.cpu_read("portable", array.array("Q", table), 1)


@pytest.mark.parametrize(
    ("count", "part", "cause"),
    [
        (1, ([0, 0], Sums().pack()), "one record for each position"),
        (1, ([1], Sums().pack()), "out of range"),
        (2**62, ([], b""), "too many records"),
    ],
    ids=["short", "misplaced", "huge"],
)
def test_the_extension_refuses_malformed_parts(count, part, cause):
    with pytest.raises(ValueError, match=cause):
        _native.combine(count, [part])
