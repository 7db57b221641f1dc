"""Trainings with torchtitan's real trainers, one after another in the same four ranks."""

import torch.distributed as dist

import ddpwatch
from tests.stacks.harness import as_under_the_launcher, at, by_the_recipe, flip
from tests.stacks.torchtitan_on_cpu import trainer_for

JOBS, EXTENDED = {}, {}


def planted(trainer, fault):
    def train_step(data, real=trainer.train_step):
        if fault and at(trainer.engine.num_completed_steps + 1):
            fault(trainer.engine)
        real(data)

    trainer.train_step = train_step
    return trainer


def training(fault=None, **options):
    def run(rank, watch):
        by_the_recipe("torchtitan", watch, trainer=planted(trainer_for(**options), fault))

    return run


def other_rate(engine):
    engine.optim.optimizers.optimizers[0].param_groups[0]["lr"] *= 2


def skipped_step(engine):
    container = engine.optim.optimizers
    container.step = lambda: vars(container).pop("step")


def flipped_weight(engine):
    shard = engine.model_parts[0].state_dict()["layers.0.attention.wo.weight"]._local_tensor
    flip(shard, index=1, bit=24)


def other_bias(engine):
    engine.model_parts[0].get_buffer("layers.0.feed_forward.expert_bias_E").add_(0.5)


LAYOUTS = {
    "fsdp": {},
    "hsdp": {"data_parallel_replicate": 2},
    "fsdp with tp": {"tensor_parallel": 2},
    "experts": {"expert_parallel": 2},
}
for name in ("fsdp", "hsdp", "fsdp with tp"):
    LAYOUTS[f"simple {name}"] = {"simple": True, **LAYOUTS[name]}
for layout, options in LAYOUTS.items():
    table = EXTENDED if layout == "simple fsdp with tp" else JOBS
    table[f"healthy {layout}"] = training(**options)
    table = JOBS if layout in ("fsdp", "simple fsdp") else EXTENDED
    table[f"rate {layout}"] = training(other_rate, **options)
EXTENDED["healthy simple experts"] = training(simple=True, **LAYOUTS["experts"])
JOBS["flip hsdp"] = training(flipped_weight, **LAYOUTS["hsdp"])
JOBS["skip simple fsdp"] = training(skipped_step, **LAYOUTS["simple fsdp"])
JOBS["expert bias"] = training(other_bias, **LAYOUTS["experts"])
EXTENDED["healthy experts with tp"] = training(expert_parallel=2, tensor_parallel=2)
EXTENDED["healthy experts with hsdp"] = training(expert_parallel=2, data_parallel_replicate=2)
EXTENDED["healthy experts alone"] = training(expert_parallel=4)


def guarding(layout):
    def run(rank, watch):
        trainer = trainer_for(steps=2, checkpoints=layout, **LAYOUTS[layout])
        engine = trainer.engine
        monitor = watch(engine.model_parts, engine.optim.optimizers)

        def save(last_step, real=engine.save_checkpoint):
            with monitor.checkpoint(f"outputs/{layout}/step-{engine.num_completed_steps}"):
                real(last_step=last_step)

        engine.save_checkpoint = save
        trainer.train()
        dist.barrier()
        return ddpwatch.last_good_checkpoint(f"outputs/{layout}")

    return run


for layout in ("fsdp with tp", "simple fsdp"):
    JOBS[f"saved {layout}"] = guarding(layout)


def resumed(rank, watch):
    """Loading makes a dry step of each optimizer inside the container."""

    def unedited():
        (trainer := planted(trainer_for(checkpoints="resumed"), other_rate)).train()
        return trainer, trainer.engine.optim.optimizers

    def save_one_step():
        trainer = trainer_for(checkpoints="resumed")
        trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < 1
        trainer.train()

    save_one_step()
    return as_under_the_launcher(unedited)


JOBS["launched"] = resumed
