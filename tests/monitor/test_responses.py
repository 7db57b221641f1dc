"""on_divergence: "warn", "raise" and a callable."""

import contextlib
import json
import os
import pickle
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.algorithms import Join

import ddpwatch
from tests.network import until
from tests.ranks import run_ranks
from tests.training import backward, flip, train, wrapped


def _until_raised(rank, model, optimizer, before_step):
    for step in range(1, 40):
        backward(model, optimizer, step)
        if before_step(step) != "skip":
            try:
                optimizer.step()
            except ddpwatch.DivergenceError as error:
                return step, error
    return None


def _raising(rank):
    model, optimizer = wrapped()
    ddpwatch.attach(model, optimizer, every=4, on_divergence="raise")
    step, error = _until_raised(
        rank,
        model,
        optimizer,
        lambda s: (rank, s) == (2, 6) and flip(model.module[0].weight, (1, 1)),
    )
    return step, error, json.loads(Path(error.report.path).read_text())


def test_every_rank_raises_from_the_step_that_found_it_after_the_report_is_written():
    for rank in run_ranks(_raising, 3):
        step, error, stored = rank.value
        assert step == error.report.step == 8
        assert stored == error.report.to_dict()
        assert str(error).startswith(
            "ddpwatch: replicas DIVERGED at step 8 (first seen at step 6; in sync at step 4)"
        )


def _apart_at_attach(rank):
    model, optimizer = wrapped()
    model.module[0].bias.data += rank
    monitor = ddpwatch.attach(model, optimizer, on_divergence="raise")
    monitor.flush()
    step, error = _until_raised(rank, model, optimizer, lambda _: None)
    return step, error.report.cause


def test_a_difference_at_attach_raises_from_the_first_step():
    assert [rank.value for rank in run_ranks(_apart_at_attach, 2)] == [(1, "initial_state")] * 2


def _skipping(rank):
    model, optimizer = wrapped()
    ddpwatch.attach(model, optimizer, every=1, on_divergence="raise", timeout=3600)
    step, error = _until_raised(rank, model, optimizer, lambda s: (rank, s) == (1, 5) and "skip")
    return step, error.report.cause


def test_a_skipping_rank_is_not_waited_for():
    assert [rank.value for rank in run_ranks(_skipping, 3)] == [(6, "skipped_step")] * 3


def _late(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=2, on_divergence="raise", timeout=3)

    def dawdle(step):
        if (rank, step) == (1, 4):
            until(lambda: monitor.reports[-1].step == 4, "the others to go on")

    assert _until_raised(rank, model, optimizer, dawdle) is None
    monitor.flush()
    return {report.step: report for report in monitor.reports}


def test_a_late_rank_is_missing_from_one_check_and_nothing_raises():
    ranks = run_ranks(_late, 3)
    reports = ranks[0].value
    assert (reports[4].status, reports[4].missing_ranks) == ("inconclusive", (1,))
    assert (reports[4].last_good_step, reports[38].last_good_step) == (2, 38)
    assert "no answer from rank 1" in ranks[0].said[1]


def _joined(rank):
    model, optimizer = wrapped()
    ddpwatch.attach(model, optimizer, every=5, on_divergence="raise", timeout=3600)
    with contextlib.suppress(RuntimeError), Join([model]):  # The others leave rank 2 behind.
        if rank == 2:
            return train(model, optimizer, 2)
        step, _ = _until_raised(
            rank, model, optimizer, lambda s: s == 4 and flip(model.module[2].bias, 0, 10 + rank)
        )
        Path(f"raised-{step}-{rank}").touch()
        until(lambda: len(list(Path().glob("raised-*"))) == 2, "the other rank")
        os._exit(0)


def test_a_joined_rank_does_not_keep_the_others_from_raising(tmp_path):
    run_ranks(_joined, 3, folder=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("raised-*")) == ["raised-8-0", "raised-8-1"]


def _repairing_in_a_callback(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, on_divergence=lambda _: monitor.resync())
    with pytest.raises(RuntimeError, match="cannot start a collective"):
        train(model.module, optimizer, 1)
        monitor.flush()
    return monitor.resync().status


def test_callable_is_told_that_it_cannot_repair():
    assert [rank.value for rank in run_ranks(_repairing_in_a_callback, 2)] == ["in_sync"] * 2


def _calling_back(rank):
    model, optimizer = wrapped()
    calls = []

    def respond(report):
        calls.append((report.step, threading.current_thread() is threading.main_thread()))
        monitor.flush()
        raise KeyError("the user's own")

    monitor = ddpwatch.attach(model, optimizer, every=1, on_divergence=respond)
    with pytest.raises(KeyError, match="the user's own"):
        until(lambda: train(model.module, optimizer, 1), "the callable")
    train(model.module, optimizer, 3)
    monitor.flush()
    return calls


def test_callable_runs_once_on_the_training_thread_and_may_raise():
    assert [rank.value for rank in run_ranks(_calling_back, 2)] == [[(1, True)]] * 2


def _detaching(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1, on_divergence=lambda _: monitor.detach())
    until(
        lambda: train(model.module, optimizer, 1) or not monitor.metrics()["ddpwatch/running"], "it"
    )
    train(model.module, optimizer, 3)
    return monitor.metrics()["ddpwatch/running"]


def test_callable_may_detach():
    assert [rank.value for rank in run_ranks(_detaching, 2)] == [0, 0]


def _two_incidents(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1)
    for _ in range(2):
        train(model, optimizer, 2)
        train(model.module, optimizer, 8)
        monitor.flush()
        trend = monitor.reports[-1].trend
        monitor.resync()
    dist.barrier()
    return trend, monitor.first_divergence.step, sorted(Path("ddpwatch-reports").glob("*.json"))


def test_each_incident_is_logged_and_written_once():
    ranks = run_ranks(_two_incidents, 2)
    trend, first, files = ranks[1].value
    assert (trend, first) == ("growing", 3)
    assert [file.name for file in files] == ["step-13.json", "step-3.json"]
    assert [line.removeprefix("ddpwatch: ") for line in ranks[0].said[1:]] == [
        "replicas DIVERGED at step 3 (in sync at step 2)",
        "the replicas are in sync again at step 10",
        "replicas DIVERGED at step 13 (in sync at step 12)",
        "the replicas are in sync again at step 20",
    ]


def _exploding(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1)
    model.module[2].bias.data[0] = float("nan")
    train(model, optimizer, 3)
    monitor.flush()
    return monitor.reports[-1]


def test_nan_on_every_rank_is_reported_but_is_no_divergence():
    ranks = run_ranks(_exploding, 2)
    assert (ranks[0].value.status, "2.bias" in ranks[0].value.non_finite) == ("in_sync", True)
    assert "first seen at step 1, in samples that do not show where" in ranks[0].said[1]
    assert "NaN or Inf in" in ranks[0].said[2]


def test_error_survives_pickling_for_launchers_that_pass_it_on():
    error = ddpwatch.DivergenceError(ddpwatch.Report(ddpwatch.Status.DIVERGED, 3))
    with pytest.raises(ddpwatch.DivergenceError, match="DIVERGED at step 3"):
        raise pickle.loads(pickle.dumps(error))
