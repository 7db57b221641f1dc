"""Jobs whose passes, or whose whole steps, are replayed from a stand-in for a CUDA graph."""

import pytest

from tests.fsdp.jobs import outcomes
from tests.graphs import jobs
from tests.graphs.jobs import STEPS, STRIKE

KINDS = ("passes", "whole")
CHECKS = [0, 1, 10, 20, 30, 40]
IN_GRAPH = ("graph_hides_gathers",)


@pytest.fixture(scope="module")
def found():
    return outcomes(jobs.__name__, "JOBS", 2, jobs.run)


def test_ddpwatch_has_no_fault_of_its_own(found):
    assert [name for name, ranks in found.items() if any(each.errors for each in ranks)] == []


@pytest.mark.parametrize(
    "name",
    [
        *((kind, "ddp", "healthy") for kind in KINDS),
        *("counted_by_hand_too", "captured_by_hand", "evaluation_in_graph", ("compiled", False)),
        "captured_by_another_thread",
    ],
    ids=str,
)
def test_healthy_ddp_is_fully_checked(found, name):
    first = found[name][0]
    assert [report.step for report in first.final_reports] == CHECKS
    assert all(r.healthy and r.coverage == 1 and not r.warnings for r in first.final_reports)
    assert first.log[-1].startswith("ddpwatch: in sync at step 40, the last check (100%")
    assert len(first.log) == 2


@pytest.mark.parametrize(
    "name",
    [
        *((kind, wrapper, "healthy") for kind in KINDS for wrapper in ("fsdp1", "fsdp2")),
        *(("two optimizers", False), "rate_without_effect", "three_steps_in_one_graph"),
    ],
    ids=str,
)
def test_healthy_fsdp_says_once_why_it_sees_no_gather(found, name):
    first = found[name][0]
    assert [report.step for report in first.final_reports] == CHECKS
    for report in first.final_reports[2:]:
        assert (report.status, report.warning_codes) == ("nothing_to_compare", IN_GRAPH)
        assert report.safe_step == report.step and not (report.healthy or report.coverage)
    assert "only the shards were checked at step 40" in str(report)
    _, why, closing = first.log
    assert "CUDA graph" in why and "group=" not in first.text
    assert closing == (
        "ddpwatch: the shards passed the check at step 40, which saw no gather; 0 later steps went "
        "unchecked (every=10); warnings in force: graph_hides_gathers"
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *(((k, w, "wrong_rate"), "hyperparameters") for k in KINDS for w in jobs.WRAPPERS),
        *(((kind, "ddp", "write"), "written_outside_step") for kind in KINDS),
        *((("passes", wrapper, "skip"), "skipped_step") for wrapper in ("ddp", "fsdp2")),
        (("two optimizers", True), "hyperparameters"),
        (("compiled", True), "hyperparameters"),
        ("segments", "gradients_not_reduced"),
    ],
    ids=str,
)
def test_a_fault_gets_its_step_and_its_cause(found, name, cause):
    report = found[name][0].divergence
    assert (report.step, report.first_bad_step, report.safe_step) == (30, STRIKE, 20)
    assert report.cause == cause


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_is_located(found, kind):
    report = found[kind, "ddp", "flipped_bit"][0].divergence
    assert (report.cause, report.findings[0].index) == ("single_element", (3, 3))


def test_nan_in_a_shard_is_found_and_the_closing_line_has_no_old_verdict(found):
    first = found["passes", "fsdp2", "nan"][0]
    assert (first.reports[-1].fault, first.reports[-1].safe_step) == ("non_finite", 20)
    assert "0 later steps went unchecked" in first.log[-1]
    assert "in sync" not in first.log[-1] and "passed" not in first.log[-1]


@pytest.mark.parametrize(
    "name", ["scaled", "passes_captured_before_attach", "gradients_cleared_in_graph"]
)
def test_no_cause_rests_on_what_a_replay_hides(found, name):
    """One rank has scaled its gradients. Neither the reducer nor the optimizer is to blame."""
    assert found[name][0].divergence.cause == "unknown"
    assert "did not run" not in found[name][0].text


def test_the_settings_of_the_capture_are_compared_and_later_ones_are_left_alone(found):
    report = found["wrong_rate_captured"][0].divergence
    assert (report.cause, report.first_bad_step) == ("hyperparameters", jobs.EAGER + 1)
    assert found["rate_without_effect"][1].value == [0.5]


def test_a_step_that_was_captured_before_attach_is_said_to_be_unchecked(found):
    first = found["step_captured_before_attach"][0]
    assert first.log[-1].startswith("ddpwatch: warnings in force: no_steps_seen")


def test_all_ranks_raise_from_the_same_replay(found):
    assert [rank.value for rank in found["raises"]] == [30, 30]


def test_a_checkpoint_of_shards_that_have_passed_is_good(found):
    assert found["saves"][0].value == f"step-{STEPS}"


def test_a_compiled_optimizer_is_compiled_once(found):
    assert [rank.value for rank in found["compiled", False]] == [1, 1]
