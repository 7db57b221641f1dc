"""When a device is confirmed, on simulated ranks."""

import random

import pytest

from ddpwatch.core.computations import (
    AS_USUAL,
    NO_RESULT,
    Computation,
    Computed,
    DeviceTest,
    Mismatch,
)
from ddpwatch.core.options import resolve
from ddpwatch.core.records import RankInfo
from ddpwatch.core.report import Report, Status
from ddpwatch.verdict.devices import Devices
from ddpwatch.verdict.results import Participants, Verdict

CASES = (Computation("mm", "bfloat16", (8, 16, 32)), Computation("attention", "bfloat16", (2, 8)))
RIGHT, WRONG, OTHER = b"aa", b"bb", b"cc"


class Job:
    def __init__(self, size):
        self.size, self.step, self.incidents, self.warned = size, 0, [], set()
        self.devices, self.orders = Devices(lambda step: 1000 + step), AS_USUAL

    def check(self, failures=(), results=(), likeness=(), rounds=(), steps=(), device="cuda:0"):
        """Each argument maps some ranks to what is special about their first case."""
        failures, results, infos, computed = dict(failures), dict(results), {}, {}
        for rank in range(self.size):
            test = DeviceTest("cuda:0", f"GPU-{rank}", CASES, dict(likeness).get(rank, 0))
            failed = (Mismatch(CASES[0], device, failures[rank]),) if failures.get(rank) else ()
            infos[rank] = RankInfo(f"node-{rank}", 100, device_test=test, mismatches=failed)
            own = dict(rounds).get(rank, 16 if self.orders.look_harder else 1)
            hashes = (NO_RESULT if failed else results.get(rank, RIGHT)) + RIGHT
            computed[rank] = Computed(dict(steps).get(rank, self.step), own, 10 * own, hashes)
        hosts = {rank: info.host for rank, info in infos.items()}
        self.last = Participants(self.step, infos, hosts, computed=computed)
        self.devices.observe(self.last)
        verdict = self.devices.add_to(Verdict(Report(Status.IN_SYNC, self.step)))
        self.incidents += filter(None, [self.devices.take_incident(verdict)])
        self.warned.update(each.topic for each in self.devices.warnings())
        self.report, self.orders, self.step = (
            verdict.report,
            verdict.compute_orders,
            self.step + 100,
        )

    def repeat(self, times, **special):
        for _ in range(times):
            self.check(**special)
        return self

    @property
    def accused(self):
        return [each.rank for each in self.report.wrong_computations]


def test_a_healthy_job_only_counts():
    job = Job(4).repeat(3)
    assert job.report.healthy and not job.warned and job.orders == AS_USUAL
    assert (job.report.computations_checked, job.report.computations_failed) == (120, 0)


def test_a_check_that_reaches_two_reports_counts_once():
    job = Job(2).repeat(1, failures={1: 20})
    job.devices.observe(job.last)
    job.check()
    assert (job.accused, job.report.computations_failed) == ([], 20)


@pytest.mark.parametrize(("size", "needed"), [(1, 11), (2, 11), (3, 8), (8, 5), (64, 3), (1024, 2)])
def test_the_more_like_ranks_pass_the_fewer_failures_confirm(size, needed):
    job = Job(size).repeat(1).repeat(needed - 1, failures={0: 1})
    assert not job.accused and job.orders.look_harder and job.warned == {"first failure"}
    assert job.repeat(1, failures={0: 1}).accused == [0] and job.orders == AS_USUAL


def test_any_number_of_failures_in_one_check_is_not_enough():
    assert not Job(8).repeat(1).repeat(1, failures={3: 10}).repeat(20).accused


def test_a_finding_stays_and_is_announced_once():
    job = Job(4).repeat(1).repeat(3, failures={2: 5}).repeat(2)
    (wrong,), (incident,) = job.report.wrong_computations, job.incidents
    assert (wrong.rank, wrong.host, wrong.device, wrong.uuid) == (2, "node-2", "cuda:0", "GPU-2")
    assert (wrong.computation, wrong.failures, wrong.computations) == (CASES[0], 15, 210)
    assert (wrong.first_step, incident.report.step) == (1100, 200)
    assert (incident.report.fault, job.report.fault) == ("wrong_computation", None)
    assert not job.report.healthy and job.orders == AS_USUAL
    assert Report.from_dict(job.report.to_dict()) == job.report


def test_a_failure_of_the_host_under_offloading_does_not_name_the_gpu():
    job = Job(4).repeat(3, failures={2: 5}, device="cpu")
    assert [(each["device"], each["uuid"]) for each in job.report.suspect_devices] == [
        ("cpu", None)
    ]


@pytest.mark.parametrize("failures", [{1: 5, 6: 5}, {1: 30, 6: 1}])
def test_two_faulty_devices_are_both_found(failures):
    assert Job(8).repeat(12, failures=failures).accused == [1, 6]


def test_an_old_stray_failure_elsewhere_hides_nothing():
    job = Job(2).repeat(1).repeat(1, failures={0: 1}).repeat(30).repeat(4, failures={1: 5})
    assert (job.accused, job.orders.dropped) == ([1], ())


def test_a_rank_that_alone_looks_harder_is_expected_to_fail_more():
    job = Job(2).repeat(2, failures={0: 16, 1: 1}, rounds={0: 16, 1: 1})
    assert not job.accused


def test_an_operator_that_most_like_ranks_fail_is_dropped():
    kinds = dict.fromkeys(range(3), 1)
    job = Job(16).repeat(20, failures=dict.fromkeys(kinds, 4), likeness=kinds)
    assert (job.accused, job.orders.dropped) == ([], ("mm in bfloat16",))
    assert job.report.healthy and not job.orders.look_harder


def test_a_rank_without_its_like_is_still_found_if_it_does_not_repeat():
    assert Job(4).repeat(3, failures={1: 5}, likeness={1: 7}).accused == [1]


def test_a_majority_of_like_ranks_outvotes_a_result_that_repeats():
    job = Job(4).repeat(8, results={3: WRONG})
    assert [(each.rank, each.majority) for each in job.report.wrong_computations] == [(3, 3)]


def test_a_device_that_was_outvoted_once_and_then_did_not_repeat_is_described_so():
    job = Job(4).repeat(1, results={3: WRONG}).repeat(1, failures={3: 9})
    assert [(each.rank, each.majority) for each in job.report.wrong_computations] == [(3, 0)]


@pytest.mark.parametrize(
    ("size", "special", "topics"),
    [
        (4, {"likeness": {1: 7}}, set()),
        (4, {"rounds": {1: 16}}, set()),
        (2, {}, {"undecided devices"}),
        (3, {"results": {1: WRONG, 2: OTHER}}, {"undecided devices"}),
        (8, {"results": {1: WRONG, 2: WRONG}}, {"undecided devices"}),
        (4, {"results": {1: NO_RESULT}}, set()),
    ],
    ids=["unlike", "more rounds", "two ranks", "all differ", "two agree", "out of memory"],
)
def test_no_other_difference_between_ranks_accuses_one(size, special, topics):
    job = Job(size).repeat(30, **{"results": {1: WRONG}} | special)
    assert (job.accused, job.warned, job.orders) == ([], topics, AS_USUAL)


def test_a_rank_that_has_skipped_a_step_ran_other_seeds():
    job = Job(4)
    for _ in range(30):
        job.check(results={1: WRONG}, steps={1: job.step - 1})
    assert not job.warned


@pytest.mark.parametrize("size", [2, 3, 8, 32])
@pytest.mark.parametrize("rate", [0.003, 0.03, 0.3])
def test_an_operator_that_now_and_then_fails_everywhere_accuses_nobody(size, rate):
    for seed in range(5):
        chance, job = random.Random(seed), Job(size)
        while job.step < 20_000 and not job.orders.dropped:
            runs = 10 * (16 if job.orders.look_harder else 1)
            job.check({r: sum(chance.random() < rate for _ in range(runs)) for r in range(size)})
        assert job.orders.dropped and not job.accused


@pytest.mark.parametrize(
    ("level", "spellings"),
    [
        ("basic", ["basic", "Basic", "on", "1", True]),
        ("full", ["full", " FULL "]),
        ("off", ["off", "OFF", "none", "0", False, None, 0]),
    ],
)
def test_the_level_as_people_write_it(level, spellings):
    for each in spellings:
        assert resolve({"compute_checks": each}, {}).compute_checks == level
        assert resolve({}, {"DDPWATCH_COMPUTE_CHECKS": f'"{each}"'}).compute_checks == level
    with pytest.raises(ValueError, match='compute_checks must be "basic", "full" or "off"'):
        resolve({"compute_checks": "all"}, {})
