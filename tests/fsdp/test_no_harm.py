"""Watching the gathers never breaks the forward pass, and leaves nothing behind."""

import gc
import importlib.util
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard

import ddpwatch
from ddpwatch import fingerprints
from ddpwatch.layout.adapters.fsdp2 import FSDP2Unit
from tests.fsdp import jobs
from tests.fsdp.jobs import Net, evaluate, fsdp1, fsdp2, mesh, tampering
from tests.training import adam, train

HAS_TORCHAO = importlib.util.find_spec("torchao") is not None
JOBS = {}
job = jobs.registering(JOBS)


def wrappers_in(model):
    """The names of FSDP's methods that an instance overrides."""
    owners = [getattr(module, "_handle", None) for module in model.modules()]
    for module in (each for each in model.modules() if hasattr(each, "_get_fsdp_state")):
        owners.append(module._get_fsdp_state()._fsdp_param_group)
    return [n for o in owners if o for n in ("unshard", "wait_for_unshard") if n in vars(o)]


def compiling(build):
    def run(rank, watch):
        counts = []
        for attach in (lambda *_, **__: None, watch):
            gc.collect()  # Dynamo would count the frames of finalizers too.
            torch._dynamo.reset()
            counters.clear()
            model, forward = build()
            train(forward, optimizer := adam(model), 2)
            attach(model, optimizer, every=2)
            for _ in range(3):
                train(forward, optimizer, 1)
                optimizer.zero_grad()  # Dynamo cannot trace FSDP1's parameters with gradients.
                evaluate(forward)
            counts.append((dict(counters["frames"]), dict(counters["graph_break"])))
        return counts

    return run


def blocks_compiled():
    model = Net()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return fsdp2(model), model


def whole(model):
    return model, torch.compile(model, backend="eager")


COMPILED = {
    "each block": compiling(blocks_compiled),
    "the whole model": compiling(lambda: whole(fsdp2())),
    "FSDP1": compiling(lambda: whole(fsdp1(use_orig_params=True))),
}
JOBS |= COMPILED


def failing(name):
    def run(rank, watch):
        model = fsdp2()
        with mock.patch.object(FSDP2Unit, name, lambda _: {}["planted"]):
            watch(model, optimizer := adam(model), every=1)
            train(model, optimizer, 7)
        return wrappers_in(model)

    return run


JOBS |= {"classify": failing("classify"), "gathered": failing("gathered")}


def standing_down(patch):
    def run(rank, watch):
        model = fsdp2()
        with patch():
            watch(model, optimizer := adam(model), every=2)
            optimizer.param_groups[0]["lr"] *= 1 + rank
            train(model, optimizer, 2)
        return wrappers_in(model)

    return run


JOBS |= {
    "another FSDP": standing_down(lambda: mock.patch.object(FSDP2Unit, "methods", ["renamed"])),
}


@job
def detaching(rank, watch):
    seen = []
    for model in (fsdp2(), fsdp1()):
        for order in (1, -1):
            monitors = [ddpwatch.attach(model, None, every=1) for _ in range(2)][::order]
            monitors[0].detach()
            train(model, adam(model), 1)
            monitors[1].step()
            monitors[1].flush()
            seen.append((len(wrappers_in(model)), monitors[1].reports[-1].coverage))
            monitors[1].detach()
            seen.append(wrappers_in(model))
    return seen


@job
def dropping(rank, watch):
    kept = fsdp2()
    ddpwatch.attach(kept, adam(kept))
    gc.collect()
    model = fsdp2()
    model.optimizer = adam(model)
    ddpwatch.attach(model, model.optimizer)
    train(model, model.optimizer, 2)
    freed = weakref.ref(model.optimizer)
    del model
    gc.collect()
    return wrappers_in(kept), freed() is None


@job
def reads(rank, watch):
    """How many reads each kind of step starts, and how many of those are of a whole unit."""
    model, counts = fsdp2(), {}
    watch(model, optimizer := adam(model))
    train(model, optimizer, 1)

    def resharded(steps):
        for _ in range(steps):
            evaluate(model)
            model.reshard()
            train(model, optimizer, 1)

    with mock.patch.object(fingerprints, "start", wraps=fingerprints.start) as start:
        for name, work in {
            "training": lambda: train(model, optimizer, 3),
            "evaluation": lambda: evaluate(model, 256),
            "first resharded evaluations": lambda: resharded(3),
            "further ones": lambda: resharded(5),
        }.items():
            start.reset_mock()
            work()
            counts[name] = start.call_count
            counts[f"{name}, whole"] = sum(len(call.args[0]) > 2 for call in start.call_args_list)
    return counts


def float8(rank, watch):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16))
    fully_shard(convert_to_float8_training(model, config=config), mesh=mesh())
    watch(model, optimizer := adam(model), every=2)

    def flip(output):
        output[3] ^= int((rank, step) == (1, 4))

    collectives = []
    for step in range(1, 5):  # noqa: B007
        before = dist.group.WORLD._get_sequence_number_for_group()
        with tampering(flip):
            model(torch.randn(16, 16)).square().mean().backward()
        optimizer.step()
        collectives.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return collectives


if HAS_TORCHAO:
    job(float8)


@pytest.fixture(scope="module")
def found():
    return jobs.outcomes(__name__, "JOBS", 2)


@pytest.mark.parametrize("name", COMPILED)
def test_no_graph_break_or_recompile_is_added(found, name):
    for outcome in found[name]:
        unwatched, watched = outcome.value
        assert watched == unwatched and unwatched[0]["ok"]
        assert [(r.status, r.coverage) for r in outcome.reports[1:]] == [("in_sync", 1.0)] * 2


@pytest.mark.parametrize("name", ["classify", "gathered"])
def test_an_error_is_logged_once_and_counted(found, name):
    outcome = found[name][0]
    assert outcome.text.count("cannot read the gathered weights (KeyError") == 1
    assert outcome.errors and outcome.first is None
    assert outcome.reports[-1].status == "nothing_to_compare"
    assert outcome.reports[-1].warning_codes == ("not_fully_checked", "low_coverage")
    assert "group=" not in outcome.text


def test_a_unit_that_keeps_failing_is_left_alone(found):
    assert found["classify"][0].value == []


def test_an_unknown_fsdp_is_not_wrapped_and_its_shards_are_still_checked(found):
    outcome = found["another FSDP"][0]
    assert outcome.value == [] and not outcome.errors
    assert outcome.text.count("the gathered weights are NOT COMPARED") == 1
    assert outcome.first.cause == "hyperparameters"


def test_two_monitors_detach_in_either_order(found):
    assert found["detaching"][0].value == [(3, 1.0), []] * 4


def test_a_dropped_monitor_unwraps_and_keeps_nothing_alive(found):
    assert found["dropping"][0].value == ([], True)


def test_an_ordinary_step_reads_nothing_and_an_evaluation_little(found):
    counts = found["reads"][0].value
    assert (counts["training"], counts["evaluation"], counts["further ones"]) == (0, 256, 0)
    assert counts["evaluation, whole"] == 35


@pytest.mark.skipif(not HAS_TORCHAO, reason="no torchao")
def test_float8_gathers_are_compared_across_ranks_without_a_collective(found):
    outcome = found["float8"][0]
    assert len(set(outcome.value[1:])) == 1
    assert [(r.status, r.coverage) for r in outcome.reports[1:3]] == [("in_sync", 1.0)] * 2
    assert (outcome.first.cause, outcome.first.step) == ("gather_corrupted", 4)
    assert outcome.first.findings[0].name == "0.weight"
