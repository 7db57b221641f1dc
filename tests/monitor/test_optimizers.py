"""Lists of models and optimizers, and optimizers that take over. See docs/api.md."""

import copy
import gc
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

import ddpwatch
from tests.jobs.parts import line, tensor_parallel
from tests.network import until
from tests.ranks import run_ranks
from tests.training import DDP, Container, adam, backward, flip, network, sgd, train, wrapped

SUCCESSORS = {
    "adam": adam,
    "one layer": lambda model: adam(model.module[0]),
    "container": lambda model: Container([adam(model.module[0]), sgd(model.module[2])]),
    "zero": lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam),
    "averaging": lambda model: PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(1)),
}


def checks(monitor):
    monitor.flush()
    return [(report.step, str(report.status)) for report in monitor.reports]


def _replacing(rank, successor, steps_before):
    model, first = wrapped()
    monitor = ddpwatch.attach(model, first, every=1)
    train(model, first, steps_before)
    train(model, SUCCESSORS[successor](model), 4)
    train(model, last := sgd(model), 4 - steps_before)
    if rank:
        flip(model.module[0].weight, (3, 4))
    train(model, last, 1)
    return checks(monitor), monitor.first_divergence.cause


@pytest.mark.parametrize(
    ("successor", "steps_before"), [*((s, 3) for s in SUCCESSORS), ("adam", 0)]
)
def test_a_new_optimizer_is_followed_and_no_step_is_lost(successor, steps_before):
    rank = run_ranks(_replacing, 2, successor, steps_before)[0]
    assert rank.value == ([*((n, "in_sync") for n in range(9)), (9, "diverged")], "single_element")
    assert "following a new optimizer" in rank.said[1]


def _without_a_reference(rank, freed_first):
    gc.disable()
    network_ = network()
    sgd(network_)  # The first optimizer makes torch import modules, which leaves it in a cycle.
    model = DDP(network_)
    ddpwatch.attach(model, optimizer := sgd(model), every=2)
    train(model, optimizer, 3)
    if freed_first:
        del optimizer
        until(lambda: "ddpwatch" not in [t.name for t in threading.enumerate()], "it to stop")
    optimizer = adam(model)
    train(model.module, optimizer, 1)


def test_a_monitor_that_nobody_holds_passes_to_the_new_optimizer():
    assert "DIVERGED at step 4" in run_ranks(_without_a_reference, 2, False)[0].said[2]


def test_or_says_that_it_has_stopped():
    said = run_ranks(_without_a_reference, 2, True)[0].said[-1]
    assert "the steps of Adam are NOT CHECKED" in said and "keep the monitor" in said


def _between_checks(rank):
    model, first = wrapped()
    monitor = ddpwatch.attach(model, first, every=5)
    train(model, first, 2)
    train(model, adam(model), 8)
    return checks(monitor)


def test_a_takeover_between_checks_loses_no_step_either():
    assert run_ranks(_between_checks, 2)[0].value == [(n, "in_sync") for n in (0, 1, 5, 10)]


def _replacing_a_list(rank):
    model = DDP(network())
    first, second = (Container([adam(model.module[0]), adam(model.module[2])]) for _ in range(2))
    monitor = ddpwatch.attach(model, first.optimizers, every=1)
    for step in range(6):
        second.optimizers[1].param_groups[0]["lr"] *= 1 + rank * (step == 5)
        backward(model, first, step)
        for optimizer in (first if step < 2 else second).optimizers:
            optimizer.step()
    monitor.flush()
    return monitor.first_divergence


def test_every_optimizer_of_a_new_list_is_followed():
    report = run_ranks(_replacing_a_list, 2)[0].value
    assert (report.step, report.cause) == (6, "hyperparameters")


def _attaching_again(rank, kept):
    wrapped()  # The first optimizer makes torch import modules, which leaves it in a cycle.
    model, optimizer = wrapped()
    monitors = [ddpwatch.attach(model, optimizer)][:kept]
    train(model, optimizer, 2)
    optimizer = adam(model)
    monitors.append(ddpwatch.attach(model, optimizer))
    train(model, optimizer, 210)
    threads = [thread.name for thread in threading.enumerate()].count("ddpwatch")
    return threads, [checks(monitor)[-1] for monitor in monitors]


@pytest.mark.parametrize("kept", [0, 1])
def test_a_new_optimizer_may_get_its_own_monitor(kept):
    rank = run_ranks(_attaching_again, 2, kept)[0]
    assert rank.value == (1 + kept, [(1, "in_sync")] * kept + [(200, "in_sync")])
    assert all("watching" in said for said in rank.said)


def _hooking_after_a_move(rank):
    model, ran = tensor_parallel(line()), set()
    monitor = ddpwatch.attach(model, optimizer := sgd(model))
    for parameter in model.to("cpu").parameters():
        parameter.register_post_accumulate_grad_hook(lambda each: ran.add(id(each)))
    backward(model, optimizer, 0, stream=0)
    monitor.detach()
    return len(ran)


def test_the_users_gradient_hooks_run_after_parameters_were_swapped():
    assert run_ranks(_hooking_after_a_move, 2)[0].value == 6


def _other_parameters(rank):
    model = DDP(network())
    monitor = ddpwatch.attach(model, head := sgd(model.module[2]), every=10)
    train(model, head, 5)
    train(model, sgd(model.module[0], lr=1e-5), 115)
    return checks(monitor)


def test_a_phase_that_trains_other_parameters_is_followed_later():
    steps = [
        step for step, status in run_ranks(_other_parameters, 2)[0].value if status == "in_sync"
    ]
    assert steps == [0, 1, 106, 110, 120]


def _diloco(rank):
    model = network()
    monitor = ddpwatch.attach(model, outer := sgd(model, lr=1.0), every=1)
    train(model, outer, 1, stream=0)  # A warm-up in lockstep.
    for _ in range(2):
        start = [parameter.detach().clone() for parameter in model.parameters()]
        train(model, adam(model), 4)
        for parameter, before in zip(model.parameters(), start, strict=True):
            parameter.grad, parameter.data = (before - parameter.data) / 2, before
            dist.all_reduce(parameter.grad)
        outer.step()
    return checks(monitor)


def _islands(rank, option):
    """Two DDP islands, whose weights are averaged by hand and then stepped by `outer`."""
    model = DDP(network(), process_group=dist.new_subgroups(2)[0])
    given = {"replicas": {"*": dist.group.WORLD}, "group": dist.group.WORLD}[option]
    monitor = ddpwatch.attach(model, outer := sgd(model), every=1, **{option: given})
    train(model, adam(model), 3)
    for parameter in model.parameters():
        dist.all_reduce(parameter.data)
        dist.all_reduce(parameter.grad)
    outer.step()
    return checks(monitor)


def test_islands_are_compared_only_at_the_outer_step():
    assert run_ranks(_islands, 4, "replicas")[0].value == [(0, "in_sync"), (1, "in_sync")]


def test_a_group_that_the_wrapper_overrides_is_pointed_out():
    assert "group= has no effect" in run_ranks(_islands, 4, "group")[0].said[1]


def _side_by_side(rank):
    model = nn.ModuleDict({"generator": DDP(network()), "critic": DDP(network())})
    watched, other = adam(model.generator), adam(model.critic)
    monitor = ddpwatch.attach(model, watched, every=1)
    for _ in range(3):
        train(model.generator, watched, 1)
        train(model.critic, other, 5)
    return checks(monitor)


def _probing(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1, on_divergence="raise")
    for _ in range(3):
        train(model, optimizer, 1)
        saved = copy.deepcopy(model.state_dict())
        dist.barrier()
        train(model.module, sgd(model), 1 + rank)
        model.load_state_dict(saved)
    return checks(monitor)


@pytest.mark.parametrize("job", [_diloco, _side_by_side, _probing])
def test_an_optimizer_that_works_beside_the_watched_one_is_not_followed(job):
    rank = run_ranks(job, 2)[0]
    assert rank.value == [(step, "in_sync") for step in range(4)] and len(rank.said) == 1


def _repairing(rank, as_list):
    model = DDP(network())
    container = Container([adam(model.module[0]), adam(model.module[2])])
    monitor = ddpwatch.attach(model, container.optimizers if as_list else container, every=1)
    train(model, container, 2)
    container.optimizers[1].param_groups[0]["lr"] *= 1 + rank
    train(model.module, container, 1)
    repaired = monitor.resync()
    train(model, container, 2)
    return repaired.findings, checks(monitor)[-1]


@pytest.mark.parametrize("as_list", [False, True])
def test_resync_reaches_every_optimizer(as_list):
    assert run_ranks(_repairing, 2, as_list)[1].value == ((), (5, "in_sync"))


def _bare_chunks(rank):
    """Ranks 0 and 1 have one pair of models, and ranks 2 and 3 another."""
    group, _ = dist.new_subgroups(2)
    torch.manual_seed(rank // 2)
    chunks = [DDP(network(), process_group=group) for _ in range(2)]
    optimizers = list(map(sgd, chunks))
    monitor = ddpwatch.attach([chunk.module for chunk in chunks], optimizers, every=1)
    for forwards in (chunks, [chunks[0], chunks[1].module]):
        for forward, optimizer in zip(forwards, optimizers, strict=True):
            train(forward, optimizer, 1)
    return checks(monitor), monitor.first_divergence


def test_each_model_of_a_list_keeps_its_own_wrapper():
    statuses, report = run_ranks(_bare_chunks, 4)[0].value
    assert statuses == [(0, "in_sync"), (1, "in_sync"), (2, "diverged")]
    assert report.cause == "gradients_not_reduced"
    assert {finding.name.partition(".")[0] for finding in report.findings} == {"1"}


def _compiled(rank, watched):
    from torch._dynamo import compiled_autograd
    from torch._dynamo.testing import CompileCounter

    model, other, counter = network(), network(), CompileCounter()
    optimizer, unrelated = sgd(model), adam(other)
    monitor = ddpwatch.attach(model, optimizer, every=2) if watched else None
    if rank:  # It is only the replica, and compiling takes seconds.
        train(model, optimizer, 5, stream=0)
        return checks(monitor)
    step = torch.compile(lambda: unrelated.step(), backend=counter)
    for number in range(5):
        backward(other, unrelated, number)
        step()
        with compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
            backward(model, optimizer, number, stream=0)
        optimizer.step()
    return counter.frame_count, monitor and checks(monitor)[-1]


def test_the_further_hooks_add_no_graph_and_no_recompilation():
    plain, _ = run_ranks(_compiled, 1, False)[0].value
    watched, last = run_ranks(_compiled, 2, True)[0].value
    assert (watched, last) == (plain, (4, "in_sync"))
