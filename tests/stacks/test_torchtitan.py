"""torchtitan's real Trainer on four CPU ranks. The jobs are in torchtitan_jobs.py."""

import pytest

from tests.stacks.harness import assert_found, assert_quiet, outcomes

pytestmark = pytest.mark.stacks

LAYOUTS = ["fsdp", "hsdp", "fsdp with tp", "experts"]


@pytest.fixture(scope="module")
def found():
    return outcomes("torchtitan_jobs", 4)


@pytest.mark.parametrize("name", [*LAYOUTS, "experts with hsdp"])
def test_a_healthy_job_is_compared_in_full(found, name):
    assert_quiet(found[f"healthy {name}"])


def test_experts_on_one_rank_each_raise_no_alarm(found):
    assert_quiet(found["healthy experts alone"], coverage=0.5)


@pytest.mark.parametrize("name", LAYOUTS)
def test_another_learning_rate_is_found(found, name):
    assert_found(found[f"rate {name}"], "hyperparameters")


def test_routers_really_diverge_under_expert_and_tensor_parallelism(found):
    """In this torchtitan, each TP rank routes its own tokens, and nothing sums the gradients."""
    assert_found(outcome := found["experts with tp"], "gradients_not_reduced", step=1)
    assert all("router.gate" in finding.name for finding in outcome.first.findings)
    replicated, difference = outcome.value
    assert replicated and difference > 1e-4


def test_a_flip_in_a_replicated_shard_is_located(found):
    assert_found(found["flip hsdp"], "single_element")


def test_a_router_bias_that_differs_is_named(found):
    assert_found(found["expert bias"], "buffer_drift")


def test_the_launcher_follows_the_container(found):
    diverged = next(report for report in found["launched"].value if report.status == "diverged")
    assert (diverged.step, diverged.cause) == (3, "hyperparameters")
    assert found["launched"].text.count("run: found") == 1
