"""The catalogue on real ranks. tests/verdict/test_recorded.py replays it at both intervals."""

import functools
import gc
import itertools

import pytest
import torch

from tests.fsdp.jobs import watched
from tests.jobs import gradient_faults, healthy_replicas, optimizer_faults, sharded, state_faults  # noqa: F401
from tests.jobs.catalogue import JOBS, STEPS
from tests.jobs.parts import require_fully_shard
from tests.ranks import run_ranks
from tests.training import weights


def without_and_with(rank, function, every):
    """Returns the outcome with ddpwatch, and whether the result is the same as without it."""
    ends, held = [], {}

    def job(rank, attach):
        def watch(model, optimizer, **options):
            held["model"], held["optimizer"] = model, optimizer
            return attach(model, optimizer, every=every, **options) if attach else None

        torch.manual_seed(0)
        function(rank, watch)
        ends.append(repr((weights(held["model"]), torch.get_rng_state().tolist())))

    gc.collect()  # An earlier job's wrappers and averagers must be gone.
    job(rank, None)
    return watched(job), ends[0] == ends[1]


def _run(rank, names, every):
    return {name: without_and_with(rank, JOBS[name].function, every) for name in names}


def _marker(name, every):
    """Returns which run has this job on real ranks. `make test` has a sample, for the wiring."""
    number, job = list(JOBS).index(name), JOBS[name]
    if every > 1:
        return "extended" if number % 4 else "replayed" if number % 40 else None
    first_of_its_cause = name == next(n for n, each in JOBS.items() if each.cause == job.cause)
    return None if first_of_its_cause or number % 5 == 0 else "replayed"


@functools.cache
def _outcomes(world, every, marker):
    """All jobs of one size share a launch of the ranks."""
    require_fully_shard()
    names = [n for n, job in JOBS.items() if job.world == world and _marker(n, every) == marker]
    ranks = run_ranks(_run, world, names, every, store="tcp" if every == 1 else "file")
    return {name: [rank.value[name] for rank in ranks] for name in names}


def _cases():
    for every, name in itertools.product((1, 3), JOBS):
        marks = [getattr(pytest.mark, marker)] if (marker := _marker(name, every)) else []
        yield pytest.param(name, every, marks=marks)


@pytest.mark.parametrize(("name", "every"), list(_cases()))
def test_job_is_judged_correctly(name, every):
    job = JOBS[name]
    assert_judged_correctly(job, every, _outcomes(job.world, every, _marker(name, every))[name])


def assert_judged_correctly(job, every, by_rank):
    """`by_rank` has the results of `without_and_with`. benchmarks/gpu_jobs.py calls this too."""
    ranks, unharmed = zip(*by_rank, strict=True)
    assert all(unharmed), "watching changed the result"
    assert not any(rank.errors for rank in ranks)
    said, text = [line for line in ranks[0].log if " went unchecked" not in line], ranks[0].text
    if job.status == "diverged":
        assert ranks[0].first and all(rank.first == ranks[0].first for rank in ranks), text
        job.check_divergence(ranks[0].first, every)
        assert sum("DIVERGED" in line.partition("\n")[0] for line in said) == 1 or job.world > 3
    else:
        for rank in ranks:
            assert rank.first is None
            assert any(r.status == job.status and r.step >= STEPS / 2 for r in rank.reports)
            assert not any(report.unresponsive_ranks for report in rank.reports)
        assert ranks[0].reports[-1].warning_codes == job.codes
        assert len(said) == 1 + len(job.codes) + bool(job.says and job.status == "in_sync"), text
    assert not job.says or every > 1 or job.says in text
    assert not job.never_says or job.never_says not in text
    assert every > 1 or "with every=1" not in text
    assert not any(rank.log for rank in ranks[1:])


def _at_interval(function, every):
    return lambda rank, watch: function(rank, functools.partial(watch, every=every)) and None


# The tables that tests/verdict/recording.py records.
ON_TWO, ON_THREE, ON_FOUR = (
    {
        (name, every): _at_interval(job.function, every)
        for name, job in JOBS.items()
        for every in (1, 3)
        if job.world == world
    }
    for world in (2, 3, 4)
)
