import pytest
import torch

import ddpwatch
from tests.jobs import gradient_faults, healthy_replicas, optimizer_faults, sharded, state_faults  # noqa: F401
from tests.jobs.catalogue import JOBS, STEPS
from tests.jobs.parts import require_fully_shard
from tests.ranks import run_ranks
from tests.training import weights


def _run(rank, function, every):
    """Runs the job without ddpwatch, then with it."""
    ends, held = [], {}

    def watch(model, optimizer, **options):
        held["model"], held["optimizer"] = model, optimizer
        if ends:
            held["monitor"] = ddpwatch.attach(model, optimizer, every=every, **options)
        return held.get("monitor")

    for _ in range(2):
        torch.manual_seed(0)
        function(rank, watch)
        ends.append(repr((weights(held["model"]), torch.get_rng_state().tolist())))
    assert ends[0] == ends[1], "watching changed the result"
    monitor = held["monitor"]
    monitor.flush()
    torch.distributed.barrier()
    monitor.flush()
    assert not any(value for name, value in monitor.metrics().items() if "errors" in name)
    return monitor.first_divergence, monitor.reports


def _check_healthy(job, ranks):
    for rank in ranks:
        first, reports = rank.value
        assert first is None
        assert any(r.status == job.status and r.step >= STEPS / 2 for r in reports)
        assert not any(report.unresponsive_ranks for report in reports)
    assert ranks[0].value[1][-1].warning_codes == job.codes
    said = 1 + len(job.codes) + bool(job.says and job.status == "in_sync")
    assert len(ranks[0].said) == said


def _check_faulty(job, ranks, every):
    firsts = [rank.value[0] for rank in ranks]
    assert firsts[0] and all(first == firsts[0] for first in firsts)
    report = firsts[0].to_dict()
    assert report["cause"] in job.causes + ("unknown",) * (every > 1 and job.step is not None)
    if job.step is not None:
        assert job.step <= report["step"] < job.step + every
    named = [f for f in report["findings"] if f["name"] == job.tensor and f["kind"] != "gradient"]
    assert job.cohorts in [finding["cohorts"] for finding in named]
    assert job.index in (None, named[0]["index"])
    assert sum("DIVERGED" in line for line in ranks[0].said) == 1 or job.world > 3


def _cases():
    """At a longer interval, every fourth job runs with each commit."""
    for number, name in enumerate(JOBS):
        yield name, 1, "tcp"
        yield pytest.param(name, 3, "file", marks=[pytest.mark.extended] * bool(number % 4))


@pytest.mark.parametrize(("name", "every", "store"), list(_cases()))
def test_job_is_judged_correctly(name, every, store):
    job = JOBS[name]
    if "fully_shard" in job.function.__code__.co_names:
        require_fully_shard()
    ranks = run_ranks(_run, job.world, job.function, every, store=store)
    if job.status == "diverged":
        _check_faulty(job, ranks, every)
    else:
        _check_healthy(job, ranks)
    if job.says and every == 1:
        assert job.says in " ".join(ranks[0].output.split())
    assert not job.never_says or job.never_says not in " ".join(ranks[0].output.split())
    assert every > 1 or "with every=1" not in " ".join(ranks[0].output.split())
    assert not any(rank.said for rank in ranks[1:])
