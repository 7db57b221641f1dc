"""Models that `from_pretrained` shards, one after another in the same four ranks."""

import functools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import ddpwatch
from ddpwatch.transformers import DDPWatchCallback
from tests.stacks.harness import (
    STEPS,
    as_under_the_launcher,
    at,
    by_the_recipe,
    flip,
    forget_meshes,
    tokens,
)

if not torch.cuda.is_available():  # A CUDA build of torch names CUDA even without a device.
    torch._C._get_accelerator = lambda: torch.device("cpu")
transformers.logging.disable_progress_bar()

JOBS = {}


@functools.cache
def saved(experts):
    """Qwen 3 has norms inside its attention, whose gradients tensor parallelism must sum."""
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    if experts:
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    kind = transformers.Qwen3MoeConfig if experts else transformers.Qwen3Config
    folder = "moe" if experts else "dense"
    model = AutoModelForCausalLM.from_config(kind(tie_word_embeddings=not experts, **sizes))
    model.save_pretrained(folder)  # Only rank 0 writes.
    dist.barrier()
    return folder


def loaded(watch, **sizes):
    forget_meshes()
    names = {"path": saved("ep_size" in sizes), "distributed_config": DistributedConfig(**sizes)}
    names |= {"AutoModelForCausalLM": AutoModelForCausalLM, "torch": torch}
    return SimpleNamespace(**by_the_recipe("Transformers' own parallelism", watch, **names))


def train(own, fault=None, steps=range(1, STEPS + 1)):
    own.model.train()
    for step in steps:
        if fault and at(step):
            fault(own)
        x = tokens(dist.get_rank() // own.distributed_config.tp_size, step)
        own.model(x, labels=x).loss.backward()
        own.optimizer.step()
        own.optimizer.zero_grad()


def training(fault=None, **sizes):
    return lambda rank, watch: train(loaded(watch, **sizes), fault)


def other_rate(own):
    own.optimizer.param_groups[0]["lr"] *= 2


def flipped_norm(own):
    weight = own.model.model.norm.weight
    flip(getattr(weight, "_local_tensor", weight), bit=24)


def verifying(**sizes):
    """Before FSDP's first forward pass, it still holds the parameters that loading replaced."""

    def run(rank, watch):
        own = loaded(watch, **sizes)
        before = ddpwatch.verify(own.model, own.path, strict=True)
        whole = ddpwatch.manifest(AutoModelForCausalLM.from_pretrained(own.path))
        same = ddpwatch.manifest(own.model) == whole
        train(own, steps=[1])
        return before, same, ddpwatch.verify(own.model, own.path)

    return run


LAYOUTS = {
    "fsdp": {"fsdp_size": 4},
    "hsdp": {"fsdp_size": 2, "dp_replicate_size": 2},
    "tp": {"tp_plan": "auto"},
    "fsdp with tp": {"fsdp_size": 2, "tp_size": 2},
    "experts with fsdp": {"fsdp_size": 4, "ep_size": 2},
    "experts with tp": {"tp_size": 4, "ep_size": 4},
    "experts with both": {"fsdp_size": 2, "tp_size": 2, "ep_size": 4},
}
for layout, sizes in LAYOUTS.items():
    JOBS[f"healthy {layout}"] = training(**sizes)
    JOBS[f"rate {layout}"] = training(other_rate, **sizes)
    JOBS[f"verified {layout}"] = verifying(**sizes)
JOBS["flip tp"] = training(flipped_norm, **LAYOUTS["tp"])


def under_the_trainer(fault):
    def run(rank, watch):
        forget_meshes()
        sizes = DistributedConfig(**LAYOUTS["fsdp with tp"])
        model = AutoModelForCausalLM.from_pretrained(saved(False), distributed_config=sizes)
        rows = [{"input_ids": x, "labels": x} for step in range(STEPS) for x in tokens(0, step)]
        arguments = transformers.TrainingArguments(
            f"trainer-{bool(fault)}",
            max_steps=STEPS,
            per_device_train_batch_size=2,
            use_cpu=True,
            ddp_backend="gloo",
            optim="adamw_torch",
            save_only_model=True,  # The Trainer cannot save such a model's optimizer.
            report_to="none",
            disable_tqdm=True,
        )
        # accelerate accepts a mesh only on accelerators.
        with mock.patch("accelerate.parallelism_config.ParallelismConfig._validate_accelerator"):
            trainer = transformers.Trainer(model, arguments, train_dataset=rows)

        class Planting(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if fault and at(state.global_step + 1):
                    fault(trainer)

        callback = DDPWatchCallback(every=1, report_dir=None, scrape_wait=0)
        trainer.add_callback(Planting())
        trainer.add_callback(callback)
        trainer.train()
        dist.barrier()
        (monitor,) = callback.monitors
        return monitor.reports, ddpwatch.last_good_checkpoint(arguments.output_dir)

    return run


JOBS["healthy trainer"], JOBS["rate trainer"] = (
    under_the_trainer(None),
    under_the_trainer(other_rate),
)


def unedited():
    train(own := loaded(lambda *_: None, **LAYOUTS["fsdp with tp"]), other_rate)
    return own, own.optimizer


JOBS["launched"] = lambda rank, watch: as_under_the_launcher(unedited)
