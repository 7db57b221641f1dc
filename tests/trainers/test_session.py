"""What the callbacks share, without a trainer."""

import importlib
import sys
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.world import current_world
from ddpwatch.trainers import TrainerSession
from ddpwatch.transport.collectives import open_transport
from ddpwatch.transport.roll_call import SaveBarrier
from tests import network, training
from tests.network import until
from tests.ranks import run_ranks
from tests.trainers.outcomes import Unhookable, follow_recipe


@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({"evry": 3}, TypeError, "no option evry=; did you mean every="),
        ({"model": None}, TypeError, "no option model=; it takes every"),
        ({"every": 0}, ValueError, "every must be"),
        ({"on_divergence": "stop"}, ValueError, "on_divergence must be"),
        ({"group": "world"}, TypeError, "group must be"),
        ({"replicas": [0, 1]}, TypeError, "replicas must map"),
    ],
)
def test_options_are_validated_at_construction(options, error, reason):
    with pytest.raises(error, match=reason):
        TrainerSession(options)


@pytest.mark.parametrize("extra", ["lightning", "transformers"])
def test_a_missing_library_names_its_extra(monkeypatch, extra):
    for name in ("lightning", "lightning.pytorch", "pytorch_lightning", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"ddpwatch.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'ddpwatch\[{extra}\]'"):
        importlib.import_module(f"ddpwatch.{extra}")


def started(**options):
    watch, (model, optimizer) = TrainerSession(options), training.wrapped()
    watch.start(model, [optimizer], 0)
    return watch, model, optimizer


def one_rank_saves(rank):
    watch, model, optimizer = started(timeout=0.5)
    if rank == 0:
        watch.check(0)
    training.train(model, optimizer, 2)
    if rank == 1:
        watch.check(0)  # However late it comes, it starts no collective.
    return training.weights(model)


def test_a_rank_that_saves_alone_starts_no_collective():
    first, second = run_ranks(one_rank_saves, 2)
    assert first.value == second.value
    assert sum("saved unchecked" in line for line in first.said) == 1


def keys_left_by_checks(rank):
    watch, *_ = started(ignore=iter(["0.bias"]))
    for step in (0, 0, 1):
        watch.check(step)
    dist.barrier()
    prefix = watch._fit.barrier._prefix
    left = [internals.default_store().check([f"{prefix}/{m}/count"]) for m in ("0/0", "0/1", "1/0")]
    dist.barrier()
    return left, [report.compared_tensors for report in watch.monitors[0].reports]


def test_checks_leave_nothing_in_the_store():
    for rank in run_ranks(keys_left_by_checks, 2):
        assert rank.value == ([False] * 3, [3] * 4)


def faults(rank):
    watch, *_ = started(on_divergence="raise")
    watch.monitors[0].detach()
    watch.check(0)

    def stop(report):
        raise KeyError(report.status)

    watch, model, _ = started(on_divergence=stop)
    model.module[0].weight.data += rank
    with pytest.raises(KeyError) as caught:
        watch.check(0)
    return caught.value.args


def test_only_the_users_own_error_passes_from_a_check():
    for rank in run_ranks(faults, 2):
        assert rank.value == ("diverged",)
        assert sum("cannot check the weights before saving" in line for line in rank.said) == 1


def reading_the_manifest_fails(rank):
    watch, (model, optimizer) = TrainerSession({}), training.wrapped()
    watch.start(model, [optimizer], 0)
    Path("checkpoint.manifest.json").touch()
    with mock.patch.object(ddpwatch.Manifest, "load", side_effect=MemoryError("planted")):
        watch.verify_resume("checkpoint")
    watch.check(0)
    watch.stop()
    return watch.monitors[0].reports[-1].status


def test_an_error_in_reading_a_manifest_leaves_no_rank_waiting():
    for rank in run_ranks(reading_the_manifest_fails, 2):
        assert rank.value == "in_sync"
        (line,) = [line for line in rank.said if "cannot verify the resumed weights" in line]
        assert "planted" in line


class Lookahead(torch.optim.Optimizer):
    """Has the tables of hooks, but nothing that would run them."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self._optimizer_step_pre_hooks = OrderedDict()
        self._optimizer_step_post_hooks = OrderedDict()

    def step(self):
        self.inner.step()


class Uninitialised(torch.optim.Optimizer):
    def __init__(self, inner):
        self.step = inner.step


@pytest.mark.parametrize("kind", [Unhookable, Lookahead, Uninitialised])
def test_attach_points_an_unhookable_optimizer_to_monitor_step(kind):
    model = training.network()
    with pytest.raises(TypeError, match=rf"{kind.__name__} does not run .* monitor\.step\(\)"):
        ddpwatch.attach(model, kind(training.sgd(model)), port=None)


def captured(rank):
    model, optimizer = training.wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1)
    monitor.flush()
    real, fingerprints.capturing = fingerprints.capturing, lambda: True
    training.train(model, optimizer, 1)
    fingerprints.capturing = real
    until(lambda: any(report.warning_codes for report in monitor.reports), "the warning")
    monitor.step()
    monitor.flush()
    return [(report.step, report.warning_codes) for report in monitor.reports]


def test_a_captured_step_points_to_monitor_step():
    first, _ = run_ranks(captured, 2)
    assert first.value == [(0, ()), (0, ("not_fully_checked",)), (1, ())]
    assert sum("CUDA graph" in line and "monitor.step()" in line for line in first.said) == 1


def own_steps(rank):
    model, optimizer = training.wrapped()
    names = follow_recipe(
        "Optimizers that cannot be hooked",
        ddpwatch=ddpwatch,
        model=model,
        loader=range(10),
        update=lambda batch: training.train(model, Unhookable(optimizer), 1),
    )
    names["monitor"].flush()
    return [(report.step, report.status) for report in names["monitor"].reports]


def test_the_recipe_for_counting_steps_by_hand():
    for rank in run_ranks(own_steps, 2):
        assert rank.value == [(step, "in_sync") for step in (0, 1, 10)]


def two_barriers_and_a_late_rank(rank):
    if rank == 2:
        network.until(Path("rank-1").exists, "rank 1 to be making its barriers")
    Path(f"rank-{rank}").touch()
    barriers = [SaveBarrier(open_transport(current_world(), None, ()), timeout=5) for _ in range(2)]
    answers = [barrier.all_arrive(0) for barrier in barriers]
    dist.barrier()  # Rank 0 hosts the store.
    return answers


def test_two_callbacks_each_get_a_barrier_that_all_ranks_share():
    assert [rank.value for rank in run_ranks(two_barriers_and_a_late_rank, 3)] == [[True, True]] * 3
