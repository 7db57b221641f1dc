"""What became of one fit, as plain data."""

import gc
import importlib
import multiprocessing
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from ddpwatch import DivergenceError, Report
from tests import ranks
from tests.ranks import ROOT


@dataclass
class Outcome:
    reports: list[list[Report]]
    """Those of each monitor."""
    divergences: list[Report]
    raised: Report | None
    detached: bool
    saved: list[str]

    def assert_healthy(self, steps: int) -> None:
        assert self.reports
        assert self.raised is None
        assert self.detached
        for reports in self.reports:
            assert {report.status for report in reports} == {"in_sync"}
            assert (reports[0].step, reports[-1].step) == (0, steps)


def outcome_of(fit, callback, folder, pattern) -> Outcome:
    raised = None
    try:
        fit()
    except DivergenceError as error:
        raised = error.report
    if dist.is_initialized():
        dist.barrier()  # Rank 0 has written what it will.
    monitors = callback.monitors
    return Outcome(
        [monitor.reports for monitor in monitors],
        [monitor.first_divergence for monitor in monitors if monitor.first_divergence],
        raised,
        all(monitor._stepper.sampler is None for monitor in monitors),
        sorted(path.name for path in Path(folder).glob(pattern)),
    )


def in_tensorboard(folder):
    """Returns the steps and values of each tag in the event files, on rank 0."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for events in {
        path.parent for path in Path(folder).rglob("events.out.*") if not dist.get_rank()
    }:
        read = EventAccumulator(str(events)).Reload()
        for tag in read.Tags()["scalars"]:
            found[tag] = [(each.step, each.value) for each in read.Scalars(tag)]
        for tag in read.Tags()["tensors"]:
            found[tag] = [
                (e.step, e.tensor_proto.string_val[0].decode()) for e in read.Tensors(tag)
            ]
    return found


def follow_recipe(heading, **names):
    """Runs the first example under a heading of docs/trainers.md. Returns its variables."""
    section = (ROOT / "docs/trainers.md").read_text().split(f"\n## {heading}\n")[1]
    exec(section.split("```python\n")[1].split("```")[0], names)
    return names


def as_under_torchrun(rank):
    """The libraries then take over the process group that is already there."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["RENDEZVOUS"].split(":")[-1])


def run_jobs(module):
    """Calls the module's `all_of_them` in two ranks, which share one import of its library.

    That import takes longer than the jobs, and would also slow pytest's own process.
    """
    (parent,) = ranks.run_ranks(_import_and_fork, 1, module, store=None)
    return parent.value


def _import_and_fork(rank, module):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    gc.disable()  # It would walk the growing heap again and again.
    jobs = importlib.import_module(module).all_of_them
    gc.freeze()
    gc.enable()
    with mock.patch.object(ranks, "_context", lambda: multiprocessing.get_context("fork")):
        return ranks.run_ranks(jobs, 2)


class Unhookable:
    """It is no torch.optim.Optimizer, and has no adapter."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)
