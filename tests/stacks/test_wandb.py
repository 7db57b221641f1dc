"""Both callbacks with the real W&B, offline."""

import os

import pytest

from tests.ranks import run_ranks
from tests.trainers.outcomes import as_under_torchrun

pytestmark = pytest.mark.stacks


def with_transformers(loggers):
    from tests.trainers import transformers_jobs as jobs

    callback = jobs.DDPWatchCallback(loggers=loggers)
    jobs.train(f"hf-{loggers}", callback, jobs.Flip(), report_to="wandb", logging_steps=1)


def with_lightning(loggers):
    from lightning.pytorch.loggers import WandbLogger

    from tests.trainers import lightning_jobs as jobs

    callback, options = jobs.DDPWatchCallback(loggers=loggers), {"log_every_n_steps": 1}
    jobs.fit(f"pl-{loggers}", jobs.Model("flip"), callback, logger=WandbLogger(), **options)


def job(rank):
    as_under_torchrun(rank)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off")
    os.environ.update({f"WANDB_{each}DIR": os.getcwd() for each in ("", "CACHE_", "CONFIG_")})
    import wandb

    found = {}
    for train in (with_transformers, with_lightning):
        for loggers in (True, False):
            train(loggers)
            if run := wandb.run:
                values = {k.removeprefix("train/"): v for k, v in dict(run.summary).items()}
                found[train, loggers] = run.step, {k: v for k, v in values.items() if "ddp" in k}
                run.finish()
    wandb.teardown()
    return found


def test_a_fault_reaches_wandb_and_its_step_stays_the_scripts():
    found = run_ranks(job, 2)[0].value
    for train in (with_transformers, with_lightning):
        step, values = found[train, True]
        assert (step, {}) == found[train, False]
        assert (values["ddpwatch/healthy"], values["ddpwatch/diverged"]) == (0, 1)
        assert values["ddpwatch/fault"].startswith("ddpwatch: replicas DIVERGED at step 4")
