"""Saves and resumes with `manifests=True`, on two ranks."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

import ddpwatch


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
    return found


def with_transformers():
    from ddpwatch.transformers import DDPWatchCallback
    from tests.trainers.outcomes import follow_recipe
    from tests.trainers.transformers_jobs import trainer_for

    def train(folder, resumed=None, **options):
        callback = follow_recipe("Manifests", DDPWatchCallback=DDPWatchCallback)["callback"]
        trainer = trainer_for(folder, callback, max_steps=6 if resumed else 4, **options)
        return trainer, raised_by(lambda: trainer.train(resume_from_checkpoint=resumed))

    trainer, _ = train("kept")
    dist.barrier()
    found = {"files": sorted(map(str, Path("kept").glob("*/ddpwatch-*")))}
    saved = "kept/checkpoint-4"
    found["folder"] = ddpwatch.verify(
        trainer.model, saved, optimizer=trainer.optimizer, strict=True
    )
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
