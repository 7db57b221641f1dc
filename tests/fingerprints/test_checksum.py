"""The checksum of gradients and optimizer state. test_quality.py has what it must notice."""

import math

import pytest
import torch

from ddpwatch.fingerprints import fingerprint, plain, start
from ddpwatch.fingerprints.reading import ChecksumTable, start_checksums, start_fingerprints
from tests.fingerprints import specification
from tests.fingerprints.samples import DTYPES, normal, random_bits
from tests.wrappers import Wrapper


def checksums(*tensors):
    return start(tensors, checksums=True).result()


@pytest.mark.parametrize("length", [9, 16, 63, 64, 4095, 4097, 16_384, 40_001])
def test_follows_the_specification(backend, length):
    data = random_bits(length, torch.uint8)
    expected = specification.checksum(bytes(data.tolist()))
    assert backend.checksums([data]) == [(expected, True)]


def test_depends_on_neither_threads_nor_strides(monkeypatch):
    tensor = normal(1500, 1001)
    expected = checksums(tensor).hashes
    torch.set_num_threads(3)
    monkeypatch.setattr(plain, "COPY_BYTES", 1 << 16)
    assert checksums(tensor, tensor.t().contiguous().t()).hashes == expected * 2


@pytest.mark.parametrize("dtype", [d for d in DTYPES if "e8m0" not in str(d)], ids=str)
def test_tells_whether_any_value_is_not_zero(backend, dtype):
    tensors = [torch.full([17_001], zero).to(dtype) for zero in (0.0, -0.0)]
    for place in (0, 9000, 16_500, 17_000):
        tensors.append(torch.zeros(17_001).index_fill(0, torch.tensor(place), 1).to(dtype))
    assert [non_zero for _, non_zero in backend.checksums(tensors)] == [False] * 2 + [True] * 4


def non_zero(batch):
    (found := ChecksumTable()).extend(batch)
    return list(found.non_zero)


def test_a_long_list_is_read_in_pieces_with_the_same_result(monkeypatch):
    monkeypatch.setattr("ddpwatch.fingerprints.reading._TENSORS_PER_READ", 2)
    tensors = [
        normal(9),
        torch.zeros(9),
        torch.tensor(-3.0),
        torch.empty(9, device="meta"),
        normal(5),
    ]
    found = start_checksums(tensors).result()
    assert found.values == checksums(*tensors).hashes
    table, batch = start_fingerprints(tensors).result(), start(tensors).result()
    assert (table.hashes, table.unreadable) == (batch.hashes, batch.unreadable)
    assert b"".join(map(table.record, range(5))) == batch.records
    assert (list(found.non_zero), found.sizes[found.values[2]]) == ([1, 0, 1, 0, 1], 3)


def test_nan_and_the_smallest_value_are_not_zero():
    batch = checksums(torch.full([9], math.nan), torch.full([9], 1e-45), torch.empty(0))
    assert non_zero(batch)[:3] == [1, 1, 0]


def test_a_sparse_gradient_is_its_values_and_their_places():
    dense = normal(40, 8) * (normal(40, 1, seed=1) > 0)
    sparse = [dense.to_sparse(1), dense.roll(1, 0).to_sparse(1), dense.to_sparse(1) * 0]
    batch = checksums(*sparse, dense.to_sparse(1))
    assert len(set(batch.hashes)) == 3 and batch.hashes[0] == batch.hashes[3]
    assert non_zero(batch)[:3] == [1, 1, 0]


def test_only_scalars_keep_their_fingerprint():
    step = torch.tensor(7.0)
    batch = checksums(step, Wrapper((), value=step), normal(3), normal(3, 3).t())
    assert batch[:] == [*fingerprint([step, step]), None, None]
    assert batch[0].norm() == 7 and non_zero(batch)[0]
