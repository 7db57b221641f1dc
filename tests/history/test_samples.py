"""The tokens of sampled tensors."""

import gc
import random

import pytest
import torch

from ddpwatch.core.step_history import NON_FINITE, NON_ZERO, setting_value
from ddpwatch.fingerprints import cuda, samples
from ddpwatch.fingerprints.cuda import Pool
from ddpwatch.fingerprints.samples import Request, RowMemory

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


class Reader:
    def __init__(self, *requests, gpu=None):
        self.memory, self.count = RowMemory(gpu), len(requests)
        self.reader, self.step = self.memory.reader(requests), 0

    def start(self, *values):
        self.step += 1
        self.reader.read(list(values), self.memory.start_of(self.step))

    def words(self):
        start = self.memory.start_of(self.step)
        return self.memory.words[start : start + self.count].tolist()

    def __call__(self, *values):
        self.start(*values)
        return self.words()


@pytest.fixture
def token():
    reader = Reader(Request(0))
    return lambda value: reader(value)[0]


@pytest.mark.parametrize("size", [1, 7, 8, 63, 256, 257, 1001])
def test_256_bytes_are_read_from_the_first_to_the_last(token, size):
    data = torch.zeros(size, dtype=torch.uint8)
    clean, seen = token(data), []
    for at in range(size):
        data[at] = 128
        seen += [at] * (token(data) != clean)
        data[at] = 0
    assert (seen[0], seen[-1]) == (0, size - 1)
    assert min(size, 249) <= len(seen) <= 256


def test_the_token_depends_on_the_bytes_and_not_on_their_address(token):
    chance = random.Random(0)
    for _ in range(50):
        values = torch.randn(chance.randrange(1, 3000)).to(chance.choice(FLOATS))
        shifted = torch.cat([values[:1], values])[1:]
        assert token(values) == token(shifted) == token(torch.nn.Parameter(values.clone()))
        changed = [values * 2, -values, values.flip(0) if len(values) > 1 else values + 1]
        assert len({token(values), *map(token, changed)}) == 4


@pytest.mark.parametrize("dtype", FLOATS)
def test_flags(token, dtype):
    limits = torch.finfo(dtype)
    cases = {0.0: 0, limits.tiny / 4: NON_ZERO, limits.max: NON_ZERO, limits.min: NON_ZERO}
    cases |= dict.fromkeys([torch.inf, -torch.inf, torch.nan], NON_ZERO | NON_FINITE)
    for value, flags in cases.items():
        for at in range(5):
            values = torch.full([5], -0.0, dtype=dtype)
            values[at] = value
            assert token(values) & (NON_ZERO | NON_FINITE) == flags


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_memory_that_is_not_there_is_not_read(token):
    class Wrapper(torch.Tensor):
        pass

    freed, shrunk = torch.ones(5000), torch.ones(5000)
    views = freed[1000:], shrunk[1000:]
    assert all(map(token, views))
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(8000)
    eye = torch.eye(40)
    others = [torch.ones(9, device="meta"), torch.ones(1).expand(10**9), eye.t(), eye.to_sparse()]
    others += [
        eye.to_sparse_csr(),
        eye.to_mkldnn(),
        eye.as_subclass(Wrapper),
        torch.ones(0),
        "text",
    ]
    assert not any(map(token, [freed, *views, *others]))
    assert token(None) not in (0, token(torch.zeros(1)))


def test_a_parameter_is_followed_to_its_new_storage(token):
    parameter = torch.nn.Parameter(torch.ones(500))
    token(parameter)
    parameter.data = parameter.data[:70]
    assert token(parameter) == token(torch.ones(70))
    parameter.data = torch.zeros(70)
    assert token(parameter) == token(torch.zeros(70))


def test_values_of_numbers_and_of_scalar_tensors():
    reader = Reader(Request.value(0), Request.value(1, 1))
    for value in (0.25, 0, True, torch.tensor(0.25), torch.zeros(1, dtype=torch.float64)):
        words = reader(value, (None, value))
        assert all(words) and list(map(setting_value, words)) == [float(value)] * 2
    for value in (None, "auto", torch.ones(2), torch.tensor(3), 10**400):
        assert reader(value, value) == [0, 0]


def test_pinned_memory_is_lent_again_only_after_the_last_token_has_arrived(monkeypatch):
    monkeypatch.setattr(cuda, "pool", Pool(lambda size: torch.empty(size, dtype=torch.uint8)))
    addresses = []
    for arrived in (False, True, True):
        memory = RowMemory(torch.device("cuda", 0))
        memory.words[1], memory.words[500] = 500, arrived  # As a launch leaves them.
        addresses.append(memory.address)
        del memory
        gc.collect()
    assert addresses[0] != addresses[1] == addresses[2]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_same_tokens_without_waiting_and_not_in_a_capture():
    gpu = torch.device("cuda", 0)
    assert samples.works_on(gpu)
    tensors = [torch.randn(size).to(dtype)[1:] for size in (2, 99, 50_001) for dtype in FLOATS]
    requests = [Request(at, 32) for at in range(len(tensors))]
    moved, reader = [torch.cat([t[:1], t]).to(gpu)[1:] for t in tensors], Reader(*requests, gpu=gpu)
    torch.cuda._sleep(3_000_000_000)
    assert not any(reader(*moved))
    torch.cuda.synchronize()
    assert reader.words() == Reader(*requests)(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        moved[0].add_(1)
        reader.start(*moved)
    graph.replay()
    torch.cuda.synchronize()
    assert not any(reader.words())
