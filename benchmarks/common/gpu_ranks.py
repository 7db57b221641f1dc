"""Joins the ranks that gpu_check.py starts."""

import datetime
import os

import torch
import torch.distributed as dist

from ddpwatch import fingerprints


def connect(device_type: str, backend: str, *, bind: bool = False) -> torch.device:
    """Returns this rank's device, once a collective has worked without ddpwatch."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    bound = device if bind and device_type == "cuda" else None
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=3), device_id=bound)
    ranks = torch.ones((), device=device if backend == "nccl" else "cpu")
    dist.all_reduce(ranks)
    assert ranks.item() > 1, "a single rank has no replica, so no tensor would be read"
    print("The ranks are connected")
    if device_type == "cuda":
        assert fingerprints.prepare([device]) == "cuda", "the CUDA kernel is not in use"
    return device
