"""What several jobs have in common."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.training import network


def require_fully_shard():
    if not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch runs fully_shard only on a GPU")


def average_gradients(model, group=None):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)


def line():
    return init_device_mesh(torch.get_default_device().type, (dist.get_world_size(),))


def square():
    return init_device_mesh(
        torch.get_default_device().type, (2, 2), mesh_dim_names=("outer", "inner")
    )


def tensor_parallel(mesh):
    """A replicated norm, then a column-wise and a row-wise layer."""
    model = nn.Sequential(nn.LayerNorm(6), *network())
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
