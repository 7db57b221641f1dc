"""Trainings with the real DeepSpeed, one after another in the same ranks."""

import contextlib
import functools
import gc
import itertools
import logging
import sys
from unittest import mock

import deepspeed
import deepspeed.comm.torch
import torch
import torch.distributed as dist
import transformers
from deepspeed.linear import LoRAConfig, OptimizedLinear
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, ProcessTopology
from deepspeed.runtime.reflow.reflow_stage3 import ReflowOptimizer_Stage3
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload as ZeroOffload
from torch import nn

import ddpwatch
from tests.compute.harm import without_and_with
from tests.fsdp.jobs import registering
from tests.progress import models
from tests.renaming import renamed
from tests.stacks.harness import (
    STEPS,
    as_under_the_launcher,
    at,
    by_the_recipe,
    flip,
    refusal,
    tokens,
)
from tests.training import loss_of as plain_loss_of

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile for minutes.
deepspeed.init_distributed(dist.get_backend())
deepspeed.utils.logger.setLevel(logging.ERROR)

JOBS, ON_FOUR = {}, {}
job = registering(JOBS)


class Net(nn.Module):
    """The head is tied, and a bias of 63 elements leaves padding in the last partition."""

    def __init__(self, experts=0):
        super().__init__()
        self.embed, self.norm = nn.Embedding(128, 32), nn.LayerNorm(32)
        mlp = nn.Sequential(nn.Linear(32, 63), nn.GELU(), nn.Linear(63, 32))
        self.mlp = MoE(32, mlp, num_experts=2, ep_size=2, min_capacity=1) if experts else mlp
        self.head = nn.Linear(32, 128, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        hidden = self.embed(x)
        mixed = self.mlp(self.norm(hidden))
        logits = self.head(hidden + (mixed[0] if isinstance(mixed, tuple) else mixed))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), x.roll(1, 1).flatten())


def build(stage=0, dtype="fp32", *, model=None, fused=False, zero=None, mpu=None, **more):
    model = model or Net()
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": trained[:1], "name": "first"}, {"params": trained[1:], "name": "rest"}]
    groups = split_params_into_different_moe_groups_for_optimizer(groups)
    sizes = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    zero = {"stage": stage, "stage3_param_persistence_threshold": 100} | sizes | (zero or {})
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero} | more
    config |= {} if dtype == "fp32" else {dtype: {"enabled": True}}
    # DeepSpeed keeps flat master weights for its fused Adam alone, which it would have to compile.
    as_fused = mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW)
    with as_fused if fused else contextlib.nullcontext():
        optimizer = torch.optim.AdamW(groups, 1e-2)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]


def loss_of(engine, step):
    return engine(tokens(dist.get_rank(), step).to(engine.device))


def train(engine, fault=None, steps=range(1, STEPS + 1), after=lambda: None):
    """`fault(engine, step)` runs between backward and the update."""
    for step in steps:
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(loss_of(engine, step))
            if fault and engine.is_gradient_accumulation_boundary():
                fault(engine, step)
            engine.step()
        after()


def training(fault=None, *arguments, **options):
    def run(rank, watch):
        engine = build(*arguments, **options)
        by_the_recipe("DeepSpeed", watch, engine=engine)
        train(engine, fault)

    return run


def masters(engine):
    """Those of the last parameter group."""
    names = ("single_partition_of_fp32_groups", "fp32_groups_flat_partition", "fp32_groups_flat")
    names += ("fp32_partitioned_groups_flat",)
    flat = next(filter(None, (getattr(engine.optimizer, name, None) for name in names)), None)
    return flat[-1] if flat else engine.optimizer.fp32_groups[-1][0]


def other_rate(engine, step):
    if at(step):
        engine.optimizer.param_groups[1]["lr"] *= 2


def cleared_state(engine, step):
    if at(step):
        engine.basic_optimizer.state.clear()


def flipped_master(engine, step, bit=4):
    if at(step):
        flip(masters(engine), bit=bit)


def nan_in_master(engine, step):
    if at(step):
        masters(engine).data[5] = float("nan")


SET_UPS = {
    **{f"{s}-{d}": {"stage": s, "dtype": d} for s in range(4) for d in ("fp32", "bf16")},
    "0-flat": {"dtype": "bf16", "fused": True},
    "1-fp32-gradients": {"stage": 1, "dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}},
}
for name, set_up in SET_UPS.items():
    JOBS[f"healthy {name}"] = training(gradient_accumulation_steps=2, **set_up)
    JOBS[f"rate {name}"] = training(other_rate, **set_up)
for name in ("0-bf16", "0-flat", "2-bf16", "3-bf16"):
    JOBS[f"state {name}"] = training(cleared_state, **SET_UPS[name])
for name in ("0-bf16", "0-flat"):
    JOBS[f"low bit {name}"] = training(flipped_master, **SET_UPS[name])
    JOBS[f"high bit {name}"] = training(functools.partial(flipped_master, bit=22), **SET_UPS[name])


def repeating(stage):
    @without_and_with
    def run(attach):
        attach(engine := build(stage, "bf16"), engine.optimizer)
        train(engine)
        return [masters(engine)]

    return run


JOBS |= {f"repeated {stage}": repeating(stage) for stage in (0, 2, 3)}
JOBS["nan 3"] = training(nan_in_master, 3, "bf16")
JOBS["healthy round robin"] = training(None, 2, "bf16", zero={"round_robin_gradients": True})
JOBS["healthy unpersisted"] = training(None, 3, zero={"stage3_param_persistence_threshold": 0})
JOBS["healthy sub-groups"] = training(None, 3, "bf16", zero={"sub_group_size": 500})


def progressing(make, stage, dtype, lr=1e-2, without="\0"):
    def run(rank, watch):
        model, zero = make(), {"stage": stage, "stage3_param_persistence_threshold": 100}
        zero |= {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
        config |= {} if dtype == "fp32" else {dtype: {"enabled": True}}
        optimizer = models.adamw(models.trainable(model, without), lr)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        with models.impatient():
            watch(engine, engine.optimizer, every=models.EVERY)
        for step in range(models.STEPS):
            engine.backward(plain_loss_of(engine, step))
            engine.step()

    return run


for name in ("0-fp32", "1-bf16", "2-bf16", "3-bf16"):
    on = functools.partial(progressing, **SET_UPS[name])
    JOBS[f"slow norms {name}"] = on(models.Net, lr=1e-5)
    JOBS[f"no optimizer {name}"] = on(models.Net, without="down")
    JOBS[f"reentrant {name}"] = on(functools.partial(models.adapted, reentrant=True))
    JOBS[f"idle experts {name}"] = on(functools.partial(models.with_idle, "experts", [0]))


def loading_late(set_up, *, before_attach=True, refreshed=False, **options):
    def run(rank, watch):
        engine, saved = build(**set_up), Net().state_dict()

        def load():
            with deepspeed.zero.GatheredParameters(list(engine.parameters()), modifier_rank=0):
                engine.module.load_state_dict(saved)
            if refreshed:
                engine.optimizer.refresh_fp32_params()
            made = ddpwatch.manifest(engine, engine.optimizer)
            return ddpwatch.verify(engine, saved, **options), ddpwatch.verify(
                engine.module, made, optimizer=engine.optimizer, **options
            )

        reports = before_attach and load()
        watch(engine, engine.optimizer, **options)
        reports = reports or load()
        train(engine, steps=[1, 2])
        return reports

    return run


for name in SET_UPS:
    JOBS[f"stale {name}"] = loading_late(SET_UPS[name])
JOBS["stale after attach"] = loading_late(SET_UPS["2-bf16"], before_attach=False)
JOBS["refreshed"] = loading_late(SET_UPS["2-bf16"], refreshed=True)
JOBS["stale, ignored"] = loading_late(SET_UPS["2-bf16"], ignore=["*"])


def never_skipping(engine):
    """Lets NaN into the weights, as the releases do that look for an overflow only in fp16."""
    engine.optimizer.has_overflow = lambda *_, **__: False
    module = sys.modules[type(engine.optimizer).__module__]
    return mock.patch.object(module, "is_invalid_grad_norm", lambda _: False, create=True)


def with_batches(set_up, *, same=False, nan=False, skips=False):
    def run(rank, watch):
        engine = build(gradient_accumulation_steps=2, **set_up)
        watch(engine, engine.optimizer, every=STEPS)
        with contextlib.nullcontext() if skips else never_skipping(engine):
            for step, part in itertools.product(range(1, STEPS + 1), range(2)):
                loss = engine(tokens(0 if same else rank, 2 * step + part))
                engine.backward(loss * (torch.nan if nan and part and at(step) else 1))
                engine.step()

    return run


for name in ("0-fp32", "1-fp32", "2-bf16", "3-bf16"):
    JOBS[f"same batch {name}"] = with_batches(SET_UPS[name], same=True)
    JOBS[f"nan source {name}"] = with_batches(SET_UPS[name], nan=True)
JOBS["nan skipped"] = with_batches(SET_UPS["2-bf16"], nan=True, skips=True)


@job
def many_micro_batches(rank, watch):
    engine = build(2, gradient_accumulation_steps=210)
    watch(engine, engine.optimizer)
    train(engine, steps=[1])


@job
def unreduced(rank, watch):
    engine = build()
    watch(engine, engine.optimizer)
    train(engine, steps=[1, 2])
    engine.enable_backward_allreduce = False
    train(engine, steps=[3])


@job
def nan_between_steps(rank, watch):
    engine = build(2, "bf16")
    monitor = watch(engine, engine.optimizer)
    train(engine, steps=[1, 2])
    nan_in_master(engine, 3)
    return monitor.check()


def writing(write, stage=2):
    def run(rank, watch):
        engine = build(stage, "bf16", zero={"stage3_param_persistence_threshold": 3000})
        watch(engine, engine.optimizer)
        for step in range(1, STEPS + 1):
            if at(step):
                write(engine.module.mlp[0].weight.data)
            train(engine, steps=[step])

    return run


JOBS["written"], JOBS["flipped"] = writing(lambda weight: weight.mul_(3)), writing(flip)
JOBS["written persistent"] = writing(lambda weight: weight.mul_(3), stage=3)


@job
def sharded_base(rank, watch):
    model, lora = Net(), LoRAConfig(lora_r=2, base_weight_sharding=2)
    model.mlp[0] = OptimizedLinear(32, 64, lora_config=lora, dtype=torch.float32)
    model.mlp[2] = nn.Linear(64, 32)
    model.mlp[0].weight.data += rank
    engine = build(model=model)
    watch(engine, engine.optimizer)
    train(engine)


@job
def offloaded(rank, watch):
    engine = build(2, "bf16")
    monitor = watch(engine, engine.optimizer)
    train(engine)
    engine.offload_states(include=[OffloadStateTypeEnum.hp_params], pin_memory=False)
    return monitor.check(), refusal(monitor.resync)


@job
def another_engine(rank, watch):
    engine = build(2)
    watch(engine, engine.optimizer)
    train(engine, steps=[1])
    engine.destroy()
    train(build(2, model=engine.module), steps=[2])


# Between two checks


def between_checks(fault, steps=6, **options):
    def run(rank, watch):
        engine = build(**options)
        watch(engine, engine.optimizer, every=6)
        train(engine, fault, range(1, steps + 1))

    return run


def rate_for_one_step(engine, step):
    engine.optimizer.param_groups[1]["lr"] = 0.02 if at(step) else 0.01


for name in ("0-fp32", "0-bf16", "1-fp32", "2-bf16", "3-bf16"):
    JOBS[f"passing rate {name}"] = between_checks(rate_for_one_step, **SET_UPS[name])
    JOBS[f"healthy to the end {name}"] = between_checks(None, steps=8, **SET_UPS[name])
JOBS["passing rate at the end"] = between_checks(rate_for_one_step, steps=5, stage=2)
JOBS["passing state"] = between_checks(cleared_state, stage=2)


# ZeRO-3's gathers


@job
def on_nvme(rank, watch):
    """DeepSpeed's NVMe needs a compiled extension, so this only plants what it leaves in memory."""
    engine = build(3)
    partition = engine.module.mlp[0].weight.ds_tensor
    saved, partition.data, partition.final_location = partition.data, torch.tensor(1.0), "nvme"
    report = watch(engine, engine.optimizer).check()
    partition.data, partition.final_location = saved, None
    return report


def swapping_masters(fault):
    """Likewise for the optimizer on NVMe, whose master weights are empty between two steps."""

    def run(rank, watch):
        engine = build(3, "bf16")
        flats, update = engine.optimizer.fp32_partitioned_groups_flat, engine.optimizer.step
        stored = [flat.data for flat in flats]

        def step():
            for flat, data in zip(flats, stored, strict=True):
                flat.data = data
            update()
            for flat in flats:
                flat.data = torch.empty(0)

        engine.optimizer.step = step
        watch(engine, engine.optimizer)
        train(engine, fault)

    return run


JOBS["healthy swapped"], JOBS["rate swapped"] = swapping_masters(None), swapping_masters(other_rate)


@job
def loading_a_checkpoint(rank, watch):
    engine = build(3)
    watch(engine, engine.optimizer, every=100)
    train(engine, steps=[1])
    engine.save_checkpoint("saved")
    train(engine, steps=[2])
    with torch.no_grad():
        loss_of(engine, 0)
    engine.load_checkpoint("saved")
    engine.module.norm.weight.data.clamp_(max=1.0)
    train(engine, steps=[3])


@job
def corrupted_gather(rank, watch):
    engine = build(3)
    watch(engine, engine.optimizer)
    train(engine, steps=[1, 2])
    gathering = sys.modules["deepspeed.runtime.zero.partition_parameters"]

    def gather(own, output, group=None, real=gathering._dist_allgather_fn):
        (work := real(own, output, group)).wait()
        if rank == 1:
            flip(output, bit=20)
        return work

    with mock.patch.object(gathering, "_dist_allgather_fn", gather):
        loss = loss_of(engine, 3)
    engine.backward(loss)
    engine.step()


def swapping(*, evaluate, through_data, cure=False):
    def run(rank, watch):
        engine = build(3)
        watch(engine, engine.optimizer, every=100)
        train(engine, steps=[1, 2])
        with torch.no_grad():
            if evaluate:
                loss_of(engine, 0)
            for parameter in engine.module.parameters():
                (parameter.ds_tensor.data if through_data else parameter.ds_tensor).add_(0.1)
        if cure:
            engine.empty_partition_cache()
        train(engine, steps=[3, 4])

    return run


JOBS["stale after an evaluation"] = swapping(evaluate=True, through_data=True)
JOBS["stale after a step"] = swapping(evaluate=False, through_data=False)
JOBS["stale, and cured"] = swapping(evaluate=True, through_data=False, cure=True)


@job
def allowed_writes(rank, watch):
    engine = build(3, "bf16")
    watch(engine, engine.optimizer)
    for step in range(1, STEPS + 1):
        train(engine, steps=[step])
        with torch.no_grad():
            engine.module.norm.weight.data.clamp_(max=1.0)  # It is persistent, and so whole.
            loss_of(engine, 0)
            with deepspeed.zero.GatheredParameters(engine.module.parameters(), modifier_rank=0):
                engine.module.mlp[0].weight.mul_(0.5 if rank == 0 else 1.0)
            loss_of(engine, 0)


@job
def frozen_flip(rank, watch):
    model = Net()
    frozen = model.mlp[0].weight.requires_grad_(False)
    engine = build(3, model=model)
    watch(engine, engine.optimizer)
    train(engine, lambda _, step: at(step) and flip(frozen.ds_tensor))


@job
def verified(rank, watch):
    model = Net()
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = build(3, model=model)
    good = ddpwatch.verify(engine, saved)
    if rank == 1:
        flip(model.mlp[0].weight.ds_tensor)
    return good, ddpwatch.verify(engine, saved)


# Other ways to attach


def counting(stage, fault=None, *, optimizer, declared=False):
    def run(rank, watch):
        engine = build(stage, gradient_accumulation_steps=2)
        replicas = {"*": dist.group.WORLD} if declared else None
        monitor = watch(engine, engine.optimizer if optimizer else None, replicas=replicas)
        train(engine, fault, after=monitor.step)

    return run


for stage in (0, 2, 3):
    JOBS[f"healthy by hand {stage}"] = counting(stage, optimizer=False)
    JOBS[f"healthy by both {stage}"] = counting(stage, optimizer=True)
    JOBS[f"rate by hand {stage}"] = counting(stage, other_rate, optimizer=False)
JOBS["declared by hand"] = counting(2, other_rate, optimizer=False, declared=True)


@job
def inner_objects(rank, watch):
    engine = build(1, "bf16")
    watch(engine.module, engine.basic_optimizer)
    train(engine)


@job
def leaves_nothing_behind(rank, watch):
    weights = []
    for watched in (False, True):
        torch.manual_seed(0)
        engine = build(3, "bf16")
        holders = engine, engine.optimizer, engine.optimizer.parameter_offload
        monitor = watched and watch(engine, engine.optimizer)
        train(engine)
        weights.append(masters(engine).detach().clone())
    monitor.flush()
    dist.barrier()
    monitor.detach()
    gc.collect()
    return torch.equal(*weights), [
        name
        for h in holders
        for name, value in vars(h).items()
        if "ddpwatch" in type(value).__module__
    ]


def repairing(name, fault, *, optimizer=True):
    def run(rank, watch):
        engine = build(**SET_UPS[name])
        monitor = watch(engine, engine.optimizer if optimizer else None)
        train(engine, fault, [1, 2, 3], monitor.step)
        repaired = monitor.resync()
        train(engine, steps=[4, 5], after=monitor.step)
        return repaired

    return run


for name in ("0-bf16", "0-flat", "2-bf16", "3-bf16"):
    JOBS[f"resync {name}"] = repairing(name, other_rate)
JOBS["resync by hand"] = repairing("0-bf16", other_rate, optimizer=False)


def raising(stage):
    def run(rank, watch):
        engine = build(stage, gradient_accumulation_steps=2)
        monitor, raised, left = watch(engine, engine.optimizer, on_divergence="raise"), [], False
        for step in range(1, STEPS + 1):
            try:
                train(engine, other_rate, [step])
            except ddpwatch.DivergenceError:
                raised.append(step)
                left = any(parameter.grad is not None for parameter in engine.parameters())
                monitor.resync()
        return raised, engine.global_steps, engine.micro_steps, left

    return run


JOBS["raising 0"], JOBS["raising 2"] = raising(0), raising(2)


def loading_on_one_rank(name):
    def run(rank, watch):
        engine = build(**SET_UPS[name])
        monitor = watch(engine, engine.optimizer)
        train(engine, steps=[1])
        for parameter in engine.module.parameters() if name == "0-flat" else ():
            parameter.data = parameter.data.clone()  # As after a trip to another device.
        for parameter in engine.module.parameters() if rank == 0 else ():
            parameter.data.fill_(0.5)
        monitor.resync()
        train(engine, steps=[2])
        return max((p.detach().float() - 0.5).abs().max().item() for p in engine.parameters())

    return run


for name in ("0-bf16", "0-flat", "1-fp32-gradients", "2-bf16"):
    JOBS[f"loaded {name}"] = loading_on_one_rank(name)


# Other releases


def on_a_newer_version(fault, stage):
    def run(rank, watch):
        with mock.patch.object(deepspeed, "__version__", "0.99.0+git1234"):
            training(fault, stage, "bf16")(rank, watch)

    return run


for stage in (0, 2, 3):
    JOBS[f"healthy newer {stage}"] = on_a_newer_version(None, stage)
    JOBS[f"rate newer {stage}"] = on_a_newer_version(other_rate, stage)


def changing(change, set_up, fault=None, *, later=False):
    """`change(engine)` is a context within which DeepSpeed differs from the tested release."""

    def run(rank, watch):
        engine = build(**SET_UPS[set_up])
        monitor = watch(engine, engine.optimizer) if later else None
        with change(engine):
            monitor = monitor or watch(engine, engine.optimizer)
            train(engine, fault)
            return refusal(monitor.resync) if fault is other_rate else None

    return run


def in_optimizer(name):
    return lambda engine: renamed(name, engine.optimizer)


def in_parameters(name):
    return lambda engine: renamed(name, *engine.module.parameters())


@contextlib.contextmanager
def as_reflow(engine):
    """Its own step needs a GPU and a compiled extension, so this takes only its name."""
    name, home = ReflowOptimizer_Stage3.__name__, {"__module__": ReflowOptimizer_Stage3.__module__}
    engine.optimizer.__class__ = type(name, ReflowOptimizer_Stage3.__bases__, home)
    yield


@job
def reflow_writes_early(rank, watch):
    """Reflow's threads update a shard while the backward pass runs."""
    engine = build(3, "bf16")
    weight, gather = engine.module.mlp[0].weight, ZeroOffload.pre_sub_module_backward_function

    def gather_and_update(owner, module):
        gather(owner, module)
        weight.ds_tensor.data.add_(0.01 * (module is engine.module.mlp[0]))

    patched = mock.patch.object(ZeroOffload, "pre_sub_module_backward_function", gather_and_update)
    with as_reflow(engine), patched:
        watch(engine, engine.optimizer)
        train(engine)


@contextlib.contextmanager
def without_hooks(engine):
    """As under DeepCompile, the gathers no longer go through the methods that were wrapped."""
    for name in ("pre_sub_module_forward_function", "pre_sub_module_backward_function"):
        del vars(engine.optimizer.parameter_offload)[name]
    yield


for name, set_up in {
    "real_dp_process_group": "2-bf16",
    "single_partition_of_fp32_groups": "1-fp32",
    "bf16_groups": "1-fp32-gradients",
    "optimizer": "2-bf16",
    "sub_group_to_group_id": "3-bf16",
}.items():
    JOBS[f"without {name}"] = changing(in_optimizer(name), set_up, other_rate)
    JOBS[f"later without {name}"] = changing(in_optimizer(name), set_up, other_rate, later=True)
JOBS["without fp32_groups"] = changing(in_optimizer("fp32_groups"), "0-bf16")
JOBS["unread nan"] = changing(in_optimizer("real_dp_process_group"), "2-bf16", nan_in_master)
JOBS["without ds_tensor"] = changing(in_parameters("ds_tensor"), "3-bf16")
JOBS["later without ds_shape"] = changing(in_parameters("ds_shape"), "3-bf16", later=True)
JOBS["without ds_persist"] = changing(in_parameters("ds_persist"), "3-bf16")
JOBS["without seq_data_parallel_group"] = changing(
    lambda engine: renamed("seq_data_parallel_group", engine), "2-bf16"
)
JOBS["reflow"] = changing(as_reflow, "3-bf16", other_rate)
JOBS["no hooks"] = changing(without_hooks, "3-bf16", later=True)
JOBS["rate without hooks"] = changing(without_hooks, "3-bf16", other_rate, later=True)


@job
def under_lightning(rank, watch):
    from tests.stacks import lightning_on_deepspeed

    watch.adopt(*lightning_on_deepspeed.fit(Net()))


@job
def launched(rank, watch):
    def run(stage, dtype):
        train(engine := build(stage, dtype), other_rate)
        return engine, engine.optimizer

    set_ups = [(0, "fp32"), (0, "bf16"), (2, "bf16"), (3, "bf16")]
    return [as_under_the_launcher(functools.partial(run, *each)) for each in set_ups]


# Experts, tensor parallelism and pipelines


def with_experts(stage, fault=None):
    def run(rank, watch):
        model = Net(experts=2)
        expert = model.mlp.deepspeed_moe.experts.deepspeed_experts[0][0].weight
        expert.data += rank % 2
        engine = build(stage, model=model)
        watch(engine, engine.optimizer)
        train(engine, fault and (lambda _, step: at(step) and fault(expert)))

    return run


ON_FOUR["experts 0"], ON_FOUR["experts 2"] = with_experts(0), with_experts(2)
ON_FOUR["flipped expert"] = with_experts(0, functools.partial(flip, bit=20))


class Mixtral(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 16}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
        self.config = transformers.MixtralConfig(num_local_experts=4, **sizes)
        self.model = transformers.MixtralModel(self.config)

    def forward(self, x):
        return self.model(x).last_hidden_state.float().mul(x[..., None] / 128).square().mean()


def with_auto_ep(stage, dtype="fp32", model=None):
    """AutoEP replaces the model's experts, so DeepSpeed must make the optimizer."""
    experts = {
        "enabled": True,
        "autoep_size": 2,
        "use_grouped_mm": False,
        "preset_model": "mixtral",
    }
    config = {"train_micro_batch_size_per_gpu": 4, "expert_parallel": experts}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 100_000}
    config |= {} if dtype == "fp32" else {dtype: {"enabled": True}}
    return deepspeed.initialize(model=model or Mixtral(), config=config)[0]


def training_auto_ep(stage, fault=None):
    def run(rank, watch):
        engine = with_auto_ep(stage)
        by_the_recipe("DeepSpeed", watch, engine=engine)
        train(engine, fault)

    return run


def other_rate_of_experts(engine, step):
    if at(step):
        engine.optimizer.param_groups[-1]["lr"] *= 2


for stage in (0, 2, 3):
    ON_FOUR[f"auto ep {stage}"] = training_auto_ep(stage)
    ON_FOUR[f"rate auto ep {stage}"] = training_auto_ep(stage, other_rate_of_experts)


def saving_auto_ep(stage):
    def run(rank, watch):
        model, folder = Mixtral(), f"auto-ep-{stage}"
        loaded = model.model.layers[0].mlp.experts.down_proj.detach().bfloat16()
        engine = with_auto_ep(stage, "bf16", model)
        name = "model.layers.0.mlp.experts.w2"
        whole = ddpwatch.manifest(engine)[name] == ddpwatch.fingerprint([loaded])[0]
        monitor = watch(engine, engine.optimizer)
        for step in (1, 2):
            train(engine, steps=[step])
            with monitor.checkpoint(f"{folder}/global_step{step}"):
                engine.save_checkpoint(folder)
        dist.barrier()
        made = ddpwatch.manifest(engine, engine.optimizer)
        resumed = with_auto_ep(stage, "bf16")
        resumed.load_checkpoint(folder)
        return {
            "whole": whole and made.shape(f"optimizer.state.{name}.exp_avg") == loaded.shape,
            "last good": ddpwatch.last_good_checkpoint(folder),
            "file": ddpwatch.verify(engine, folder, strict=True),
            "older": ddpwatch.verify(engine, f"{folder}/global_step1"),
            "resumed": ddpwatch.verify(resumed, made, optimizer=resumed.optimizer),
        }

    return run


for stage in (0, 2, 3):
    ON_FOUR[f"saved auto ep {stage}"] = saving_auto_ep(stage)


def with_tensor_parallelism(stage, *, declared):
    """Each tensor-parallel rank has another MLP, and nothing sums the norm's gradients."""

    def run(rank, watch):
        topology = ProcessTopology(["pipe", "data", "model"], [1, 2, 2])
        model = Net()
        model.mlp[0].weight.data += 0.1 * (rank % 2)
        engine = build(stage, "bf16", model=model, mpu=PipelineParallelGrid(topology))
        watch(engine, engine.optimizer, replicas={"norm.*": dist.group.WORLD} if declared else None)
        train(engine)

    return run


for stage in (0, 1):
    ON_FOUR[f"tp {stage}"] = with_tensor_parallelism(stage, declared=False)
    ON_FOUR[f"declared norm {stage}"] = with_tensor_parallelism(stage, declared=True)


@registering(ON_FOUR)
def pipeline(rank, watch):
    layers = [TiedLayerSpec("ends", nn.Linear, 8, 8, bias=False), LayerSpec(nn.Linear, 8, 8)]
    model = PipelineModule(
        [*layers, *layers[::-1]], 2, loss_fn=nn.MSELoss(), partition_method="uniform"
    )
    engine = build(model=model, gradient_accumulation_steps=2)
    watch(engine, engine.optimizer)
    for step in range(STEPS):
        x = tokens(rank, step).float() / 128
        engine.train_batch(iter([(x, x)] * 2))
