"""How a report names a rank's device."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from ddpwatch import Report
from ddpwatch.compat import world
from tests.metrics import states


def test_a_gpu_is_named_by_its_index_and_its_uuid(monkeypatch):
    devices = [torch.device("cpu"), torch.device("cuda", 3)]
    monkeypatch.setattr(world, "devices_of", lambda _: devices)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda d: SimpleNamespace(uuid=d.index)
    )
    found = world.with_device(world.current_world(), None)
    assert (found.device, found.uuid) == ("cuda:3", "GPU-3")


def test_the_message_and_the_file_have_the_suspect_gpus():
    report = states.diverged().incident
    assert "\n  devices rank 3 (node-b, cuda:1, GPU-3)" in str(report)
    assert Report.from_dict(report.to_dict()).suspect_devices == (states.gpu_of(3),)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_uuid_is_that_of_nvidia_smi():
    found = world.with_device(world.current_world(), torch.nn.Linear(2, 2).cuda())
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True)
    assert f"-{found.uuid.removeprefix('GPU-')})" in listed.stdout
