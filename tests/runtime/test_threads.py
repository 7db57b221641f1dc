"""Which thread writes what, and that none holds up a step."""

import collections
import logging
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch.distributed as dist

import ddpwatch
from ddpwatch.core.task_thread import TaskThread
from ddpwatch.exchange.coordinator.coordinator import Coordinator
from ddpwatch.exchange.queues import PendingCheck
from ddpwatch.exchange.worker import Worker
from ddpwatch.outputs.job_log import JobLog
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.runtime.outstanding import OutstandingChecks
from ddpwatch.runtime.policy import Policy
from ddpwatch.sampling.schedule import Schedule, StepCounter
from ddpwatch.verdict.analyzer import Analyzer
from tests.network import AS_PROMETHEUS, PATIENCE, scrape, until
from tests.ranks import run_ranks
from tests.training import backward, flip, train, wrapped

OWNERS = {
    "MainThread": (Schedule, StepCounter, Policy, OutstandingChecks),
    "ddpwatch": (Worker, PendingCheck),
    "ddpwatch-verdict": (Coordinator, Analyzer, Reporter, JobLog),
}


def _writers(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=3, on_divergence="raise")
    writers = collections.defaultdict(set)

    def noting(self, name, value):
        writers[threading.current_thread().name].add(type(self))
        object.__setattr__(self, name, value)

    for kind in (kind for kinds in OWNERS.values() for kind in kinds):
        kind.__setattr__ = noting
    with pytest.raises(ddpwatch.DivergenceError):
        for step in range(100):
            backward(model, optimizer, step)
            if (rank, step) != (1, 1):
                optimizer.step()
    monitor.resync()
    monitor.detach()
    return dict(writers)


def test_each_piece_of_state_is_written_by_one_thread():
    for rank in run_ranks(_writers, 2):
        assert rank.value.keys() == OWNERS.keys()
        for thread, written in rank.value.items():
            assert written <= set(OWNERS[thread]), thread


def _behind_a_stuck_log_handler(rank):
    entered, release, seen = threading.Event(), threading.Event(), []

    class Stuck(logging.Handler):
        def emit(self, record):
            seen.append((record.getMessage(), monitor.metrics()["ddpwatch/running"]))
            entered.set()
            release.wait(PATIENCE)

    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1, timeout=0.2)
    if rank == 0:
        logging.getLogger("ddpwatch").addHandler(Stuck())
    train(model.module, optimizer, 1)
    assert rank or entered.wait(PATIENCE)
    # These steps give up checks, drop others and meet faults, each of which is logged.
    train(model.module, optimizer, 600)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ddpwatch.fingerprints.start", lambda *_, **__: 1 / 0)
        train(model.module, optimizer, 2)
    monitor.flush()
    while_stuck = len(seen)
    dist.barrier()
    release.set()
    monitor.detach()
    return while_stuck, [line for line, _ in seen]


def test_a_log_handler_that_blocks_holds_up_no_step_and_loses_no_line():
    while_stuck, lines = run_ranks(_behind_a_stuck_log_handler, 2)[0].value
    assert while_stuck == 1
    assert any("ZeroDivisionError" in line for line in lines)
    assert any("has no verdict" in line for line in lines)


def _detached_by_a_log_handler(rank):
    class Detaching(logging.Handler):
        def emit(self, record):
            if record.levelno == logging.ERROR:
                monitor.detach()

    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1)
    logging.getLogger("ddpwatch").addHandler(Detaching())
    train(model.module, optimizer, 1)
    until(lambda: monitor.first_divergence, "the verdict")
    until(lambda: rank or not monitor.metrics()["ddpwatch/running"], "the monitor to stop")
    return [report.status for report in monitor.reports]


def test_a_log_handler_may_detach():
    for rank in run_ranks(_detached_by_a_log_handler, 2):
        assert rank.value == ["in_sync", "diverged"]


def _waiting_for_a_scrape(rank):
    model, optimizer = wrapped()
    options = {"every": 1, "on_divergence": "raise", "port": 0, "scrape_wait": PATIENCE}
    monitor = ddpwatch.attach(model, optimizer, **options)
    if rank:
        flip(model.module[0].weight, (0, 0))
    else:
        scrape(monitor.metrics_url, AS_PROMETHEUS)

    def meanwhile():
        if rank:  # A fault on this rank reaches rank 0's metrics only through the coordinator.
            until(Path("diverged").exists, "the verdict")
            monitor._context.diagnostics.count("layout")
            return
        until(lambda: monitor.first_divergence, "the verdict")
        Path("diverged").touch()
        until(lambda: monitor.metrics()["ddpwatch/errors_total/layout"], "the coordinator")
        Path("scraping").touch()
        scrape(monitor.metrics_url, AS_PROMETHEUS)

    threading.Thread(target=meanwhile).start()
    with pytest.raises(ddpwatch.DivergenceError):
        train(model, optimizer, 1)
    return Path("scraping").exists()


def test_the_coordinator_works_on_while_the_ranks_wait_for_a_scrape():
    ranks = run_ranks(_waiting_for_a_scrape, 2)
    assert [rank.value for rank in ranks] == [True, True]
    assert "nobody scraped" not in ranks[0].output


def test_a_task_thread_runs_calls_in_order_and_the_caller_does_before_and_after():
    thread, ran = TaskThread(), []

    def note():
        ran.append(threading.current_thread().name)

    thread.submit(note)
    thread.start("owner")
    thread.submit(note)
    thread.submit(lambda: thread.call(note))
    for error in (ZeroDivisionError, KeyboardInterrupt, SystemExit):
        with pytest.raises(error):
            thread.call(Mock(side_effect=error))
    thread.stop(PATIENCE)
    thread.submit(note)
    caller = threading.current_thread().name
    assert ran == [caller, "owner", "owner", caller]
