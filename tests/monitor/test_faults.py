"""Whatever happens to a peer, the store or ddpwatch itself, the job goes on."""

import gc
import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch.core.records import CheckSummary
from ddpwatch.exchange.endpoints import lobby
from ddpwatch.exchange.messages import DetailMessage, DigestMessage, frame
from tests.network import until
from tests.ranks import run_ranks
from tests.training import flip, loss_of, network, sgd, train, weights, wrapped

TIMEOUT = 3


def _in_step(steps, **options):
    """A job that stays in sync without collectives, so that it can outlive a rank."""
    torch.manual_seed(0)
    model = network()
    optimizer = sgd(model)
    monitor = ddpwatch.attach(model, optimizer, **{"every": 1, "timeout": TIMEOUT} | options)
    train(model, optimizer, steps, stream=0)
    return model, optimizer, monitor


def _unharmed(model, steps):
    torch.manual_seed(0)
    plain = network()
    train(plain, sgd(plain), steps, stream=0)
    return weights(plain) == weights(model)


def _one_sided(rank, watcher, policy):
    model, optimizer = wrapped()
    if rank == watcher:
        monitor = ddpwatch.attach(model, optimizer, every=1, timeout=TIMEOUT, on_divergence=policy)
    train(model, optimizer, 30)
    if rank == watcher:
        monitor.flush()
    dist.barrier()
    return rank == watcher and {report.status for report in monitor.reports}


@pytest.mark.parametrize("policy", ["warn", "raise"])
@pytest.mark.parametrize("watcher", [0, 1])
def test_attach_on_one_rank_only(watcher, policy):
    rank = run_ranks(_one_sided, 2, watcher, policy)[watcher]
    assert rank.value == {"inconclusive"}
    (line,) = rank.said[watcher == 0 :]
    assert "attach()" in line and "every rank must" in line


def _brief_and_one_sided(rank, watcher):
    model, optimizer = wrapped()
    if rank == watcher:
        ddpwatch.attach(model, optimizer, timeout=3600)
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    train(model, optimizer, 3)
    if rank != watcher:  # It may host the store, whose loss would be the last line instead.
        until(lambda: _is_down(Path(f"pid-{watcher}")), "the other rank to exit")


@pytest.mark.parametrize("watcher", [0, 1])
def test_attach_on_one_rank_only_does_not_hold_up_the_exit(watcher):
    assert "attach()" in run_ranks(_brief_and_one_sided, 2, watcher)[watcher].said[-1]


def _losing(rank, victim, number, policy):
    model, optimizer, monitor = _in_step(2, on_divergence=policy)
    monitor.flush()
    train(model, optimizer, range(2, 3), stream=0)
    monitor.flush()
    monitor._stepper.checks.resume()  # As its next step would.
    until(
        lambda: monitor._exchange.loop.worker._sent_activity == "active", "the rank to be at work"
    )
    dist.barrier()
    if rank == victim:
        os.kill(os.getpid(), number)
    until(lambda: _is_down(Path(f"pid-{victim}")), "the victim to go down")
    train(model, optimizer, range(3, 20), stream=0)
    monitor.flush()
    assert monitor.first_divergence is None and _unharmed(model, 20)
    return monitor.reports[-1]


def _is_down(file):
    try:
        return Path(f"/proc/{file.read_text()}/stat").read_text().rpartition(") ")[2][0] in "TZ"
    except (FileNotFoundError, ProcessLookupError):
        return True


def _named(rank, *arguments):
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    return _losing(rank, *arguments)


@pytest.mark.parametrize("policy", ["warn", "raise"])
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_rank_stopped_or_killed(number, policy):
    ranks = run_ranks(_named, 3, 2, number, policy, lost=[2])
    for rank in ranks[:2]:
        report = rank.value
        assert (report.status, report.step, report.last_good_step) == ("inconclusive", 20, 3)
        assert report.missing_ranks == report.unresponsive_ranks == (2,)
    line, about_the_unwatched_twin = ranks[0].said[1:]
    assert "NOT CHECKED" in about_the_unwatched_twin
    assert "no answer from rank 2" in line and not ranks[1].said


@pytest.mark.parametrize("policy", ["warn", "raise"])
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_host_of_the_store_frozen_or_killed(number, policy):
    rank = run_ranks(_named, 2, 0, number, policy, lost=[0])[1]
    assert (rank.value.status, rank.value.missing_ranks) == ("inconclusive", (0,))
    (line,) = rank.said
    assert "store" in line


def _returning_while_the_store_is_frozen(rank):
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    model, optimizer, monitor = _in_step(1, timeout=8)
    monitor.flush()
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    until(lambda: _is_down(Path("pid-0")), "rank 0 to freeze")
    train(model, optimizer, range(1, 2), stream=0)


def test_the_last_check_is_logged_as_lost_even_if_the_monitor_was_freed():
    (line,) = run_ranks(_returning_while_the_store_is_frozen, 2, lost=[0])[1].said
    assert "has no verdict on step 2" in line


def _outliving(rank):
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    model, optimizer, monitor = _in_step(3)
    dist.barrier()
    if rank:
        until(lambda: _is_down(Path("pid-0")), "rank 0 to exit")
        train(model, optimizer, range(3, 9), stream=0)
        monitor.flush()
        return _unharmed(model, 9), [str(report.status) for report in monitor.reports]


def test_host_of_the_store_exits_first():
    rank = run_ranks(_outliving, 2)[1]
    assert rank.value == (True, ["in_sync"] * 4 + ["inconclusive"] * 6)
    (line,) = rank.said
    assert "rank 0, which compares the ranks, has detached or exited" in line
    assert "frame #" not in rank.output


def _reinitialising(rank):
    statuses = []
    for attempt in range(3):
        model, optimizer = wrapped()
        monitor = ddpwatch.attach(model, optimizer, every=2)
        train(model.module if attempt == 1 else model, optimizer, 4)
        del model
        dist.destroy_process_group()
        assert "ddpwatch" not in [thread.name for thread in threading.enumerate()]
        statuses.append([str(report.status) for report in monitor.reports])
        gc.collect()  # Until DDP is freed, its store listens, and the other rank would connect.
        Path(f"left-{attempt}-{rank}").touch()
        until(Path(f"left-{attempt}-{1 - rank}").exists, "the other rank")
        dist.init_process_group("gloo", os.environ["RENDEZVOUS"], world_size=2, rank=rank)
    dist.barrier()  # Rank 0 must not exit with the store while rank 1 is still connecting.
    return statuses


def test_process_group_destroyed_and_made_again():
    healthy, faulty = ["in_sync"] * 4, ["in_sync"] + ["diverged"] * 3
    for rank in run_ranks(_reinitialising, 2):
        assert rank.value == [healthy, faulty, healthy]


def _unwritable(rank):
    Path("file").touch()
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, report_dir="file/reports")
    train(model.module, optimizer, 1)
    monitor.detach()
    return monitor.first_divergence.path, monitor.metrics()["ddpwatch/errors_total/output"]


def test_report_folder_unwritable():
    rank = run_ranks(_unwritable, 2)[0]
    assert rank.value == (None, 2)
    for words in ("cannot write the report into", "cannot write the job's record", "DIVERGED at"):
        assert sum(words in line for line in rank.said) == 1


def _littered(rank):
    model, optimizer, monitor = _in_step(1, timeout=60)
    monitor.flush()
    run = monitor._exchange.loop.worker.endpoint._keys
    store, chance = dist.distributed_c10d._get_default_store(), random.Random(rank)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    nonsense = [
        DigestMessage(99, 0, CheckSummary(1, None, ())),
        DigestMessage(0, 0, CheckSummary(0, None, ())),
    ]
    for step in range(1, 6):
        dist.barrier()
        for key in (run.inbox(0), lobby(0, 0)):
            store.append(key, chance.randbytes(50) + frame(DetailMessage(1, 2, 3, 10**12))[:-1])
            store.append(key, b"".join(map(frame, [*nonsense, DetailMessage(1, 2, 3, 10**12)])))
        for key in (run.latest, run.commit, run.recap):
            store.set(key, chance.randbytes(40))
        dist.barrier()
        train(model, optimizer, range(step, step + 1), stream=0)
        monitor.flush()
    if rank:
        flip(model[0].weight, (0, 0))
    optimizer.step()
    monitor.flush()
    return [(report.step, str(report.status)) for report in monitor.reports]


def test_malformed_records_in_the_store():
    ranks = run_ranks(_littered, 2)
    assert ranks[0].value == [(step, "in_sync") for step in range(7)] + [(7, "diverged")]
    assert ranks[1].value[-1] == (7, "diverged")
    assert sum("malformed message" in line for line in ranks[0].said) == 1


_STAGES = {
    "layout.tensors.TensorEnumerator.sees_only_registered": "layout",
    "sampling.backward._PassCounter._note_pass": "layout",
    "fingerprints.reading.start": "fingerprint",
    "sampling.records.CheckRecords": "fingerprint",
    "exchange.endpoints.frame": "exchange",
    "exchange.coordinator.matcher.StepMatcher.pop_ready": "exchange",
    "verdict.analyzer.compare_group": "verdict",
    "verdict.analyzer.merge": "verdict",
    "outputs.job_log.JobLog.announce": "output",
}


def _broken(rank, target):
    model, optimizer, monitor = _in_step(1)
    monitor.flush()
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"ddpwatch.{target}", lambda *_, **__: 1 / 0)
        loss_of(model, 0).backward()  # A step's only pass is counted without `_note_pass`.
        train(model, optimizer, range(1, 4), stream=0)
        monitor.flush()
        dist.barrier()
    dist.barrier()
    train(model, optimizer, range(4, 7), stream=0)
    monitor.flush()
    assert _unharmed(model, 7) and monitor.first_divergence is None
    return monitor.reports[-1], monitor.metrics()


@pytest.mark.parametrize("target", _STAGES)
def test_exception_inside_a_stage(target):
    rank = run_ranks(_broken, 2, target)[0]
    last, metrics = rank.value
    assert (last.step, last.status) == (7, "in_sync")
    assert metrics[f"ddpwatch/errors_total/{_STAGES[target]}"] >= 3
    others = [line for line in rank.said if "cannot test the device" not in line]
    assert sum("ZeroDivisionError" in line for line in others) == 1


def _broken_elsewhere(rank):
    _, optimizer, monitor = _in_step(1)
    with pytest.MonkeyPatch.context() as patch:
        if rank:
            patch.setattr("ddpwatch.fingerprints.reading.start", lambda *_, **__: 1 / 0)
        optimizer.step()
    optimizer.step()
    monitor.flush()
    return until(lambda: monitor.metrics()["ddpwatch/errors_total/fingerprint"], "the count")


def test_faults_of_other_ranks_reach_rank_0():
    assert run_ranks(_broken_elsewhere, 2)[0].value >= 1


def _interrupted(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _, optimizer, monitor = _in_step(1, on_divergence="raise", timeout=3600)
    if rank:
        return until(Path("done").exists, "rank 0")
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    monitor.detach()
    Path("done").touch()
    return monitor.first_divergence is None


def test_ctrl_c_ends_the_wait_for_a_verdict():
    assert run_ranks(_interrupted, 2)[0].value


def _forking(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1)
    for _ in range(3):
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        for step in torch.utils.data.DataLoader(range(3), batch_size=None, **options):
            train(model, optimizer, range(step, step + 1))
    monitor.flush()
    return [str(report.status) for report in monitor.reports]


def test_forked_workers_come_and_go():
    assert run_ranks(_forking, 2)[0].value == ["in_sync"] * 10
