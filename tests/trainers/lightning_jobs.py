"""Fits with the real Lightning, one after another in the same two ranks."""

import copy
import functools
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from ddpwatch.launch import watcher
from ddpwatch.lightning import DDPWatchCallback
from ddpwatch.outputs.summary.runs import read_job
from tests import training
from tests.trainers.outcomes import (
    Unhookable,
    as_under_torchrun,
    follow_recipe,
    in_tensorboard,
    outcome_of,
)

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Steps:
    def __init__(self, fault=None):
        super().__init__()
        self.net, self.fault = training.network(), fault

    def training_step(self, batch, number):
        return training.loss_of(self.net, number)

    def validation_step(self, batch, number):
        return training.loss_of(self.net, number)

    def on_after_backward(self):
        if self.fault == "noise":
            self.net[0].weight.grad += self.global_rank

    def on_train_batch_start(self, batch, number):
        if self.fault == "flip" and (self.global_rank, number) == (1, 2):
            training.flip(self.net[0].weight, (3, 4))

    def configure_optimizers(self):
        return training.adam(self)


class Model(Steps, pl.LightningModule):
    pass


class OldModel(Steps, pytorch_lightning.LightningModule):
    pass


class Gan(pl.LightningModule):
    def __init__(self, noisy=False):
        super().__init__()
        self.maker, self.critic = training.network(), training.network()
        self.automatic_optimization, self.noisy = False, noisy

    def training_step(self, batch, number):
        for net, optimizer in zip((self.maker, self.critic), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(training.loss_of(net, number))
                if self.noisy and net is self.maker:
                    net[0].weight.grad += self.global_rank
                optimizer.step()

    def configure_optimizers(self):
        return training.sgd(self.maker), training.sgd(self.critic)


class Sharded(Model):
    def configure_model(self):
        if not hasattr(self.net, "reshard"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_before_optimizer_step(self, optimizer):
        if self.fault == "metric" and self.global_step == 2:
            with torch.no_grad():
                training.loss_of(self.net, 0)


def sharding():
    strategy = ModelParallelStrategy(2, 1)
    return {"strategy": strategy, "num_sanity_val_steps": 0}


class Engine(DDPStrategy):
    def setup_optimizers(self, trainer):
        super().setup_optimizers(trainer)
        self._optimizers = [Unhookable(optimizer) for optimizer in self.optimizers]


class FailsOnOneRank(Model):
    def on_train_batch_start(self, batch, number):
        if number == 2:
            # The rank that fails saves alone, without Lightning's own barrier to stop it.
            self.trainer.strategy.barrier = lambda name=None: None
            raise KeyError("no data")


def batches():
    return DataLoader(torch.zeros(8, 1))


def trainer_for(folder, *callbacks, weights_only=False, **options):
    saver = ModelCheckpoint(
        folder, "{step}", every_n_train_steps=2, save_top_k=-1, save_weights_only=weights_only
    )
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 1} | QUIET | options
    return pl.Trainer(callbacks=[*callbacks, saver], **options)


def fit(folder, model, callback, *more, **options):
    trainer = trainer_for(folder, callback, *more, **options)
    return outcome_of(lambda: trainer.fit(model, batches()), callback, folder, "*.ckpt")


class Broken(CSVLogger):
    def log_metrics(self, metrics, step=None):
        raise OSError("the server is down")


def logged(folder, model, callback, **options):
    loggers = [Broken(f"{folder}/broken"), TensorBoardLogger(folder), CSVLogger(f"{folder}/csv")]
    fit(folder, model, callback, logger=loggers, **options)
    return in_tensorboard(folder), "".join(p.read_text() for p in Path(folder).rglob("*.csv"))


def all_of_them(rank):
    as_under_torchrun(rank)
    found = {}

    callback, model = DDPWatchCallback(every=1, on_divergence="raise"), Model()
    trainer = trainer_for("healthy", callback)

    def again(**more):
        return outcome_of(
            lambda: trainer.fit(model, batches(), batches(), **more), callback, "healthy", "*.ckpt"
        )

    found["healthy"] = again()
    found["left_clean"] = "save_checkpoint" not in vars(trainer.strategy)
    found["copies"] = [c.monitors for c in (copy.deepcopy(callback), _pickled(callback))]
    trainer.fit_loop.max_epochs = 2
    found["second_fit"] = again()
    trainer, model = trainer_for("healthy", callback, max_epochs=3), Model()
    model.net[0].weight.data += rank
    found["resumed"] = again(ckpt_path="healthy/step=8.ckpt")

    heard = []
    found["noise"] = fit("noise", Model("noise"), DDPWatchCallback(on_divergence=heard.append))
    found["heard"] = heard
    strict = DDPWatchCallback(on_divergence="raise", scrape_wait=0)
    found["flip"] = fit("flip", Model("flip"), strict, OnExceptionCheckpoint("flip"))
    found["flip_weights_only"] = fit("weights", Model("flip"), strict, weights_only=True)

    several = {"strategy": "ddp_find_unused_parameters_true"}
    found["gan"] = fit("gan", Gan(), DDPWatchCallback(every=1), **several)
    found["noisy_gan"] = fit("noisy", Gan(noisy=True), DDPWatchCallback(every=1), **several)
    found["unhookable"] = fit("engine", Model("flip"), DDPWatchCallback(every=1), strategy=Engine())

    fit("recorded", Gan(), DDPWatchCallback(report_dir="gan-reports"), **several)
    runs = read_job(Path("gan-reports")).runs if rank == 0 else []
    found["recorded_saves"] = [[each.step for each in run.checkpoints] for run in runs]

    found["logged"] = logged("logged", Sharded(), DDPWatchCallback(every=2), **sharding())
    found["logged_raise"] = logged("logged_raise", Model("flip"), strict)
    found["logged_gan"] = logged("logged_gan", Gan(noisy=True), DDPWatchCallback(), **several)

    found["sharded"] = fit("sharded", Sharded(), DDPWatchCallback(every=2), **sharding())
    found["stale"] = fit("stale", Sharded("metric"), strict, **sharding())

    callback = DDPWatchCallback(every=1)
    old = pytorch_lightning.Trainer(
        callbacks=[callback], devices=2, strategy="ddp", max_epochs=1, **QUIET
    )
    found["old_name"] = outcome_of(lambda: old.fit(OldModel(), batches()), callback, ".", "*.ckpt")

    callback = DDPWatchCallback()
    dump = [OnExceptionCheckpoint("crash")] if rank == 0 else []
    trainer = trainer_for("crash", callback, *dump)

    def crash():
        try:
            trainer.fit(FailsOnOneRank(), batches())
        except KeyError:
            return

    found["crash"] = outcome_of(crash, callback, "crash", "*.ckpt")
    names = follow_recipe(
        "Lightning",
        Trainer=functools.partial(pl.Trainer, devices=2, max_epochs=1, **QUIET),
        model=Model(),
        loader=batches(),
    )
    found["recipe"] = outcome_of(lambda: None, names["trainer"].callbacks[0], ".", "*.ckpt")

    watcher.arm(watcher.AttachMarker.fresh())
    trainer_for("run").fit(Model("noise"), batches())
    return found


def _pickled(value):
    return pickle.loads(pickle.dumps(value))
