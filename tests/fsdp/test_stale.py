"""A gathered copy that is used after its shards have changed is caught in that step."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import ddpwatch
from ddpwatch.sampling.gather_readings import SliceReading
from tests.fsdp import jobs
from tests.fsdp.jobs import Net, evaluate, fsdp1, fsdp2, mesh, shards_of
from tests.training import adam, backward, inputs, train

STEPS = 7
ROOT = {"stem.weight", "stem.bias", "head.weight", "head.bias"}


def scale(shards, factor):
    for shard in shards:
        shard.data *= factor


def with_fault(build, before_step=None, after_step=None, **options):
    """The fault is in step 4, so step 5 is the first to use the old copy."""

    def job(rank, watch):
        model, raised = build(), []
        shards = shards_of(model)
        watch(model, optimizer := adam(model), **options)
        for step in range(1, STEPS + 1):
            backward(model, optimizer, step)
            if step == 4 and before_step:
                before_step(model, shards)
            try:
                optimizer.step()
            except ddpwatch.DivergenceError as error:
                raised.append((step, error.report.cause, error.report.first_bad_step))
            if step == 4 and after_step:
                after_step(model, shards)
        return raised

    return job


def evaluation(model, shards):
    evaluate(model)


def swap(model, shards, batches=1, forward=evaluate):
    scale(shards, 0.5)
    forward(model, batches)
    scale(shards, 2)


def with_gradients(model, batches):
    for _ in range(batches):
        model.eval()(inputs(0))
    model.train()


def keep_after_backward():
    model, passes = fsdp2(), iter(range(1, 100))
    hook = lambda *_: model.set_reshard_after_backward(next(passes) != 4)  # noqa: E731
    model.register_forward_pre_hook(hook)
    return model


def second_evaluation(model, shards):
    """The average is evaluated with the plain weights' copy. Training then goes on rightly."""
    evaluate(model, 9)
    for shard in shards:
        shard.mul_(0.5)
    evaluate(model, 3)
    for shard in shards:
        shard.mul_(2)


def second_evaluation_through_data(model, shards):
    evaluate(model, 20)
    swap(model, shards, batches=8)


def one_tensor(model, shards):
    evaluate(model)
    shards[0].data.zero_()


def one_rank(model, shards, ranks=(1,)):
    evaluate(model)
    if torch.distributed.get_rank() in ranks:
        scale(shards, 0.5)


def one_block(model, shards):
    model.blocks[1].unshard()
    scale(shards, 0.5)


def resharding(model, shards):
    evaluate(model)
    if hasattr(model, "reshard"):
        model.reshard()
    else:
        model._handle.reshard(True)


def teacher(rank, watch):
    student, frozen = fsdp2(), fsdp2(Net().requires_grad_(False))
    pairs = list(zip(shards_of(frozen), shards_of(student), strict=True))
    watch({"student": student, "teacher": frozen}, optimizer := adam(student))
    for step in range(1, STEPS + 1):
        evaluate(frozen)
        train(student, optimizer, range(step, step + 1))
        for average, weight in pairs if step >= 4 else ():
            average.data.lerp_(weight, 0.1)


def loaded_once(rank, watch):
    """The teacher was gathered before attach. Its shards change once, and its copy stays old."""
    student, frozen = fsdp2(), fsdp2(Net().requires_grad_(False))
    shards = shards_of(frozen)
    evaluate(frozen)
    watch([student, frozen], optimizer := adam(student), every=3)
    scale(shards, 0.5)
    for step in range(STEPS):
        evaluate(frozen)
        train(student, optimizer, range(step, step + 1))


def after_the_last_step(rank, watch):
    model = fsdp2()
    shards = shards_of(model)
    monitor = watch(model, optimizer := adam(model))
    train(model, optimizer, 4)
    monitor.flush()
    swap(model, shards)
    evaluate(model)
    monitor.detach()


def delivered_late(job, lag=lambda rank: rank):
    """As by a GPU, which is behind the host by another amount on each rank."""

    def late(rank, watch):
        polls = itertools.count()
        with mock.patch.object(SliceReading, "done", lambda _: next(polls) > lag(rank)):
            return job(rank, watch)

    return late


def longer(job):
    def run(rank, watch):
        with mock.patch(f"{__name__}.STEPS", 20):
            return job(rank, watch)

    return run


BF16 = partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
CAUGHT = {
    "evaluation before the step": with_fault(fsdp2, evaluation),
    "swap": with_fault(fsdp2, None, swap),
    "swap in bf16": with_fault(BF16, None, swap),
    "swap around a long evaluation": with_fault(fsdp2, None, partial(swap, batches=70)),
    "swap without no_grad": with_fault(fsdp2, None, partial(swap, forward=with_gradients)),
    "long swap without no_grad": with_fault(
        fsdp2, None, partial(swap, batches=7, forward=with_gradients)
    ),
    "training in eval mode": with_fault(lambda: fsdp2().eval(), None, partial(swap, batches=3)),
    "swap between two evaluations": with_fault(fsdp2, None, second_evaluation),
    "the same through .data": with_fault(fsdp2, None, second_evaluation_through_data),
    "one tensor": with_fault(fsdp2, None, one_tensor),
    "one rank": with_fault(fsdp2, None, one_rank),
    "one block": with_fault(fsdp2, None, one_block),
    "kept after backward": with_fault(keep_after_backward),
    "early prefetch": with_fault(fsdp2, lambda model, _: model.unshard(async_op=True)),
    "resharded to two ranks": with_fault(partial(fsdp2, reshard_after_forward=2), evaluation),
    "hybrid": with_fault(lambda: fsdp2(mesh=mesh(2, 2)), None, swap),
    "teacher": teacher,
    "after the last step": after_the_last_step,
    "delivered after the last step": delivered_late(after_the_last_step, lambda rank: 10),
    "at a check": with_fault(fsdp2, None, swap, every=5),
    "resumed": with_fault(fsdp2, None, swap, start_step=1000),
    "FSDP1": with_fault(fsdp1, evaluation),
    "FSDP1, swap": with_fault(partial(fsdp1, use_orig_params=True), None, swap),
    "FSDP1, SHARD_GRAD_OP": with_fault(partial(fsdp1, strategy="SHARD_GRAD_OP"), evaluation),
}
RAISING = {"on_divergence": "raise"}
JOBS = CAUGHT | {
    "loaded once": loaded_once,
    "cured": with_fault(fsdp2, resharding),
    "FSDP1, cured": with_fault(fsdp1, resharding),
    "raise": with_fault(fsdp2, None, swap, **RAISING),
    "raise for one rank": longer(with_fault(fsdp2, None, one_rank, **RAISING)),
    "hybrid raise for one rank": longer(
        with_fault(lambda: fsdp2(mesh=mesh(2, 2)), None, partial(one_rank, ranks=(1, 3)), **RAISING)
    ),
    "raise when delivered late": longer(delivered_late(with_fault(fsdp2, None, swap, **RAISING))),
    "ends": longer(with_fault(fsdp2, None, swap, every=10)),
}
FOUR_RANKS = {name: job for name, job in JOBS.items() if "hybrid" in name or "two ranks" in name}
TWO_RANKS = {name: job for name, job in JOBS.items() if name not in FOUR_RANKS}


@pytest.fixture(scope="module")
def found():
    return jobs.outcomes(__name__, "TWO_RANKS", 2) | jobs.outcomes(__name__, "FOUR_RANKS", 4)


@pytest.mark.parametrize("name", CAUGHT)
def test_every_rank_hears_of_the_step_once(found, name):
    for outcome in found[name]:
        assert (outcome.first.cause, outcome.first.first_bad_step) == ("stale_gathered_weights", 5)
        assert outcome.first.step == 5
        assert not (outcome.errors or outcome.first.missing_ranks)
        assert outcome.metrics["ddpwatch/cause/stale_gathered_weights"] == 1
    assert found[name][0].text.count("DIVERGED") == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("swap", "the root unit (FSDPNet). A forward pass at "),
        ("swap", "tests/fsdp/jobs.py:"),
        ("swap", "Call model.reshard() after that forward pass"),
        ("swap", "that had no backward pass, as in an evaluation, left it gathered"),
        ("swap", "stale_gathered_weights at step 5, and no later gather was checked"),
        ("ends", "in sync again at step 10, but the updates made meanwhile are not undone"),
        ("swap", "first seen at step 5;"),
        ("resumed", "first seen at step 1005;"),
        ("evaluation before the step", "optimizer.step() or a later write then changed"),
        ("swap without no_grad", "A forward pass that had no backward pass left it"),
        ("one block", "the unit blocks.1 (FSDPBlock). A call of unshard() at "),
        ("one block", "Call reshard() on blocks.1 once you are done"),
        ("kept after backward", "and of 2 more units. A backward pass under set_reshard_after"),
        ("early prefetch", "Call unshard(async_op=True) after optimizer.step()"),
        ("teacher", "Call reshard() on teacher after"),
        ("FSDP1", "Call model._handle.reshard(True) after"),
    ],
)
def test_the_message_names_the_unit_what_left_it_and_the_fix(found, name, words):
    assert words in found[name][0].text


def test_the_report_names_the_tensors_and_the_ranks(found):
    assert {finding.name for finding in found["swap"][0].first.findings} == ROOT
    (finding,) = found["one tensor"][0].first.findings
    assert (finding.name, finding.cohorts) == ("stem.weight", ((0, 1),))
    assert [outlier.rank for outlier in found["one rank"][0].first.outliers] == [1]


@pytest.mark.parametrize("name", ["cured", "FSDP1, cured"])
def test_the_fix_works(found, name):
    assert [outcome.first for outcome in found[name]] == [None] * 2


def test_ranks_raise_from_the_step_that_used_the_copy(found):
    assert [outcome.value for outcome in found["raise"]] == [[(5, "stale_gathered_weights", 5)]] * 2


@pytest.mark.parametrize(
    "name", ["raise for one rank", "hybrid raise for one rank", "raise when delivered late"]
)
def test_ranks_raise_together_when_only_some_have_seen_it(found, name):
    values = [outcome.value for outcome in found[name]]
    assert values == [values[0]] * len(values)
    step, cause, first_bad = values[0][0]
    assert (cause, first_bad) == ("stale_gathered_weights", 5) and step < 12
    assert not any(report.unresponsive_ranks for report in found[name][0].reports)


def test_a_copy_that_stays_stale_is_never_in_sync(found):
    outcome = found["loaded once"][0]
    assert {report.status for report in outcome.reports[1:]} == {"diverged"}
    assert "It was already gathered at attach" in outcome.text


def test_the_incident_ends_at_the_next_clean_check(found):
    checks = [(report.step, report.status) for report in found["ends"][0].reports[1:4]]
    assert checks == [(1, "in_sync"), (5, "diverged"), (10, "in_sync")]
    assert not found["ends"][0].metrics["ddpwatch/diverged"]
