"""The recipe's `my_job` for the plain loop."""

import torch

from tests import training
from tests.fsdp.jobs import Net
from tests.recovery import faults

_step = 0
faults.kill_in_save(lambda: (faults.attempt(), _step) == (2, 8))


def build_model():
    torch.manual_seed(0)
    return Net()


def loss_at(model, step):
    global _step
    _step, now = step, (faults.attempt(), step, faults.rank())
    if now == (3, 11, 0):
        faults.damage("out/step-10/__0_0.distcp", model.head.weight.to_local())
    loss = training.loss_of(model, step)
    return loss * float("nan") if now in ((1, 5, 1), (3, 11, 1)) else loss
