"""However a tensor is cut, its pieces add up to its own fingerprint."""

import itertools
import math
import random
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddpwatch import fingerprint
from ddpwatch.core import boxes
from ddpwatch.core.boxes import Box
from ddpwatch.fingerprints import backends, pieces, plain
from ddpwatch.fingerprints.spans import Kernel
from tests.fingerprints.cuts import assert_adds_up, joined, random_cut, random_tensor, using
from tests.fingerprints.samples import assert_same, by_reference, normal


@pytest.mark.parametrize("seed", range(4))
def test_random_cuts(backend, seed, monkeypatch):
    using(backend.kernel, monkeypatch)
    rng = random.Random(seed)
    for _ in range(8 if backend.kernel.name == "reference" else 40):
        tensor = random_tensor(rng)
        assert_adds_up(tensor, random_cut(rng, Box.all_of(tensor.shape)), rng, backend.device)


@pytest.mark.parametrize("shape", [(3, 400_003), (70_001, 5), (2, 3, 150_001)])
def test_rows_that_are_long_or_many(compiled, shape, monkeypatch):
    using(compiled.kernel, monkeypatch)
    tensor, rng = normal(math.prod(shape)).view(shape), random.Random(0)
    by_reference(tensor)  # Its answer is kept. With threads, it is slow on busy cores.
    torch.set_num_threads(2)
    whole = Box.all_of(shape)
    for axis, size in enumerate(shape):
        cut = [whole.along(axis, 0, 1), whole.along(axis, 1, size - 1)]
        assert_adds_up(tensor, cut, rng, compiled.device)


def test_a_cast_and_a_strided_piece_are_copied_a_little_at_a_time(monkeypatch):
    monkeypatch.setattr(plain, "COPY_BYTES", 8192)
    rng, tensor = random.Random(0), normal(211 * 307).view(211, 307)
    for dtype in (torch.bfloat16, torch.float64, torch.float8_e4m3fn):
        cut = random_cut(rng, Box.all_of(tensor.shape))
        found = joined([pieces.Piece(tensor[box.slices], box, (211, 307), dtype) for box in cut])
        assert_same([found], fingerprint([tensor.to(dtype)]))


def test_replicas_agree_whatever_their_strides(monkeypatch):
    monkeypatch.setattr(plain, "COPY_BYTES", 8192)
    view, box = normal(99 * 101, dtype=torch.bfloat16).view(99, 101)[:, 3:70], Box((0, 3), (99, 67))
    changed = view.clone()
    changed[50, 0] += 1  # In a word that it shares with the next piece.
    held = [pieces.Piece(t, box, (99, 101), t.dtype) for t in (view, view.contiguous(), changed)]
    first, second, third = map(pieces.exact_part, pieces.read_pieces(held))
    assert first == second != third


@pytest.mark.parametrize(("copy_bytes", "edges"), [(1 << 15, 3), (plain.COPY_BYTES, 1000)])
def test_a_stack_gives_each_piece_the_sums_that_it_has_alone(
    compiled, copy_bytes, edges, monkeypatch
):
    using(compiled.kernel, monkeypatch)
    monkeypatch.setattr(plain, "COPY_BYTES", copy_bytes)
    monkeypatch.setattr(pieces, "_EDGES_AT_ONCE", edges)
    rng = random.Random(0)
    for shape in ((), (5, 7), (3, 4, 33), (2, 20_001), (6, 16)):
        like = normal(5 * math.prod(shape)).view(5, *shape).to(compiled.device)
        cut = random_cut(rng, Box.all_of(shape))
        dtype = rng.choice([torch.float32, torch.bfloat16]) if shape else torch.float16
        held = [pieces.Piece(each[box.slices], box, shape, dtype) for each in like for box in cut]
        together = pieces.read_pieces(held)
        alone = [pieces.read_pieces([piece])[0] for piece in held]
        assert list(map(pieces.exact_part, together)) == list(map(pieces.exact_part, alone))
        by_tensor = [together[n : n + len(cut)] for n in range(0, len(held), len(cut))]
        assert_same(pieces.join_each(by_tensor), fingerprint(list(like.to(dtype))))


def test_small_pieces_need_no_operation_of_their_own_but_views():
    """On a GPU, any other operation is a launch or a wait."""

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators[operator] += not operator.is_view
            return operator(*args, **kwargs or {})

    box, counts = Box((0, 3), (5, 3)), []
    for number in (2, 2, 40):  # The first read tests the kernel.
        like, operators = normal(number * 35).view(number, 5, 7), Counter()
        held = [pieces.Piece(each[box.slices], box, (5, 7), torch.bfloat16) for each in like]
        with Counting():
            pieces.read_pieces(held)
        counts.append(+operators)
    assert counts[1] == counts[2]


def test_one_changed_element_is_located_from_pieces():
    rng, tensor = random.Random(1), normal(33 * 35, dtype=torch.bfloat16).view(33, 35)
    (before,) = fingerprint([tensor])
    for flat in rng.sample(range(tensor.numel()), 20):
        changed = tensor.clone()
        changed.view(-1)[flat] += 1
        cut = random_cut(rng, Box.all_of(tensor.shape))
        found = joined([pieces.Piece(changed[b.slices], b, (33, 35), tensor.dtype) for b in cut])
        assert before.locate(found, 2) == flat


def test_a_stream_of_blocks():
    tensor = normal(100_003)
    for dtype, step in itertools.product((torch.float32, torch.bfloat16), (777, 40_001)):
        found = pieces.read_stream(tensor.split(step), len(tensor), dtype)
        assert_same([found], fingerprint([tensor.to(dtype)]))
    assert pieces.read_stream([], 0, torch.float32) == fingerprint([torch.empty(0)])[0]


def test_a_kernel_that_misreads_rows_is_not_used(monkeypatch, caplog):
    cpu = torch.device("cpu")
    right = backends.kernel_for(cpu)

    def read(spans):
        spans.rows[1::2] = [pitch + 16 for pitch in spans.rows[1::2]]
        return right.read(spans)

    monkeypatch.setattr(backends, "kernel_for", lambda _: Kernel("wrong", read))
    assert backends.rows_kernel_for.__wrapped__(cpu).name == right.name
    assert "the wrong kernel cannot read shards on cpu" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_tiling_agrees_with_counting(seed):
    rng = random.Random(seed)
    for _ in range(200):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 4))]
        cut = random_cut(rng, Box.all_of(shape))
        if rng.random() < 0.7:
            cut.remove(rng.choice(cut))
            cut += rng.sample(random_cut(rng, Box.all_of(shape)), rng.randint(0, 1))
        counts = torch.zeros(shape)
        for box in cut:
            counts[box.slices] += 1
        assert boxes.tiles(shape, cut) == bool((counts == 1).all())
        assert (boxes.overlapping(cut) is not None) == bool((counts > 1).any())
        if counts.max() < 2 and counts.min() == 0:
            assert counts[boxes.first_uncovered(shape, cut)] == 0
