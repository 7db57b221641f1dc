"""Two of torchft's replica groups, of one rank each, with a real lighthouse."""

import datetime
import os
from pathlib import Path

import pytest

import ddpwatch
from tests import network, training
from tests.ranks import run_ranks

pytestmark = pytest.mark.stacks


def _replica_group(number, with_process_group):
    import torch
    import torch.distributed as dist
    import torchft
    from torchft._torchft import LighthouseServer

    if number == 0:
        lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2)
        Path("address").write_text(lighthouse.address().rpartition(":")[2])
    port = network.until(lambda: Path("address").read_text(), "the lighthouse")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    if with_process_group:
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    model, group = training.network(), torchft.ProcessGroupGloo()
    manager = torchft.Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{port}",
        replica_id=str(number),
        hostname="127.0.0.1",
        init_sync=False,
        timeout=datetime.timedelta(seconds=60),
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(ValueError, match="torchft's replica groups"):
        ddpwatch.attach(wrapped, optimizer, group=group)
    monitor = ddpwatch.attach(wrapped, optimizer, every=1, report_dir=None)
    for step in range(3):
        optimizer.zero_grad()
        wrapped(training.inputs(step, number)).sum().backward()
        optimizer.step()
    monitor.detach()
    Path(f"done-{number}").write_text(str(os.getpid()))
    network.until(lambda: Path(f"done-{1 - number}").exists(), "the other group")
    manager.shutdown(wait=False)
    errors = sum(value for name, value in monitor.metrics().items() if "errors" in name)
    return manager.current_step(), errors, {report.status for report in monitor.reports}


@pytest.mark.parametrize("with_process_group", [False, True])
def test_one_line_says_that_replica_groups_cannot_be_compared(with_process_group):
    for rank in run_ranks(_replica_group, 2, with_process_group, store=None):
        steps, errors, statuses = rank.value
        assert (steps, errors) == (3, 0) and statuses <= {"nothing_to_compare"}
        (line,) = rank.said
        assert line.startswith("ddpwatch: torchft's replica groups CANNOT BE COMPARED")
