"""Trainings with torchtitan's real Trainer, one after another in the same four ranks."""

import dataclasses
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tests.stacks.harness import STEPS, as_under_the_launcher, at, by_the_recipe, flip, tokens


class _WithoutTriton:
    """torchtitan imports it for a kernel that has a CPU version. Others must not find it."""

    def __enter__(self):
        import torchao.float8  # noqa: F401

        sys.modules["triton"] = sys.modules["triton.language"] = mock.Mock()

    def __exit__(self, *_):
        del sys.modules["triton"], sys.modules["triton.language"]


def _attend(*inputs, real=torch.nn.functional.scaled_dot_product_attention, **options):
    """The CPU's kernel takes no DTensors. Each rank has whole heads."""
    if not isinstance(query := inputs[0], DTensor):
        return real(*inputs, **options)
    output = real(*(each.to_local() for each in inputs), **options)
    return DTensor.from_local(output, query.device_mesh, query.placements)


_CPU = mock.Mock(
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: defaultdict(int),
)
_AS_ACCELERATOR = {
    "_get_available_device_type": lambda: "cpu",
    "_get_device_module": lambda _: _CPU,
}
with _WithoutTriton(), mock.patch.multiple("torch._utils", **_AS_ACCELERATOR):
    from torchtitan import train
    from torchtitan.config import JobConfig
    from torchtitan.models.moe import MoEArgs, kernels
    from torchtitan.protocols.train_spec import get_train_spec

kernels.fill_indices_wrapper = kernels.fill_indices_cpu
torch.nn.functional.scaled_dot_product_attention = _attend
train.dist_utils.set_pg_timeouts = lambda **_: None
train.time = mock.Mock(wraps=train.time, sleep=lambda _: None)
torch.histc = lambda x, bins, **_: torch.bincount(x, minlength=bins)  # On a CPU it takes floats.
FSDPModule.set_gradient_divide_factor = lambda *_: None  # Gloo cannot scale as it sums.

JOBS = {}


def batches(dp_rank, **_):
    own = [tokens(dp_rank, step) for step in range(STEPS)]
    return [({"input": x}, x.roll(1, 1)) for x in own]


def trainer_for(name, **parallelism):
    spec, sizes = get_train_spec(name), {"dim": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 128}
    if name == "qwen3":
        experts = MoEArgs(num_experts=4, num_shared_experts=0, top_k=2, use_grouped_mm=False)
        sizes |= {"n_kv_heads": 4, "head_dim": 8, "moe_inter_dim": 16, "moe_args": experts}
    flavor = spec.model_args["debugmodel_moe" if name == "qwen3" else "debugmodel"]
    spec = dataclasses.replace(
        spec,
        model_args={"debugmodel": dataclasses.replace(flavor, **sizes)},
        build_dataloader_fn=batches,
        build_tokenizer_fn=None,
    )
    config = JobConfig()
    config.model.name, config.debug.seed, config.optimizer.implementation = name, 0, "foreach"
    vars(config.training).update(
        steps=STEPS, seq_len=8, local_batch_size=4, mixed_precision_param="float32"
    )
    config.lr_scheduler.warmup_steps = 2
    vars(config.parallelism).update({f"{key}_degree": n for key, n in parallelism.items()})
    with mock.patch.object(train.train_spec_module, "get_train_spec", return_value=spec):
        return train.Trainer(config)


def planted(trainer, fault):
    def train_step(data, real=trainer.train_step):
        if fault and at(trainer.step):
            fault(trainer)
        real(data)

    trainer.train_step = train_step
    return trainer


def training(name, fault=None, **parallelism):
    def run(rank, watch):
        by_the_recipe("torchtitan", watch, trainer=planted(trainer_for(name, **parallelism), fault))

    return run


def other_rate(trainer):
    trainer.optimizers.optimizers[0].param_groups[0]["lr"] *= 2


def flipping(ending):
    def fault(trainer):
        found = (
            t for name, t in trainer.model_parts[0].state_dict().items() if name.endswith(ending)
        )
        tensor = next(found)
        flip(getattr(tensor, "_local_tensor", tensor), index=1, bit=24)

    return fault


def experts_with_tp(rank, watch):
    """Returns the routers' placement across TP, and how far their values really differ there."""
    trainer = trainer_for("qwen3", expert_parallel=2, tensor_parallel=2)
    by_the_recipe("torchtitan", watch, trainer=trainer)
    router = trainer.model_parts[0].get_parameter("layers.0.moe.router.gate.weight")
    copies = [torch.empty_like(router.to_local()) for _ in range(2)]
    torch.distributed.all_gather(
        copies, router.to_local().detach(), router.device_mesh.get_group("tp")
    )
    return router.placements[-1].is_replicate(), (copies[0] - copies[1]).abs().max().item()


LAYOUTS = {
    "fsdp": {"name": "llama3"},
    "hsdp": {"name": "llama3", "data_parallel_replicate": 2},
    "fsdp with tp": {"name": "llama3", "tensor_parallel": 2},
    "experts": {"name": "qwen3", "expert_parallel": 2},
}
for layout, options in LAYOUTS.items():
    JOBS[f"healthy {layout}"] = training(**options)
    JOBS[f"rate {layout}"] = training(fault=other_rate, **options)
JOBS["flip hsdp"] = training(fault=flipping("wq.weight"), **LAYOUTS["hsdp"])
JOBS["expert bias"] = training(fault=flipping("expert_bias"), **LAYOUTS["experts"])
JOBS["experts with tp"] = experts_with_tp
JOBS["healthy experts with hsdp"] = training("qwen3", expert_parallel=2, data_parallel_replicate=2)
JOBS["healthy experts alone"] = training("qwen3", expert_parallel=4)


def unedited():
    (trainer := planted(trainer_for("llama3"), other_rate)).train()
    return trainer, trainer.optimizers


JOBS["launched"] = lambda rank, watch: as_under_the_launcher(unedited)
