"""Transformers' own FSDP, tensor and expert parallelism. The jobs are in transformers_jobs.py."""

import pytest

from tests.stacks.harness import FAULTY_STEP, STEPS, assert_found, assert_quiet, outcomes
from tests.verification.models import assert_holds

pytestmark = pytest.mark.stacks

COVERAGE = {
    "fsdp": 1.0,
    "hsdp": 1.0,
    "fsdp with tp": 1.0,
    "experts with fsdp": 1.0,
    "experts with both": 0.5,
}
UNGATHERED = ["tp", "experts with tp"]
"""Most of their shards have no replica, and no rank gathers them."""


@pytest.fixture(scope="module")
def found():
    return outcomes("transformers_jobs", 4)


@pytest.mark.parametrize("name", COVERAGE)
def test_a_healthy_job_is_quiet(found, name):
    assert_quiet(found[f"healthy {name}"], coverage=COVERAGE[name])


@pytest.mark.parametrize("name", UNGATHERED)
def test_without_fsdp_only_the_low_coverage_is_mentioned(found, name):
    reports = found[f"healthy {name}"].final_reports
    assert [(r.step, r.status) for r in reports] == [(n, "in_sync") for n in range(STEPS + 1)]
    assert {code for report in reports for code in report.warning_codes} == {"low_coverage"}


@pytest.mark.parametrize("name", [*COVERAGE, *UNGATHERED])
def test_another_learning_rate_is_found(found, name):
    first = found[f"rate {name}"].first
    assert (first.step, first.cause) == (FAULTY_STEP, "hyperparameters")


def test_a_flip_in_a_norm_is_located_across_tensor_parallelism(found):
    assert_found(found["flip tp"], "single_element")


@pytest.mark.parametrize("name", [*COVERAGE, *UNGATHERED])
def test_a_model_verifies_as_loaded_and_not_after_a_step(found, name):
    loaded, same_manifest, trained = found[f"verified {name}"].value
    assert_holds(loaded)
    assert same_manifest and loaded.coverage == 1 and trained.status == "diverged"


def test_the_trainers_callback_watches_such_a_model(found):
    reports, last_good = found["healthy trainer"].value
    assert {report.status for report in reports} == {"in_sync"}
    assert last_good.name == f"checkpoint-{STEPS}"
    reports, last_good = found["rate trainer"].value
    first = next(report for report in reports if report.status == "diverged")
    assert (first.step, first.cause, last_good) == (FAULTY_STEP, "hyperparameters", None)


def test_so_does_the_launcher(found):
    first = next(report for report in found["launched"].value if report.status == "diverged")
    assert (first.step, first.cause) == (FAULTY_STEP, "hyperparameters")
