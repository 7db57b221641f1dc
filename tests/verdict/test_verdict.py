"""The verdict on models in one process, which stand for ranks."""

import copy

import pytest
import torch

from ddpwatch.core.context import World
from ddpwatch.core.detail import Detail
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import replicas_of
from ddpwatch.core.records import Channel, digest_of
from ddpwatch.layout import LayoutOverrides, LayoutTracker
from ddpwatch.sampling.records import RecordBuilder
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.verdict.analyzer import DETAILS_PER_CHECK, Analyzer
from ddpwatch.verdict.results import GroupCheck, Participants
from tests.training import flip, network


def verdict_on(analyzer, models, step, size=None):
    """Ranks beyond `models` hold the first one."""
    size = size or len(models)
    all_records = []
    for model in models:
        tracker = LayoutTracker(model, World(0, size, "host", initialized=False), LayoutOverrides())
        sample = Sampler(tracker, dict, Options()).on_demand()
        all_records.append(RecordBuilder(World(0, size, "host"), 1).read(sample, frozenset()))
    all_records += all_records[:1] * (size - len(models))
    replicas, hosts = replicas_of(range(size)), {rank: f"node{rank // 8}" for rank in range(size)}
    digests = {rank: records.summary.digests[0] for rank, records in enumerate(all_records)}
    round = GroupCheck(replicas, digests, dict.fromkeys(digests, step), 4)
    details = {
        r: Detail(all_records[r].detail(replicas.key))
        for r in analyzer.wanted(round, DETAILS_PER_CHECK)
    }
    infos = {rank: records.info for rank, records in enumerate(all_records)}
    return analyzer.conclude(
        [analyzer.compare_group(round, details, hosts)], Participants(step, infos, hosts)
    )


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
    report = verdict_on(Analyzer(Options(tolerance=tolerance)), models, 5).report
    assert report.status == status
    assert report.max_drift == pytest.approx(1e-3, rel=0.01)


def test_no_tolerance_covers_nan_on_one_rank():
    models = twins(2)
    models[1][0].weight.data[1, 2] = torch.nan
    (finding,) = verdict_on(Analyzer(Options(tolerance=1e9)), models, 5).report.findings
    assert (finding.drift, finding.index, finding.values) == (
        None,
        (1, 2),
        ("finite", "NaN or Inf"),
    )


def test_one_odd_rank_among_thousands_is_named_with_its_host():
    models = twins(42)
    flip(models[41][0].weight, (3, 4))
    report = verdict_on(Analyzer(Options()), models, 5, size=4096).report
    assert [(o.rank, o.host) for o in report.outliers] == [(41, "node5")]
    assert "rank 41 (node5) against ranks 0-40, 42-4095" in str(report)


def test_when_all_differ_a_bounded_number_is_examined_and_the_rest_is_listed():
    models = twins(80)
    for rank, model in enumerate(models):
        model[2].bias.data += rank
    report = verdict_on(Analyzer(Options()), models, 5).report
    assert (len(report.findings[0].cohorts), len(report.unexamined_ranks)) == (32, 48)
    assert report.diverged_ranks == 80


def test_later_checks_examine_the_ranks_that_earlier_ones_left_out():
    digests = {rank: digest_of({Channel.WEIGHTS: rank}) for rank in range(51)}
    asked = set()
    for step in range(100, 1100, 100):
        check = GroupCheck(replicas_of(digests), digests, dict.fromkeys(digests, step))
        asked.update(Analyzer(Options()).wanted(check, DETAILS_PER_CHECK))
    assert asked == digests.keys()


def test_an_incident_keeps_its_first_cause_and_follows_the_drift():
    analyzer, models = Analyzer(Options()), twins(2)
    assert verdict_on(analyzer, models, 100).report.status == "in_sync"
    flip(models[1][0].weight, (0, 0))
    first = verdict_on(analyzer, models, 200)
    assert "after step 100 and by step 200" in str(first.report)
    models[1][0].weight.data += 0.1
    second = verdict_on(analyzer, models, 300)
    assert (first.new_incident, second.new_incident, second.incident_open) == (True, False, True)
    assert (second.report.cause, second.report.trend) == ("single_element", "growing")
    assert (second.report.incident_step, second.report.last_good_step) == (200, 100)
    assert not verdict_on(analyzer, twins(2), 400).incident_open
    assert verdict_on(analyzer, models, 500).new_incident


def history_asked_for(analyzer, step, *, differ):
    """Details are requested before the results of the earlier checks are known."""
    digests = {rank: digest_of({Channel.WEIGHTS: rank * differ}) for rank in range(2)}
    return analyzer.history_steps(
        GroupCheck(replicas_of(digests), digests, dict.fromkeys(digests, step))
    )


def test_the_history_is_asked_for_while_the_first_good_check_awaits_its_result():
    analyzer = Analyzer(Options())
    assert history_asked_for(analyzer, 0, differ=False) == 0
    assert history_asked_for(analyzer, 100, differ=True) == 101


def test_so_it_is_while_the_check_that_ends_an_incident_does():
    analyzer, models = Analyzer(Options()), twins(2)
    verdict_on(analyzer, models, 100)
    flip(models[1][0].weight, (0, 0))
    assert history_asked_for(analyzer, 200, differ=True) == 101
    verdict_on(analyzer, models, 200)
    assert history_asked_for(analyzer, 300, differ=True) == 0
    assert history_asked_for(analyzer, 400, differ=False) == 0
    assert history_asked_for(analyzer, 500, differ=True) == 401


def test_without_a_majority_no_host_is_singled_out():
    models = twins(2)
    flip(models[1][0].weight, (0, 0))
    assert (
        "node0 (rank 0), node0 (rank 1)"
        in verdict_on(Analyzer(Options()), models, 5).report.suspects[0].fix
    )


def test_a_name_cannot_forge_a_line():
    models = twins(2)
    for rank, model in enumerate(models):
        model.register_buffer("a\n  fix     \x1b[2Jrm", torch.tensor([rank]))
    text = str(verdict_on(Analyzer(Options()), models, 5).report)
    assert "\x1b" not in text and "a\\n  fix     \\x1b[2Jrm" in text


@pytest.mark.parametrize(
    ("every", "flipped", "advised"), [(100, False, True), (1, False, False), (100, True, False)]
)
def test_every_1_is_advised_only_where_a_rerun_can_tell_more(every, flipped, advised):
    analyzer, models = Analyzer(Options(every=every)), twins(2)
    verdict_on(analyzer, models, 100)
    weight = models[1][0].weight
    flip(weight, (0, 0)) if flipped else weight.data.add_(1)
    assert ("every=1" in str(verdict_on(analyzer, models, 200).report)) is advised


@pytest.mark.parametrize(
    ("ranks", "odd", "named"), [(2, [0], [0, 1]), (3, [0], [0]), (4, [0, 1], [0, 1, 2, 3])]
)
def test_without_a_majority_every_rank_may_be_at_fault(ranks, odd, named):
    models = twins(ranks)
    for rank in odd:
        flip(models[rank][0].weight, (0, 0))
    report = verdict_on(Analyzer(Options()), models, 5).report
    assert ([each.rank for each in report.outliers], report.diverged_ranks) == (named, len(named))
