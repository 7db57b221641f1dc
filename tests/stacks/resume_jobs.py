"""Saves, faults and resumes under the callbacks, on two ranks."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import ddpwatch
from ddpwatch.cli import main
from tests.recovery.faults import damage


def on_rank_0(change):
    dist.barrier()
    if dist.get_rank() == 0:
        change()
    dist.barrier()


def edited(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def raised_by(fit):
    try:
        fit()
    except ddpwatch.DivergenceError as error:
        return error.report
    return None


def with_lightning():
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from ddpwatch.lightning import DDPWatchCallback
    from tests.trainers.lightning_jobs import QUIET, Model, Sharded, batches, sharding

    def fit(folder, model, resumed=None, manifests=True, **options):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_last="link")
        callback = DDPWatchCallback(manifests=manifests, on_divergence="raise", scrape_wait=0)
        options = {"devices": 2, "strategy": "ddp", "max_epochs": 1 + bool(resumed)} | options
        trainer = Trainer(callbacks=[callback, saver], **QUIET, **options)
        return raised_by(lambda: trainer.fit(model, batches(), ckpt_path=resumed))

    fit("kept", Model())
    dist.barrier()
    found = {"files": sorted(os.listdir("kept"))}
    found["linked"] = fit("next", Model(), "kept/last.ckpt")
    fit("shards", Sharded(), **sharding())
    found["sharded"] = fit("next shards", Sharded(), "shards/step=4.ckpt", **sharding())
    path = "kept/step=4.ckpt"
    on_rank_0(lambda: edited(path, lambda saved: saved["optimizer_states"][0]["state"].clear()))
    found["moments"] = fit("no moments", Model(), path)
    on_rank_0(lambda: edited(path, lambda saved: saved["state_dict"]["net.0.weight"][3, 4].add_(1)))
    found["weights"] = fit("no weights", Model(), path)
    fit("plain", Model(), manifests=False)
    on_rank_0(lambda: shutil.copy("plain/step=4.ckpt", path))
    found["overwritten"] = fit("after", Model(), path)
    on_rank_0(lambda: os.remove("kept/step=4.ckpt.manifest.json"))
    found["last good"] = [
        ddpwatch.last_good_checkpoint(each) for each in ("next", "shards", "kept")
    ]
    return found


def with_transformers():
    from ddpwatch.transformers import DDPWatchCallback
    from tests.trainers.transformers_jobs import trainer_for

    def train(folder, resumed=None, **options):
        callback = DDPWatchCallback(on_divergence="raise", scrape_wait=0)
        trainer = trainer_for(folder, callback, max_steps=6 if resumed else 4, **options)
        return trainer, raised_by(lambda: trainer.train(resume_from_checkpoint=resumed))

    trainer, _ = train("kept")
    dist.barrier()
    found = {"files": sorted(map(str, Path("kept").glob("*/ddpwatch-*")))}
    saved = "kept/checkpoint-4"
    found["folder"] = ddpwatch.verify(
        trainer.model, saved, optimizer=trainer.optimizer, strict=True
    )
    found["diff"] = main(["diff", saved, f"{saved}/ddpwatch-manifest.json", "--all"])
    found["resumed"] = train("kept", True)[1]
    on_rank_0(lambda: edited(f"{saved}/optimizer.pt", lambda state: state["state"].clear()))
    found["moments"] = train("no moments", saved)[1]
    on_rank_0(lambda: Path(saved, "ddpwatch-manifest.json").write_text("{"))
    found["damaged"] = train("damaged", saved)[1]
    on_rank_0(lambda: os.makedirs("blocked/checkpoint-2/ddpwatch-manifest.json"))
    found["blocked"] = train("blocked")[0].state.global_step
    train("bare", save_only_model=True)
    dist.barrier()
    found["bare"] = list(ddpwatch.Manifest.load("bare/checkpoint-4/ddpwatch-manifest.json"))
    return found


def with_rotation():
    """Each job keeps two checkpoints, and meets its fault in step 3 of 10."""
    from transformers import TrainerCallback

    from ddpwatch.transformers import DDPWatchCallback
    from tests.trainers.transformers_jobs import Flip, trainer_for

    class Overflow(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                model.net[2].bias.data[0] = float("nan")

    def train(folder, policy, *fault, resumed=None):
        callback = DDPWatchCallback(on_divergence=policy, scrape_wait=0)
        trainer = trainer_for(folder, callback, *fault, max_steps=10, save_total_limit=2)
        report = raised_by(lambda: trainer.train(resume_from_checkpoint=resumed))
        dist.barrier()
        good = ddpwatch.last_good_checkpoint(folder)
        return report and report.fault, sorted(os.listdir(folder)), str(good)

    return {
        "flip": train("flip", "warn", Flip()),
        "its newest": train("flip", "raise", resumed=True),
        "its last good": train("flip", "raise", resumed="flip/ddpwatch-last-good/checkpoint-2"),
        "nan": train("nan", "raise", Overflow()),
    }


def with_pretrained():
    """Models whose files are not their state dicts. A resume builds each with another seed."""
    import peft
    import transformers

    from ddpwatch.checkpoints import saves
    from ddpwatch.transformers import DDPWatchCallback
    from tests.stacks.harness import tokens

    saves._END_BYTES = 0  # The checksums would cover these small files whole.
    sizes = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}

    def experts(seed):
        torch.manual_seed(seed)
        few = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **few))

    def tied(seed):
        torch.manual_seed(seed)
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
        return transformers.LlamaForCausalLM(config).bfloat16()

    def adapter(seed):
        torch.manual_seed(0)
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        torch.manual_seed(seed)
        base.lm_head.reset_parameters()
        lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(base, lora)

    def train(folder, model, steps, resumed=None):
        options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, save_steps=2, remove_unused_columns=False, **options
        )
        rows = [{"input_ids": row, "labels": row} for row in tokens(0, 0).repeat(8, 1)]
        callback = DDPWatchCallback(on_divergence="raise", scrape_wait=0)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
        trainer.training_step = (lambda *_: torch.zeros(())) if resumed else trainer.training_step
        report = raised_by(lambda: trainer.train(resume_from_checkpoint=resumed))
        dist.barrier()
        return {finding.name for finding in report.findings} if report else set()

    found = {}
    for build in (experts, tied, adapter):
        train(name := build.__name__, first := build(0), 2)
        saved = str(ddpwatch.last_good_checkpoint(name))
        same = main(["diff", saved, f"{saved}/ddpwatch-manifest.json", "--all"])
        reported = train(f"after {name}", second := build(1), 3, saved)
        pairs = zip(first.named_parameters(), second.parameters(), strict=True)
        lost = {n for (n, a), b in pairs if a.requires_grad and not a.equal(b)}
        found[name] = saved, same, reported, lost
    file = Path("experts/checkpoint-2/model.safetensors")
    on_rank_0(lambda: damage(file, load_file(file)["model.layers.0.mlp.experts.1.up_proj.weight"]))
    found["damaged expert"] = ddpwatch.last_good_checkpoint("experts")
    return found
