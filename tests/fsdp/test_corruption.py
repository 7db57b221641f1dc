"""An all-gather that delivers wrong bytes is named, down to the element."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import ddpwatch
from ddpwatch.compat.internals import in_backward
from tests.fsdp import jobs
from tests.fsdp.jobs import fsdp1, fsdp2, mesh, tampering, with_tp
from tests.training import adam, backward

EVERYONE = (0, 1, 2, 3)


def corrupting(build, ranks, element, *, backward_only=False, sharing=1, **options):
    """In step 4, one bit of each unit's gather is wrong on these ranks."""

    def job(rank, watch):
        model, raised = build(), []
        watch(model, optimizer := adam(model, foreach=False), **{"every": 2} | options)

        def flip(output):
            if rank in ranks and step == 4 and (in_backward() or not backward_only):
                output.view(torch.int16 if output.itemsize == 2 else torch.int32)[element] ^= 1

        for step in range(1, 7):
            with tampering(flip):
                backward(model, optimizer, step, rank // sharing)
            try:
                optimizer.step()
            except ddpwatch.DivergenceError:
                raised.append(step)
        return raised

    return job


BF16 = partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
HYBRID1 = lambda: fsdp1(strategy="HYBRID_SHARD", device_mesh=mesh(2, 2))  # noqa: E731
# Each of four ranks sends 3 x 6 + 3 + 10 + 1 = 32 elements of the root unit, stem.weight first.
JOBS = {
    "one rank": corrupting(fsdp2, [2], 7),
    "one rank, in bf16": corrupting(BF16, [2], 7),
    "every rank alike": corrupting(fsdp2, EVERYONE, 32 + 7),
    "backward only": corrupting(fsdp2, [3], 7, backward_only=True),
    "regathered": corrupting(partial(fsdp2, reshard_after_forward=2), [3], 7, backward_only=True),
    "hybrid": corrupting(lambda: fsdp2(mesh=mesh(2, 2)), [2], 7),
    "tensor parallelism": corrupting(with_tp, [3], 7, sharing=2),
    "FSDP1": corrupting(fsdp1, [1], 73),
    "FSDP1, every rank alike": corrupting(partial(fsdp1, use_orig_params=True), EVERYONE, 31),
    "FSDP1, hybrid": corrupting(HYBRID1, [0], 7),
    "raise": corrupting(fsdp2, [2], 7, on_divergence="raise"),
    "tolerated": corrupting(fsdp2, [0], 7, tolerance=1e-4),
    "ignored": corrupting(fsdp2, [2], 7, ignore=["stem.*", "*.up.weight"]),
}


@pytest.fixture(scope="module")
def found():
    return jobs.outcomes(__name__, "JOBS", 4)


@pytest.mark.parametrize(
    ("name", "tensor", "index", "cohorts", "outliers"),
    [
        ("one rank", "stem.weight", (1, 1), ((0, 1, 3), (2,)), [2]),
        ("one rank, in bf16", "stem.weight", (1, 1), ((0, 1, 3), (2,)), [2]),
        ("every rank alike", "stem.weight", (4, 1), ((1,),), [0, 1]),
        ("backward only", "blocks.1.up.weight", (0, 7), ((0, 1, 2), (3,)), [3]),
        ("regathered", "blocks.1.up.weight", (0, 7), ((0, 1, 2), (3,)), [3]),
        ("hybrid", "stem.weight", (1, 1), ((2,), (3,)), [2]),
        ("tensor parallelism", "stem.weight", (1, 1), ((1,), (3,)), [1, 3]),
        ("FSDP1", "head.weight", (0, 3), ((0, 2, 3), (1,)), [1]),
        ("FSDP1, every rank alike", "stem.weight", (5, 1), ((1,),), [0, 1]),
        ("FSDP1, hybrid", "stem.weight", (1, 1), ((0,), (1,)), [0]),
    ],
)
def test_the_tensor_the_element_and_the_ranks(found, name, tensor, index, cohorts, outliers):
    for outcome in found[name]:
        report = outcome.first
        assert (report.cause, report.step, report.last_good_step) == ("gather_corrupted", 4, 2)
        assert (tensor, index, cohorts) in [(f.name, f.index, f.cohorts) for f in report.findings]
        assert sorted(outlier.rank for outlier in report.outliers) == outliers
        assert all(outlier.host for outlier in report.outliers)
        assert not outcome.errors
    assert f"(rank {outliers[0]})" in found[name][0].first.suspects[0].fix


def test_it_ends_with_the_next_good_gather(found):
    assert [report.status for report in found["one rank"][0].reports[-2:]] == [
        "diverged",
        "in_sync",
    ]


def test_ranks_raise_together(found):
    assert [outcome.value for outcome in found["raise"]] == [[4]] * 4


@pytest.mark.parametrize("name", ["tolerated", "ignored"])
def test_tolerance_and_ignore_apply(found, name):
    assert [report.status for report in found[name][0].reports[1:]] == ["in_sync"] * 4
