"""What ddpwatch says about jobs that tempt it to a false green, a false alarm or wrong advice."""

import copy
import gc
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddpwatch
from tests.fsdp import jobs as sharded
from tests.history.jobs import EVERY, ONSET, clear, clip, deep, export, grouped, job, once, rate
from tests.jobs.parts import line, tensor_parallel
from tests.ranks import run_ranks
from tests.training import DDP, adam, backward, flip, inputs, loss_of, network, sgd, train, wrapped


def momentum(model):
    return sgd(model, momentum=0.9)


def zero(model):
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)


def unfreezing(own):
    """The layers that are unfrozen first are not sampled."""
    if own.step >= 12:
        own.model.module[22 - own.step].requires_grad_(True)


def mostly_frozen():
    model = deep()
    model[:-1].requires_grad_(False)
    return DDP(model)


def nan_in_one_element(own):
    """Clipping spreads it to every weight, so the next step's gradients are NaN on all ranks."""

    def spoil(gradient):
        return gradient.index_fill(0, torch.tensor([5]), torch.nan)

    handle = own.model.module[5].bias.register_hook(spoil)
    if (own.rank, own.step) != (1, ONSET):
        handle.remove()
    own.loss().backward()
    handle.remove()
    nn.utils.clip_grad_norm_(own.model.parameters(), 1.0)


def unsampled(change):
    return {"after": change, "wrap": lambda: DDP(deep()), "steps": 19}


def row_on_each_rank(own):
    if own.step == ONSET:
        own.model.module[2].weight.data[5] += own.rank


def loads_its_own(own):
    torch.manual_seed(own.rank)
    own.model.module.load_state_dict(network().state_dict())


def new_phase(own):
    if own.step == ONSET + 3:
        own.optimizer = adam(own.model)


def head_only(model):
    return sgd(model.head)


def adding_a_group(own):
    if own.step == 12:
        own.optimizer.add_param_group({"params": own.model.stem.parameters()})
    rate(own)


def last_decay(own):
    differs = own.rank == 1 and ONSET <= own.step < ONSET + 3
    own.optimizer.param_groups[-1]["weight_decay"] = 0.5 if differs else 0.0


def only_one_loads(own):
    if own.step == ONSET - 1:
        state, own.optimizer = own.optimizer.state_dict(), momentum(own.model)
        if own.rank != 1:
            own.optimizer.load_state_dict(state)


def two_optimizers(wrap, fault=lambda *_: None, period=1, reverse=False, steps=25, make=adam):
    """`fault` may change the list of optimizers, and returns True to skip the second one."""

    def run(rank, watch):
        model = wrap()
        net = getattr(model, "module", model)
        parts = [nn.ModuleList([net.stem, net.blocks]), net.head]
        optimizers = list(map(make, parts))
        watch(model, optimizers, every=EVERY)
        for step in range(1, steps + 1):
            model.zero_grad()
            loss_of(model, step).backward()
            skip = fault(rank, step, optimizers, parts) or step % period
            for optimizer in (optimizers[:1] if skip else optimizers)[:: -1 if reverse else 1]:
                optimizer.step()

    return run


def rebuilding(ranks, kept, make=adam):
    def fault(rank, step, optimizers, parts):
        if rank in ranks and step == ONSET:
            fault.old, optimizers[1] = optimizers[1] if kept else None, make(parts[1])

    return fault


def bad_gathers_under_two_optimizers(rank, watch):
    broken = []
    with sharded.tampering(lambda output: broken and output.view(-1)[3].add_(1)):

        def fault(_, step, *more):
            broken.extend([True] * ((rank, step) == (1, ONSET)))

        two_optimizers(sharded.fsdp2, fault, period=2)(rank, watch)


def checked_during_an_incident(rank, watch):
    reports = []
    job(
        before=rate,
        wrap=sharded.fsdp2,
        after=lambda o: o.step == 22 and reports.append(o.monitor.check()),
    )(rank, watch)
    return reports[0]


def swapped_within_an_evaluation(frozen_root):
    def run(rank, watch):
        net = sharded.Net()
        for layer in (net.stem, net.head):
            layer.requires_grad_(not frozen_root)
        model = sharded.fsdp2(net, reshard_after_forward=False)
        shards = [each.to_local() for each in model.parameters() if each.requires_grad]
        watch(model, optimizer := adam(model))
        train(model, optimizer, 2)
        sharded.evaluate(model, 10)
        for shard in shards:
            shard.data.mul_(0.5)
        sharded.evaluate(model, 2)

    return run


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})
        self.inner = torch.optim.SGD(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        self.inner.step()


def inner_steps(rank, watch):
    model, optimizer = wrapped(SharpnessAware)
    watch(model, optimizer, every=EVERY)
    for step in range(1, 21):
        optimizer.param_groups[0]["lr"] = 0.02 if rank == 1 and step >= ONSET else 0.01
        train(model, optimizer.inner, [step])


def replaced(steps, build=copy.deepcopy):
    def run(rank, watch):
        model, optimizer = wrapped()
        watch(model, optimizer, every=EVERY)
        train(model, optimizer, 12)
        train(other := DDP(build(model.module)), sgd(other), steps)

    return run


class Normalizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(6))

    def forward(self, x):
        return x - self.running_mean.lerp_(x.mean(0), 0.1)


class CustomBatchNorm(Normalizer):
    def forward(self, x):
        super().forward(x)
        return x - x.mean(0)


def behind(kind):
    return lambda: DDP(nn.Sequential(kind(), network()), broadcast_buffers=False)


def with_a_mask():
    model = network()
    model.mask = nn.Parameter(torch.full((4, 4), -torch.inf).triu(1), requires_grad=False)
    return DDP(model)


def frozen_blocks():
    net = sharded.Net()
    net.blocks.requires_grad_(False)
    net.blocks[0].down.weight.data.fill_(1.0)
    return sharded.fsdp2(net)


def own_shard(own, layer):
    return getattr(own.model.blocks[0], layer).weight.to_local()


def moving_average(own):
    """One tensor follows its student. Another is equal to its student's, and only rounds."""
    own_shard(own, "down").data.mul_(0.995)
    if own.step == ONSET:
        flip(own_shard(own, "up"), (1, 1), bit=0)


def mask_reloaded(own):
    own_shard(own, "down").data[1, 1] = 0.0


def loaded_in_place(own):
    flip(saved := own_shard(own, "up").clone(), (1, 1))
    own_shard(own, "up").copy_(saved)


def averaged_by_the_script(part=lambda model: model, *, built=(0,), called=range(1, 27), period=4):
    """An averager is built after each of the steps in `built`. Local SGD begins with the first."""

    def run(rank, watch):
        model, optimizer = wrapped()
        alone, start = dist.new_subgroups(1)[0], built[0] or 3
        state = local_sgd.PostLocalSGDState(None, alone, start_localSGD_iter=start)
        model.register_comm_hook(state, local_sgd.post_localSGD_hook)
        watch(model, optimizer, every=EVERY)
        for step in range(1, 27):
            if step - 1 in built:
                averager = PeriodicModelAverager(period, 3 * (period == 4))
            optimizer = sgd(model) if step == ONSET else optimizer
            train(model, optimizer, [step])
            if step in called:
                averager.average_parameters(part(model).parameters())

    return run


def averager_deleted(own):
    own.averager = PeriodicModelAverager(2) if own.step == 2 else None


def averager_forgotten(own):
    own.averager = getattr(own, "averager", None) or PeriodicModelAverager(2)


class GatheredHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 6), network()

    def forward(self, x):
        features = [torch.empty(len(x), 6) for _ in range(dist.get_world_size())]
        dist.all_gather(features, (own := self.body(x)).detach())
        features[dist.get_rank()] = own
        return self.head(torch.cat(features))


def gathered_head(own):
    own.model(inputs(own.step)).square().mean().backward()


def noisy_first_layer():
    """As under a GPU's attention kernels, whose backward pass does not repeat its last bits."""
    model = deep()
    model[0].weight.register_hook(lambda each: each * (1 + 1e-3 * dist.get_rank()))
    return DDP(model)


def tensor_parallel_skip(rank, watch):
    model = tensor_parallel(line())
    watch(model, optimizer := sgd(model, foreach=False), every=EVERY)
    for step in range(1, 5):
        backward(model, optimizer, step, stream=0)
        if (rank, step) != (0, 1):
            optimizer.step()


def long_closure(rank, watch):
    """As in L-BFGS, one step runs many passes and moves the weights between them."""
    model, optimizer = wrapped()
    watch(model, optimizer, every=EVERY)

    def closure():
        for step in range(230):
            backward(model.module, optimizer, step, stream=0)
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad, alpha=0.01)

    optimizer.step(closure)
    train(model, optimizer, 19)


def stops(at, rank=1):
    return {(rank, step) for step in range(at, 100)}


FSDP = {"wrap": sharded.fsdp2}
EVENING_OUT = {(0, ONSET), (1, ONSET + 1), (2, ONSET + 2)}
DIVERGED = {
    "averager deleted": ("gradients_modified", job(after=averager_deleted, before=once(clip))),
    "unfreezing": ("unmanaged_parameter", job(after=unfreezing, wrap=mostly_frozen, steps=20)),
    "stops stepping": ("skipped_step", job(skips=stops(ONSET), steps=19)),
    "stops stepping in shards": ("skipped_step", job(skips=stops(ONSET), steps=19, **FSDP)),
    "skips that even out in shards": ("skipped_step", job(skips=EVENING_OUT, **FSDP)),
    "skips that even out at the end": ("skipped_step", job(skips=EVENING_OUT, steps=19, **FSDP)),
    "flip at the end": (
        "single_element",
        job(**unsampled(once(lambda own: flip(own.model.module[2].weight, (5, 5))))),
    ),
    "all differ at the end": ("unknown", job(**unsampled(row_on_each_rank))),
    "cleared momentum": ("optimizer_state", job(before=once(clear), make=momentum, **FSDP)),
    "cleared at the end": (
        "optimizer_state",
        job(before=once(clear), make=momentum, steps=19, **FSDP),
    ),
    "momentum left unloaded": ("optimizer_state", job(after=only_one_loads, make=momentum, **FSDP)),
    "rate before a new optimizer": (
        "hyperparameters",
        job(before=rate, after=new_phase, make=sgd, **FSDP),
    ),
    "rate in an added group": (
        "hyperparameters",
        job(before=adding_a_group, make=head_only, **FSDP),
    ),
    "last of many settings": ("hyperparameters", job(before=last_decay, make=grouped, **FSDP)),
    "one of two skipped in shards": (
        "skipped_step",
        two_optimizers(sharded.fsdp2, lambda r, step, *_: (r, step) == (1, ONSET), make=sgd),
    ),
    "bad gathers under two optimizers": ("gather_corrupted", bad_gathers_under_two_optimizers),
    "inner optimizer": ("hyperparameters", inner_steps),
    **{
        f"one of two rebuilt, {kept=}, {reverse=}": (
            "optimizer_state",
            two_optimizers(lambda: DDP(sharded.Net()), rebuilding([1], kept), reverse=reverse),
        )
        for kept in (False, True)
        for reverse in (False, True)
    },
}
"""Each fault begins after the check at step 10."""
HEALTHY = {
    "batch norm of its own": job(wrap=behind(CustomBatchNorm)),
    "mask of Inf": job(wrap=with_a_mask),
    "moving average": job(after=moving_average, wrap=frozen_blocks),
    "mask reloaded": job(after=once(mask_reloaded), wrap=frozen_blocks),
    "loaded in place": job(after=once(loaded_in_place), wrap=frozen_blocks),
    "averager": averaged_by_the_script(),
    "late averager": averaged_by_the_script(built=[12], called=range(13, 27)),
    "averager after the last check": averaged_by_the_script(built=[22], called=range(23, 27)),
    "averager for each epoch": averaged_by_the_script(built=[0, 8, 16]),
    "averager at some steps": averaged_by_the_script(called=range(3, 27, 3), period=2),
    "long closure": long_closure,
    "gathered head": job(backward=gathered_head, wrap=lambda: DDP(GatheredHead())),
    "all clear their momentum": job(
        before=lambda o: o.step == ONSET and clear(o), make=momentum, **FSDP
    ),
    "two optimizers in shards": two_optimizers(sharded.fsdp2, period=2),
    "all rebuild one of two": two_optimizers(
        lambda: DDP(sharded.Net()), rebuilding([0, 1, 2], True)
    ),
    "one rebuilds a stateless one": two_optimizers(
        lambda: DDP(sharded.Net()), rebuilding([1], True, sgd), reverse=True, make=sgd
    ),
}
MAY_BE_AN_EXPORT = {
    "export": ("0.bias", job(end=export)),
    "each loads its own": ("2.bias", job(end=loads_its_own)),
    "one row": ("2.weight", job(**unsampled(once(lambda o: o.model.module[2].weight[5].add_(1))))),
    "no history": ("0.bias", job(before=once(clip, 22), history=False)),
}
JOBS = {name: run for name, (_, run) in (DIVERGED | MAY_BE_AN_EXPORT).items()} | HEALTHY
JOBS |= {
    "NaN": job(backward=nan_in_one_element, wrap=lambda: DDP(deep()), steps=52),
    "skips the last step": job(skips=stops(19), steps=19),
    "misses a check": job(skips=stops(ONSET), steps=21),
    "ZeRO": job(before=rate, make=zero, steps=20),
    "ZeRO, long ago": job(before=rate, make=zero, steps=42),
    "ZeRO cleared": job(
        before=once(lambda o: o.optimizer.optim.state.clear()), make=zero, steps=20
    ),
    "ZeRO at the end": job(before=rate, make=zero, steps=19),
    "shards are in sync again": job(before=rate, steps=30, **FSDP),
    "checked during an incident": checked_during_an_incident,
    "swap, trained root": swapped_within_an_evaluation(frozen_root=False),
    "swap, frozen root": swapped_within_an_evaluation(frozen_root=True),
    "copy": replaced(110),
    "copy, briefly": replaced(5),
    "another model": replaced(110, lambda _: nn.Linear(6, 2)),
    "normalizer": job(wrap=behind(Normalizer), steps=2),
    "averager that leaves a layer out": averaged_by_the_script(lambda m: m.module[0]),
    "and is called at some steps": averaged_by_the_script(
        lambda m: m.module[0], called=range(3, 27, 3), period=2
    ),
    "averager forgotten": job(after=averager_forgotten, steps=110),
    "same batch, noisy kernels": job(wrap=noisy_first_layer, stream=lambda _: 0, steps=10),
}


def alone(run):
    """An earlier job's averager must be gone."""
    gc.collect()
    return sharded.watched(run, timeout=8)


FOUND = sharded.Outcomes(__name__, "JOBS", 3, [*list(DIVERGED)[1:], *list(HEALTHY)[1:]], alone)


class _OfRank0:
    def __getitem__(self, name):
        outcome = FOUND[name][0]
        assert not outcome.errors
        return outcome


@pytest.fixture
def found():
    return _OfRank0()


def advised(outcome):
    return set(map(int, re.findall(r"restart from a checkpoint of step (\d+) or", outcome.text)))


def ends_green(outcome):
    return outcome.log[-1].startswith("ddpwatch: in sync")


@pytest.mark.parametrize("name", FOUND.cases(DIVERGED))
def test_a_fault_gets_its_cause_and_the_last_whole_check_as_advice(found, name):
    report = found[name].divergence
    assert report, found[name].text
    assert (report.cause, report.safe_step, report.healthy) == (DIVERGED[name][0], 10, False)
    assert advised(found[name]) == {10} and not ends_green(found[name])


@pytest.mark.parametrize("name", FOUND.cases(HEALTHY))
def test_a_healthy_job_is_told_nothing_else(found, name):
    outcome = found[name]
    assert all(report.healthy for report in outcome.final_reports[1:]), outcome.text
    assert outcome.final_reports[-1].step >= 20 and outcome.final_reports[-1].coverage > 0.9
    writes_frozen = name in ("moving average", "mask reloaded", "loaded in place")
    allowed = "[frozen_weights_changed]" if writes_frozen else "following a new"
    assert ends_green(outcome) and all(allowed in line for line in outcome.log[1:-1])


@pytest.mark.parametrize("name", MAY_BE_AN_EXPORT)
def test_a_difference_that_may_be_an_export_is_named_but_is_no_divergence(found, name):
    outcome, last = found[name], found[name].final_reports[-1]
    assert not outcome.divergence and (last.status, last.warning_codes) == ("inconclusive", ())
    assert MAY_BE_AN_EXPORT[name][0] in [finding.name for finding in last.findings]
    assert outcome.log[-1].startswith("ddpwatch: the ranks ended with different values of")


def test_nan_from_an_unsampled_gradient_rules_out_no_rank(found):
    outcome, last = found["NaN"], found["NaN"].final_reports[-1]
    assert (last.status, last.healthy, last.safe_step) == ("in_sync", False, 10)
    assert last.warning_codes == ("non_finite_source",) and advised(outcome) == {10}
    assert f"first seen at step {ONSET}, " in outcome.text and "from a single rank" in outcome.text
    assert outcome.log[-1].startswith("ddpwatch: NaN or Inf in")
    assert outcome.metrics["ddpwatch/safe_step"] == 10


def test_ranks_that_end_one_step_apart_are_reported(found):
    outcome = found["skips the last step"]
    assert "steps: 19 on ranks 0, 2; 18 on rank 1" in outcome.text and not outcome.divergence
    assert outcome.log[-1].startswith("ddpwatch: warnings in force: rank_not_stepping")


def test_a_check_without_a_rank_that_trains_is_not_in_sync(found):
    last = found["misses a check"].reports[-1]
    assert (last.step, last.status, last.missing_ranks) == (20, "inconclusive", (1,))


@pytest.mark.parametrize("name", ["ZeRO", "ZeRO at the end"])
def test_a_rate_that_differed_under_zero_is_not_forgotten(found, name):
    assert "lr differed in steps 14 to 16, at first: 0.01 on ranks 0, 2" in found[name].text
    assert found[name].final_reports[-1].warning_codes == ("hyperparameters_differ",)
    assert not ends_green(found[name])


def test_nor_is_it_at_the_end_nor_is_lost_state(found):
    assert found["ZeRO, long ago"].log[-1].startswith("ddpwatch: an earlier warning: hyperparam")
    assert "state was cleared or loaded on rank 1 before step 14, " in found["ZeRO cleared"].text


def test_what_shards_cannot_undo_is_remembered(found):
    outcome, last = found["shards are in sync again"], found["shards are in sync again"].reports[-1]
    assert outcome.log[-1].startswith("ddpwatch: hyperparameters at step 20, and its updates")
    assert (last.status, last.incident_step, last.safe_step) == ("in_sync", None, 10)
    assert last.damaged_shards and not last.healthy and "not undone" in str(last)


def test_a_check_that_reads_no_gather_ends_no_incident(found):
    outcome = found["checked during an incident"]
    assert (outcome.value.incident_step, outcome.value.safe_step) == (20, 10)
    assert "in sync again" not in outcome.text and outcome.metrics["ddpwatch/diverged"] == 1


@pytest.mark.parametrize("name", ["swap, trained root", "swap, frozen root"])
def test_a_stale_copy_is_found_at_any_use_within_an_evaluation(found, name):
    assert found[name].first.cause == "stale_gathered_weights"


@pytest.mark.parametrize(
    ("name", "codes", "green"),
    [
        ("copy", ("not_fully_checked",), False),
        ("copy, briefly", (), False),
        ("another model", (), True),
    ],
)
def test_training_that_moves_to_another_model_is_said_to_be_unchecked(found, name, codes, green):
    outcome = found[name]
    assert outcome.text.count("its steps are NOT CHECKED") == 1
    assert (outcome.final_reports[-1].warning_codes, ends_green(outcome)) == (codes, green)


def test_statistics_that_a_model_trains_with_are_compared(found):
    report = found["normalizer"].first
    assert (report.cause, report.findings[0].name) == ("buffer_drift", "0.running_mean")


@pytest.mark.parametrize(
    ("name", "step"), [("averager that leaves a layer out", 4), ("and is called at some steps", 15)]
)
def test_what_an_averager_leaves_unequal_is_found(found, name, step):
    report = found[name].first
    assert (report.step, {f.name for f in report.findings}) == (step, {"2.weight", "2.bias"})


def test_checks_that_wait_for_an_unused_averager_are_said_to_have_stopped(found):
    outcome = found["averager forgotten"]
    assert outcome.final_reports[-1].warning_codes == ("not_fully_checked",)
    assert "If it is no longer used, delete it" in outcome.text and not ends_green(outcome)


def test_the_same_batch_is_found_although_the_first_layers_bits_differ(found):
    assert found["same batch, noisy kernels"].reports[-1].warning_codes == ("same_batch",)


ON_TWO = {"tensor parallelism": tensor_parallel_skip}


def test_a_skipped_step_under_tensor_parallelism_is_not_blamed_on_the_gradients():
    report = sharded.outcomes(__name__, "ON_TWO", 2)["tensor parallelism"][0].first
    assert [suspect.cause for suspect in report.suspects] == ["skipped_step"]


class Sign(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad.sign() * 0.01)


def _compiled(rank):
    model, last = DDP(network()), {}
    for fullgraph in (True, False):
        torch.compiler.reset()
        optimizer = Sign(model.parameters(), {})
        monitor = ddpwatch.attach(model, optimizer, every=2)
        step = torch.compile(lambda o=optimizer: o.step(), backend="eager", fullgraph=fullgraph)
        for number in range(4):
            backward(model, optimizer, number)
            step()
        monitor.detach()
        last[fullgraph] = monitor.reports[-1]
    return last


def test_a_compiled_step_is_checked_or_said_not_to_be():
    last = run_ranks(_compiled, 2)[0].value
    assert (last[True].healthy, last[True].warning_codes) == (False, ("not_fully_checked",))
    assert (last[False].healthy, last[False].step) == (True, 4)


def _ending(rank, how):
    def main():
        model = DDP(deep())
        ddpwatch.attach(model, optimizer := sgd(model))
        train(model, optimizer, 3)
        if rank:
            flip(model.module[2].weight, (5, 5))
        return None if how == "freed" else (model, optimizer)

    gc.disable()
    sgd(network())  # The first optimizer makes torch import modules, which leaves it in a cycle.
    _ending.kept = main()
    if how == "destroy":
        dist.destroy_process_group()


@pytest.mark.parametrize("how", ["destroy", "exit", "freed"])
def test_a_script_that_just_ends_is_compared_whole(how):
    assert "Exactly one element differs, 2.weight[5, 5]" in run_ranks(_ending, 2, how)[0].output


def _ending_late(rank):
    model, optimizer = wrapped()
    monitor = ddpwatch.attach(model, optimizer, timeout=2)
    for step in range(8):
        backward(model, optimizer, step)
        if rank == 0 or step < 4:
            optimizer.step()
    if rank == 0:
        monitor.detach()
    dist.barrier()


def test_a_rank_that_has_stopped_stepping_is_reported_although_it_ends_later():
    assert "steps: 8 on rank 0; 4 on rank 1" in run_ranks(_ending_late, 2)[0].said[1]


def _fsdp1_successor(rank, watch):
    model = sharded.fsdp1(sharded.Net(), use_orig_params=True)
    watch(model, first := sgd(model), every=4)
    train(model, first, 3)
    train(model, sgd(model), 5)


def _watched(rank, script):
    return sharded.watched(script)


def test_a_new_optimizer_is_followed_where_no_gradient_hook_runs():
    last = run_ranks(_watched, 2, _fsdp1_successor)[0].value.reports[-1]
    assert (last.step, last.healthy) == (8, True)
