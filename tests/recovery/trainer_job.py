"""The recipe's `my_job` for Hugging Face's Trainer."""

import torch
import transformers

from tests import training
from tests.recovery import faults

settings = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
settings |= {"per_device_train_batch_size": 2, "learning_rate": 0.01}
_tokens = torch.randint(50, (20, 8), generator=torch.Generator().manual_seed(0))
dataset = [{"input_ids": row, "labels": row} for row in _tokens]

_step = 0
faults.kill_in_save(lambda: (faults.attempt(), _step) == (2, 8))


def build_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def _training_step(trainer, *args, real=transformers.Trainer.training_step, **kwargs):
    global _step
    _step, weight = trainer.state.global_step + 1, trainer.model.transformer.h[0].mlp.c_fc.weight
    now = faults.attempt(), _step, faults.rank()
    if now == (1, 5, 1):
        training.flip(weight, (3, 4))
    if now == (3, 11, 0):
        faults.damage("out/checkpoint-10/optimizer.pt", trainer.optimizer.state[weight]["exp_avg"])
        weight.data[3, 4] = float("nan")
    return real(trainer, *args, **kwargs)


transformers.Trainer.training_step = _training_step
