"""Trainings with the real TRL, PEFT, accelerate and the Trainer's DeepSpeed, in two ranks."""

import contextlib
import copy
import functools
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.models import prepare_fsdp

import ddpwatch.transformers
from tests.fsdp.jobs import registering
from tests.stacks import deepspeed_jobs  # noqa: F401 (It sets DeepSpeed up for the CPU.)
from tests.stacks.harness import STEPS, at, flip, tokens

disable_progress_bars()
JOBS = {}
job = registering(JOBS)
WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(126))]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def llama(kind=LlamaForCausalLM, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    ends = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(LlamaConfig(vocab_size=128, num_hidden_layers=1, num_labels=1, **sizes, **ends))


def rows(*columns):
    def text(row, column):
        return "".join(f" w{number % 126}" for number in tokens(column, row)[0].tolist())

    return Dataset.from_dict({c: [text(r, n) for r in range(32)] for n, c in enumerate(columns)})


def arguments(kind, **more):
    options = {"use_cpu": True, "ddp_backend": "gloo", "bf16": False, "report_to": "none"}
    options |= {"max_steps": STEPS, "per_device_train_batch_size": 2, "save_strategy": "no"}
    options |= {"disable_tqdm": True, "gradient_checkpointing": False, "learning_rate": 1e-2}
    return kind("output", **options | more)


class Fault(TrainerCallback):
    def __init__(self, plant):
        self.plant = plant

    def on_step_begin(self, args, state, control, **kwargs):
        if at(state.global_step + 1):
            self.plant(**kwargs)


def fit(trainer, watch, fault=None, **options):
    callback = ddpwatch.transformers.DDPWatchCallback(
        every=1, report_dir=None, scrape_wait=0, **options
    )
    for each in filter(None, (callback, fault and Fault(fault))):
        trainer.add_callback(each)
    trainer.train()
    watch.adopt(*callback.monitors)


def sft(fault=None):
    def run(rank, watch):
        lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        config = arguments(SFTConfig, gradient_accumulation_steps=2)
        options = {"train_dataset": rows("text"), "processing_class": tokenizer()}
        fit(SFTTrainer(llama(), config, peft_config=lora, **options), watch, fault)

    return run


def dpo_trainer(seed=0, **more):
    config = arguments(DPOConfig, **copy.deepcopy(more))
    options = {
        "train_dataset": rows("prompt", "chosen", "rejected"),
        "processing_class": tokenizer(),
    }
    return DPOTrainer(llama(), llama(seed=seed), config, **options)


def dpo(fault=None, *, other_reference=False, around=contextlib.nullcontext, ignore=(), **more):
    def run(rank, watch):
        with around():
            trainer = dpo_trainer(rank * other_reference, **more)
            fit(trainer, watch, fault and functools.partial(fault, trainer), ignore=ignore)

    return run


def flipped(model, ending):
    flip(next(p for name, p in model.named_parameters() if name.endswith(ending)), bit=20)


JOBS["healthy lora"] = sft()
JOBS["frozen base"] = sft(lambda model, **_: flipped(model, "up_proj.weight"))
JOBS["healthy dpo"] = dpo()
JOBS["healthy moving reference"] = dpo(sync_ref_model=True, ref_model_sync_steps=2)
JOBS["other reference"] = dpo(other_reference=True)
JOBS["ignored reference"] = dpo(other_reference=True, ignore=["ref_model.*"])
JOBS["flipped reference"] = dpo(lambda trainer, **_: flipped(trainer.ref_model, "up_proj.weight"))


@job
def other_reward(rank, watch):
    rewards = [
        lambda completions, **_: [0.0] * len(completions),
        llama(LlamaForSequenceClassification, rank),
    ]
    trainer = GRPOTrainer(
        llama(),
        rewards,
        arguments(GRPOConfig, max_steps=1, num_generations=2, max_completion_length=2),
        train_dataset=rows("prompt"),
        processing_class=tokenizer(),
        reward_processing_classes=[None, tokenizer()],
    )
    fit(trainer, watch)


@contextlib.contextmanager
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def use_fsdp2(accelerator):
    """On a CPU, accelerate would otherwise use DDP without saying so."""
    options = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**options)
    accelerator.state.distributed_type = DistributedType.FSDP


def under_fsdp2(fault=None):
    def run(rank, watch):
        with fresh_accelerate():
            use_fsdp2(accelerator := Accelerator(cpu=True))
            model = llama()
            model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
            watch(model, optimizer)
            for step in range(1, STEPS + 1):
                x = tokens(rank, step)
                accelerator.backward(model(x, labels=x).loss)
                optimizer.param_groups[0]["lr"] *= 2 if fault and at(step) else 1
                optimizer.step()
                optimizer.zero_grad()

    return run


def shard_dpo(trainer):
    use_fsdp2(trainer.accelerator)
    trainer.is_fsdp_enabled = True
    trainer.ref_model = prepare_fsdp(trainer.ref_model, trainer.accelerator)


def dpo_under_fsdp2(rank, watch):
    with fresh_accelerate():
        shard_dpo(trainer := dpo_trainer())
        fit(trainer, watch)


JOBS["healthy dpo under fsdp2"] = dpo_under_fsdp2
JOBS["healthy fsdp2"], JOBS["rate fsdp2"] = under_fsdp2(), under_fsdp2(fault=True)


@contextlib.contextmanager
def deepspeed_on_cpu():
    """accelerate uses DeepSpeed only where it believes that there is an accelerator."""
    backend = "gloo", DistributedType.MULTI_CPU
    with (
        fresh_accelerate(),
        mock.patch.dict("os.environ"),
        mock.patch.object(PartialState, "_prepare_backend", return_value=backend),
    ):
        yield
    unset_hf_deepspeed_config()
    dist.barrier()


def zero_config(stage):
    zero = {"stage": stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    zero["stage3_param_persistence_threshold"] = 100
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    return {"zero_optimization": zero} | auto


def with_deepspeed(stage, fault=None):
    return dpo(
        fault,
        around=deepspeed_on_cpu,
        use_cpu=False,
        deepspeed=zero_config(stage),
        gradient_accumulation_steps=2,
    )


def other_rate(trainer, optimizer, **_):
    optimizer.param_groups[0]["lr"] *= 2


JOBS["healthy zero-2"], JOBS["rate zero-2"] = with_deepspeed(2), with_deepspeed(2, other_rate)
JOBS["reference zero-2"] = with_deepspeed(2, lambda t, **_: flipped(t.ref_model, "up_proj.weight"))
JOBS["healthy zero-3"] = with_deepspeed(3)


def resuming(name, around=contextlib.nullcontext, prepare=lambda trainer: None, **more):
    def run(rank, watch):
        resumed = None
        for steps in (2, 3):
            with around():
                trainer = dpo_trainer(save_strategy="steps", save_steps=2, max_steps=steps, **more)
                trainer.args.output_dir = name
                prepare(trainer)
                callback = ddpwatch.transformers.DDPWatchCallback(on_divergence="raise")
                trainer.add_callback(callback)
                trainer.train(resume_from_checkpoint=resumed)
            dist.barrier()
            resumed = str(ddpwatch.last_good_checkpoint(name))
        watch.adopt(*callback.monitors)
        return resumed

    JOBS[name] = run


resuming("resumed fsdp2", fresh_accelerate, shard_dpo)
for stage in (2, 3):
    resuming(f"resumed zero-{stage}", deepspeed_on_cpu, use_cpu=False, deepspeed=zero_config(stage))
