"""What the jobs of all stacks share. Only the ranks import a training library."""

import gc
import importlib
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from ddpwatch.launch import watcher
from ddpwatch.launch.watcher import AttachMarker
from tests.fsdp import jobs
from tests.ranks import run_ranks
from tests.trainers.outcomes import follow_recipe

STEPS = 5
FAULTY_STEP = 3


def tokens(seed, step):
    return torch.randint(128, (4, 8), generator=torch.Generator().manual_seed(1000 * step + seed))


def at(step, rank=1):
    """Whether this is the rank and the step of a planted fault."""
    return (dist.get_rank(), step) == (rank, FAULTY_STEP)


def flip(tensor, index=5, bit=0):
    integers = {2: torch.int16, 4: torch.int32}[tensor.element_size()]
    tensor.data.view(-1).view(integers)[index] ^= 1 << bit


def refusal(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return None


_GROUPS = {}


def _reused_group(ranks, group_desc=None, **options):
    if (key := (*ranks, group_desc)) not in _GROUPS:
        _GROUPS[key] = dist.new_group(ranks, group_desc=group_desc, **options)
    return _GROUPS[key]


def forget_meshes():
    """Call it before a job makes device meshes. They then reuse earlier jobs' process groups.

    Each group has threads that poll, and hundreds of those would take most of the time.
    """
    _clear_sharding_prop_cache()  # FSDP would refuse a parameter with an equal, but older, mesh.
    dist.device_mesh.new_group = _reused_group


def by_the_recipe(heading, watch, **names):
    """Runs the example of docs/trainers.md, with `watch` as `ddpwatch.attach`."""
    return follow_recipe(heading, ddpwatch=SimpleNamespace(attach=watch), **names)


def as_under_the_launcher(train):
    """Runs `train`, which returns its optimizer, as `ddpwatch run` does. It must come last."""
    os.environ.update(DDPWATCH_EVERY="1", DDPWATCH_REPORT_DIR="none", DDPWATCH_SCRAPE_WAIT="0")
    watcher.arm(AttachMarker.fresh())
    kept, optimizer = train()
    monitor = vars(optimizer)["_ddpwatch_monitor"]
    monitor.flush()
    dist.barrier()
    monitor.detach()
    del kept
    return monitor.reports


def _each(rank, module, table):
    world = str(dist.get_world_size())
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=world, LOCAL_WORLD_SIZE=world
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", DS_ACCELERATOR="cpu")
    os.environ.update(TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1", TRITON_CACHE_DIR=os.getcwd())
    found = getattr(importlib.import_module(f"tests.stacks.{module}"), table)
    results = {}
    for name, job in found.items():
        gc.freeze()  # Or each search of the heap goes through the libraries and the earlier jobs.
        results[name] = jobs.watched(job, every=1)
    return results


def outcomes(module, world, table="JOBS"):
    """By name, rank 0's outcome of each job in a module's table. No rank may count an error."""
    ranks = run_ranks(_each, world, module, table)
    errors = {name: each.text for rank in ranks for name, each in rank.value.items() if each.errors}
    assert not errors, errors
    return ranks[0].value


def assert_quiet(outcome, steps=STEPS, coverage=0.999, lines=2):
    """Each step was compared, and the log has the first line and the closing line alone."""
    seen = [(report.step, report.status) for report in outcome.final_reports if report.step]
    assert seen == [(step, "in_sync") for step in range(1, steps + 1)], outcome.text
    assert outcome.reports[-1].coverage >= coverage
    assert not any(report.warnings or report.non_finite for report in outcome.reports), outcome.text
    assert len(outcome.log) == lines, outcome.log


def assert_dated(outcome, cause):
    """By a later check, or at the end of the job."""
    report = outcome.divergence
    assert report and (report.cause, report.first_bad_step) == (cause, FAULTY_STEP), outcome.text
    assert report.step > FAULTY_STEP and outcome.text.count("DIVERGED") == 1, outcome.text


def assert_found(outcome, cause, step=FAULTY_STEP):
    """In one message."""
    assert outcome.first, outcome.text
    assert (outcome.first.cause, outcome.first.step) == (cause, step), outcome.text
    assert outcome.text.count("DIVERGED") == 1, outcome.text
