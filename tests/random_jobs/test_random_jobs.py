"""Random jobs on real ranks, judged against exact copies of their weights.

Replicas are right if their copies are equal. Shards have no replica, so they are right if they
equal those of the same job without its fault.
"""

import re

import numpy
import pytest

from tests.fsdp.jobs import watched
from tests.jobs.parts import require_fully_shard
from tests.random_jobs.job import Job
from tests.random_jobs.plans import draw
from tests.ranks import run_ranks

BATCH = 25


def _run(rank, world, seeds):
    results = []
    for plan in (draw(seed, world) for seed in seeds):
        twin = Job(plan, faulty=False).run()[0] if plan.fault and plan.sharded else None
        outcome = watched(lambda _, watch, plan=plan: Job(plan, faulty=True).run(watch))
        results.append((outcome, twin))
    return results


def _unequal_steps(plan, copies, twins):
    """The steps after which the ranks' weights were not what they should be."""
    if plan.sharded:
        pairs = [
            zip(own, twin or own, strict=True) for own, twin in zip(copies, twins, strict=True)
        ]
        return {step for rank in pairs for step, (one, other) in enumerate(rank) if one != other}
    return {step for step, held in enumerate(zip(*copies, strict=True)) if len(set(held)) > 1}


def _non_finite_steps(copies):
    finite = (
        enumerate(numpy.isfinite(numpy.frombuffer(c, "f")).all() for c in own) for own in copies
    )
    return {step for own in finite for step, is_finite in own if not is_finite}


def problems_of(plan, outcomes, twins):
    first = outcomes[0]
    copies, before_repairs = zip(*(outcome.value for outcome in outcomes), strict=True)
    repaired = len(set(map(tuple, before_repairs))) > 1
    unequal, broken = _unequal_steps(plan, copies, twins), _non_finite_steps(copies)
    bad, last, closing = unequal | broken, len(copies[0]) - 1, first.log[-1]
    if first.errors:
        yield "an internal error"
    if not (unequal or repaired) and any(each.divergence for each in outcomes):
        yield "a false alarm"
    codes = {code for report in first.final_reports for code in report.warning_codes}
    if codes and not plan.fault:
        yield f"a false warning: {codes}"
    if (
        not plan.fault
        and "export" not in plan.habits
        and not closing.startswith("ddpwatch: in sync")
    ):
        yield "no green ending of a healthy job"
    if last in bad and closing.startswith("ddpwatch: in sync"):
        yield "a green ending"
    advice = re.findall(
        r"restart from a checkpoint of step (\d+) or earlier(, but not)?", first.text
    )
    for number, excepted in advice:
        step = int(number) - (plan.start_step or 0)
        if {step} & bad if excepted else bad & set(range(step + 1)):
            yield f"advice to restart from step {step}"
    for report in first.final_reports:
        if report.healthy and report.step in bad and not plan.sharded:
            yield f"a healthy report at step {report.step}"


def judge(world, seeds):
    require_fully_shard()
    ranks = run_ranks(_run, world, world, seeds)
    failures = []
    for seed, results in zip(seeds, zip(*(rank.value for rank in ranks), strict=True), strict=True):
        outcomes, twins = zip(*results, strict=True)
        if problems := list(problems_of(plan := draw(seed, world), outcomes, twins)):
            failures.append("\n".join([f"{plan}: {problems}", *outcomes[0].log[1:]]))
    assert not failures, "\n\n".join(failures)


def test_a_few_random_jobs():
    judge(2, range(4))


@pytest.mark.extended
@pytest.mark.parametrize("batch", range(24))
def test_many_random_jobs(batch):
    judge((2, 3, 2, 3, 3, 4)[batch % 6], range(BATCH * batch, BATCH * (batch + 1)))
