"""A small network, and batches that differ by rank without touching the global generator."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def network(width=12):
    return nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 2))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.05} | options)


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), **{"lr": 0.01} | options)


class Container(torch.optim.Optimizer):
    """It only holds other optimizers, and its own groups and state mean nothing."""

    def __init__(self, optimizers):
        self.optimizers = optimizers
        groups = (group for each in optimizers for group in each.param_groups)
        super().__init__([p for group in groups for p in group["params"]], {"lr": 1.0})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def wrapped(make=sgd, **options):
    model = DDP(network(), **options)
    return model, make(model)


def inputs(step, stream=None):
    """`stream` is the rank, unless ranks share their data."""
    if stream is None:
        stream = dist.get_rank() if dist.is_initialized() else 0
    return noise((8, 6), torch.Generator().manual_seed(7919 * stream + step))


def noise(shape, generator):
    """The same numbers on any default device, which benchmarks/gpu_jobs.py sets to a GPU."""
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


def loss_of(forward, step, stream=None):
    x = inputs(step, stream)
    return (forward(x) - x[:, :2].cos()).square().mean()


def backward(forward, optimizer, step, stream=None):
    optimizer.zero_grad()
    loss_of(forward, step, stream).backward()


def train(forward, optimizer, steps, stream=None):
    """`steps` is a count or a range."""
    for step in range(steps) if isinstance(steps, int) else steps:
        backward(forward, optimizer, step, stream)
        optimizer.step()


def flip(tensor, index, bit=20):
    tensor.data.view(torch.int32)[index] ^= 1 << bit


def weights(model):
    return [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]
