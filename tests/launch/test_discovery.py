"""`ddpwatch run` finds what a job trains, on two real ranks."""

import functools
import gc
import inspect
import os
import re
import weakref

import pytest
import torch

from ddpwatch import fingerprints
from ddpwatch.compat.heap import instances
from ddpwatch.launch import models, watcher
from ddpwatch.monitor import Monitor
from tests import network
from tests.launch import scenarios
from tests.ranks import run_ranks
from tests.training import weights, wrapped

extended = pytest.mark.extended
shards_on_the_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="fully_shard needs a GPU")


WITH_AN_AVERAGE = ("built_before_wrapping", "moving_average_that_holds_the_model")


def watched(rank, scenario):
    """Returns, for each monitor that is left, its reports and its first divergence."""
    os.environ["DDPWATCH_EVERY"] = "1"
    sign = watcher.AttachMarker.fresh()
    watcher.arm(sign)
    held = scenario(rank)
    running = [monitor for monitor in instances(Monitor) if monitor._stepper.sampler]
    for monitor in running:
        monitor.flush()
    os.environ["RANK"] = str(rank)
    watcher.conclude(sign)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    del held
    return [(monitor.reports, monitor.first_divergence) for monitor in running]


@functools.cache
def on_two_ranks(scenario):
    return run_ranks(watched, 2, scenario)


@pytest.mark.parametrize(
    ("scenario", "tensors"),
    [
        (scenarios.built_before_wrapping, [4]),
        (scenarios.averaged_by_hand, [5]),
        (scenarios.cache_filled_by_the_first_batch, [2]),
        (scenarios.moving_average_that_holds_the_model, [4]),
        (scenarios.caches_and_untrained_branches_that_grow_later, [5]),
        (scenarios.zero, [4]),
        (scenarios.post_local_sgd, [4]),
        (scenarios.fsdp1, [4]),
        pytest.param(scenarios.fsdp1_with_original_parameters, [4], marks=extended),
        pytest.param(scenarios.hybrid_fully_shard, [4], marks=shards_on_the_cpu),
        pytest.param(scenarios.compiled, [4], marks=extended),
        (scenarios.resumed_from_a_distributed_checkpoint, [4]),
        (scenarios.gan, [4, 4]),
        (scenarios.two_optimizers_in_one_wrapper, [2, 2]),
        (scenarios.attaches_by_itself, [4]),
        (scenarios.attaches_after_a_warm_up, [4]),
    ],
)
def test_a_healthy_job_is_compared_and_in_sync(scenario, tensors):
    for rank in on_two_ranks(scenario):
        assert [reports[-1].compared_tensors for reports, _ in rank.value] == tensors
        for reports, _ in rank.value:
            assert {report.status for report in reports} == {"in_sync"}
            assert reports[-1].step == scenarios.STEPS
        said = [line for line in rank.said if not re.search("watching|run: found", line)]
        assert all("no optimizer trains" in line for line in said)
        assert not said or scenario.__name__ in WITH_AN_AVERAGE


def test_models_that_are_left_out_are_named():
    first, second = run_ranks(watched, 2, scenarios.with_a_teacher)
    assert first.said[-1].startswith("ddpwatch: run: no optimizer trains Teacher, so those weights")
    assert not second.said


@pytest.mark.parametrize(
    ("scenario", "cause", "step", "name"),
    [
        (scenarios.never_wrapped, "not_wrapped", 1, "0.weight"),
        (scenarios.loss_outside_the_wrapper, "unmanaged_parameter", 1, "PReLU.weight"),
        (scenarios.loaded_on_one_rank, "initial_state", 0, "0.weight"),
        (scenarios.gan_that_bypasses_one_wrapper, "gradients_not_reduced", 1, "0.weight"),
        (scenarios.noise_under_one_of_two_optimizers, "gradients_modified", 1, "0.weight"),
        (scenarios.gan_that_skips_a_first_step, "skipped_step", None, "0.weight"),
    ],
)
def test_one_monitor_names_the_cause(scenario, cause, step, name):
    for rank in on_two_ranks(scenario):
        (report,) = [first for _, first in rank.value if first]
        assert report.cause == cause
        assert step in (None, report.step)
        assert name in [finding.name for finding in report.findings]


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (scenarios.two_optimizers_in_one_wrapper, "trained by another optimizer"),
        (scenarios.caches_and_untrained_branches_that_grow_later, "neither trained nor wrapped"),
    ],
)
def test_what_the_launcher_leaves_out_is_not_put_down_to_ignore(scenario, reason):
    for rank in on_two_ranks(scenario):
        reasons = [each.reason for reports, _ in rank.value for each in reports[-1].uncompared]
        assert any(each.startswith(reason) for each in reasons)
        assert "ignore=" not in " ".join(reasons) + rank.output


def test_a_monitor_is_withdrawn_from_an_optimizer_that_turns_out_to_be_a_shard():
    for rank in run_ranks(watched, 2, scenarios.home_made_sharding_beside_a_plain_optimizer):
        ((reports, divergence),) = rank.value
        assert (reports[-1].step, reports[-1].status, divergence) == (3, "in_sync", None)
        assert "DIVERGED" not in rank.output


def dropped(rank):
    gc.freeze()
    watcher.arm(watcher.AttachMarker.fresh())
    model, optimizer = wrapped()
    model.optimizer = optimizer
    scenarios.train(model, optimizer, 1)
    alive = weakref.ref(model)
    del model, optimizer
    return bool(network.until(lambda: gc.collect() >= 0 and alive() is None, "the model to go"))


def test_a_model_that_the_script_drops_is_freed():
    first, second = run_ranks(dropped, 2)
    assert "watching" in first.output
    assert (first.value, second.value) == (True, True)


def test_watching_changes_no_result():
    plain = run_ranks(trained_weights, 2, False)
    assert [r.value for r in run_ranks(trained_weights, 2, True)] == [r.value for r in plain]


def trained_weights(rank, armed):
    if armed:
        gc.freeze()
        watcher.arm(watcher.AttachMarker.fresh())
    model, optimizer = wrapped(scenarios.adam)
    scenarios.train(model, optimizer, 3)
    signature = str(inspect.signature(torch.optim.Optimizer.__init__))
    return weights(model), torch.get_rng_state().tolist(), signature


def captured(rank):
    fingerprints.capturing = lambda: True
    return scenarios.never_wrapped(rank)


def search_fails(rank):
    models.LiveModels = None
    model, optimizer = wrapped()
    before = weights(model)
    scenarios.train(model, optimizer, 2)
    assert weights(model) != before


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (scenarios.never_steps, "no optimizer made a step"),
        (scenarios.trains_copies, "no torch.nn.Module holds the parameters of SGD"),
        (scenarios.deepspeed, "DeepSpeed's optimizer does not run"),
        (scenarios.megatron, "Megatron's optimizer does not run"),
        (scenarios.home_made_sharding, "Engine does not run"),
        (scenarios.an_optimizer_for_each_parameter, "20 optimizers are too many"),
        (scenarios.an_optimizer_for_each_batch, "65 optimizers are too many"),
        (captured, "CUDA graph"),
    ],
)
def test_what_cannot_be_hooked_is_pointed_to_monitor_step(scenario, reason):
    (rank,) = run_ranks(watched, 1, scenario)
    assert rank.value == []
    assert "never attached" in rank.said[-1]
    assert reason in rank.said[-1]
    assert "monitor.step()" in rank.said[-1]


def test_a_job_without_a_process_group_is_told_so():
    (rank,) = run_ranks(watched, 1, scenarios.never_wrapped, store=None)
    (line,) = rank.said
    assert "never attached" in line
    assert "no process group" in line


def test_a_fault_in_the_search_is_logged_once_and_training_goes_on():
    (rank,) = run_ranks(watched, 1, search_fails)
    fault, end = rank.said
    assert "cannot attach to SGD (TypeError" in fault
    assert "never attached" in end
    assert "internal error" in end
