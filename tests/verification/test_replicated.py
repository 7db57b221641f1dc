"""`verify` on three ranks that each hold whole tensors. One job runs every scene."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpwatch
from ddpwatch import Cause, Status
from tests.ranks import run_ranks
from tests.verification.models import NAMES, Net, assert_holds, nudged, wrong_ranks

COLLECTIVE = "ddpwatch.verification.collective"


def attempt(*arguments, **options):
    try:
        return ddpwatch.verify(*arguments, **options)
    except (ddpwatch.CheckpointError, TypeError) as error:
        return type(error), str(error)


def job(rank):
    state, seen = Net().state_dict(), {}
    torch.save(state, f"copy-{rank}.pt")
    if rank == 0:
        torch.save(state, "model.pt")
    pair = dist.new_group([1, 2])
    model = DDP(Net(seed=1))
    seen["nobody loaded"] = attempt(model, "model.pt")
    if rank != 2:
        model.module.load_state_dict(state)
    seen["two loaded"] = attempt(model, "model.pt")
    model.module.load_state_dict(state)
    seen["all loaded"] = attempt(model, "model.pt")
    seen["bare"] = attempt(model.module, "model.pt")
    seen["compiled"] = attempt(torch.compile(model, backend="eager"), "model.pt")
    with torch.inference_mode():
        seen["inference mode"] = attempt(model, "model.pt")
    seen["own copies"] = attempt(model, f"copy-{rank}.pt")
    seen["one element"] = attempt(model, nudged(state, "head.weight", (4, 5)) if rank else state)
    seen["two elements"] = attempt(model, nudged(state, "head.weight", rank % 2 * 3 + 1))
    seen["pair"] = attempt(Net(seed=rank - 1), "model.pt", group=pair) if rank else None

    def stage(seed):
        return nn.ModuleDict([list(Net(seed).named_children())[rank]])

    layers = {name: state[name] for name in NAMES - {"shift", "head.weight"}}
    seen["stages"] = attempt(stage(0), layers)
    seen["one stage wrong"] = attempt(stage(int(rank == 1)), state)
    seen["one stranger"] = attempt(nn.Linear(1, 1) if rank == 1 else model, "model.pt")

    if rank == 1:
        os.truncate("copy-1.pt", 900)
    seen["truncated"] = attempt(model, f"copy-{rank}.pt")
    seen["absent"] = attempt(model, "absent.pt" if rank else "model.pt")
    seen["bad argument"] = attempt(None if rank == 0 else model, "model.pt")
    with mock.patch(f"{COLLECTIVE}.pair", side_effect=OSError("boom")) as broken:
        if rank != 2:
            broken.side_effect = ddpwatch.verification.pairing.pair
        seen["fault"] = attempt(model, "model.pt")
    with mock.patch(f"{COLLECTIVE}.answer", side_effect=KeyError("boom")):
        seen["fault in the verdict"] = attempt(model, "model.pt")
    with mock.patch.multiple(COLLECTIVE, _DIFFERENCE_BUDGET=0, _MIN_DIFFERENCES=2):
        seen["over budget"] = attempt(Net(seed=1), "model.pt")
    return seen


@pytest.fixture(scope="module")
def ranks():
    return [rank.value for rank in run_ranks(job, 3)]


@pytest.fixture
def seen(ranks):
    return {scene: value for scene, value in ranks[1].items() if scene != "bad argument"}


def test_every_rank_gets_the_same_answer(ranks):
    for scene in ranks[0].keys() - {"pair", "bad argument"}:
        assert ranks[0][scene] == ranks[1][scene] == ranks[2][scene], scene


@pytest.mark.parametrize(
    "scene", ["all loaded", "bare", "compiled", "inference mode", "own copies", "stages"]
)
def test_ranks_that_hold_the_file(seen, scene):
    assert_holds(seen[scene])
    assert seen[scene].ranks == (0, 1, 2)


def test_ranks_that_agree_with_each_other_but_not_with_the_file(seen):
    report = seen["nobody loaded"]
    assert (report.status, report.checkpoint) == (Status.DIVERGED, "model.pt")
    assert {f.name: f.cohorts for f in report.findings} == dict.fromkeys(NAMES, ((0, 1, 2),))
    assert report.diverged_ranks == 3
    assert "No rank holds" in str(report)


def test_the_rank_that_did_not_load_is_named(seen):
    report = seen["two loaded"]
    assert wrong_ranks(report) == {name: [2] for name in NAMES}
    assert [(outlier.rank, outlier.tensors) for outlier in report.outliers] == [(2, len(NAMES))]
    assert (report.diverged_ranks, report.cause) == (1, Cause.INITIAL_STATE)
    assert "on ranks 0, 1, but not on rank 2" in report.suspects[0].evidence
    assert "rank 2, of 3" in str(report)


def test_the_majority_can_be_wrong(seen):
    (finding,) = seen["one element"].findings
    assert (finding.cohorts, finding.index) == (((1, 2),), (4, 5))
    assert seen["two elements"].findings[0].index is None


def test_a_group_without_rank_0(seen):
    assert seen["pair"].ranks == (1, 2)
    assert wrong_ranks(seen["pair"]) == {name: [2] for name in NAMES}


def test_pipeline_stages_share_one_checkpoint(seen):
    report = seen["one stage wrong"]
    assert wrong_ranks(report) == {name: [1] for name in NAMES if name.startswith("block.")}
    assert report.warnings == (
        "the model has no place for 2 tensors of the checkpoint: shift, head.weight",
    )


def test_one_rank_with_nothing_in_common_makes_it_inconclusive(seen):
    assert seen["one stranger"].status is Status.INCONCLUSIVE
    assert seen["one stranger"].warnings[0].endswith("(on rank 1)")


def test_an_unreadable_file_raises_everywhere_and_names_the_ranks(seen):
    kind, message = seen["truncated"]
    assert kind is ddpwatch.CheckpointError
    assert message.startswith("copy-1.pt: ")
    assert message.endswith("(on rank 1)")
    assert seen["absent"][1].endswith("(on ranks 1, 2)")


def test_a_failure_on_one_rank_leaves_no_other_waiting(ranks, seen):
    assert ranks[0]["bad argument"][0] is TypeError
    for report, rank in ((ranks[1]["bad argument"], 0), (seen["fault"], 2)):
        assert (report.status, report.missing_ranks) == (Status.INCONCLUSIVE, (rank,))
    assert seen["fault"].warnings == ("rank 2 could not compare: OSError: boom",)
    assert seen["fault in the verdict"].status is Status.INCONCLUSIVE


def test_a_large_job_counts_the_tensors_that_it_does_not_list(seen):
    report = seen["over budget"]
    assert (len(report.findings), report.diverged_tensors) == (2, len(NAMES))
    assert "only of its worst tensors" in report.warnings[0]
