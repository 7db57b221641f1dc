"""Counts and distances are exact, and odd values get the right verdict."""

import math

import pytest
import torch

from ddpwatch.checkpoints import stored
from ddpwatch.checkpoints.files import Region
from tests.checkpoints.samples import WRITERS

pytestmark = pytest.mark.usefixtures("tiny_blocks")


@pytest.fixture
def change(diff):
    def compare(a, b):
        result = diff({"w": a}, {"w": b}, "--json")
        assert result.code == len(result.differences)
        return result.differences.get("w")

    return compare


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "float32",
        "bfloat16",
        "float16",
        "float8_e4m3fn",
        "complex128",
        "int8",
        "uint16",
        "bool",
    ],
)
def test_figures_match_a_direct_computation(dtype, change):
    torch.manual_seed(0)
    a, b = (torch.rand(2, 6, 9) * 50 - 9).relu().to(getattr(torch, dtype))
    b[:2] = a[:2]
    wide_a, wide_b = a.to(torch.complex128), b.to(torch.complex128)
    gaps = (wide_a - wide_b).abs()
    found = change(a, b.t().contiguous().t())
    assert found["differing_elements"] == gaps.count_nonzero()
    assert found["first_index"] == gaps.nonzero()[0].tolist()
    assert found["max_abs"] == gaps.max()
    assert found["distance"] == pytest.approx(float(gaps.norm()), rel=1e-12)
    assert found["relative_distance"] == pytest.approx(
        float(gaps.norm() / wide_a.norm()), rel=1e-12
    )


@pytest.mark.parametrize("write", WRITERS)
def test_one_flipped_bit_is_found_in_every_format(write, diff, tmp_path):
    a = {"w": torch.ones(6, 9), "v": torch.ones(2)}
    b = {"w": torch.ones(6, 9), "v": torch.ones(2)}
    assert diff(a, write(b, tmp_path / "same")).code == 0
    b["w"].view(torch.int32)[5, 8] ^= 1
    found = diff(a, write(b, tmp_path / "flipped"), "--json").differences["w"]
    assert (found["first_index"], found["distance"]) == ([5, 8], 2.0**-23)


@pytest.mark.parametrize("write", WRITERS)
def test_no_format_reads_a_large_tensor_whole(write, diff, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_ELEMENTS", 1 << 12)
    large = torch.rand(512, 512)
    a, b = (write({"w": large + n, "v": torch.ones(2)}, tmp_path / str(n)) for n in (0, 1))
    read, lengths = Region.read, []

    def noting_read(region, start, size):
        lengths.append(size)
        return read(region, start, size)

    monkeypatch.setattr(Region, "read", noting_read)
    assert diff(a, b, "--json").differences["w"]["differing_elements"] == large.numel()
    assert sum(lengths) >= 2 * large.nbytes
    assert max(lengths) <= large.nbytes // 4


def test_nan_equals_itself_and_does_not_hide_other_changes(change):
    a = torch.tensor([math.nan, math.inf, 1.0, 2.0])
    assert change(a, a.clone()) is None
    found = change(a, torch.tensor([math.nan, math.inf, math.nan, 5.0]))
    assert (found["differing_elements"], found["non_finite_elements"]) == (2, 1)
    assert found["distance"] == 3.0


def test_the_sign_of_zero_is_a_difference_and_is_explained(diff):
    result = diff({"w": torch.tensor([0.0])}, {"w": torch.tensor([-0.0])})
    assert result.code == 1
    assert "only the sign of zero" in result.out


@pytest.mark.parametrize(
    ("a", "b", "dtype", "distance"),
    [
        (2**62, 2**62 + 1, torch.int64, 1.0),
        (-(2**63), 2**63 - 1, torch.int64, 2.0**64),
        (2**63 - 1, 2**63, torch.uint64, 1.0),
        (0, 255, torch.uint8, 255.0),
        (1e300, -1e300, torch.float64, 2e300),
        (0.0, 5e-324, torch.float64, 5e-324),
        (1.7e308, -1.7e308, torch.float64, None),
    ],
)
def test_extreme_values_neither_wrap_nor_vanish(a, b, dtype, distance, change):
    found = change(torch.tensor(a, dtype=dtype), torch.tensor(b, dtype=dtype))
    assert (found["differing_elements"], found["distance"]) == (1, distance)


def test_a_cast_is_told_from_a_change(change):
    a = torch.randn(20)
    assert change(a, a.bfloat16())["cast"]
    assert change(a.half(), a)["cast"]
    assert not change(a, a.bfloat16() + 1)["cast"]
    found = change(a.half(), a.half().float())
    assert (found["kind"], found["differing_elements"]) == ("dtype", 0)


def test_empty_tensors_still_have_a_shape_and_a_dtype(change):
    assert change(torch.empty(0, 3), torch.empty(0, 3)) is None
    assert change(torch.empty(0, 3), torch.empty(0, 4))["kind"] == "shape"
    assert change(torch.empty(0), torch.empty(0).half())["kind"] == "dtype"


def test_a_packed_dtype_has_a_count_but_no_distance(change):
    a, b = torch.tensor([[1, 2, 3], [1, 2, 4]], dtype=torch.uint8).view(torch.bits8)
    found = change(a, b)
    assert (found["differing_elements"], found["distance"]) == (1, None)


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def test_sparse_tensors_too_large_to_make_dense(change):
    shape = (10**8, 10**8)
    a = sparse([[1, 7], [2, 9]], [1.0, 2.0], shape)
    assert change(a, sparse([[7, 1, 1], [9, 2, 2]], [2.0, 0.5, 0.5], shape)) is None
    found = change(a, sparse([[1, 7, 5], [2, 9, 6]], [1.0, 6.0, 3.0], shape))
    assert (found["differing_elements"], found["distance"]) == (2, 5.0)
    assert found["first_index"] == [5, 6]


def test_sparse_rows_and_sparse_against_dense(change):
    dense = torch.eye(4)
    assert change(dense.to_sparse(1), dense.to_sparse()) is None
    found = change(dense, dense.to_sparse())
    assert (found["kind"], found["differing_elements"]) == ("layout", 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_equal_levels_with_another_scale_differ(change):
    a, b = (torch.quantize_per_tensor(torch.tensor([s]), s, 0, torch.qint8) for s in (0.5, 2.0))
    assert change(a, a.clone()) is None
    assert change(a, b)["distance"] == 1.5
