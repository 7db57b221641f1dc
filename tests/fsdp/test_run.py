"""FSDP jobs under `ddpwatch run`, which attaches after the first passes."""

import os

import pytest

import ddpwatch
from ddpwatch.launch import watcher
from ddpwatch.launch.watcher import AttachMarker
from tests.fsdp.jobs import evaluate, fsdp1, fsdp2
from tests.jobs.parts import require_fully_shard
from tests.ranks import run_ranks
from tests.training import adam, backward


def _launched(rank, build):
    os.environ.update(DDPWATCH_ON_DIVERGENCE="raise", DDPWATCH_SCRAPE_WAIT="0")
    watcher.arm(AttachMarker.fresh())
    model = build()
    optimizer = adam(model)
    for step in range(1, 9):
        backward(model, optimizer, step)
        if step == 5:
            evaluate(model)
        try:
            optimizer.step()
        except ddpwatch.DivergenceError as error:
            reports = optimizer._ddpwatch_monitor.reports
            return step, error.report.cause, [(r.step, r.status, r.coverage) for r in reports[2:]]
    return None


@pytest.mark.parametrize("build", [fsdp2, fsdp1])
def test_ddpwatch_run_checks_the_second_step_and_catches_stale_weights(build):
    require_fully_shard()
    ranks = run_ranks(_launched, 2, build)
    for rank in ranks:
        assert rank.value == (6, "stale_gathered_weights", [(2, "in_sync", 1), (6, "diverged", 1)])
    assert len(ranks[0].said) == 3  # What it found, what it watches, and the divergence.
