"""Every kind of tensor is either read in logical order or listed as unreadable."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from ddpwatch import _native
from ddpwatch.fingerprints import fingerprint, plain, start
from ddpwatch.fingerprints.spans import FORMAT_OF_DTYPE
from tests.fingerprints import specification
from tests.fingerprints.samples import assert_same, normal, random_bits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on its rarer tensors

VIEWS = {
    "transposed": lambda t: t.transpose(0, 3),
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "stepped": lambda t: t[1:, ::2, :, 1::3],
    "column": lambda t: t.view(-1, 7)[:, 3],
    "expanded": lambda t: t[:, :1].expand(-1, 9, -1, -1),
    "overlapping": lambda t: t.view(-1).unfold(0, 5, 2),
    "scalar": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[:, :0].transpose(0, 2),
}


def dense_copy(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


@pytest.mark.parametrize("dtype", [d for d in FORMAT_OF_DTYPE if ".q" not in str(d)], ids=str)
def test_every_dtype_hashes_as_its_bytes(dtype):
    data = random_bits(40 * dtype.itemsize, torch.uint8)
    stepped = data.view(20, 2, -1)[:, 0]
    found = fingerprint([data.view(dtype), data.view(dtype)[::2]])
    expected = [specification.exact_parts(bytes(t.flatten().tolist()))[0] for t in (data, stepped)]
    assert [f.hash for f in found] == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool, torch.complex128])
def test_views_read_as_their_copies(backend, dtype, monkeypatch):
    monkeypatch.setattr(plain, "COPY_BYTES", _native.SPAN_ALIGNMENT)  # so that pieces cut rows
    base = normal(5, 11, 31, 7, dtype=dtype).to(backend.device)
    views = [view(base) for view in VIEWS.values()]
    assert_same(backend(*views), backend(*map(dense_copy, views)))


def test_lazy_conjugates_and_negatives_are_resolved(backend):
    base = normal(3000, dtype=torch.complex64)
    lazy = base.to(backend.device).conj()
    views = [lazy, lazy.imag, lazy.imag[7]]
    assert views[0].is_conj() and views[1].is_neg() and views[2].is_neg()
    # Not copies of the views: torch's strided copy from a GPU negates twice.
    assert_same(backend(*views), backend(base.conj_physical(), -base.imag, -base.imag[7]))


def test_wrappers_of_plain_memory():
    class Tagged(torch.Tensor):
        pass

    x = normal(50)
    with torch.inference_mode():
        inferred = x.clone()
    parameter = torch.nn.Parameter(x.clone())
    found = fingerprint([x, parameter, parameter * 1, x.as_subclass(Tagged), inferred])
    assert len(set(found)) == 1


def test_torch_modes_do_not_change_the_answer():
    tensors = [normal(40, 50), normal(40, 50).t(), normal(4, 5).to_sparse()]
    expected = fingerprint(tensors)
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert_same(fingerprint(tensors), expected)


def test_keeps_no_hold_on_a_parameter():
    parameter = torch.nn.Parameter(normal(8, 8).t())
    pending = start([parameter])
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.zeros(1)))
    assert pending.result()[0] == fingerprint([normal(8, 8).t()])[0]


def test_sparse_layouts_and_orders_agree(backend):
    dense = normal(40, 60) * (normal(40, 60, seed=1) > 1)
    coo = dense.to_sparse()
    indices, halves = coo.indices().flip(1).repeat(1, 2), coo.values().flip(0).repeat(2) / 2
    repeated = torch.sparse_coo_tensor(indices, halves, dense.shape)
    first, *others = backend(coo, repeated, dense.to_sparse_csr(), dense.to_sparse_csc())
    assert_same(others, [first] * 3)
    assert backend(dense.roll(1, 0).to_sparse())[0].hash != first.hash


@pytest.mark.parametrize("sparse_dimensions", [1, 2])
def test_a_sparse_tensor_has_the_sketch_of_its_dense_form(backend, sparse_dimensions):
    dense = normal(70, 60) * (normal(70, 1, seed=1) > 0)
    a, b, empty = backend(dense, dense.to_sparse(sparse_dimensions), (dense * 0).to_sparse())
    assert math.dist(a.sketch, b.sketch) < 1e-6 * a.norm()
    assert empty.norm() == 0


@pytest.mark.skipif(not hasattr(torch, "quantize_per_tensor"), reason="torch has dropped them")
def test_quantized_tensors_include_their_scaling():
    x, zeros = normal(4, 25).abs(), torch.zeros(4, dtype=torch.int64)
    tensors = []
    for scale in (1, 2):  # the same integers both times
        for dtype in (torch.qint8, torch.quint4x2):
            tensors.append(torch.quantize_per_tensor(x * scale, scale / 8, 0, dtype))
        scales = torch.full([4], scale / 8)
        tensors.append(torch.quantize_per_channel(x * scale, scales, zeros, 0, torch.qint8))
    found = fingerprint(tensors)
    assert len(set(found)) == len(tensors)
    assert fingerprint([tensors[0].clone()])[0] == found[0]


def with_storage_of(nbytes):
    view = torch.ones(100)[10:]
    view.untyped_storage().resize_(nbytes)
    return view


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.empty(4, device="meta"), "meta device"),
        (lambda: torch.empty(8, device="meta")[2:], "meta device"),
        (lambda: with_storage_of(0), "freed or shrunk"),
        (lambda: with_storage_of(396), "freed or shrunk"),
        (lambda: torch.nn.LazyLinear(3).weight, "lazy module"),
        (lambda: FakeTensorMode().from_tensor(torch.ones(3)), "subclass FakeTensor"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested"),
        (lambda: torch._efficientzerotensor(4), "no memory"),
    ],
)
def test_unreadable_tensors_are_listed_and_spare_the_rest(make, reason):
    good = normal(9)
    batch = start([good, make(), good]).result()
    assert list(batch.unreadable) == [1] and reason in batch.unreadable[1]
    assert batch[:] == [*fingerprint([good]), None, *fingerprint([good])]
    with pytest.raises(ValueError, match=f"tensor 1 cannot be fingerprinted: .*{reason}"):
        fingerprint([good, make()])


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        (torch.ones(3), r"call fingerprint\(\[tensor\]\)"),
        ({"weight": torch.ones(3)}, "not a dict"),
        (torch.nn.Linear(1, 1), "not a Linear"),
        ([torch.ones(3), None], "item 1 is a NoneType"),
    ],
)
def test_wrong_arguments(argument, cause):
    with pytest.raises(TypeError, match=cause):
        fingerprint(argument)


def test_no_tensors():
    assert fingerprint(iter([])) == []
