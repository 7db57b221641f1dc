"""FSDP is read on any version of torch. What cannot be read leaves the coverage, with a warning."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.fsdp import jobs
from tests.fsdp.jobs import evaluate, fsdp1, fsdp2, tampering
from tests.renaming import assert_stood_down, renamed
from tests.training import adam, train

NEWER = "2.31.0a0+git1234"
BUILDS = {"FSDP1": fsdp1, "FSDP2": fsdp2}
JOBS = {}


def on_version(version, job):
    def run(rank, watch):
        with mock.patch.object(torch, "__version__", type(torch.__version__)(version)):
            return job(rank, watch)

    return run


def training(build, bad_steps=(), bad_ranks=(0, 1)):
    """In the bad steps, the gathers deliver every element with the wrong sign."""

    def run(rank, watch):
        watch(model := build(), optimizer := adam(model), every=1)
        for step in range(1, 4):
            bad = step in bad_steps and rank in bad_ranks
            with tampering(torch.Tensor.neg_) if bad else contextlib.nullcontext():
                train(model, optimizer, 1)

    return run


def stale(rank, watch):
    watch(model := fsdp2(), optimizer := adam(model))
    train(model, optimizer, 1)
    shards = list(model.parameters())
    evaluate(model)
    with torch.no_grad():
        torch._foreach_add_(shards, 1.0)
    train(model, optimizer, 1)


def delivered_late(rank, watch):
    """As on a GPU, a reading arrives only after the step has handed it to the exchange thread."""
    with mock.patch("ddpwatch.sampling.unit_watch.UnitWatch.is_misread", return_value=False):
        training(fsdp2, bad_steps=(1, 2, 3))(rank, watch)


for name, build in BUILDS.items():
    JOBS[f"newer {name}"] = on_version(NEWER, training(build))
    JOBS[f"unnumbered {name}"] = on_version("", training(build))
    JOBS[f"misread {name}"] = on_version(NEWER, training(build, bad_steps=(1, 2, 3)))
    JOBS[f"later fault {name}"] = on_version(NEWER, training(build, bad_steps=(2,)))
    JOBS[f"first fault {name}"] = on_version("2.13.0", training(build, bad_steps=(1,)))
JOBS["misread on one rank"] = on_version(NEWER, training(fsdp2, (1, 2, 3), bad_ranks=(1,)))
JOBS["delivered late"], JOBS["stale"] = on_version(NEWER, delivered_late), on_version(NEWER, stale)


def groups(model):
    sharded = (each for each in model.modules() if hasattr(each, "_get_fsdp_state"))
    return [each._get_fsdp_state()._fsdp_param_group for each in sharded]


def wrappers(model):
    return type(model).fsdp_modules(model)


def parameters(model):
    return [each for group in groups(model) for each in group.fsdp_params]


OWNERS = {
    "wait_for_unshard": (fsdp2, groups),
    "_all_gather_result": (fsdp2, groups),
    "shard_process_group": (fsdp2, lambda model: [each.mesh_info for each in groups(model)]),
    "all_gather_outputs": (fsdp2, parameters),
    "_module_info": (fsdp2, parameters),
    "_training_state": (fsdp1, lambda model: [each._handle for each in wrappers(model)]),
    "_fqns": (fsdp1, lambda model: [each._handle.flat_param for each in wrappers(model)]),
    "_handle": (fsdp1, wrappers),
}


def renaming(name, *, later):
    def run(rank, watch):
        build, owners = OWNERS[name]
        optimizer = adam(model := build())
        train(model, optimizer, 1)
        if later:
            watch(model, optimizer, every=1)
        with renamed(name, *owners(model)):
            if not later:
                watch(model, optimizer, every=1)
            train(model, optimizer, 3)

    return run


LATER = ["_all_gather_result", "all_gather_outputs", "_module_info", "_fqns", "_handle"]
JOBS |= {name: renaming(name, later=False) for name in OWNERS}
JOBS |= {f"later {name}": renaming(name, later=True) for name in LATER}


@jobs.registering(JOBS)
def never_called(rank, watch):
    watch(model := fsdp2(), optimizer := adam(model), every=1)
    train(model, optimizer, 1)
    for group in groups(model):  # FSDP now gathers without the method that was wrapped.
        group.wait_for_unshard = type(group).wait_for_unshard.__get__(group)
    train(model, optimizer, 1)


@pytest.fixture(scope="module")
def found():
    return {name: ranks[0] for name, ranks in jobs.outcomes(__name__, "JOBS", 2).items()}


@pytest.mark.parametrize("version", ["newer", "unnumbered"])
@pytest.mark.parametrize("name", BUILDS)
def test_an_untested_version_is_compared_in_full(found, version, name):
    reports = found[f"{version} {name}"].reports[1:]
    assert [(r.status, r.coverage, r.warnings) for r in reports] == [("in_sync", 1.0, ())] * 3


@pytest.mark.parametrize("name", ["misread FSDP1", "misread FSDP2", "delivered late"])
def test_an_inconsistent_first_gather_on_an_untested_version_is_no_alarm(found, name):
    assert_stood_down(found[name], f"torch {NEWER}", "the first gather")
    assert {report.coverage for report in found[name].reports} == {0.0}


def test_one_rank_that_stands_down_leaves_no_green_report(found):
    assert_stood_down(found["misread on one rank"], "(on rank 1)")


@pytest.mark.parametrize(("job", "step"), [("first fault", 1), ("later fault", 2)])
@pytest.mark.parametrize("name", BUILDS)
def test_it_is_a_fault_on_a_tested_version_or_after_a_consistent_one(found, job, step, name):
    report = found[f"{job} {name}"].first
    assert (report.cause, report.step, report.warning_codes) == ("gather_corrupted", step, ())


def test_a_stale_copy_is_found_on_an_untested_version(found):
    assert found["stale"].first.cause == "stale_gathered_weights"


@pytest.mark.parametrize("name", [*OWNERS, *(f"later {each}" for each in LATER)])
def test_a_renamed_attribute_is_named_and_every_step_is_still_counted(found, name):
    assert_stood_down(found[name], f"torch {torch.__version__}", f"'{name.split()[-1]}'")
    assert [report.step for report in found[name].reports] == [0, 1, 2, 3]


def test_a_hook_that_is_no_longer_called_is_named(found):
    assert_stood_down(outcome := found["never_called"], "no call of wait_for_unshard")
    assert outcome.reports[1].coverage == 1.0
    assert outcome.metrics["ddpwatch/warning/not_fully_checked"] == 1
