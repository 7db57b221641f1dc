"""A fit under Lightning's real DeepSpeedStrategy, in which one rank's learning rate differs."""

import functools
from unittest import mock

import deepspeed
import lightning
import torch
from lightning.pytorch import strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from ddpwatch.lightning import DDPWatchCallback
from tests.stacks.harness import STEPS, at, tokens


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        if at(self.global_step + 1):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.02
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class OnCPU(strategies.DeepSpeedStrategy):
    def setup_environment(self):
        """It leaves out the checks for GPUs."""
        with mock.patch.object(strategies.deepspeed, "_validate_device_index_selection"):
            strategies.DDPStrategy.setup_environment(self)


def _without_arguments(initialize, *, args, **options):
    """Lightning passes the GPU's index among them."""
    return initialize(**options)


def fit(net):
    sizes = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, **sizes}}
    callback = DDPWatchCallback(every=1, report_dir=None, scrape_wait=0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OnCPU(config=config, process_group_backend="gloo"),
        plugins=[TorchElasticEnvironment()],
        max_steps=STEPS,
        accumulate_grad_batches=2,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    initialize = functools.partial(_without_arguments, deepspeed.initialize)
    with mock.patch.object(deepspeed, "initialize", initialize):
        trainer.fit(Module(net), (tokens(trainer.global_rank, n) for n in range(2 * STEPS)))
    return callback.monitors
