"""The step to restart from, on made-up reports."""

from dataclasses import replace

import pytest

from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.report import AWAITS_GATHER, Report, Status, Uncompared, restart_advice
from ddpwatch.verdict.incidents import SafeSteps


def good(step, ranks=(0, 1), **fields):
    return Report(Status.IN_SYNC, step, step, ranks=ranks_of(ranks), **fields)


def bad(step, last_good=0, **fields):
    return Report(Status.DIVERGED, step, last_good, incident_step=step, **fields)


def last_of(*reports):
    steps = SafeSteps()
    return [steps.advise(report, ranks=2) for report in reports][-1]


NO_GATHER = (Uncompared(AWAITS_GATHER, 1, 4, ("w",)),)
STORIES = {
    "the samples do not move it": ([good(100), bad(200, first_bad_step=180)], 100),
    "NaN is not safe, although it is equal": ([good(1), good(100, non_finite_tensors=1)], 1),
    "nor is a check without a rank": ([good(1), good(100, missing_ranks=(1,)), bad(200)], 1),
    "nor one that saw no gather": ([good(1), good(50, uncompared=NO_GATHER), bad(100)], 1),
    "nor one during an incident": ([good(1), bad(100), good(150, incident_step=100)], 1),
    "a write after a good step spoils its checkpoint": ([good(1), good(100), bad(100)], 1),
    "a fault that is reported late": ([good(1), good(100), bad(102, first_bad_step=99)], 1),
    "ranks that were never equal": ([good(0), good(1), bad(2, last_good=None)], None),
    "a group that is behind": ([good(1), good(100, [0]), good(200, [0]), good(100, [1])], 100),
}


@pytest.mark.parametrize("name", STORIES)
def test_the_safe_step(name):
    reports, safe = STORIES[name]
    assert last_of(*reports).safe_step == safe


def test_no_step_is_safe_once_shards_were_updated_wrongly():
    steps = SafeSteps()
    steps.advise(good(1), ranks=2)
    steps.advise(bad(100), ranks=2)
    assert steps.advise(replace(good(200), damaged_shards=True), ranks=2).safe_step == 1


def test_the_advice_excepts_an_earlier_incident():
    assert "but not" not in restart_advice(last_of(good(1), bad(100), bad(200)))
    advice = restart_advice(last_of(good(1), bad(100), good(200), bad(300)))
    assert "step 200 or earlier, but not one saved during an earlier fault" in advice


def test_the_advice_says_how_steps_are_counted_unless_the_trainer_does():
    assert "count from attach" in restart_advice(bad(5, safe_step=1))
    resumed = bad(5, safe_step=1, global_step=1005, safe_global_step=1001)
    assert restart_advice(resumed) == "restart from a checkpoint of step 1001 or earlier"


@pytest.mark.parametrize(
    ("report", "healthy"),
    [
        (good(1), True),
        (good(1, non_finite_tensors=1), False),
        (good(1, incident_step=0), False),
        (bad(1), False),
        (Report(Status.INCONCLUSIVE, 1), False),
        (Report(Status.NOTHING_TO_COMPARE, 1), False),
    ],
)
def test_healthy(report, healthy):
    assert report.healthy is report.to_dict()["healthy"] is healthy
    assert Report.from_dict(report.to_dict()) == report
