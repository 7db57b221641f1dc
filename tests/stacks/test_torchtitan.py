"""torchtitan's real trainers on four CPU ranks. The jobs are in torchtitan_jobs.py."""

import pytest

from tests.stacks.harness import STEPS, assert_dated, assert_found, assert_quiet, outcomes

pytestmark = pytest.mark.stacks

LAYOUTS = ["fsdp", "hsdp", "fsdp with tp", "experts", "simple hsdp"]
ONLY_SHARDS = ["simple fsdp", "simple fsdp with tp"]


@pytest.fixture(scope="module")
def found():
    return outcomes("torchtitan_jobs", 4)


@pytest.fixture(scope="module")
def more():
    return outcomes("torchtitan_jobs", 4, "EXTENDED")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_healthy_job_is_compared_in_full(found, name):
    assert_quiet(found[f"healthy {name}"])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "coverage"), [("with hsdp", 0.999), ("with tp", 0.999), ("alone", 0.5)]
)
def test_other_layouts_of_experts_raise_no_alarm(more, name, coverage):
    assert_quiet(more[f"healthy experts {name}"], coverage=coverage)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("simple fsdp", "found"),
        pytest.param("simple fsdp with tp", "more", marks=pytest.mark.extended),
        pytest.param("simple experts", "more", marks=pytest.mark.extended),
    ],
)
def test_simple_fsdp_says_that_only_its_shards_are_checked_and_pages_nobody(request, name, table):
    outcome = request.getfixturevalue(table)[f"healthy {name}"]
    assert [report.step for report in outcome.final_reports] == [*range(STEPS + 1)]
    assert outcome.text.count("SimpleFSDP gathers them inside the traced graph") == 1
    for report in outcome.final_reports:
        assert report.status in ("in_sync", "nothing_to_compare") and report.coverage < 0.05
        assert report.warning_codes == ("graph_hides_gathers",)


@pytest.mark.parametrize("name", [LAYOUTS[0], ONLY_SHARDS[0]])
def test_another_learning_rate_is_found(found, name):
    assert_found(found[f"rate {name}"], "hyperparameters")


@pytest.mark.extended
@pytest.mark.parametrize("name", [*LAYOUTS[1:], *ONLY_SHARDS[1:]])
def test_it_is_found_in_the_other_layouts_too(more, name):
    assert_found(more[f"rate {name}"], "hyperparameters")


def test_a_step_that_one_rank_skipped_under_simple_fsdp_is_dated(found):
    assert_dated(found["skip simple fsdp"], "skipped_step")


def test_a_flip_in_a_replicated_shard_is_located(found):
    assert_found(found["flip hsdp"], "single_element")


def test_a_router_bias_that_differs_is_named(found):
    assert_found(found["expert bias"], "buffer_drift")


@pytest.mark.parametrize("name", ["fsdp with tp", "simple fsdp"])
def test_its_checkpoints_are_found_good(found, name):
    """The second and last holds only the model, so no job could resume from it."""
    assert found[f"saved {name}"].value.name == "step-1"


def test_the_launcher_attaches_once_to_the_container_after_a_resume(found):
    diverged = next(report for report in found["launched"].value if report.status == "diverged")
    assert (diverged.step, diverged.cause) == (2, "hyperparameters")
    assert found["launched"].text.count("run: found") == 1
