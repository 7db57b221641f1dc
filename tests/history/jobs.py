"""Jobs with a check at every tenth step, and something that happens between two checks."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpwatch.sampling.probes.history import HistoryProbe
from ddpwatch.verdict.dating import HistoryComparison
from tests.fsdp import jobs as sharded
from tests.training import adam, inputs, loss_of, network, sgd, train, wrapped

EVERY, ONSET = 10, 14


def deep():
    return nn.Sequential(
        nn.Linear(6, 24), *(nn.Linear(24, 24) for _ in range(10)), nn.Linear(24, 2)
    )


def job(
    *,
    backward=None,
    before=None,
    after=None,
    skips=(),
    wrap=lambda: DDP(network()),
    make=adam,
    steps=25,
    closure=False,
    stream=lambda rank: rank,
    end=None,
    **options,
):
    """The callables get an object with the rank, the step, the model and the optimizer."""

    def run(rank, watch):
        model = wrap()
        own = SimpleNamespace(rank=rank, model=model, optimizer=make(model), step=0)
        own.monitor = watch(model, own.optimizer, **{"every": EVERY} | options)
        own.loss = lambda forward=model: loss_of(forward, own.step, stream(rank))

        def passes():
            own.optimizer.zero_grad()
            backward(own) if backward else own.loss().backward()
            if before:
                before(own)

        for own.step in range(1, steps + 1):
            if closure and (rank, own.step) not in skips:
                own.optimizer.step(passes)
            else:
                passes()
                if (rank, own.step) not in skips:
                    own.optimizer.step()
            if after:
                after(own)
        return end(own) if end else None

    return run


def once(change, step=ONSET, rank=1):
    return lambda own: (own.rank, own.step) == (rank, step) and torch.no_grad()(change)(own)


def rate(own):
    value = 0.002 if own.rank == 1 and ONSET <= own.step < ONSET + 3 else 0.01
    group = own.optimizer.param_groups[-1]
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(value)
    else:
        group["lr"] = value


def clip(own):
    nn.utils.clip_grad_norm_(own.model.parameters(), 1e-3)


def halve(own):
    for parameter in own.model.parameters():
        parameter.grad.mul_(0.5)


def load(own):
    own.model.module.load_state_dict(network().state_dict())


def clear(own):
    own.optimizer.state.clear()


def bypass(own):
    own.loss(own.model.module if own.step == ONSET else own.model).backward()


def logging_too(then):
    """The script makes collectives of its own, in some steps only."""

    def run(own):
        if own.step % 2 == 0:
            dist.all_reduce(torch.ones(1))
        then(own)

    return run


def accumulate(own, synced=True):
    with own.model.no_sync():
        own.loss().backward()
    with contextlib.nullcontext() if synced else own.model.no_sync():
        own.loss().backward()


def send(own):
    """Gloo counts these as collectives, on two of the ranks."""
    if own.step in (12, 22) and own.rank < 2:
        (dist.send if own.rank else dist.recv)(torch.ones(1), 1 - own.rank)


def both(*calls):
    return lambda own: [call(own) for call in calls]


def compiled():
    return torch.compile(DDP(network()), backend="aot_eager")


def hybrid():
    return sharded.fsdp2(mesh=sharded.mesh(2, 2))


def grouped(model):
    return torch.optim.Adam([{"params": [p]} for p in model.parameters()], lr=0.01)


def without_item(run):
    def guarded(rank, watch):
        def attach(*arguments, **options):
            monitor = watch(*arguments, **options)
            stack.enter_context(mock.patch.object(torch.Tensor, "item", side_effect=AssertionError))
            return monitor

        with contextlib.ExitStack() as stack:
            return run(rank, attach)

    return guarded


def replace_optimizer(own):
    if own.step == 12:
        own.optimizer = adam(own.model)


def broadcast(own):
    for parameter in own.model.parameters():
        dist.broadcast(parameter.data, 0)


def joined(make, fault=None, epochs=(8, 8, 8)):
    """Rank 2 has two batches fewer in each epoch."""

    def run(rank, watch):
        model, optimizer = wrapped(make)
        watch(model, optimizer, every=EVERY)
        own = SimpleNamespace(rank=rank, model=model, optimizer=optimizer)
        for number, length in enumerate(epochs):
            with Join([model]):
                for batch in range(1, length + 1 - 2 * (rank == 2)):
                    own.step = sum(epochs[:number]) + batch
                    optimizer.zero_grad()
                    loss_of(model, own.step).backward()
                    if fault:
                        fault(own)
                    optimizer.step()

    return run


def two_models(bypassed):
    def run(rank, watch):
        models = [DDP(network()), DDP(network())]
        watch(models, optimizers := list(map(adam, models)), every=EVERY)
        for step in range(1, 21):
            for number, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
                train(
                    model.module if (number, step) == (bypassed, ONSET) else model,
                    optimizer,
                    [step],
                )

    return run


def by_hand(rank, watch):
    model, optimizer = wrapped()
    monitor = watch(model, None, every=EVERY)
    for step in range(1, 21):
        optimizer.param_groups[0]["lr"] = 0.1 if (rank, step) == (1, ONSET) else 0.05
        train(model, optimizer, [step])
        monitor.step()


def local_sgd(rank, watch):
    """The replicas are equal at every fifth step, and so at each check."""
    model = network()
    monitor, optimizer = watch(model, None, every=EVERY), sgd(model)
    for step in range(1, 24):
        train(model, optimizer, [step])
        if step == 1 or step % 5 == 0:
            broadcast(SimpleNamespace(model=model))
        monitor.step()


def unsampled_write(own):
    own.model.module[2].weight[5].add_(1.0)


def poison(step, rank=1, micro_batches=1):
    def backward(own):
        for number in range(micro_batches):
            bad = (own.rank, own.step, number) == (rank, step, micro_batches // 2)
            (own.loss() * (torch.nan if bad else 1.0)).backward()

    return backward


def overflow_then(then):
    """As under GradScaler: rank 2 overflows, all ranks skip that step, and the next try works."""

    def backward(own):
        if own.step in (3, ONSET):
            (own.loss() * (torch.inf if own.rank == 2 else 1.0)).backward()
            own.optimizer.zero_grad()
        then(own)

    return backward


def summed(rank, watch):
    """The bias's gradient is the same for any batch."""
    model = DDP(nn.Linear(6, 2))
    watch(model, optimizer := sgd(model), every=EVERY)
    for step in range(12):
        optimizer.zero_grad()
        model(inputs(step)).sum().backward()
        optimizer.step()


def hooks_left(own):
    own.monitor.detach()
    copy.deepcopy(own.model.module)
    return sum(len(p._post_accumulate_grad_hooks or ()) for p in own.model.parameters())


def broken_history(own):
    if own.step == 12:
        (probe,) = (p for p in own.monitor._stepper.sampler.probes if isinstance(p, HistoryProbe))
        probe._samplers[""].before = mock.Mock(side_effect=ValueError("planted"))


def broken_comparison(rank, watch):
    with mock.patch.object(HistoryComparison, "first_bad_step", side_effect=ValueError("planted")):
        job(before=once(clip), steps=20, end=lambda own: own.monitor.flush())(rank, watch)


def broken_ending(own):
    own.monitor._stepper.sampler.at_the_end = mock.Mock(side_effect=ValueError("planted"))
    own.monitor.detach()


def checking(own):
    return own.monitor.check()


def repair(own, step=12):
    if own.step == step:
        own.monitor.resync()


def export(own):
    if own.rank == 0:
        own.model.module.half()


def stopped_alone(own):
    """Rank 1 has long gone when rank 0 ends."""
    own.monitor.flush()
    if own.rank:
        own.monitor.detach()
    dist.barrier()


def called_back(rank, watch):
    heard = []
    job(before=once(clip), steps=19, on_divergence=heard.append)(rank, watch)
    return heard


def new_optimizer(own):
    own.optimizer = adam(own.model)


def new_optimizer_beside_the_old(own):
    """Under DDP, its first step is not recorded."""
    own.old, own.optimizer = own.optimizer, adam(own.model)


def reload(own):
    own.optimizer.load_state_dict(own.optimizer.state_dict())


def seldom_stepped(steps, skipped=False):
    """As a GAN's generator is. From step 14 on, rank 1 has another rate, or skips that one."""

    def run(rank, watch):
        models = [DDP(network()), DDP(network())]
        watch(models, optimizers := list(map(adam, models)), every=EVERY)
        for step in range(1, steps + 1):
            if (rank, step, skipped) == (1, ONSET, False):
                optimizers[1].param_groups[0]["lr"] = 0.02
            train(models[0], optimizers[0], [step])
            if (rank, step, skipped) == (1, ONSET, True):
                loss_of(models[1], step).backward()
            elif step % 3 == 2:
                train(models[1], optimizers[1], [step])

    return run


def regularised(rank, watch):
    """Only the regulariser reaches the last layer, and it has a backward pass of its own."""
    model = DDP(nn.Sequential(network(), nn.Linear(2, 2)))
    model.module[1].forward = lambda x: (
        x + sum(p.square().sum() for p in model.module[1].parameters()) * 0
    )
    watch(model, optimizer := sgd(model), every=EVERY)
    for step in range(23):
        optimizer.zero_grad()
        sum(p.square().sum() for p in model.parameters()).backward()
        loss_of(model, step).backward()
        optimizer.step()


def warming_up(own):
    own.optimizer.param_groups[0]["lr"] = 0.001 * (own.step - 1)


def constant_gradient(rank, watch):
    """The last bias has the same gradient in every step."""
    model, optimizer = wrapped()
    watch(model, optimizer, every=100)
    for epoch in range(2):
        with Join([model], divide_by_initial_world_size=False):
            for batch in range(5 + (rank > 0)):
                optimizer.zero_grad()
                model(inputs(10 * epoch + batch)).mean().backward()
                optimizer.step()


def short_accumulation(own):
    for _ in range(2 if own.step == ONSET else 4):
        own.loss().backward()


def tensor_rate(model):
    return torch.optim.SGD(model.parameters(), lr=torch.tensor(0.01), fused=True)


DATED = {
    "rate": ("hyperparameters", job(before=rate)),
    "rate of one group": (
        "hyperparameters",
        job(before=rate, make=grouped, wrap=lambda: DDP(deep())),
    ),
    "rate in a tensor": ("hyperparameters", without_item(job(before=rate, make=tensor_rate))),
    "rate in bf16": (
        "hyperparameters",
        job(before=rate, wrap=lambda: DDP(sharded.Net().bfloat16())),
    ),
    "rate under fully_shard": ("hyperparameters", job(before=rate, wrap=sharded.fsdp2)),
    "rate under FSDP1": ("hyperparameters", job(before=rate, wrap=sharded.fsdp1)),
    "bypass": ("gradients_not_reduced", job(backward=bypass)),
    "bypass, then clip": ("gradients_not_reduced", job(backward=bypass, before=logging_too(clip))),
    "bypass in a closure": ("gradients_not_reduced", job(backward=bypass, closure=True)),
    "bypass of the first of two": ("gradients_not_reduced", two_models(0)),
    "bypass of the second of two": ("gradients_not_reduced", two_models(1)),
    "no_sync": ("gradients_not_reduced", job(backward=lambda o: accumulate(o, o.step != ONSET))),
    "clip": ("gradients_modified", job(before=once(clip))),
    "clip while logging": ("gradients_modified", job(before=logging_too(once(clip)))),
    "clip in a closure": ("gradients_modified", job(before=once(clip), closure=True)),
    "clip when compiled": ("gradients_modified", job(before=once(clip), wrap=compiled)),
    "clip after a send": ("gradients_modified", job(before=once(clip), after=send)),
    "clip with a new optimizer": (
        "gradients_modified",
        job(before=once(clip), after=replace_optimizer),
    ),
    "clip after a repair": (
        "gradients_modified",
        job(before=both(once(clip, 11), once(clip)), after=repair),
    ),
    "clip after a broadcast": (
        "gradients_modified",
        job(
            before=both(once(clip, 11), once(clip)),
            after=lambda o: o.step == 12 and broadcast(o),
            make=sgd,
        ),
    ),
    "clip under Join": ("gradients_modified", joined(sgd, once(clip), (8, 50))),
    "clip before check()": ("gradients_modified", job(before=once(clip), steps=16, end=checking)),
    "clip without details": ("gradients_modified", job(before=once(clip), parameters_only=True)),
    "load": ("written_outside_step", job(after=once(load, ONSET - 1, rank=0))),
    "clear": ("optimizer_state", job(before=once(clear))),
    "new optimizer on one rank": ("optimizer_state", job(after=once(new_optimizer, ONSET - 1))),
    "new optimizer under fully_shard": (
        "optimizer_state",
        job(after=once(new_optimizer_beside_the_old, ONSET - 1), wrap=sharded.fsdp2),
    ),
    "seldom stepped": ("hyperparameters", seldom_stepped(23)),
    "seldom stepped, and skipped": ("skipped_step", seldom_stepped(23, skipped=True)),
    "clear under fully_shard": ("optimizer_state", job(before=once(clear), wrap=sharded.fsdp2)),
    "skip": ("skipped_step", job(skips={(1, ONSET)}, steps=45)),
    "skip on rank 0": ("skipped_step", job(skips={(0, ONSET), (0, ONSET + 1)}, steps=45)),
    "skip in a closure": ("skipped_step", job(skips={(1, ONSET)}, steps=45, closure=True)),
    "skips that even out": ("skipped_step", job(skips={(0, ONSET), (1, 16), (2, 18)}, steps=45)),
    "skip under fully_shard": (
        "skipped_step",
        job(skips={(1, ONSET)}, steps=45, wrap=sharded.fsdp2),
    ),
    "by hand": ("unknown", by_hand),
}
AT_THE_END = {
    "rate": ("hyperparameters", job(before=rate, steps=19)),
    "rate under fully_shard": ("hyperparameters", job(before=rate, steps=19, wrap=sharded.fsdp2)),
    "bypass in the last step": ("gradients_not_reduced", job(backward=bypass, steps=ONSET)),
    "skip": ("skipped_step", job(skips={(1, ONSET)}, steps=18)),
    "skip under fully_shard": (
        "skipped_step",
        job(skips={(1, ONSET)}, steps=18, wrap=sharded.fsdp2),
    ),
    "seldom stepped": ("hyperparameters", seldom_stepped(19)),
    "clip, and an export": ("gradients_modified", job(before=once(clip), steps=19, end=export)),
    "clip, long before rank 0 ends": (
        "gradients_modified",
        job(before=once(clip), steps=19, end=stopped_alone),
    ),
}
HEALTHY = {
    "send": job(after=send),
    "Join": joined(sgd),
    "local SGD": local_sgd,
    "summed": summed,
    "regularised": regularised,
    "constant gradient under Join": constant_gradient,
    "overflow": job(backward=overflow_then(lambda own: own.loss().backward())),
    "accumulation": job(backward=accumulate),
    "repaired at the end": job(before=once(clip, 22), end=lambda own: own.monitor.resync()),
    "within the tolerance": job(before=once(clip, 22), tolerance=0.5),
    "fully_shard": job(wrap=sharded.fsdp2),
    "two share a batch": job(stream=lambda rank: rank // 2),
    "off": job(stream=lambda _: 0, history=False),
    "detached": job(end=hooks_left),
}
OTHERS = {
    "same batch": job(stream=lambda _: 0),
    "same batch under fully_shard": job(stream=lambda _: 0, wrap=sharded.fsdp2),
    "same batch in a short job": job(stream=lambda _: 0, steps=7),
    "NaN": job(backward=poison(ONSET)),
    "NaN at a check": job(backward=poison(20), steps=20),
    "NaN at the end": job(backward=poison(22)),
    "NaN in a micro-batch": job(backward=poison(ONSET, micro_batches=4)),
    "NaN after an overflow": job(backward=overflow_then(poison(ONSET))),
    "NaN under fully_shard": job(
        backward=poison(ONSET, micro_batches=3), wrap=sharded.fsdp2, steps=20
    ),
    "NaN when resumed": job(backward=poison(ONSET), start_step=1000),
    "resumed": job(before=rate, start_step=1000),
    "unsampled": job(after=once(unsampled_write), wrap=lambda: DDP(deep())),
    "off": job(before=once(clip), history=False),
    "unrecorded": job(after=once(new_optimizer_beside_the_old, ONSET - 1)),
    "unrecorded at the end": job(after=once(new_optimizer_beside_the_old, ONSET - 1), steps=19),
    "warm-up": job(backward=lambda own: own.loss(own.model.module).backward(), before=warming_up),
    "two faults": job(
        before=once(clip, rank=2), after=once(unsampled_write, 11), wrap=lambda: DDP(deep())
    ),
    "reload and clear": job(
        before=both(once(reload, 12, 0), once(clear, 18, 0)), wrap=sharded.fsdp2, steps=20
    ),
    "short accumulation": job(backward=short_accumulation, before=once(clip)),
    "Join with Adam": joined(adam),
    "broken": job(before=once(clip, 24), after=broken_history, steps=30),
    "broken comparison": broken_comparison,
    "broken ending": job(end=broken_ending),
    "called back": called_back,
}

JOBS = {("dated", name): run for name, (_, run) in DATED.items()}
JOBS |= {("end", name): run for name, (_, run) in AT_THE_END.items()}
JOBS |= {("healthy", name): run for name, run in HEALTHY.items()}
JOBS |= {("other", name): run for name, run in OTHERS.items()}

_REPAIRED = {"before": rate, "after": lambda own: repair(own, 21), "steps": 30, "make": sgd}
ON_FOUR = {
    "HSDP": job(before=once(halve), wrap=hybrid),
    "HSDP, repaired": job(wrap=hybrid, **_REPAIRED),
    "TP, repaired": job(wrap=sharded.with_tp, stream=lambda rank: rank // 2, **_REPAIRED),
    "TP": job(wrap=sharded.with_tp, stream=lambda rank: rank // 2),
    "TP on one batch": job(wrap=sharded.with_tp, stream=lambda _: 0),
}
