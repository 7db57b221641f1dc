"""What both jobs of the recipe share: a fault for each attempt, planted outside the recipe."""

import os
import signal
from pathlib import Path

import torch


def attempt():
    """Returns the number of this launch, or 0 in the undisturbed run."""
    launches = len(Path("launches").read_text().splitlines())
    return launches if Path("disturbed").exists() else 0


def rank():
    return int(os.environ["RANK"])


def kill_in_save(is_due):
    """Rank 0 is killed halfway through a `torch.save`, which both jobs' savers use."""
    real = torch.save

    def save(value, file, *args, **kwargs):
        real(value, file, *args, **kwargs)
        if rank() == 0 and is_due():
            if isinstance(file, str):
                os.truncate(file, os.path.getsize(file) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save


def damage(file, tensor):
    """Flips one bit of the tensor where the file holds it, and leaves the file's size alone."""
    data, values = bytearray(Path(file).read_bytes()), tensor.detach().numpy().tobytes()
    data[data.index(values) + 5] ^= 1
    Path(file).write_bytes(data)
