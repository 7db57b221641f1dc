"""A model with adapters, norms and idle parts, and the ways in which its training goes wrong."""

from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ddpwatch.sampling import progress

EVERY, STEPS = 5, 21
NOT_TRAINING = "parameters_not_training"
CANNOT_TELL = "cannot tell why"


def impatient():
    """Judges a parameter after 20 steps, so that a table of jobs takes seconds."""
    return mock.patch.object(progress, "_STEPS", STEPS - 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(16), nn.Linear(16, 24), nn.Linear(24, 16)
        self.lora_A, self.lora_B = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) + self.lora_B(self.lora_A(x))


class Net(nn.Module):
    """`extra` names a list of three layers, of which `used` says which run in the next pass."""

    def __init__(self, extra="branches", *, reentrant=None):
        super().__init__()
        self.stem, self.blocks = nn.Linear(6, 16), nn.Sequential(Block(), Block())
        self.add_module(extra, nn.ModuleList(nn.Linear(16, 16) for _ in range(3)))
        self.head = nn.Linear(16, 2)
        self.extra, self.used, self.reentrant = extra, [0, 1, 2], reentrant

    def forward(self, x):
        x = self.stem(x.to(self.head.weight.dtype))
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        for number in self.used:
            x = x + getattr(self, self.extra)[number](x).tanh()
        return self.head(x).float()


def adapted(*, reentrant):
    """Only the adapters and the head's matrix train, so the blocks' input needs no gradient."""
    model = Net(reentrant=reentrant)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora" in name or name == "head.weight")
        if "lora_B" in name:
            nn.init.zeros_(parameter)
    return model


def with_idle(extra, used):
    model = Net(extra)
    model.used = used
    return model


def trainable(model, without="\0"):
    return [p for name, p in model.named_parameters() if p.requires_grad and without not in name]


def adamw(parameters, lr=1e-2, **options):
    return torch.optim.AdamW(parameters, lr=lr, **{"weight_decay": 0} | options)


def codes_of(outcome):
    return {code for report in outcome.final_reports for code in report.warning_codes}


def assert_warned(outcome, code, *words):
    """In one line of the log, in the last report and in the metrics."""
    assert codes_of(outcome) == {code} and not outcome.divergence, outcome.text
    (line,) = (line for line in outcome.log if line.endswith(f"[{code}]") and "\n" not in line)
    assert all(each in line for each in words), line
    assert outcome.final_reports[-1].warning_codes == (code,)
    assert outcome.metrics[f"ddpwatch/warning/{code}"] == 1


def assert_no_page(outcome, notes=0):
    assert not codes_of(outcome) and not outcome.divergence, outcome.text
    assert outcome.text.count(CANNOT_TELL) == notes and len(outcome.log) == 2 + notes, outcome.text
