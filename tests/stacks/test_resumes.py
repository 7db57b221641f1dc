"""The callbacks' manifests, with the real trainers. The jobs are in resume_jobs.py."""

import re

import pytest

from ddpwatch.trainers import TrainerSession
from tests.ranks import run_ranks
from tests.stacks import resume_jobs
from tests.trainers.outcomes import as_under_torchrun
from tests.verification.models import assert_holds

pytestmark = pytest.mark.stacks


def job(rank, name):
    as_under_torchrun(rank)
    return getattr(resume_jobs, f"with_{name}")()


def outcome(name):
    """Rank 0's results and its log."""
    first, second = run_ranks(job, 2, name)
    assert first.value == second.value
    return first.value, " ".join(first.output.split())


def test_lightning():
    found, log = outcome("lightning")
    assert found["files"] == ["last.ckpt", "step=4.ckpt", "step=4.ckpt.manifest.json"]
    assert found["linked"] is found["sharded"] is found["overwritten"] is None
    assert log.count("every rank holds") == 2
    assert found["moments"].cause == "optimizer_state"
    assert [(f.name, f.index) for f in found["weights"].findings[:1]] == [("net.0.weight", (3, 4))]
    assert list(map(str, found["last good"])) == ["next/step=8.ckpt", "shards/step=4.ckpt", "None"]
    assert "is NOT VERIFIED: it was saved without a manifest" in log


def test_transformers():
    found, log = outcome("transformers")
    assert found["files"] == [f"kept/checkpoint-{n}/ddpwatch-manifest.json" for n in (2, 4)]
    assert_holds(found["folder"])
    assert found["diff"] == 0
    assert found["resumed"] is found["damaged"] is None and log.count("every rank holds") == 1
    assert found["moments"].cause == "optimizer_state"
    assert re.search(r"NOT VERIFIED: \S*checkpoint-4/ddpwatch-manifest.json: truncated", log)
    assert found["blocked"] == 4 and "cannot write a checkpoint's manifest" in log
    assert all(name.startswith("net.") for name in found["bare"])


def test_rotation_loses_no_last_good_checkpoint():
    found, log = outcome("rotation")
    files, kept = ["checkpoint-10", "checkpoint-8", "ddpwatch-last-good"], "ddpwatch-last-good"
    assert found["flip"] == (None, files, f"flip/{kept}/checkpoint-2")
    assert found["its newest"] == ("failed_resume", *found["flip"][1:])
    assert found["its last good"] == (None, files, "flip/checkpoint-10")
    assert found["nan"] == ("non_finite", ["checkpoint-2", kept], "nan/checkpoint-2")
    assert "the resume FAILED: flip/checkpoint-10 was SAVED DURING A FAULT" in log


def test_checkpoints_that_transformers_or_peft_rewrites_are_good():
    found, log = outcome("pretrained")
    for name in ("tied", "adapter", "experts"):
        saved, same, reported, lost = found[name]
        assert (saved, same, reported) == (f"{name}/checkpoint-2", 0, lost)
    # Transformers 5.27 does lose the fused experts as it resumes.
    assert found["tied"][3] == found["adapter"][3] == set()
    assert found["damaged expert"] is None and "experts.gate_up_proj" in log


def test_the_option_is_checked_at_once():
    with pytest.raises(TypeError, match="manifests must be True or False"):
        TrainerSession({}, "no")
    with pytest.raises(TypeError, match="did you mean manifests="):
        TrainerSession({"manifest": True})
