"""The protocol under delays, skipped steps, Join and deaths, in simulated time."""

import functools
import random

import pytest

from ddpwatch.core import codec
from tests.exchange.simulation import Job, Simulation

SEEDS = [*range(40), *(pytest.param(s, marks=pytest.mark.extended) for s in range(40, 1000))]


@pytest.fixture(autouse=True)
def decode_each_message_once(monkeypatch):
    monkeypatch.setattr(codec, "decode", functools.lru_cache(64)(codec.decode))


def run(job=None, **fields):
    """Runs a job, and asserts what holds for every one: each check ends, in bounded time."""
    simulation = Simulation(job or Job(**fields)).run()
    job, ranks = simulation.job, simulation.ranks
    # If fingerprints are late, the timeout begins only when they are sent.
    pauses = [*job.delays.values(), *job.stalls.values(), job.step_seconds * job.iterations]
    for_the_gpu = job.runs_ahead * (sum(pauses) + job.outage[1] - job.outage[0])
    for rank in (rank for rank in ranks if not rank.dead):
        assert rank.finished and not rank.loop.worker.pending.awaited(), f"rank {rank.rank}"
        assert rank.longest_wait <= for_the_gpu + job.timeout + job.scrape_seconds + 2
        if not job.outage[1]:
            assert not any(rank.diagnostics.errors.values())
    assert ranks[0].dead or ranks[0].loop._driver.idle
    return ranks


def raised_at(ranks):
    return {rank.raised and rank.raised[0] for rank in ranks if not rank.dead}


def random_job(seed, *, policy=None):
    """A healthy one: whatever else happens, ranks that make the same step have equal weights."""
    chance = random.Random(seed)
    size = chance.choice([2, 2, 3, 3, 4, 6, 8, 16])
    job = Job(size, 32, chance.choice([1, 2, 3, 5, 8]), seed=seed)
    job.runs_ahead = seed % 3 == 2
    job.policy = policy or chance.choice(["warn", "raise"])
    job.groups = chance.choice([1, 1, 2]) if size >= 4 else 1
    job.step_seconds, job.lag = chance.choice([0.01, 0.2, 3]), chance.choice([0.001, 0.05, 0.3])

    def place():
        return chance.randrange(size), chance.randrange(1, job.iterations)

    job.delays = {place(): chance.uniform(0, 2 * job.timeout) for _ in range(chance.randrange(4))}
    job.skips = {(rank, i) for _, i in [place()][: chance.randrange(2)] for rank in range(size)}
    if chance.random() < 0.3:
        job.epoch = 8
        job.short = {rank: chance.randrange(4) for rank in range(size)}
    if chance.random() < 0.25 and size > 2:
        job.deaths = {chance.randrange(1, size): place()[1]}
    return job, chance


@pytest.mark.parametrize("seed", SEEDS)
def test_healthy_ranks_never_diverge(seed):
    job, chance = random_job(seed)
    if chance.random() < 0.2:
        job.sends = {chance.randrange(job.size)}
    if chance.random() < 0.2:
        job.deaths[0] = chance.randrange(1, job.iterations)
    if chance.random() < 0.2:
        job.outage = (start := chance.uniform(0, 20 * job.step_seconds)), start + 15
    if chance.random() < 0.3:
        job.stalls = {(chance.randrange(job.size), 10): chance.uniform(0, 2 * job.timeout)}
    ranks = run(job)
    assert [rank.history.first_divergence for rank in ranks] == [None] * job.size
    assert raised_at(ranks) == {None}


@pytest.mark.parametrize("seed", SEEDS)
def test_ranks_raise_together_or_not_at_all(seed):
    job, chance = random_job(seed, policy="raise")
    job.epoch, job.short = 0, {}  # A rank that waits under Join makes no step to raise from.
    # After a timeout, steps stop waiting, and a host may pass the last step at which all can raise.
    job.runs_ahead &= sum(job.delays.values()) < job.timeout / 2
    job.scrape_seconds = chance.choice([0, 5, 25])
    fault = chance.choice([job.flips, job.skips])
    fault.add((chance.randrange(job.size), chance.randrange(1, 12)))
    job.stalls = {(chance.randrange(job.size), i): chance.uniform(0, 3) for i in range(16)}
    assert len(raised_at(run(job))) == 1


@pytest.mark.parametrize("policy", ["warn", "raise"])
def test_without_trouble_every_check_is_in_sync_on_every_rank(policy):
    for rank in run(size=48, groups=3, iterations=20, every=5, policy=policy):
        reports = [(r.step, r.status, len(r.ranks)) for r in rank.history.reports]
        assert reports == [(step, "in_sync", 48) for step in (0, 1, 5, 10, 15, 20)]


@pytest.mark.parametrize(
    ("size", "skipper", "skipped", "iterations"),
    [(3, 1, 420, 600), (2, 0, 500, 700), (2, 1, 7, 200)],
)
def test_a_skipped_step_is_reported_within_two_intervals(size, skipper, skipped, iterations):
    for rank in run(size=size, iterations=iterations, every=50, skips={(skipper, skipped)}):
        first = rank.history.first_divergence
        assert first.cause == "skipped_step"
        assert skipped <= first.step <= skipped + 100
        assert (skipper,) in first.findings[0].cohorts
        assert not any(report.unresponsive_ranks for report in rank.history.reports)


FIVE_EPOCHS = {"iterations": 5 * 36, "epoch": 36, "short": {0: 6, 1: 3}}


@pytest.mark.parametrize(("every", "policy"), [(1, "warn"), (10, "warn"), (7, "raise")])
def test_five_epochs_of_join_raise_no_alarm_and_are_still_compared(every, policy):
    history = run(every=every, policy=policy, **FIVE_EPOCHS)[0].history
    assert history.first_divergence is None
    last_epoch = [report for report in history.reports if report.step > 4 * 36]
    assert any(r.status == "in_sync" and not r.missing_ranks for r in last_epoch)
    assert not any(report.unresponsive_ranks for report in history.reports)


def test_a_fault_after_four_epochs_of_join_is_still_found():
    first = run(every=10, flips={(1, 4 * 36 + 1)}, **FIVE_EPOCHS)[0].history.first_divergence
    assert (1,) in first.findings[0].cohorts and first.step <= 5 * 36


@pytest.mark.parametrize("policy", ["warn", "raise"])
@pytest.mark.parametrize(
    ("short", "sends"),
    [({2: 5}, {0: 2, 1: 1, 2: 1}), ({0: 6, 1: 3}, {0: 2, 1: 1, 2: 1}), ({0: 40}, {1: 1})],
    ids=str,
)
def test_join_with_sends_stalls_no_step_and_still_compares_every_rank(policy, short, sends):
    job = {"iterations": 1200, "epoch": 300, "short": short, "epoch_sends": sends, "timeout": 60}
    ranks = run(every=20, policy=policy, flips={(2, 1150)}, **job)
    reports = ranks[0].history.reports
    assert max(rank.longest_wait for rank in ranks) < 4
    assert not any(report.unresponsive_ranks or report.warning_codes for report in reports)
    first = ranks[0].history.first_divergence
    assert first.findings[0].cohorts == ((0, 1), (2,)) and first.last_good_step > 1100


@pytest.mark.parametrize(
    "trouble",
    [
        {"short": {2: 5}},
        {"short": {0: 5}},
        {"short": {2: 5}, "epoch_sends": {0: 2, 1: 1, 2: 1}},
        {"short": {0: 6, 1: 3}, "every": 7},
    ],
    ids=str,
)
def test_a_host_that_has_run_ahead_of_its_gpu_is_not_called_missing(trouble):
    """Its own check lies behind an all-reduce that needs the ranks that wait for it."""
    job = {"iterations": 240, "epoch": 120, "every": 100, "step_seconds": 0.005} | trouble
    for rank in run(policy="raise", runs_ahead=True, **job):
        assert not any(report.unresponsive_ranks for report in rank.history.reports)
        assert rank.longest_wait < 4 and not rank.history.first_divergence


def test_a_rank_that_is_dead_or_whose_gpu_hangs_is_named_by_hosts_that_run_ahead():
    job = {"iterations": 20, "every": 10, "policy": "raise", "runs_ahead": True}
    for trouble in ({"deaths": {2: 15}, "epoch": 8}, {"deliveries": {(2, 20): 30}}):
        reports = Simulation(Job(**job, **trouble)).run().ranks[0].history.reports
        assert [report.unresponsive_ranks for report in reports] == [(), (), (), (2,)]


@pytest.mark.parametrize("policy", ["warn", "raise"])
@pytest.mark.parametrize(
    "trouble",
    [{"delays": {(0, 10): 300}}, {"deliveries": {(rank, 10): 300 for rank in range(2)}}],
    ids=["rank 0 is behind", "the GPUs are behind"],
)
def test_a_long_pause_makes_no_check_inconclusive(policy, trouble):
    job = {"size": 2, "iterations": 30, "every": 10, "timeout": 60, "step_seconds": 30}
    for rank in run(policy=policy, **job, **trouble):
        reports = [(report.step, report.status) for report in rank.history.reports]
        assert reports == [(step, "in_sync") for step in (0, 1, 10, 20, 30)]


@pytest.mark.parametrize("sends", [{}, {0: 2}], ids=str)
def test_after_join_a_rank_that_is_merely_slow_is_still_compared(sends):
    job = {"iterations": 40, "epoch": 8, "epoch_sends": sends, "timeout": 60, "every": 4}
    slow = {(1, iteration): 3 for iteration in range(9, 41)}
    assert raised_at(run(policy="raise", delays=slow, flips={(1, 21)}, **job)) == {24}


@pytest.mark.parametrize("timeout", [4, 10, 16, 60])
@pytest.mark.parametrize("early", [0, 1])
def test_a_rank_that_has_flushed_does_not_hold_up_the_last_check(timeout, early):
    job = {"iterations": 10, "every": 10, "timeout": timeout, "sends": {2}}
    ranks = run(skips={(early, 10)}, **job)
    assert max(rank.longest_wait for rank in ranks) < 4
    last = ranks[0].history.latest
    assert (last.step, last.missing_ranks, last.unresponsive_ranks) == (10, (early,), ())


def test_a_gpu_that_never_delivers_is_given_up_after_ten_timeouts():
    job = Job(size=2, iterations=10, every=10, deliveries={(1, 10): 1e9})
    history = Simulation(job).run().ranks[1].history
    assert "the GPU has not delivered" in history.latest.warnings[0]


@pytest.mark.parametrize("step_seconds", range(20, 28))
def test_ranks_hear_of_a_late_one_before_they_time_out_however_seldom_rank_0_polls(step_seconds):
    job = {"iterations": 4, "every": 4, "timeout": 60, "step_seconds": step_seconds}
    history = run(delays={(0, 4): 30, (2, 4): 100}, **job)[1].history
    assert [report.unresponsive_ranks for report in history.reports] == [(), (), (2,)]


def test_ranks_whose_counts_of_collectives_never_agree_are_compared_by_step():
    last = run(iterations=120, every=2, sends={0, 1}, flips={(1, 1)})[0].history.latest
    assert (last.step, last.status, last.missing_ranks) == (120, "diverged", ())


def test_a_late_rank_is_missing_from_one_check_and_nothing_raises():
    ranks = run(every=2, policy="raise", delays={(1, 4): 15})
    reports = {report.step: report for report in ranks[0].history.reports}
    assert (reports[4].status, reports[4].unresponsive_ranks) == ("inconclusive", (1,))
    assert (reports[4].last_good_step, reports[40].last_good_step) == (2, 40)
    assert raised_at(ranks) == {None}


@pytest.mark.parametrize(
    ("trouble", "iteration"),
    [
        ({}, 20),
        ({"delays": {(2, 20): 15}}, 20),
        ({"scrape_seconds": 25}, 20),
        ({"delays": {(2, 20): 15}, "scrape_seconds": 25}, 20),
        ({"delays": {(1, 10): 15}}, 21),
        ({"skips": {(2, 20)}}, 21),
        ({"stalls": {(0, 20): 10.6}, "step_seconds": 3}, 21),
    ],
    ids=str,
)
def test_all_raise_at_the_first_check_for_which_all_wait(trouble, iteration):
    ranks = run(every=10, policy="raise", flips={(1, 15)}, **trouble)
    assert raised_at(ranks) == {iteration}
    assert ranks[0].history.first_divergence.step == 20


def test_no_rank_raises_before_the_scrape():
    job = {"every": 10, "policy": "raise", "flips": {(1, 15)}}
    prompt, held = run(**job), run(**job, scrape_seconds=25)
    assert min(r.raised[1] for r in held) >= min(r.raised[1] for r in prompt) + 24
    assert all(report.status != "inconclusive" for rank in held for report in rank.history.reports)


def test_a_dead_rank_costs_one_timeout_and_the_rest_are_compared():
    ranks = run(policy="raise", deaths={2: 5})
    last = ranks[1].history.latest
    assert (last.step, last.status, last.unresponsive_ranks) == (40, "inconclusive", (2,))
    assert last.last_good_step == 4


def test_checks_resume_after_the_store_was_down():
    statuses = [
        r.status for r in run(iterations=60, step_seconds=1, outage=(5, 20))[1].history.reports
    ]
    assert "inconclusive" in statuses and statuses[-1] == "in_sync"
