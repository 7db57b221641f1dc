"""The verdict on models in one process, which stand for ranks."""

import copy

import pytest
import torch

from ddpwatch.compat.world import World
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import replicas_of
from ddpwatch.layout import Surveyor, Wishes
from ddpwatch.sampling.record_builder import Reader
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.verdict.analyzer import DETAILS_PER_CHECK, Bench
from ddpwatch.verdict.report_builder import Attendance
from ddpwatch.verdict.results import Round
from tests.training import flip, network


def rule(bench, models, step, size=None):
    """Ranks beyond `models` hold the first one."""
    size = size or len(models)
    readings = []
    for model in models:
        surveyor = Surveyor(model, World(0, size, "host", initialized=False), Wishes())
        sample = Sampler(surveyor, lambda: None, Options()).on_demand()
        readings.append(Reader("host", 1).read(sample, frozenset()))
    readings += readings[:1] * (size - len(models))
    replicas, hosts = replicas_of(range(size)), {rank: f"node{rank // 8}" for rank in range(size)}
    digests = {rank: reading.summary.digests[0] for rank, reading in enumerate(readings)}
    round = Round(replicas, digests, dict.fromkeys(digests, step), 4)
    details = {r: readings[r].detail(replicas.key) for r in bench.wanted(round, DETAILS_PER_CHECK)}
    profiles = {rank: reading.profile for rank, reading in enumerate(readings)}
    return bench.rule([bench.judge(round, details, hosts)], Attendance(step, profiles, hosts))


def twins(count):
    torch.manual_seed(0)
    model = network(64)
    return [copy.deepcopy(model) for _ in range(count)]


@pytest.mark.parametrize(
    ("tolerance", "status"), [(0, "diverged"), (1e-4, "diverged"), (1e-2, "in_sync")]
)
def test_drift_below_the_tolerance_is_measured_but_no_alarm(tolerance, status):
    models = twins(2)
    models[1][0].weight.data *= 1.001
    report = rule(Bench(tolerance), models, 5).report
    assert report.status == status
    assert report.max_drift == pytest.approx(1e-3, rel=0.01)


def test_no_tolerance_covers_nan_on_one_rank():
    models = twins(2)
    models[1][0].weight.data[1, 2] = torch.nan
    (finding,) = rule(Bench(1e9), models, 5).report.findings
    assert (finding.drift, finding.index, finding.values) == (
        None,
        (1, 2),
        ("finite", "NaN or Inf"),
    )


def test_one_odd_rank_among_thousands_is_named_with_its_host():
    models = twins(42)
    flip(models[41][0].weight, (3, 4))
    report = rule(Bench(0), models, 5, size=4096).report
    assert [(o.rank, o.host) for o in report.outliers] == [(41, "node5")]
    assert "rank 41 (node5) against ranks 0-40, 42-4095" in str(report)


def test_when_all_differ_a_bounded_number_is_examined_and_the_rest_is_listed():
    models = twins(80)
    for rank, model in enumerate(models):
        model[2].bias.data += rank
    report = rule(Bench(0), models, 5).report
    assert (len(report.findings[0].cohorts), len(report.unexamined_ranks)) == (32, 48)
    assert report.diverged_ranks == 79


def test_an_incident_keeps_its_first_cause_and_follows_the_drift():
    bench, models = Bench(0), twins(2)
    assert rule(bench, models, 100).report.status == "in_sync"
    flip(models[1][0].weight, (0, 0))
    first = rule(bench, models, 200)
    assert "after step 100 and by step 200; rerun from there with every=1" in str(first.report)
    models[1][0].weight.data += 0.1
    second = rule(bench, models, 300)
    assert (first.fresh, second.fresh, second.open) == (True, False, True)
    assert (second.report.cause, second.report.trend) == ("single_element", "growing")
    assert (second.report.incident_step, second.report.last_good_step) == (200, 100)
    assert not rule(bench, twins(2), 400).open
    assert rule(bench, models, 500).fresh


def test_without_a_majority_no_host_is_singled_out():
    models = twins(2)
    flip(models[1][0].weight, (0, 0))
    assert "node0 (rank 0), node0 (rank 1)" in rule(Bench(0), models, 5).report.suspects[0].fix


def test_a_name_cannot_forge_a_line():
    models = twins(2)
    for rank, model in enumerate(models):
        model.register_buffer("a\n  fix     \x1b[2Jrm", torch.tensor([rank]))
    text = str(rule(Bench(0), models, 5).report)
    assert "\x1b" not in text and "a\\n  fix     \\x1b[2Jrm" in text
