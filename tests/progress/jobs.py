"""Jobs whose ranks agree, under each wrapper. Some of them do not train as they should."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.fsdp.jobs import fsdp2, registering, watched
from tests.progress.models import (
    EVERY,
    STEPS,
    Block,
    Net,
    adamw,
    adapted,
    impatient,
    trainable,
    with_idle,
)
from tests.training import flip, loss_of

JOBS = {}
job = registering(JOBS)


def fsdp1(model, units=(Block,), **options):
    return torch.distributed.fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy(units),
        device_id=torch.device("cpu"),
        **{"use_orig_params": True} | options,
    )


WRAPPERS = {
    "DDP": functools.partial(DDP, find_unused_parameters=True),
    "fully_shard": fsdp2,
    "FSDP1": fsdp1,
}


def run(each):
    with impatient():
        return watched(each, every=EVERY)


def train(model, *optimizers, before=lambda step: None, steps=STEPS, stream=None):
    for step in range(1, steps + 1):
        before(step)
        model.zero_grad()
        loss_of(model, step, stream).backward()
        for optimizer in optimizers:
            optimizer.step()


def plain(build, wrap, optimize=lambda model: adamw(trainable(model)), **options):
    def train_plainly(rank, watch):
        model = wrap(build())
        watch(model, optimizer := optimize(model), **options)
        train(model, optimizer)

    return train_plainly


def under_each_wrapper(function):
    for name, wrap in WRAPPERS.items():
        JOBS[function.__name__, name] = functools.partial(function, wrap)


def in_bf16():
    return Net().bfloat16()


def slowly(model):
    return adamw(trainable(model), 3e-4)


def without_down(model):
    return adamw(trainable(model, "down"))


def with_rate_0(model):
    still = [p for name, p in model.named_parameters() if "down" in name]
    return adamw([{"params": trainable(model, "down")}, {"params": still, "lr": 0.0}])


PLAIN = {
    "healthy": (Net, {}),
    "no optimizer": (Net, {"optimize": without_down}),
    "ignored": (Net, {"optimize": without_down, "ignore": ["blocks.*.down.*"]}),
    "reentrant": (functools.partial(adapted, reentrant=True), {}),
    "not reentrant": (functools.partial(adapted, reentrant=False), {}),
    "never called": (functools.partial(with_idle, "branches", []), {}),
    "bf16": (in_bf16, {"optimize": slowly}),
    "rate 0": (Net, {"optimize": with_rate_0}),
    "idle experts": (functools.partial(with_idle, "experts", [0]), {}),
    "idle branches": (functools.partial(with_idle, "branches", [0]), {}),
    "pooler": (functools.partial(with_idle, "pooler", []), {}),
}
for case, (build, options) in PLAIN.items():
    for name, wrap in WRAPPERS.items():
        JOBS[case, name] = plain(build, wrap, **options)

# In a flat buffer with a trainable parameter, the frozen stem would give the blocks a gradient.
JOBS["reentrant", "FSDP1"] = plain(PLAIN["reentrant"][0], lambda m: fsdp1(m, (Block, nn.Linear)))
JOBS["mixed precision", "fully_shard"] = plain(
    Net, functools.partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), slowly
)
JOBS["mixed precision", "FSDP1"] = plain(
    Net, functools.partial(fsdp1, mixed_precision=MixedPrecision(torch.bfloat16)), slowly
)
JOBS["bf16 under SGD"] = plain(in_bf16, DDP, lambda m: torch.optim.SGD(m.parameters(), lr=5e-3))
JOBS["few readings"] = plain(in_bf16, DDP, slowly, parameters_only=True)


@under_each_wrapper
def never_steps(wrap, rank, watch):
    model = wrap(Net())
    forgotten = adamw(p for name, p in model.named_parameters() if "down" in name)
    watch(model, [stepped := without_down(model), forgotten])
    train(model, stepped)


@under_each_wrapper
def sometimes(wrap, rank, watch):
    """No check falls on a step in which the branches run."""
    model = wrap(net := Net())
    watch(model, optimizer := adamw(model.parameters()))
    train(model, optimizer, before=lambda step: setattr(net, "used", [0, 1, 2] * (step == 13)))


@under_each_wrapper
def eroded(wrap, rank, watch):
    model = wrap(adapted(reentrant=False))
    watch(model, optimizer := adamw(trainable(model)))
    base = [p for name, p in model.named_parameters() if name.endswith("up.weight")]
    train(model, optimizer, before=lambda _: [p.detach().mul_(0.99) for p in base])


@job
def replaced(rank, watch):
    net = Net()
    optimizer = adamw(net.parameters())
    net.branches = Net().branches
    watch(model := DDP(net), optimizer)
    train(model, optimizer, steps=1)


@job
def resized(rank, watch):
    net = Net()
    net.head, head = nn.Linear(16, 5), net.head
    optimizer = adamw(net.parameters())
    net.head = head
    watch(model := DDP(net), optimizer)
    train(model, optimizer)


@job
def removed(rank, watch):
    net = with_idle("branches", [])
    optimizer = adamw(net.parameters())
    del net.branches
    watch(model := DDP(net), optimizer)
    train(model, optimizer)


@job
def added_later(rank, watch):
    model = DDP(Net())
    monitor = watch(model, optimizer := without_down(model))
    train(model, optimizer)
    optimizer.add_param_group({"params": [p for n, p in model.named_parameters() if "down" in n]})
    train(model, optimizer, steps=EVERY)
    return monitor.check().warning_codes


@job
def loaded_after_attach(rank, watch):
    model = DDP(adapted(reentrant=True), find_unused_parameters=True)
    watch(model, optimizer := adamw(trainable(model)))
    model.module.load_state_dict(Net().state_dict())
    train(model, optimizer)


@job
def unwatched_optimizer(rank, watch):
    model = DDP(Net())
    other = adamw(p for name, p in model.named_parameters() if "down" in name)
    watch(model, optimizer := without_down(model))
    train(model, optimizer, other)


@job
def own_masters(rank, watch):
    """The norms' master weights move by less than bfloat16 shows."""
    model = DDP(in_bf16())
    pairs = [(p, p.detach().float()) for p in model.parameters() if p.dim() == 1 or p.numel() > 99]
    direct = [p for p in model.parameters() if all(p is not each for each, _ in pairs)]
    optimizer = adamw([{"params": direct}, {"params": [m for _, m in pairs], "lr": 1e-5}])

    def give(*_):
        for parameter, master in pairs:
            master.grad = parameter.grad.float()

    optimizer.register_step_pre_hook(give)
    optimizer.register_step_post_hook(lambda *_: [p.data.copy_(m) for p, m in pairs] and None)
    watch(model, optimizer)
    train(model, optimizer)


class Compensated(torch.optim.AdamW):
    """It stands for an optimizer that keeps the lost bits, as with Kahan summation."""

    def step(self):
        super().step()


JOBS["other optimizer"] = plain(in_bf16, DDP, lambda m: Compensated(m.parameters(), lr=3e-4))


def scheduled(build, wrap, lr, factor, by_hand=False):
    def train_by_schedule(rank, watch):
        model = wrap(build())
        optimizer = adamw(model.parameters(), lr)
        if not by_hand:
            optimizer.param_groups[0]["initial_lr"] = lr
        watch(model, optimizer)
        group = optimizer.param_groups[0]
        train(model, optimizer, before=lambda step: group.update(lr=lr * factor(step)))

    return train_by_schedule


JOBS["warming up", "DDP"] = scheduled(in_bf16, DDP, 2e-2, lambda step: step / 1000)
JOBS["warming up", "by hand"] = scheduled(in_bf16, DDP, 2e-2, lambda s: s / 1000, by_hand=True)
JOBS["warming up", "FSDP1"] = scheduled(Net, fsdp1, 1e-5, lambda step: step / 1e5)
JOBS["warmed up"] = scheduled(in_bf16, DDP, 3e-4, lambda step: min(step / 10, 10 / step))


def with_scale(wrap):
    """Nothing uses its one extra parameter, as if it were a mask token."""

    def build():
        model = Net()
        model.scale = nn.Parameter(torch.ones(2))
        return model

    return plain(build, wrap)


JOBS["one unused", "fully_shard"] = with_scale(fsdp2)


@job
def partly_sharded(rank, watch):
    """A replica and a shard of equal size are unequal shares of the model."""
    model = Net()
    fsdp2(model, ignored_params=set(model.stem.parameters()))
    watch(model, optimizer := without_down(model), ignore=["stem.*"])
    train(model, optimizer)


@job
def cleared_on_purpose(rank, watch):
    """As DINO does to its last layer, during the first epoch."""
    model = DDP(Net())
    optimizer = adamw(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: model.module.branches.zero_grad())
    watch(model, optimizer)
    train(model, optimizer)


@job
def restored(rank, watch):
    model = DDP(adapted(reentrant=False))
    watch(model, optimizer := adamw(trainable(model)))
    base = model.module.stem.weight
    train(model, optimizer, before=lambda step: step in (3, 13) and base.detach().neg_())


@job
def merged_in_float32(rank, watch):
    model = DDP(adapted(reentrant=False))
    watch(model, optimizer := adamw(trainable(model)))
    base = model.module.stem.weight.detach()
    train(model, optimizer, before=lambda step: base.add_(step / 100).sub_(step / 100))


@job
def flipped_and_repaired(rank, watch):
    model = DDP(adapted(reentrant=False))
    if rank:
        flip(model.module.stem.weight, (1, 1))
    monitor = watch(model, optimizer := adamw(trainable(model)))
    train(model, optimizer, steps=EVERY)
    monitor.resync()
    train(model, optimizer)


@job
def toggled(rank, watch):
    """As a GAN freezes each of its models while it trains the other."""
    model = DDP(Net(), find_unused_parameters=True)
    blocks = model.module.blocks
    watch(model, optimizer := adamw(model.parameters()))
    train(model, optimizer, before=lambda step: blocks.requires_grad_(step % EVERY > 1))


@job
def at_the_defaults(rank, watch):
    model = DDP(in_bf16())
    monitor = watch(model, optimizer := slowly(model), every=100)
    train(model, optimizer, steps=300)
    monitor.flush()
    return [report.step for report in monitor.reports if report.warning_codes]


@job
def unequal_cache(rank, watch):
    net = Net()
    net.register_buffer("inv_freq", torch.full((4,), float(rank)), persistent=False)
    watch(model := fsdp2(net), adamw(model.parameters()))


# FSDP1's own gradients


def batches(same, nan_at=None, accumulate=False, **options):
    def train_on(rank, watch):
        model = fsdp1(Net(), **options)
        watch(model, optimizer := adamw(model.parameters()))
        for step in range(1, 2 * EVERY + 1):
            optimizer.zero_grad()
            for last in [False] * accumulate + [True]:
                with contextlib.nullcontext() if last else model.no_sync():
                    loss = loss_of(model, 2 * step + last, 0 if same else rank)
                    (loss * (torch.nan if (rank, step) == (1, nan_at) else 1)).backward()
            optimizer.step()

    return train_on


STRATEGY = dist.fsdp.ShardingStrategy
FSDP1_SET_UPS = {
    "original parameters": {},
    "flat": {"use_orig_params": False},
    "one unit": {"units": (), "accumulate": True},
    "bf16": {"mixed_precision": MixedPrecision(torch.bfloat16)},
    "no shards": {"sharding_strategy": STRATEGY.NO_SHARD},
}
for name, options in FSDP1_SET_UPS.items():
    JOBS["same batch", name] = batches(True, **options)
    JOBS["own batch", name] = batches(False, **options)
    JOBS["NaN", name] = batches(False, 7, **options)
