"""`check`, `Monitor.check` and `Monitor.assert_synced` on three ranks. One job runs every scene."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpwatch
from ddpwatch import Cause, Kind, Status
from tests.ranks import run_ranks
from tests.verification.models import NAMES, TOKENS, Net

X = torch.arange(64.0).reshape(8, 8)


def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ddpwatch.DivergenceError as error:
        return "raised", error.report
    except (TypeError, ValueError, ZeroDivisionError) as error:
        return type(error), str(error)


def broken(target, where):
    return mock.patch(target, side_effect=OSError("boom")) if where else contextlib.nullcontext()


def without_monitor(rank):
    def check(*arguments, **options):
        return attempt(ddpwatch.check, *arguments, **options)

    odd, pair = rank == 2, dist.new_group([1, 2])
    yield "same model", check(Net())
    yield "seeds", check(Net(seed=int(odd)))
    yield "ignored", check({"input": X, "own": X + rank}, ignore=["own"])
    yield "only a buffer", check(Net(seed=int(odd)), ignore=["*.*", "shift"])
    yield "list of models", check([Net(), Net(seed=int(odd))])
    yield "same input", check({"input": X})
    yield "pairs", check(Net().named_parameters())
    yield "one element", check({"input": X + odd * (X == 19), "mask": X > 3})
    yield "tolerated", check({"input": X + odd * 1e-3}, tolerance=0.01)
    yield "shapes", check({"input": X.flatten() if odd else X})
    yield "dtypes", check({"input": X.double() if odd else X})
    yield "names", check({"input": X, "labels" if odd else "targets": X})
    yield "no name in common", check({"labels" if odd else "targets": X})
    yield "nothing on one", check({} if odd else {"input": X})
    yield "nothing", check({})
    yield "pair same", check({"input": X + (rank > 0)}, group=pair) if rank else None
    yield "pair differs", check(Net(seed=rank), group=pair) if rank else None
    yield "outside the pair", None if rank else check(Net(), group=pair)
    with torch.inference_mode():
        yield "inference mode", check({"input": X + odd})
    with torch.device("meta"):
        yield "default device", check({"input": X})
    yield "bad argument", check({"input": None if odd else X})
    yield "bad option", check({"input": X}, tolerance=0.0 if rank else -1.0)
    with broken("ddpwatch.layout.LayoutTracker.find_enclosure", odd):
        yield "fault", check(Net())
    with broken("ddpwatch.fingerprints.reading.start", True):
        yield "fault everywhere", check(Net())
    with broken("ddpwatch.verdict.analyzer.Analyzer.conclude", True):
        yield "fault in the verdict", check(Net())
    with broken("ddpwatch.verdict.analyzer.Analyzer.wanted", True):
        yield "fault before the details", check(Net())
    with broken("ddpwatch.sampling.records.CheckRecords.detail", odd):
        yield "fault in a detail", check(Net(seed=int(odd)))
    yield "iterator raises", check(("input", X) for _ in [0] if 1 / (not odd))
    yield "after the faults", check(Net())


def with_monitor(rank):
    model = DDP(Net())
    optimizer = torch.optim.Adam(model.parameters())
    monitor = ddpwatch.attach(model, optimizer, report_dir=None)
    for _ in range(2):
        model(TOKENS + rank).sum().backward()
        optimizer.step()
    yield "healthy", attempt(monitor.assert_synced)
    with torch.inference_mode():
        yield "healthy in inference mode", attempt(monitor.assert_synced)
    with broken("ddpwatch.fingerprints.reading.start", rank == 1):
        yield "one cannot read", attempt(monitor.assert_synced)
    if rank == 1:
        optimizer.state[model.module.head.weight]["exp_avg"].zero_()
    yield "optimizer state", attempt(monitor.assert_synced)
    if rank == 2:
        nn.init.zeros_(model.module.gate.weight)
    yield "diverged", attempt(monitor.check)
    yield "diverged and asserted", attempt(monitor.assert_synced)
    yield "first divergence", monitor.first_divergence
    monitor.detach()


def job(rank):
    return dict(without_monitor(rank)) | dict(with_monitor(rank))


@pytest.fixture(scope="module")
def ranks():
    return [rank.value for rank in run_ranks(job, 3)]


@pytest.fixture
def seen(ranks):
    return ranks[1]


def cohorts(report):
    return {finding.name: finding.cohorts for finding in report.findings}


def test_every_rank_gets_the_same_report(ranks):
    uneven = {"pair same", "pair differs", "outside the pair"}
    uneven |= {"bad argument", "bad option", "iterator raises"}
    for scene in ranks[0].keys() - uneven:
        assert ranks[0][scene] == ranks[1][scene] == ranks[2][scene], scene


@pytest.mark.parametrize(
    "scene",
    [
        "same model",
        "ignored",
        "same input",
        "pairs",
        "default device",
        "after the faults",
        "healthy",
    ],
)
def test_equal_ranks_are_in_sync(seen, scene):
    report = seen[scene]
    assert (report.status, report.findings) == (Status.IN_SYNC, ()), report
    assert (report.ranks, report.missing_ranks) == ((0, 1, 2), ())
    assert report.compared_bytes > 0


def test_different_seeds_show_before_wrapping(seen):
    report = seen["seeds"]
    assert (report.status, report.cause) == (Status.DIVERGED, Cause.INITIAL_STATE)
    assert cohorts(report) == dict.fromkeys(NAMES, ((0, 1), (2,)))


def test_a_different_input_is_located(seen):
    (finding,) = seen["one element"].findings
    assert (finding.name, finding.cohorts, finding.index) == ("input", ((0, 1), (2,)), (2, 3))
    assert seen["one element"].cause is Cause.UNKNOWN
    assert seen["tolerated"].status is Status.IN_SYNC
    assert 0 < seen["tolerated"].max_drift < 0.01


@pytest.mark.parametrize(
    ("scene", "other"), [("shapes", "float32 [64]"), ("dtypes", "float64 [8, 8]")]
)
def test_another_shape_or_dtype_is_a_divergence(seen, scene, other):
    assert seen[scene].status is Status.DIVERGED
    assert [finding.values for finding in seen[scene].findings] == [("float32 [8, 8]", other)]


@pytest.mark.parametrize("scene", ["names", "no name in common", "nothing on one"])
def test_different_names_are_inconclusive_and_say_where(seen, scene):
    assert seen[scene].status is Status.INCONCLUSIVE, seen[scene]
    assert "rank 2" in seen[scene].warnings[0]


def test_no_tensors_are_nothing_to_compare(seen):
    assert seen["nothing"].status is seen["only a buffer"].status is Status.NOTHING_TO_COMPARE


def test_models_in_a_list_are_named_by_their_positions(seen):
    assert cohorts(seen["list of models"]).keys() == {f"1.{name}" for name in NAMES}


def test_a_group_is_compared_without_the_other_ranks(ranks, seen):
    same = seen["pair same"]
    assert (same.status, same.ranks, same.missing_ranks) == (Status.IN_SYNC, (1, 2), ())
    assert cohorts(seen["pair differs"]) == dict.fromkeys(NAMES, ((1,), (2,)))
    assert "not a member of group=" in ranks[0]["outside the pair"][1]


def test_inference_mode_is_no_obstacle(seen):
    assert cohorts(seen["inference mode"]) == {"input": ((0, 1), (2,))}
    assert seen["healthy in inference mode"].status is Status.IN_SYNC


@pytest.mark.parametrize(
    ("scene", "rank", "cause"),
    [
        ("bad argument", 2, "'input': NoneType"),
        ("bad option", 0, "tolerance must be"),
        ("iterator raises", 2, "ZeroDivisionError"),
        ("fault", 2, "OSError: boom"),
    ],
)
def test_a_rank_that_fails_is_missing_and_keeps_none_waiting(seen, scene, rank, cause):
    assert (seen[scene].status, seen[scene].missing_ranks) == (Status.INCONCLUSIVE, (rank,))
    assert cause in seen[scene].warnings[0] and f"(on rank {rank})" in seen[scene].warnings[0]


def test_a_bad_argument_raises_where_it_was_given(ranks):
    assert ranks[2]["bad argument"][0] is TypeError
    assert "'input': NoneType" in ranks[2]["bad argument"][1]
    assert "tolerance must be" in ranks[0]["bad option"][1]
    assert ranks[2]["iterator raises"][0] is ZeroDivisionError


@pytest.mark.parametrize(
    ("scene", "where"),
    [
        ("fault everywhere", "ranks 0-2"),
        ("fault in the verdict", "rank 0"),
        ("fault before the details", "rank 0"),
    ],
)
def test_a_fault_of_its_own_is_inconclusive(seen, scene, where):
    assert seen[scene].status is Status.INCONCLUSIVE
    assert f"OSError: boom (on {where}); see the log" in seen[scene].warnings[0]


def test_a_rank_that_cannot_give_its_details_is_named(seen):
    report = seen["fault in a detail"]
    assert report.status is Status.INCONCLUSIVE
    assert "OSError: boom (on rank 2)" in report.warnings[0]


def test_optimizer_state_that_differs_is_listed_and_does_not_raise(seen):
    report = seen["optimizer state"]
    (finding,) = report.findings
    assert (report.status, finding.kind) == (Status.IN_SYNC, Kind.OPTIMIZER_STATE)
    assert finding.cohorts == ((0, 2), (1,))
    assert "head.weight" in str(report)


def test_assert_synced_raises_where_check_reports(seen):
    report = seen["diverged"]
    assert (report.status, report.step) == (Status.DIVERGED, 2)
    assert cohorts(report)["gate.weight"] == ((0, 1), (2,))
    assert seen["first divergence"].findings == report.findings
    outcome, raised = seen["diverged and asserted"]
    assert (outcome, raised.findings) == ("raised", report.findings)


def test_assert_synced_raises_if_a_rank_was_not_compared(seen):
    outcome, report = seen["one cannot read"]
    assert (outcome, report.missing_ranks) == ("raised", (1,))


def test_one_process_has_nothing_to_compare():
    assert ddpwatch.check(Net()).status is Status.NOTHING_TO_COMPARE
    with pytest.raises(TypeError, match=r'such as \{"input": x\}; got Tensor'):
        ddpwatch.check(X)
