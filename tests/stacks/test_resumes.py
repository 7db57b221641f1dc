"""The callbacks' `manifests=True`, with the real trainers. The jobs are in resume_jobs.py."""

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
    assert "is NOT VERIFIED: it was saved without a manifest" in log


def test_transformers():
    found, log = outcome("transformers")
    assert found["files"] == [f"kept/checkpoint-{n}/ddpwatch-manifest.json" for n in (2, 4)]
    assert_holds(found["folder"])
    assert found["resumed"] is found["damaged"] is None and log.count("every rank holds") == 1
    assert found["moments"].cause == "optimizer_state"
    assert "NOT VERIFIED: kept/checkpoint-4/ddpwatch-manifest.json: truncated" in log
    assert found["blocked"] == 4 and "cannot write a checkpoint's manifest" in log
    assert all(name.startswith("net.") for name in found["bare"])


def test_the_option_is_checked_at_once():
    with pytest.raises(TypeError, match="manifests must be True or False"):
        TrainerSession({}, "no")
    with pytest.raises(TypeError, match="did you mean manifests="):
        TrainerSession({"manifest": True})
