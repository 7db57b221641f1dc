"""A job that is not really checked says so. See docs/warnings.md."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook, default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddpwatch
from tests.jobs.parts import line, tensor_parallel
from tests.network import until
from tests.ranks import run_ranks
from tests.training import DDP, Container, adam, backward, loss_of, network, sgd, train, wrapped


def codes(monitor):
    return {code for report in monitor.reports for code in report.warning_codes}


def coded_lines(rank):
    return [line.rpartition("[")[2][:-1] for line in rank.said if line.endswith("]")]


def finish(monitor):
    monitor.flush()
    dist.barrier()
    monitor.flush()
    return monitor.reports[-1]


def _stopping(rank, stopped, policy, joined):
    model, optimizer = wrapped(adam)
    monitor = ddpwatch.attach(model, optimizer, every=5, on_divergence=policy)
    with Join([model], enable=joined):
        for step in range(40):
            backward(model, optimizer, step)
            if rank != stopped or step < 11:
                optimizer.step()
            if rank == stopped and step == 30:  # It has then told the coordinator.
                monitor.flush()
    return finish(monitor), monitor.metrics()["ddpwatch/warning/rank_not_stepping"]


@pytest.mark.parametrize(
    ("stopped", "policy", "joined"), [(1, "raise", False), (0, "warn", False), (2, "raise", True)]
)
def test_a_rank_that_stops_stepping(stopped, policy, joined):
    ranks = run_ranks(_stopping, 3, stopped, policy, joined)
    for report, exported in (rank.value for rank in ranks):
        assert (report.status, report.warning_codes) == ("inconclusive", ("rank_not_stepping",))
        assert (report.last_good_step, report.unresponsive_ranks, exported) == (10, (), 1)
    said, *at_the_end = ranks[0].said[1:]
    assert f"stopped stepping on rank {stopped}," in said
    assert ["DIVERGED at step 40" in line for line in at_the_end] == [True] * (not joined)


def _detaching(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=2)
    train(model, optimizer, 2)
    if rank:
        monitor.detach()
    train(model, optimizer, 8)
    finish(monitor)


def test_a_rank_that_detaches_alone():
    rank = run_ranks(_detaching, 2)[0]
    assert coded_lines(rank) == ["rank_not_stepping"] and "has stopped on rank 1" in rank.said[1]
    assert "at step 2, the last conclusive check" in rank.closing[0]
    assert "8 later steps went unchecked" in rank.closing[0]


def _never_stepping(rank, how):
    model, optimizer = wrapped()
    if how == "in backward":
        own = {each: torch.optim.SGD([each], lr=0.01) for each in model.parameters()}
        for parameter in own:
            parameter.register_post_accumulate_grad_hook(lambda each: own[each].step())
    if how == "overlap":
        options = {"overlap_with_ddp": True, "lr": 0.01}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
        with mock.patch.object(dist, "get_backend", return_value="nccl"):  # gloo may hang.
            hook = ddp_zero_hook.hook_with_zero_step(default_hooks.allreduce_hook, model, optimizer)
        model.register_comm_hook(None, hook)
    monitor = ddpwatch.attach(
        model, None if how == "forgotten" else optimizer, every=1, history=False
    )
    if how == "later":
        train(model, optimizer, 3)
    for step in range(210):
        model.zero_grad()
        # The batches are equal, since a step in backward comes before DDP averages.
        (loss_of(model, step, 0) * (torch.inf if how == "overflows" else 1)).backward()
        if how == "forgotten":
            optimizer.step()
        for parameter in model.parameters() if how == "later" else ():
            parameter.data.sub_(parameter.grad, alpha=0.01)
    until(lambda: codes(monitor), "the warning, while the job runs")
    stalled = monitor.reports[-1]
    dist.barrier()
    monitor.step()
    return stalled, finish(monitor)


@pytest.mark.parametrize(
    "how",
    [
        "in backward",
        "forgotten",
        "later",
        "overflows",
        pytest.param("overlap", marks=pytest.mark.extended),
    ],
)
def test_backward_passes_without_steps(how):
    ranks = run_ranks(_never_stepping, 2, how)
    stalled, resumed = ranks[1].value
    assert (stalled.status, stalled.warning_codes) == ("inconclusive", ("no_steps_seen",))
    assert (resumed.status, resumed.warning_codes) == ("in_sync", ())
    assert coded_lines(ranks[0]) == ["no_steps_seen"]


def _patient(rank, how):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1)
    if how == "accumulation":
        for step in range(600):
            loss_of(model, step).backward()
            if step % 300 == 299:
                optimizer.step()
                optimizer.zero_grad()
    elif how.startswith("attack"):  # An adversarial evaluation updates nothing.
        train(model, optimizer, 2)
        for step in range(320 if how == "attack" or rank == 0 else 0):
            backward(model if how == "attack" else model.module, optimizer, step)
        train(model, optimizer, 2)
    else:  # As under GradScaler, all ranks skip the first steps.
        for step in range(40):
            backward(model, optimizer, step)
        monitor.flush()
        train(model, optimizer, 3)
    return finish(monitor), codes(monitor)


@pytest.mark.parametrize("how", ["accumulation", "skips", "attack", "attack on rank 0"])
def test_long_gaps_between_steps_are_no_fault(how):
    ranks = run_ranks(_patient, 2, how)
    report, found = ranks[0].value
    assert (report.status, report.missing_ranks, found) == ("in_sync", (), set())
    assert len(ranks[0].said) == 1


def _unmoved(rank, how):
    model = DDP(network())
    copies = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    optimizer = {
        "copies": lambda: torch.optim.Adam(copies),
        "no gradients": lambda: adam(model),
        "rate 0": lambda: adam(model, lr=0.0),
        "rate 0 in a tensor": lambda: adam(model, lr=torch.tensor(0.0)),
        "rate 0 in a container": lambda: Container([adam(model, lr=0.0)]),
        "overflows": lambda: adam(model, fused=True),
    }[how]()
    scaler = torch.amp.GradScaler("cpu", enabled=how == "overflows")
    monitor = ddpwatch.attach(model, optimizer, every=2)
    for step in range(16):
        model.zero_grad()
        scaler.scale(loss_of(model, step) * (torch.inf if how == "overflows" else 1)).backward()
        for copy, parameter in zip(copies, model.parameters(), strict=True):
            copy.grad = parameter.grad
        if how == "no gradients":
            optimizer.zero_grad()
        scaler.step(optimizer)
        scaler.update()
    return finish(monitor).warning_codes, monitor.check().warning_codes


@pytest.mark.parametrize("how", ["copies", "no gradients"])
def test_weights_that_never_move(how):
    rank = run_ranks(_unmoved, 2, how)[0]
    assert rank.value == (("weights_not_updating",),) * 2
    assert coded_lines(rank) == ["weights_not_updating"]


@pytest.mark.parametrize(
    "how", ["rate 0", "rate 0 in a tensor", "rate 0 in a container", "overflows"]
)
def test_weights_that_are_not_meant_to_move(how):
    assert run_ranks(_unmoved, 2, how)[0].value == ((), ())


def _covered(rank, how):
    model, options = network(), {}
    model.register_buffer("inv_freq", torch.arange(10.0), persistent=False)
    if how == "tensor parallel":
        model = tensor_parallel(line())
    elif how == "ignored":
        options["ignore"] = ["0.*"]
    elif how == "all ignored":
        options["ignore"] = ["*.*"]
    else:  # ZeRO-3 keeps small parameters whole, unless told not to.
        for parameter in list(model.parameters())[: 3 if how == "zero-3" else 4]:
            parameter.ds_numel, parameter.data = parameter.numel(), torch.empty(0)
    monitor = ddpwatch.attach(model, every=1, **options)
    monitor.step()
    return finish(monitor), monitor.metrics()["ddpwatch/coverage_ratio"]


@pytest.mark.parametrize(
    ("how", "status", "coverage", "share", "low"),
    [
        ("tensor parallel", "in_sync", 14 / 122, "11.4%", True),
        ("zero-3", "in_sync", 12 / 120, "10%", True),
        ("zero-3, all emptied", "nothing_to_compare", 10 / 120, "8.3%", True),
        ("ignored", "in_sync", 36 / 120, "30%", False),
        ("all ignored", "nothing_to_compare", 10 / 120, "8.3%", False),
    ],
)
def test_coverage_is_a_share_of_the_whole_model(how, status, coverage, share, low):
    rank = run_ranks(_covered, 2, how)[0]
    report, exported = rank.value
    assert report.status == status
    assert report.coverage == exported == pytest.approx(coverage)
    assert coded_lines(rank) == list(report.warning_codes) == ["low_coverage"] * low
    assert f"{share} of the model" in rank.said[0]
    assert f"({share} of the model)" in rank.closing[0]


def _only_experts(rank):
    model = tensor_parallel(line())
    for parameter in model[0].parameters():
        parameter.data += rank
    return ddpwatch.attach(model, sgd(model), ignore=["3.bias"]).check()


def test_parameters_that_are_taken_to_be_rank_local_do_not_count_as_compared():
    report = run_ranks(_only_experts, 2)[0].value
    assert (report.status, report.coverage, report.compared_tensors) == ("nothing_to_compare", 0, 0)


def _many_layers(rank):
    model = nn.Sequential(*(nn.Linear(6 + layer, 7 + layer) for layer in range(12)))
    for layer in model:
        layer.weight.untyped_storage().resize_(0)
        layer.register_buffer("cache", torch.zeros(2), persistent=False)
    monitor = ddpwatch.attach(model, every=1)
    for layer in model:
        layer.cache += rank
        monitor.step()
        monitor.flush()


def test_many_layers_with_one_problem_get_few_lines():
    said = run_ranks(_many_layers, 2)[0].said
    assert [sum(words in line for line in said) for words in ("cannot read", "no longer")] == [1, 3]


def _closing(rank, steps, how):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, None if how == "forgotten" else optimizer, every=10)
    train(model.module if how == "diverged" else model, optimizer, steps)
    monitor.detach()


@pytest.mark.parametrize(
    ("steps", "how", "text"),
    [
        (7, "healthy", "in sync at step 7, the last check (100% of the model); 0 later steps went"),
        (20, "healthy", "at step 20, the last check (100% of the model); 0 later steps went"),
        (21, "diverged", "; 1 later step went unchecked (every=10)"),
        (10, "forgotten", "no step was seen"),
    ],
)
def test_the_closing_line_says_what_went_unchecked(steps, how, text):
    first, second = run_ranks(_closing, 2, steps, how)
    (closing,) = first.closing
    assert text in closing and ("still differ" in closing) == (how == "diverged")
    assert not second.closing
