"""What needs no replica, and what the calls between two steps do with shards."""

import math
from functools import partial

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddpwatch
from tests.fsdp import jobs
from tests.fsdp.jobs import Net, evaluate, fsdp1, fsdp2, mesh, shards_of, with_tp
from tests.training import DDP, adam, backward, flip, sgd, train

JOBS = {}
job = jobs.registering(JOBS)
ORIGINAL = partial(fsdp1, use_orig_params=True)


def training(build, fault, make=adam, steps=6, sharing=1, **options):
    """`fault` runs before each step, and returns True to skip it."""

    def run(rank, watch):
        model = build()
        watch(model, optimizer := make(model, foreach=False), **{"every": 2} | options)
        for step in range(1, steps + 1):
            backward(model, optimizer, step, rank // sharing)
            if not fault(rank, step, model, optimizer):
                optimizer.step()

    return run


def setting(name, value, ranks=(1,)):
    def fault(rank, step, model, optimizer):
        if rank in ranks and step == 3:
            optimizer.param_groups[0][name] = value

    return fault


def skipping(rank, step, model, optimizer):
    return (rank, step) == (1, 3)


def clearing(rank, step, model, optimizer):
    if (rank, step) == (1, 3):
        optimizer.state.clear()


def writing(change, name="blocks.0.up.weight", on=1, at=3):
    def fault(rank, step, model, optimizer):
        if rank == on and step in ([at] if isinstance(at, int) else at):
            named = {n.replace("_fsdp_wrapped_module.", ""): p for n, p in model.named_parameters()}
            change(getattr(named[name], "_local_tensor", named[name]).data)

    return fault


def frozen(wrap=fsdp2, dtype=torch.float32):
    model = Net().to(dtype)
    model.blocks.requires_grad_(False)
    return wrap(model)


def teacher_then_flip(rank, step, model, optimizer):
    writing(lambda shard: shard.mul_(0.5))(rank, step, model, optimizer)
    writing(lambda shard: flip(shard, (1, 1)), at=5)(rank, step, model, optimizer)


def slow_teacher(rank, step, model, optimizer):
    """In bf16, a small update changes few elements of one tensor, and many of another."""
    writing(lambda shard: shard.mul_(0.5))(rank, step, model, optimizer)
    writing(lambda s: s[0, 0].add_(1), "blocks.0.down.weight")(rank, step, model, optimizer)


def slowest_teacher(rank, step, model, optimizer):
    """Its update runs on every tensor, and moves one element in all."""
    for shard in shards_of(model.blocks):
        shard.add_(0)
    writing(lambda shard: shard[0, 0].add_(1))(rank, step, model, optimizer)


def merging(rank, step, model, optimizer):
    """Once, an adapter is added to every frozen tensor and taken out. One element is rounded."""
    if step == 3:
        slowest_teacher(rank, step, model, optimizer)


def packed(wrap):
    """As bitsandbytes stores 4-bit weights for FSDP. Nothing computes with these."""
    model = Net()
    model.blocks[0].codes = codes = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
    codes.quant_storage = torch.float32
    codes.weight.fill_(math.nan)
    return wrap(model)


def saving(rank, step, model, optimizer):
    """On ranks without a trainable element, this steps the optimizer to give it a state."""
    if step == 3:
        optimizer.zero_grad()
        get_state_dict(model, optimizer)


def one_trained_bias():
    model = Net().requires_grad_(False)
    model.head.bias.requires_grad_(True)
    return ORIGINAL(model)


def flip_beside_a_teacher(rank, step, model, optimizer):
    writing(lambda shard: shard.mul_(0.5), "blocks.0.down.weight")(rank, step, model, optimizer)
    writing(lambda shard: flip(shard, (3, 5)))(rank, step, model, optimizer)


def nan(shard):
    shard.view(-1)[0] = math.nan


def zero(model, **options):
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)


UNEQUAL = {
    "lr": training(fsdp2, setting("lr", 0.1)),
    "betas": training(fsdp2, setting("betas", (0.5, 0.9))),
    "FSDP1 lr": training(fsdp1, setting("lr", 0.1)),
    "FSDP1 decay": training(ORIGINAL, setting("weight_decay", 0.1)),
    "hybrid column": training(lambda: fsdp2(mesh=mesh(2, 2)), setting("lr", 0.1, (1, 3))),
    "tensor-parallel column": training(with_tp, setting("lr", 0.1, (1, 3)), sharing=2),
}
SKIPPED = {
    "skipped": training(fsdp2, skipping, steps=12),
    "skipped under SGD": training(fsdp2, skipping, sgd, steps=12),
    "FSDP1 skipped": training(ORIGINAL, skipping, every=1),
    "cleared": training(fsdp2, clearing),
}
HEALTHY = {
    "a rank in the group": training(fsdp2, setting("rank", 7)),
    "lr in a tensor": training(fsdp2, setting("lr", torch.tensor(0.01))),
    "all skip": training(fsdp2, lambda rank, step, *_: step == 3, steps=7),
    "tolerated flip": training(frozen, writing(lambda s: flip(s, (3, 5), 0)), tolerance=1e-4),
    "packed bits": training(partial(packed, fsdp2), lambda *_: False),
    "FSDP1 packed bits": training(partial(packed, ORIGINAL), lambda *_: False),
    "FSDP1 adapter saved": training(one_trained_bias, saving),
    "trainable flip": training(fsdp2, writing(lambda shard: flip(shard, (3, 5)))),
}
WRITTEN = {
    "teacher": training(frozen, teacher_then_flip),
    "slow teacher": training(partial(frozen, dtype=torch.bfloat16), slow_teacher),
    "slowest teacher": training(partial(frozen, dtype=torch.bfloat16), slowest_teacher),
    "merged adapter": training(frozen, merging),
}
JOBS |= UNEQUAL | SKIPPED | HEALTHY | WRITTEN
JOBS |= {
    "unknown setting": training(fsdp2, lambda r, s, m, o: o.param_groups[0].update(d=r + 0.5)),
    "ZeRO": training(lambda: DDP(Net()), setting("lr", 0.1), zero, steps=14),
    "flip": training(frozen, writing(lambda shard: flip(shard, (3, 5)))),
    "flip in bf16": training(
        partial(frozen, dtype=torch.bfloat16), writing(lambda shard: shard[3, 5].neg_())
    ),
    "flip beside a teacher": training(frozen, flip_beside_a_teacher),
    "FSDP1 flip": training(partial(frozen, ORIGINAL), writing(lambda shard: flip(shard, 6))),
    "NaN": training(fsdp2, writing(nan, on=2, at=4), steps=4),
    "NaN that has spread": training(fsdp2, writing(nan, on=2, at=3), steps=4),
    "FSDP1 NaN": training(ORIGINAL, writing(nan, at=4), steps=4),
    "no updates": training(fsdp2, lambda *a: a[3].zero_grad(), steps=12),
}


@job
def optimizer_after_a_forward_pass(rank, watch):
    evaluate(model := fsdp2())
    watch(model, optimizer := adam(model))
    train(model, optimizer, 1)


@job
def attached_after_backward(rank, watch):
    model = fsdp2()
    backward(model, optimizer := adam(model), 0)
    watch(model, optimizer)
    optimizer.step()


@job
def own_rate_for_own_tensors(rank, watch):
    model, own = DDP(Net()), torch.nn.Parameter(torch.ones(3))
    optimizer = adam(model)
    optimizer.add_param_group({"params": [own], "lr": 0.1 * (1 + rank)})
    watch(model, optimizer, every=1, ignore=["param_groups*"])
    train(model, optimizer, 3)


@job
def mended_by_hand(rank, watch):
    model = fsdp2()
    monitor = watch(model, optimizer := adam(model), every=1, on_divergence="raise")
    optimizer.param_groups[0]["lr"] = 0.1 * (1 + rank)
    with pytest.raises(ddpwatch.DivergenceError):
        monitor.assert_synced()
    optimizer.param_groups[0]["lr"] = 0.1
    monitor.assert_synced()
    train(model, optimizer, 2)


@job
def between_steps(rank, watch):
    model = frozen()
    monitor = watch(model, optimizer := adam(model), every=2)
    train(model, optimizer, 3)
    reports = [monitor.check(), monitor.assert_synced(), ddpwatch.check(model)]
    return reports, monitor.metrics()


@job
def faults_between_steps(rank, watch):
    model, found = frozen(), {}
    monitor = watch(model, optimizer := adam(model))
    train(model, optimizer, 3)
    optimizer.param_groups[0]["lr"] *= 1 + (rank == 2)
    found["lr"], found["resync"] = monitor.check(), monitor.resync(source=2)
    found["lr after"] = optimizer.param_groups[0]["lr"]
    writing(lambda shard: flip(shard, (3, 5)))(rank, 3, model, optimizer)
    for call in (monitor.assert_synced, monitor.resync):
        with pytest.raises(ddpwatch.DivergenceError) as raised:
            call()
        found[f"flip, {call.__name__}"] = raised.value.report
    writing(lambda shard: flip(shard, (3, 5)))(rank, 3, model, optimizer)
    writing(nan, "stem.weight", on=3)(rank, 3, model, optimizer)
    return found | {"NaN": monitor.check()}


@job
def hybrid_resync_after_an_evaluation(rank, watch):
    model = fsdp2(mesh=mesh(2, 2))
    monitor = watch(model, optimizer := sgd(model), every=1000)
    for step in range(1, 4):
        backward(model, optimizer, step)
        if (rank, step) != (3, 2):
            optimizer.step()
    evaluate(model)
    report = monitor.resync()
    train(model, optimizer, 2)
    return report


@job
def callback(rank, watch):
    heard, model = [], fsdp2()
    monitor = watch(model, optimizer := adam(model), on_divergence=heard.append)
    for step in range(6):
        backward(model, optimizer, step)
        evaluate(model)
        optimizer.step()
    monitor.flush()
    return [(report.cause, report.first_bad_step) for report in heard]


_REPLAYED = [name for table in (UNEQUAL, SKIPPED, HEALTHY | WRITTEN) for name in list(table)[1:]]
FOUND = jobs.Outcomes(__name__, "JOBS", 4, _REPLAYED)


@pytest.fixture
def found():
    return FOUND


@pytest.mark.parametrize("name", FOUND.cases(UNEQUAL))
def test_unequal_hyperparameters(found, name):
    for outcome in found[name]:
        assert (outcome.first.cause, outcome.first.step) == ("hyperparameters", 4)
        assert 1 in [outlier.rank for outlier in outcome.first.outliers]
    assert found[name][0].text.count("DIVERGED") == 1


def test_the_message_gives_the_values(found):
    assert (
        "param_groups[0].lr differed in steps 3 to 4, at first: "
        "0.01 on ranks 0, 2, 3; 0.1 on rank 1. [hyperparameters]"
    ) in found["lr"][0].text


@pytest.mark.parametrize("name", FOUND.cases(SKIPPED))
def test_unequal_step_counts(found, name):
    for outcome in found[name]:
        assert outcome.first.cause == ("optimizer_state" if name == "cleared" else "skipped_step")
        assert [outlier.rank for outlier in outcome.first.outliers] == [1]
    assert not any(report.cause == "gather_corrupted" for report in found[name][0].reports)


@pytest.mark.parametrize("name", FOUND.cases(HEALTHY))
def test_what_only_looks_like_a_fault(found, name):
    checks = [(r.status, r.warnings, r.non_finite) for r in found[name][0].reports[1:]]
    assert checks == [("in_sync", (), ())] * 4


@pytest.mark.parametrize("name", FOUND.cases(WRITTEN))
def test_frozen_shards_that_the_script_writes_to_are_no_fault(found, name):
    reports = found[name][0].reports[1:]
    assert [report.healthy for report in reports] == [True] * 4
    assert reports[-1].warning_codes == ("frozen_weights_changed",)


@pytest.mark.parametrize(
    ("name", "words"), [("unknown setting", "].d is 0.5"), ("ZeRO", "].lr is")]
)
def test_hyperparameters_that_prove_nothing_are_a_warning(found, name, words):
    outcome = found[name][0]
    assert outcome.first is None
    assert outcome.reports[-1].warning_codes == ("hyperparameters_differ",)
    assert outcome.metrics["ddpwatch/warning/hyperparameters_differ"] == 1
    assert outcome.text.count("[hyperparameters_differ]") == 1 and words in outcome.text


@pytest.mark.parametrize(
    ("name", "index", "whole"),
    [
        ("flip", (3, 5), [7, 5]),
        ("flip in bf16", (3, 5), [7, 5]),
        ("flip beside a teacher", (3, 5), [7, 5]),
        ("FSDP1 flip", (6,), [9, 3]),
    ],
)
def test_a_changed_element_in_a_frozen_shard(found, name, index, whole):
    outcome = found[name][0]
    (finding,) = outcome.first.findings
    assert (outcome.first.cause, outcome.first.step) == ("single_element", 4)
    assert (finding.name, finding.index, finding.cohorts) == ("blocks.0.up.weight", index, ((1,),))
    assert f"on rank 1, which is {whole} of the whole" in outcome.text
    assert outcome.reports[-1].status == "diverged"


@pytest.mark.parametrize(
    ("name", "rank"), [("NaN", 2), ("NaN that has spread", 2), ("FSDP1 NaN", 1)]
)
def test_nan_is_counted_with_its_rank(found, name, rank):
    outcome = found[name][0]
    report = outcome.reports[-1]
    assert outcome.first is None and report.non_finite_ranks == (rank,)
    assert report.non_finite_tensors == outcome.metrics["ddpwatch/non_finite_tensors"] > 0
    assert f"first seen on rank {rank} (" in outcome.text


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("attached_after_backward", "nothing_to_compare"),
        ("own_rate_for_own_tensors", "in_sync"),
        ("mended_by_hand", "in_sync"),
    ],
)
def test_nothing_is_left_to_warn_of(found, name, status):
    outcome = found[name][0]
    assert (outcome.reports[-1].status, outcome.reports[-1].warnings) == (status, ())
    assert not outcome.metrics["ddpwatch/diverged"]


def test_weights_that_stand_still(found):
    assert found["no updates"][0].reports[-1].warning_codes == ("weights_not_updating",)


def test_an_optimizer_of_gathered_copies_is_named_at_attach(found):
    outcome = found["optimizer_after_a_forward_pass"][0]
    assert [report.warning_codes for report in outcome.reports] == [("weights_not_updating",)] * 2
    assert "gathered copies of stem.weight, stem.bias, head.weight and 1 more" in outcome.log[1]
    assert "model.reshard()" in outcome.log[1] and len(outcome.log) == 3


def test_a_check_between_steps_says_what_it_did(found):
    (checked, asserted, alone), metrics = found["between_steps"][1].value
    for report in (checked, asserted):
        assert (report.status, report.warning_codes) == ("nothing_to_compare", ())
        text = " ".join(str(report).split())
        assert "only the shards were checked at step 3" in text
        assert "for NaN and Inf, for unequal hyperparameters and step counts, for a changed" in text
    assert "the shards were checked for NaN and Inf. Their values" in " ".join(alone.warnings)
    assert metrics["ddpwatch/coverage_ratio"] == metrics["ddpwatch/last_check_status/in_sync"] == 1
    assert metrics["ddpwatch/last_good_step"] == 2


def test_a_check_between_steps_finds_what_needs_no_gather(found):
    for outcome in found["faults_between_steps"]:
        assert outcome.value["lr"].cause == "hyperparameters"
        assert outcome.value["flip, assert_synced"].cause == "single_element"
        assert outcome.value["NaN"].non_finite_ranks == (3,)
        assert outcome.value["NaN"].status == "nothing_to_compare"


def test_resync_copies_hyperparameters_and_says_what_it_cannot_repair(found):
    for outcome in found["faults_between_steps"]:
        assert outcome.value["lr after"] == 0.02
        assert "resync() cannot repair the shards of" in " ".join(outcome.value["resync"].warnings)
        assert outcome.value["flip, resync"].cause == "single_element"
    assert found["faults_between_steps"][0].text.count("resync() cannot repair") == 1


def test_resync_leaves_no_stale_copy_behind(found):
    for outcome in found["hybrid_resync_after_an_evaluation"]:
        assert (outcome.value.status, outcome.value.warnings, outcome.first) == (
            "in_sync",
            (),
            None,
        )


def test_a_fault_in_every_step_calls_back_once(found):
    assert [o.value for o in found["callback"]] == [[("stale_gathered_weights", 2)]] * 4
    assert [report.step for report in found["callback"][0].reports] == [0, 1, 2]
