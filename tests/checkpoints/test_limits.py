"""Small files that describe far more than they hold, and real ones that come near the limits."""

import json

import pytest
import torch

from ddpwatch.checkpoints import open_checkpoint
from ddpwatch.checkpoints.stored import Chunk, Spec, from_chunks
from ddpwatch.core.boxes import Box


def shared(depth, container=list):
    value = torch.ones(1)
    for _ in range(depth):
        value = container([value, value])
    return value


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: shared(60), "the same items over and over"),
        (lambda: shared(60, tuple), "the same items over and over"),
        (lambda: [[torch.ones(1), *range(10_000)]] * 10_000, "the same items over and over"),
        (lambda: torch.ones(1).expand(2**40), "repeat 1,099,511,627,775 elements"),
        (lambda: torch.ones(2**11).as_strided([2**9] * 4, [1] * 4), "expanded views repeat"),
        (lambda: [torch.ones(1).expand(2**27) for _ in range(3)], "expanded views repeat"),
        (lambda: torch.ones([1] * 60_000), "60,000 dimensions; the limit is 64"),
        (lambda: {"x" * 20_000: torch.ones(1)}, "more than 10,000 characters"),
    ],
)
def test_a_file_beyond_a_limit_is_refused(diff, make, words):
    assert words in diff({"w": make()}, "model_0.pt").trouble


def test_the_dimensions_of_a_safetensors_file(diff, tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1] * 60_000, "data_offsets": [0, 1]}})
    (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\0")
    assert "60,000 dimensions" in diff("a", "a").trouble


def test_chunks_that_cut_every_axis():
    boxes = [
        Box((0,) * n + (1,) + (0,) * (59 - n), (1,) * (n + 1) + (2,) * (59 - n)) for n in range(60)
    ]
    chunks = [Chunk(box, None) for box in [*boxes, Box.all_of([1] * 60)]]
    assert "more than 8 axes" in from_chunks(Spec("uint8", (2,) * 60), chunks).reason


def test_what_real_files_share_and_expand_is_within_the_limits(diff):
    block = torch.nn.TransformerEncoderLayer(4, 1, 4)
    model = torch.nn.Sequential(*[block] * 96)
    model.register_buffer("mask", torch.ones(512, 512).expand(16, 1, 512, 512))
    torch.save(model, "shared.pt")
    assert set(open_checkpoint("shared.pt").names) == set(model.state_dict())
    assert diff({"w": torch.ones([1] * 64)}, "model_0.pt").code == 0
