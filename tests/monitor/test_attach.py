"""Arguments, set-ups that are wrong from the start, and what attach leaves untouched."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpwatch
from ddpwatch.core.options import resolve
from tests.network import until
from tests.ranks import run_ranks
from tests.training import DDP, adam, backward, network, sgd, train, wrapped


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"every": 0}, ValueError, "every must be a whole number"),
        ({"every": 2.5}, TypeError, "every must be"),
        ({"every": True}, TypeError, "every must be"),
        ({"on_divergence": "stop"}, ValueError, '"warn", "raise", "repair" or a callable'),
        ({"tolerance": float("nan")}, ValueError, "tolerance must be"),
        ({"tolerance": -1}, ValueError, "tolerance must be"),
        ({"ignore": [3]}, TypeError, "glob patterns"),
        ({"timeout": 0}, ValueError, "timeout must be"),
        ({"port": 70000}, ValueError, "port must be"),
        ({"port": "80"}, TypeError, "port must be"),
        ({"group": [0, 1]}, TypeError, "must be a process group"),
        ({"replicas": ["a"]}, TypeError, "replicas must map"),
        ({"pushgateway": "ftp://host"}, ValueError, "pushgateway must be"),
        ({"model": "net"}, TypeError, "must be a torch.nn.Module"),
        ({"optimizer": "sgd"}, TypeError, "must be a torch.optim.Optimizer"),
        ({"optimizer": [3]}, TypeError, "a list of them or None, not int"),
        ({"optimizer": []}, ValueError, "optimizer is an empty list"),
        ({"model": []}, ValueError, "model is an empty list"),
        ({"model": [nn.ReLU(), None]}, TypeError, "not NoneType"),
        ({"start_step": -1}, ValueError, "start_step must be"),
        ({"start_step": 2.5}, TypeError, "start_step must be"),
    ],
)
def test_wrong_argument_fails_at_once(arguments, error, text):
    model, threads = network(), threading.active_count()
    optimizer = sgd(model)
    with pytest.raises(error, match=text):
        ddpwatch.attach(**{"model": model, "optimizer": optimizer} | arguments)
    assert not optimizer._optimizer_step_pre_hooks
    assert threading.active_count() <= threads


def test_argument_wins_over_variable_which_wins_over_default():
    variables = {"DDPWATCH_EVERY": "7", "DDPWATCH_PORT": "none", "DDPWATCH_IGNORE": "a.*, b"}
    options = resolve({"every": 3}, variables | {"DDPWATCH_ON_DIVERGENCE": "raise"})
    assert (options.every, options.port, options.ignore) == (3, None, ("a.*", "b"))
    assert (options.raises, options.timeout) == (True, 60)
    with pytest.raises(ValueError, match="DDPWATCH_EVERY must be"):
        resolve({}, {"DDPWATCH_EVERY": "often"})


def _alone(rank):
    model = network()
    monitor = ddpwatch.attach(model, optimizer := sgd(model), every=2, on_divergence="raise")
    train(model, optimizer, 4)
    assert monitor.resync().status == monitor.assert_synced().status == "nothing_to_compare"
    return [(report.step, report.status) for report in monitor.reports[:4]]


@pytest.mark.parametrize(("store", "text"), [(None, "no process group"), ("tcp", "one rank")])
def test_single_process_says_so_and_runs_on(store, text):
    (rank,) = run_ranks(_alone, 1, store=store)
    assert rank.value == [(step, "nothing_to_compare") for step in (0, 1, 2, 4)]
    (line,) = rank.said
    assert text in line


def _scheduled(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=4, port=0)
    train(model, optimizer, 9)
    monitor.flush()
    return monitor.reports, monitor.metrics_url


def test_checks_at_attach_after_one_step_and_at_multiples():
    ranks = run_ranks(_scheduled, 2)
    reports, url = ranks[0].value
    assert [(r.step, r.last_good_step) for r in reports] == [(0, 0), (1, 1), (4, 4), (8, 8)]
    assert {(r.compared_tensors, r.compared_bytes) for r in reports} == {(4, 4 * 110)}
    assert ranks[1].value == (reports, None)
    (line,) = ranks[0].said
    assert "watching 4 tensors (440 bytes, 100% of the model) on 2 ranks, every 4 steps" in line
    assert " kernel; " in line and url in line


def _set_up_wrongly(rank, mistake):
    model = network(width=12 + rank * (mistake == "shape"))
    if mistake == "dtype" and rank:
        model[2].bias.data = model[2].bias.data.double()
    if mistake == "name" and rank:
        model.extra = nn.Parameter(torch.zeros(1))
    optimizer = sgd(network() if mistake == "optimizer" else model)
    every = 2 + rank * (mistake == "every")
    ignore = ["haed.*"] * (mistake == "pattern")
    monitor = ddpwatch.attach(model, optimizer, every=every, ignore=ignore)
    for _ in range(6):
        optimizer.step()
    monitor.flush()
    return monitor.first_divergence, monitor.reports[0]


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        ("shape", "0.bias is float32 [12] on rank 0; float32 [13] on rank 1"),
        ("dtype", "2.bias is float32 [2] on rank 0; float64 [2] on rank 1"),
        ("name", "extra is on rank 1 but not on rank 0"),
        ("optimizer", "holds none of the model's parameters"),
        ("every", "different values of every="),
        ("pattern", '"haed.*" in ignore= matches no tensor'),
    ],
)
def test_wrong_set_up_gets_one_warning_and_no_alarm(mistake, text):
    ranks = run_ranks(_set_up_wrongly, 2, mistake)
    first, at_attach = ranks[1].value
    assert first is None
    assert text in " ".join(at_attach.warnings)
    assert [text in line for line in ranks[0].said] == [False, True]


def _compiled(rank, inside):
    from torch._dynamo.testing import CompileCounter

    counts = []
    for watched in (False, True):
        torch._dynamo.reset()
        counter = CompileCounter()
        # Rank 1 is only the replica, and compiling takes seconds.
        compiled = (lambda same: same) if rank else torch.compile(backend=counter)
        model = DDP(compiled(network())) if inside else compiled(DDP(network()))
        optimizer = sgd(model)
        monitor = ddpwatch.attach(model, optimizer, every=2) if watched else None
        step = compiled(lambda optimizer=optimizer: optimizer.step())
        for number in range(6):
            backward(model, optimizer, number)
            step()
        counts.append((counter.frame_count, counter.op_count))
    monitor.flush()
    return counts, [(report.step, report.status) for report in monitor.reports]


@pytest.mark.parametrize("inside", [False, True])
def test_adds_no_graph_and_no_recompilation(inside):
    (plain, watched), reports = run_ranks(_compiled, 2, inside)[0].value
    assert plain == watched and plain[0] > 0
    assert reports == [(step, "in_sync") for step in (0, 1, 2, 4, 6)]


def _copied(rank):
    model, optimizer = wrapped(adam)
    monitor = model.module.monitor = ddpwatch.attach(model, optimizer, every=1)
    train(model, optimizer, 2)
    torch.save({"model": model.module, "optimizer": optimizer}, io.BytesIO())
    twin, twin_optimizer = copy.deepcopy((model.module, optimizer))
    assert twin.monitor is None
    train(twin, twin_optimizer, 3)
    spare = nn.Linear(2, 2)
    spare_monitor = ddpwatch.attach(spare, None)
    torch.utils.swap_tensors(spare.weight, nn.Parameter(torch.ones(2, 2)))
    assert spare_monitor.check().status == "in_sync"
    train(model, optimizer, 1)
    monitor.flush()
    return [(report.step, report.status) for report in monitor.reports]


def test_model_can_be_copied_saved_and_swapped():
    assert run_ranks(_copied, 2)[0].value == [(step, "in_sync") for step in range(4)]


def _released(rank, how):
    wrapped()  # The first optimizer makes torch import modules, which leaves its frames in a cycle.
    gc.disable()  # On a GPU, the next model may need the memory before the collector comes.
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, every=1, on_divergence=model.train)
    train(model, optimizer, 2)
    if how == "detach":
        monitor.detach()
        monitor.detach()
        train(model, optimizer, 2)
        monitor.flush()
        assert [report.step for report in monitor.reports] == [0, 1, 2]
        assert not optimizer._optimizer_step_pre_hooks
        with pytest.raises(RuntimeError, match="detached"):
            monitor.check()
    alive = weakref.ref(model.module)
    del model, optimizer, monitor
    until(lambda: alive() is None, "the model to be freed")
    until(lambda: "ddpwatch" not in [t.name for t in threading.enumerate()], "the thread to end")
    dist.barrier()


@pytest.mark.parametrize("how", ["detach", "forget"])
def test_lets_go_of_the_model_and_its_thread(how):
    assert len(run_ranks(_released, 2, how)[0].said) == 1


def _unreferenced(rank):
    model, optimizer = wrapped()
    ddpwatch.attach(model, optimizer, every=3)
    gc.collect()
    train(model, optimizer, 5)
    train(model.module, optimizer, 1)


def test_optimizer_keeps_the_monitor_alive_and_the_last_check_is_logged_at_exit():
    assert (
        "DIVERGED at step 6 (first seen at step 6; in sync at step 3)"
        in run_ranks(_unreferenced, 2)[0].said[1]
    )


def _with_teacher(rank, replicas):
    student, optimizer = wrapped()
    torch.manual_seed(rank)
    both = nn.ModuleDict({"student": student, "teacher": network().requires_grad_(False)})
    return ddpwatch.attach(both, optimizer, replicas=replicas).check()


def test_a_teacher_that_differs_from_the_start_is_named_and_alarms_if_declared():
    report = run_ranks(_with_teacher, 2, None)[0].value
    assert report.status == "in_sync" and "taken to be rank-local: teacher.0" in str(report)
    assert run_ranks(_with_teacher, 2, {"teacher.*": [0, 1]})[0].value.cause == "initial_state"


def _parameters_only(rank):
    model, optimizer = wrapped(adam)
    monitor = ddpwatch.attach(model, optimizer, every=1, parameters_only=True)
    train(model, optimizer, 3)
    train(model.module, optimizer, 1)
    monitor.flush()
    return monitor.first_divergence


def test_parameters_only_still_finds_the_step_and_a_bypass():
    report = run_ranks(_parameters_only, 2)[0].value
    assert (report.step, report.cause, report.diverged_tensors) == (4, "gradients_not_reduced", 4)
