"""A wrapper that ddpwatch has never heard of needs one adapter, and no other change."""

import re

import torch.distributed as dist
from torch import nn

import ddpwatch
from tests.ranks import ROOT, run_ranks
from tests.training import backward, network, sgd


class Engine(nn.Module):
    """Data parallelism within a group, as a training library might write it."""

    def __init__(self, module, data_parallel_group):
        super().__init__()
        self.module, self.data_parallel_group = module, data_parallel_group

    def forward(self, x):
        return self.module(x)

    def reduce_gradients(self):
        for parameter in self.parameters():
            dist.all_reduce(parameter.grad, group=self.data_parallel_group)


def _job(rank):
    text = (ROOT / "CONTRIBUTING.md").read_text().partition("## Adding an adapter")[2]
    example = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    exec(example.replace('"mylibrary"', repr(__name__)), adapter := {})
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    engine = Engine(network(), groups[rank // 2])
    optimizer = sgd(engine)
    monitor = ddpwatch.attach(engine.module, optimizer, every=1)
    for step in range(1, 5):
        backward(engine, optimizer, step)
        if step < 4 or rank < 2:
            engine.reduce_gradients()
        optimizer.step()
    monitor.flush()
    dist.barrier()
    monitor.flush()
    del adapter
    return monitor.first_divergence


def test_the_adapter_in_the_contributors_guide_gives_replicas_cause_and_fix():
    report = run_ranks(_job, 4)[0].value
    assert (report.step, report.last_good_step, report.cause) == (4, 3, "gradients_not_reduced")
    assert report.findings[0].cohorts == ((2,), (3,))
    assert "the engine's all-reduce did not run" in report.suspects[0].evidence
    assert "engine.reduce_gradients()" in report.suspects[0].fix
