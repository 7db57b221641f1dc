"""A small model under either FSDP, and a way to run many jobs in one launch of the ranks."""

import contextlib
import functools
import importlib
import logging
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ddpwatch
from tests.jobs.parts import require_fully_shard
from tests.ranks import run_ranks
from tests.training import inputs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(10, 16), nn.Linear(16, 10)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """The root unit has the first and the last layer. From three ranks on, a shard is empty."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 10), nn.Linear(10, 2)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.head(self.blocks(self.stem(x.to(self.stem.weight.dtype)))).float()


@functools.cache
def mesh(*shape):
    names = ("outer", "inner")[-len(shape) :] if shape else None
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp2(model=None, **options):
    model, options = model or Net(), {"mesh": mesh()} | options
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def fsdp1(model=None, strategy="FULL_SHARD", **options):
    return FullyShardedDataParallel(
        model or Net(),
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
        **options,
    )


def with_tensor_parallelism(model=None):
    """Ranks 0 and 1 share their batches, and so do ranks 2 and 3."""
    model, plan = model or Net(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, mesh(2, 2)["inner"], plan)
    return model


def with_tp():
    return fsdp2(with_tensor_parallelism(), mesh=mesh(2, 2)["outer"])


@torch.no_grad()
def evaluate(model, batches=1):
    for _ in range(batches):
        model(inputs(999, 0))


def shards_of(model):
    return [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]


@contextlib.contextmanager
def tampering(change):
    """Calls `change` with the flat result of each all-gather."""

    def wrap(real):
        def gather(*args, **kwargs):
            if work := real(*args, **kwargs):
                work.wait()
            output = args[0] if args else kwargs.get("output", kwargs.get("output_tensor"))
            if isinstance(output, list):
                output = output[0].as_strided([output[0].numel() * len(output)], [1])
            change(output)
            return work

        return gather

    names = ("all_gather_single", "all_gather_into_tensor", "all_gather")
    with mock.patch.multiple(
        dist, **{n: wrap(getattr(dist, n)) for n in names if hasattr(dist, n)}
    ):
        yield


@dataclass
class Outcome:
    """Of one job on one rank."""

    value: object = None
    reports: list = field(default_factory=list)
    final_reports: list = field(default_factory=list)
    """After `detach`, which may make one more check."""
    first: ddpwatch.Report | None = None
    metrics: dict = field(default_factory=dict)
    log: list = field(default_factory=list)

    @property
    def text(self):
        return " ".join(" ".join(self.log).split())

    @property
    def divergence(self):
        """The first, which may be from the end of the job."""
        return next((each for each in self.final_reports if each.status == "diverged"), None)

    @property
    def errors(self):
        return sum(value for name, value in self.metrics.items() if "errors" in name)


def watched(job, **defaults):
    """Runs `job(rank, watch)`, where `watch` is `attach`."""
    outcome, monitors, handler = Outcome(), [], logging.Handler()
    handler.emit = lambda record: outcome.log.append(record.getMessage())
    logging.getLogger("ddpwatch").addHandler(handler)
    logging.getLogger("ddpwatch").setLevel(logging.INFO)

    def watch(model, optimizer, **options):
        options = {"report_dir": None, "scrape_wait": 0, "timeout": 20} | defaults | options
        monitors.append(ddpwatch.attach(model, optimizer, **options))
        return monitors[-1]

    watch.adopt = monitors.append  # For one that a callback has made.
    torch.manual_seed(0)
    outcome.value = job(dist.get_rank(), watch)
    for monitor in monitors:
        for _ in range(2):  # The second is for the verdicts on other ranks' alarms.
            monitor.flush()
            dist.barrier()
        outcome.reports, outcome.first = monitor.reports, monitor.first_divergence
        outcome.metrics = monitor.metrics()
        monitor.detach()
        outcome.final_reports = monitor.reports
    logging.getLogger("ddpwatch").removeHandler(handler)
    return outcome


def _each(rank, module, table, run, names):
    jobs = getattr(importlib.import_module(module), table)
    return {name: run(job) for name, job in jobs.items() if names is None or name in names}


def outcomes(module, table, world, run=watched, names=None):
    """By name, each rank's outcome of the jobs in a module's table."""
    require_fully_shard()
    ranks = run_ranks(_each, world, module, table, run, names)
    return {name: [rank.value[name] for rank in ranks] for name in ranks[0].value}


class Outcomes:
    """As `outcomes`, for a table of which `make test` only replays the jobs named in `replayed`.

    Those share a second launch of the ranks, which `make test-replayed` makes.
    """

    def __init__(self, module, table, world, replayed, run=watched):
        self._replayed = frozenset(replayed)

        @functools.cache
        def launch(replayed):
            jobs = getattr(importlib.import_module(module), table)
            names = [name for name in jobs if (name in self._replayed) == replayed]
            return outcomes(module, table, world, run, names)

        self.launch = launch

    def __getitem__(self, name):
        return self.launch(name in self._replayed)[name]

    def cases(self, names):
        """Returns the names as pytest's parameters, each with its mark."""
        marks = {name: [pytest.mark.replayed] * (name in self._replayed) for name in names}
        return [pytest.param(name, marks=marks[name], id=str(name)) for name in names]


def registering(table):
    def register(job):
        table[job.__name__] = job
        return job

    return register
