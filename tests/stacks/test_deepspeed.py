"""The real DeepSpeed on CPU ranks. The jobs are in deepspeed_jobs.py."""

import re

import pytest

from tests.compute.harm import assert_unharmed
from tests.progress.models import NOT_TRAINING, assert_no_page, assert_warned, codes_of
from tests.renaming import assert_stood_down
from tests.stacks.harness import STEPS, assert_dated, assert_found, assert_quiet, outcomes
from tests.verification.models import assert_holds

pytestmark = pytest.mark.stacks

SET_UPS = [f"{stage}-{dtype}" for stage in range(4) for dtype in ("fp32", "bf16")]
SET_UPS += ["0-flat", "1-fp32-gradients"]
NO_MASTERS = ["0-fp32", "3-fp32"]
"""Their optimizers update the model's own memory."""
BY_HAND = [f"by {how} {stage}" for how in ("hand", "both") for stage in (0, 2, 3)]


@pytest.fixture(scope="module")
def found():
    return outcomes("deepspeed_jobs", 2)


@pytest.fixture(scope="module")
def on_four():
    return outcomes("deepspeed_jobs", 4, "ON_FOUR")


@pytest.mark.parametrize("name", [*SET_UPS, *BY_HAND, "round robin", "unpersisted", "sub-groups"])
def test_a_healthy_job_is_compared_in_full_once_for_each_update(found, name):
    assert_quiet(found[f"healthy {name}"], lines=2 + (name == "by hand 0"))


def test_the_bare_model_and_the_inner_optimizer_will_do(found):
    assert_quiet(found["inner_objects"])


def test_micro_batches_are_not_taken_for_missed_steps(found):
    assert_quiet(found["many_micro_batches"], steps=1)


@pytest.mark.parametrize("name", SET_UPS)
def test_another_learning_rate_is_found(found, name):
    assert_found(outcome := found[f"rate {name}"], "hyperparameters")
    words = "is" if name.startswith("0-") else "differed in step 3:"  # Shards go by the history.
    assert f"param_groups[1].lr {words} 0.01 on rank 0; 0.02 on rank 1" in outcome.text
    assert outcome.first.last_good_step == 2


@pytest.mark.parametrize("name", ["0-bf16", "0-flat"])
def test_cleared_state_of_replicated_masters_is_named(found, name):
    assert_found(found[f"state {name}"], "optimizer_state")


@pytest.mark.parametrize("name", ["2-bf16", "3-bf16"])
def test_cleared_state_of_a_partition_is_found_in_its_step(found, name):
    assert_found(outcome := found[f"state {name}"], "optimizer_state")
    assert "cleared or loaded on rank 1 before step 3" in outcome.text


@pytest.mark.parametrize("bit", ["low", "high"])
@pytest.mark.parametrize(
    ("name", "tensor"), [("0-bf16", "norm.weight"), ("0-flat", "param_groups[1]")]
)
def test_a_flipped_bit_in_master_weights_is_located(found, bit, name, tensor):
    assert_found(outcome := found[f"{bit} bit {name}"], "single_element")
    assert f"differs, {tensor}.master[5]" in outcome.text
    assert outcome.first.diverged_tensors == (1 if bit == "low" else 2)


@pytest.mark.parametrize("name", ["0-fp32", "0-bf16", "1-fp32", "2-bf16", "3-bf16"])
def test_a_learning_rate_that_differed_between_two_checks_is_dated(found, name):
    assert_dated(found[f"passing rate {name}"], "hyperparameters")
    assert len(found[f"healthy to the end {name}"].log) == 2


def test_so_are_one_after_the_last_check_and_cleared_state(found):
    assert_dated(found["passing rate at the end"], "hyperparameters")
    assert_dated(found["passing state"], "optimizer_state")


def test_gradients_that_were_not_averaged_are_named(found):
    assert_found(found["unreduced"], "gradients_not_reduced")


def test_nan_in_a_partition_is_counted_before_it_spreads(found):
    report = found["nan_between_steps"].value
    assert (report.non_finite, list(report.non_finite_ranks)) == (("param_groups[1].master",), [1])
    first = next(report for report in found["nan 3"].reports if report.non_finite)
    assert (first.step, list(first.non_finite_ranks)) == (
        3,
        [1],
    ) and "norm.weight" in first.non_finite


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("written", "written_outside_step"),
        ("written persistent", "written_outside_step"),
        ("flipped", "single_element"),
    ],
)
def test_weights_are_compared_before_the_gather_makes_them_equal(found, name, cause):
    assert_found(found[name], cause)
    assert [finding.name for finding in found[name].first.findings] == ["mlp.0.weight"]
    assert found[name].reports[-1].status == "in_sync"


def test_a_base_weight_that_is_sharded_for_lora_is_left_out(found):
    assert_quiet(found["sharded_base"], coverage=0.8)


def test_offloaded_master_weights_stop_resync_and_not_a_check(found):
    report, refused = found["offloaded"].value
    assert (report.status, report.warnings) == ("in_sync", ()) and "offload_states()" in refused


def test_a_new_engine_is_warned_of(found):
    assert "a new DeepSpeedZeroOptimizer trains the model" in found["another_engine"].text


def test_a_corrupted_gather_is_located(found):
    assert_found(outcome := found["corrupted_gather"], "gather_corrupted")
    assert "embed.weight[0, 5]" in outcome.text


@pytest.mark.parametrize("name", ["stale after an evaluation", "stale after a step"])
def test_a_stale_copy_is_found_between_checks(found, name):
    assert_found(found[name], "stale_gathered_weights")
    assert "engine.empty_partition_cache()" in found[name].text


def test_the_advice_cures_it_and_allowed_writes_raise_no_alarm(found):
    assert_quiet(found["stale, and cured"], steps=1)
    assert_quiet(found["allowed_writes"])
    assert_quiet(found["loading_a_checkpoint"], steps=1)


def test_a_partition_on_nvme_is_not_read(found):
    assert found["on_nvme"].value.status == "nothing_to_compare"


def test_swapped_master_weights_raise_no_alarm_and_hide_no_learning_rate(found):
    assert_quiet(found["healthy swapped"])
    assert_found(found["rate swapped"], "hyperparameters")


def test_a_flip_in_a_frozen_partition_is_located(found):
    assert_found(found["frozen_flip"], "single_element")
    assert "which is [31, 21] of the whole" in found["frozen_flip"].text


def test_verify_reads_the_partitions(found):
    good, bad = found["verified"].value
    assert (good.status, good.coverage) == ("in_sync", 1.0)
    assert [(f.name, f.index) for f in bad.findings] == [("mlp.0.weight", (31, 21))]


def test_a_monitor_changes_no_result_and_leaves_no_hook(found):
    assert found["leaves_nothing_behind"].value == (True, [])


@pytest.mark.parametrize("name", ["0-bf16", "0-flat", "2-bf16", "3-bf16", "by hand"])
def test_the_replicas_stay_in_sync_after_resync(found, name):
    outcome = found[f"resync {name}"]
    assert outcome.first.step == 3
    assert [(r.step, r.status) for r in outcome.reports[-2:]] == [(4, "in_sync"), (5, "in_sync")]
    assert ("cannot repair" in " ".join(outcome.value.warnings)) == (name[0] in "23")


@pytest.mark.parametrize("name", ["0-bf16", "0-flat", "1-fp32-gradients", "2-bf16"])
def test_the_next_step_starts_from_the_weights_that_resync_copied(found, name):
    assert found[f"loaded {name}"].value < 0.02 and not found[f"loaded {name}"].first


@pytest.mark.parametrize("stage", [0, 2])
def test_the_error_leaves_the_engine_ready_for_the_next_step(found, stage):
    assert found[f"raising {stage}"].value == ([3], STEPS, 2 * STEPS, False)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_that_gathers_is_followed_although_it_was_not_given(found, stage):
    assert_found(found[f"rate by hand {stage}"], "hyperparameters")


def test_or_else_its_rates_are_said_to_be_unchecked(found):
    outcome = found["declared by hand"]
    assert outcome.reports[-1].warning_codes == ("not_fully_checked",)
    assert outcome.log[-1].startswith("ddpwatch: warnings in force: not_fully_checked")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_untested_version_is_compared_in_full(found, stage):
    assert_quiet(found[f"healthy newer {stage}"])
    assert_found(found[f"rate newer {stage}"], "hyperparameters")


@pytest.mark.parametrize("when", ["without", "later without"])
@pytest.mark.parametrize(
    "name",
    [
        "real_dp_process_group",
        "single_partition_of_fp32_groups",
        "bf16_groups",
        "optimizer",
        "sub_group_to_group_id",
    ],
)
def test_weights_that_an_unreadable_optimizer_gathers_leave_the_coverage(found, when, name):
    assert_stood_down(outcome := found[f"{when} {name}"], "DeepSpeed 0.", f"'{name}'")
    assert [report.step for report in outcome.reports] == [*range(STEPS + 1)]
    assert "cannot reach the optimizer's master weights" in outcome.value


def test_they_are_still_checked_for_nan(found):
    assert found["unread nan"].reports[-1].non_finite


def test_without_a_gather_they_are_still_compared(found):
    assert_stood_down(found["without fp32_groups"], "'fp32_groups'", coverage=1.0)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("without ds_tensor", "no parameter has a ds_tensor"),
        ("later without ds_shape", "'ds_shape'"),
        ("without ds_persist", "'ds_persist'"),
        ("without seq_data_parallel_group", "'seq_data_parallel_group'"),
        ("reflow", "ReflowOptimizer_Stage3 is not supported"),
        ("no hooks", "no call of pre_sub_module_forward_function"),
    ],
)
def test_whatever_else_cannot_be_read_is_named(found, name, words):
    assert_stood_down(found[name], "DeepSpeed 0.", words)


def test_shards_that_reflow_updates_during_a_pass_raise_no_alarm(found):
    assert_stood_down(found["reflow_writes_early"], "ReflowOptimizer_Stage3")


def test_learning_rates_are_compared_without_the_hooks_that_deepcompile_removes(found):
    assert_found(found["rate without hooks"], "hyperparameters")


def test_lightnings_callback_follows_the_engine(found):
    assert_found(outcome := found["under_lightning"], "hyperparameters")
    assert len(outcome.log) == 3, outcome.log


def test_the_launcher_attaches_before_the_first_update(found):
    for reports in found["launched"].value:
        assert [report.status for report in reports[2:4]] == ["in_sync", "diverged"]
        assert (reports[3].step, reports[3].cause) == (3, "hyperparameters")
    assert found["launched"].text.count("run: found DeepSpeedEngine(Net)") == 4


@pytest.mark.parametrize("name", ["experts 0", "experts 2", "pipeline"])
def test_experts_and_stages_are_compared_with_their_own_replicas(on_four, name):
    assert_quiet(on_four[name])


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_auto_ep_is_quiet_when_healthy_and_another_rate_is_found(on_four, stage):
    assert_quiet(on_four[f"auto ep {stage}"])
    assert_found(on_four[f"rate auto ep {stage}"], "hyperparameters")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_auto_eps_experts_are_whole_in_manifests_and_checkpoints(on_four, stage):
    found = on_four[f"saved auto ep {stage}"].value
    assert found["whole"] and found["last good"].name == "global_step2"
    assert_holds(found["file"])
    assert_holds(found["resumed"])
    assert any(each.name.endswith("experts.w2") for each in found["older"].findings)


def test_a_flip_in_an_expert_is_found_among_its_replicas(on_four):
    assert_found(on_four["flipped expert"], "single_element")
    assert on_four["flipped expert"].first.findings[0].cohorts == ((1,), (3,))


@pytest.mark.parametrize("stage", [0, 1])
def test_a_norm_is_compared_across_tensor_parallelism_once_declared(on_four, stage):
    assert_quiet(on_four[f"tp {stage}"])
    report = on_four[f"declared norm {stage}"].first
    assert report.step == 1 and all(each.name.startswith("norm.") for each in report.findings)
    assert set(report.findings[0].cohorts) == {(0, 2), (1, 3)}


@pytest.mark.parametrize("name", ["0-fp32", "1-bf16", "2-bf16", "3-bf16"])
def test_parameters_that_do_not_train(found, name):
    assert_warned(found[f"no optimizer {name}"], NOT_TRAINING, "blocks.*.down.w", "no watched")
    assert_warned(found[f"reentrant {name}"], NOT_TRAINING, "blocks.*.lora_B.w", "no gradient")
    assert_no_page(found[f"slow norms {name}"])
    assert_no_page(found[f"idle experts {name}"], notes=1)


@pytest.mark.parametrize("name", [n for n in (*SET_UPS, "after attach") if n not in NO_MASTERS])
def test_weights_that_the_first_step_will_discard(found, name):
    assert_warned(outcome := found[f"stale {name}"], "stale_master_weights", "embed.weight")
    assert bool(outcome.reports[0].warning_codes) == (name != "after attach")
    for report in outcome.value:
        assert (report.status, report.warning_codes) == ("in_sync", ("stale_master_weights",))


@pytest.mark.parametrize(
    "name", ["refreshed", "stale, ignored", *(f"stale {n}" for n in NO_MASTERS)]
)
def test_but_not_if_the_masters_were_refreshed_or_are_ignored(found, name):
    assert not codes_of(found[name]) and not any(r.warning_codes for r in found[name].value)


@pytest.mark.parametrize("name", ["0-fp32", "1-fp32", "2-bf16", "3-bf16"])
def test_a_ranks_own_gradients_are_seen(found, name):
    assert_warned(found[f"same batch {name}"], "same_batch")
    text = found[f"nan source {name}"].text
    assert re.search(r"first seen on rank 1 \S+ in the local gradient of step 3", text), text


def test_an_overflow_whose_step_was_skipped_is_no_source_of_nan(found):
    assert_no_page(found["nan skipped"])


@pytest.mark.parametrize("name", [0, 2, 3])
def test_repeating_its_operators_and_its_update_changes_nothing(found, name):
    assert_unharmed(found[f"repeated {name}"], "aten::mm")
