"""Trainings with the real Trainer and accelerate, one after another in the same two ranks."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import TensorBoardCallback

import ddpwatch
from ddpwatch.launch import watcher
from ddpwatch.transformers import DDPWatchCallback
from tests import training
from tests.jobs.parts import line
from tests.trainers.outcomes import (
    Unhookable,
    as_under_torchrun,
    follow_recipe,
    in_tensorboard,
    outcome_of,
)


class Model(nn.Module):
    main_input_name = "x"

    def __init__(self):
        super().__init__()
        self.net = training.network()

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}


class Bypassing(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(self.model, inputs, *args, **kwargs)


class Flip(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if (args.process_index, state.global_step) == (1, 2):
            training.flip(model.net[0].weight, (3, 4))


class LoadsWrongly(Trainer):
    def _load_best_model(self):
        super()._load_best_model()
        if self.args.process_index:
            training.flip(self.model.net[0].weight, (3, 4))


class LogsTogether(TensorBoardCallback):
    def on_log(self, *args, **kwargs):
        dist.barrier()
        super().on_log(*args, **kwargs)


class Crashes(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise MemoryError


class SavesLate(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == 3


class WithEngine(DDPWatchCallback):
    def on_train_begin(self, *args, optimizer, **kwargs):
        super().on_train_begin(*args, optimizer=Unhookable(optimizer), **kwargs)


def trainer_for(folder, *callbacks, kind=Trainer, **options):
    rows = [{"x": x, "labels": x[:2].cos()} for x in torch.cat([training.inputs(0, 0)] * 2)]
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2} | options
    options.setdefault("report_to", [])
    arguments = TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", disable_tqdm=True, **options
    )
    return kind(
        Model(), arguments, train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks)
    )


def train(folder, callback, *more, **options):
    trainer = trainer_for(folder, callback, *more, **options)
    return outcome_of(trainer.train, callback, folder, "checkpoint-*")


def logged(folder, callback, *more, **options):
    options = {"report_to": "tensorboard", "logging_steps": 1} | options
    trainer = trainer_for(folder, callback, *more, **options)
    outcome_of(trainer.train, callback, folder, "checkpoint-*")
    return in_tensorboard(folder), trainer.state.log_history


def logged_after_a_crash():
    callback = DDPWatchCallback(every=1)
    crashing = trainer_for("crashed", Flip(), Crashes(), callback, report_to="tensorboard")
    with contextlib.suppress(MemoryError):
        crashing.train()
    callback.monitors[0].flush()
    return logged("after_crash", callback)[0], in_tensorboard("crashed")


def with_other_reference(rank):
    callback = DDPWatchCallback(every=1, report_dir=None)
    trainer = trainer_for("reference", callback)
    trainer.reward_funcs = [len, trainer.model.net, nn.Linear(2, 2)]
    trainer.ref_model = Model()
    if rank == 1:
        training.flip(trainer.ref_model.net[0].weight, (3, 4))
    trainer.train()
    return callback.monitors[0].first_divergence


def accelerated(bypass):
    # The loader of a Trainer that raised stays at its end until it is collected.
    plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
    model = training.network()
    given = {"accelerator": accelerator, "model": model, "optimizer": training.adam(model)}
    names = follow_recipe("accelerate", ddpwatch=ddpwatch, **given)
    model, optimizer, monitor = names["model"], names["optimizer"], names["monitor"]
    for batch in range(40):
        with accelerator.accumulate(model):
            forward = accelerator.unwrap_model(model) if bypass else model
            accelerator.backward(training.loss_of(forward, batch))
            optimizer.step()
            optimizer.zero_grad()
    monitor.flush()
    return monitor.reports


def llama(resharding):
    """After step 3, the moving average is swapped in for an evaluation, and out again."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 101}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    model = LlamaForCausalLM(config)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=line(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    monitor = ddpwatch.attach(model, optimizer := torch.optim.AdamW(model.parameters()))
    shards = [parameter.to_local().detach() for parameter in model.parameters()]
    averages = [shard.clone() for shard in shards]

    def swap():
        for shard, average in zip(shards, averages, strict=True):
            kept = shard.clone()
            shard.copy_(average)
            average.copy_(kept)

    for step in range(1, 7):
        own = torch.Generator().manual_seed(100 * torch.distributed.get_rank() + step)
        tokens = torch.randint(101, (2, 8), generator=own)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch._foreach_lerp_(averages, shards, 0.1)
        if step == 3:
            swap()
            model.eval().generate(tokens, max_new_tokens=3, min_new_tokens=3, do_sample=False)
            if resharding:
                model.reshard()
            swap()
            model.train()
    monitor.detach()
    return monitor.reports


def all_of_them(rank):
    as_under_torchrun(rank)
    found = {}

    callback = DDPWatchCallback(every=1, on_divergence="raise")
    trainer = trainer_for("healthy", callback, gradient_accumulation_steps=2)
    found["healthy"] = outcome_of(trainer.train, callback, "healthy", "checkpoint-*")
    found["second_training"] = outcome_of(trainer.train, callback, "healthy", "checkpoint-*")
    trainer = trainer_for("healthy", callback, max_steps=8, gradient_accumulation_steps=2)
    found["resumed"] = outcome_of(
        lambda: trainer.train(resume_from_checkpoint=True), callback, "healthy", "checkpoint-*"
    )
    steps = {(report.step, report.global_step) for report in callback.monitors[0].reports}
    found["resumed_steps"] = sorted(steps)
    with mock.patch.dict(os.environ, DDPWATCH_DISABLE="1"):
        inert = DDPWatchCallback(on_divergence="raise")
        trainer_for("disabled", inert, Flip()).train()
    found["disabled"] = inert.monitors[0].reports, sorted(os.listdir("disabled"))

    found["bypass"] = train("bypass", DDPWatchCallback(), kind=Bypassing)
    strict = DDPWatchCallback(on_divergence="raise", scrape_wait=0)
    found["steps"] = train("steps", strict, Flip())
    by_epoch = {"per_device_train_batch_size": 4, "save_strategy": "epoch"}
    found["epoch"] = train("epoch", strict, Flip(), **by_epoch)
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    found["best"] = train("best", strict, Flip(), save_strategy="best", **best)
    found["no"] = train("no", strict, Flip(), save_strategy="no")
    found["late"] = train("late", strict, Flip(), SavesLate(), save_strategy="no")
    found["unhookable"] = train("engine", WithEngine(every=1), Flip())

    found["logged"] = logged("logged", DDPWatchCallback(every=1))
    found["not_logged"] = logged("not_logged", DDPWatchCallback(loggers=False), Flip())
    found["logged_end"] = logged("logged_end", DDPWatchCallback(), Flip(), save_strategy="no")
    found["logged_save"] = logged("logged_save", strict, Flip())
    in_step = DDPWatchCallback(every=1, on_divergence="raise", scrape_wait=0)
    found["logged_step"] = logged("logged_step", in_step, Flip())
    in_step.monitors[0].detach()
    loading = {"kind": LoadsWrongly, "load_best_model_at_end": True, **best}
    found["logged_best"] = logged("logged_best", DDPWatchCallback(), **loading)
    # Each of its logs then has `train_runtime`, as only the last has otherwise.
    tokens = {"include_num_input_tokens_seen": "all", **by_epoch}
    found["logged_tokens"] = logged("logged_tokens", DDPWatchCallback(), Flip(), **tokens)
    found["manifests"] = len(list(Path("logged_tokens").glob("checkpoint-*/ddpwatch-*.json")))
    found["subclass"] = logged("subclass", DDPWatchCallback(), LogsTogether(), report_to=[])
    found["after_crash"] = logged_after_a_crash()

    found["accelerate"], found["accelerate_bypass"] = accelerated(False), accelerated(True)
    trainer = trainer_for("recipe", load_best_model_at_end=True, **best)
    callback = follow_recipe("Hugging Face's Trainer", trainer=trainer)["trainer"].pop_callback(
        DDPWatchCallback
    )
    found["recipe"] = outcome_of(lambda: None, callback, "recipe", "checkpoint-*")

    found["llama"], found["llama_swapped"] = llama(resharding=True), llama(resharding=False)

    found["reference"] = with_other_reference(rank)

    watcher.arm(watcher.AttachMarker.fresh())
    trainer_for("run", kind=Bypassing).train()
    return found
